"""Three replicas under 64 streams, while their ranks are killed, their weights updated and their adapters replaced."""

from __future__ import annotations

import contextlib
import itertools
import random
import re
import signal
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

import psutil
import pytest

from tests.fixtures.adapters import save_with_peft, write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.adapters import load_adapter
from tests.support.daemon import LONG, Daemon, Json, is_sanitized, wait_until
from tests.support.faults import RECOVERY_SECONDS, Choice, Listener
from tests.support.load import parse_events, read_at_once
from tests.support.oracle import random_prompts
from tests.support.replicas import of_replicas, wait_for_recoveries
from tests.support.stand_in import POISON, StandIn
from tests.support.updates import UPDATE, update
from tests.support.usage import MIB, Usage

CONFIG = make_config()
REPLICAS, STREAMS = 3, 64
ROUNDS, FAULTS_IN_A_ROUND = (10, 100) if LONG else (2, 5)
VERSIONS = 3 if LONG else 2
ADAPTERS = ("lora", "dora")
SETTINGS = {"scheduler.kv_cache_mb": 64, "lora.memory_mb": 8, "server.max_queue": 1024}
# The states of a replica that can serve.
SERVING = ("ready", "draining")
BLOWS = {"one": 70, "two at once": 12, "one and its successor": 12, "all": 4, "frozen": 2}
SAMPLINGS = (
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.95},
    {"temperature": 1, "top_k": 40, "repetition_penalty": 1.2, "frequency_penalty": 0.1},
    {"temperature": 1, "n": 2},
    {"temperature": 0, "echo": True},
)

Task = Callable[[], object]


@contextlib.contextmanager
def repeating(daemon: Daemon, tasks: list[Task]) -> Iterator[Callable[[], None]]:
    """Repeats each task on a thread of its own throughout the block. Gives a function that raises a task's failure."""
    is_over = Event()

    def repeat(task: Task) -> None:
        while not is_over.is_set():
            task()

    def check() -> None:
        for thread in threads:
            if thread.done():
                thread.result()

    with ThreadPoolExecutor(len(tasks)) as pool:
        threads = [pool.submit(repeat, task) for task in tasks]
        try:
            yield check
        except BaseException:
            daemon.discard()
            raise
        finally:
            is_over.set()
    check()


def answer(raw: bytes) -> tuple[str, list[Choice]]:
    """The version that a stream names in all its events, and what it holds."""
    events, choices = parse_events(raw), defaultdict(Choice)
    for event in events:
        for piece in event["choices"]:
            choices[piece["index"]].add(piece)
    (version,) = {event["system_fingerprint"] for event in events}
    return version, [choices[index] for index in range(len(choices))]


def make_requests(count: int) -> list[tuple[str | None, Json]]:
    """Each has an adapter or none. They come again and again and share prefixes, so a stale page would be hit."""
    chance = random.Random(0)
    starts = random_prompts([0, 40, 70, 100], CONFIG["vocab_size"])
    ends = random_prompts([chance.randrange(3, 60) for _ in range(count)], CONFIG["vocab_size"], seed=1)
    return [
        (
            (None, *ADAPTERS)[index % 3],
            {"prompt": starts[index % 4] + end, "max_tokens": chance.randrange(20, 300 if LONG else 100), "seed": index}
            | {"ignore_eos": True, "logprobs": 0, **SAMPLINGS[index % 5]},
        )
        for index, end in enumerate(ends)
    ]


@dataclass
class Soak:
    """The clients, the operator and the saboteur of one daemon. Each has threads of its own."""

    daemon: Daemon
    requests: list[tuple[str | None, Json]]
    expected: dict[str, list[list[Choice]]]  # by fingerprint, for each request
    versions: Iterator[Path]
    chance: random.Random = field(default_factory=lambda: random.Random(0))
    # Of each adapter. Clients use the newest, and the older ones stay for the requests that are on their way.
    names: dict[str, deque[str]] = field(default_factory=lambda: {kind: deque() for kind in ADAPTERS})
    struck: set[int] = field(default_factory=set)  # pids of this round: over many, they are used again
    faults: int = 0
    unread: list[tuple[int, bytes]] = field(default_factory=list)  # each reply, after the index of its request
    answers: Counter[str] = field(default_factory=Counter)  # by version
    counts: Counter[str] = field(default_factory=Counter)  # each key is written by one thread

    def ask(self) -> None:
        index = self.chance.randrange(len(self.requests))
        adapter, request = self.requests[index]
        model = {"model": self.names[adapter][-1]} if adapter else {}
        self.unread.append((index, read_at_once(self.daemon, request | model)))

    def check_answers(self) -> None:
        """Between rounds. Parsing meanwhile would hold up the clients, and leave the replicas idle."""
        while self.unread:
            index, raw = self.unread.pop()
            version, choices = answer(raw)
            assert choices == self.expected[version][index], f"request {index} on {version}"
            self.answers[version] += 1

    def _living(self) -> set[int]:
        now = self.daemon.status()
        return {rank["pid"] for rank in now["ranks"] if now["replicas"][rank["replica"]]["state"] in SERVING}

    def probe_health(self) -> None:
        """A replica lives if it serves both before and after the probe, and has not been struck."""
        before, code, after = self._living(), self.daemon.get("/health").status, self._living()
        lives = bool((before & after) - self.struck)
        assert code == 200 or not lives, f"/health was {code}"
        self.counts["health probes while a replica lived"] += lives
        time.sleep(0.02)

    def change_weights(self) -> None:
        """A fault of ranks that start on the new weights rolls the update back, since those may be its cause."""
        reply = self.daemon.post(UPDATE, {"model_path": str(next(self.versions))})
        if reply.status != 200:
            culprit = re.search(r"pid (\d+)", reply.error(400)["message"])
            assert culprit and int(culprit[1]) in self.struck, reply.body
        self.counts["updates" if reply.status == 200 else "updates rolled back"] += 1
        time.sleep(self.chance.uniform(0, 2 if LONG else 0.2))

    def load_adapters(self) -> None:
        for kind, names in self.names.items():
            self.counts["adapter loads"] += 1
            name = f"{kind}-{self.counts['adapter loads']}"
            load_adapter(self.daemon, name, kind)
            names.append(name)
            if len(names) > 8:
                assert self.daemon.post("/v1/unload_lora_adapter", {"lora_name": names.popleft()}).status == 200

    def replace_adapters(self) -> None:
        self.load_adapters()
        time.sleep(1)

    def _strike(self, replica: int, number: signal.Signals = signal.SIGKILL) -> bool:
        """Whatever its state. Fails to if it has no rank just now."""
        now = self.daemon.status()
        pid = now["ranks"][replica]["pid"]
        with contextlib.suppress(psutil.NoSuchProcess):
            if pid > 0 and pid not in self.struck and (rank := psutil.Process(pid)).ppid() == self.daemon.pid:
                self.struck.add(pid)
                self.faults += 1
                rank.send_signal(number)
                self.counts[f"faults of a replica that was {now['replicas'][replica]['state']}"] += 1
                return True
        return False

    def _shows_no_victim(self) -> bool:
        return self.struck.isdisjoint(rank["pid"] for rank in self.daemon.status()["ranks"])

    def deal_faults(self, count: int, check: Callable[[], None]) -> None:
        """The streams get on between blows, or a request that met three in a row would rightly be held guilty."""
        self.struck.clear()
        while len(self.struck) < count:
            made = self.daemon.status()["generated_tokens"]

            def is_due(made: int = made) -> bool:
                check()
                now = self.daemon.status()
                has_recovered = all(replica["state"] != "recovering" for replica in now["replicas"])
                return has_recovered and now["generated_tokens"] >= made + 8 * STREAMS

            wait_until(is_due, "the streams to go on", RECOVERY_SECONDS)
            (blow,) = self.chance.choices(list(BLOWS), list(BLOWS.values()))
            victims = self.chance.sample(range(REPLICAS), {"two at once": 2, "all": REPLICAS}.get(blow, 1))
            for replica in victims:
                self._strike(replica, signal.SIGSTOP if blow == "frozen" else signal.SIGKILL)
            if blow == "one and its successor":
                wait_until(lambda replica=victims[0]: self._strike(replica), "the next rank", RECOVERY_SECONDS)
            wait_until(self._shows_no_victim, "the victims to be replaced", RECOVERY_SECONDS)

    def come_to_rest(self) -> Usage:
        wait_for_recoveries(self.daemon, 0)
        held = ("running", "waiting", "kv_pages_used")
        wait_until(lambda: not any(map(self.daemon.status().get, held)), "all to be returned")
        return Usage.of(self.daemon)


def undisturbed(
    version: Path, adapters: Path, requests: list[tuple[str | None, Json]]
) -> tuple[str, list[list[Choice]]]:
    """The fingerprint and the answers of a daemon that has one replica, and has never served other weights."""
    with Daemon(version, SETTINGS | {f"adapter.{kind}.path": adapters / kind for kind in ADAPTERS}) as judge:
        bodies = [request | ({"model": adapter} if adapter else {}) for adapter, request in requests]
        with ThreadPoolExecutor(16) as pool:
            fingerprints, answers = zip(*pool.map(lambda body: answer(read_at_once(judge, body)), bodies), strict=True)
    (fingerprint,) = set(fingerprints)
    return fingerprint, list(answers)


@pytest.mark.timeout(3600 if LONG else 300)
def test_every_answer_is_that_of_its_version_through_faults_and_updates(
    serve: Callable[..., Daemon], tmp_path: Path
) -> None:
    versions = [write_checkpoint(tmp_path / f"weights/step-{seed}", seed=seed) for seed in range(VERSIONS)]
    adapters = tmp_path / "adapters"
    write_adapter(adapters / "lora", CONFIG)
    save_with_peft(adapters / "dora", versions[0], {"r": 4, "use_dora": True})
    requests = make_requests(240 if LONG else 60)
    expected = dict(undisturbed(version, adapters, requests) for version in versions)
    assert all(a != b for a, b, *_ in zip(*expected.values(), strict=True)), "the versions must be told apart"

    folders = {"model.update_directory": tmp_path / "weights", "lora.directory": adapters}
    timeouts = {"world.step_timeout_seconds": 3, "world.join_timeout_seconds": 10}
    daemon = serve(versions[-1], SETTINGS | folders | timeouts | {"world.replicas": REPLICAS})
    soak = Soak(daemon, requests, expected, itertools.cycle(versions))
    for _ in range(8):
        soak.load_adapters()
    tasks = [*[soak.ask] * STREAMS, soak.probe_health, soak.change_weights, soak.replace_adapters]
    began, usages = time.monotonic(), []
    for number in range(ROUNDS):
        with repeating(daemon, tasks) as check:
            soak.deal_faults(FAULTS_IN_A_ROUND, check)
        soak.check_answers()
        # Each version gets to begin a round, even if all updates under load were rolled back.
        update(daemon, versions[number % VERSIONS])
        usages.append(soak.come_to_rest())
        print(f"{time.monotonic() - began:6.1f} s, {soak.faults} faults: {usages[-1]}", flush=True)

    now = daemon.status()
    print(f"{now['generated_tokens']} tokens, {now['failovers']} failovers\nanswers: {soak.answers}\n{soak.counts}")
    assert len(soak.answers) == VERSIONS and now["failovers"] >= soak.faults
    first, *_, last = usages
    assert {usage.descriptors for usage in usages} == {first.descriptors}
    assert is_sanitized() or last.resident_bytes[0] - first.resident_bytes[0] < 8 * MIB


def test_a_request_that_kills_ranks_fails_alone_among_short_ones(
    stand_in_program: Path, tiny_model: Path, tmp_path: Path
) -> None:
    """New requests keep arriving, and have proved no more than the culprit when it strikes."""
    gpus, chance = StandIn(stand_in_program, tiny_model, tmp_path), random.Random(0)
    for rank in range(REPLICAS):
        gpus.fail("poison", rank)
    settings = {"world.replicas": REPLICAS, "world.devices": "0,0,0", "scheduler.kv_cache_mb": 64}
    with gpus.start(settings | {"scheduler.speculation": "off"}, world=1, step_ms=5) as daemon:

        def ask() -> None:
            length = chance.choice([1, 3, 20, 100])
            _, (choice,) = answer(read_at_once(daemon, {"prompt": [5, 6, 7], "max_tokens": length}))
            assert len(choice.tokens) == length

        def probe_health() -> None:
            assert daemon.get("/health").status == 200
            time.sleep(0.005)

        with repeating(daemon, [*[ask] * STREAMS, probe_health]) as check:
            for _ in range(20 if LONG else 2):
                wait_for_recoveries(daemon, 0)
                wait_until(lambda: all(of_replicas(daemon, "running")), "every replica to have streams")
                before = of_replicas(daemon, "recoveries")
                error = Listener(daemon, {"prompt": [5, POISON, 7], "max_tokens": 9}).read().error
                assert error and error["code"] == "request_causes_faults"
                wait_for_recoveries(daemon, 0)
                restarts = [now - then for now, then in zip(of_replicas(daemon, "recoveries"), before, strict=True)]
                print(f"restarts of each replica: {restarts}")
                assert 0 in restarts
                check()
