"""Starts bench/load and measures its runs."""

import contextlib
import functools
import os
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from servers import HERE, PASSWORD, SERVERS, Endpoint, output


@dataclass
class Sample:
    rate: float  # units of work a second
    cpu: float  # the pooler's microseconds a unit
    memory: float = 0  # the pooler's KiB a client
    server_cpu: float = 0  # PostgreSQL's microseconds a unit
    load_cpu: float = 0  # bench/load's microseconds a unit


@functools.cache
def load_program() -> str:
    if "LOAD_BIN" in os.environ:
        return os.environ["LOAD_BIN"]
    crate = HERE / "load"
    output("cargo", "build", "--release", "--locked", "--target-dir", crate / "target", cwd=crate)
    return str(crate / "target/release/load")


@dataclass(frozen=True)
class Traffic:
    """The arguments of bench/load, whose Plan explains them."""

    user: str
    context: bool = False
    request: Literal["single", "five", "transaction", "php"] = "single"
    protocol: Literal["prepared", "unnamed", "simple"] = "prepared"
    tenants: int = 1000
    records: int = 4
    clients: int = SERVERS
    active: int = SERVERS

    @contextlib.contextmanager
    def warmed_up(self, endpoint: Any, statements: list[str]) -> Iterator[Callable[[float], Sample]]:
        """Gives a function that runs the traffic for some seconds. The clients stay connected between runs."""
        file = endpoint.site.folder / f"{endpoint.port}.statements"
        file.write_text("\n".join(statements))
        plan = {**asdict(self), "context": str(self.context).lower(), "port": endpoint.port, "password": PASSWORD,
                "servers": SERVERS, "statements": file}
        command = [load_program(), *(f"{name}={value}" for name, value in plan.items())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as load:
            meters = (endpoint, endpoint.site, Endpoint(endpoint.site, 0, load.pid))

            def answer() -> str:
                if load.stdout and (line := load.stdout.readline()):
                    return str(line)
                raise SystemExit(f"the load failed: {self}")

            def run(seconds: float) -> Sample:
                before = [meter.cpu_seconds() for meter in meters]
                print(seconds, file=load.stdin, flush=True)
                count, elapsed = map(float, answer().split())
                cpu, server_cpu, load_cpu = (
                    (meter.cpu_seconds() - start) / count * 1e6 for meter, start in zip(meters, before, strict=True))
                return Sample(count / elapsed, cpu, endpoint.resident_bytes() / 1024, server_cpu, load_cpu)

            try:
                answer()
                yield run
            finally:
                load.kill()
