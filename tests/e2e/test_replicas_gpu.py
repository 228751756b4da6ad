"""A failover, an update and a sleep on real ranks. On a GPU this kills a rank, so it never runs under MPS."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import pytest

from tests.bench import mps
from tests.fixtures.checkpoints import TINY, write_checkpoint
from tests.support.daemon import Daemon, wait_until
from tests.support.faults import Listener, Listeners, kill
from tests.support.oracle import Answer, Oracle, ask, random_prompts
from tests.support.replicas import held_mib, of_replicas, order, wait_for_recoveries
from tests.support.updates import update

MODEL = {"max_position_embeddings": 65_536}
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
# Of each stream, beyond the most that it can have had at the kill.
# A GPU makes thousands more during the restart, which transformers is slow to judge.
JUDGED_TOKENS = 256


def answer(listener: Listener, length: int) -> Answer:
    (choice,) = listener.choices
    return Answer(tuple(listener.request["prompt"]), tuple(choice.tokens[:length]), tuple(choice.logprobs[:length]))


@pytest.mark.gpu
def test_failover_update_and_sleep(serve: Callable[..., Daemon], backend: str, tmp_path: Path) -> None:
    if backend == "cuda" and mps.may_be_running():
        pytest.skip("NOT TESTED: no rank may be killed under MPS")
    old, new = (write_checkpoint(tmp_path / f"step-{seed}", overrides=MODEL, seed=seed) for seed in (0, 1))
    devices = {"world.devices": "0,0"} if backend == "cuda" else {}
    daemon = serve(old, {"world.replicas": 2, "model.update_directory": tmp_path, **devices})
    prompts = random_prompts([70, 100, 130, 160], TINY["vocab_size"])

    with Listeners(daemon, [GREEDY | {"prompt": prompt, "max_tokens": 60_000} for prompt in prompts]) as streams:
        streams.wait_for_tokens()
        wait_until(lambda: of_replicas(daemon, "running") == [2, 2], "each replica to have two streams")
        kill(daemon, 0)
        length = daemon.status()["generated_tokens"] // 2 + JUDGED_TOKENS
        wait_for_recoveries(daemon, 1)
        streams.wait_for_tokens()
    assert daemon.status()["failovers"] == 2
    on_old = [answer(listener, length) for listener in streams.all]

    # The same prompts again, whose pages from the old weights would now give wrong answers.
    fingerprint = update(daemon, new)
    assert all(len(listener.fingerprints - {fingerprint}) == 1 for listener in streams.all)
    on_new = [ask(daemon, prompt, 8, echo=False) for prompt in prompts]

    awake = held_mib(daemon)
    order(daemon, "/sleep")
    asleep = held_mib(daemon)
    print(f"{awake} MiB awake, and {asleep} asleep")
    assert not daemon.ranks() and daemon.get("/is_sleeping").ok()["is_sleeping"]
    if backend == "cuda" and awake and asleep is not None:
        assert asleep < 0.05 * awake
    order(daemon, "/wake_up")
    assert daemon.complete(prompts[0], max_tokens=1)["system_fingerprint"] == fingerprint
    on_new += [ask(daemon, prompt, 8) for prompt in prompts]

    daemon.stop()
    Oracle(old).compare(on_old).check(backend)
    Oracle(new).compare(on_new).check(backend)
