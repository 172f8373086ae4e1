"""SQLAlchemy: the ORM from several threads, savepoints, reflection and streamed results."""

from concurrent.futures import ThreadPoolExecutor

from alchemy_models import Note, Order, engine
from sqlalchemy import exc, inspect, select, text
from sqlalchemy.orm import Session


def request(n):
    with Session(engine) as session, session.begin():
        assert [order.tenant_id for order in session.scalars(select(Order))] == [1] * 10
        session.add(Note(n=n))


with ThreadPoolExecutor(4) as threads:
    list(threads.map(request, range(24)))

with Session(engine) as session, session.begin():
    session.get(Order, (1, 3)).item = "gadget"
    assert session.get(Order, (2, 3)) is None
    try:
        with session.begin_nested():
            session.add(Order(tenant_id=2, id=99, item="forged"))
        raise AssertionError("wrote another tenant's row")
    except exc.ProgrammingError as error:
        assert error.orig.sqlstate == "42501"

assert [column["name"] for column in inspect(engine).get_columns("orders")] == ["tenant_id", "id", "item"]

with engine.connect().execution_options(isolation_level="SERIALIZABLE", yield_per=3) as conn:
    assert conn.scalars(select(Order.item).order_by(Order.id)).all()[1:4] == ["widget", "gadget", "widget"]
    assert conn.scalar(text("select current_setting('transaction_isolation')")) == "serializable"
