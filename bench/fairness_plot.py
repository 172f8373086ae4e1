"""Draws latency against time as an SVG, a panel for each scenario."""

import math
from html import escape

COLOURS = ["#1f5fbf", "#c8501e", "#6b6b6b"]
WIDTH, HEIGHT, LEFT, TOP, GAP = 270, 220, 62, 84, 22
TICKS = {0.01: "10 ms", 0.1: "100 ms", 1: "1 s", 10: "10 s"}
LOWEST, HIGHEST = 0.008, 20


def text(x, y, words, anchor="start", more=""):
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{escape(words)}</text>'


def height_of(latency):
    share = math.log(min(max(latency, LOWEST), HIGHEST) / LOWEST) / math.log(HIGHEST / LOWEST)
    return TOP + HEIGHT * (1 - share)


def panel(left, title, lines, colours, surge, seconds):
    def x(second):
        return left + WIDTH * second / seconds

    yield text(left, TOP - 9, title, more='font-weight="600"')
    yield f'<rect x="{x(surge[0]):.1f}" y="{TOP}" width="{x(surge[1]) - x(surge[0]):.1f}" height="{HEIGHT}" fill="#f3efe6"/>'
    yield text(x(surge[0]) + 5, TOP + 14, "surge", more='fill="#6b6b6b"')
    for latency in TICKS:
        yield f'<path d="M{left} {height_of(latency):.1f}h{WIDTH}" stroke="#d8d8d8"/>'
    for second in range(0, seconds, 5):
        yield text(x(second), TOP + HEIGHT + 16, f"{second} s", "middle")
    for label, points in reversed(lines.items()):
        path = " ".join(f"{x(second):.1f},{height_of(latency):.1f}" for second, latency in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colours[label]}" stroke-width="2"/>'


def plot(title, panels, surge, seconds):
    """`panels` maps a title to lines, and each line's label to (second, latency) points."""
    colours = dict(zip(dict.fromkeys(label for lines in panels.values() for label in lines), COLOURS))
    width, height = LEFT + len(panels) * (WIDTH + GAP), TOP + HEIGHT + 30
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" '
             f'font-size="12" fill="#222"><title>{escape(title)}</title><rect width="100%" height="100%" fill="#fff"/>',
             text(LEFT, 22, title, more='font-size="15" font-weight="600"')]
    for index, (label, colour) in enumerate(colours.items()):
        left = LEFT + index * (WIDTH + GAP)
        parts += [f'<path d="M{left} 42h22" stroke="{colour}" stroke-width="3"/>', text(left + 28, 46, label)]
    parts += [text(LEFT - 8, height_of(latency) + 4, label, "end") for latency, label in TICKS.items()]
    for index, (heading, lines) in enumerate(panels.items()):
        parts += panel(LEFT + index * (WIDTH + GAP), heading, lines, colours, surge, seconds)
    return "\n".join([*parts, "</svg>\n"])
