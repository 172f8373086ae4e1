"""The table of the comparisons in headline.py."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from headline import Comparison, measure
from servers import PGBOUNCER
from traffic import Sample

HEADING = """
| Work | Against | Target | Rate ratio | Pooler CPU ratio | Requests/s | Pooler, µs | PostgreSQL, µs | Load, µs |
|---|---|---|---|---|---|---|---|---|"""


def spread(values: list[float], digits: int) -> str:
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def line(name: str, comparison: Comparison, ours: list[Sample], theirs: list[Sample]) -> str:
    def ratio(figure: str) -> str:
        return spread([getattr(a, figure) / getattr(b, figure) for a, b in zip(ours, theirs, strict=True)], 2)

    def medians(figure: str) -> str:
        return " / ".join(f"{median(getattr(run, figure) for run in runs):,.0f}" for runs in (ours, theirs))

    cells = [f"{comparison.work} (`{name}`)", comparison.against, comparison.target, ratio("rate"), ratio("cpu"),
             *map(medians, ["rate", "cpu", "server_cpu", "load_cpu"])]
    return f"| {' | '.join(cells)} |"


def measured_lines(site: Any, chosen: dict[str, Comparison], rounds: int, seconds: float) -> Iterator[str]:
    """Measures each comparison whose peer is at hand."""
    for name, comparison in chosen.items():
        if PGBOUNCER or not comparison.theirs.pgbouncer:
            yield line(name, comparison, *measure(site, comparison, rounds, seconds))


def print_as_they_come(lines: Iterator[str]) -> list[str]:
    done: list[str] = []
    for text in lines:
        print(text if done else f"{HEADING}\n{text}", flush=True)
        done.append(text)
    return done


def print_table(lines: list[str]) -> None:
    if lines:
        print("\n### Summary\n\nPairs are Landlord's figure and then the other side's. CPU is for one request.")
        print(HEADING, *lines, sep="\n")
