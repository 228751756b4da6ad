"""Throughput against latency, as an SVG."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence

from tests.support.daemon import Json

WIDTH, HEIGHT = 640, 380
LEFT, RIGHT, TOP, BOTTOM = 76, 616, 64, 326
MOST_INTERVALS = 6
INK, FAINT_INK, GRID, CURVE = "#1f2328", "#59636e", "#e1e4e8", "#0b62c4"
LINE_HEIGHT = 13


def ticks(largest: float) -> list[float]:
    """Round numbers, from zero to just beyond `largest`."""
    power = 10 ** math.floor(math.log10(largest / MOST_INTERVALS))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * MOST_INTERVALS > largest)
    return [step * index for index in range(int(largest / step) + 2)]


def text(x: float, y: float, content: str, anchor: str = "middle", fill: str = FAINT_INK, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{fill}"{more}>{html.escape(content)}</text>'


def line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{GRID}"/>'


def draw(subtitle: str, points: Sequence[Json]) -> str:
    """`points` are those of rows.curve_point, from the fewest streams to the most."""
    pairs = [(point["between_tokens_ms"], point["tokens_per_second"]) for point in points]
    across, up = ticks(max(ms for ms, _ in pairs)), ticks(max(rate for _, rate in pairs))

    def place(ms: float, rate: float) -> tuple[float, float]:
        return LEFT + (RIGHT - LEFT) * ms / across[-1], BOTTOM - (BOTTOM - TOP) * rate / up[-1]

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
        ' font-family="sans-serif" font-size="12">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        text(LEFT, 24, "Throughput against latency as streams are added", "start", INK, ' font-size="15"'),
        text(LEFT, 43, subtitle, "start"),
        text((LEFT + RIGHT) / 2, HEIGHT - 14, "Time between a stream's tokens (ms)"),
        text(-(TOP + BOTTOM) / 2, 20, "Output of all streams (tokens a second)", more=' transform="rotate(-90)"'),
    ]
    for ms in across:
        x, _ = place(ms, 0)
        parts += [line(x, TOP, x, BOTTOM), text(x, BOTTOM + 18, f"{ms:,g}")]
    for rate in up:
        _, y = place(0, rate)
        parts += [line(LEFT, y, RIGHT, y), text(LEFT - 8, y + 4, f"{rate:,g}", "end")]

    places = [place(*pair) for pair in pairs]
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    parts.append(f'<polyline points="{path}" fill="none" stroke="{CURVE}" stroke-width="2"/>')
    label_y = math.inf
    for point, (x, y) in zip(points, places, strict=True):
        label = f"{point['streams']:,} stream{'s' * (point['streams'] > 1)}"
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{CURVE}"/>')
        if point is points[-1]:
            parts.append(text(x + 4, y - 9, label, "end", INK))
        else:
            # The first points lie close together, so their labels are stacked.
            label_y = min(y + 12, BOTTOM - 3, label_y - LINE_HEIGHT)
            parts.append(text(x + 10, label_y, label, "start", INK))
    return "\n".join([*parts, "</svg>"]) + "\n"
