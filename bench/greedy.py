"""The pooler's memory, and another tenant's latency, while one tenant's clients ask as much of it as they can.

Prints a Markdown table. LANDLORD_BIN and PG_BIN choose the programs. Linux only.
"""

import argparse
import multiprocessing
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles
from typing import Any

from fairness_load import frame, log_in
from memory import INTERVAL, ask, drain, mebibytes
from servers import SERVERS, Landlord, throwaway_site

MIB = 1 << 20
SYNC = frame(b"S", b"")
SETTLING_SECONDS = 10


def query(sql: bytes) -> bytes:
    return bytes(frame(b"Q", sql + b"\0"))


def send(port: int, messages: bytes) -> socket.socket:
    connection: socket.socket = log_in(port, "t1", "app")
    connection.sendall(messages)
    return connection


def queued_statements(port: int) -> None:
    holders = [send(port, query(b"begin; select 1")) for _ in range(SERVERS)]
    text = query(b"select 1 --" + b"x" * 30 * MIB)
    with ThreadPoolExecutor(40) as threads:
        answers = [threads.submit(lambda: drain(send(port, text))) for _ in range(40)]
        time.sleep(2)
        for holder in holders:
            holder.close()
        for answer in answers:
            answer.result()


def same_statements(port: int) -> None:
    texts = (f"s{n}\0select {n} --{'x' * 30_000}\0\0\0".encode() for n in range(20))
    batch, clients = b"".join(frame(b"P", text) for text in texts) + SYNC, []
    for _ in range(300):
        clients.append(send(port, batch))
        drain(clients[-1])


def long_values_list(port: int) -> None:
    """The list ends in a syntax error, which spares PostgreSQL the planning."""
    drain(send(port, query(b"insert into protected values " + b"(1, 1, 1), " * (50 * MIB // 11) + b")")))


def refused_batch(port: int) -> None:
    text = b"\0insert into protected values (1, 1, 1)" + b", (1, 1, 1)" * (MIB // 11) + b"\0\0\0"
    refused = frame(b"P", b"\0set app.tenant_id = 2\0\0\0")
    run = frame(b"B", bytes(8)) + frame(b"E", bytes(5))
    drain(send(port, refused + run + frame(b"P", text) + run * 4000 + SYNC))


CASES: dict[str, tuple[str, Callable[[int], None]]] = {
    "queued": ("40 statements of 30 MiB, while all its servers are taken for 2 s", queued_statements),
    "same": ("The same 20 statements of 30 kB, prepared by each of 300 clients", same_statements),
    "values": ("A VALUES list of 50 MiB", long_values_list),
    "refused": ("A refused batch with a statement of 1 MiB and 4,000 Binds", refused_batch),
}


def measure(site: Any, work: Callable[[int], None]) -> list[float]:
    """A new pooler each time, so that its high-water mark is this work's."""
    with Landlord(tenants=2).start(site) as pooler:
        neighbour = log_in(pooler.port, "t2", "app")
        for _ in range(100):
            ask(neighbour)
        before, latencies = mebibytes(pooler.pid, "VmRSS"), [ask(neighbour)]
        worker = multiprocessing.get_context("fork").Process(target=work, args=(pooler.port,), daemon=True)
        worker.start()
        while worker.is_alive():
            latencies.append(ask(neighbour))
            time.sleep(INTERVAL)
        if worker.exitcode:
            raise SystemExit("the load failed")
        time.sleep(SETTLING_SECONDS)
        memory = [before, mebibytes(pooler.pid, "VmHWM"), mebibytes(pooler.pid, "VmRSS")]
        return [*memory, quantiles(latencies, n=100, method="inclusive")[98], max(latencies)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}. There are: {', '.join(CASES)}")
    print(f"| One tenant sends | MiB before | At most | {SETTLING_SECONDS} s after | Neighbour's p99, ms | Worst |")
    print("|---" + "|--:" * 5 + "|")
    with throwaway_site() as site:
        site.load_schema()
        for title, work in (CASES[name] for name in options.cases or CASES):
            print(f"| {title} | " + " | ".join(f"{figure:.0f}" for figure in measure(site, work)) + " |", flush=True)


if __name__ == "__main__":
    main()
