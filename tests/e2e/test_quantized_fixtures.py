"""The quantized fixtures mean to each format's own library what they say they mean. No daemon runs here.

No library in this environment reads GPTQ. `tests/quantizers` has one that does.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from tests.fixtures.checkpoints import write_checkpoint
from tests.fixtures.fp8 import WEIGHTS_FILE, Matrices
from tests.fixtures.quantized import SCHEMES, Quantized, write_quantized

# Groups divide the inputs. The rows of k and v end inside one of FP8's blocks, and so do the MLP's rows and columns.
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "num_key_value_heads": 1}
PARTIAL_BLOCKS = SHAPE | {"intermediate_size": 208}
WHOLE_BLOCKS = SHAPE | {"num_key_value_heads": 2}


def named(*prefixes: str) -> list[str]:
    return [name for name in SCHEMES if name.startswith(prefixes)]


def load(folder: Path) -> Matrices:
    from safetensors.torch import load_file

    return load_file(folder / WEIGHTS_FILE)


def settings_of(written: Quantized) -> dict[str, Any]:
    return json.loads((written.model / "config.json").read_text())["quantization_config"]


def write(folder: Path, name: str, shape: dict[str, int]) -> Quantized:
    return write_quantized(folder, write_checkpoint(folder / "source", overrides=shape), SCHEMES[name])


def assert_reads_alike(written: Quantized, read: Callable[[str], Any], tolerance: float = 0) -> None:
    """The weights must also be near their source's, or a model made of them would show little."""
    claimed, source = load(written.dequantized), load(written.model.with_name("source"))
    assert len(written.modules) >= 7
    for module in written.modules:
        weight, original = claimed[f"{module}.weight"], source[f"{module}.weight"].float()
        np.testing.assert_allclose(read(module), weight, rtol=tolerance, atol=0, err_msg=module)
        assert (weight - original).norm() < 0.3 * original.norm()


def decompress(tensors: Matrices, module: str, config: Any) -> Any:
    """By compressed-tensors. It computes in the type of the scales, so they are widened first."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import dequantize
    from compressed_tensors.utils.match import match_name

    (scheme,) = [
        group
        for group in config.config_groups.values()
        if any(target == "Linear" or match_name(module, target) for target in group.targets)
    ]
    own = {name.rpartition(".")[2]: value for name, value in tensors.items() if name.startswith(f"{module}.")}
    if own["weight_scale"].is_floating_point():
        own["weight_scale"] = own["weight_scale"].float()
    compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
    weight = compressor.decompress(own, scheme)["weight"]
    if "weight_global_scale" not in own:
        return weight.float()
    # NVFP4's decompressor always gives bfloat16. Its two steps give float32 too.
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    values = unpack_fp4_from_uint8(own["weight_packed"], *weight.shape).float()
    exact = dequantize(values, own["weight_scale"], args=scheme.weights, global_scale=own["weight_global_scale"])
    np.testing.assert_allclose(weight.float(), exact, rtol=2**-7)
    return exact


@pytest.mark.parametrize("name", [name for name in named("ct-") if name != "ct-int4-actorder"])
def test_compressed_tensors_decompresses_them(name: str, tmp_path: Path) -> None:
    """It no longer reads the scattered groups that it once wrote."""
    from compressed_tensors.quantization import QuantizationConfig

    written = write(tmp_path, name, PARTIAL_BLOCKS if "fp8" in name else SHAPE)
    settings = {key: value for key, value in settings_of(written).items() if not key.endswith("_config")}
    tensors, config = load(written.model), QuantizationConfig(**settings)
    assert_reads_alike(written, lambda module: decompress(tensors, module, config), 1e-6 if "nvfp4" in name else 0)


@pytest.mark.parametrize("name", named("awq", "modelopt"))
def test_compressed_tensors_converts_them(name: str, tmp_path: Path) -> None:
    """Its converters find their settings in the folder, so those are checked too."""
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
    from compressed_tensors.entrypoints.convert.converters.modelopt import ModelOptConverter

    written = write(tmp_path, name, SHAPE)
    converter = (AutoAWQConverter if name.startswith("awq") else ModelOptConverter).from_pretrained(str(written.model))
    tensors, config = converter.process(load(written.model)), converter.update_config(None)
    assert_reads_alike(written, lambda module: decompress(tensors, module, config), 0 if "awq" in name else 1e-6)


@pytest.mark.parametrize("name", named("fp8-blocks"))
def test_transformers_dequantizes_whole_blocks(name: str, tmp_path: Path) -> None:
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    written = write(tmp_path, name, WHOLE_BLOCKS)
    tensors = load(written.model)

    def read(module: str) -> Any:
        stored = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale_inv"]
        return Fp8Dequantize(None)._dequantize_one(*stored, torch.float32)

    assert_reads_alike(written, read)


def test_compressed_tensors_dequantizes_partial_blocks(tmp_path: Path) -> None:
    """transformers infers a block's size from the number of scales, which is wrong for these."""
    import torch
    from compressed_tensors.entrypoints.convert.converters.fp8block_dequantizer import FP8BlockDequantizer

    written = write(tmp_path, "fp8-blocks-bf16", PARTIAL_BLOCKS)
    tensors = FP8BlockDequantizer.from_pretrained(written.model, dtype=torch.float32).validate(load(written.model))
    assert_reads_alike(written, lambda module: tensors[f"{module}.weight"])


def test_transformers_dequantizes_mxfp4(tmp_path: Path) -> None:
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = write_checkpoint(tmp_path / "source", "gpt_oss", {"num_hidden_layers": 1})
    written = write_quantized(tmp_path, source, SCHEMES["mxfp4"])
    tensors, claimed = load(written.model), load(written.dequantized)
    assert len(written.modules) == 2
    for module in written.modules:
        read = convert_moe_packed_tensors(tensors[f"{module}_blocks"], tensors[f"{module}_scales"], dtype=torch.float32)
        np.testing.assert_array_equal(read, claimed[module])
        assert len(tensors[f"{module}_scales"].unique()) > 2
