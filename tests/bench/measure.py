"""Runs rows against the daemon, one thing at a time, and reports each as it finishes."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tests.bench import embeddings, mps, replicas
from tests.bench.baseline import Baseline
from tests.bench.drafts import spoilt, with_replies
from tests.bench.mixed import Arrival
from tests.bench.models import adapter_directory, expert_layers, head_folder, read_into_page_cache, write_missing
from tests.bench.report import Report, show
from tests.bench.rows import (
    ADAPTER_NAMES,
    ASLEEP,
    BASELINE,
    CURVE,
    CURVE_STREAMS,
    DRAFTS,
    FAILOVER,
    GPU_BYTES_PER_SECOND,
    LEAST_SPREAD,
    OF_BANDWIDTH,
    OF_BASE,
    OF_LIMIT,
    OF_PREFILL,
    OFF,
    PLAIN_STEPS,
    RECOVERY,
    REDUCE_US,
    REFERENCES,
    SHARE_POINTS,
    SOONER,
    UPDATE,
    WAKE_UP,
    Row,
    Work,
    curve_point,
)
from tests.fixtures.checkpoints import DTYPES, Config, tensor_shapes
from tests.fixtures.full_size import CONFIGS
from tests.support.adapters import load_adapter
from tests.support.collectives import run_collectives
from tests.support.daemon import BUILD, Daemon, Json, wait_until
from tests.support.load import Load, run_streams

READ_BANDWIDTH = BUILD / "tests/tools/backend/read_bandwidth"
SHOWN_LOG_CHARACTERS = 3000
TOKENS_BEFORE_A_KILL = 16
WHOLE_WARM_UP_STREAMS = 16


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


def one_stream_limit(model: str) -> float:
    """Tokens a second, if the GPU did nothing but read the weights."""
    return GPU_BYTES_PER_SECOND / bytes_per_token(CONFIGS[model])


def run_new_prompts(daemon: Daemon, requests: Sequence[Json], concurrency: int, delays: Sequence[float] = ()) -> Load:
    load = run_streams(daemon, requests, concurrency, delays=delays)
    assert not any(stream.cached_tokens for stream in load.streams), "a new prompt was found in the prefix cache"
    return load


def check_spread(before: Json, after: Json, layers: int) -> str:
    """From the daemon's status around a crowd. Says how many experts a layer touched in the mean step."""
    touched, even, steps = (after[key] - before[key] for key in ("experts_touched", "experts_expected", "steps"))
    note = f"a layer touched {touched / steps / layers:.1f} experts in a step, and {even / steps / layers:.1f} is even"
    assert touched >= LEAST_SPREAD * even > 0, f"routing is not spread: {note}"
    return note


def time_a_recovery(daemon: Daemon, request: Json) -> float:
    """From killing the rank until its stream gives a token that the next one made."""
    before = daemon.status()
    with daemon.stream("/v1/completions", **request, ignore_eos=True, return_token_ids=True) as stream:
        counts = (len(event["choices"][0]["token_ids"]) for event in stream)
        received = sum(next(counts) for _ in range(TOKENS_BEFORE_A_KILL))
        killed = time.perf_counter()
        os.kill(before["ranks"][0]["pid"], signal.SIGKILL)
        wait_until(lambda: daemon.status()["generation"] > before["generation"], "the next generation")
        made = daemon.status()["generated_tokens"] - before["generated_tokens"]
        while received <= made:
            received += next(counts)
        return time.perf_counter() - killed


@contextlib.contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    """Of 0 for none."""

    def expire(*_: object) -> None:
        raise TimeoutError(f"it took over {seconds} s")

    with contextlib.ExitStack() as stack:
        if seconds:
            stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, expire))
            stack.callback(signal.alarm, 0)
            signal.alarm(seconds)
        yield


@dataclass
class Bench:
    """At most one daemon runs at a time. `prepare` comes before `run`, and `close` last."""

    models: Path
    report: Report
    row_seconds: int = 0
    _daemon: Daemon | None = None
    _daemon_row: Row | None = None  # the row that it was started for
    _baseline: Baseline | None = None
    _large_model: str | None = None  # the one that is on disk now
    _just_written: set[str] = field(default_factory=set)
    _mixed_runs: dict[object, list[Load]] = field(default_factory=dict)  # by traffic
    _sleeps: list[tuple[float, float, float]] = field(default_factory=list)  # MiB awake and asleep, seconds to wake
    _generator: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def prepare(self, rows: Sequence[Row]) -> None:
        """Writes the checkpoints while the baseline's process imports torch, and waits for both."""
        if any(row.name == BASELINE.name for row in rows):
            self._baseline = Baseline()
        self._just_written = write_missing(self.models, [row for row in rows if not row.is_large])
        self.report.step("writing checkpoints")
        if self._baseline:
            self._baseline.wait_until_idle()
            self.report.step("waiting for torch")

    def close(self) -> None:
        if self._baseline:
            self._baseline.close()
        self._delete_large_model()

    def run(self, rows: Sequence[Row]) -> None:
        """A failure costs only its own row: the next one gets a new daemon."""
        methods = {CURVE.name: self._measure_curve, BASELINE.name: self._measure_torch}
        methods |= {RECOVERY.name: self._measure_recovery, FAILOVER.name: self._measure_failover}
        methods |= {UPDATE.name: self._measure_update, WAKE_UP.name: self._measure_wake_up}
        methods[ASLEEP.name] = self._measure_asleep
        methods |= {row.name: self._measure_mixed for row in rows if row.traffic}
        methods |= {row.name: self._measure_start for row in rows if row.times_start}
        methods |= {row.name: self._measure_drafts for row in rows if row.plain}
        by_unit = {REDUCE_US: self._measure_reduce, OF_PREFILL: self._measure_embeddings}
        try:
            for row in rows:
                try:
                    is_safe = not row.kills_rank or row.backend == "cpu" or not mps.may_be_running()
                    assert is_safe, "no rank may be killed under MPS"
                    self._provide_model(row)
                    with time_limit(self.row_seconds):
                        methods.get(row.name, by_unit.get(row.unit, self._measure))(row)
                except Exception as error:
                    if self._daemon:
                        print(self._daemon.log()[-SHOWN_LOG_CHARACTERS:], file=sys.stderr)
                    self._discard()
                    self.report.fail(f"{row.name}: {type(error).__name__}: {error}")
                    self.report.step(f"{row.name}, which failed,")
            self._stop()
        finally:
            self._discard()

    def _delete_large_model(self) -> None:
        if self._large_model:
            shutil.rmtree(self.models / self._large_model)
        self._large_model = None

    def _provide_model(self, row: Row) -> None:
        if row.is_large and row.model != self._large_model:
            self._stop()
            self._delete_large_model()
            self._large_model = row.model
            self._just_written |= write_missing(self.models, [row])
            self.report.step(f"writing {row.model}")

    # The daemon.

    @property
    def _cache(self) -> Path:
        """Where the daemons keep their timings of GEMMs."""
        return self.models.absolute() / "cache"

    def _serve(self, row: Row) -> Daemon:
        if self._daemon and self._daemon_row and row.shares_daemon(self._daemon_row):
            return self._daemon
        self._stop()
        directory = adapter_directory(self.models, row.model) if row.has_adapters else None
        settings = {"scheduler.kv_cache_mb": None, "lora.directory": directory, **OFF}
        settings["model.drafter"] = head_folder(self.models, row.model) if row.has_head else None
        settings["model.update_directory"] = self.models.absolute() if row.takes_updates else None
        settings |= {**self.report.settings, **row.settings}
        env = {"XDG_CACHE_HOME": str(self._cache), "CACHE_DIRECTORY": ""}
        folder = (
            embeddings.link_embedder(self.models / row.model, row.pooling) if row.pooling else self.models / row.model
        )
        daemon = Daemon(folder, settings, world=row.world, backend=row.backend, env=env)
        self._daemon, self._daemon_row = daemon, row
        daemon.ready()
        if row.has_adapters:
            self._load_adapters(daemon, row)
        return daemon

    def _stop(self) -> None:
        if self._daemon and self._daemon_row:
            try:
                self._daemon.stop()
            except (AssertionError, subprocess.TimeoutExpired) as error:
                self.report.fail(f"stopping the daemon of {self._daemon_row.name}: {error}")
        self._discard()

    def _discard(self) -> None:
        if self._daemon:
            self._daemon.discard()
        self._daemon = self._daemon_row = None

    def _load_adapters(self, daemon: Daemon, row: Row) -> None:
        """One request each brings them into the pool."""
        for name in ADAPTER_NAMES:
            load_adapter(daemon, name, name)
        count = len(ADAPTER_NAMES)
        self._load(daemon, row, Work(8, 1, count, count, adapters=count))

    # The measurements.

    def _make_requests(self, row: Row, work: Work) -> list[Json]:
        return work.make_requests(self._generator, CONFIGS[row.model]["vocab_size"])

    def _load(self, daemon: Daemon, row: Row, work: Work) -> Load:
        return run_new_prompts(daemon, self._make_requests(row, work), work.concurrency)

    def _reference(self, row: Row) -> Json:
        name = REFERENCES[row.unit]
        assert name in self.report.rows, f"{name} was not measured"
        return self.report.rows[name]

    def _run_once(self, daemon: Daemon, row: Row) -> tuple[float, str | None, Load]:
        """The figure in the row's unit, what it was computed from, and the load that gave it."""
        requests = self._make_requests(row, row.work)
        load = run_new_prompts(daemon, requests, row.work.concurrency)
        figure = row.figure(load)
        if row.unit == OF_LIMIT:
            limit = one_stream_limit(row.model)
            return 100 * figure / limit, f"{show(figure)} of {show(limit)} tok/s", load
        if row.unit in REFERENCES:
            return 100 * figure / self._reference(row)["value"], f"{show(figure)} tok/s", load
        if row.unit == OF_BASE:
            base = row.figure(self._load(daemon, row, row.work.base()))
            return 100 * figure / base, f"{show(figure)} of {show(base)} tok/s", load
        if row.unit == OF_BANDWIDTH:
            reached, bandwidth = figure * bytes_per_token(CONFIGS[row.model]), read_bandwidth()
            note = f"{show(figure)} tok/s, {reached / 1e9:.1f} of {bandwidth / 1e9:.1f} GB/s"
            return 100 * reached / bandwidth, note, load
        if row.unit == SOONER:
            again = row.figure(run_streams(daemon, list(map(row.again, requests)), row.work.concurrency))
            return figure / again, f"{show(figure)}, then {show(again)} ms", load
        return figure, None, load

    def _measure(self, row: Row) -> None:
        if row.unit == OF_LIMIT:
            s1 = self._reference(row)
            least = 100 * s1["value"] / one_stream_limit(s1["model"]) - SHARE_POINTS
            row = replace(row, target=least, floor=least)
        daemon = self._serve(row)
        self._load(daemon, row, row.work.warm_up())
        if row.unit == OF_BASE:
            self._load(daemon, row, row.work.warm_up().base())
        before = daemon.status()
        runs, notes, loads = zip(*(self._run_once(daemon, row) for _ in range(self.report.repeats)), strict=True)
        if row.has_adapters:
            assert daemon.status()["adapter_placements"] == len(ADAPTER_NAMES), "the pool does not hold every adapter"
        details = list(filter(None, notes))
        if expert_layers(row.model) and row.work.concurrency > 1:
            details = [*map(show, runs), check_spread(before, daemon.status(), expert_layers(row.model))]
        self.report.add(row, list(runs), details, max(load.client_share for load in loads))

    def _run_traffic(self, daemon: Daemon, row: Row, arrivals: Sequence[Arrival]) -> Load:
        requests = [self._make_requests(row, Work(each.prompt_tokens, each.output_tokens))[0] for each in arrivals]
        return run_new_prompts(daemon, requests, len(requests), [each.seconds for each in arrivals])

    def _measure_mixed(self, row: Row) -> None:
        assert row.traffic
        if row.traffic not in self._mixed_runs:
            daemon = self._serve(row)
            self._load(daemon, row, row.work)
            runs = [self._run_traffic(daemon, row, row.traffic(run)) for run in range(self.report.repeats)]
            self._mixed_runs[row.traffic] = runs
        loads = self._mixed_runs[row.traffic]
        self.report.add(row, list(map(row.figure, loads)), [], max(load.client_share for load in loads))

    def _drafted_runs(self, daemon: Daemon, row: Row) -> list[list[Json]]:
        """The requests of a warm-up, and then of each run. Graphs with drafts are captured at their first use, so a
        few streams warm up with their whole work. Prompts that hold their replies come again, each time with a salt."""
        if not row.prompt_from_reply:
            is_short = row.work.concurrency <= WHOLE_WARM_UP_STREAMS
            works = [row.work if is_short else row.work.warm_up(), *[row.work] * self.report.repeats]
            return [self._make_requests(row, work) for work in works]
        requests = [
            request | {"prompt": row.prompt_from_reply(reply)}
            for request, reply in with_replies(daemon, self._make_requests(row, row.work))
        ]
        salts = (f"{row.name}-{run}" for run in range(1 + self.report.repeats))
        return [[request | {"cache_salt": salt} for request in requests] for salt in salts]

    def _measure_drafts(self, row: Row) -> None:
        assert row.plain in self.report.rows, f"{row.plain} was not measured"
        plain, daemon = self.report.rows[row.plain]["value"], self._serve(row)
        warm_up, *measured = self._drafted_runs(daemon, row)
        run_new_prompts(daemon, warm_up, row.work.concurrency)
        before = daemon.status()
        loads = [run_new_prompts(daemon, requests, row.work.concurrency) for requests in measured]
        after = daemon.status()
        drafted, accepted = (after[key] - before[key] for key in ("drafted_tokens", "accepted_tokens"))
        # Of all streams together. Each step gives a stream one token that was not a draft.
        tokens = sum(len(stream.tokens) - 1 for load in loads for stream in load.streams)
        steps = tokens - accepted
        rates = list(map(row.figure, loads))
        notes = [*(f"{show(rate)} tok/s" for rate in rates), f"{accepted} of {drafted} drafted tokens accepted"]
        runs = [plain / rate * tokens / steps if row.unit == PLAIN_STEPS else 100 * rate / plain for rate in rates]
        self.report.add(row, runs, notes, max(load.client_share for load in loads), drafted=drafted, accepted=accepted)
        if row.unit == PLAIN_STEPS:  # a reply's last steps have no room for all their drafts
            assert 0.9 * DRAFTS * steps <= drafted <= DRAFTS * steps, f"each step was to check {DRAFTS} drafts"
        if row.has_head or row.unit == PLAIN_STEPS:
            assert accepted <= 0.02 * tokens, "the drafts were to miss"
        if row.prompt_from_reply is spoilt and row.work.concurrency == 1:
            assert 2 * accepted < drafted, "the drafts were to be tried, and to miss"

    def _measure_embeddings(self, row: Row) -> None:
        daemon = self._serve(row)
        pairs = [
            embeddings.rates(
                daemon, [request["prompt"] for request in self._make_requests(row, work)], work.concurrency
            )
            for work in [row.work.warm_up(), *[row.work] * self.report.repeats]
        ][1:]
        notes = [f"{show(embedding)} of {show(prefill)} tok/s" for embedding, prefill in pairs]
        self.report.add(row, [100 * embedding / prefill for embedding, prefill in pairs], notes)

    def _measure_reduce(self, row: Row) -> None:
        """Each replay of the graph holds 200 reduces."""
        self._stop()
        method = "cpu" if row.backend == "cpu" else str(row.settings.get("world.collectives", "peer"))
        output = run_collectives("time", method, row.world, replays=50 if method == "peer" else 2)
        self.report.add(row, [float(figure) for figure in re.findall(r"^([\d.]+) us$", output, re.MULTILINE)], [])

    def _measure_start(self, row: Row) -> None:
        """The last daemon stays for the next row."""
        self._stop()
        if row.model not in self._just_written:
            read_into_page_cache(self.models / row.model)
        if self._cache.exists():
            shutil.rmtree(self._cache)
        runs = []
        for _ in range(1 + self.report.repeats):
            self._stop()
            started = time.perf_counter()
            runs.append(self._load(self._serve(row), row, row.work).streams[0].first - started)
        first, *later = runs
        self.report.add(
            row, later, [*map(show, later), f"first start, with an empty cache: {show(first)}"], first=first
        )

    def _measure_recovery(self, row: Row) -> None:
        daemon = self._serve(row)
        runs, pages = [], [daemon.status()["kv_pages_total"]]
        for request in self._repeated(row):
            runs.append(time_a_recovery(daemon, request))
            pages.append(daemon.status()["kv_pages_total"])
        self.report.add(row, runs, [*map(show, runs), f"KV pages: {', '.join(map(str, pages))}"], kv_pages=pages)
        assert min(pages) >= 0.99 * pages[0], "a killed rank's memory was not free in time"

    def _repeated(self, row: Row) -> list[Json]:
        """A request for each run."""
        return self._make_requests(row, replace(row.work, requests=self.report.repeats))

    def _measure_failover(self, row: Row) -> None:
        daemon = self._serve(row)
        self._load(daemon, row, replace(row.work, concurrency=2).warm_up())  # one stream for each replica
        pauses, pages = [], [daemon.status()["kv_pages_total"]]
        for request in self._repeated(row):
            pauses.append(replicas.time_a_failover(daemon, request))
            pages.append(daemon.status()["kv_pages_total"])
        notes = [f"{show(1000 * gap)}, until {show(1000 * end)} ms after the kill" for gap, end in pauses]
        notes.append(f"KV pages: {', '.join(map(str, pages))}")
        self.report.add(row, [1000 * gap for gap, _ in pauses], notes, kv_pages=pages)
        assert min(pages) >= 0.99 * pages[0], "a replica did not get its share of the memory back"

    def _measure_update(self, row: Row) -> None:
        """Two versions take turns. Linking changes the files' times, which no running daemon should see."""
        self._stop()
        model = self.models.absolute() / row.model
        versions = itertools.cycle([replicas.link_next_version(model), model])
        daemon = self._serve(row)
        runs = [replicas.time_an_update(daemon, next(versions), request) for request in self._repeated(row)]
        self.report.add(row, runs, [])

    def _sleep_and_wake(self, row: Row) -> list[tuple[float, float, float]]:
        """Both rows take their figures from the same runs."""
        if not self._sleeps:
            daemon = self._serve(row)
            self._load(daemon, row, row.work)
            self._sleeps = [
                (*replicas.sleep(daemon), replicas.time_a_wake_up(daemon, request)) for request in self._repeated(row)
            ]
        return self._sleeps

    def _measure_wake_up(self, row: Row) -> None:
        self.report.add(row, [seconds for *_, seconds in self._sleep_and_wake(row)], [])

    def _measure_asleep(self, row: Row) -> None:
        sleeps = self._sleep_and_wake(row)
        notes = [f"{show(asleep)} of {show(awake)} MiB" for awake, asleep, _ in sleeps]
        self.report.add(row, [100 * asleep / awake for awake, asleep, _ in sleeps], notes)

    def _measure_curve(self, row: Row) -> None:
        daemon = self._serve(row)
        points = []
        for streams in (count for count in CURVE_STREAMS if count <= row.work.concurrency):
            work = replace(row.work, requests=streams, concurrency=streams)
            self._load(daemon, row, work.warm_up())
            points.append(curve_point(self._load(daemon, row, work)))
        self.report.add_curve(row, points)

    def _measure_torch(self, row: Row) -> None:
        assert self._baseline
        self._stop()
        prompts = [request["prompt"] for request in self._repeated(row)]
        with contextlib.closing(self._baseline) as baseline:
            runs = baseline.decode_rates(self.models / row.model, row.backend, prompts, row.work.output_tokens)
        notes = list(map(show, runs))
        if "S1" in self.report.rows:
            notes.append(f"S1 is {self.report.rows['S1']['value'] / np.median(runs):.2f} times this")
        self.report.add(row, runs, notes)
