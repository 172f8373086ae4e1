"""Django: migrations forwards and back, the ORM, time zones and server-side cursors."""

import os

import django
from django.conf import settings
from django.core.management import call_command
from django.db import ProgrammingError, connection, transaction

settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"], "TIME_ZONE": "Europe/Paris"}},
    INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth", "shop"],
)
django.setup()

from shop.models import Order, Review  # noqa: E402  Models need the set-up above.

call_command("migrate", verbosity=0)
call_command("migrate", "shop", "zero", verbosity=0)
assert "shop_review" not in connection.introspection.table_names()
call_command("migrate", verbosity=0)

# The migration wrote one review for each order that it could see.
assert Review.objects.count() == 10
assert [order.tenant_id for order in Order.objects.iterator(chunk_size=3)] == [1] * 10

with transaction.atomic():
    assert Order.objects.select_for_update().get(id=3).tenant_id == 1
    try:
        with transaction.atomic():
            Order.objects.create(tenant_id=2, id=99)
        raise AssertionError("wrote another tenant's row")
    except ProgrammingError as error:
        assert error.__cause__.sqlstate == "42501"
    connection.cursor().execute("insert into notes values (1)")

with connection.cursor() as cursor:
    cursor.execute("show timezone")
    assert cursor.fetchone() == ("Europe/Paris",)
