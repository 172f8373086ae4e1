"""A made-up application: its tables, and statements for them such as an ORM writes."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from servers import HERE

STATEMENT_BYTES = 600


@dataclass(frozen=True)
class Table:
    """Statements find a record by `key`, and get `rows` rows."""

    name: str
    key: str = "id"
    rows: int = 1


PARENTS = [Table("customers"), Table("orders"), Table("tickets")]
LINES = Table("order_lines", "order_id", 3)
TABLES = [*PARENTS, LINES]

# Every table has these columns beside `id` and `tenant_id`, with these values.
COLUMNS = {
    **dict.fromkeys(["created_at", "updated_at"], "now()"),
    **dict.fromkeys(["deleted_at", "archived_at", "approved_at", "synced_at"], "null::timestamptz"),
    **dict.fromkeys(["lock_version", "position", "priority", "quantity"], "1"),
    **dict.fromkeys(["owner_id", "created_by_id", "updated_by_id"], "id % 50"),
    **dict.fromkeys(["amount", "tax_amount", "discount"], "19.99"),
    **dict.fromkeys(["is_active", "is_flagged", "is_imported"], "true"),
    **dict.fromkeys(["name", "reference"], "'No. ' || id"),
    **dict.fromkeys(["status", "category", "source"], "'standard'::text"),
    **dict.fromkeys(["description", "notes", "external_id", "locale", "currency"], "null::text"),
}


class Isolation(Enum):
    """What protects a table, as the SQL that sets it up."""

    NONE = "comment on table {0} is 'landlord:ignore';"
    POLICY = """
        alter table {0} enable row level security, force row level security;
        create policy own_rows on {0} using (tenant_id = nullif(current_setting('app.tenant_id', true), '')::bigint);"""
    SEAL = "select landlord.protect('{0}', 'tenant_id');"


def table_sql(table: Table, tenants: int, records: int) -> str:
    """Record N belongs to tenant N, counted round and round, as bench/load expects."""
    values = ", ".join(f'{value} as "{column}"' for column, value in COLUMNS.items())
    record = f"((id - 1) / {table.rows} + 1)"
    key, index = ("", "") if table.key == "id" else (
        f"{record} as {table.key}, ", f"create index on {table.name} ({table.key});")
    return f"""
        create table {table.name} as select id, ({record} - 1) % {tenants} + 1 as tenant_id, {key}{values}
        from generate_series(1::bigint, {tenants * records * table.rows}) id;
        alter table {table.name} add primary key (id);
        {index}
        grant all on {table.name} to app;
        vacuum (freeze, analyze) {table.name};"""


@contextlib.contextmanager
def tables(site: Any, schema: str, isolation: Isolation, tenants: int, records: int) -> Iterator[None]:
    """The application in a schema of its own, with `records` records for each tenant."""
    site.sql("\n".join([
        f"create schema {schema}; grant usage on schema {schema} to app; set search_path = {schema};",
        *(table_sql(table, tenants, records) for table in TABLES),
        (HERE / "application.sql").read_text(),
        *(isolation.value.format(table.name) for table in TABLES),
    ]), role="migrator")
    yield
    site.sql(f"drop schema {schema} cascade")


def with_columns(template: str, table: Table, draws: random.Random) -> str:
    """Fills `{}` with the tenant, the id and further columns at random, until the text is long enough."""
    unused = draws.sample(list(COLUMNS), len(COLUMNS))
    names = ["tenant_id", "id"]
    while len(text := template.format(", ".join(f'"{table.name}"."{name}"' for name in names))) < STATEMENT_BYTES - 10:
        names.append(unused.pop())
    return text


def statements(schema: str, reads: int, writes: int) -> list[str]:
    """Distinct statements as bench/load takes them. Every other read gets several rows, however few there are."""
    draws, lines = random.Random(1), []
    for number in range(reads):
        table = LINES if number % 2 else PARENTS[number // 2 % len(PARENTS)]
        name = f'"{table.name}"'
        ending = f'ORDER BY {name}."id" ASC' if table.rows > 1 else "LIMIT 1"
        template = (f'SELECT {{}} FROM "{schema}".{name} '
                    f'WHERE ({name}."{table.key}" = $1 AND {name}."deleted_at" IS NULL) {ending}')
        lines.append(f"{table.rows} {with_columns(template, table, draws)}")
    template = (f'UPDATE "{schema}"."tickets" SET "lock_version" = "tickets"."lock_version" + 1 '
                'WHERE "tickets"."id" = $1 RETURNING {}')
    return lines + [f"1 {with_columns(template, Table('tickets'), draws)}" for _ in range(writes)]
