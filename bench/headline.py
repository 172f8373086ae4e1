"""The comparisons on an application's traffic: what runs on each side, the targets, and how a row is measured."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import application
from application import Isolation
from servers import LANDLORD, SERVERS, PgBouncer, free_port, output, verifier
from traffic import Sample, Traffic

# Run and not counted ahead of each round, because the other side has just had the processor's caches.
LEAD_IN_SECONDS = 0.1


@dataclass(frozen=True)
class Side:
    """Landlord, unless `pgbouncer` is given."""

    traffic: Traffic
    isolation: Isolation = Isolation.POLICY
    reads: int = 150
    writes: int = 0
    pgbouncer: Any = None
    settings: str = ""  # top-level lines of pooler.toml


@dataclass(frozen=True)
class Comparison:
    work: str
    against: str
    target: str
    ours: Side
    theirs: Side


def with_context(work: str, target: str, traffic: Traffic, writes: int = 0) -> Comparison:
    ours = Side(traffic, reads=150 - writes, writes=writes)
    theirs = replace(ours, traffic=replace(traffic, user="app"), pgbouncer=PgBouncer())
    return Comparison(work, "PgBouncer, the same client, no reset", target, ours, theirs)


def without_isolation(work: str, target: str, traffic: Traffic) -> Comparison:
    theirs = Side(replace(traffic, user="app"), Isolation.NONE, pgbouncer=PgBouncer())
    return Comparison(work, "PgBouncer, no isolation", target, Side(traffic), theirs)


def comparisons(clients: int) -> dict[str, Comparison]:
    service = Traffic("web", context=True, clients=clients, active=clients)
    own_login = replace(service, user="t{}", context=False)
    roomy = Side(service, settings="max_prepared_statements = 2000")
    return {
        "prepared": with_context("Prepared", "1.0×, CPU 0.8×", service),
        "unnamed": with_context("Unnamed", "1.0×, CPU 0.8×", replace(service, protocol="unnamed")),
        "simple": with_context("Simple queries", "0.9×, CPU 0.8×", replace(service, protocol="simple")),
        "sealed": Comparison(
            "Prepared and sealed", "PgBouncer, the same client, resetting always", "2.0×",
            Side(service, Isolation.SEAL), Side(replace(service, user="app"), pgbouncer=PgBouncer(reset=True))),
        "zipf": without_isolation(
            "Five statements on a tenant's own login, Zipf law", "0.9×", replace(own_login, request="five")),
        "transaction": with_context(
            "A transaction of six round trips, with a write", "1.2×", replace(service, request="transaction"), 15),
        "php": without_isolation(
            "Connect, then prepare, run and close ten statements", "1.0×", replace(own_login, request="php")),
        "statements": Comparison(
            "1,000 distinct statements", "Landlord with 2", "0.9×",
            replace(roomy, reads=1000), replace(roomy, reads=2)),
        # Both sides have 100,000 records, so that PostgreSQL's work is the same.
        "tenants": Comparison(
            "100,000 tenants", "Landlord with 1,000", "0.9×",
            Side(replace(service, tenants=100_000, records=1)), Side(replace(service, records=100))),
        "one-tenant": without_isolation(
            f"One tenant, {4 * clients} clients", "0.9×",
            replace(own_login, tenants=1, records=4000, clients=4 * clients, active=4 * clients)),
    }


def landlord_config(site: Any, side: Side, port: int) -> str:
    """Defaults but for the size of the pool, all of which a lone tenant may use."""
    password, numbers = verifier(), range(1, side.traffic.tenants + 1)
    return "\n".join([
        f'listen = "127.0.0.1:{port}"\n{side.settings}',
        f'[databases.app]\nurl = "{site.url("app")}"\nmax_connections = {SERVERS}',
        f'seal_key = "{"5e" * 32}"' if side.isolation is Isolation.SEAL else "",
        "[tiers.all]",
        f"max_connections = {SERVERS}" if len(numbers) == 1 else "",
        f'[users.web]\npassword = "{password}"\ntenants = ["*"]',
        *(f'[tenants.t{n}]\nid = "{n}"\ntier = "all"' for n in numbers),
        *(f'[users.t{n}]\npassword = "{password}"\ntenant = "t{n}"' for n in numbers[:1000]),
    ])


@contextlib.contextmanager
def installed(site: Any, side: Side, schema: str) -> Iterator[Callable[[], Any]]:
    """Makes the side's tables and configuration, and gives a function that starts its pooler."""
    port = free_port()
    config = site.folder / f"{schema}.toml"
    if not side.pgbouncer:
        config.write_text(landlord_config(site, side, port))
    if side.isolation is Isolation.SEAL:
        output(LANDLORD, "install", "--config", config, "--database", "app", "--url", site.url("migrator"))
    with application.tables(site, schema, side.isolation, side.traffic.tenants, side.traffic.records):
        yield lambda: (side.pgbouncer.start(site) if side.pgbouncer
                       else site.serving(port, LANDLORD, "serve", "--config", config))
    if side.isolation is Isolation.SEAL:
        site.sql("drop schema landlord cascade")


def measure(site: Any, comparison: Comparison, rounds: int, seconds: float) -> list[list[Sample]]:
    """Our samples, then theirs. The sides take turns, and the other goes first in each round."""
    sides = {"shop1": comparison.ours, "shop2": comparison.theirs}
    samples: dict[str, list[Sample]] = {schema: [] for schema in sides}
    with contextlib.ExitStack() as stack:
        # All DDL comes first, so that no running pooler has to react to it.
        poolers = {schema: stack.enter_context(installed(site, side, schema)) for schema, side in sides.items()}
        site.sql("checkpoint")
        runs = {}
        for schema, side in sides.items():
            endpoint = stack.enter_context(poolers[schema]())
            statements = application.statements(schema, side.reads, side.writes)
            runs[schema] = stack.enter_context(side.traffic.warmed_up(endpoint, statements))
        for turn in range(rounds):
            for schema in sorted(sides, reverse=turn % 2 == 1):
                runs[schema](LEAD_IN_SECONDS)
                samples[schema].append(runs[schema](seconds))
    return list(samples.values())
