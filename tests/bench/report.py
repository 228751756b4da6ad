"""The figures of one run. Each is printed and saved as it comes, so a run that is cut short keeps what it has."""

from __future__ import annotations

import json
import statistics
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.bench import chart
from tests.bench.rows import BELOW_FLOOR, Row
from tests.support.daemon import Json, Settings

LINE = "{:7}{:33}{:>9} {:11}{:>7}{:>8}  {:12}{:>6}{:>9}  {}"
CURVE_COLUMNS = {
    "streams": "streams",
    "tokens_per_second": "output tok/s",
    "between_tokens_ms": "between tokens, ms",
    "first_token_ms": "first token, ms",
}


def show(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


@dataclass
class Report:
    device: str
    settings: Settings
    repeats: int
    json_path: Path | None = None
    chart_path: Path | None = None
    rows: dict[str, Json] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    _started: float = field(default_factory=time.perf_counter)
    _accounted_seconds: float = 0

    def _lap(self) -> float:
        """The seconds since the last row or step, so that they add up to the whole run."""
        before, self._accounted_seconds = self._accounted_seconds, time.perf_counter() - self._started
        return self._accounted_seconds - before

    def _save(self) -> None:
        if self.json_path:
            content = {name: getattr(self, name) for name in ("device", "settings", "repeats", "rows", "failures")}
            self.json_path.parent.mkdir(parents=True, exist_ok=True)
            self.json_path.write_text(json.dumps(content, indent=2) + "\n")

    def print_heading(self) -> None:
        print(f"{self.device}; median of {self.repeats}; client is the share of one core that the client used")
        mode = self.settings.get("scheduler.speculation", "off")
        print(f"scheduler.speculation is {mode}, except in the rows D, A and K, which print their drafts")
        print(
            LINE.format("row", "work", "measured", "", "target", "limit", "", "client", "seconds", "runs"), flush=True
        )

    def print_ending(self) -> None:
        print(f"the whole run took {time.perf_counter() - self._started:.0f} s", flush=True)
        for failure in self.failures:
            print("failed:", failure.splitlines()[0], file=sys.stderr)

    def step(self, what: str) -> None:
        print(f"{what} took {self._lap():.1f} s", flush=True)

    def fail(self, message: str) -> None:
        self.failures.append(message)
        self._save()
        print(f"FAILED {message}", flush=True)

    def add(
        self, row: Row, runs: list[float], notes: list[str], client_share: float | None = None, **more: float
    ) -> None:
        value, seconds = statistics.median(runs), self._lap()
        described = {name: getattr(row, name) for name in ("title", "model", "unit", "target", "limit", "floor")}
        measured = {"value": value, "runs": runs, "notes": notes, "client_share": client_share, "seconds": seconds}
        self.rows[row.name] = described | measured | more
        if row.verdict(value) == BELOW_FLOOR:
            self.failures.append(f"{row.name}: {show(value)} {row.unit} is below the floor of {show(row.floor)}")
        self._save()

        figures = (show(value), row.unit, show(row.target), show(row.limit), row.verdict(value))
        client = "" if client_share is None else f"{client_share:.0%}"
        details = "; ".join(notes or map(show, runs))
        print(LINE.format(row.name, row.title, *figures, client, f"{seconds:.1f}", details), flush=True)

    def add_curve(self, row: Row, points: list[Json]) -> None:
        seconds = self._lap()
        self.rows[row.name] = {"title": row.title, "model": row.model, "points": points, "seconds": seconds}
        self._save()

        print(LINE.format(row.name, row.title, *[""] * 6, f"{seconds:.1f}", "one each"))
        for cells in [CURVE_COLUMNS.values(), *([show(point[key]) for key in CURVE_COLUMNS] for point in points)]:
            print("".join(f"{cell:>20}" for cell in cells), flush=True)
        if self.chart_path:
            self.chart_path.parent.mkdir(parents=True, exist_ok=True)
            self.chart_path.write_text(chart.draw(f"{row.title}; {self.device}", points), encoding="utf-8")
            print(f"{'':7}drawn in {self.chart_path}", flush=True)
