"""The kinds of load. Each is run once against an endpoint, and gives one Sample."""

import functools
import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

from servers import HERE, PASSWORD, output, pg_tool


@dataclass
class Sample:
    rate: float  # units of work a second
    cpu: float  # the pooler's microseconds a unit
    memory: float = 0  # the pooler's KiB a client
    server_cpu: float = 0  # PostgreSQL's microseconds a unit


@functools.cache
def load_program():
    if "LOAD_BIN" in os.environ:
        return os.environ["LOAD_BIN"]
    crate = HERE / "load"
    output("cargo", "build", "--release", "--locked", "--target-dir", crate / "target", cwd=crate)
    return crate / "target/release/load"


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
    """Transactions that read one row by its key, from bench/load, whose Plan explains the fields."""

    user: str
    table: str
    context: str = "login"
    tenants: int = 1
    clients: int = 64
    active: int = 64
    rows: int = 100
    prepared: bool = True

    def run(self, endpoint, seconds):
        plan = {**asdict(self), "port": endpoint.port, "password": PASSWORD, "seconds": seconds}
        command = [load_program(), *(f"{name}={str(value).lower()}" for name, value in plan.items())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as load:
            load.stdout.readline()
            before, server_before = endpoint.cpu_seconds(), endpoint.site.cpu_seconds()
            result = json.loads(load.stdout.readline() or "null")
            if not result:
                raise SystemExit(f"the load failed: {self}")
            each = 1e6 / max(1, result["count"])
            cpu, server_cpu = endpoint.cpu_seconds() - before, endpoint.site.cpu_seconds() - server_before
            rate = result["count"] / result["seconds"]
            return Sample(rate, cpu * each, endpoint.resident_bytes() / 1024, server_cpu * each)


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
class Pgbench:
    """One pgbench for each of four tenants. `user` has `{}` for the tenant."""

    user: str
    mode: str
    clients: int
    by_hand: bool = False
    in_options: bool = False

    def run(self, endpoint, seconds):
        # \gset fails unless there is exactly one row.
        query = "select tenant_id, total from protected where id = :id \\gset\n"
        if self.by_hand:
            query = f"begin;\nselect set_config('app.tenant_id', :tenant, true);\n{query}commit;\n"
        script = f"\\set id 100 * :tenant + random(0, 99)\n{query}"
        each = self.clients // 4

        def one(tenant):
            options = {"PGOPTIONS": f"-c app.tenant_id={tenant}"} if self.in_options else {}
            env = libpq(endpoint, self.user.format(tenant), **options)
            # pgbench blocks its thread while it prepares, which deadlocks if that thread holds the servers.
            threads = each if self.mode == "prepared" else 1
            return pgbench(script, seconds, env, "-M", self.mode, "-c", each, "-j", threads, "-D", f"tenant={tenant}")

        with ThreadPoolExecutor(4) as threads:
            return metered(endpoint, lambda: map(sum, zip(*threads.map(one, range(1, 5)))))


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
