"""Open-loop load: each request has a time, and its latency counts from then, however late it is sent."""

import base64
import collections
import hashlib
import hmac
import os
import select
import socket
import struct
import time
from dataclasses import dataclass

from servers import PASSWORD

READY = b"Z\0\0\0\x05I"
QUERY = ("select extract(epoch from statement_timestamp()) || ' ' || extract(epoch from clock_timestamp()) "
         "from pg_sleep({})")


@dataclass
class Request:
    """Times are in seconds from the start of the run."""

    tenant: int
    due: float
    sleep: float
    answered: float | None = None
    on_server: tuple[float, float] | None = None  # Stays None if the answer is an error.


def frame(tag, body):
    return tag + struct.pack("!i", len(body) + 4) + body


def messages(data):
    while data:
        end = 1 + struct.unpack("!i", data[1:5])[0]
        yield data[:1], data[5:end]
        data = data[end:]


def log_in(port, user, database):
    """A socket that has been through SCRAM and is ready for a query."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def until(wanted):
        while True:
            tag, length = struct.unpack("!ci", replies.read(5))
            body = replies.read(length - 4)
            if tag == b"E":
                raise SystemExit(f"{user} cannot log in: {body!r}")
            if tag == wanted:
                return body

    with connection.makefile("rb") as replies:
        connection.sendall(frame(b"", b"\0\3\0\0" + f"user\0{user}\0database\0{database}\0\0".encode()))
        until(b"R")
        first = b"n=,r=" + base64.b64encode(os.urandom(18))
        connection.sendall(frame(b"p", b"SCRAM-SHA-256\0" + struct.pack("!i", len(first) + 3) + b"n,," + first))
        challenge = until(b"R")[4:]
        fields = dict(field.split(b"=", 1) for field in challenge.split(b","))
        salted = hashlib.pbkdf2_hmac("sha256", PASSWORD.encode(), base64.b64decode(fields[b"s"]), int(fields[b"i"]))
        key, final = hmac.digest(salted, b"Client Key", "sha256"), b"c=biws,r=" + fields[b"r"]
        signature = hmac.digest(hashlib.sha256(key).digest(), b",".join((first, challenge, final)), "sha256")
        proof = bytes(a ^ b for a, b in zip(key, signature))
        connection.sendall(frame(b"p", final + b",p=" + base64.b64encode(proof)))
        until(b"Z")
    connection.settimeout(None)
    return connection


def play(requests, connections, seconds):
    """Sends `requests`, in order of `due`, over each tenant's `connections`, and notes the answers."""
    idle = {tenant: list(sockets) for tenant, sockets in connections.items()}
    backlog = {tenant: collections.deque() for tenant in connections}
    coming, running, poller = collections.deque(requests), {}, select.epoll()
    for sockets in connections.values():
        for connection in sockets:
            poller.register(connection, select.EPOLLIN)
    start = time.time()

    def send(tenant):
        while idle[tenant] and backlog[tenant]:
            connection, request = idle[tenant].pop(), backlog[tenant].popleft()
            running[connection.fileno()] = (connection, request, bytearray())
            connection.sendall(frame(b"Q", QUERY.format(request.sleep).encode() + b"\0"))

    def receive(descriptor):
        data = os.read(descriptor, 4096)
        if not data or descriptor not in running:
            raise SystemExit(f"the pooler closed a connection: {data!r}")
        connection, request, reply = running[descriptor]
        reply += data
        if reply.endswith(READY):
            request.answered = time.time() - start
            for tag, body in messages(bytes(reply)):
                if tag == b"D":
                    request.on_server = tuple(float(stamp) - start for stamp in body[6:].split())
            del running[descriptor]
            idle[request.tenant].append(connection)
            send(request.tenant)

    while (now := time.time() - start) < seconds:
        while coming and coming[0].due <= now:
            request = coming.popleft()
            backlog[request.tenant].append(request)
            send(request.tenant)
        # epoll's own timeout is in whole milliseconds, which would add to every latency.
        select.select([poller], [], [], max(0, (coming[0].due if coming else seconds) - (time.time() - start)))
        for descriptor, _ in poller.poll(0):
            receive(descriptor)
