"""A database of 1,000 schemas: the time and memory of its model, and what watching it costs PostgreSQL.

Prints a Markdown table. LANDLORD_BIN and PG_BIN choose the programs.
"""

import argparse
import contextlib
import re
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import servers as rig

WRITES_PER_SECOND = 200
DDL_ROUNDS = 9
TENANT = "nullif(current_setting('app.tenant_id', true), '')::bigint"
SHARED = f"""
    create table events (tenant_id bigint default {TENANT}, at timestamptz default now());
    alter table events enable row level security;
    create policy own on events using (tenant_id = {TENANT});
    grant select, insert on events to app;"""


def schema_sql(number: int, tables: int, functions: int) -> str:
    name = f"s{number}"
    parts = [f"begin; create schema {name} authorization app; set local role app;"]
    parts += [
        f"create table {name}.t{n} (id bigint primary key, tenant_id bigint, total int, at timestamptz default now());"
        for n in range(tables)
    ]
    parts += [
        f"""create function {name}.f{n}(wanted bigint) returns int language plpgsql
            as $$ begin return (select total from {name}.t0 where id = wanted); end $$;"""
        for n in range(functions)
    ]
    return "\n".join([*parts, "commit;"])


class Pooler:
    """Landlord in front of one database, where the tenant tN has the schema sN."""

    def __init__(self, site: Any, database: str, tenants: int) -> None:
        self.port: int = rig.free_port()
        self.url = f"postgres://web.t1:{rig.PASSWORD}@127.0.0.1:{self.port}/app?sslmode=disable"
        self.config: Path = site.folder / f"{self.port}.toml"
        lines = [
            f'listen = "127.0.0.1:{self.port}"',
            f'[databases.app]\nurl = "{site.url("app", database)}"',
            "[tiers.all]",
            f'[users.web]\npassword = "{rig.verifier()}"\ntenants = ["*"]',
            *(f'[tenants.t{n}]\nid = "{n}"\ntier = "all"\nschema = "s{n}"' for n in range(1, tenants + 1)),
        ]
        self.config.write_text("\n".join(lines))

    def psql(self, script: str) -> str:
        return str(rig.output(rig.pg_tool("psql"), "-XqAt", "-v", "ON_ERROR_STOP=1", self.url, input=script))

    def milliseconds(self, statements: list[str]) -> float:
        """The median, as psql times them."""
        times = re.findall(r"Time: ([\d.]+) ms", self.psql("\n".join([r"\timing on", *statements])))
        return statistics.median(map(float, times))


def mebibytes(pid: int, key: str) -> float:
    return int(re.findall(rf"{key}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def watcher_share(site: Any, seconds: int) -> float:
    """The part of a core that the watcher's backend takes."""
    pid = site.sql("select pid from pg_stat_activity where application_name = 'landlord schema' and datname = 'app'")

    def used() -> float:
        return int(Path(f"/proc/{int(pid)}/schedstat").read_text().split()[0]) / 1e9

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


@contextlib.contextmanager
def writing(site: Any, pooler: Pooler, seconds: int) -> Iterator[None]:
    script = site.folder / "write.sql"
    script.write_text("insert into public.events default values\n")
    command = [rig.pg_tool("pgbench"), "-n", "-c4", f"-R{WRITES_PER_SECOND}", f"-T{seconds + 1}", "-f", script, pooler.url]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as load:
        yield
    if load.returncode:
        raise SystemExit("the write load got an error")


@contextlib.contextmanager
def started(site: Any, pooler: Pooler) -> Iterator[tuple[int, float]]:
    """Yields the process id, and the seconds from its start until a tenant's first statement was answered."""
    start = time.monotonic()
    with site.serving(pooler.port, rig.LANDLORD, "serve", "--config", pooler.config) as endpoint:
        pooler.psql("select count(*) from public.events")
        took = time.monotonic() - start
        # The exposures are listed, and the audit ends.
        time.sleep(3)
        yield endpoint.pid, took


def measure(site: Any, tenants: int, seconds: int) -> dict[str, str]:
    with started(site, Pooler(site, "empty", tenants)) as (pid, empty_took):
        empty = mebibytes(pid, "VmRSS")
    pooler = Pooler(site, "app", tenants)
    with started(site, pooler) as (pid, took):
        figures = {
            "From start to the first answer": f"{took:.2f} s ({empty_took:.2f} s with an empty database)",
            "Memory beyond an empty database's": f"{mebibytes(pid, 'VmRSS') - empty:.0f} MiB",
            "… at its peak": f"{mebibytes(pid, 'VmHWM') - empty:.0f} MiB",
            "PostgreSQL's CPU for watching, idle": f"{watcher_share(site, seconds):.2%} of a core",
        }
        with writing(site, pooler, seconds):
            figures[f"… under {WRITES_PER_SECOND} writes a second"] = f"{watcher_share(site, seconds):.2%} of a core"
        ddl = [f"alter table s1.t0 add column c{n} int;" for n in range(DDL_ROUNDS)]
        figures["ADD COLUMN through Landlord, median"] = f"{pooler.milliseconds(ddl):.0f} ms"
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemas", type=int, default=1000)
    parser.add_argument("--tables", type=int, default=20, help="in each schema")
    parser.add_argument("--functions", type=int, default=2, help="in each schema")
    parser.add_argument("--seconds", type=int, default=20, help="for each measurement of CPU")
    options = parser.parse_args()
    with rig.throwaway_site() as site:
        site.sql("create role app login", database="postgres")
        for database in ("app", "empty"):
            site.sql(f"create database {database}", database="postgres")
            site.sql(SHARED, database=database)
        numbers = range(1, options.schemas + 1)
        site.sql("\n".join(schema_sql(n, options.tables, options.functions) for n in numbers))
        site.sql("vacuum analyze")
        figures = measure(site, options.schemas, options.seconds)
    functions = options.schemas * options.functions
    print(f"| {options.schemas:,} schemas of {options.tables} tables, {functions:,} functions | |\n|---|--:|")
    for title, figure in figures.items():
        print(f"| {title} | {figure} |")


if __name__ == "__main__":
    main()
