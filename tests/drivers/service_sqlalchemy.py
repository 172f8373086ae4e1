"""SQLAlchemy with one engine for all tenants, each transaction naming its own."""

from concurrent.futures import ThreadPoolExecutor

from alchemy_models import Note, Order, engine
from sqlalchemy import event, exc, func, select
from sqlalchemy.orm import Session


@event.listens_for(Session, "after_begin")
def choose_tenant(session, _transaction, connection):
    if tenant := session.info.get("tenant"):
        connection.execute(select(func.set_config("app.tenant_id", str(tenant), True)))


def owners(session):
    return [order.tenant_id for order in session.scalars(select(Order))]


def request(n):
    tenant = n % 2 + 1
    with Session(engine, info={"tenant": tenant}) as session, session.begin():
        assert owners(session) == [tenant] * 10 * tenant
        session.add(Note(n=tenant))


with ThreadPoolExecutor(4) as threads:
    list(threads.map(request, range(40)))

try:
    with Session(engine, info={"tenant": 3}) as session:
        owners(session)
    raise AssertionError("chose a tenant that is not this login's")
except exc.DBAPIError as error:
    assert error.orig.sqlstate == "42501"

try:
    with Session(engine) as session:
        owners(session)
    raise AssertionError("read a tenant table with no tenant")
except exc.DBAPIError as error:
    assert error.orig.sqlstate == "42501"
