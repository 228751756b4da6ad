"""Intel's auto-round as an outside reader and writer of GPTQ's layout, and a writer of AWQ's."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from tests.e2e.test_quantized_fixtures import SHAPE, assert_reads_alike, decompress, load, named, write
from tests.fixtures.checkpoints import write_checkpoint
from tests.fixtures.fp8 import Matrices, write_widened
from tests.support.daemon import Daemon
from tests.support.fp8 import score_short_prompts
from tests.support.oracle import Oracle

# Given g_idx, its layers fail on a matrix that has more outputs than inputs.
NEVER_WIDENING = SHAPE | {"intermediate_size": 256, "vocab_size": 512}


def read_gptq(tensors: Matrices, module: str, *, less_one: bool) -> Any:
    """It has one layer for zeros that are stored less one, and another for those that are stored as they are."""
    import torch
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    inputs, (groups, outputs) = len(tensors[f"{module}.g_idx"]), tensors[f"{module}.scales"].shape
    bits = 32 * len(tensors[f"{module}.qweight"]) // inputs
    reader = qlinear_torch_zp if less_one else qlinear_torch
    layer = reader.QuantLinear(bits, inputs // groups, inputs, outputs, bias=False, g_idx=True)
    layer.load_state_dict({key: tensors[f"{module}.{key}"] for key in layer.state_dict()})
    return layer.float()(torch.eye(inputs)).T.contiguous()


@pytest.mark.parametrize("name", [name for name in named("gptq") if "-zeros-" not in name])
def test_it_reads_the_fixtures(name: str, tmp_path: Path) -> None:
    """It knows neither of GPTQModel's ways to store a zero point of 0."""
    written = write(tmp_path, name, NEVER_WIDENING)
    tensors, less_one = load(written.model), name not in ("gptq-v2", "gptq-sym-mislabelled")
    assert_reads_alike(written, lambda module: read_gptq(tensors, module, less_one=less_one))


@pytest.mark.parametrize(("method", "symmetric"), [("gptq", True), ("gptq", False), ("awq", False)])
def test_what_it_writes_is_served(method: str, symmetric: bool, serve: Callable[..., Daemon], tmp_path: Path) -> None:
    from auto_round import AutoRound
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    source = write_checkpoint(tmp_path / "source", overrides=NEVER_WIDENING)
    tool = AutoRound(str(source), scheme="W4A16", sym=symmetric, iters=0, disable_opt_rtn=True, device_map="cpu")
    tool.quantize_and_save(str(tmp_path / "saved"), format=f"auto_{method}")
    (model,) = (tmp_path / "saved").iterdir()
    tensors = load(model)
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    assert len(modules) == 7
    if method == "gptq":
        matrices = {key: read_gptq(tensors, key, less_one=True) for key in modules}
    else:
        converter = AutoAWQConverter.from_pretrained(str(model))
        tensors, config = converter.process(tensors), converter.update_config(None)
        matrices = {key: decompress(tensors, key, config) for key in modules}
    answers = score_short_prompts(serve(model, world=2), NEVER_WIDENING["vocab_size"])
    Oracle(write_widened(tmp_path / "wide", source, matrices)).compare(answers).check("cpu")
