"""COPY FROM through Landlord into a table with row security, against the same table without it.

Prints a Markdown table. LANDLORD_BIN and PG_BIN choose the programs.
"""

import argparse
import statistics

import servers as rig
from schema import TENANT, Pooler

TABLES = {"open": "No row security", "protected": "Row security"}
SCHEMA = f"""
    create table open (tenant_id bigint not null default {TENANT}, id bigint generated always as identity,
        title text, total numeric, at timestamptz, primary key (tenant_id, id));
    comment on table open is 'landlord:ignore';
    create table protected (like open including all);
    alter table protected enable row level security;
    create policy own on protected using (tenant_id = (select {TENANT}));
    grant insert on open, protected to app;"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rates: dict[str, list[float]] = {table: [] for table in TABLES}
    with rig.throwaway_site() as site:
        site.sql("create role app login; create database app", database="postgres")
        site.sql(SCHEMA)
        data = site.folder / "rows.csv"
        data.write_text("".join(f"item {n},{n}.50,2024-01-01 12:00:00+00\n" for n in range(options.rows)))
        pooler = Pooler(site, "app", 1)
        with site.serving(pooler.port, rig.LANDLORD, "serve", "--config", pooler.config):
            for _ in range(options.rounds):
                for table in TABLES:
                    site.sql(f"truncate {table}; checkpoint")
                    took = pooler.milliseconds([rf"\copy public.{table} (title, total, at) from '{data}' csv"])
                    rates[table].append(options.rows / took * 1000)
    print("| Table | Rows a second | Ratio |\n|---|--:|--:|")
    for table, title in TABLES.items():
        rate = statistics.median(rates[table])
        print(f"| {title} | {rate:,.0f} | {rate / statistics.median(rates['open']):.2f} |")


if __name__ == "__main__":
    main()
