"""Runs PostgreSQL through PgBouncer and through Landlord, and prints Markdown tables.

PgBouncer 1.25 or later comes from PATH or the variable PGBOUNCER. LANDLORD_BIN and PG_BIN choose the rest.
"""

import argparse
import os
import sys
from statistics import median

from headline import comparisons
from rows import ROWS
from servers import LANDLORD, PGBOUNCER, SERVERS, PgBouncer, output, pg_tool, throwaway_site
from summary import measured_lines, print_as_they_come, print_table, spread


def measure(site, row, rounds, seconds):
    """Contenders take turns, and another goes first in each round, so that drift hits all alike."""
    contenders = [(label, server, work) for label, (server, work) in row.contenders.items()
                  if PGBOUNCER or not isinstance(server, PgBouncer)]
    samples = {label: [] for label, _, _ in contenders}
    for turn in range(rounds):
        first = turn % len(contenders)
        for label, server, work in contenders[first:] + contenders[:first]:
            with server.start(site) as endpoint:
                samples[label].append(work.run(endpoint, seconds))
    return samples


def report(name, row, samples):
    columns = {"memory": ("KiB per client", 2)} if row.shows_memory else {
        "rate": ("MB per second" if row.unit == "MB" else f"{row.unit.capitalize()}s per second", 0),
        "cpu": (f"Pooler CPU, µs per {row.unit}", 1),
    }
    if not row.shows_memory and any(run.server_cpu for runs in samples.values() for run in runs):
        columns["server_cpu"] = ("PostgreSQL's", 0)
    figures = {label: [[getattr(run, key) for run in runs] for key in columns] for label, runs in samples.items()}
    print(f"\n### {row.title} (`{name}`)\n")
    print("| | " + " | ".join(heading for heading, _ in columns.values()) + " |\n|---" + "|---" * len(columns) + "|")
    for label, series in figures.items():
        cells = (spread(values, digits) if any(values) else "" for values, (_, digits) in zip(series, columns.values()))
        print(f"| {label} | {' | '.join(cells)} |")
    ours, theirs = list(row.contenders)[:2]
    if theirs in figures:
        pairs = zip(figures[ours], figures[theirs])
        ratios = (spread([a / b for a, b in zip(*pair)], 2) if all(pair[1]) else "" for pair in pairs)
        print(f"| **First to second** (target: {row.target}) | {' | '.join(ratios)} |")
    sys.stdout.flush()


def describe(rounds, seconds):
    programs = [LANDLORD, pg_tool("postgres"), *([PGBOUNCER] if PGBOUNCER else [])]
    print(", ".join(output(program, "--version").splitlines()[0] for program in programs) + ".")
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start.",
          f"Median (least to most) of {rounds} rounds of {seconds:g} s; ratios are taken within a round.")
    if not PGBOUNCER:
        print("PgBouncer is left out: put it on PATH, or name it in PGBOUNCER.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = ["headline", *comparisons(SERVERS), *ROWS]
    parser.add_argument("rows", nargs="*", metavar="ROW",
                        help=f"any of {', '.join(known)}; `headline` is the ten after it; all by default")
    parser.add_argument("--rounds", type=int, help="runs of each contender; 5 by default")
    parser.add_argument("--seconds", type=float, help="length of a run; 2 by default")
    parser.add_argument("--quick", action="store_true", help="3 rounds of 1 s")
    parser.add_argument("--clients", type=int, default=SERVERS, help="requests in flight in the headline; 16 by default")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(known):
        parser.error(f"no such row: {', '.join(unknown)}. There are: {', '.join(known)}")
    rounds, seconds = options.rounds or (3 if options.quick else 5), options.seconds or (1 if options.quick else 2)

    names = options.rows or known
    headline = {name: row for name, row in comparisons(options.clients).items() if {name, "headline"} & set(names)}

    describe(rounds, seconds)
    with throwaway_site() as site:
        site.load_schema()
        lines = print_as_they_come(measured_lines(site, headline, rounds, seconds))
        for name in filter(ROWS.get, names):
            report(name, ROWS[name], measure(site, ROWS[name], rounds, seconds))
    print_table(lines)


if __name__ == "__main__":
    main()
