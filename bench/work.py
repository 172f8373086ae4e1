"""The kinds of load. Each is run once against an endpoint, and gives one Sample."""

import os
import re
import time
from dataclasses import dataclass, replace

from servers import PASSWORD, output, pg_tool
from traffic import Sample, Traffic


def libpq(endpoint, user, sslmode="disable", **more):
    login = {"PGHOST": "127.0.0.1", "PGPORT": str(endpoint.port), "PGDATABASE": "app", "PGUSER": user}
    return {**os.environ, **login, "PGPASSWORD": PASSWORD, "PGSSLMODE": sslmode, "PGGSSENCMODE": "disable", **more}


def pgbench(script, seconds, env, *options):
    """Transactions done, and done a second."""
    command = [pg_tool("pgbench"), "-n", "-f", "-", "-T", max(1, round(seconds)), *options]
    report = output(*command, input=script, env=env)
    return int(re.search(r"processed: (\d+)", report)[1]), float(re.search(r"tps = ([\d.]+)", report)[1])


def metered(endpoint, work):
    before = endpoint.cpu_seconds()
    count, rate = work()
    return Sample(rate, (endpoint.cpu_seconds() - before) / count * 1e6)


@dataclass(frozen=True)
class OneRow:
    """One tenant's transactions that read one row by its key, 64 at a time, from bench/load."""

    user: str
    table: str
    clients: int = 64

    def run(self, endpoint, seconds):
        traffic = Traffic(self.user, tenants=1, records=100, clients=self.clients, active=64)
        with traffic.warmed_up(endpoint, [f"1 select tenant_id, total from {self.table} where id = $1"]) as run:
            return run(seconds)


@dataclass(frozen=True)
class IdleClients:
    """Growth from 64 clients to 10,064, each of which has run a prepared statement. Needs a new pooler."""

    user: str
    table: str

    def run(self, endpoint, _seconds):
        few = OneRow(self.user, self.table)
        before, after = few.run(endpoint, 0.5), replace(few, clients=10_064).run(endpoint, 0.5)
        return replace(after, memory=(after.memory - before.memory) / 10_000)


@dataclass(frozen=True)
class Logins:
    """Connect, one trivial query, disconnect, from eight clients."""

    user: str
    sslmode: str

    def run(self, endpoint, seconds):
        env = libpq(endpoint, self.user, self.sslmode)
        return metered(endpoint, lambda: pgbench("select 1", seconds, env, "-C", "-c", 8, "-j", 8))


@dataclass(frozen=True)
class LargeResults:
    """Results of 10 MB in 10,000 rows, to two clients. The unit is a megabyte."""

    user: str

    def run(self, endpoint, seconds):
        env = libpq(endpoint, self.user)
        return metered(endpoint, lambda: (10 * n for n in pgbench("table wide", seconds, env, "-c", 2, "-j", 2)))


@dataclass(frozen=True)
class Copy:
    """COPY of 10 MB at a time by one psql. The unit is a megabyte."""

    user: str
    inwards: bool

    def run(self, endpoint, seconds):
        lines = os.memfd_create("lines")
        os.write(lines, (b"x" * 999 + b"\n") * 10_000)
        command = f"\\copy sink from '/dev/fd/{lines}'\n" if self.inwards else "\\copy wide to '/dev/null'\n"
        times = max(5, round(seconds * 25))

        def work():
            start = time.monotonic()
            output(pg_tool("psql"), "-Xq", "-v", "ON_ERROR_STOP=1", input=command * times,
                   env=libpq(endpoint, self.user), pass_fds=[lines])
            return 10 * times, 10 * times / (time.monotonic() - start)

        with os.fdopen(lines):
            return metered(endpoint, work)
