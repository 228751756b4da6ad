"""The families with latent attention against transformers, and their adapters against PEFT.

LOCKSTEP_LONG=1 runs every model, format and set of adapters on every world.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from tests.e2e.test_check import check, refusal
from tests.e2e.test_experts import reconfigured
from tests.e2e.test_families import change
from tests.fixtures import vocabularies
from tests.fixtures.adapters import Options, adapt_with_peft
from tests.fixtures.checkpoints import Config, Tensors, write_safetensors
from tests.fixtures.expert_adapters import keep_routes
from tests.fixtures.latent import CONFIGS, FORMATS, YARN, Edit, as_kimi_k25, tensor_shapes, write_latent
from tests.fixtures.quantized import Quantized, write_quantized
from tests.support import fp8
from tests.support.adapters import MARGIN, ask_each, check_all, judge, times_the_tolerance
from tests.support.daemon import LONG, Daemon
from tests.support.layouts import Layout
from tests.support.oracle import Answer, Oracle, ask, ask_at_once, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

Serve = Callable[..., Daemon]

# Beside the published kinds: the keys that those leave at their defaults, and sizes that only the CPU takes.
MODELS = CONFIGS | {
    "v2-biases": CONFIGS["v2"] | {"attention_bias": True, "mlp_bias": True, "first_k_dense_replace": 1},
    "v3-halves": CONFIGS["v3"] | {"rope_interleave": False, "q_lora_rank": None, "first_k_dense_replace": 0}
    | {"rope_scaling": YARN | {"mscale": 1.3, "mscale_all_dim": 0.6}},
    "glm-small": CONFIGS["glm"] | {"kv_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16}
    | {"v_head_dim": 8, "q_lora_rank": 56, "rope_scaling": YARN | {"mscale": 0, "mscale_all_dim": 0}},
}  # fmt: skip
WORLDS = [Layout(1, 1), Layout(2, 1), Layout(3, 1), Layout(4, 1), Layout(2, 2)]

# A GPU expands chunks of the longest prompt, and takes the others in the absorbed form.
SETTINGS = {"scheduler.max_sequences": 32, "scheduler.max_batch_tokens": 128}
REQUESTS = list(zip(random_prompts([1, 5, 33, 70, 300], vocabularies.TOKENS), [9, 7, 6, 5, 4], strict=True))


def cases(always: Sequence[tuple[Any, ...]], every: Sequence[Any]) -> list[tuple[Any, ...]]:
    return list(dict.fromkeys([*always, *(itertools.product(every, WORLDS) if LONG else [])]))


def start(serve: Serve, model: Path | str, world: Layout = WORLDS[0], **settings: object) -> Daemon:
    return serve(model, SETTINGS | world.settings | settings, world=world.ranks)


def examine(daemon: Daemon) -> list[Answer]:
    return ask_at_once(daemon, REQUESTS)


class Checkpoints:
    """Writes each on first use."""

    def __init__(self, folders: pytest.TempPathFactory) -> None:
        self.folders = folders
        self.model, self.oracle = functools.cache(self._model), functools.cache(self._oracle)
        self.quantized, self.adapters = functools.cache(self._quantized), functools.cache(self._adapters)

    def _model(self, name: str) -> Path:
        return write_latent(self.folders.mktemp(name), MODELS[name])

    def for_transformers(self, model: Path) -> Path:
        """It knows Kimi K2 only as the DeepSeek-V3 that it is."""
        is_kimi = json.loads((model / "config.json").read_text())["model_type"] == "kimi_k2"
        return reconfigured(self.folders.mktemp("v3") / "model", model, model_type="deepseek_v3") if is_kimi else model

    def _oracle(self, name: str) -> Oracle:
        return Oracle(self.for_transformers(self.model(name)))

    def _quantized(self, name: str, scheme: str) -> Quantized:
        return write_quantized(self.folders.mktemp(scheme), self.model(name), FORMATS[scheme])

    def _adapters(self, name: str) -> Path:
        folder = self.folders.mktemp("adapters")
        for seed, (kind, options) in enumerate(ADAPTERS.items()):
            base = Oracle(self.oracle(name).model).float32
            adapt_with_peft(base, options, dtype=("bf16", "f32")[seed % 2], seed=seed).save_pretrained(folder / kind)
            keep_routes(folder / kind)
        return folder


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory: pytest.TempPathFactory) -> Checkpoints:
    return Checkpoints(tmp_path_factory)


ALWAYS = [("glm", WORLDS[0]), ("v2", WORLDS[1]), ("v2-lite", WORLDS[2]), ("v3", WORLDS[3]), ("kimi-k2", WORLDS[4])]
ALWAYS += [(name, WORLDS[0]) for name in ("v2-biases", "v3-halves", "glm-small")]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "world"), cases(ALWAYS, list(MODELS)), ids=str)
def test_it_matches_transformers(
    name: str, world: Layout, checkpoints: Checkpoints, serve: Serve, backend: str
) -> None:
    if backend == "cuda" and name == "glm-small":
        assert "the CUDA backend takes 512, 64" in Daemon(checkpoints.model(name), backend=backend).refusal()
        return
    daemon = start(serve, checkpoints.model(name), world)
    answers = examine(daemon)
    daemon.stop()
    checkpoints.oracle(name).compare(answers).check(backend)


def test_bits_depend_on_no_batch_chunk_or_cache_hit(checkpoints: Checkpoints, serve: Serve) -> None:
    daemon = start(serve, checkpoints.model("v3"))
    answers = examine(daemon)
    other = start(serve, checkpoints.model("v3"), **{"scheduler.max_batch_tokens": 37})
    assert answers == [ask(other, *request) for request in REQUESTS]
    prompt, tokens = REQUESTS[-1]
    assert daemon.complete(prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] == 288
    assert ask(daemon, prompt, tokens, echo=False).logprobs == answers[-1].logprobs[-tokens:]


@pytest.mark.gpu
@pytest.mark.gpu_only
def test_a_context_of_several_passes(checkpoints: Checkpoints, serve: Serve, tmp_path: Path) -> None:
    """A GPU expands 4,096 keys at a time."""
    oracle = Oracle(reconfigured(tmp_path / "model", checkpoints.model("glm"), max_position_embeddings=8192))
    daemon = start(serve, oracle.model, **{"scheduler.max_batch_tokens": 1000})
    answer = ask(daemon, random_prompts([4400], vocabularies.TOKENS)[0], 8)
    daemon.stop()
    oracle.compare([answer]).check("cuda")


@pytest.mark.parametrize("name", ["v2", "v3", "glm"] if LONG else ["glm"])
def test_what_transformers_saves(name: str, checkpoints: Checkpoints, serve: Serve, tmp_path: Path) -> None:
    """It has fused experts, rope_parameters and head_dim, and for GLM mlp_layer_types."""
    oracle = checkpoints.oracle(name)
    oracle.bfloat16.save_pretrained(tmp_path, save_original_format=False)
    vocabularies.write_tokenizer(tmp_path, vocabularies.byte_level())
    assert b'.experts.gate_up_proj"' in (tmp_path / "model.safetensors").read_bytes()
    oracle.compare(examine(start(serve, tmp_path))).check("cpu")


def save_with_vision(folder: Path, text: Any, as_published: bool) -> Path:
    import transformers

    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Kimi_K25Config(
        text_config=text.config.to_dict(),
        vision_config=vision | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
        projection_hidden_size=16,
        tie_word_embeddings=False,
    )
    whole = transformers.Kimi_K25ForConditionalGeneration(config).to(text.dtype)
    whole.model.language_model.load_state_dict(text.model.state_dict(), assign=True)
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder, save_original_format=as_published)
    vocabularies.write_tokenizer(folder, vocabularies.byte_level())
    return folder


@pytest.mark.parametrize("as_published", [True, False] if LONG else [False])
def test_kimi_k25_as_transformers_saves_it(
    as_published: bool, checkpoints: Checkpoints, serve: Serve, tmp_path: Path
) -> None:
    oracle = Oracle(save_with_vision(tmp_path / "model", checkpoints.oracle("kimi-k2").bfloat16, as_published))
    adapted = adapt_with_peft(Oracle(oracle.model).float32, {"target_modules": r".*\.self_attn\.\w+_proj\w*"})
    adapted.save_pretrained(tmp_path / "attention")
    daemon = start(serve, oracle.model, **{"adapter.attention.path": keep_routes(tmp_path / "attention")})
    check_all(judge(oracle, tmp_path, ask_each(daemon, [None, "attention"], [REQUESTS[2][0]], 4)), "cpu")


def test_an_mtp_layer_is_left_unloaded(checkpoints: Checkpoints, serve: Serve, tmp_path: Path) -> None:
    def add_mtp_layer(tensors: Tensors) -> None:
        tensors |= {name.replace(".1.", ".2.", 1): tensors[name] for name in tensors if ".layers.1." in name}
        for name in ("eh_proj", "embed_tokens", "shared_head.head"):
            tensors[f"model.layers.2.{name}.weight"] = tensors["lm_head.weight"]

    model = write_latent(tmp_path / "model", MODELS["v3"], add_mtp_layer)
    daemon, without = start(serve, model), start(serve, checkpoints.model("v3"))
    assert ask(daemon, *REQUESTS[2]) == ask(without, *REQUESTS[2])
    assert daemon.status()["ranks"][0]["weight_bytes"] == without.status()["ranks"][0]["weight_bytes"]
    assert "model.layers.2." in refusal(reconfigured(tmp_path / "denied", model, num_nextn_predict_layers=0))


# No size of the model is a multiple of FP8's blocks but those of the heads, and kv_a_proj_with_mqa starts inside one.
PUBLISHED = [("v3", "fp8"), ("v3", "fp8-ue8m0"), ("v3", "nvfp4"), ("kimi-k2", "int4")]
QUANTIZED = [(PUBLISHED[0], WORLDS[1]), (PUBLISHED[2], WORLDS[0]), (PUBLISHED[3], WORLDS[0])]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "world"),
    cases(QUANTIZED, [*PUBLISHED, ("v2-lite", "fp8"), ("glm", "fp8"), ("glm", "awq")]),
    ids=lambda value: str(value) if isinstance(value, Layout) else "-".join(value),
)
def test_quantized_formats(
    kind: tuple[str, str], world: Layout, checkpoints: Checkpoints, serve: Serve, backend: str, tmp_path: Path
) -> None:
    """kv_b_proj is held dequantized, so its input is never quantized. Kimi's int4 is published only within K2.5."""
    written = checkpoints.quantized(*kind)
    model = as_kimi_k25(tmp_path / "model", written.model) if kind[0] == "kimi-k2" else written.model
    daemon, dequantized = start(serve, model, world), checkpoints.for_transformers(written.dequantized)
    if not FORMATS[kind[1]].inputs:
        Oracle(dequantized).compare(examine(daemon)).check(backend)
        return
    stored = [module for module in written.modules if not module.endswith("kv_b_proj")]
    oracle = fp8.Fp8Oracle(dequantized, stored=stored, in_blocks=True, shares=check(model, world.settings).ranges)
    assert not oracle.compare(examine(daemon)).faults(float32=False)
    if backend == "cpu":
        assert not fp8.faults(oracle.compare(fp8.score_short_prompts(daemon, vocabularies.TOKENS)), backend)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "world"), cases([("glm", WORLDS[0])], ["glm", "v2-lite"]), ids=str)
def test_fp8_at_load(name: str, world: Layout, checkpoints: Checkpoints, serve: Serve, backend: str) -> None:
    """It leaves kv_b_proj as it is."""

    class Rounded(fp8.Fp8Oracle):
        def _load(self, dtype: str) -> Any:
            model = super()._load(dtype)
            for path, module in model.named_modules():
                if path.endswith(("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa")):
                    weight = fp8.fake_quantize_rows(module.weight.float()).to(module.weight.dtype)
                    module.forward = functools.partial(fp8.multiply, module, weight, [])
            return model

    settings = {"model.quantization": "fp8"}
    model = checkpoints.model(name)
    oracle = Rounded(model, weights=True, shares=check(model, world.settings | settings).ranges)
    daemon = start(serve, model, world, **settings)
    answers = fp8.score_short_prompts(daemon, vocabularies.TOKENS) if backend == "cpu" else examine(daemon)
    assert not fp8.faults(oracle.compare(answers), backend)


ATTENTION = r".*\.self_attn\.\w+_proj\w*"
ADAPTERS: dict[str, Options] = {
    "all-linear": {"r": 12, "target_modules": "all-linear"},
    "dora": {"r": 5, "use_dora": True, "target_modules": ATTENTION},
    "kv-up": {"r": 40, "target_modules": ["kv_b_proj"], "use_rslora": True},
    "kv-down": {"target_modules": ["kv_a_proj_with_mqa"]},
}


def with_adapters(folder: Path) -> dict[str, object]:
    return {f"adapter.{kind}.path": folder / kind for kind in ADAPTERS} | {"lora.memory_mb": 32}


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "world"), cases([("glm", WORLDS[0]), ("v2-lite", WORLDS[2])], list(CONFIGS)), ids=str)
def test_adapters_match_peft(name: str, world: Layout, checkpoints: Checkpoints, serve: Serve, backend: str) -> None:
    """All in one batch with the base. A GPU also gets chunks so long that it merges the adapters into kv_b_proj."""
    folder, oracle = checkpoints.adapters(name), checkpoints.oracle(name)
    prompts = random_prompts([3, 40, *([600] if backend == "cuda" else [])], vocabularies.TOKENS)
    settings = with_adapters(folder) | {"scheduler.max_batch_tokens": 1024 if backend == "cuda" else 64}
    daemon = start(serve, checkpoints.model(name), world, **settings)
    groups = ask_each(daemon, [None, *ADAPTERS], prompts, 5)
    groups["alone"] = [("dora", ask(daemon, prompts[1], 12, model="dora"))]
    daemon.stop()
    check_all(judge(oracle, folder, groups), backend)
    for kind in ADAPTERS:
        assert times_the_tolerance(oracle.compare([answer for _, answer in groups[kind]])) > MARGIN, kind


@pytest.mark.gpu
def test_adapters_on_a_quantized_base(checkpoints: Checkpoints, serve: Serve, backend: str) -> None:
    """DoRA's norms are those of the dequantized matrices."""
    written, folder = checkpoints.quantized("glm", "awq"), checkpoints.adapters("glm")
    daemon = start(serve, written.model, **with_adapters(folder))
    groups = ask_each(daemon, ["dora"], [REQUESTS[3][0]], 5)
    check_all(judge(Oracle(written.dequantized), folder, groups), backend)


def within_heads(ending: str, how: Callable[[np.ndarray], np.ndarray]) -> Edit:
    """`how` takes [heads, rows, columns]."""
    return change(ending, lambda rows: how(rows.reshape(5, -1, rows.shape[1])).reshape(rows.shape))


def shrink_before_norm(module: str, rows: int) -> Edit:
    """To the norm, an epsilon of 1e-5 is the same as an input that is so much smaller."""
    return change(module, lambda weight: np.concatenate([weight[:rows] / np.sqrt(10), weight[rows:]]))


# What an engine with one mistake would compute: the model, then a change to its config.json or to its tensors.
PLANTS: dict[str, tuple[str, Config, Edit | None]] = {
    "the rope pairs halves": ("v3", {"rope_interleave": False}, None),
    "yarn leaves the scores alone": ("v3", {"rope_scaling": YARN | {"mscale": 1e-9, "mscale_all_dim": 1e-9}}, None),
    "yarn also scales the rope": ("v3", {"rope_scaling": YARN | {"attention_factor": 1.369}}, None),
    "scores scaled for the cached width": (
        "glm",
        {},
        change("q_b_proj.weight", lambda rows: rows * (256 / 576) ** 0.5),
    ),
    "rms_norm_eps in the latent's norm": ("glm", {}, shrink_before_norm("kv_a_proj_with_mqa.weight", 512)),
    "rms_norm_eps in the queries' norm": ("glm", {}, shrink_before_norm("q_a_proj.weight", 192)),
    "no gains in the latent's norm": ("glm", {}, change("kv_a_layernorm.weight", np.ones_like)),
    "the rope's part first": ("glm", {}, within_heads("q_b_proj.weight", lambda heads: np.roll(heads, 64, 1))),
    "values before keys": ("v3", {}, within_heads("kv_b_proj.weight", lambda heads: np.roll(heads, 128, 1))),
    "one group too few": ("v2", {"topk_group": 1}, None),
}


@pytest.mark.parametrize("plant", PLANTS)
def test_planted_mistake_is_caught(plant: str, checkpoints: Checkpoints, serve: Serve, tmp_path: Path) -> None:
    """Even by the bounds for bfloat16."""
    name, changes, edit = PLANTS[plant]
    model = write_latent(tmp_path, MODELS[name] | changes, edit) if edit else None
    model = model or reconfigured(tmp_path / "model", checkpoints.model(name), **changes)
    comparison = checkpoints.oracle(name).compare([ask(start(serve, model), REQUESTS[3][0], 1)])
    print(comparison)
    assert "the mean error of prompt tokens is too large" in comparison.faults(float32=False)


def write_hollow(folder: Path, config: Config, changes: Config) -> Path:
    """Its tensors are a hole in a sparse file, and have the shapes of `config` without the changes."""
    path = folder / "model.safetensors"
    tensor_bytes = write_safetensors(path, tensor_shapes(config), "bf16", lambda _: np.empty(0))
    os.truncate(path, path.stat().st_size + tensor_bytes)
    vocabularies.write_tokenizer(folder, vocabularies.byte_level())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


REFUSALS: list[tuple[str, Config, str]] = [
    ("v2", {"norm_topk_prob": True}, "norm_topk_prob is true, but only false is supported"),
    ("v2", {"topk_method": "noaux_tc"}, "only greedy and group_limited_greedy are supported"),
    ("v2", {"n_group": None}, "needs n_group and topk_group"),
    ("v2", {"num_experts_per_tok": None}, "num_experts_per_tok is missing"),
    ("v2-lite", {"attention_bias": True}, "attention_bias is true, which is supported only with a q_lora_rank"),
    ("v3", {"scoring_func": "softmax"}, '"softmax", but only sigmoid is supported'),
    ("v3", {"topk_method": "greedy"}, '"greedy", but only noaux_tc is supported'),
    ("v3", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
    ("v3", {"head_dim": 192}, "qk_rope_head_dim is 64, but head_dim, which means the same, is 192"),
    ("v3", {"qk_rope_head_dim": 63}, "qk_rope_head_dim is 63, but must be even"),
    ("v3", {"q_lora_rank": None}, "self_attn.q_"),
    ("v3", {"v_head_dim": 64}, "kv_b_proj"),
    ("v3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ("v3", {"rope_scaling": YARN | {"factor": None}}, "needs the rope's factor beside its mscale_all_dim"),
    ("glm", {"mlp_layer_types": ["dense"]}, "must name dense or sparse for each of the 2 layers"),
    ("glm", {"mlp_layer_types": ["sparse", "sparse"]}, "model.layers.0.mlp."),
    ("v3", {"model_type": "kimi_k25", "architectures": []}, "text_config is missing"),
]


@pytest.mark.parametrize(("name", "changes", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_a_key_is_refused_by_name(name: str, changes: Config, message: str, tmp_path: Path) -> None:
    assert message in refusal(write_hollow(tmp_path, MODELS[name], changes))


def test_sizes_and_settings_without_a_kernel_are_refused(tmp_path: Path) -> None:
    assert "kv_lora_rank 1024" in refusal(write_hollow(tmp_path, MODELS["v3"] | {"kv_lora_rank": 1024}, {}))
    model = write_hollow(tmp_path, MODELS["glm-small"], {})
    assert "the CUDA backend takes 512, 64" in refusal(model, {"world.backend": "cuda"})
    assert "model.kv_dtype" in refusal(model, {"model.kv_dtype": "fp8"})
    assert "only 5 query heads" in refusal(model, {"world.tensor_parallel": 6})
