"""Quantized checkpoints: how much memory they take, and how damaged or unknown ones are refused."""

from __future__ import annotations

import json
import math
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from tests.e2e.test_check import MIB, check, refusal
from tests.e2e.test_quantized import Checkpoints, checkpoints, few  # noqa: F401
from tests.fixtures.checkpoints import Config, write_checkpoint
from tests.fixtures.fp8 import WEIGHTS_FILE, Matrices, rewrite
from tests.fixtures.quantized import MODELOPT_FILE, SCHEMES, write_quantized
from tests.support.daemon import Daemon, is_sanitized
from tests.support.hub import REPOSITORY, Hub
from tests.support.oracle import ask

# ruff: noqa: F811 - the fixture `checkpoints` is imported

Serve = Callable[..., Daemon]

WIDE: Config = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
LARGE: dict[str, Config] = {
    "llama": WIDE | {"intermediate_size": 2048},
    "qwen3_moe": WIDE | {"moe_intermediate_size": 512, "num_experts": 4},
    "gpt_oss": WIDE | {"intermediate_size": 512, "num_local_experts": 4},
}
LAYERS = 16
SIZE_ALLOWANCE = 0.03
# Over what a rank holds of a model with one layer, for each byte of its share of the other layers.
PEAK_ALLOWANCE = 1.1
SMALL_BUFFERS = {"scheduler.max_sequences": 1, "scheduler.max_batch_tokens": 8, "model.max_context": 32}


def write_deep(folder: Path, shallow: Path) -> Path:
    """Repeats the one layer, which costs less than quantizing more."""

    def repeat(tensors: Matrices) -> None:
        for name in [name for name in tensors if ".layers.0." in name]:
            tensors.update({name.replace(".0.", f".{layer}.", 1): tensors[name].clone() for layer in range(1, LAYERS)})

    return rewrite(folder, shallow, repeat, num_hidden_layers=LAYERS)


def peaks_of_ranks(daemon: Daemon) -> list[int]:
    """The most that each has had resident, by the kernel's own count."""
    statuses = [Path(f"/proc/{rank.pid}/status").read_text() for rank in daemon.ranks()]
    return [int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) << 10 for status in statuses]


def family_for(name: str, family: str) -> str:
    return "gpt_oss" if name == "mxfp4" else family


# The exceptions of these name layers, which the repeated ones would not follow.
SIZED = [name for name in SCHEMES if name not in ("gptq-dynamic", "modelopt-mixed")]


@pytest.mark.parametrize("family", few(["llama", "qwen3_moe"], "qwen3_moe"))
@pytest.mark.parametrize("name", few(SIZED, "awq"))
def test_weights_take_what_they_do_on_disk(name: str, family: str, serve: Serve, tmp_path: Path) -> None:
    """Planned, for both backends; and measured, which shows that no rank holds a second copy or another's share."""
    family = family_for(name, family)
    source = write_checkpoint(tmp_path / "source", family, LARGE[family] | {"num_hidden_layers": 1})
    shallow = write_quantized(tmp_path, source, SCHEMES[name]).model
    deep = write_deep(tmp_path / "deep", shallow)
    shallow_bytes, deep_bytes = ((model / WEIGHTS_FILE).stat().st_size for model in (shallow, deep))
    for backend in ("cpu", "cuda"):
        (planned,) = check(deep, {"world.backend": backend}).sizes("weights")
        print(f"{backend}: {planned * MIB / deep_bytes:.2%} of {deep_bytes / MIB:.1f} MiB")
        assert planned * MIB == pytest.approx(deep_bytes, rel=SIZE_ALLOWANCE)
    if not is_sanitized():
        before, after = (max(peaks_of_ranks(serve(model, SMALL_BUFFERS, world=2))) for model in (shallow, deep))
        plans = [max(check(model, {"world.tensor_parallel": 2}).sizes("weights")) for model in (shallow, deep)]
        share = (plans[1] - plans[0]) * MIB
        # Over a half, since with desc_act each rank needs all the scales of a matrix whose inputs are cut.
        assert share < 0.55 * (deep_bytes - shallow_bytes)
        print(f"a rank's peak grows by {(after - before) / share:.1%} of its share")
        assert 0.9 * share < after - before < PEAK_ALLOWANCE * share


# These say nothing that the weights need.
UNUSED = ("input_scale", "input_global_scale", "weight_shape", "bias")


def is_needed(name: str, tensor: str) -> bool:
    settings = SCHEMES[name].settings
    if tensor.endswith(".qzeros"):
        return not settings.get("sym")
    return settings["desc_act"] if tensor.endswith(".g_idx") else not tensor.endswith(UNUSED)


def one_more_row(tensor: Any) -> Any:
    import torch

    return tensor.new_zeros(len(tensor) + 1, *tensor.shape[1:]) if tensor.dim() else torch.stack([tensor] * 3)


@pytest.mark.parametrize("name", few(SCHEMES, "awq", "gptq-desc-act", "fp8-blocks", "mxfp4", "ct-nvfp4"))
def test_each_damaged_tensor_is_refused_by_name(name: str, checkpoints: Checkpoints, tmp_path: Path) -> None:
    """From the headers alone, since `check` reads no weights. The module is the last expert's."""
    import torch
    from safetensors.torch import load_file

    written = checkpoints.quantized(name, family_for(name, "qwen3_moe"))
    module = max(module for module in written.modules if ".experts." in module)
    stored = load_file(written.model / WEIGHTS_FILE)
    names = [tensor for tensor in stored if tensor.startswith(module) and is_needed(name, tensor)]
    assert len(names) >= 2

    def refusal_with(tensor: str, value: Any) -> str:
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        rewrite(folder, written.model, lambda held: held.pop(tensor) if value is None else held.update({tensor: value}))
        message = refusal(folder)
        (folder / WEIGHTS_FILE).unlink()
        print(message)
        assert str(folder if value is None else folder / WEIGHTS_FILE) in message
        return message

    for tensor in names:
        assert re.search(rf"lack .*{re.escape(module)}", refusal_with(tensor, None))
        assert f"{tensor} has shape" in refusal_with(tensor, one_more_row(stored[tensor]))
        assert f"{tensor} is stored as I64" in refusal_with(
            tensor, torch.zeros(stored[tensor].shape, dtype=torch.int64)
        )


Q, EXPERTS = "model.layers.1.self_attn.q_proj", "model.layers.1.mlp.experts"
# The scheme, a tensor, and a value for its last element.
BAD_VALUES: dict[str, tuple[str, str, float]] = {
    "group past the last": ("gptq-desc-act", f"{Q}.g_idx", 8),
    "negative group": ("gptq-desc-act", f"{Q}.g_idx", -1),
    "infinite scale": ("awq", f"{EXPERTS}.4.down_proj.scales", math.inf),
    "block scale that is no number": ("fp8-blocks", f"{Q}.weight_scale_inv", math.nan),
    "exponent that is no number": ("mxfp4", f"{EXPERTS}.down_proj_scales", 255),
    "e4m3 scale that is no number": ("modelopt-nvfp4", f"{Q}.weight_scale", math.nan),
    "divisor of zero": ("ct-nvfp4", f"{Q}.weight_global_scale", 0),
    "bias that the model lacks": ("gptq-old", f"{Q}.bias", 1),
}


@pytest.mark.parametrize("case", few(BAD_VALUES, "group past the last", "infinite scale", "exponent that is no number"))
def test_bad_value_is_refused_at_the_start(case: str, checkpoints: Checkpoints, tmp_path: Path) -> None:
    name, tensor, value = BAD_VALUES[case]

    def edit(tensors: Matrices) -> None:
        tensors[tensor].view(-1)[-1] = value

    model = rewrite(tmp_path / "bad", checkpoints.quantized(name, family_for(name, "qwen3_moe")).model, edit)
    assert f"{model / WEIGHTS_FILE}: {tensor}" in Daemon(model).refusal()


def changed(name: str, **changes: object) -> Config:
    return SCHEMES[name].settings | changes


def with_weights(name: str, **changes: object) -> Config:
    group = SCHEMES[name].settings["config_groups"]["group_0"]
    return changed(name, config_groups={"group_0": group | {"weights": group["weights"] | changes}})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, '"bitsandbytes"'),
        ({"quant_method": "fbgemm_fp8"}, '"fbgemm_fp8"'),
        (changed("fp8-blocks", fmt="e5m2"), 'fmt is "e5m2"'),
        (changed("fp8-blocks", weight_block_size=[128]), "weight_block_size is [128]"),
        (changed("fp8-blocks", weight_block_size=[0, 128]), "weight_block_size is [0,128]"),
        (changed("fp8-blocks", weight_scale_semantics="log"), 'weight_scale_semantics is "log"'),
        (changed("gptq", rotation="hadamard"), 'rotation is "hadamard"'),
        (changed("awq", rotation_config={"block_size": 32}), "rotation_config is"),
        (changed("awq", version="gemv"), 'version is "gemv"'),
        (changed("awq", bits=3), "bits is 3"),
        (changed("awq", group_size=0), "group_size is 0"),
        (changed("gptq", bits=3), "bits is 3"),
        (changed("gptq", checkpoint_format="marlin"), 'checkpoint_format is "marlin"'),
        (changed("gptq", dynamic={"+:.*": {"bits": 2}}), "bits is 2"),
        (with_weights("ct-int4", num_bits=2), "num_bits is 2"),
        (with_weights("ct-fp8", symmetric=False), "symmetric is false"),
        (with_weights("ct-fp8", strategy=None, group_size=32), "group_size is 32"),
        (with_weights("ct-int4", type="codebook"), 'type is "codebook"'),
        (changed("ct-fp8", format="dense"), 'format is "dense"'),
        (changed("ct-int4", config_groups={"W2A16": ["Linear"]}), '"W2A16"'),
        (with_weights("ct-nvfp4", group_size=8), "group_size is 8"),
        (changed("ct-int4", format="marlin-24"), '"marlin-24"'),
        (changed("ct-fp8", sparsity_config={"format": "sparse-24-bitmask"}), '"sparse-24-bitmask"'),
        (changed("ct-int4", transform_config={"config_groups": {"R1": {"type": "hadamard"}}}), "hadamard"),
        (changed("ct-int4", config_groups=[]), "config_groups is []"),
        (changed("modelopt-nvfp4", quant_algo="W4A8_AWQ"), '"W4A8_AWQ"'),
        (changed("modelopt-mixed", quantized_layers={"lm_head": {"quant_algo": "INT4_AWQ"}}), '"INT4_AWQ"'),
    ],
)
def test_scheme_is_refused_before_weights_are_needed(settings: Config, named: str, tmp_path: Path) -> None:
    model = write_checkpoint(tmp_path, overrides={"quantization_config": settings, "num_hidden_layers": 1})
    (model / WEIGHTS_FILE).unlink()
    message = refusal(model)
    assert named in message
    assert "config.json" in message


def test_a_refusal_names_the_file_of_the_settings(tmp_path: Path) -> None:
    model = write_checkpoint(tmp_path)
    (model / MODELOPT_FILE).write_text(json.dumps({"quantization": {"quant_algo": "INT4_AWQ"}}))
    assert re.search(f'{MODELOPT_FILE}: .*"INT4_AWQ"', refusal(model))


def test_packed_weights_without_settings_are_refused(checkpoints: Checkpoints, tmp_path: Path) -> None:
    model = rewrite(tmp_path / "bare", checkpoints.quantized("awq", "dense").model, len, quantization_config=None)
    assert "quantization_config" in refusal(model)


def test_a_copy_without_the_file_of_the_settings_is_told_so(checkpoints: Checkpoints, tmp_path: Path) -> None:
    model = shutil.copytree(checkpoints.quantized("modelopt-nvfp4-own-file", "dense").model, tmp_path / "copy")
    (model / MODELOPT_FILE).unlink()
    assert f"is stored as U8, but config.json has no quantization_config, and there is no {MODELOPT_FILE}" in refusal(
        model
    )


def test_modelopt_is_known_by_sglangs_name(checkpoints: Checkpoints, tmp_path: Path) -> None:
    source = checkpoints.quantized("modelopt-nvfp4-own-file", "dense").model
    settings = changed("modelopt-nvfp4", quant_method="modelopt_fp4")
    assert "NVFP4" in check(rewrite(tmp_path / "renamed", source, len, quantization_config=settings)).line("weights")


def test_check_says_when_fp8_has_nothing_to_quantize(checkpoints: Checkpoints) -> None:
    report = check(checkpoints.quantized("awq", "dense").model, {"model.quantization": "fp8"})
    assert "int4, which model.quantization leaves as they are" in report.line("weights")


def test_a_config_without_a_type_is_planned_as_its_files_are(checkpoints: Checkpoints, tmp_path: Path) -> None:
    """gpt-oss's names none. The hub's cache holds all but the weights."""
    model = rewrite(tmp_path / "model", checkpoints.quantized("mxfp4", "gpt_oss").model, len, torch_dtype=None)
    cached, commit = tmp_path / f"models--{REPOSITORY.replace('/', '--')}", "a" * 40
    shutil.copytree(model, cached / "snapshots" / commit, ignore=shutil.ignore_patterns(WEIGHTS_FILE))
    before = check(REPOSITORY, {"model.revision": commit}, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert "not downloaded yet" in before.line("weights")
    assert before.sizes("weights") == check(model).sizes("weights")


@pytest.mark.parametrize("name", few(["modelopt-nvfp4-own-file", "gptq-own-file"], "modelopt-nvfp4-own-file"))
def test_settings_in_a_file_of_their_own_come_from_the_hub(
    name: str, checkpoints: Checkpoints, serve: Serve, tmp_path: Path
) -> None:
    model, hub = checkpoints.quantized(name, "dense").model, Hub()
    hub.publish(model)
    try:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        fetched = serve(REPOSITORY, env=env)
    finally:
        hub.close()
    assert ask(fetched, range(5, 15), 3) == ask(serve(model), range(5, 15), 3)
