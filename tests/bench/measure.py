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
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tests.bench.rows import ADAPTER_NAMES, ADAPTER_OPTIONS, OF_BANDWIDTH, OF_BASE, OF_S1, SOONER, START, Row, Work
from tests.fixtures.adapters import CONFIG_FILE, write_large_adapters
from tests.fixtures.checkpoints import DTYPES, Config, tensor_shapes
from tests.fixtures.full_size import CONFIGS, is_written, write_full_size
from tests.support.adapters import load_adapter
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


def run_new_prompts(daemon: Daemon, requests: Sequence[Json], concurrency: int) -> Load:
    load = run_streams(daemon, requests, concurrency)
    assert not any(stream.cached_tokens for stream in load.streams), "a new prompt was found in the prefix cache"
    return load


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
        for name in sorted({row.model for row in rows if row.has_adapters}):
            folders = [self._adapter_directory(name) / adapter for adapter in ADAPTER_NAMES]
            if missing := [folder for folder in folders if not (folder / CONFIG_FILE).exists()]:
                print(f"writing {self._adapter_directory(name)}", flush=True)
                write_large_adapters(missing, CONFIGS[name], ADAPTER_OPTIONS)

    def _adapter_directory(self, model: str) -> Path:
        return self.models.absolute() / f"{model}-adapters"

    def print_heading(self) -> None:
        print(f"{self.device}; median of {self.repeats}; client is the share of one core that the client used")
        print(LINE.format("row", "work", "measured", "", "target", "limit", "", "client", "runs"), flush=True)

    def run(self, rows: Sequence[Row]) -> None:
        """A failure costs only the rows that share its daemon."""
        for _, neighbours in itertools.groupby(
            rows, lambda row: (row.model, row.world, row.has_adapters, row is START)
        ):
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
        directory = self._adapter_directory(row.model) if row.has_adapters else None
        settings = {"scheduler.kv_cache_mb": None, "lora.directory": directory, **self.settings}
        with Daemon(self.models / row.model, settings, world=row.world, backend=row.backend) as daemon:
            self._served.add(row.model)
            try:
                if row.has_adapters:
                    self._load_adapters(daemon, row)
                yield daemon
            except Exception:
                print(daemon.log()[-SHOWN_LOG_CHARACTERS:], file=sys.stderr)
                raise

    def _load_adapters(self, daemon: Daemon, row: Row) -> None:
        """One request each brings them into the pool."""
        for name in ADAPTER_NAMES:
            load_adapter(daemon, name, name)
        count = len(ADAPTER_NAMES)
        self._load(daemon, row, Work(8, 1, count, count, adapters=count))

    def _draw(self, row: Row, work: Work) -> list[Json]:
        return work.draw(self._generator, CONFIGS[row.model]["vocab_size"])

    def _load(self, daemon: Daemon, row: Row, work: Work) -> Load:
        return run_new_prompts(daemon, self._draw(row, work), work.concurrency)

    def _run_once(self, daemon: Daemon, row: Row) -> tuple[float, str | None, Load]:
        """The figure in the row's unit, what it was computed from, and the load that gave it."""
        requests = self._draw(row, row.work)
        load = run_new_prompts(daemon, requests, row.work.concurrency)
        figure = row.figure(load)
        if row.unit == OF_S1:
            assert "S1" in self.results, "S1 was not measured"
            return 100 * figure / self.results["S1"]["value"], f"{show(figure)} tok/s", load
        if row.unit == OF_BASE:
            base = row.figure(self._load(daemon, row, replace(row.work, adapters=0)))
            return 100 * figure / base, f"{show(figure)} of {show(base)} tok/s", load
        if row.unit == OF_BANDWIDTH:
            reached, bandwidth = figure * bytes_per_token(CONFIGS[row.model]), read_bandwidth()
            note = f"{show(figure)} tok/s, {reached / 1e9:.1f} of {bandwidth / 1e9:.1f} GB/s"
            return 100 * reached / bandwidth, note, load
        if row.unit == SOONER:
            again = row.figure(run_streams(daemon, requests, row.work.concurrency))
            return figure / again, f"{show(figure)}, then {show(again)} ms", load
        return figure, None, load

    def _measure(self, daemon: Daemon, row: Row) -> None:
        self._load(daemon, row, row.work.warm_up())
        if row.unit == OF_BASE:
            self._load(daemon, row, replace(row.work.warm_up(), adapters=0))
        runs, notes, loads = zip(*(self._run_once(daemon, row) for _ in range(self.repeats)), strict=True)
        if row.has_adapters:
            assert daemon.status()["adapter_placements"] == len(ADAPTER_NAMES), "the pool does not hold every adapter"
        self._report(row, list(runs), max(load.client_share for load in loads), list(filter(None, notes)))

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
