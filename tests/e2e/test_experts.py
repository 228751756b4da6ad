"""The families with experts against transformers, on any world. test_experts_config.py has what they refuse."""

from __future__ import annotations

import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import pytest

from tests.bench import mps
from tests.e2e.test_families import change, swap_halves
from tests.fixtures import experts, vocabularies
from tests.fixtures.architectures import write_architecture
from tests.fixtures.checkpoints import Config, Tensors, make_config, write_checkpoint
from tests.fixtures.fp8 import rewrite
from tests.fixtures.scripted import encode, write_scripted
from tests.support import fp8
from tests.support.daemon import LONG, Daemon
from tests.support.faults import Listeners, expect_undisturbed, kill, wait_for_incarnation
from tests.support.layouts import Layout
from tests.support.oracle import Answer, Oracle, ask, ask_at_once, random_prompts

Serve = Callable[..., Daemon]
Oracles = Callable[[str], Oracle]
Edit = Callable[[Tensors], object]

SETTINGS = {"scheduler.max_sequences": 16, "scheduler.max_batch_tokens": 512}

# Beside each family's usual fixture: a model's family, and its changes to config.json.
MODELS: dict[str, tuple[str, Config]] = {family: (family, {}) for family in experts.ARCHITECTURES} | {
    # Layer 0 is dense by the step and layer 3 by the list. The chosen experts' weights sum to less than one.
    "qwen3_moe-sparse": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": ...}
        | {"num_experts": 27, "num_experts_per_tok": 2, "use_sliding_window": True, "sliding_window": 12},
    ),
    "mixtral-few": ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 1, "hidden_act": "gelu_pytorch_tanh"}),
    # GLM-4.5-Air has one group, and no norm of queries and keys.
    "glm4_moe-air": ("glm4_moe", {"n_group": 1, "topk_group": 1, "use_qk_norm": False, "n_shared_experts": 2}),
}

# The outputs differ in length, so the batch thins out to one row.
REQUESTS = list(zip(random_prompts([1, 5, 8, 17, 33, 70], vocabularies.TOKENS), [10, 8, 7, 7, 6, 6], strict=True))


def write(folder: Path, name: str, changes: Config | None = None, edit: Edit | None = None) -> Path:
    family, overrides = MODELS[name]
    return write_checkpoint(folder, family, overrides | (changes or {}), edit=edit)


@pytest.fixture(scope="module")
def oracles(tmp_path_factory: pytest.TempPathFactory) -> Oracles:
    return functools.cache(lambda name: Oracle(write(tmp_path_factory.mktemp(name), name)))


def examine(daemon: Daemon) -> list[Answer]:
    return ask_at_once(daemon, REQUESTS)


def reconfigured(folder: Path, source: Path | str, **changes: object) -> Path:
    """The same weights with another config.json, from which `...` leaves a key out."""
    path = shutil.copytree(source, folder) / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return folder


class World(NamedTuple):
    tensor: int
    dealt: int = 0  # world.expert_parallel
    stages: int = 1

    def __str__(self) -> str:
        return f"{self.tensor}x{self.stages}-dealt{self.dealt}"

    def serve(self, serve: Serve, model: Path | str, **settings: object) -> Daemon:
        layout = Layout(self.tensor, self.stages)
        dealing = {"world.expert_parallel": self.dealt}
        return serve(model, SETTINGS | layout.settings | dealing | settings, world=layout.ranks)


# An expert is three tiles wide, the last of them half padding, so a cut by width leaves one of four ranks nothing.
# Eight experts go unevenly to three ranks, and three leave one of four ranks without any.
WORLDS = [
    *((name, World(1)) for name in MODELS if name != "mixtral-few"),
    ("qwen3_moe", World(2, 1)),
    ("qwen3_moe", World(4, 2)),
    ("mixtral-few", World(4, 4)),
    ("mixtral", World(3, 3)),
    ("granitemoe", World(3, 1)),
    ("glm4_moe", World(4, 1)),
    ("glm4_moe", World(2, 2, stages=2)),
    ("glm4_moe-air", World(1, stages=3)),
    ("minimax_m2", World(3)),
    ("gpt_oss", World(3, 3)),
    ("gpt_oss", World(4, 2)),
]
EVERY_WORLD = [World(2, 1), World(2, 2), World(3, 1), World(3, 3), World(4, 1), World(4, 2), World(4, 4)]
if LONG:
    WORLDS = list(dict.fromkeys([*WORLDS, *((name, world) for name in MODELS for world in EVERY_WORLD)]))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "world"), WORLDS, ids=str)
def test_it_matches_transformers(name: str, world: World, oracles: Oracles, serve: Serve, backend: str) -> None:
    daemon = world.serve(serve, oracles(name).model)
    answers = examine(daemon)
    if backend == "cpu":
        assert answers == [ask(daemon, *request) for request in REQUESTS], "the batch has changed a request's bits"
    daemon.stop()
    oracles(name).compare(answers).check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "world"), [("glm4_moe", World(1)), ("gpt_oss", World(2, 2))], ids=str)
def test_many_rows_and_rows_that_all_choose_alike(
    name: str, world: World, oracles: Oracles, serve: Serve, backend: str
) -> None:
    """A token decides its experts, so a prompt of one token leaves most experts without rows."""
    daemon = world.serve(serve, oracles(name).model)
    answers = [ask(daemon, prompt, 4) for prompt in ([77] * 200, *random_prompts([600], vocabularies.TOKENS))]
    daemon.stop()
    oracles(name).compare(answers).check(backend)


@pytest.mark.parametrize("name", ["mixtral", "glm4_moe"])
def test_routers_that_read_the_whole_residual(name: str, serve: Serve, tmp_path: Path) -> None:
    """transformers makes these, with routers whose choices depend on the context. Only float32 can follow them."""
    oracle = Oracle(write_architecture(tmp_path, make_config(name)))
    oracle.compare(examine(World(2).serve(serve, oracle.model))).check("cpu")


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe", "glm4_moe", "minimax_m2"])
def test_the_layout_of_transformers_memory(name: str, oracles: Oracles, serve: Serve, tmp_path: Path) -> None:
    """It has fused experts, other names, and the keys of config.json that transformers writes."""
    oracle = oracles(name)
    oracle.bfloat16.save_pretrained(tmp_path, save_original_format=False)
    vocabularies.write_tokenizer(tmp_path, vocabularies.byte_level())
    assert b'.experts.gate_up_proj"' in (tmp_path / "model.safetensors").read_bytes()
    oracle.compare(examine(World(4, 2).serve(serve, tmp_path))).check("cpu")


def save_with_vision(folder: Path, text: Any) -> Path:
    import transformers

    keys = {key: value for key, value in text.config.to_dict().items() if key not in ("model_type", "architectures")}
    keys["rope_parameters"] |= {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
    vision |= {"out_hidden_size": text.config.hidden_size, "patch_size": 2, "deepstack_visual_indexes": [0]}
    whole = transformers.Qwen3VLMoeForConditionalGeneration(
        transformers.Qwen3VLMoeConfig(text_config=keys, vision_config=vision)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.to(text.dtype).save_pretrained(folder, save_original_format=False)
    vocabularies.write_tokenizer(folder, vocabularies.byte_level())
    return folder


def transpose_experts(tensors: dict[str, Any]) -> None:
    tensors.update({name: tensors[name].mT.contiguous() for name in tensors if ".experts." in name})


@pytest.mark.gpu
def test_qwen3_vl_in_both_layouts(oracles: Oracles, serve: Serve, backend: str, tmp_path: Path) -> None:
    plain = save_with_vision(tmp_path / "plain", oracles("qwen3_moe").bfloat16)
    oracle = Oracle(rewrite(tmp_path / "published", plain, transpose_experts))
    for model, world in [(oracle.model, World(2, 1)), (plain, World(1))]:
        oracle.compare(examine(world.serve(serve, model))).check(backend)


@pytest.mark.parametrize("width", [64, 128], ids=["gate and up", "down"])
def test_square_experts_take_the_layout_of_the_others(width: int, serve: Serve, tmp_path: Path) -> None:
    """The hidden size is 128. transformers itself would not transpose the square tensor."""
    text = Oracle(write(tmp_path / "text", "qwen3_moe", {"moe_intermediate_size": width}))
    plain = save_with_vision(tmp_path / "plain", text.bfloat16)
    published = rewrite(tmp_path / "published", plain, transpose_experts)
    answers = examine(serve(published, SETTINGS))
    assert answers == examine(serve(plain, SETTINGS))
    text.compare(answers).check("cpu")


def test_minimax_turns_what_rotary_dim_says(oracles: Oracles, serve: Serve, tmp_path: Path) -> None:
    """The published files have that key alone. transformers needs partial_rotary_factor to turn only that part."""
    oracle = oracles("minimax_m2")
    published = reconfigured(tmp_path / "model", oracle.model, partial_rotary_factor=...)
    oracle.compare(examine(serve(published, SETTINGS))).check("cpu")


def test_an_mtp_layer_is_left_unloaded(oracles: Oracles, serve: Serve, tmp_path: Path) -> None:
    def add_mtp_layer(tensors: Tensors) -> None:
        tensors |= {name.replace(".2.", ".3.", 1): tensors[name] for name in tensors if ".layers.2." in name}
        tensors |= {
            f"model.layers.3.{name}.weight": tensors["lm_head.weight"] for name in ("eh_proj", "shared_head.head")
        }

    model = write(tmp_path / "model", "glm4_moe", {"num_nextn_predict_layers": 1}, add_mtp_layer)
    daemon, without = serve(model, SETTINGS), serve(oracles("glm4_moe").model, SETTINGS)
    assert examine(daemon) == examine(without)
    assert daemon.status()["ranks"][0]["weight_bytes"] == without.status()["ranks"][0]["weight_bytes"]
    denied = reconfigured(tmp_path / "denied", model, num_nextn_predict_layers=0)
    assert "model.layers.3." in Daemon(denied).refusal()


def swap_two_experts(tensors: Tensors) -> None:
    for matrix in ("gate_proj", "up_proj", "down_proj"):
        first, second = (f"model.layers.1.mlp.experts.{expert}.{matrix}.weight" for expert in (3, 4))
        tensors[first], tensors[second] = tensors[second], tensors[first]


def take_rows_in_halves(values: np.ndarray) -> np.ndarray:
    """What an engine would read that took the first half of gpt-oss's rows for the gate."""
    return values.reshape(*values.shape[:-1], 2, -1).swapaxes(-1, -2).reshape(values.shape)


def leave_unclamped(tensors: Tensors) -> None:
    """Far from the limit, the gate is nearly g * u, which scales with the square of its input."""
    for name in tensors:
        if "gate_up_proj" in name:
            tensors[name] = tensors[name] / 2
        elif name.endswith("experts.down_proj"):
            tensors[name] = tensors[name] * 4


# What an engine with one mistake would compute: the model, then a change to its config.json or to its tensors.
PLANTS: dict[str, tuple[str, Config, Edit | None]] = {
    "two experts of a layer swapped": ("qwen3_moe", {}, swap_two_experts),
    "one expert too few": ("mixtral", {"num_experts_per_tok": 1}, None),
    "weights normalized": ("qwen3_moe-sparse", {"norm_topk_prob": True}, None),
    "gate and up swapped": (
        "granitemoe",
        {},
        change("input_linear.weight", lambda all: np.stack([*map(swap_halves, all)])),
    ),
    "groups ignored": ("glm4_moe", {"topk_group": 3}, None),
    "weights not scaled": ("glm4_moe", {"routed_scaling_factor": 1.0}, None),
    "no shared expert": ("glm4_moe", {}, change("shared_experts.down_proj.weight", np.zeros_like)),
    "no bias for choosing": ("glm4_moe", {}, change("e_score_correction_bias", np.zeros_like)),
    "whole head rotated": ("minimax_m2", {"rotary_dim": ..., "partial_rotary_factor": ...}, None),
    "another head's sink": ("gpt_oss", {}, change("sinks", swap_halves)),
    "sinks scaled as scores are": ("gpt_oss", {}, change("sinks", lambda sinks: sinks / 8)),
    "no router bias": ("gpt_oss", {}, change("router.bias", np.zeros_like)),
    "down's bias added twice": ("gpt_oss", {}, change("down_proj_bias", lambda bias: 2 * bias)),
    "rows not in turn": ("gpt_oss", {}, change("gate_up_proj", take_rows_in_halves)),
    "a higher limit": ("gpt_oss", {}, leave_unclamped),
}


@pytest.mark.parametrize("plant", PLANTS)
def test_planted_mistake_is_caught(plant: str, oracles: Oracles, serve: Serve, tmp_path: Path) -> None:
    """Even by the bounds for bfloat16."""
    name, changes, edit = PLANTS[plant]
    oracle = oracles(name)
    model = write(tmp_path, name, edit=edit) if edit else reconfigured(tmp_path / "model", oracle.model, **changes)
    comparison = oracle.compare([ask(serve(model, SETTINGS), REQUESTS[-1][0], 1)])
    print(comparison)
    assert "the mean error of prompt tokens is too large" in comparison.faults(float32=False)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "world"), [("gpt_oss", World(1)), ("glm4_moe", World(2, 2))], ids=str)
def test_nan_fails_only_its_own_request(name: str, world: World, serve: Serve, backend: str, tmp_path: Path) -> None:
    """The poisoned prompt takes many steps, which the other requests share."""
    poison = vocabularies.UNKNOWN_ID

    def edit(tensors: Tensors) -> None:
        tensors["model.embed_tokens.weight"][poison] = np.nan
        # With a logit of zero it is never the likeliest, so no healthy request samples it.
        tensors["lm_head.weight"][poison] = 0

    oracle = Oracle(write(tmp_path, name, edit=edit))
    daemon = world.serve(serve, oracle.model, **{"scheduler.max_batch_tokens": 48})
    with daemon.stream("/v1/completions", prompt=[poison] * 1500, max_tokens=4) as stream:
        beside = examine(daemon)
        assert "finite" in list(stream)[-1]["error"]["message"]
    after = examine(daemon)
    assert daemon.status()["generation"] == 1
    oracle.compare(beside + after).check(backend)


@pytest.mark.gpu
def test_a_stream_goes_on_after_a_recovery(serve: Serve, backend: str, tmp_path: Path) -> None:
    if backend == "cuda" and mps.may_be_running():
        pytest.skip("NOT TESTED: no rank may be killed under MPS")
    oracle = Oracle(write(tmp_path, "glm4_moe", {"max_position_embeddings": 32_768}))
    daemon = World(2).serve(serve, oracle.model, **{"scheduler.kv_cache_mb": 256})
    request = {"prompt": [5, 6, 7], "max_tokens": 30_000, "ignore_eos": True, "logprobs": 0, "temperature": 0}
    with daemon.turn(), Listeners(daemon, [request]) as streams:
        streams.wait_for_tokens()
        before = daemon.status()
        wait_for_incarnation(daemon, kill(daemon, 1))
        streams.wait_for_tokens()
    after = daemon.status()
    assert after["experts_touched"] > before["experts_touched"] > 0
    assert [rank["first_expert"] for rank in after["ranks"]] == [0, 6]
    if backend == "cpu":
        expect_undisturbed(daemon, streams.all)
    daemon.stop()
    (choice,) = streams.all[0].choices
    oracle.compare([Answer((5, 6, 7), tuple(choice.tokens), tuple(map(float, choice.logprobs)))]).check(backend)


def test_a_rank_reads_only_its_share(serve: Serve, tmp_path: Path) -> None:
    """Nearly all of the file is four experts. A third of that is `down`, whose rows are too short to read in parts."""
    width = 6144
    model = write(tmp_path, "qwen3_moe", {"num_hidden_layers": 1, "num_experts": 4, "moe_intermediate_size": width})
    file_bytes = (model / "model.safetensors").stat().st_size
    for dealt, first_experts in {1: [0, 0, 0, 0], 2: [0, 0, 2, 2], 4: [0, 1, 2, 3]}.items():
        ranks = World(4, dealt).serve(serve, model).status()["ranks"]
        assert [rank["first_expert"] for rank in ranks] == first_experts
        for rank in ranks:
            assert (rank["expert_count"], rank["expert_width"]) == (4 // dealt, width * dealt // 4)
            assert rank["weight_bytes"] == pytest.approx(file_bytes / 4, rel=0.03)
            share = psutil.Process(rank["pid"]).io_counters().read_chars / file_bytes
            assert share == pytest.approx(2 / 3 / 4 + 1 / 3 / dealt, abs=0.03)


@pytest.mark.gpu
def test_the_counters_show_whether_routing_is_spread(oracles: Oracles, serve: Serve) -> None:
    """Each of the two layers has eight experts, of which a token chooses three."""
    daemon = serve(oracles("qwen3_moe").model, SETTINGS)

    def count(prompt: list[int], tokens: int) -> tuple[int, int]:
        before = daemon.status()
        ask(daemon, prompt, tokens, False)
        after = daemon.status()
        assert after["steps"] - before["steps"] == tokens
        return after["experts_touched"] - before["experts_touched"], after["experts_expected"] - before[
            "experts_expected"
        ]

    assert count([9], 5) == (5 * 2 * 3, 5 * 2 * 3)
    assert count([9] * 30, 1) == (2 * 3, 2 * 8)
    assert count(REQUESTS[-1][0], 1) == (2 * 8, 2 * 8)
    assert count([9] * 3, 1) == (2 * 3, round(2 * 8 * (1 - (5 / 8) ** 3)))
    assert b"lockstep:experts_touched_total{" in daemon.get("/metrics").body


def test_gpt_oss_stops_at_a_return_or_a_call_and_not_at_an_end(serve: Serve, tmp_path: Path) -> None:
    """None of the three is among the folder's own stop tokens."""
    scripts = [
        ["¶ask", "Thinking.", "<|end|>", "Done.", "<|return|>", "¶more"],
        ["¶act", "arguments()", "<|call|>", "¶less"],
    ]
    tokenizer = write_scripted(tmp_path, scripts, "gpt_oss")
    daemon = serve(tmp_path, SETTINGS)
    for script in scripts:
        (choice,) = daemon.complete(encode(tokenizer, script[0]), temperature=0, max_tokens=9)["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("".join(script[1:-2]), "stop")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "world"), [("gpt_oss", World(2, 2)), ("minimax_m2", World(3))], ids=str)
def test_an_fp8_cache_with_sinks_or_a_norm_across_heads(
    name: str, world: World, serve: Serve, backend: str, tmp_path: Path
) -> None:
    oracle = fp8.Fp8Oracle(write(tmp_path, name), kv=True)
    daemon = world.serve(serve, oracle.model, **{"model.kv_dtype": "fp8"})
    answers = fp8.score_short_prompts(daemon, vocabularies.TOKENS)
    daemon.stop()
    assert not fp8.faults(oracle.compare(answers), backend)
