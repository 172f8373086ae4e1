"""A catalog of 100,000 tenants: time to load, memory, idle cost and time for a change to apply.

Prints a Markdown table. LANDLORD_BIN and PG_BIN choose the programs.
"""

import argparse
import os
import re
import statistics
import subprocess
import time
from pathlib import Path

from servers import LANDLORD, PASSWORD, free_port, output, pg_tool, throwaway_site, verifier

IDLE_SECONDS = 3

OWN_QUERY = """tenants_query = "select name, id, tier, settings from accounts"\n"""
OWN_TABLE = "create table accounts as select name, id, tier, settings from landlord_catalog.tenants"
LOGINS = "insert into landlord_catalog.users select name, '{}', name from landlord_catalog.tenants"


def write_config(site, port, more=""):
    path = site.folder / "catalog.toml"
    path.write_text(f"""listen = "127.0.0.1:{port}"
[databases.app]
url = "{site.url("app")}"
owner_url = "{site.url("migrator")}"
[databases.app.stamps.east]
url = "{site.url("app", "east")}"
owner_url = "{site.url("migrator", "east")}"
[users.web]
password = "{verifier()}"
tenants = ["*"]
[catalog]
url = "{site.url("migrator", "catalog")}"
{more}""")
    return path


def in_catalog(site, sql):
    return site.sql(sql, role="migrator", database="catalog")


def plan_of(port, tenant):
    """Through a new login, so each poll costs one psql."""
    url = f"postgres://web.{tenant}@127.0.0.1:{port}/app"
    environment = {**os.environ, "PGPASSWORD": PASSWORD}
    return output(pg_tool("psql"), "-XAtc", "select current_setting('app.plan', true)", url, env=environment).strip()


def delays(site, port, update, tenant, times):
    """Seconds from starting `update` until a client of `tenant` sees it, as median and maximum."""
    taken = []
    for _ in range(times):
        value, start = os.urandom(4).hex(), time.monotonic()
        in_catalog(site, update.replace("PLAN", f"""jsonb_build_object('app.plan', '{value}')"""))
        while plan_of(port, tenant) != value:
            if time.monotonic() - start > 60:
                raise SystemExit("a change did not arrive")
        taken.append(time.monotonic() - start)
    return f"{statistics.median(taken) * 1000:.0f} / {max(taken) * 1000:.0f}"


def status(pid, key):
    return int(re.search(rf"{key}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def measure(site, title, more="", table="landlord_catalog.tenants"):
    port, start = free_port(), time.monotonic()
    with site.serving(port, LANDLORD, "serve", "--config", write_config(site, port, more)) as pooler:
        plan_of(port, "t1")
        loaded, cpu = time.monotonic() - start, pooler.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        idle, memory = (pooler.cpu_seconds() - cpu) / IDLE_SECONDS, status(pooler.pid, "VmRSS") / 1024
        connections = site.sql("select count(*) from pg_stat_activity where usename in ('app', 'migrator')").strip()
        one = f"update {table} set settings = PLAN where name = 't2'; notify landlord_catalog"
        tier = "update landlord_catalog.tiers set limits = jsonb_build_object('settings', PLAN)"
        one, tier = delays(site, port, one, "t2", 7), delays(site, port, tier, "t1", 3)
        peak = status(pooler.pid, "VmHWM") / 1024
    print(f"| {title} | {loaded:.2f} | {memory:.0f} | {peak:.0f} | {max(idle, 0):.1%} | {connections} | {one} | {tier} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=100_000)
    tenants = parser.parse_args().tenants
    with throwaway_site() as site:
        site.sql("create role app login; create role migrator login", database="postgres")
        for database in ("app", "east", "catalog"):
            site.sql(f"create database {database} owner migrator", database="postgres")
        output(LANDLORD, "tenant", "list", "--config", write_config(site, free_port()))
        add = """insert into landlord_catalog.tenants (name, id, tier)
                 select 't' || n, n, 'free' from generate_series({}, {}) n; analyze"""
        print("| Catalog | Load, s | MiB | Peak MiB | Idle CPU | Connections | One tenant changes, ms | A tier changes, ms |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        in_catalog(site, "insert into landlord_catalog.tiers values ('free');" + add.format(1, 10))
        measure(site, "10 tenants")
        in_catalog(site, add.format(11, tenants))
        measure(site, f"{tenants:,} tenants")
        in_catalog(site, OWN_TABLE)
        measure(site, "… from your own query", OWN_QUERY, table="accounts")
        in_catalog(site, LOGINS.format(verifier()) + "; analyze")
        measure(site, "… with a login each")


if __name__ == "__main__":
    main()
