"""Measures what logins that never finish cost: memory, and the delay of another client's queries.

It takes the same variables as run.py. The certificate is RSA-2048, whose handshake is the dearest in common use.
"""

import contextlib
import socket
import ssl
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from servers import ACCOUNT, PGBOUNCER, Landlord, PgBouncer, output, throwaway_site
from work import libpq, pgbench

LOGINS = 2000
ROUNDS = 3
SECONDS = 5


def scram_opening(user):
    """A startup packet and the first SCRAM message, after which the pooler waits for a proof."""
    startup = b"\0\3\0\0user\0" + user.encode() + b"\0database\0app\0\0"
    first = b"SCRAM-SHA-256\0" + struct.pack("!i", 9) + b"n,,n=,r=x"
    return [struct.pack("!i", len(startup) + 4) + startup, b"p" + struct.pack("!i", len(first) + 4) + first]


def tls_opening(_user):
    """SSLRequest and a ClientHello, after which the pooler has signed and waits for the client to finish."""
    hello = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), hello, server_hostname="localhost").do_handshake()
    return [struct.pack("!ii", 8, 80877103), hello.read()]


def storm(endpoint, user, opening, folder):
    """KiB for each stalled login, and the slowest query in ms while all of them take their last step at once."""
    env = libpq(endpoint, user)
    pgbench("select 1", 1, env)
    before, (first, last) = endpoint.resident_bytes(), opening(user)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        sockets = []
        for _ in range(LOGINS):
            sockets.append(stack.enter_context(socket.create_connection(("127.0.0.1", endpoint.port), 30)))
            sockets[-1].sendall(first)
            sockets[-1].recv(4096)
        queries = thread.submit(pgbench, "select 1", SECONDS, env, "--log", f"--log-prefix={folder}/latency")
        time.sleep(0.3)
        for each in sockets:
            each.sendall(last)
        if not all(each.recv(4096)[:1] in (b"R", b"\x16") for each in sockets):
            raise SystemExit("a login was turned away")
        memory = (endpoint.resident_bytes() - before) / LOGINS / 1024
        queries.result()
    (log,) = folder.glob("latency.*")
    slowest = max(int(line.split()[2]) for line in log.read_text().splitlines()) / 1000
    log.unlink()
    return memory, slowest


def main():
    poolers = [("Landlord", Landlord(), "t1"), *([("PgBouncer", PgBouncer(), "app")] if PGBOUNCER else [])]
    with throwaway_site() as site:
        site.sql("create database app; create role app login", database="postgres")
        output("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost",
               "-keyout", "key.pem", "-out", "cert.pem", user=ACCOUNT, cwd=site.folder)
        print(f"{LOGINS:,} logins at once; medians of {ROUNDS} rounds.\n")
        print("| Stalled in | Pooler | KiB per login | Slowest query, ms |\n|---|---|---|---|")
        for stage, opening in (("SCRAM", scram_opening), ("TLS", tls_opening)):
            for label, pooler, user in poolers:
                runs = []
                for _ in range(ROUNDS):
                    with pooler.start(site) as endpoint:
                        runs.append(storm(endpoint, user, opening, site.folder))
                memory, slowest = map(median, zip(*runs))
                print(f"| {stage} | {label} | {memory:.1f} | {slowest:.0f} |", flush=True)


if __name__ == "__main__":
    main()
