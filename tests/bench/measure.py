"""Runs rows against the daemon, and reports each as it finishes."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tests.bench.rows import OF_BANDWIDTH, OF_S1, START, Row, Work
from tests.fixtures.checkpoints import DTYPES, Config, tensor_shapes
from tests.fixtures.full_size import CONFIGS, is_written, write_full_size
from tests.support.daemon import BUILD, Daemon, Json, Settings
from tests.support.load import Load, run_streams

READ_BANDWIDTH = BUILD / "tests/tools/backend/read_bandwidth"
SHOWN_LOG_CHARACTERS = 3000
LINE = "{:7}{:34}{:>9} {:10}{:>8}{:>8}  {:12}{:>7}  {}"


def read_bandwidth() -> float:
    """Bytes a second, on as many threads as a lone CPU rank uses."""
    output = subprocess.run([READ_BANDWIDTH], check=True, capture_output=True, text=True).stdout
    return float(re.findall(r"([\d.]+) GB/s", output)[0]) * 1e9


def bytes_per_token(config: Config) -> int:
    """The weights that decoding one token reads: all but an embedding that is not also the head."""
    shapes = tensor_shapes(config)
    if not config["tie_word_embeddings"]:
        del shapes["model.embed_tokens.weight"]
    return sum(map(math.prod, shapes.values())) * DTYPES["bf16"][1]


def show(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


@dataclass
class Bench:
    models: Path
    settings: Settings
    repeats: int
    device: str
    json_path: Path | None
    results: dict[str, Json] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    _served: set[str] = field(default_factory=set)
    _generator: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def write_models(self, rows: Sequence[Row]) -> None:
        """In a process of its own, whose end gives back all that torch took of the GPU."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for name in sorted({row.model for row in rows}):
                if not is_written(self.models / name, CONFIGS[name]):
                    print(f"writing {self.models / name}", flush=True)
                    pool.submit(write_full_size, self.models / name, CONFIGS[name]).result()

    def print_heading(self) -> None:
        print(f"{self.device}; median of {self.repeats}; client is the share of one core that the client used")
        print(LINE.format("row", "work", "measured", "", "target", "limit", "", "client", "runs"), flush=True)

    def run(self, rows: Sequence[Row]) -> None:
        """A failure costs only the rows that share its daemon."""
        for _, neighbours in itertools.groupby(rows, lambda row: (row.model, row.world, row is START)):
            group = list(neighbours)
            try:
                if group == [START]:
                    self._measure_start()
                    continue
                with self._serve(group[0]) as daemon:
                    for row in group:
                        self._measure(daemon, row)
            except (AssertionError, OSError, subprocess.SubprocessError) as error:
                missing = [row.name for row in group if row.name not in self.results]
                self.failures.append(f"{', '.join(missing) or 'stopping the daemon'}: {error}")
                print(f"FAILED {self.failures[-1]}", flush=True)

    @contextlib.contextmanager
    def _serve(self, row: Row) -> Iterator[Daemon]:
        settings = {"scheduler.kv_cache_mb": None, **self.settings}
        with Daemon(self.models / row.model, settings, world=row.world, backend=row.backend) as daemon:
            self._served.add(row.model)
            try:
                yield daemon
            except Exception:
                print(daemon.log()[-SHOWN_LOG_CHARACTERS:], file=sys.stderr)
                raise

    def _load(self, daemon: Daemon, row: Row, work: Work) -> Load:
        return run_streams(daemon, work.draw(self._generator, CONFIGS[row.model]["vocab_size"]), work.concurrency)

    def _measure(self, daemon: Daemon, row: Row) -> None:
        self._load(daemon, row, row.work.warm_up())
        runs, shares, notes = [], [], []
        for _ in range(self.repeats):
            load = self._load(daemon, row, row.work)
            figure = row.figure(load)
            if row.unit == OF_S1:
                assert "S1" in self.results, "S1 was not measured"
                notes.append(f"{show(figure)} tok/s")
                figure *= 100 / self.results["S1"]["value"]
            elif row.unit == OF_BANDWIDTH:
                reached, bandwidth = figure * bytes_per_token(CONFIGS[row.model]), read_bandwidth()
                notes.append(f"{show(figure)} tok/s, {reached / 1e9:.1f} of {bandwidth / 1e9:.1f} GB/s")
                figure = 100 * reached / bandwidth
            runs.append(figure)
            shares.append(load.client_share)
        self._report(row, runs, max(shares), notes)

    def _measure_start(self) -> None:
        # A first start brings the files into the page cache.
        warm_ups = 0 if START.model in self._served else 1
        runs = []
        for _ in range(warm_ups + self.repeats):
            started = time.perf_counter()
            with self._serve(START) as daemon:
                runs.append(self._load(daemon, START, START.work).streams[0].first - started)
        self._report(START, runs[warm_ups:], None, [])

    def _report(self, row: Row, runs: list[float], client_share: float | None, notes: list[str]) -> None:
        value = statistics.median(runs)
        verdict = "met" if row.meets_target(value) else "missed"
        if row.floor is not None and value < row.floor:
            verdict = "BELOW FLOOR"
            self.failures.append(f"{row.name}: {show(value)} {row.unit} is below the floor of {show(row.floor)}")
        client = "" if client_share is None else f"{client_share:.0%}"
        figures = (show(value), row.unit, show(row.target), show(row.limit))
        print(
            LINE.format(row.name, row.title, *figures, verdict, client, "; ".join(notes or map(show, runs))), flush=True
        )

        described = {name: getattr(row, name) for name in ("title", "unit", "target", "limit", "floor")}
        self.results[row.name] = {
            **described,
            "value": value,
            "runs": runs,
            "notes": notes,
            "client_share": client_share,
        }
        if self.json_path:
            report = {"device": self.device, "settings": self.settings, "rows": self.results}
            self.json_path.write_text(json.dumps(report, indent=2) + "\n")
