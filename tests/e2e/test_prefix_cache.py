"""The prefix cache over HTTP: what it reuses, what it reports, and that it changes no answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import TINY, Tensors, write_checkpoint
from tests.support.daemon import Daemon, Json, wait_until
from tests.support.oracle import Answer, Oracle, ask, ask_at_once, random_prompts

PAGE = 32
# Chunks end in mid-page, and there are few shapes to warm up.
SETTINGS = {"scheduler.max_sequences": 8, "scheduler.max_batch_tokens": 72}
NO_CACHE = SETTINGS | {"scheduler.prefix_cache": "false"}
SMALL_CACHE = SETTINGS | {"scheduler.kv_cache_mb": 1}
EXACT = {"ignore_eos": True, "return_token_ids": True, "logprobs": 2}

Serve = Callable[..., Daemon]


@pytest.fixture(scope="module")
def uncached(tiny_model: Path, backend: str) -> Iterator[Daemon]:
    with Daemon(tiny_model, NO_CACHE, backend=backend) as started:
        yield started


def prompt_of(tokens: int, seed: int) -> list[int]:
    """Each test has seeds of its own, since they share a daemon."""
    return random_prompts([tokens], TINY["vocab_size"], seed)[0]


def cached(reply: Json) -> int:
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def cached_for(daemon: Daemon, prompt: Sequence[object], **fields: object) -> int:
    return cached(daemon.complete(prompt, **{"max_tokens": 1, **fields}))


def hits(daemon: Daemon) -> int:
    return daemon.status()["prefix_cache_hits"]


def check(answers: Sequence[Answer], model: Path, serve: Serve, backend: str, world: int = 1) -> None:
    """The CPU gives the bits that it gives without a cache. A GPU's depend on the batch, so transformers judges."""
    if backend == "cpu":
        plain = serve(model, NO_CACHE, world=world)
        assert list(answers) == [ask(plain, answer.prompt, len(answer.generated), echo=False) for answer in answers]
        assert hits(plain) == plain.status()["kv_pages_cached"] == 0
    else:
        Oracle(model).compare(answers).check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("world", "family", "overrides"), [(1, "llama", {}), (3, "llama", {}), (1, "mistral", {"sliding_window": 40})]
)
def test_hits_change_no_answer(
    world: int, family: str, overrides: Json, serve: Serve, backend: str, tmp_path: Path
) -> None:
    model = write_checkpoint(tmp_path, family, overrides)
    daemon = serve(model, SETTINGS, world=world)
    (first,) = ask_at_once(daemon, [(prompt_of(150, 1), 12, False)])
    stem, tail = [*first.prompt, *first.generated], prompt_of(90, 2)
    # One token or a whole page left to compute, a branch in mid-page, and a next turn that reaches into the reply.
    prompts = [stem[:33], stem[:64], stem[:129], stem[:150], stem[:100] + tail, stem + tail[:5]]
    answers = ask_at_once(daemon, [(prompt, 8, False) for prompt in prompts])
    assert hits(daemon) == 32 + 32 + 128 + 128 + 96 + 160
    check([first, *answers], model, serve, backend, world)


@pytest.mark.parametrize(("tokens", "expected"), [(1, 0), (32, 0), (33, 32), (64, 32), (300, 288)])
def test_whole_pages_count_but_never_the_last_token(tokens: int, expected: int, daemon: Daemon) -> None:
    before = daemon.status()
    prompt = prompt_of(tokens, 1000 + tokens)
    assert [cached_for(daemon, prompt) for _ in range(2)] == [0, expected]
    after = daemon.status()
    counts = [after[key] - before[key] for key in ("prefix_cache_queries", "prefix_cache_hits", "kv_pages_cached")]
    assert counts == [2 * tokens, expected, tokens // PAGE]
    assert after["kv_pages_used"] == 0


def test_chats_streams_and_several_prompts_report_their_hits(daemon: Daemon) -> None:
    messages = [{"role": "user", "content": "Tell me about the weather at sea. " * 8}]
    first = daemon.chat(messages, max_tokens=1)
    expected = (first["usage"]["prompt_tokens"] - 1) // PAGE * PAGE
    assert cached(first) == 0 < expected == cached(daemon.chat(messages, max_tokens=1))
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(daemon.stream("/v1/chat/completions", messages=messages, max_tokens=3, stream_options=options))
    assert {cached(chunk) for chunk in chunks} == {expected}

    known = [prompt_of(70, 3), prompt_of(40, 4)]
    assert cached_for(daemon, known) == 0
    assert cached_for(daemon, [*known, prompt_of(50, 5)], n=3) == 64 + 32


def test_only_equal_salts_share(daemon: Daemon) -> None:
    prompt = prompt_of(70, 6)
    salts = [None, "a", "A", "a\0", "a" * 100_000, "a" * 100_000 + "b"]
    assert [cached_for(daemon, prompt, cache_salt=salt) for salt in salts * 2] == [0] * 6 + [64] * 6
    messages = [{"role": "user", "content": "A secret that others should not find by timing. " * 4}]
    found = [cached(daemon.chat(messages, max_tokens=1, cache_salt=salt)) > 0 for salt in ("x", "y", "x")]
    assert found == [False, False, True]


@pytest.mark.parametrize("salt", ["", 7, ["a"]])
def test_a_salt_is_a_string_that_is_not_empty(salt: object, daemon: Daemon) -> None:
    assert daemon.post("/v1/completions", {"prompt": [5], "cache_salt": salt}).error(400)["param"] == "cache_salt"


@pytest.mark.gpu
def test_choices_compute_their_prompt_once(tiny_model: Path, serve: Serve, backend: str) -> None:
    """Apart, the cache could hold only one of them at a time."""
    daemon = serve(tiny_model, SMALL_CACHE)
    shared_pages = daemon.status()["kv_pages_total"] - 8
    prompt = prompt_of(shared_pages * PAGE + 5, 7)
    reply = daemon.complete(prompt, n=8, max_tokens=20, temperature=0, **EXACT)
    status = daemon.status()
    assert (cached(reply), status["prefix_cache_hits"], status["preemptions"]) == (0, 7 * shared_pages * PAGE, 0)
    assert status["steps"] < len(prompt) / SETTINGS["scheduler.max_batch_tokens"] + 20 + 5
    answers = [
        Answer(tuple(prompt), tuple(choice["token_ids"]), tuple(choice["logprobs"]["token_logprobs"]))
        for choice in reply["choices"]
    ]
    check(answers, tiny_model, serve, backend)


def test_sampled_choices_keep_their_own_noise_and_penalties(daemon: Daemon, uncached: Daemon) -> None:
    fields = {"n": 16, "max_tokens": 40, "seed": 5, "repetition_penalty": 1.7, "frequency_penalty": 1, **EXACT}
    prompt = prompt_of(100, 8)
    cold, warm, plain = (server.complete(prompt, **fields) for server in (daemon, daemon, uncached))
    assert [cached(reply) for reply in (cold, warm, plain)] == [0, 96, 0]
    assert cold["choices"] == warm["choices"] == plain["choices"]
    assert len({tuple(choice["token_ids"]) for choice in cold["choices"]}) == 16


def test_equal_requests_that_arrive_together_compute_their_prompt_once(daemon: Daemon) -> None:
    before = hits(daemon)
    prompt = prompt_of(700, 9)
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(lambda _: cached_for(daemon, prompt), range(6))) == [0] + [672] * 5
    assert hits(daemon) - before == 5 * 672


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_scored_prompt_uses_no_cached_pages(max_tokens: int, daemon: Daemon, uncached: Daemon) -> None:
    prompt = prompt_of(200, 10 + max_tokens)
    fields = {"max_tokens": max_tokens, "echo": True, "temperature": 0, **EXACT}
    cold, warm, plain = (server.complete(prompt, **fields) for server in (daemon, daemon, uncached))
    assert cached(cold) == cached(warm) == 0
    assert len(warm["choices"][0]["logprobs"]["token_logprobs"]) == 200 + max_tokens
    assert cold["choices"] == warm["choices"] == plain["choices"]
    assert cached_for(daemon, prompt, echo=True) == 192


@pytest.mark.gpu
def test_kv_behind_logits_that_are_not_finite_is_not_cached(serve: Serve, backend: str, tmp_path: Path) -> None:
    poison = vocabularies.UNKNOWN_ID

    def edit(tensors: Tensors) -> None:
        tensors["model.embed_tokens.weight"][poison] = np.nan
        # With a logit of zero it is never the likeliest, so no healthy request samples it.
        tensors["lm_head.weight"][poison] = 0

    model = write_checkpoint(tmp_path, edit=edit)
    daemon = serve(model, SMALL_CACHE)
    healthy = prompt_of(200, 20)
    # The poison is in the second chunk of three.
    body = {"prompt": [*healthy[:100], poison, *healthy[101:]], "max_tokens": 4}
    for fields in ({}, {"n": 4}, {"echo": True, "logprobs": 0}):
        assert daemon.post("/v1/completions", body | fields).error(500)["code"] == "logits_not_finite"
        wait_until(lambda: daemon.status()["kv_pages_used"] == 0, "its last step")
        # Logits before the poison are finite, and vouch for the pages before it.
        assert 0 < daemon.status()["kv_pages_cached"] <= 100 // PAGE
    check([ask(daemon, prompt, 8, echo=False) for prompt in (healthy, healthy, healthy[:101])], model, serve, backend)


def test_the_least_recently_used_pages_are_evicted_tails_first(tiny_model: Path, serve: Serve) -> None:
    daemon = serve(tiny_model, SMALL_CACHE)
    total = daemon.status()["kv_pages_total"]
    pages = total // 2 - 1
    kept, evicted = (prompt_of(pages * PAGE + 1, seed) for seed in (21, 22))
    assert [cached_for(daemon, prompt) for prompt in (kept, evicted, kept)] == [0, 0, pages * PAGE]
    cached_for(daemon, prompt_of((total - 2 * pages + 3) * PAGE, 23))
    assert daemon.status()["kv_pages_cached"] == total
    # That evicted three pages, and the next request's last token takes a fourth.
    assert [cached_for(daemon, prompt) for prompt in (kept, evicted)] == [pages * PAGE, (pages - 4) * PAGE]


@pytest.mark.gpu
def test_eviction_and_preemption_change_no_answer(tiny_model: Path, serve: Serve, backend: str) -> None:
    daemon = serve(tiny_model, SMALL_CACHE)
    total = daemon.status()["kv_pages_total"]
    stems = [prompt_of(total // 4 * PAGE - 20, 30 + index) for index in range(5)]
    answers = []
    for turn in range(2):
        prompts = [stem + prompt_of(3, 40 + 2 * turn + branch) for stem in stems for branch in range(2)]
        # As one request they reach the leader together, however slow this client is.
        reply = daemon.complete(prompts, max_tokens=130, temperature=0, **EXACT)
        answers += [
            Answer(tuple(prompt), tuple(choice["token_ids"]), tuple(choice["logprobs"]["token_logprobs"]))
            for prompt, choice in zip(prompts, reply["choices"], strict=True)
        ]
    status = daemon.status()
    assert status["preemptions"] > 0
    assert status["prefix_cache_hits"] > 0
    assert status["kv_pages_used"] == 0
    check(answers, tiny_model, serve, backend)
