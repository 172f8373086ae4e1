"""What is compared with what, and the target of each comparison."""

from dataclasses import dataclass

from servers import Landlord, PgBouncer
from work import Copy, IdleClients, LargeResults, Logins, OneRow


@dataclass
class Row:
    """The first contender is held against the second."""

    title: str
    unit: str
    target: str
    contenders: dict  # label: (server, work)
    shows_memory: bool = False


def same_work(title, unit, work):
    return Row(title, unit, "1× the rate", {
        "Landlord": (Landlord(), work("t1")),
        "PgBouncer": (PgBouncer(), work("app")),
    })


ROWS = {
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
    "workers": Row("More workers on one pool, one tenant", "transaction", "none", {
        f"Landlord, workers = {workers}": (Landlord(workers=workers), OneRow("t1", "protected"))
        for workers in (2, 1)
    }),
}
