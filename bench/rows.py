"""What is compared with what, and the target of each comparison."""

from dataclasses import dataclass, replace

from servers import Direct, Landlord, PgBouncer
from work import Copy, IdleClients, LargeResults, Logins, OneRow, Pgbench


@dataclass
class Row:
    """The first contender is held against the second; any others are there for scale."""

    title: str
    unit: str
    target: str
    contenders: dict  # label: (server, work)
    shows_memory: bool = False


def with_pgbench(mode):
    return Row(f"pgbench -M {mode}, four tenants", "transaction", "2× the rate", {
        "Landlord": (Landlord(4), Pgbench("t{}", mode, 64)),
        "PgBouncer, context by hand, reset": (PgBouncer(reset=True), Pgbench("app", mode, 64, by_hand=True)),
        "Direct, 16 private connections": (Direct(), Pgbench("app", mode, 16, in_options=True)),
    })


def many_tenants(title, target, sealed):
    by_hand = OneRow("app", "protected", "by-hand", 1000)
    pipelined = replace(by_hand, context="pipelined")
    direct = replace(pipelined, clients=16, active=16)
    table, reset = ("sealed", "reset") if sealed else ("protected", "no reset")
    landlord, pgbouncer = Landlord(1000, sealed), PgBouncer(reset=sealed)
    return Row(title, "transaction", target, {
        "Landlord, a login for each tenant": (landlord, OneRow("t{}", table, tenants=1000, clients=1000)),
        f"PgBouncer, context by hand, {reset}": (pgbouncer, by_hand),
        "Landlord, service login, context pipelined": (landlord, replace(pipelined, user="web", table=table)),
        "Landlord, service login, context by hand": (landlord, replace(by_hand, user="web", table=table)),
        f"PgBouncer, context pipelined, {reset}": (pgbouncer, pipelined),
        "Direct, 16 connections, context pipelined": (Direct(), direct),
        "Direct, 16 connections, reset and context pipelined": (Direct(), replace(direct, context="after-reset")),
    })


def one_tenant(title, target, prepared):
    plain = OneRow("app", "unprotected", prepared=prepared)
    return Row(title, "transaction", target, {
        "Landlord": (Landlord(prepare_unnamed=not prepared), OneRow("t1", "protected", prepared=prepared)),
        "PgBouncer, no isolation": (PgBouncer(), plain),
        "PgBouncer, context pipelined": (PgBouncer(), replace(plain, table="protected", context="pipelined")),
        "Direct, 16 connections, no isolation": (Direct(), replace(plain, clients=16, active=16)),
    })


def many_tenants_unnamed():
    unnamed = OneRow("t{}", "protected", tenants=1000, clients=1000, prepared=False)
    by_hand = OneRow("app", "protected", "by-hand", 1000, prepared=False)
    return Row("1,000 tenants in turn, unnamed statements, unsealed", "transaction", "none", {
        "Landlord": (Landlord(1000), unnamed),
        "PgBouncer, context by hand, reset": (PgBouncer(reset=True), by_hand),
        "Landlord, cached": (Landlord(1000, prepare_unnamed=True), unnamed),
        "Landlord, one tenant": (Landlord(), OneRow("t1", "protected", prepared=False)),
    })


def same_work(title, unit, work):
    return Row(title, unit, "1× the rate", {
        "Landlord": (Landlord(), work("t1")),
        "PgBouncer": (PgBouncer(), work("app")),
    })


ROWS = {
    "pgbench-prepared": with_pgbench("prepared"),
    "pgbench-unnamed": with_pgbench("extended"),
    "sealed": many_tenants("1,000 tenants in turn, prepared, sealed", "3× the rate", sealed=True),
    "unsealed": many_tenants("1,000 tenants in turn, prepared, unsealed", "2× the rate", sealed=False),
    "unnamed-tenants": many_tenants_unnamed(),
    "prepared": one_tenant("One tenant, prepared", "0.9× the rate, at most 0.9× the CPU", prepared=True),
    "unnamed": one_tenant("One tenant, unnamed statements, cached", "1.25× the rate", prepared=False),
    "results": same_work("Large results", "MB", LargeResults),
    "copy-out": same_work("COPY out", "MB", lambda user: Copy(user, inwards=False)),
    "copy-in": same_work("COPY in", "MB", lambda user: Copy(user, inwards=True)),
    "logins": same_work("New connections, SCRAM", "login", lambda user: Logins(user, "disable")),
    "tls-logins": same_work("New connections, SCRAM over TLS", "login", lambda user: Logins(user, "require")),
    "memory": Row("Memory of 10,000 idle clients", "client", "at most 4 KiB", {
        "Landlord": (Landlord(), IdleClients("t1", "protected")),
        "PgBouncer": (PgBouncer(), IdleClients("app", "unprotected")),
    }, shows_memory=True),
    "clients": Row("More clients, 64 at work at a time", "transaction", "flat", {
        f"Landlord, {clients:,} clients": (Landlord(), OneRow("t1", "protected", clients=clients))
        for clients in (10_000, 100)
    }),
    "tenants": Row("More tenants, in turn through a service login", "transaction", "flat", {
        f"Landlord, {tenants:,} tenants": (Landlord(tenants), OneRow("web", "protected", "pipelined", tenants, rows=1))
        for tenants in (100_000, 10, 1000)
    }),
    "workers": Row("More workers on one pool, one tenant", "transaction", "none", {
        f"Landlord, workers = {workers}": (Landlord(workers=workers), OneRow("t1", "protected"))
        for workers in (2, 1)
    }),
}
