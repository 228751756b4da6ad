"""Sampling against transformers' logits processors.

Most tests use a model whose logits are a fixed ladder that bfloat16 holds exactly. Every backend and world size then
has the same logits, so tokens are compared for equality and no cut-off is blurred by rounding.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import Tensors, write_checkpoint
from tests.support.daemon import Daemon, Json
from tests.support.oracle import Oracle, random_prompts

VOCAB_SIZE = 5003
RUNGS = 80
# Whole words, scattered over every rank's part of the vocabulary. The likeliest is the very last token.
LADDER = [VOCAB_SIZE - 1, *np.random.default_rng(0).permutation(np.arange(300, VOCAB_SIZE - 1))[: RUNGS - 1].tolist()]
PROMPT = [LADDER[1], LADDER[4], 17, LADDER[1]]
LEAST_EXPECTED_COUNT = 15
# Standard deviations. The seeds are fixed, so a correct sampler never fails by chance.
CHI_SQUARE_LIMIT = 4.5

Serve = Callable[..., Daemon]


def build_ladder(tensors: Tensors) -> None:
    for name, values in tensors.items():
        values[...] = 1 if name.endswith(("norm.weight", "embed_tokens.weight")) else 0
    logits = tensors["lm_head.weight"][:, 0]
    logits[:] = -10
    logits[LADDER] = 1 - np.arange(RUNGS) / 8


@pytest.fixture(scope="module")
def ladder_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    overrides = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 1, "rms_norm_eps": 1e-9}
    folder = tmp_path_factory.mktemp("ladder")
    return write_checkpoint(folder, "llama", overrides, tokenizer=vocabularies.words(VOCAB_SIZE), edit=build_ladder)


@pytest.fixture(scope="module")
def logits(ladder_model: Path) -> Any:
    """[1, vocabulary], the same after any tokens."""
    import torch

    return Oracle(ladder_model).float32(torch.tensor([PROMPT])).logits[:, -1]


@pytest.fixture(scope="module", params=[1, 2])
def ladder(request: pytest.FixtureRequest, ladder_model: Path, backend: str) -> Iterator[Daemon]:
    settings = {"scheduler.max_sequences": 256, "scheduler.max_batch_tokens": 1024}
    with Daemon(ladder_model, settings, world=request.param, backend=backend) as daemon:
        yield daemon


def sample(daemon: Daemon, prompt: list[int] = PROMPT, **fields: object) -> list[list[int]]:
    reply = daemon.complete(prompt, **{"ignore_eos": True, "return_token_ids": True, **fields})
    return [choice["token_ids"] for choice in reply["choices"]]


def process(logits: Any, fields: Json, generated: list[int]) -> Any:
    """transformers' processors in vLLM's order. It lacks OpenAI's two penalties, which follow OpenAI's formula."""
    import torch
    import transformers

    ids, scores = torch.tensor([PROMPT + generated]), logits.clone()
    for token, bias in fields.get("logit_bias", {}).items():
        scores[0, int(token)] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(fields.get("repetition_penalty", 1.0))(ids, scores)
    for token, count in Counter(generated).items():
        scores[0, token] -= count * fields.get("frequency_penalty", 0) + fields.get("presence_penalty", 0)
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
    }
    for name, warper in warpers.items():
        if fields.get(name):
            scores = warper(fields[name])(ids, scores)
    return scores[0]


PENALTIES: dict[str, Json] = {
    "repetition": {"repetition_penalty": 9.7},
    "repetition, rewarded": {"repetition_penalty": 0.6},
    "presence": {"presence_penalty": 0.7},
    "frequency": {"frequency_penalty": 0.33},
    "bias": {"logit_bias": {str(LADDER[0]): -100, str(LADDER[30]): 3.7}},
    "all": {
        "repetition_penalty": 1.37,
        "presence_penalty": -0.21,
        "frequency_penalty": 0.93,
        "logit_bias": {"17": 10.9, str(LADDER[2]): 1.03},
    },
}


@pytest.mark.gpu
def test_penalties_and_biases_in_one_batch(ladder: Daemon, logits: Any) -> None:
    with ThreadPoolExecutor(len(PENALTIES)) as pool:
        sampled = pool.map(lambda fields: sample(ladder, temperature=0, max_tokens=24, **fields)[0], PENALTIES.values())
    for (name, fields), tokens in zip(PENALTIES.items(), sampled, strict=True):
        expected: list[int] = []
        for _ in range(24):
            expected.append(int(process(logits, fields, expected).argmax()))
        assert set(expected) != {LADDER[0]}, f"{name} has no effect"
        assert tokens == expected, name
    # The slots' next users inherit nothing.
    assert sample(ladder, temperature=0, max_tokens=3, presence_penalty=0.01) == [[LADDER[0]] * 3]


@pytest.mark.gpu
def test_min_tokens_holds_back_stop_tokens(ladder: Daemon) -> None:
    fields = {"temperature": 0, "max_tokens": 20, "min_tokens": 5, "ignore_eos": False}
    assert sample(ladder, stop_token_ids=LADDER[:2], **fields) == [[LADDER[2]] * 5 + [LADDER[0]]]
    eager_to_end = {str(vocabularies.EOS_ID): 100}
    assert sample(ladder, logit_bias=eager_to_end, **fields) == [[LADDER[0]] * 5 + [vocabularies.EOS_ID]]


@pytest.mark.gpu
def test_logprobs_are_the_models_own(ladder: Daemon, logits: Any) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(vocabularies.words(VOCAB_SIZE))
    expected = logits[0].log_softmax(-1).tolist()
    fields = {"temperature": 0.5, "top_k": 3, "seed": 1, "frequency_penalty": 1.0, "logit_bias": {str(LADDER[3]): 2}}
    (choice,) = ladder.complete(PROMPT, max_tokens=6, logprobs=20, return_token_ids=True, **fields)["choices"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([expected[t] for t in choice["token_ids"]], abs=1e-4)
    top = pytest.approx({tokenizer.decode([token]): expected[token] for token in LADDER[:20]}, abs=1e-4)
    assert choice["logprobs"]["top_logprobs"] == [top] * 6


def chi_square_excess(counts: np.ndarray, expected: np.ndarray) -> float:
    """In standard deviations, by Wilson and Hilferty's approximation. Rare tokens share one bin."""
    rare = expected < LEAST_EXPECTED_COUNT
    counts, expected = (np.append(values[~rare], values[rare].sum()) for values in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    freedom = len(expected) - 1
    statistic = ((counts - expected) ** 2 / expected).sum()
    return ((statistic / freedom) ** (1 / 3) - 1 + 2 / (9 * freedom)) / math.sqrt(2 / (9 * freedom))


FILTERS: list[Json] = [
    {"temperature": 1.0},
    {"temperature": 0.4},
    {"temperature": 1.6},
    {"temperature": 1.0, "top_k": 7},
    {"temperature": 0.8, "top_p": 0.7},
    {"temperature": 1.3, "min_p": 0.3},
    {"temperature": 2.0, "top_k": 60, "top_p": 0.6},
    {"temperature": 1.5, "min_p": 0.1, "top_k": 40, "top_p": 0.8, "logit_bias": {"17": 10.7, str(LADDER[0]): -100}},
]


@pytest.mark.gpu
def test_samples_follow_the_filtered_distribution(ladder: Daemon, logits: Any) -> None:
    """The samples differ in seed, choice and position, so noise that ignored one of the three would show too."""
    for fields in FILTERS:
        with ladder.turn(), ThreadPoolExecutor(8) as pool:
            requests = [pool.submit(sample, ladder, seed=seed, n=32, max_tokens=10, **fields) for seed in range(8)]
        tokens = np.ravel([request.result() for request in requests])
        counts = np.bincount(tokens, minlength=VOCAB_SIZE)
        expected = process(logits, fields, []).softmax(-1).numpy() * len(tokens)
        assert not counts[expected == 0].any(), f"{fields} sampled a token that it rules out"
        assert counts[expected >= LEAST_EXPECTED_COUNT].all(), f"{fields} never sampled a token that it keeps"
        assert chi_square_excess(counts, expected) < CHI_SQUARE_LIMIT, fields


@pytest.mark.gpu
def test_extreme_filters_keep_the_best_token(ladder: Daemon) -> None:
    for fields in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-4}):
        assert sample(ladder, n=4, max_tokens=3, **fields) == [[LADDER[0]] * 3] * 4, fields


@pytest.mark.gpu
def test_a_seed_means_the_same_on_any_backend_and_world(ladder_model: Path, serve: Serve) -> None:
    fields = {"n": 4, "max_tokens": 8, "temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.4}
    lone = serve(ladder_model, backend="cpu")
    expected = sample(lone, seed=7, **fields)
    assert len({tuple(choice) for choice in expected}) == 4
    assert sample(lone, seed=7, **fields) == expected
    assert sample(lone, seed=8, **fields) != expected
    assert sample(lone, **fields) != sample(lone, **fields)
    for world in (1, 3, 4):
        daemon = serve(ladder_model, {"scheduler.max_sequences": 4, "scheduler.max_batch_tokens": 16}, world=world)
        with daemon.turn():
            assert sample(daemon, seed=7, **fields) == expected, f"{world} ranks"
        daemon.stop()


def test_seeded_samples_survive_batching_preemption_and_sharding(tiny_model: Path, serve: Serve) -> None:
    fields = {"max_tokens": 70, "top_k": 20, "repetition_penalty": 1.2, "frequency_penalty": 0.5, "min_tokens": 30}
    prompts = random_prompts(range(10, 30, 2), vocabularies.TOKENS)
    roomy = serve(tiny_model)
    alone = [sample(roomy, prompt, seed=prompt[0], **fields) for prompt in prompts]
    for world in (1, 3):
        cramped = serve(tiny_model, {"scheduler.kv_cache_mb": 1, "scheduler.max_batch_tokens": 24}, world=world)
        with ThreadPoolExecutor(len(prompts)) as pool:
            requests = [pool.submit(sample, cramped, prompt, seed=prompt[0], **fields) for prompt in prompts]
        assert [request.result() for request in requests] == alone, f"{world} ranks"
