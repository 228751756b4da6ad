"""The families of test_hybrids.py in the quantized forms that are published, against transformers, which is given the
dequantized weights. LOCKSTEP_LONG=1 runs each form on every world."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from tests.e2e.test_check import check
from tests.e2e.test_fp8 import SMALL_BATCHES, VOCAB_SIZE
from tests.e2e.test_hybrids import ADAPTERS, DORA_BESIDE_EXPERTS, PROMPTS
from tests.e2e.test_quantized import (
    AT_LOAD,
    Case,
    ask_a_few,
    check_on_a_gpu,
    check_on_the_cpu,
    few,
    from_the_next_block,
)
from tests.fixtures.adapters import save_with_peft
from tests.fixtures.checkpoints import Config, Tensors
from tests.fixtures.fp8 import Matrices, rewrite, vary_rows
from tests.fixtures.hybrids import write_hybrid
from tests.fixtures.packing import modelopt_fp8, modelopt_nvfp4
from tests.fixtures.quantized import PROJECTION, SCHEMES, Quantized, Scheme, write_quantized
from tests.support.adapters import ask_each, check_all, judge
from tests.support.daemon import LONG, Daemon
from tests.support.fp8 import Fp8Oracle, fake_quantize_rows, faults
from tests.support.oracle import Oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

Serve = Callable[..., Daemon]

# Patterns for modules' names. DeltaNet's b and a, and a shared expert's gate, are not among LARGE.
IMAGES = r"vis(ual|ion)"
LARGE = r"(_proj|in_proj_(qkv|z|qkvz)|per_layer_input_gate|per_layer_projection)$"
EVERY_LINEAR = LARGE + r"|(in_proj_(b|a|ba)|shared_expert_gate|per_layer_model_projection|router\.proj)$"


def on(name: str, pattern: str) -> Scheme:
    return replace(SCHEMES[name], packers={IMAGES: None, pattern: SCHEMES[name].packers[PROJECTION]})


FORMS = {
    "fp8-blocks": on("fp8-blocks-bf16", LARGE),
    "gptq": on("gptq-sym-mislabelled", LARGE),
    "int4": on("ct-int4-32", LARGE),
    "int4-everywhere": on("ct-int4-zeros", EVERY_LINEAR),
    "awq": on("awq-32", LARGE),
    # NVIDIA's. Its Gemma has only the experts in NVFP4, or else only the MLPs.
    "mixed": replace(
        SCHEMES["modelopt-mixed"],
        packers={IMAGES: None, rf"attn\.\w*{LARGE}": modelopt_fp8, f"{LARGE}|^lm_head$": modelopt_nvfp4},
    ),
    "nvfp4-mlps": on("modelopt-nvfp4", r"mlp\.\w+_proj$"),
    "nvfp4-experts": on("modelopt-nvfp4", r"experts\.\d+\.\w+_proj$"),
}

SIZES: Config = {"vocab_size": VOCAB_SIZE}
WIDE: Config = SIZES | {"hidden_size": 256}
QWEN_EXPERTS: Config = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
MODELS: dict[str, tuple[str, Config]] = {
    "qwen3_5": ("qwen3_5", WIDE),
    "qwen3_5_moe": ("qwen3_5_moe", WIDE | QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", WIDE | QWEN_EXPERTS),
    # In FP8 by rows, a shared expert's input has a scale for each row, or when it is folded in, for each 128 columns.
    "qwen3_5_moe-narrow": ("qwen3_5_moe", SIZES),
    "gemma4": ("gemma4_text", WIDE),
    "gemma4_unified": ("gemma4_unified", WIDE),
    "gemma4_moe": ("gemma4_moe", WIDE),
    "gemma4_e": ("gemma4_e", WIDE | {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 64}),
}

# The CPU's prompts are short, and must still span several steps.
SHORT_CHUNKS = {"scheduler.max_sequences": 8, "scheduler.max_batch_tokens": 11}

ALWAYS = [Case("fp8-blocks", "qwen3_next", 3), Case("mixed", "qwen3_5_moe", 1), Case("int4-everywhere", "gemma4_e", 2)]
ALSO_ON_A_GPU = [
    Case("fp8-blocks", "qwen3_5_moe", 1),
    Case("gptq", "qwen3_5", 1),
    Case("nvfp4-experts", "gemma4_moe", 1),
    Case(AT_LOAD, "qwen3_5_moe-narrow", 1),
    Case(AT_LOAD, "gemma4_e", 1),
]
PUBLISHED = [
    *((form, model) for form in ("fp8-blocks", "gptq", "mixed") for model in ("qwen3_5", "qwen3_5_moe")),
    *((form, "qwen3_next") for form in ("fp8-blocks", "gptq", "awq", "int4-everywhere")),
    *(("int4", model) for model in ("gemma4", "gemma4_unified", "gemma4_moe", "gemma4_e")),
    ("nvfp4-mlps", "gemma4"),
    ("nvfp4-experts", "gemma4_moe"),
    *((AT_LOAD, model) for model in ("qwen3_5", "qwen3_5_moe-narrow", "gemma4", "gemma4_moe")),
]
MATRIX = [
    *(Case(*pair, world) for pair in PUBLISHED for world in (1, 2, 3, 4)),
    *(Case(*pair, 2, stages=2) for pair in [*PUBLISHED, (AT_LOAD, "gemma4_e")]),
    *(Case(form, "qwen3_5_moe", 2, dealt=1) for form in ("fp8-blocks", "gptq", "mixed")),
]


def cases() -> Iterable[Any]:
    for case in dict.fromkeys(ALWAYS + ALSO_ON_A_GPU + (MATRIX if LONG else [])):
        is_only_for_gpus = case in ALSO_ON_A_GPU and not LONG
        yield pytest.param(case, id=str(case), marks=[pytest.mark.gpu_only] if is_only_for_gpus else [])


def split_experts(tensors: Matrices) -> None:
    """Quantizers give each expert its own modules."""
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        stem = name.removesuffix("gate_up_proj")
        for expert, (widen, down) in enumerate(zip(tensors.pop(name), tensors.pop(f"{stem}down_proj"), strict=True)):
            for part, values in zip(("gate", "up", "down"), (*widen.chunk(2), down), strict=True):
                tensors[f"{stem}{expert}.{part}_proj.weight"] = values.clone()


def fuse_experts(tensors: Matrices) -> None:
    """The one form in which transformers loads those of every family."""
    import torch

    for stem in [
        name.removesuffix("0.up_proj.weight") for name in tensors if name.endswith("experts.0.up_proj.weight")
    ]:
        count = sum(name.startswith(stem) for name in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{stem}gate_up_proj": torch.cat([gate, up], 1), f"{stem}down_proj": down}


def vary_all_rows(tensors: Tensors) -> None:
    vary_rows(
        {
            f"{name}_proj.weight": tensors[name]
            for name in tensors
            if re.search(LARGE, name.removesuffix(".weight")) and tensors[name].ndim == 2
        }
    )


class Checkpoints:
    """Writes each on first use."""

    def __init__(self, folders: pytest.TempPathFactory) -> None:
        self.folders = folders
        self.source, self.quantized = functools.cache(self._source), functools.cache(self._quantized)

    def _source(self, model: str) -> Path:
        folder = self.folders.mktemp(model)
        return rewrite(folder / "split", write_hybrid(folder / "saved", *MODELS[model], vary_all_rows), split_experts)

    def _quantized(self, form: str, model: str) -> Quantized:
        folder, source, rounded = self.folders.mktemp(form), self.source(model), {}

        def round_rows(tensors: Matrices) -> None:
            for module in (name.removesuffix(".weight") for name in tensors):
                if re.search(LARGE, module) and not re.search(IMAGES, module):
                    tensors[f"{module}.weight"] = fake_quantize_rows(tensors[f"{module}.weight"].float())
                    rounded[module] = "float8_e4m3fn"

        if form == AT_LOAD:
            written = Quantized(source, rewrite(folder / "rounded", source, round_rows), rounded)
        else:
            written = write_quantized(folder, source, FORMS[form])
        return replace(written, dequantized=rewrite(folder / "fused", written.dequantized, fuse_experts))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory: pytest.TempPathFactory) -> Checkpoints:
    return Checkpoints(tmp_path_factory)


class HybridFp8Oracle(Fp8Oracle):
    def _cuts(self, name: str, columns: int, config: Any) -> list[int]:
        assert self.shares
        if name.endswith("out_proj"):
            return sorted(
                {share.start * config.linear_value_head_dim for share in self.shares("recurrent value heads")}
            )
        is_beside_experts = name.endswith("mlp.down_proj") and getattr(config, "enable_moe_block", False)
        is_shared = is_beside_experts or name.endswith("shared_expert.down_proj")
        return super()._cuts("shared_experts.down_proj" if is_shared else name, columns, config)


def oracle_for(case: Case, written: Quantized) -> Oracle:
    inputs = "rows" if case.scheme == AT_LOAD else FORMS[case.scheme].inputs
    if not inputs:
        return Oracle(written.dequantized)
    stored = [module for module, codes in written.modules.items() if codes == "float8_e4m3fn"]
    shares = check(written.model, case.settings).ranges
    return HybridFp8Oracle(written.dequantized, stored=stored, in_blocks=inputs == "blocks", shares=shares)


@pytest.mark.gpu
@pytest.mark.parametrize("case", list(cases()))
def test_matches_transformers(case: Case, checkpoints: Checkpoints, serve: Serve, backend: str) -> None:
    written = checkpoints.quantized(case.scheme, case.model)
    steps = SHORT_CHUNKS if backend == "cpu" else SMALL_BATCHES
    daemon = serve(written.model, steps | case.settings, world=case.world)
    if backend == "cpu":
        check_on_the_cpu(daemon, oracle_for(case, written))
    else:
        check_on_a_gpu(daemon, Oracle(written.dequantized), oracle_for(case, written))


ADAPTED = {"qwen3_next": "gptq", "qwen3_5_moe": "gptq", "gemma4_e": "int4-everywhere", "gemma4_moe": "int4"}


@pytest.mark.parametrize("model", few(ADAPTED, "gemma4_e"))
def test_adapters_match_peft(model: str, checkpoints: Checkpoints, serve: Serve, tmp_path: Path) -> None:
    written = checkpoints.quantized(ADAPTED[model], model)
    kinds = ADAPTERS | ({"dora": DORA_BESIDE_EXPERTS} if model == "qwen3_next" else {})
    paths = {
        f"adapter.{kind}.path": save_with_peft(tmp_path / kind, written.dequantized, kinds[kind]) for kind in kinds
    }
    groups = ask_each(serve(written.model, paths | {"lora.memory_mb": 32}, world=2), list(kinds), PROMPTS[:1], 4)
    check_all(judge(Oracle(written.dequantized), tmp_path, groups), "cpu")


def from_the_next_rows(scales: Any) -> Any:
    return scales.roll(1, 0)


# The one tensor that is wrong, and how.
PLANTS: dict[str, Callable[[Any], Any]] = {
    "model.layers.0.linear_attn.in_proj_qkvz.weight_scale_inv": from_the_next_rows,
    "model.layers.2.self_attn.q_proj.weight_scale_inv": from_the_next_rows,
    "model.layers.0.mlp.shared_expert.up_proj.weight_scale_inv": from_the_next_block,
}


@pytest.mark.parametrize("name", few(PLANTS, next(iter(PLANTS))))
def test_planted_mistake_is_caught(name: str, checkpoints: Checkpoints, serve: Serve, tmp_path: Path) -> None:
    """Even by the bounds of a GPU."""
    case = Case("fp8-blocks", "qwen3_next", 1)
    written = checkpoints.quantized(case.scheme, case.model)
    wrong = rewrite(tmp_path / "wrong", written.model, lambda all: all.update({name: PLANTS[name](all[name])}))
    assert faults(oracle_for(case, written).compare(ask_a_few(serve(wrong))), "cuda")
