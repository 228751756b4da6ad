"""LoRA and DoRA on quantized bases, against PEFT on the dequantized weights."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

from tests.fixtures.adapters import save_with_peft
from tests.fixtures.checkpoints import write_checkpoint
from tests.fixtures.expert_adapters import STACKS, keep_routes
from tests.fixtures.quantized import SCHEMES, write_quantized
from tests.fixtures.vocabularies import TOKENS
from tests.support.adapters import MARGIN, Serve, ask_each, check_all, judge, times_the_tolerance
from tests.support.daemon import LONG
from tests.support.fp8 import Fp8Oracle, faults, score_short_prompts
from tests.support.oracle import Oracle, ask, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SHAPE = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 384, "num_hidden_layers": 1}
OFTEN = [("llama", "gptq-desc-act", 2), ("gpt_oss", "mxfp4", 1)]
# One for each format in memory.
ON_GPU = [
    *OFTEN,
    ("llama", "awq", 1),
    ("llama", "ct-int8", 1),
    ("llama", "ct-fp8-blocks-weight-only", 1),
    ("llama", "modelopt-nvfp4", 1),
    ("qwen3_moe", "ct-int4", 3),
]
EVERY_SCHEME = [
    (family, name, 2)
    for name, scheme in SCHEMES.items()
    for family in ("llama", "qwen3_moe")
    if not scheme.inputs and name != "mxfp4"
]


def cases() -> list[Any]:
    seldom = [] if LONG else [pytest.mark.gpu_only]
    on_gpu = [pytest.param(*case, marks=[pytest.mark.gpu, *([] if case in OFTEN else seldom)]) for case in ON_GPU]
    return on_gpu + [case for case in EVERY_SCHEME if LONG and case not in ON_GPU]


@pytest.mark.parametrize(("family", "scheme", "world"), cases())
def test_adapters_match_peft(family: str, scheme: str, world: int, serve: Serve, backend: str, tmp_path: Path) -> None:
    written = write_quantized(tmp_path, write_checkpoint(tmp_path / "source", family, SHAPE), SCHEMES[scheme])
    attention = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    kinds = (
        {"lora": {"r": 5}, "dora": {"use_dora": True}}
        if family == "llama"
        else {"lora": STACKS | attention, "dora": attention | {"use_dora": True}}
    )
    for seed, (kind, options) in enumerate(kinds.items()):
        save_with_peft(tmp_path / kind, written.dequantized, options, seed=seed)
        if family != "llama":
            keep_routes(tmp_path / kind, 0.12 if family == "gpt_oss" else 1)
    settings = {f"adapter.{kind}.path": tmp_path / kind for kind in kinds} | {"lora.memory_mb": 16}
    daemon = serve(written.model, settings, world=world)

    # A GPU has other kernels for a lone row, for a few, for dozens and for hundreds.
    prompts = random_prompts((3, 40, 150) if backend == "cpu" else (3, 12, 40, 300), TOKENS)
    groups = ask_each(daemon, [None, *kinds], prompts[:2], 6)
    for kind in kinds:
        groups[kind] += [(kind, ask(daemon, prompt, 4, model=kind)) for prompt in prompts]
    daemon.stop()
    oracle = Oracle(written.dequantized)
    check_all(judge(oracle, tmp_path, groups), backend)
    assert all(times_the_tolerance(oracle.compare([groups[kind][1][1]])) >= MARGIN for kind in kinds)


def test_adapter_reads_the_values_where_the_base_reads_blocks_of_fp8(
    serve: Serve, backend: str, tmp_path: Path
) -> None:
    written = write_quantized(tmp_path, write_checkpoint(tmp_path / "source", overrides=SHAPE), SCHEMES["fp8-blocks"])
    adapter = save_with_peft(tmp_path / "dora", written.dequantized, {"use_dora": True})
    answers = score_short_prompts(serve(written.model, {"adapter.a.path": adapter}), TOKENS, "a")
    oracle = Fp8Oracle(written.dequantized, stored=written.modules, in_blocks=True)
    assert not faults(oracle.compare(answers, adapter), backend)
