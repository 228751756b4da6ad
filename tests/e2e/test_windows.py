"""Layers with a sliding window keep only that window, and answers far past it still match transformers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pytest

from tests.fixtures.checkpoints import TINY, Config, write_checkpoint
from tests.fixtures.hybrids import write_hybrid
from tests.support.daemon import Daemon, Settings, context_of
from tests.support.drafting import OFF
from tests.support.faults import Listeners, kill, wait_for_incarnation
from tests.support.layouts import Layout
from tests.support.oracle import Answer, Oracle, ask, random_prompts

pytestmark = pytest.mark.gpu

Start = Callable[..., Daemon]

PAGE_TOKENS = 32
CONTEXT = 2048
SHAPE: Config = {
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "sliding_window": 40,
    "max_position_embeddings": 32768,
}
# Five of Gemma's six layers have the window, and all of Mistral's.
FAMILIES: dict[str, Config] = {
    "gemma3_text": {"sliding_window_pattern": 6, "query_pre_attn_scalar": 64, "tie_word_embeddings": True},
    "mistral": {},
}
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
ONE_RANK = Layout(1, 1)


@pytest.fixture(scope="module")
def oracles(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Oracle]:
    @functools.cache
    def write(family: str) -> Oracle:
        return Oracle(write_checkpoint(tmp_path_factory.mktemp(family), family, SHAPE | FAMILIES[family]))

    return write


@pytest.fixture(params=FAMILIES)
def oracle(request: pytest.FixtureRequest, oracles: Callable[[str], Oracle]) -> Oracle:
    return oracles(request.param)


def cache_of(bf16_mb: int, backend: str) -> dict[str, object]:
    """The CPU keeps KV in float32, so it needs twice the memory for as many pages."""
    return {"scheduler.kv_cache_mb": bf16_mb * (2 if backend == "cpu" else 1)}


@pytest.fixture
def start(oracle: Oracle, serve: Start, backend: str) -> Start:
    """With a cache in which whole layers could not hold the context, so that blocks are used over and over."""

    def started(settings: Settings | None = None, layout: Layout = ONE_RANK) -> Daemon:
        small = {"model.max_context": CONTEXT, "scheduler.max_sequences": 8, "scheduler.max_batch_tokens": 64}
        small |= cache_of(1, backend) | layout.settings
        daemon = serve(oracle.model, small | dict(settings or {}), world=layout.ranks)
        assert daemon.status()["kv_pages_total"] * PAGE_TOKENS < context_of(daemon)
        return daemon

    return started


def prompts_of(*lengths: int, seed: int = 0) -> list[list[int]]:
    return random_prompts(lengths, TINY["vocab_size"], seed)


def complete(daemon: Daemon, prompts: Sequence[list[int]], tokens: int, **fields: object) -> tuple[list[Answer], int]:
    """In one request, so that they arrive together. Also returns the cached tokens."""
    with daemon.turn():
        reply = daemon.complete(prompts, max_tokens=tokens, **GREEDY, **fields)
    choices = len(reply["choices"]) // len(prompts)
    answers = [
        Answer(tuple(prompts[index // choices]), tuple(each["token_ids"]), tuple(each["logprobs"]["token_logprobs"]))
        for index, each in enumerate(reply["choices"])
    ]
    return answers, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("layout", [ONE_RANK, Layout(2, 1), Layout(1, 2)], ids=str)
def test_answers_far_past_the_window(layout: Layout, oracle: Oracle, start: Start, backend: str) -> None:
    daemon = start(layout=layout)
    answers, _ = complete(daemon, prompts_of(800, 300, 33), 70)
    answers.append(ask(daemon, *prompts_of(330, seed=1), 4))
    assert daemon.status()["kv_pages_used"] == 0
    daemon.stop()
    oracle.compare(answers).check(backend)


def test_a_chunk_of_many_windows(oracle: Oracle, start: Start, backend: str) -> None:
    """Its rows span several tiles of a GPU's prefill kernels, and start where the window begins inside a page."""
    daemon = start({"scheduler.max_batch_tokens": 301, "model.max_context": 1536})
    answers = [ask(daemon, *prompts_of(800), 4)]
    daemon.stop()
    oracle.compare(answers).check(backend)


def test_cache_hits_far_past_the_window(oracle: Oracle, start: Start, backend: str) -> None:
    daemon = start()
    system, first, second, third, turn = prompts_of(330, 150, 150, 150, 20)
    answers: list[Answer] = []

    def cached(prompts: list[list[int]], tokens: int, **fields: object) -> int:
        new, cached_tokens = complete(daemon, prompts, tokens, **fields)
        answers.extend(new)
        return cached_tokens

    assert cached([system + first, system + second], 4) == 320, "prompts that come together share their start"
    assert cached([system + third], 100) == 320, "and so does a later one"
    assert cached([system + third + list(answers[-1].generated) + turn], 4) == 576, "the next turn of a chat"
    assert cached([system + third], 4) == 448, "a repeated prompt"
    hits = daemon.status()["prefix_cache_hits"]
    assert cached([system + third], 4, n=3, cache_salt="another") == 0
    assert daemon.status()["prefix_cache_hits"] - hits == 2 * 448, "the later choices of a prompt"
    daemon.stop()
    oracle.compare(answers).check(backend)


@pytest.mark.parametrize("caches", ["true", "false"], ids=["cache", "no-cache"])
def test_preemption(caches: str, oracle: Oracle, start: Start, backend: str) -> None:
    """The sequences start with a page each, and the cache does not hold all their windows."""
    daemon = start({"scheduler.prefix_cache": caches})
    answers, _ = complete(daemon, prompts_of(*range(16, 32, 2)), 140)
    assert daemon.status()["preemptions"] > 0
    daemon.stop()
    oracle.compare(answers).check(backend)


def test_drafts(oracle: Oracle, start: Start, backend: str) -> None:
    """A reply of two tokens makes drafts both hit and miss. Logprobs are from before the bias."""
    daemon = start({"scheduler.speculation": "ngram"})
    answers, _ = complete(daemon, prompts_of(200, 90), 200, logit_bias={"300": 100, "301": 100})
    counts = daemon.status()
    assert counts["drafted_tokens"] > counts["accepted_tokens"] > 0
    daemon.stop()
    comparison = oracle.compare(answers)
    # The bias chose these tokens, so they are judged like a prompt's: by their logprobs, and not for being the best.
    dataclasses.replace(comparison, is_generated=np.zeros_like(comparison.is_generated)).check(backend)


def test_recovery(oracle: Oracle, start: Start, backend: str) -> None:
    daemon = start({"model.max_context": 32768} | cache_of(12, backend))
    (prompt,) = prompts_of(300)
    with Listeners(daemon, [{"prompt": prompt, "max_tokens": 30_000, **GREEDY}]) as streams:
        (choice,) = streams.all[0].choices
        streams.wait_for_tokens()
        wait_for_incarnation(daemon, kill(daemon))
        streams.wait_for_tokens()
        tokens = len(choice.tokens)
    daemon.stop()
    answer = Answer(tuple(prompt), tuple(choice.tokens[:tokens]), tuple(map(float, choice.logprobs[:tokens])))
    oracle.compare([answer]).check(backend)


def test_pages_of_two_sizes_that_other_layers_read(serve: Start, backend: str, tmp_path: Path) -> None:
    """As in Gemma 4. The cache is so small that the blocks which one group leaves serve the other."""
    oracle = Oracle(write_hybrid(tmp_path, "gemma4_e"))
    settings = {"model.max_context": 512, "scheduler.max_sequences": 8, "scheduler.max_batch_tokens": 64}
    daemon = serve(oracle.model, settings | cache_of(1, backend))
    answers, _ = complete(daemon, prompts_of(*range(16, 32, 2)), 140)
    assert daemon.status()["preemptions"] > 0
    (first, _), (again, cached_tokens) = (complete(daemon, prompts_of(200, seed=1), 4) for _ in range(2))
    assert cached_tokens == 192
    daemon.stop()
    oracle.compare(answers + first + again).check(backend)


def test_the_cache_runs_four_times_the_sequences_that_whole_layers_would(
    oracles: Callable[[str], Oracle], serve: Start, backend: str
) -> None:
    """A choice runs from its first token to its last, since none is preempted. With drafts the first would end
    before the last has begun."""
    reply_tokens = 200
    settings = {"model.max_context": CONTEXT, "scheduler.max_batch_tokens": 64} | OFF | cache_of(3, backend)
    daemon = serve(oracles("gemma3_text").model, settings)
    whole_sequences = daemon.status()["kv_pages_total"] * PAGE_TOKENS / CONTEXT
    assert whole_sequences == 1
    request = {"prompt": prompts_of(*[CONTEXT - reply_tokens] * 4), "max_tokens": reply_tokens, **GREEDY}
    running: set[int] = set()
    most = 0
    with daemon.stream("/v1/completions", **request) as events:
        for piece in (piece for event in events for piece in event["choices"]):
            running.add(piece["index"])
            most = max(most, len(running))
            if piece["finish_reason"]:
                running.remove(piece["index"])
    assert daemon.status()["preemptions"] == 0
    assert most == 4 * whole_sequences
