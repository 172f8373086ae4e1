"""1,000 schemas get a new column while they serve; then the same command again, with nothing to do.

Prints a Markdown table, and fails if a transaction did. LANDLORD_BIN and PG_BIN choose the programs.
"""

import argparse
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import servers as rig

RATE = 200
LOAD_SECONDS = 2
TRANSACTION = r"""\set t random(1, {schemas})
begin;
set local app.tenant_id = ':t';
insert into t0 (total) values (1);
select sum(total) from t0;
commit;
"""


def create(site: Any, port: int, schemas: int, tables: int) -> Path:
    """Returns the configuration. The tenant tN has the schema sN, in a database with the guard's event triggers."""
    site.sql("create role app login; create role migrator login", database="postgres")
    for database in ("app", "catalog"):
        site.sql(f"create database {database} owner migrator", database="postgres")
    lines = ["alter default privileges grant usage on schemas to app;"]
    lines += [f"alter default privileges grant all on {objects} to app;" for objects in ("tables", "sequences")]
    for number in range(1, schemas + 1):
        lines += ["begin;", f"create schema s{number};"]
        lines += [f"create table s{number}.t{n} (id bigserial primary key, total int);" for n in range(tables)]
        lines += ["commit;"]
    site.sql("\n".join(lines), role="migrator")
    config: Path = site.folder / "migrate.toml"
    config.write_text(f"""listen = "127.0.0.1:{port}"
[databases.app]
url = "{site.url("app")}"
owner_url = "{site.url("migrator")}"
[tiers.all]
[users.web]
password = "{rig.verifier()}"
tenants = ["*"]
[catalog]
url = "{site.url("migrator", "catalog")}"
""")
    rig.output(rig.LANDLORD, "install", "--config", config, "--url", site.url("postgres"))
    rig.output(rig.LANDLORD, "tenant", "list", "--config", config)
    tenants = f"select 't' || n, n, 'all', 's' || n from generate_series(1, {schemas}) n"
    site.sql(f"insert into landlord_catalog.tenants (name, id, tier, schema) {tenants}", database="catalog")
    site.sql("vacuum analyze")
    return config


class Load:
    """Random tenants write and read, in runs of pgbench that follow each other. Any error ends the benchmark."""

    def __init__(self, site: Any, port: int, schemas: int) -> None:
        self.folder: Path = site.folder
        script = self.folder / "load.sql"
        script.write_text(TRANSACTION.format(schemas=schemas))
        url = f"postgres://web:{rig.PASSWORD}@127.0.0.1:{port}/app?sslmode=disable"
        self.command = [rig.pg_tool("pgbench"), "-n", "-c8", f"-R{RATE}", f"-T{LOAD_SECONDS}", "-l", "-f", script, url]

    def run(self) -> list[float]:
        """The latencies in milliseconds."""
        rig.output(*self.command, cwd=self.folder)
        latencies = []
        for log in self.folder.glob("pgbench_log.*"):
            # A failed transaction has a word in place of its time.
            latencies += [int(line.split()[2]) / 1000 for line in log.read_text().splitlines()]
            log.unlink()
        return latencies

    def beside(self, command: list[Any]) -> tuple[float, list[float]]:
        """Runs the command under load. Returns its seconds, and the load's latencies."""
        with ThreadPoolExecutor() as threads:
            seconds, latencies = threads.submit(timed, command), []
            while not seconds.done():
                latencies += self.run()
            return seconds.result(), latencies


def timed(command: list[Any]) -> float:
    start = time.monotonic()
    rig.output(*command)
    return time.monotonic() - start


def describe(latencies: list[float]) -> str:
    ordered = sorted(latencies)
    median, p99, most = (ordered[math.ceil(len(ordered) * share) - 1] for share in (0.5, 0.99, 1))
    return f"{len(ordered):,}, none failed; median {median:.1f} ms, p99 {p99:.0f} ms, most {most:.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemas", type=int, default=1000)
    parser.add_argument("--tables", type=int, default=10, help="in each schema")
    options = parser.parse_args()
    with rig.throwaway_site() as site:
        port, change = rig.free_port(), site.folder / "change.sql"
        config = create(site, port, options.schemas, options.tables)
        change.write_text("alter table t0 add tag text")
        command = [rig.LANDLORD, "migrate", "--config", config, "--name", "tag", "--sql", change]
        with site.serving(port, rig.LANDLORD, "serve", "--config", config):
            load = Load(site, port, options.schemas)
            load.run()
            calm = load.run()
            seconds, during = load.beside(command)
            idle, status = timed(command), timed([*command, "--status"])
        changed = site.sql("select count(*) from pg_attribute where attname = 'tag' and attrelid > 16384")
        if int(changed) != options.schemas:
            raise SystemExit("a schema lacks the column")
    print(f"| {options.schemas:,} schemas of {options.tables} tables | |\n|---|--:|")
    print(f"| A new column in each | {seconds:.1f} s |")
    print(f"| Transactions before | {describe(calm)} |")
    print(f"| … and meanwhile | {describe(during)} |")
    print(f"| A run with nothing to do | {idle:.2f} s |")
    print(f"| `--status` | {status:.1f} s |")


if __name__ == "__main__":
    main()
