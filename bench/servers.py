"""A throwaway PostgreSQL, and the poolers to put in front of it. All listen on loopback only."""

import base64
import contextlib
import hashlib
import hmac
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PASSWORD = "bench"
SERVERS = 16
LANDLORD = os.environ.get("LANDLORD_BIN", HERE.parent / "target/release/landlord")
PGBOUNCER = shutil.which(os.environ.get("PGBOUNCER", "pgbouncer"))

# Neither PostgreSQL nor PgBouncer runs as root.
ACCOUNT = "nobody" if os.geteuid() == 0 else None


def pg_tool(name):
    return Path(os.environ.get("PG_BIN", "")) / name


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr or done.stdout}")
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def verifier():
    """Of one iteration: only a client iterates, and its work would hide the pooler's."""
    salt = os.urandom(16)
    salted = hashlib.pbkdf2_hmac("sha256", PASSWORD.encode(), salt, 1)
    client, server = (hmac.digest(salted, label, "sha256") for label in (b"Client Key", b"Server Key"))
    parts = (base64.b64encode(part).decode() for part in (salt, hashlib.sha256(client).digest(), server))
    return "SCRAM-SHA-256$1:{}${}:{}".format(*parts)


@dataclass
class Endpoint:
    """Where clients connect, and the pooler's process if there is one."""

    site: "Site"
    port: int
    pid: int | None = None

    def cpu_seconds(self):
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat") if self.pid else []
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def resident_bytes(self):
        pages = Path(f"/proc/{self.pid}/statm").read_text().split()[1] if self.pid else 0
        return int(pages) * os.sysconf("SC_PAGE_SIZE")


class Site:
    """The folder and the database that all contenders share."""

    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()

    def __enter__(self):
        if ACCOUNT:
            shutil.chown(self.folder, ACCOUNT)
        self._as_server("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
                        "-nodes", "-subj", "/CN=localhost", "-keyout", "key.pem", "-out", "cert.pem")
        self._as_server(pg_tool("initdb"), "-D", "data", "-N", "-A", "trust", "-U", "postgres", "--no-locale")
        options = f"-p {self.port} -h 127.0.0.1 -k {self.folder} -F -c autovacuum=off -c shared_buffers=512MB"
        self._as_server(pg_tool("pg_ctl"), "-D", "data", "-w", "-l", "postgres.log", "-o", options, "start")
        return self

    def __exit__(self, *_):
        self._as_server(pg_tool("pg_ctl"), "-D", "data", "-w", "-m", "immediate", "stop")

    def _as_server(self, *command):
        return output(*command, user=ACCOUNT, cwd=self.folder)

    def cpu_seconds(self):
        """Of the backends that live now."""
        postmaster, nanoseconds = (self.folder / "data/postmaster.pid").read_text().split()[0], 0
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (process / "stat").read_text().rpartition(")")[2].split()[1] == postmaster:
                    nanoseconds += int((process / "schedstat").read_text().split()[0])
        return nanoseconds / 1e9

    def url(self, role, database="app"):
        return f"postgres://{role}@127.0.0.1:{self.port}/{database}?sslmode=disable"

    def sql(self, text, role="postgres", database="app"):
        return output(pg_tool("psql"), "-XqAt", "-v", "ON_ERROR_STOP=1", self.url(role, database), input=text)

    def load_schema(self):
        self.sql("create database app", database="postgres")
        self.sql((HERE / "schema.sql").read_text())

    @contextlib.contextmanager
    def serving(self, port, *command, user=None):
        log = self.folder / f"{port}.log"
        with log.open("w") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file, user=user)
        try:
            for _ in range(1200):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} exited: {log.read_text()}")
                time.sleep(0.05)
            yield Endpoint(self, port, process.pid)
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def throwaway_site():
    """Also readies this process: SIGTERM then stops the servers too, and it may open thousands of sockets."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory(prefix="landlord-bench-", dir="/tmp") as folder, Site(folder) as site:
        yield site


@dataclass(frozen=True)
class PgBouncer:
    reset: bool = False

    def start(self, site):
        port, folder = free_port(), site.folder
        (folder / f"{port}.users").write_text(f'"app" "{verifier()}"\n')
        (folder / f"{port}.ini").write_text(f"""
[databases]
app = host=127.0.0.1 port={site.port} user=app
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {folder}/{port}.users
pool_mode = transaction
default_pool_size = {SERVERS}
max_client_conn = 20000
max_prepared_statements = 200
server_reset_query_always = {int(self.reset)}
server_tls_sslmode = disable
client_tls_sslmode = allow
client_tls_cert_file = {folder}/cert.pem
client_tls_key_file = {folder}/key.pem
log_connections = 0
log_disconnections = 0
""")
        return site.serving(port, PGBOUNCER, folder / f"{port}.ini", user=ACCOUNT)


@dataclass(frozen=True)
class Landlord:
    """Tenant N has the login tN, up to 1,000, and `web` is a service login for all."""

    tenants: int = 1
    workers: int = 1

    def start(self, site):
        port, password = free_port(), verifier()
        numbers = range(1, self.tenants + 1)
        config = site.folder / f"{port}.toml"
        config.write_text("\n".join([
            f'listen = "127.0.0.1:{port}"\nworkers = {self.workers}\nlog_level = "warn"',
            '[tls]\ncert = "cert.pem"\nkey = "key.pem"',
            f'[databases.app]\nurl = "{site.url("app")}"\nmax_connections = {SERVERS}',
            f'no_tenant_connections = {SERVERS}',
            f"[tiers.all]\nmax_connections = {SERVERS}\nmax_queue = 20000",
            f'[users.web]\npassword = "{password}"\ntenants = ["*"]',
            *(f'[tenants.t{n}]\nid = "{n}"\ntier = "all"' for n in numbers),
            *(f'[users.t{n}]\npassword = "{password}"\ntenant = "t{n}"' for n in numbers[:1000]),
        ]))
        return site.serving(port, LANDLORD, "serve", "--config", config)
