"""Adapters against PEFT: each kind on each world size, alone and in one batch with others."""

from __future__ import annotations

import functools
import itertools
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.fixtures.adapters import CONFIG_FILE, PROJECTIONS, WEIGHTS_FILE, Options, save_with_peft
from tests.fixtures.checkpoints import Config, write_checkpoint
from tests.support.adapters import (
    MARGIN,
    Serve,
    Served,
    Suite,
    Suites,
    answer_of,
    ask_together,
    check_all,
    judge,
    times_the_tolerance,
)
from tests.support.daemon import Daemon
from tests.support.load import run_streams
from tests.support.oracle import Oracle, ask_at_once, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

VOCAB_SIZE = 777
ENDS = ["embed_tokens", "lm_head"]
EVERYTHING: Options = {"r": 12, "use_dora": True, "use_rslora": True, "target_modules": PROJECTIONS + ENDS}

# LoraConfig's options, and the type of the tensors.
KINDS: dict[str, tuple[Options, str]] = {
    "rank-5": ({"r": 5, "lora_alpha": 7.5}, "f32"),
    "rank-8": ({"r": 8}, "f16"),
    "rank-64": ({"r": 64, "target_modules": "all-linear"}, "bf16"),
    "k-and-v": ({"r": 16, "target_modules": ["k_proj", "v_proj"]}, "bf16"),
    "q-and-up": ({"r": 1, "target_modules": ["q_proj", "up_proj"]}, "f32"),
    "o-and-down": ({"r": 24, "target_modules": r".*\.(o|down)_proj"}, "f16"),
    "last-layer": ({"layers_to_transform": [1], "target_modules": ["v_proj", "gate_proj", "down_proj"]}, "f32"),
    "embedding": ({"r": 5, "target_modules": ["embed_tokens"]}, "f32"),
    "head": ({"r": 16, "target_modules": ["lm_head"]}, "bf16"),
    "rslora": ({"r": 16, "use_rslora": True}, "f32"),
    "patterns": (
        {
            "rank_pattern": {r"layers\.0\.self_attn\.q_proj": 3, "k_proj": 32, "up_proj": 17},
            "alpha_pattern": {"v_proj": 2, r"^model\.layers\.1\.mlp\..*": 50},
        },
        "f32",
    ),
    "dora": ({"use_dora": True}, "f32"),
    "everything": (EVERYTHING, "bf16"),
}


@dataclass(frozen=True)
class Base:
    family: str
    overrides: Config
    kinds: dict[str, tuple[Options, str]]
    settings: dict[str, object]


BASES = {
    # On three and four ranks the heads split unevenly, and one rank holds both KV heads. The MLP and the vocabulary
    # split unevenly on any. DoRA must leave the biases alone.
    "biased": Base(
        "llama",
        {"hidden_size": 120, "num_attention_heads": 10, "num_key_value_heads": 2, "intermediate_size": 203}
        | {"attention_bias": True, "mlp_bias": True},
        KINDS,
        {},
    ),
    # The embedding and the head share their weights, but not their adapters. Heads are normalized after the adapter,
    # and together are wider than the model. From the third rank on, a rank has no part of the MLP.
    "tied": Base(
        "qwen3",
        {"head_dim": 128, "intermediate_size": 77, "tie_word_embeddings": True, "num_hidden_layers": 1},
        {name: KINDS[name] for name in ("k-and-v", "embedding", "head", "everything")}
        | {"rank-200": ({"r": 200}, "bf16")},
        {"lora.max_rank": 200},
    ),
}

# The outputs differ in length, so that the batch thins out to a few rows.
PROMPT_TOKENS = (33, 17, 9, 6, 5, 4, 3, 2, 2, 1)
OUTPUT_TOKENS = (8,) * 9 + (11,)
SETTINGS = {"scheduler.max_sequences": 144, "scheduler.max_batch_tokens": 512, "lora.memory_mb": 32}


@pytest.fixture(scope="module")
def suites(tmp_path_factory: pytest.TempPathFactory) -> Suites:
    @functools.cache
    def write(name: str) -> Suite:
        base, folder = BASES[name], tmp_path_factory.mktemp(name)
        model = write_checkpoint(folder / "model", base.family, base.overrides | {"vocab_size": VOCAB_SIZE})
        settings = SETTINGS | base.settings
        for seed, (kind, (options, dtype)) in enumerate(base.kinds.items()):
            settings[f"adapter.{kind}.path"] = save_with_peft(folder / kind, model, options, dtype=dtype, seed=seed)
        return Suite(Oracle(model), folder, settings)

    return write


def examine(daemon: Daemon, names: list[str | None]) -> dict[str, list[Served]]:
    """Scores prompts and decodes through all the adapters at once. The last one ends with some steps of one row."""
    prompts = random_prompts(PROMPT_TOKENS, VOCAB_SIZE)
    requests = [
        (prompt, tokens, True, name) for prompt, tokens in zip(prompts, OUTPUT_TOKENS, strict=True) for name in names
    ]
    requests.append((prompts[2], max(OUTPUT_TOKENS) + 4, True, names[-1]))
    groups: dict[str, list[Served]] = {}
    for (*_, name), answer in zip(requests, ask_at_once(daemon, requests), strict=True):
        groups.setdefault(name or "base", []).append((name, answer))
    return groups


@pytest.mark.parametrize(
    ("base", "world"),
    [
        *(pytest.param("biased", world, marks=pytest.mark.gpu) for world in (1, 2, 3, 4)),
        *(pytest.param("tied", world, marks=[pytest.mark.gpu] if world % 2 else []) for world in (1, 2, 3, 4)),
    ],
)
def test_each_kind_matches_peft(base: str, world: int, suites: Suites, serve: Serve, backend: str) -> None:
    """One test for all kinds, so that parallel workers do not each start the same world."""
    suite = suites(base)
    daemon = serve(suite.oracle.model, suite.settings, world=world)
    assert len(daemon.ranks()) == world
    groups = examine(daemon, [None, *BASES[base].kinds])
    daemon.stop()
    check_all(judge(suite.oracle, suite.directory, groups), backend)

    moved = {
        kind: round(times_the_tolerance(suite.oracle.compare([answer for _, answer in groups[kind]])))
        for kind in BASES[base].kinds
    }
    print(f"distances from the base, in tolerances: {moved}")
    assert min(moved.values()) >= MARGIN


def option(key: str, value: object) -> Callable[[Path], object]:
    def change(folder: Path) -> None:
        path = folder / CONFIG_FILE
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))

    return change


def halves_swapped(suffix: str, axis: int) -> Callable[[Path], object]:
    def change(folder: Path) -> None:
        tensors = load_file(folder / WEIGHTS_FILE)
        for name, values in tensors.items():
            if name.endswith(suffix):
                tensors[name] = np.roll(values, values.shape[axis] // 2, axis)
        save_file(tensors, folder / WEIGHTS_FILE)

    return change


# What an engine with one mistake would compute: the kind, and a change to its folder.
PLANTS = {
    "rslora-ignored": ("rslora", option("use_rslora", False)),
    "alpha-pattern-ignored": ("patterns", option("alpha_pattern", {})),
    "wrong-kv-head": ("rank-5", halves_swapped("k_proj.lora_B.weight", 0)),
    "wrong-columns-of-o": ("rank-8", halves_swapped("o_proj.lora_A.weight", 1)),
    "wrong-rows-of-vocabulary": ("embedding", halves_swapped("lora_embedding_A", 1)),
    "wrong-magnitudes": ("dora", halves_swapped("down_proj.lora_magnitude_vector", 0)),
}


def test_planted_mistakes_are_caught(suites: Suites, serve: Serve, tmp_path: Path) -> None:
    suite = suites("biased")
    for plant, (kind, change) in PLANTS.items():
        change(Path(shutil.copytree(suite.directory / kind, tmp_path / plant)))
    groups = examine(serve(suite.oracle.model, SETTINGS | {"lora.directory": tmp_path}), list(PLANTS))
    mislabelled = {plant: [(PLANTS[plant][0], answer) for _, answer in group] for plant, group in groups.items()}
    comparisons = judge(suite.oracle, suite.directory, mislabelled)
    errors = {plant: round(times_the_tolerance(comparison)) for plant, comparison in comparisons.items()}
    print(f"errors, in tolerances: {errors}")
    assert min(errors.values()) >= MARGIN


# On the GPU, different kernels serve one row, up to 16, and more.
BATCHES = (5, 16, 40)
MIX = ["rank-5", None, "rank-8", "everything", "rank-5", *KINDS]


@pytest.mark.parametrize("world", [pytest.param(1, marks=pytest.mark.gpu), 3])
def test_mixed_batch_gives_each_what_it_gets_alone(world: int, suites: Suites, serve: Serve, backend: str) -> None:
    """Steps are short, so that chunks of prompts share them with decodes. A GPU needs long outputs to overlap."""
    suite = suites("biased")
    lone_requests, lone_tokens, tokens = (max(BATCHES), 24, 24) if backend == "cpu" else (len(MIX), 12, 160)
    short_steps = {"scheduler.max_sequences": 48, "scheduler.max_batch_tokens": 128}
    daemon = serve(suite.oracle.model, suite.settings | short_steps, world=world)
    prompts = random_prompts([1 + index * 5 % 47 for index in range(max(BATCHES))], VOCAB_SIZE)
    requests = list(zip(itertools.cycle(MIX), prompts))
    alone = [ask_together(daemon, [request], lone_tokens)[0] for request in requests[:lone_requests]]
    batches = {f"{count} at once": ask_together(daemon, requests[:count], tokens) for count in BATCHES}
    daemon.stop()
    if backend == "cpu":
        for title, batch in batches.items():
            assert batch == alone[: len(batch)], title
    check_all(judge(suite.oracle, suite.directory, {"alone": alone, **batches}), backend)


@pytest.mark.gpu
def test_long_prompt_never_uses_another_adapters_cache(suites: Suites, serve: Serve, backend: str) -> None:
    """Only the second round may find the prompt in the cache."""
    suite = suites("biased")
    daemon = serve(suite.oracle.model, suite.settings)
    (prompt,) = random_prompts([700], VOCAB_SIZE)
    names = ["rank-8", "k-and-v", None, "everything"]
    rounds = {}
    for title, fewest, most in (("new", 0, 0), ("repeated", 0.9 * len(prompt), len(prompt) - 1)):
        fields = {"prompt": prompt, "max_tokens": 24, "temperature": 0, "logprobs": 0}
        streams = run_streams(daemon, [{"model": name or daemon.model_name, **fields} for name in names], 1).streams
        assert all(fewest <= stream.cached_tokens <= most for stream in streams), title
        rounds[title] = [(name, answer_of(prompt, stream)) for name, stream in zip(names, streams, strict=True)]
    daemon.stop()
    check_all(judge(suite.oracle, suite.directory, rounds), backend)
    if backend == "cpu":
        assert rounds["new"] == rounds["repeated"]
