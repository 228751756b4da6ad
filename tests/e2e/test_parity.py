"""Logprobs and greedy tokens against transformers: each family, on each world size, alone and under pressure."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import Config, Tensors, make_config, write_checkpoint
from tests.support.daemon import LONG, Daemon
from tests.support.oracle import Answer, Oracle, ask, ask_at_once, random_prompts

Serve = Callable[..., Daemon]
Oracles = Callable[[str], Oracle]


@dataclass(frozen=True)
class Model:
    family: str
    overrides: Config
    dtype: str = "bf16"
    shards: int = 1
    tokenizer: Callable[[], str] = vocabularies.byte_level
    edit: Callable[[Tensors], object] | None = None

    @property
    def vocab_size(self) -> int:
        return make_config(self.family, self.overrides)["vocab_size"]

    def write(self, folder: Path) -> Path:
        options = {"dtype": self.dtype, "shards": self.shards, "tokenizer": self.tokenizer(), "edit": self.edit}
        return write_checkpoint(folder, self.family, self.overrides, **options)


def sizes(hidden: int, q_heads: int, kv_heads: int, head_dim: object, mlp: int, vocab: int) -> Config:
    return {
        "hidden_size": hidden,
        "num_attention_heads": q_heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "intermediate_size": mlp,
        "vocab_size": vocab,
    }


# The original contexts are shorter than the prompts, so that the scaled frequencies matter.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 128}

MODELS = {
    "llama2": Model(
        "llama",
        sizes(256, 4, 4, ..., 344, 600) | {"rope_theta": ..., "num_key_value_heads": ...},
        dtype="f16",
        tokenizer=vocabularies.sentencepiece,
    ),
    "llama3": Model(
        "llama",
        sizes(128, 8, 2, 128, 328, 1001)
        | {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True},
        shards=3,
    ),
    "llama-bias-linear": Model(
        "llama",
        sizes(120, 6, 3, 64, 203, 777)
        | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 4.0}},
        dtype="f32",
    ),
    "mistral": Model("mistral", sizes(128, 32, 8, 64, 200, 643) | {"sliding_window": 24}, shards=2),
    "qwen2": Model(
        "qwen2",
        sizes(448, 7, 1, ..., 150, 1031) | {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    ),
    "qwen3": Model("qwen3", sizes(640, 4, 2, 128, 136, 700) | {"rope_theta": 1e6, "rms_norm_eps": 1e-6}),
    "qwen3-yarn": Model(
        "qwen3",
        sizes(136, 10, 2, 128, 77, 610) | {"rope_theta": ..., "rope_parameters": YARN_ROPE, "attention_bias": True},
    ),
    "28-heads": Model("qwen2", sizes(112, 28, 4, 64, 600, 1100) | {"num_hidden_layers": 1}),
}
FAMILIES = [name for name in MODELS if name != "28-heads"]

# Prompts end on both sides of a page's border. The outputs differ in length, so the batch thins out to one row.
PROMPT_TOKENS = (1, 2, 3, 7, 16, 17, 29, 31, 32, 33, 62, 130)
OUTPUT_TOKENS = (9, 8, 7, 7, 6, 6, 6, 6, 6, 6, 5, 4)
# Few shapes to warm up: ranks that take turns on one GPU pay milliseconds for each collective.
SMALL_BATCHES = {"scheduler.max_sequences": 12, "scheduler.max_batch_tokens": 256}


@pytest.fixture(scope="module")
def oracles(tmp_path_factory: pytest.TempPathFactory) -> Oracles:
    return functools.cache(lambda name: Oracle(MODELS[name].write(tmp_path_factory.mktemp(name))))


def examine(daemon: Daemon, model: Model) -> list[Answer]:
    return ask_at_once(daemon, list(zip(random_prompts(PROMPT_TOKENS, model.vocab_size), OUTPUT_TOKENS, strict=True)))


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2, 3, 4])
@pytest.mark.parametrize("name", FAMILIES)
def test_family_matches_transformers(name: str, world: int, oracles: Oracles, serve: Serve, backend: str) -> None:
    daemon = serve(oracles(name).model, SMALL_BATCHES, world=world)
    assert len(daemon.status()["ranks"]) == len(daemon.ranks()) == world
    answers = examine(daemon, MODELS[name])
    daemon.stop()
    oracles(name).compare(answers).check(backend)


# Eight ranks that take turns on one GPU need a tenth of a second for each collective.
@pytest.mark.parametrize("world", [1, pytest.param(8, marks=[pytest.mark.gpu] if LONG else [])])
def test_28_query_and_4_kv_heads(world: int, oracles: Oracles, serve: Serve, backend: str) -> None:
    oracle = oracles("28-heads")
    answers = examine(serve(oracle.model, SMALL_BATCHES, world=world), MODELS["28-heads"])
    oracle.compare(answers).check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3-yarn"])
def test_long_prompt_in_chunks(name: str, oracles: Oracles, serve: Serve, backend: str) -> None:
    """A scored prompt is cut into short slices, and a plain one into chunks that end in mid-page."""
    daemon = serve(oracles(name).model, SMALL_BATCHES | {"scheduler.max_batch_tokens": 500})
    scored, plain = random_prompts([1300, 1100], MODELS[name].vocab_size)
    oracles(name).compare(ask_at_once(daemon, [(scored, 40), (plain, 40, False)])).check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2])
def test_preemption_changes_nothing(world: int, oracles: Oracles, serve: Serve, backend: str) -> None:
    kv_mb = (4 if backend == "cpu" else 2) // world
    settings = {"scheduler.max_sequences": 12, "scheduler.max_batch_tokens": 45, "scheduler.kv_cache_mb": kv_mb}
    oracle = oracles("mistral")
    # In so short a context the window would save no memory, so the layers keep every page.
    daemon = serve(oracle.model, settings | {"model.max_context": 128}, world=world)
    # Each request starts with one or two pages, and grows to three or four.
    assert daemon.status()["kv_pages_total"] == 16
    prompts = random_prompts(range(19, 63, 4), MODELS["mistral"].vocab_size)
    requests = [(prompt, 48, index % 2 == 0) for index, prompt in enumerate(prompts)]
    crowded = ask_at_once(daemon, requests)
    assert daemon.status()["preemptions"] > 0
    oracle.compare(crowded).check(backend)
    if backend == "cpu":
        roomy = serve(oracle.model, world=world)
        assert crowded == [ask(roomy, *request) for request in requests]


def change(name: str, how: Callable[[np.ndarray], np.ndarray]) -> Callable[[Tensors], None]:
    return lambda tensors: tensors.update({name: how(tensors[name])})


def swap_ranks(weight: np.ndarray) -> np.ndarray:
    return np.roll(weight, weight.shape[1] // 2, axis=1)


# What an engine with one mistake would compute: the model, then a change to its config or to one tensor.
PLANTS: dict[str, tuple[str, Config, Callable[[Tensors], None] | None]] = {
    "rope not scaled": ("llama3", {"rope_scaling": None}, None),
    "yarn without its factor": ("qwen3-yarn", {"rope_parameters": YARN_ROPE | {"attention_factor": 1.0}}, None),
    "window one too long": ("mistral", {"sliding_window": 25}, None),
    "window in every layer": ("qwen2", {"max_window_layers": 0}, None),
    "key bias dropped": ("qwen2", {}, change("model.layers.1.self_attn.k_proj.bias", np.zeros_like)),
    "bias added twice": ("llama-bias-linear", {}, change("model.layers.1.mlp.down_proj.bias", lambda bias: 2 * bias)),
    "norm without weight": ("llama2", {}, change("model.layers.1.post_attention_layernorm.weight", np.ones_like)),
    "key norm without weight": ("qwen3", {}, change("model.layers.1.self_attn.k_norm.weight", np.ones_like)),
    "shards swapped": ("llama3", {}, change("model.layers.1.self_attn.o_proj.weight", swap_ranks)),
}


@pytest.mark.parametrize("plant", PLANTS)
def test_planted_mistake_is_caught(plant: str, oracles: Oracles, serve: Serve, tmp_path: Path) -> None:
    """Even by the bounds for bfloat16, on the prompt and on generated tokens alike."""
    name, overrides, edit = PLANTS[plant]
    wrong = replace(MODELS[name], overrides=MODELS[name].overrides | overrides, edit=edit)
    comparison = oracles(name).compare(examine(serve(wrong.write(tmp_path), SMALL_BATCHES), wrong))
    print(comparison)
    faults = comparison.faults(float32=False)
    assert "the mean error of prompt tokens is too large" in faults
    assert "the mean error of generated tokens is too large" in faults


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2])
def test_logits_that_are_not_finite_fail_one_request(world: int, serve: Serve, backend: str, tmp_path: Path) -> None:
    poison = vocabularies.UNKNOWN_ID

    def edit(tensors: Tensors) -> None:
        tensors["model.embed_tokens.weight"][poison] = np.nan
        # With a logit of zero it is never the likeliest, so no healthy request samples it.
        tensors["lm_head.weight"][poison] = 0

    model = Model("llama", {}, edit=edit)
    oracle = Oracle(model.write(tmp_path))
    daemon = serve(oracle.model, SMALL_BATCHES | {"scheduler.kv_cache_mb": 1}, world=world)
    context = daemon.get("/v1/models").ok()["data"][0]["max_model_len"]
    healthy = [(prompt, 12) for prompt in random_prompts([1, 5, 30, 33, 40], model.vocab_size)]

    with daemon.stream("/v1/completions", prompt=[poison] * 100, max_tokens=4) as stream:
        beside = ask_at_once(daemon, healthy)
        assert "finite" in list(stream)[-1]["error"]["message"]
    # This one leaves NaN in every page, which later requests fill only in part.
    body = {"model": daemon.model_name, "prompt": [poison] * (context - 1), "max_tokens": 1}
    reply = daemon.post("/v1/completions", body)
    assert reply.status >= 400
    assert "finite" in reply.json()["error"]["message"]
    after = ask_at_once(daemon, healthy)

    oracle.compare(beside).check(backend)
    oracle.compare(after).check(backend)
