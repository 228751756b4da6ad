"""Qwen's families with gated DeltaNet or a gated shared expert, and Gemma 4, against transformers, and their adapters
against PEFT. test_hybrids_quantized.py has their quantized forms, and test_hybrids_config.py what they refuse."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from tests.e2e.test_checkpoint import edit_json
from tests.e2e.test_experts import World, reconfigured
from tests.e2e.test_families import change, rename
from tests.e2e.test_quantized import few
from tests.fixtures import hybrids, vocabularies
from tests.fixtures.adapters import CONFIG_FILE, WEIGHTS_FILE, Options, save_with_peft
from tests.fixtures.checkpoints import Config, Tensors
from tests.fixtures.expert_adapters import keep_routes
from tests.fixtures.fp8 import Matrices, rewrite
from tests.fixtures.hybrids import Edit, write_hybrid
from tests.support import fp8
from tests.support.adapters import MARGIN, Suite, Suites, ask_each, check_all, judge, times_the_tolerance
from tests.support.daemon import LONG, Daemon
from tests.support.oracle import Oracle, ask, ask_at_once, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

Serve = Callable[..., Daemon]
Oracles = Callable[[str], Oracle]

# The longest prompt takes several steps, none of which ends where a page or a GPU's chunk of rows does.
SETTINGS = {"scheduler.max_sequences": 16, "scheduler.max_batch_tokens": 83, "lora.memory_mb": 16}
REQUESTS = list(zip(random_prompts([1, 3, 17, 210], vocabularies.TOKENS), [8, 7, 6, 6], strict=True))
PROMPTS = random_prompts([4, 45], vocabularies.TOKENS, seed=1)

LINEAR_MODULES = r"(?!.*vis(ual|ion)).*(_proj|in_proj_\w+|shared_expert_gate|input_gate|projection)"
ADAPTERS: dict[str, Options] = {
    "linear": {"r": 5, "target_modules": "all-linear"},
    "dora": {"use_dora": True, "target_modules": LINEAR_MODULES},
}
# In Qwen3-Next, PEFT takes the names of an MLP's matrices for the stacked experts, on which it has no DoRA.
DORA_BESIDE_EXPERTS: Options = {"use_dora": True, "target_modules": r".*(attn\.\w*proj\w*|shared_expert_gate)"}


def cases(always: list[tuple[str, World]], on_a_gpu: list[tuple[str, World]]) -> list[Any]:
    """The long run has every model on every world."""
    worlds = [World(1), World(2), World(3), World(4), World(2, stages=2)]
    every = [(name, world) for name in hybrids.MODELS for world in worlds] if LONG else []
    marks = {case: [pytest.mark.gpu] + ([] if LONG else [pytest.mark.gpu_only]) for case in on_a_gpu}
    marks |= {case: [pytest.mark.gpu] for case in always}
    return [pytest.param(*case, marks=marks.get(case, [])) for case in dict.fromkeys(always + on_a_gpu + every)]


@pytest.fixture(scope="module")
def oracles(tmp_path_factory: pytest.TempPathFactory) -> Oracles:
    return functools.cache(lambda name: Oracle(write_hybrid(tmp_path_factory.mktemp(name), name)))


@pytest.fixture(scope="module")
def suites(oracles: Oracles, tmp_path_factory: pytest.TempPathFactory) -> Suites:
    @functools.cache
    def write(name: str) -> Suite:
        folder, oracle = tmp_path_factory.mktemp(name), oracles(name)
        paths = {}
        for kind, options in (ADAPTERS | ({"dora": DORA_BESIDE_EXPERTS} if name == "qwen3_next" else {})).items():
            paths[f"adapter.{kind}.path"] = save_with_peft(folder / kind, Path(oracle.model), options)
            if hybrids.text_config(hybrids.MODELS[name]).get("num_experts"):
                keep_routes(folder / kind)
        return Suite(oracle, folder, SETTINGS | paths)

    return write


# Four ranks have one value head each, and so fewer key heads than ranks. The second stage of qwen3_next has no
# attention, and gemma4_e passes its per-layer inputs on.
BASE_CASES = cases(
    [
        ("qwen3_5_moe", World(1)),
        ("qwen3_5", World(4)),
        ("qwen3_next", World(1, stages=2)),
        ("gemma4_moe", World(1)),
        ("gemma4_e", World(2, stages=2)),
    ],
    [("qwen3_5_moe_text", World(2, 1)), ("qwen2_moe", World(1)), ("gemma4_unified", World(1)), ("gemma4_e", World(1))],
)


@pytest.mark.parametrize(("name", "world"), BASE_CASES, ids=str)
def test_it_matches_transformers(name: str, world: World, oracles: Oracles, serve: Serve, backend: str) -> None:
    daemon = world.serve(serve, oracles(name).model, **SETTINGS)
    answers = ask_at_once(daemon, REQUESTS)
    if backend == "cpu":
        assert answers == [ask(daemon, *request) for request in REQUESTS], "the batch has changed a request's bits"
    daemon.stop()
    oracles(name).compare(answers).check(backend)


ADAPTER_CASES = cases(
    [("qwen3_next", World(3)), ("qwen3_5_text", World(1)), ("gemma4_e", World(3))],
    [("qwen3_5_moe", World(1)), ("gemma4_moe", World(2))],
)


@pytest.mark.parametrize(("name", "world"), ADAPTER_CASES, ids=str)
def test_adapters_match_peft(name: str, world: World, suites: Suites, serve: Serve, backend: str) -> None:
    suite = suites(name)
    daemon = world.serve(serve, suite.oracle.model, **suite.settings)
    groups = ask_each(daemon, [None, *ADAPTERS], PROMPTS, 8)
    daemon.stop()
    check_all(judge(suite.oracle, suite.directory, groups), backend)
    for kind in ADAPTERS:
        assert times_the_tolerance(suite.oracle.compare([answer for _, answer in groups[kind]])) >= MARGIN, kind


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "world"),
    [
        pytest.param(name, world, marks=[] if LONG else [pytest.mark.gpu_only])
        for name, world in [("qwen3_5_moe", World(1)), ("gemma4_moe", World(2)), ("gemma4_e", World(2))]
    ],
    ids=str,
)
def test_large_steps(name: str, world: World, oracles: Oracles, serve: Serve, backend: str) -> None:
    """On a GPU, ranks share out the rows of such a step when they sum them, and routing takes several kernels."""
    daemon = world.serve(serve, oracles(name).model, **{"scheduler.max_batch_tokens": 601})
    answers = [ask(daemon, *random_prompts([900], vocabularies.TOKENS), 8)]
    daemon.stop()
    oracles(name).compare(answers).check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if LONG else [pytest.mark.gpu_only])
        for name in ("qwen3_5_text", "gemma4_text", "gemma4_e")
    ],
)
def test_an_fp8_cache(name: str, oracles: Oracles, serve: Serve, backend: str) -> None:
    oracle = fp8.Fp8Oracle(oracles(name).model, kv=True)
    daemon = serve(oracle.model, SETTINGS | {"model.kv_dtype": "fp8"})
    answers = fp8.score_short_prompts(daemon, vocabularies.TOKENS)
    daemon.stop()
    assert not fp8.faults(oracle.compare(answers), backend)


@pytest.mark.parametrize("name", few(["gemma4_e", "qwen3_5"], "gemma4_e"))
def test_adapter_on_the_embedding_and_the_head(name: str, oracles: Oracles, serve: Serve, tmp_path: Path) -> None:
    """The layers' inputs are projected from the adapted embedding."""
    oracle = oracles(name)
    save_with_peft(tmp_path / "ends", Path(oracle.model), {"target_modules": ["embed_tokens", "lm_head"]})
    daemon = serve(oracle.model, SETTINGS | {"adapter.ends.path": tmp_path / "ends"})
    check_all(judge(oracle, tmp_path, ask_each(daemon, ["ends"], PROMPTS[:1], 8)), "cpu")


@pytest.mark.parametrize(("name", "target"), [("qwen3_next", "conv1d"), ("gemma4_e", "embed_tokens_per_layer")])
def test_other_targets_are_refused(name: str, target: str, oracles: Oracles, suites: Suites, tmp_path: Path) -> None:
    adapter = shutil.copytree(suites(name).directory / "dora", tmp_path / "adapter")
    edit_json(adapter / CONFIG_FILE, target_modules=[target])
    refusal = Daemon(oracles(name).model, {"adapter.other.path": adapter}).refusal()
    assert f"{target}, on which an adapter is not supported" in refusal


def test_a_shared_expert_is_folded_in_unless_there_is_a_pool(oracles: Oracles, serve: Serve, tmp_path: Path) -> None:
    """Only the order of a sum differs. So the other tests' daemons, with and without adapters, take both ways."""
    model = oracles("qwen3_5_moe").model
    folded, apart = (ask(serve(model, SETTINGS | more), *REQUESTS[2]) for more in ({}, {"lora.directory": tmp_path}))
    assert folded.logprobs != apart.logprobs
    oracles("qwen3_5_moe").compare([folded, apart]).check("cpu")


def test_qwen3_5_as_published(oracles: Oracles, serve: Serve, tmp_path: Path) -> None:
    """It has a layer for multi-token prediction, and small tensors in float32, which must widen no matrix."""

    def edit(tensors: Matrices) -> None:
        layer = "model.language_model.layers.2."
        tensors |= {name.replace(layer, "mtp.layers.0."): tensors[name].clone() for name in tensors if layer in name}
        tensors["mtp.fc.weight"] = tensors["lm_head.weight"].clone()
        small = ("A_log", "dt_bias", "conv1d.weight", "linear_attn.norm.weight")
        tensors |= {name: tensors[name].float() for name in tensors if name.endswith(small)}

    saved = Path(oracles("qwen3_5_moe").model)
    assert b'"model.language_model.layers.0.mlp.experts.gate_up_proj"' in (saved / "model.safetensors").read_bytes()
    daemons = [serve(model, SETTINGS) for model in (rewrite(tmp_path / "model", saved, edit), saved)]
    assert len({ask(daemon, *REQUESTS[2]) for daemon in daemons}) == 1
    assert len({daemon.status()["ranks"][0]["weight_bytes"] for daemon in daemons}) == 1


@pytest.mark.parametrize("name", few(hybrids.MODELS, "gemma4_text"))
def test_as_transformers_saves_it(name: str, oracles: Oracles, serve: Serve, tmp_path: Path) -> None:
    """Qwen3.5 then has a module for each expert, and Gemma 4 has per_layer_config."""
    oracle = oracles(name)
    oracle.bfloat16.save_pretrained(tmp_path)
    vocabularies.write_tokenizer(tmp_path, vocabularies.byte_level())
    assert ("per_layer_config" in (tmp_path / "config.json").read_text()) == name.startswith("gemma4")
    oracle.compare([ask(serve(tmp_path, SETTINGS), *REQUESTS[2])]).check("cpu")


def test_unused_keys_and_values_are_left_unloaded(suites: Suites, serve: Serve, tmp_path: Path) -> None:
    """E2B and E4B are published with them in the layers that share, and so are adapters from that time."""
    from safetensors.torch import load_file, save_file

    def add_unused(tensors: Matrices) -> None:
        unused = [name for name in tensors if ".layers.2.self_attn.k_" in name or ".layers.2.self_attn.v_" in name]
        tensors |= {name.replace(".layers.2.", ".layers.3."): tensors[name].clone() for name in unused}
        assert unused

    suite = suites("gemma4_e")
    model = rewrite(tmp_path / "model", Path(suite.oracle.model), add_unused)
    adapter = shutil.copytree(suite.directory / "linear", tmp_path / "linear")
    tensors = load_file(adapter / WEIGHTS_FILE)
    add_unused(tensors)
    save_file(tensors, adapter / WEIGHTS_FILE)
    groups = ask_each(serve(model, SETTINGS | {"adapter.linear.path": adapter}), [None, "linear"], PROMPTS[:1], 8)
    check_all(judge(suite.oracle, suite.directory, groups), "cpu")


@pytest.mark.parametrize("name", few(["qwen3_5_moe", "gemma4_moe", "gemma4_e"], "gemma4_e"))
def test_adapter_made_for_the_text_model_alone(name: str, suites: Suites, serve: Serve, tmp_path: Path) -> None:
    from safetensors.torch import load_file, save_file

    suite = suites(name)
    tensors = load_file(suite.directory / "dora" / WEIGHTS_FILE)
    rename(tensors, ".model.language_model.", ".model.")
    save_file(tensors, shutil.copytree(suite.directory / "dora", tmp_path / "dora") / WEIGHTS_FILE)
    daemon = serve(suite.oracle.model, SETTINGS | {"adapter.dora.path": tmp_path / "dora"})
    check_all(judge(suite.oracle, suite.directory, ask_each(daemon, ["dora"], PROMPTS, 4)), "cpu")


YARN: Config = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
SMALL_HEADS: Config = {"linear_key_head_dim": 16, "linear_value_head_dim": 24, "linear_num_value_heads": 6}
FULL, SLIDING = "full_attention", "sliding_attention"

# Other values of the keys that a family reads.
VARIANTS: dict[str, tuple[str, Config]] = {
    "other heads": ("qwen3_next", SMALL_HEADS | {"linear_conv_kernel_dim": 2, "norm_topk_prob": False}),
    "biases and yarn": (
        "qwen3_5_text",
        {"attention_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.01}
        | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    ),
    "listed types": ("qwen3_5", {"layer_types": [FULL, "linear_attention", FULL, "linear_attention"]}),
    "no attention, one tap": ("qwen3_5_text", {"num_hidden_layers": 2, "linear_conv_kernel_dim": 1}),
    "usual rope": ("qwen3_5_moe_text", {"rope_parameters": ..., "shared_expert_intermediate_size": 200}),
    "windows": (
        "qwen2_moe",
        {"num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2}
        | {"qkv_bias": False, "norm_topk_prob": True, "decoder_sparse_step": 2},
    ),
    "usual types and ropes": ("gemma4_text", {"layer_types": ..., "rope_parameters": ..., "attention_bias": True}),
    "heads without k_eq_v": ("gemma4_text", {"attention_k_eq_v": False, "final_logit_softcapping": None}),
    "last layer made full": ("gemma4_unified", {"layer_types": [SLIDING, FULL, SLIDING], "num_kv_shared_layers": 0}),
    "everything at once": (
        "gemma4_e",
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 3, "moe_intermediate_size": 72}
        | {"attention_k_eq_v": True, "hidden_activation": "silu", "rms_norm_eps": 0.01}
        | {"vocab_size_per_layer_input": 2 * vocabularies.TOKENS},
    ),
    "scaled rope": (
        "gemma4_text",
        {
            "rope_parameters": {
                FULL: {"rope_type": "proportional", "rope_theta": 100.0, "partial_rotary_factor": 0.3, "factor": 4.0},
                SLIDING: {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0},
            }
        },
    ),
}


@pytest.mark.parametrize("variant", few(VARIANTS, "other heads"))
def test_keys_mean_what_they_do_in_transformers(variant: str, serve: Serve, tmp_path: Path) -> None:
    model = write_hybrid(tmp_path, *VARIANTS[variant])
    Oracle(model).compare([ask(World(4 if variant == "other heads" else 2).serve(serve, model), PROMPTS[1], 8)]).check(
        "cpu"
    )


def in_halves(turns: int) -> Callable[[np.ndarray], np.ndarray]:
    """What an engine would read that took the first half of the rows for one of two parts that take turns."""
    return lambda rows: rows.reshape(2, turns, -1).swapaxes(0, 1).reshape(rows.shape)


def swap(first: str, second: str) -> Edit:
    def edit(tensors: Tensors) -> None:
        for name in [name for name in tensors if name.endswith(first)]:
            other = name.replace(first, second)
            tensors[name], tensors[other] = tensors[other], tensors[name]

    return edit


WHOLE_ROPE: Config = {"rope_parameters": {"rope_type": "default", "rope_theta": 1000, "partial_rotary_factor": 1.0}}
GEMMA_ROPES = hybrids.MODELS["gemma4_text"]["rope_parameters"]
ALL_PAIRS: Config = {"rope_parameters": GEMMA_ROPES | {FULL: {"rope_type": "default", "rope_theta": 1e4}}}

# What an engine with one mistake would compute: the model, then a change to its config.json or to its tensors.
PLANTS: dict[str, tuple[str, Config, Edit | None]] = {
    "b and a not grouped by key head": ("qwen3_next", {}, change("in_proj_ba.weight", in_halves(2))),
    "gates not in turn with queries": ("qwen3_5_text", {}, change("q_proj.weight", in_halves(4))),
    "taps reversed": ("qwen3_5_text", {}, change("conv1d.weight", lambda taps: taps[..., ::-1])),
    "recurrent norm adds one": ("qwen3_5_text", {}, change("linear_attn.norm.weight", lambda gains: gains + 1)),
    "b and a swapped": ("qwen3_5_text", {}, swap("in_proj_b.weight", "in_proj_a.weight")),
    "another head's decay": ("qwen3_5_text", {}, change("A_log", lambda rates: np.roll(rates, 1))),
    "no step bias": ("qwen3_5_text", {}, change("dt_bias", np.zeros_like)),
    "whole head rotated": ("qwen3_5_text", WHOLE_ROPE, None),
    "shared expert at half weight": ("qwen3_5_moe", {}, change("shared_expert_gate.weight", np.zeros_like)),
    "no layer factor": ("gemma4_text", {}, change("layer_scalar", np.ones_like)),
    "all pairs rotated": ("gemma4_text", ALL_PAIRS, None),
    "no factors of experts": ("gemma4_moe", {}, change("per_expert_scale", np.ones_like)),
    "branches' norms swapped": (
        "gemma4_moe",
        {},
        swap("post_feedforward_layernorm_1.weight", "post_feedforward_layernorm_2.weight"),
    ),
    "experts take the MLP's norm": (
        "gemma4_moe",
        {},
        swap("pre_feedforward_layernorm.weight", "pre_feedforward_layernorm_2.weight"),
    ),
    "another layer's input": (
        "gemma4_e",
        {},
        change("embed_tokens_per_layer.weight", lambda rows: np.roll(rows, 32, 1)),
    ),
    "no projected input": ("gemma4_e", {}, change("per_layer_projection_norm.weight", np.zeros_like)),
}
OFTEN = ("b and a not grouped by key head", "shared expert at half weight", "another layer's input")


@pytest.mark.parametrize("plant", few(PLANTS, *OFTEN))
def test_planted_mistake_is_caught(plant: str, oracles: Oracles, serve: Serve, tmp_path: Path) -> None:
    """Even by the bounds for bfloat16."""
    name, changes, edit = PLANTS[plant]
    oracle = oracles(name)
    model = (
        write_hybrid(tmp_path, name, edit=edit) if edit else reconfigured(tmp_path / "model", oracle.model, **changes)
    )
    comparison = oracle.compare([ask(serve(model, SETTINGS), PROMPTS[1], 1)])
    print(comparison)
    assert "the mean error of prompt tokens is too large" in comparison.faults(float32=False)
