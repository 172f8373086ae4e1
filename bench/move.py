"""Moving a tenant under 200 writes a second: the hold, the total time, and a neighbour's latency meanwhile.

Prints a Markdown table. LANDLORD_BIN and PG_BIN choose the programs.
"""

import argparse
import re
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from servers import LANDLORD, PASSWORD, Site, free_port, output, pg_tool, throwaway_site

from catalog import write_config

RATE = 200
NEIGHBOUR_ROWS = 10_000
TENANT = "nullif(current_setting('app.tenant_id', true), '')::bigint"

TABLE = f"create table orders (tenant_id bigint not null default {TENANT}, id bigint not null, note text);"
# The key and the policy come after the rows, which is the quickest way to load them.
FINISH = f"""
    set maintenance_work_mem = '512MB';
    alter table orders add primary key (tenant_id, id);
    alter table orders enable row level security, force row level security;
    create policy own on orders using (tenant_id = {TENANT});
    grant select, insert, update, delete on orders to app;
    vacuum analyze orders;"""

UPDATE = "update orders set note = md5(random()::text) where id = :id"
WRITES = [
    UPDATE,
    "insert into orders (id, note) values (-:id, 'new') on conflict do nothing",
    "delete from orders where id = :id",
]


@dataclass(frozen=True)
class Sample:
    """One transaction: when it ended, and how long after it was due."""

    ended: float
    ms: float


class Load:
    """Four pgbench clients of one tenant, which make RATE writes a second between them until they are stopped."""

    def __init__(self, site: Site, port: int, tenant: str, rows: int, writes: list[str]) -> None:
        self.folder = site.folder / f"{tenant}-{port}"
        self.folder.mkdir()
        command = [str(pg_tool("pgbench")), "-n", "-c4", f"-R{RATE}", "-T86400", "-l"]
        for number, write in enumerate(writes):
            script = self.folder / f"{number}.sql"
            script.write_text(f"\\set id random(1, {rows})\n{write}\n")
            command += ["-f", str(script)]
        command.append(f"postgres://web.{tenant}:{PASSWORD}@127.0.0.1:{port}/app")
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> list[Sample]:
        # pgbench takes SIGALRM for the end of its time, and so writes out its log.
        self.process.send_signal(signal.SIGALRM)
        if self.process.wait():
            raise SystemExit("a client got an error")
        lines = [line.split() for log in self.folder.glob("pgbench_log.*") for line in log.read_text().splitlines()]
        return [Sample(int(line[4]) + int(line[5]) / 1e6, int(line[2]) / 1000) for line in lines]


def p99(samples: list[Sample], start: float, end: float) -> float:
    latencies = sorted(sample.ms for sample in samples if start <= sample.ended <= end)
    return latencies[len(latencies) * 99 // 100]


def create_databases(site: Site, rows: int) -> None:
    """t1 is to move. The tenants t2 and t3 share its table, at the source and at the destination."""
    site.sql("create role app login; create role migrator login", database="postgres")
    for database in ("app", "east", "catalog"):
        site.sql(f"create database {database} owner migrator", database="postgres")
    fill = "insert into orders select {}, n, repeat('x', 32) from generate_series(1, {}) n;"
    at_source = fill.format(1, rows) + fill.format(2, NEIGHBOUR_ROWS)
    site.sql(TABLE + at_source + FINISH, role="migrator")
    site.sql(TABLE + fill.format(3, NEIGHBOUR_ROWS) + FINISH, role="migrator", database="east")
    site.sql("checkpoint")


def recycle_wal(site: Site) -> None:
    """A server that has run for a while reuses its WAL files. A new one stalls all commits as it fills each with zeros."""
    site.sql("alter system set min_wal_size = '1GB'; select pg_reload_conf();")
    site.sql("select pg_logical_emit_message(false, '', ''), pg_switch_wal();" * 64 + "checkpoint")


def add_tenants(site: Site, config: Path) -> None:
    output(LANDLORD, "tenant", "list", "--config", config)
    entries = """set search_path = landlord_catalog; insert into tiers values ('free');
        insert into tenants (name, id, tier, stamp) values ('t1', 1, 'free', null), ('t2', 2, 'free', null), ('t3', 3, 'free', 'east')"""
    site.sql(entries, role="migrator", database="catalog")


def measure(site: Site, rows: int, calm_seconds: float) -> str:
    port = free_port()
    config = write_config(site, port)
    add_tenants(site, config)
    with (
        site.serving(port, LANDLORD, "serve", "--config", config),
        Load(site, port, "t1", rows, WRITES) as mover,
        Load(site, port, "t2", NEIGHBOUR_ROWS, [UPDATE]) as at_source,
        Load(site, port, "t3", NEIGHBOUR_ROWS, [UPDATE]) as at_destination,
    ):
        time.sleep(1 + calm_seconds)
        start = time.time()
        report = output(LANDLORD, "tenant", "move", "t1", "--stamp", "east", "--config", config)
        end = time.time()
        waits, neighbours = mover.stop(), [at_source.stop(), at_destination.stop()]
    held = re.findall(r"held for +(\d+)", report)[0]
    latencies = (f"{p99(it, start - calm_seconds, start):.1f} → {p99(it, start, end):.1f}" for it in neighbours)
    longest = max(sample.ms for sample in waits if sample.ended >= start)
    return f"| {rows:,} | {end - start:.0f} | {held} | {longest:.0f} | {' | '.join(latencies)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--calm", type=float, default=10, help="seconds to measure the neighbours before the move")
    parser.add_argument("--new-wal", action="store_true", help="leave the server with few WAL files to reuse")
    arguments = parser.parse_args()
    print("| Rows | Total, s | Hold, ms | Longest wait, ms | Neighbour's p99 at the source, ms | … at the destination |")
    print("|--:|--:|--:|--:|--:|--:|")
    for rows in arguments.rows:
        with throwaway_site() as site:
            create_databases(site, rows)
            if not arguments.new_wal:
                recycle_wal(site)
            print(measure(site, rows, arguments.calm), flush=True)


if __name__ == "__main__":
    main()
