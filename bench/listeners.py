"""What 10,000 listeners cost the pooler, and how soon one notification reaches them all.

Prints a Markdown table. LANDLORD_BIN and PG_BIN choose the programs. Linux only.
"""

import argparse
import select
import socket
import time
from statistics import median

from fairness_load import frame, log_in
from memory import drain
from servers import Landlord, throwaway_site


def run(connection: socket.socket, sql: str) -> None:
    connection.sendall(frame(b"Q", sql.encode() + b"\0"))
    if b"SERROR" in (tail := drain(connection)[1]):
        raise SystemExit(f"{sql} failed: {tail!r}")


def listen(port: int) -> socket.socket:
    connection: socket.socket = log_in(port, "t1", "app")
    run(connection, "listen jobs")
    return connection


def time_to_reach(sender: socket.socket, listeners: list[socket.socket]) -> float:
    """From sending NOTIFY until the last listener's socket has it, in milliseconds."""
    with select.epoll() as poll:
        for listener in listeners:
            poll.register(listener, select.EPOLLIN | select.EPOLLONESHOT)
        began, missing = time.perf_counter(), len(listeners)
        run(sender, "notify jobs, 'due'")
        while missing:
            if not (events := poll.poll(10, len(listeners))):
                raise SystemExit(f"{missing} listeners heard nothing")
            missing -= len(events)
        elapsed = time.perf_counter() - began
    if not all(listener.recv(256).endswith(b"jobs\0due\0") for listener in listeners):
        raise SystemExit("a listener got something else")
    return elapsed * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listeners", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=9, help="notifications to time; 9 by default")
    options = parser.parse_args()
    with throwaway_site() as site:
        site.load_schema()
        with Landlord().start(site) as pooler:
            sender, first = log_in(pooler.port, "t1", "app"), listen(pooler.port)
            before = pooler.resident_bytes()
            listeners = [first, *(listen(pooler.port) for _ in range(options.listeners - 1))]
            times = [time_to_reach(sender, listeners) for _ in range(options.rounds)]
            each = (pooler.resident_bytes() - before) / 1024 / len(listeners)
    print("| Listeners | KiB each | Until all have a notification, ms |\n|--:|--:|--:|")
    print(f"| {len(listeners):,} | {each:.1f} | {median(times):.0f} ({min(times):.0f} to {max(times):.0f}) |")


if __name__ == "__main__":
    main()
