"""The pooler's memory, and another tenant's latency, while one client is huge, slow or never logs in.

Prints a Markdown table. LANDLORD_BIN and PG_BIN choose the programs. Linux only.
"""

import argparse
import multiprocessing
import socket
import struct
import time
from pathlib import Path
from statistics import median, quantiles

from fairness_load import READY, frame, log_in
from servers import Landlord, throwaway_site

MB = 1_000_000
INTERVAL = 0.002


def drain(connection, bytes_per_second=None):
    """Reads up to ReadyForQuery, and returns how many bytes came and the last of them."""
    began, total, tail = time.monotonic(), 0, b""
    while not tail.endswith(READY):
        data = connection.recv(256 * 1024)
        if not data:
            raise SystemExit(f"the pooler closed the connection: {tail!r}")
        total, tail = total + len(data), (tail + data[-200:])[-200:]
        if bytes_per_second:
            time.sleep(max(0, began + total / bytes_per_second - time.monotonic()))
    return total, tail


def nothing(_port):
    time.sleep(2)


def slow_reader(rows, width):
    def work(port):
        connection = log_in(port, "t1", "app")
        sql = f"select repeat('x', {width}) from generate_series(1, {rows})"
        connection.sendall(frame(b"Q", sql.encode() + b"\0"))
        time.sleep(1)
        total, tail = drain(connection, 200 * MB)
        if total < rows * width:
            raise SystemExit(f"only {total} bytes came: {tail!r}")
    return work


def large_parameter(port):
    connection, size, piece = log_in(port, "t1", "app"), 100 * MB, b"x" * MB
    opening = b"\0\0" + struct.pack("!hhi", 0, 1, size)
    connection.sendall(frame(b"P", b"\0select octet_length($1::text)\0\0\0"))
    connection.sendall(b"B" + struct.pack("!i", 4 + len(opening) + size + 2) + opening)
    for _ in range(size // MB):
        connection.sendall(piece)
        time.sleep(0.005)
    connection.sendall(b"\0\0" + frame(b"E", bytes(5)) + frame(b"S", b""))
    if str(size).encode() not in (tail := drain(connection)[1]):
        raise SystemExit(f"the parameter did not arrive: {tail!r}")


def large_statement(port):
    connection = log_in(port, "t1", "app")
    connection.sendall(frame(b"Q", b"select octet_length('" + b"x" * (60 * MB) + b"')\0"))
    if str(60 * MB).encode() not in (tail := drain(connection)[1]):
        raise SystemExit(f"the statement did not arrive: {tail!r}")


def half_logins(port):
    """A third each say nothing, stop inside a startup packet of the largest size, and stop inside SCRAM."""
    first = b"n,,n=,r=0123456789abcdef01234567"
    openings = [b"", struct.pack("!ii", 10_000, 3 << 16) + b"x" * 9_000, frame(b"", b"\0\3\0\0user\0t1\0\0")]
    held = []
    for number in range(8_000):
        held.append(connection := socket.create_connection(("127.0.0.1", port), timeout=30))
        connection.sendall(openings[number % 3])
        if number % 3 == 2:
            connection.recv(1024)
            connection.sendall(frame(b"p", b"SCRAM-SHA-256\0" + struct.pack("!i", len(first)) + first))
    time.sleep(1)


CASES = {
    "quiet": ("Nothing", nothing),
    "rows": ("A 1 GB result in rows of 1 kB, unread for 1 s and then read at 200 MB/s", slow_reader(MB, 1000)),
    "wide": ("The same in rows of 100 MB", slow_reader(10, 100 * MB)),
    "parameter": ("A 100 MB parameter", large_parameter),
    "statement": ("A statement of 60 MB", large_statement),
    "logins": ("8,000 half-finished logins", half_logins),
}


def mebibytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def ask(connection):
    began = time.perf_counter()
    connection.sendall(frame(b"Q", b"select total from protected where id = 207\0"))
    if b"SELECT 1\0" not in (tail := drain(connection)[1]):
        raise SystemExit(f"the neighbour's query failed: {tail!r}")
    return (time.perf_counter() - began) * 1000


def measure(site, work):
    """A new pooler each time, so that its high-water mark is this work's."""
    with Landlord(tenants=2).start(site) as pooler:
        neighbour = log_in(pooler.port, "t2", "app")
        for _ in range(100):
            ask(neighbour)
        before, latencies = mebibytes(pooler.pid, "VmRSS"), []
        worker = multiprocessing.get_context("fork").Process(target=work, args=(pooler.port,), daemon=True)
        worker.start()
        while worker.is_alive():
            latencies.append(ask(neighbour))
            time.sleep(INTERVAL)
        if worker.exitcode:
            raise SystemExit("the load failed")
        peak = mebibytes(pooler.pid, "VmHWM")
        return before, peak, median(latencies), quantiles(latencies, n=100, method="inclusive")[98], max(latencies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each case; 3 by default")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}. There are: {', '.join(CASES)}")
    print(f"Medians of {options.rounds} rounds.\n")
    print("| One tenant sends or asks for | MiB before | MiB at most | Neighbour's p50, ms | p99 | Worst |")
    print("|---" * 6 + "|")
    with throwaway_site() as site:
        site.load_schema()
        for title, work in (CASES[name] for name in options.cases or CASES):
            rounds = [measure(site, work) for _ in range(options.rounds)]
            print(f"| {title} | " + " | ".join(f"{median(column):.1f}" for column in zip(*rounds)) + " |", flush=True)


if __name__ == "__main__":
    main()
