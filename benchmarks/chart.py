"""Draw the headline ratios from the file that `python -m benchmarks peers --json FILE` wrote."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.peers.workloads import WORKLOADS
from benchmarks.suites.peers import HEADLINE

WIDTH, LEFT, RIGHT, TOP = 720, 190, 60, 64
BAR, GAP, GROUP_GAP = 18, 3, 18
INK = "#7a828c"
"""Like the colours below, it is dark enough for a white page and light enough for a black one."""
COLOURS = {"SQLite": "#2f81f7", "PostgreSQL": "#d9730d"}

Ratios = dict[str, dict[str, float]]
"""By workload, and then by store."""


def read_ratios(path: Path) -> Ratios:
    ratios: Ratios = {}
    for table in json.loads(path.read_text())["suites"].get("peers", ()):
        for figure in table["figures"] if table["title"] == HEADLINE else ():
            workload, store = figure["name"].split(": asyncflow, ")
            ratios.setdefault(workload, {})[store] = figure["value"]
    return ratios


def text(x: float, y: float, words: str, anchor: str = "start", weight: int = 400) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" rx="2" fill="{colour}"/>'


def legend(stores: list[str]) -> Iterator[str]:
    for place, store in enumerate(stores):
        yield box(LEFT + 90 * place, 35, 12, 12, COLOURS[store])
        yield text(LEFT + 90 * place + 18, 46, store)


def draw(ratios: Ratios) -> str:
    scale = (WIDTH - LEFT - RIGHT) / max(1, *(ratio for bars in ratios.values() for ratio in bars.values()))
    title = "Steps a second, as a multiple of the fastest durable peer"
    parts = [f"<title>{title}</title>", text(LEFT, 20, title, weight=600), *legend([*next(iter(ratios.values()))])]
    y = TOP
    for workload, bars in ratios.items():
        parts.append(text(LEFT - 12, y + len(bars) * (BAR + GAP) / 2 + 3, WORKLOADS[workload].capitalize(), "end"))
        for store, ratio in bars.items():
            parts.append(box(LEFT, y, ratio * scale, BAR, COLOURS[store]))
            parts.append(text(LEFT + max(ratio, 1) * scale + 6, y + 14, f"{ratio:.1f}x", weight=600))
            y += BAR + GAP
        y += GROUP_GAP
    parts.append(f'<path d="M{LEFT + scale:.1f} {TOP - 6}V{y - 12}" stroke="{INK}" stroke-dasharray="3 3"/>')
    parts.append(text(LEFT + scale, y + 4, "the peer: 1x", "middle"))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" viewBox="0 0 {WIDTH} {y + 16}" '
        f'font-family="system-ui, sans-serif" font-size="14" fill="{INK}">'
    )
    return "\n".join([opening, *parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    options = parser.parse_args()
    try:
        ratios = read_ratios(options.results)
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot read results from {options.results}: {error}")
    if not ratios:
        parser.error(f"{options.results} has no ratios: run the peers suite with at least one peer installed")
    options.svg.write_text(draw(ratios))


if __name__ == "__main__":
    main()
