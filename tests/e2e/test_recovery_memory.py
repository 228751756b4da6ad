"""A recovery on a GPU that has less memory free than at the start. It fills the GPU, so nothing may run beside it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import pytest

from tests.bench import mps
from tests.fixtures.checkpoints import strong_distribution
from tests.fixtures.full_size import CONFIGS, write_full_size
from tests.support.adapters import answer_of
from tests.support.daemon import Daemon, context_of, wait_until
from tests.support.faults import Listeners, kill, wait_for_incarnation
from tests.support.load import run_streams
from tests.support.oracle import Answer, Oracle, ask, random_prompts

pytestmark = [pytest.mark.gpu, pytest.mark.gpu_only]

CONFIG = CONFIGS["1B"]
MIB = 1 << 20
PAGE_TOKENS = 32
# The default of scheduler.max_sequences. The cache is left a page for each, and a few more.
FULL_BATCH = 1024
LEFT_PAGES = FULL_BATCH + 100
# For each rank: just under the 512 MiB of its reserve that it may spend, and what then takes it over.
BORNE_MIB, EXCESS_MIB = 480, 100
SETTINGS = {"scheduler.kv_cache_mb": None}


class Neighbour:
    """Another user of the GPU."""

    def __init__(self) -> None:
        import torch

        self._torch, self._held = torch, []
        torch.cuda.empty_cache()
        self.take(1)  # makes the context, which takes memory too

    def take(self, size: int) -> None:
        self._held.append(self._torch.empty(size, dtype=self._torch.uint8, device="cuda"))

    def give_back(self, only_last: bool = False) -> None:
        del self._held[-1 if only_last else 0 :]
        self._torch.cuda.empty_cache()

    def free_mib(self) -> int:
        return self._torch.cuda.mem_get_info()[0] // MIB


@pytest.fixture
def neighbour() -> Iterator[Neighbour]:
    if mps.may_be_running() or "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("NOT TESTED: it kills ranks and fills the GPU, so it runs neither under MPS nor with -n")
    made = Neighbour()
    yield made
    made.give_back()


def fill_a_batch(daemon: Daemon) -> list[Answer]:
    """Gives some of the answers. The leader is held until all are sent, or the first would end before the last came."""
    prompts, tokens = random_prompts([8] * FULL_BATCH, CONFIG["vocab_size"], seed=2), PAGE_TOKENS - 8
    requests = [{"prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": 5} for prompt in prompts]
    before = daemon.status()
    front, leader = psutil.Process(daemon.pid), psutil.Process(before["ranks"][0]["pid"])

    def release() -> None:
        wait_until(lambda: front.num_fds() > FULL_BATCH, "every stream to be open")
        leader.resume()

    leader.suspend()
    streams = run_streams(daemon, requests, FULL_BATCH, release).streams
    assert daemon.status()["steps"] - before["steps"] < 2 * tokens, "no step held them all"
    return list(map(answer_of, prompts, streams))[::64]


@pytest.mark.parametrize("world", [1, 2])
def test_new_ranks_spend_their_reserve_to_keep_the_context(
    world: int, neighbour: Neighbour, serve: Callable[..., Daemon], backend: str, tmp_path: Path
) -> None:
    model = write_full_size(tmp_path / "model", CONFIG, strong_distribution)
    with Daemon(model, SETTINGS, world=world, backend=backend) as roomy:
        now = roomy.status()
    page_bytes = now["ranks"][0]["kv_bytes"] // now["kv_pages_total"]
    neighbour.take(world * page_bytes * (now["kv_pages_total"] - LEFT_PAGES))

    daemon = serve(model, SETTINGS, world=world)
    context = context_of(daemon)
    assert FULL_BATCH * PAGE_TOKENS <= context < CONFIG["max_position_embeddings"]
    short, longest = random_prompts([20, context - 8], CONFIG["vocab_size"])
    undisturbed = ask(daemon, longest, 8, echo=False)

    endless = {"prompt": short, "max_tokens": 30_000, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    with Listeners(daemon, [endless]) as streams:
        streams.wait_for_tokens()
        neighbour.take(world * BORNE_MIB * MIB)
        neighbour.take(world * EXCESS_MIB * MIB)
        before = daemon.status()
        refused = kill(daemon, world - 1)
        daemon.wait_for_log(f"clients were promised a context of {context} tokens")
        neighbour.give_back(only_last=True)
        after = wait_for_incarnation(daemon, refused + 1)
        streams.wait_for_tokens()
    assert after["kv_pages_total"] == before["kv_pages_total"]

    wait_until(lambda: not daemon.status()["running"], "the stream to end")
    assert ask(daemon, longest, 8, echo=False) == undisturbed
    answers = fill_a_batch(daemon)
    assert daemon.status()["generation"] == after["generation"], "the ranks fell under load"
    print(f"a context of {context}; {neighbour.free_mib()} MiB of the GPU are still free")
    daemon.stop()
    neighbour.give_back()

    (outlasted,) = streams.all[0].choices
    answers.append(Answer(tuple(short), tuple(outlasted.tokens), tuple(outlasted.logprobs)))
    Oracle(model, backend).compare(answers).check(backend)
