"""What a client sees of a failover, an update and a sleep."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

from tests.support.daemon import Daemon, Json, wait_until
from tests.support.replicas import held_mib, of_replicas, order, wait_for_recoveries
from tests.support.updates import update

EVENTS_BEFORE_A_KILL = 16
EVENTS_AFTER_A_RESTART = 4


def link_next_version(model: Path) -> Path:
    """Beside `model`: hard links to its weights, under a config.json that gives them another fingerprint. The daemon
    reads and hashes them like any new weights, and the disk need not hold both."""
    folder = model.with_name(f"{model.name}-next")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for path in model.glob("*.safetensors*"):
        os.link(path, folder / path.name)
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"_name_or_path": folder.name}))
    return folder


def time_a_failover(daemon: Daemon, request: Json) -> tuple[float, float]:
    """Kills the rank of a lone stream. Returns the stream's longest gap until that replica is ready again, and how long
    after the kill that gap ended, both in seconds."""
    arrivals: list[float] = []
    is_over = Event()

    def read() -> None:
        with daemon.stream("/v1/completions", **request, ignore_eos=True, return_token_ids=True) as stream:
            for event in stream:
                assert "error" not in event, event
                arrivals.append(time.perf_counter())
                if is_over.is_set():
                    return
        raise AssertionError("the stream ended too soon")

    def wait_for_events(count: int) -> None:
        goal = len(arrivals) + count
        wait_until(lambda: len(arrivals) >= goal or reader.done(), "the stream to go on")

    wait_until(lambda: not any(of_replicas(daemon, "running")), "the replicas to be idle")
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            wait_for_events(EVENTS_BEFORE_A_KILL)
            wait_until(lambda: any(of_replicas(daemon, "running")), "a replica to report the stream")
            before = daemon.status()
            (busy,) = (index for index, replica in enumerate(before["replicas"]) if replica["running"])
            last_before, killed = len(arrivals) - 1, time.perf_counter()
            os.kill(next(rank["pid"] for rank in before["ranks"] if rank["replica"] == busy), signal.SIGKILL)
            wait_for_recoveries(daemon, sum(replica["recoveries"] for replica in before["replicas"]) + 1)
            wait_for_events(EVENTS_AFTER_A_RESTART)
        finally:
            is_over.set()
        reader.result()
    assert daemon.status()["failovers"] == before["failovers"] + 1, "the stream did not move to the other replica"
    return max((end - begin, end - killed) for begin, end in itertools.pairwise(arrivals[last_before:]))


def time_an_update(daemon: Daemon, folder: Path, request: Json) -> float:
    """From asking for the weights in `folder` until they have given a token."""
    old = daemon.complete(**request)["system_fingerprint"]
    started = time.perf_counter()
    new = update(daemon, folder)
    reply = daemon.complete(**request)
    seconds = time.perf_counter() - started
    assert reply["system_fingerprint"] == new != old, "the token did not come from new weights"
    return seconds


def sleep(daemon: Daemon) -> tuple[float, float]:
    """Returns the MiB that the daemon held before, and those that it holds as soon as /sleep has answered."""
    awake = held_mib(daemon)
    order(daemon, "/sleep")
    asleep = held_mib(daemon)
    assert awake and asleep is not None, "the GPU's memory could not be measured"
    return awake, asleep


def time_a_wake_up(daemon: Daemon, request: Json) -> float:
    started = time.perf_counter()
    order(daemon, "/wake_up")
    daemon.complete(**request)
    return time.perf_counter() - started
