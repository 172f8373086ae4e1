"""A noisy neighbour among five tenants, through Landlord and PgBouncer. Prints a Markdown table.

Eight servers run 10 ms queries. Each tenant sends 100 a second at random times, open loop, over up to 200
connections; then tenant 1 surges for 10 s. LANDLORD_BIN, PGBOUNCER and PG_BIN choose the programs.
"""

import argparse
import contextlib
import math
import os
import random
from dataclasses import dataclass
from pathlib import Path

from fairness_load import Request, log_in, play
from fairness_plot import plot
from servers import ACCOUNT, LANDLORD, PGBOUNCER, free_port, output, pg_tool, throwaway_site, verifier

TENANTS, NOISY, CONNECTIONS = range(1, 6), 1, 200
RATE, SLEEP, SERVERS = 100, 0.01, 8
CALM, SURGE, SECONDS = (1, 7), (7, 17), 20


@dataclass(frozen=True)
class Scenario:
    title: str
    rate: int = 1000
    sleep: float = SLEEP
    limit: str = ""


SCENARIOS = {
    "surge": Scenario("1,000/s"),
    "limited": Scenario("1,000/s against a 200/s limit", limit='rate = "200/s"\nburst = 50'),
    "slow": Scenario("100/s of 1 s queries", rate=RATE, sleep=1),
}


@dataclass(frozen=True)
class Landlord:
    label = "Landlord"
    servers = SERVERS

    def start(self, site, scenario):
        port, password = free_port(), verifier()
        config = site.folder / f"{port}.toml"
        config.write_text("\n".join([
            f'listen = "127.0.0.1:{port}"\nworkers = 1\nlog_level = "warn"',
            f'[databases.app]\nurl = "{site.url("app")}"\nmax_connections = {SERVERS}\nmin_connections = {SERVERS}',
            f"[tiers.all]\nmax_connections = {SERVERS}\n{scenario.limit}",
            *(f'[tenants.t{n}]\nid = "{n}"\ntier = "all"\n[users.t{n}]\npassword = "{password}"\ntenant = "t{n}"'
              for n in TENANTS),
        ]))
        return site.serving(port, LANDLORD, "serve", "--config", config)

    def database(self, _tenant):
        return "app"


@dataclass(frozen=True)
class PgBouncer:
    label: str
    pools: int

    @property
    def servers(self):
        """Eight do not divide by five, so pools of their own get ten."""
        return math.ceil(SERVERS / self.pools) * self.pools

    def start(self, site, _scenario):
        port, folder = free_port(), site.folder
        (folder / f"{port}.users").write_text("".join(f'"t{n}" "{verifier()}"\n' for n in TENANTS))
        server = f"host=127.0.0.1 port={site.port} dbname=app user=app pool_size={self.servers // self.pools}"
        (folder / f"{port}.ini").write_text("\n".join([
            "[databases]", *(f"pool{n} = {server}" for n in range(self.pools)),
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =",
            f"auth_type = scram-sha-256\nauth_file = {folder}/{port}.users\nserver_tls_sslmode = disable",
            "pool_mode = transaction\nmax_client_conn = 2000\nlog_connections = 0\nlog_disconnections = 0\n",
        ]))
        return site.serving(port, PGBOUNCER, folder / f"{port}.ini", user=ACCOUNT)

    def database(self, tenant):
        return f"pool{tenant % self.pools}"


def schedule(scenario, seed):
    """The same for every contender."""
    chance, requests = random.Random(seed), []
    for tenant in TENANTS:
        due = 0
        while due < SECONDS - 1:
            rate, sleep = (scenario.rate, scenario.sleep) if tenant == NOISY and inside(due, SURGE) else (RATE, SLEEP)
            requests.append(Request(tenant, due, sleep))
            due += chance.expovariate(rate)
    return sorted(requests, key=lambda request: request.due)


def inside(moment, period):
    return period[0] <= moment < period[1]


def measure(site, contender, scenario, seed):
    requests = schedule(scenario, seed)
    with contender.start(site, scenario) as pooler, contextlib.ExitStack() as stack:
        connections = {n: [stack.enter_context(log_in(pooler.port, f"t{n}", contender.database(n)))
                           for _ in range(CONNECTIONS)] for n in TENANTS}
        play(requests, connections, SECONDS)
    return requests


def quiet_p99(requests, period):
    """A request that was never answered counts as waiting until the end."""
    latencies = sorted((request.answered or SECONDS) - request.due for request in requests
                       if request.tenant != NOISY and inside(request.due, period))
    return latencies[len(latencies) * 99 // 100]


def row(scenario, contender, requests):
    calm, surge, length = quiet_p99(requests, CALM), quiet_p99(requests, SURGE), SURGE[1] - SURGE[0]
    quiet = [request for request in requests if request.tenant != NOISY]
    errors = sum(bool(request.answered and not request.on_server) for request in quiet)
    at_least = "≥ " if any(not request.answered and inside(request.due, SURGE) for request in quiet) else ""
    served = [request for request in requests if request.on_server]
    busy = sum(max(0, min(end, SURGE[1]) - max(start, SURGE[0])) for start, end in (each.on_server for each in served))
    noisy = sum(request.tenant == NOISY and inside(request.answered, SURGE) for request in served)
    cells = [scenario.title, contender.label, f"{calm * 1e3:,.1f}", f"{at_least}{surge * 1e3:,.1f}",
             f"{at_least}{surge / calm:,.2f}", str(errors), f"{noisy / length:.0f}",
             f"{busy / length / contender.servers:.0%} of {contender.servers}"]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(SCENARIOS)}; all by default")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="where to draw the result")
    parser.add_argument("--seed", type=int, default=1, help="of the arrival times; 1 by default")
    parser.add_argument("--alone", action="store_true", help="leave PgBouncer out")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(unknown)}. There are: {', '.join(SCENARIOS)}")
    rivals = [PgBouncer("PgBouncer, one pool", 1), PgBouncer("PgBouncer, a pool per tenant", len(TENANTS))]
    if options.alone or not PGBOUNCER:
        rivals = []

    programs = [LANDLORD, pg_tool("postgres"), *([PGBOUNCER] if rivals else [])]
    print(", ".join(output(program, "--version").splitlines()[0] for program in programs) + ".")
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start.")
    if not PGBOUNCER:
        print("PgBouncer is left out: put it on PATH, or name it in PGBOUNCER.")
    print("\n| The neighbour sends | Pooler | Quiet p99, calm (ms) | In the surge (ms) | Ratio | Quiet errors "
          "| Neighbour served per s | Servers busy |\n|---|---|--:|--:|--:|--:|--:|--:|")
    panels = {}
    with throwaway_site() as site:
        site.sql("create database app; create role app login", database="postgres")
        for scenario in (SCENARIOS[name] for name in options.scenarios or SCENARIOS):
            # PgBouncer has no rate limit to repeat the run with.
            for contender in [Landlord(), *([] if scenario.limit else rivals)]:
                requests = measure(site, contender, scenario, options.seed)
                print(row(scenario, contender, requests), flush=True)
                points = [(n + 0.5, quiet_p99(requests, (n, n + 1))) for n in range(CALM[0], SECONDS - 1)]
                panels.setdefault(f"Neighbour: {scenario.title}", {})[contender.label] = points
    if options.plot:
        options.plot.write_text(plot("The quiet tenants' p99 latency, second by second", panels, SURGE, SECONDS))


if __name__ == "__main__":
    main()
