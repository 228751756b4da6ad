"""Many faults in a row, of real ranks under open streams. On a GPU this kills ranks, so it never runs under MPS."""

from __future__ import annotations

import os
import re
import shutil
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
import pytest

from tests.bench import mps
from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.adapters import load_adapter
from tests.support.daemon import LONG, Daemon, Json, is_sanitized, wait_until
from tests.support.faults import Listener, Listeners, expect_undisturbed, wait_for_incarnation
from tests.support.oracle import Answer, Comparison, Oracle, random_prompts
from tests.support.usage import MIB, Usage

MODEL = {"max_position_embeddings": 32_768, "num_hidden_layers": 1}
CONFIG = make_config("llama", MODEL)
STREAMS = 32
ADAPTERS = ("first", "second")
MOMENTS = ("decode", "prefill", "an adapter load", "a recovery")
BLOWS = ((0, signal.SIGKILL), (1, signal.SIGSTOP), (1, signal.SIGKILL), (0, signal.SIGSTOP))
SETTINGS = {
    "world.step_timeout_seconds": 2,
    "scheduler.kv_cache_mb": 256,
    "scheduler.max_sequences": 40,
    "scheduler.max_batch_tokens": 2048,
    "lora.memory_mb": 8,
}
ATTEMPTS = 10


def load_and_delete(daemon: Daemon, originals: Path, name: str, seed: int) -> None:
    """Only the front's copy is left for the ranks to come."""
    folder = originals.with_name("loaded") / name
    shutil.copytree(write_adapter(originals / name, CONFIG, seed=seed), folder)
    load_adapter(daemon, name, name)
    shutil.rmtree(folder)


@dataclass
class Saboteur:
    """Deals the faults. To hit a short moment it stops rank 1, which holds the world still, and then looks."""

    daemon: Daemon
    streams: Listeners
    originals: Path  # of the adapters
    pool: ThreadPoolExecutor
    incarnation: int = 1  # that the next fault is for
    visitors: list[Future[Listener]] = field(default_factory=list)  # short requests, each cut by a fault
    sent: int = 0
    cut_short: list[int] = field(default_factory=list)  # the incarnations that were struck while they started

    def settle(self) -> Json:
        """Waits until all is served again."""
        wait_for_incarnation(self.daemon, self.incarnation)
        self.streams.wait_for_tokens()
        for visitor in self.visitors:
            assert not visitor.result().error
        now = self.daemon.status()
        self.incarnation = now["generation"]
        return now

    def _visit(self, length: int, **fields: object) -> Listener:
        self.sent += 1
        (prompt,) = random_prompts([length], CONFIG["vocab_size"], seed=self.sent)
        common = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        visitor = Listener(self.daemon, common | fields)
        self.visitors.append(self.pool.submit(visitor.read))
        return visitor

    def _hold_in_prefill(self, holder: psutil.Process) -> None:
        """A scored prompt takes a step for each slice, so its scores too are cut in the middle."""
        while True:
            before = self.daemon.status()
            visitor = self._visit(1500, echo=True)
            while (begun := self.daemon.status())["prefix_cache_queries"] == before["prefix_cache_queries"]:
                time.sleep(0.001)
            while self.daemon.status()["steps"] < begun["steps"] + 3:
                time.sleep(0.001)
            holder.suspend()
            if self.daemon.status()["prompt_tokens"] == before["prompt_tokens"] and not visitor.fewest_tokens():
                return
            holder.resume()
            self.visitors[-1].result()

    def _hold_in_adapter_load(self, holder: psutil.Process) -> None:
        name = f"late-{self.sent}"
        load_and_delete(self.daemon, self.originals, name, 100 + self.sent)
        holder.suspend()
        self._visit(20, model=name)
        wait_until(lambda: self.daemon.status()["waiting"] == 1, "the leader to ask for the adapter")

    def _strike_in_recovery(self, victim: int, number: signal.Signals) -> None:
        """A rank stopped before it is ready holds up its incarnation. After a miss it is killed, for another."""
        for _ in range(ATTEMPTS):
            while (now := self.daemon.status())["generation"] < self.incarnation:
                time.sleep(0.001)
            self.incarnation = now["generation"] + 1
            rank = psutil.Process(now["ranks"][victim]["pid"])
            rank.suspend()
            wait_until(lambda rank=rank: rank.status() == psutil.STATUS_STOPPED, "the rank to stop")
            self.daemon.status()  # the front has then read all that the rank sent
            held = self.daemon.status()
            if held["state"] == "recovering" and not held["ranks"][victim]["kv_bytes"]:
                rank.send_signal(number)
                self.cut_short.append(now["generation"])
                return
            rank.kill()
        raise AssertionError("no strike hit a recovery")

    def strike(self, moment: str, victim: int, number: signal.Signals) -> None:
        if moment == "a recovery":
            self._strike_in_recovery(victim, number)
            return
        now = self.settle()
        ranks = [psutil.Process(rank["pid"]) for rank in now["ranks"]]
        holds = {"prefill": self._hold_in_prefill, "an adapter load": self._hold_in_adapter_load}
        if moment in holds:
            holds[moment](ranks[1])
        ranks[victim].send_signal(number)
        if moment in holds and (victim, number) == (0, signal.SIGSTOP):
            ranks[1].resume()
        self.incarnation = now["generation"] + 1


def endless_requests(base: str) -> list[Json]:
    samplings = [{"temperature": 0}, {"temperature": 0.9, "top_p": 0.95}]
    samplings += [samplings[0], {"temperature": 1, "top_k": 40, "repetition_penalty": 1.2, "frequency_penalty": 0.1}]
    prompts = random_prompts([5 + 3 * index for index in range(STREAMS)], CONFIG["vocab_size"])
    return [
        {"model": (base, *ADAPTERS)[index % 3], "prompt": prompt, "seed": index, **samplings[index % 4]}
        | {"max_tokens": 30_000, "ignore_eos": True, "logprobs": 0}
        for index, prompt in enumerate(prompts)
    ]


def compare_with_transformers(oracle: Oracle, originals: Path, listeners: list[Listener]) -> Comparison:
    """A sampled token need not be the best, but its logprob must be right."""

    def answer(listener: Listener) -> Answer:
        (choice,) = listener.choices
        logprobs = tuple(value for value in choice.logprobs if value is not None)
        assert len(logprobs) == len(choice.tokens) + (len(listener.request["prompt"]) - 1) * (
            "echo" in listener.request
        )
        return Answer(tuple(listener.request["prompt"]), tuple(choice.tokens), logprobs)

    adapters = {folder.name: folder for folder in originals.iterdir()}
    groups: dict[tuple[Path | None, bool], list[Answer]] = {}
    for listener in listeners:
        key = adapters.get(listener.request.get("model", "")), listener.request["temperature"] == 0
        groups.setdefault(key, []).append(answer(listener))
    parts = []
    for (folder, is_greedy), answers in groups.items():
        part = oracle.compare(answers, folder)
        parts.append(part if is_greedy else replace(part, shortfall=0 * part.shortfall))
    return Comparison.joined(parts)


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("faults") / "model", overrides=MODEL)


@pytest.mark.gpu
def test_no_stream_fails_or_changes_through_many_faults(
    serve: Callable[..., Daemon], model: Path, backend: str, tmp_path: Path
) -> None:
    if backend == "cuda" and mps.may_be_running():
        pytest.skip("NOT TESTED: no rank may be killed or stopped under MPS")
    faults = 10 if backend == "cuda" else 50 if LONG else 4 if is_sanitized() else 6
    originals = tmp_path / "originals"
    (tmp_path / "loaded").mkdir()
    daemon = serve(model, SETTINGS | {"lora.directory": tmp_path / "loaded"}, world=2)
    for seed, name in enumerate(ADAPTERS):
        load_and_delete(daemon, originals, name, seed)

    began = time.monotonic()
    with daemon.turn(), ThreadPoolExecutor() as pool, Listeners(daemon, endless_requests(daemon.model_name)) as streams:
        saboteur = Saboteur(daemon, streams, originals, pool)
        saboteur.settle()
        before = Usage.of(daemon, STREAMS)
        for index in range(faults):
            moment, (victim, number) = MOMENTS[index % 4], BLOWS[(index + index // 4) % 4]
            saboteur.strike(moment, victim, number)
            print(f"{time.monotonic() - began:5.1f} s: {number.name} of rank {victim} during {moment}")
        last = saboteur.settle()
        after = Usage.of(daemon, STREAMS)
    tokens = last["generated_tokens"]
    print(f"{faults} faults, {tokens} tokens in {time.monotonic() - began:.1f} s\nbefore: {before}\nafter: {after}")
    assert last["generation"] > faults
    daemon.wait_for_log(f"recovered: generation {last['generation']} is ready")
    recovered = {int(number) for number in re.findall(r"recovered: generation (\d+) is ready", daemon.log())}
    assert len(saboteur.cut_short) == faults // 4
    assert recovered.isdisjoint(saboteur.cut_short), "a strike came after the recovery that it was meant for"
    assert (after.descriptors[0], after.shared_bytes) == (before.descriptors[0], before.shared_bytes)
    # The front keeps each open stream's tokens and logprobs, and it has seen long prompts.
    assert is_sanitized() or after.resident_bytes[0] - before.resident_bytes[0] < 4 * MIB + 100 * tokens

    wait_until(lambda: not any(map(daemon.status().get, ("running", "waiting", "kv_pages_used"))), "all to be returned")
    daemon.stop()
    listeners = streams.all + [visitor.result() for visitor in saboteur.visitors]
    if backend == "cpu":
        expect_undisturbed(serve(model, SETTINGS | {"lora.directory": originals}, world=2), listeners)
    compare_with_transformers(Oracle(model), originals, listeners).check(backend)


def test_kills_leave_nothing_behind(serve: Callable[..., Daemon], model: Path, tmp_path: Path) -> None:
    adapter = write_adapter(tmp_path / "tuned", CONFIG)
    daemon = serve(model, {"adapter.tuned.path": adapter, "scheduler.kv_cache_mb": 64}, world=2)
    usages = []
    for kill in range(51 if LONG else 7):
        os.kill(daemon.status()["ranks"][kill % 2]["pid"], signal.SIGKILL)
        assert daemon.complete([5, 6, 7], model="tuned", max_tokens=8, ignore_eos=True)["usage"]["total_tokens"] == 11
        assert daemon.status()["generation"] == kill + 2
        usages.append(Usage.of(daemon))
    first, *_, last = usages
    print(f"after one kill: {first}\nafter {len(usages)}: {last}")
    assert (last.descriptors, last.shared_bytes) == (first.descriptors, first.shared_bytes)
    assert is_sanitized() or last.resident_bytes == pytest.approx(first.resident_bytes, abs=MIB)
