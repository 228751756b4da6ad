"""Any family can be a small model that drafts. A model that drafts for itself is always right, so every draft that
is rejected here is a fault: in the drafter's positions, its KV cache, its buffers or its noise."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import pytest

from tests.e2e.test_architectures import MODELS
from tests.fixtures.architectures import write_architecture
from tests.fixtures.hybrids import write_hybrid
from tests.support.daemon import Daemon
from tests.support.drafting import OFF, TARGETS, counted, same_choices
from tests.support.layouts import Layout
from tests.support.oracle import random_prompts

FP8 = {"model.quantization": "fp8", "model.kv_dtype": "fp8"}
# Gemma 4's small models have inputs for each layer, windows and shared KV. GPT-J's layers are parallel.
CASES = [("gemma4_e", Layout(2, 1), {}), ("gptj", Layout(1, 2), {})]
CASES += [("gpt2", Layout(3, 1), {}), ("gemma4_moe", Layout(2, 2), {}), ("deepseek_v3", Layout(2, 1), {})]
CASES += [("granite", Layout(1, 1), {}), ("windows", Layout(1, 1), {}), ("qwen3_vl", Layout(1, 1), FP8)]
CASES += [("qwen3_5", Layout(1, 1), {}), ("qwen3_next", Layout(3, 1), {}), ("qwen3_5_moe", Layout(1, 2), {})]


def write_model(folder: Path, name: str) -> Path:
    if name in MODELS:
        return write_architecture(folder, MODELS[name])
    return TARGETS[name](folder, None) if name in TARGETS else write_hybrid(folder, name)


@pytest.mark.parametrize(("name", "layout", "more"), CASES, ids=str)
def test_a_model_accepts_all_of_its_own_drafts(
    name: str, layout: Layout, more: dict[str, str], serve: Callable[..., Daemon], tmp_path: Path
) -> None:
    model = write_model(tmp_path, name)
    settings = {"scheduler.max_sequences": 4, "scheduler.max_batch_tokens": 40, **more, **layout.settings}
    drafter = {"model.drafter": model, "scheduler.speculation": "drafter"}
    drafting, plain = (serve(model, settings | own, world=layout.ranks) for own in (drafter, OFF))
    for temperature in (0, 0.8):
        with counted(drafting) as rise:
            same_choices(drafting, plain, random_prompts([70, 9], 200), max_tokens=30, temperature=temperature, top_k=9)
        assert rise["accepted_tokens"] == rise["drafted_tokens"] >= 36
