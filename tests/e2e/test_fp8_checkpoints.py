"""Checkpoints that are saved in FP8: which are served, which are refused, and what `check` plans."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.e2e.test_check import MIB, check, refusal
from tests.fixtures import fp8
from tests.fixtures.adapters import PROJECTIONS, save_with_peft
from tests.fixtures.checkpoints import Config, make_config, tensor_shapes, write_checkpoint
from tests.fixtures.fp8 import Matrices
from tests.support import pack
from tests.support.daemon import Daemon
from tests.support.fp8 import Fp8Oracle, faults, score_short_prompts
from tests.support.oracle import ask

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Serve = Callable[..., Daemon]

VOCAB_SIZE = 777
Q = "model.layers.0.self_attn.q_proj"
BY_CHANNEL = {"type": "float", "num_bits": 8, "strategy": "channel"}


def compressed(groups: Config, ignore: list[str], **more: object) -> Callable[[Path, Path], Matrices]:
    settings = {"config_groups": groups, "ignore": ignore, **more}
    return functools.partial(fp8.save_with_compressed_tensors, settings=settings)


WEIGHTS_ONLY = compressed({"all": {"targets": ["Linear"], "weights": BY_CHANNEL}}, ["lm_head"])

# The writer, the world, and the modules that are stored in FP8 but widened.
FORMATS: dict[str, tuple[Callable[[Path, Path], Matrices], int, list[str]]] = {
    "compressed by channel": (compressed({"FP8_DYNAMIC": ["Linear"]}, ["lm_head"]), 3, []),
    "compressed static with KV scales": (
        compressed({"FP8": ["Linear"]}, ["lm_head"], kv_cache_scheme={"type": "float", "num_bits": 8}),
        2,
        [],
    ),
    "compressed weights only": (WEIGHTS_ONLY, 1, []),
    "compressed with ignored layers and its head": (
        compressed({"FP8_DYNAMIC": ["Linear"]}, [r"re:.*layers\.1\.mlp.*", Q]),
        2,
        ["lm_head", Q.replace("q_", "k_"), Q.replace("q_", "v_")],
    ),
    "fp8 by transformers": (fp8.save_with_transformers, 2, []),
    "fp8 with scalars": (functools.partial(fp8.save_with_torch, by_rows=False, ignored=[Q.replace("q_", "o_")]), 3, []),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("source"), "qwen2", {"vocab_size": VOCAB_SIZE}, edit=fp8.vary_rows)


@pytest.fixture(scope="module")
def stored(source: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("stored") / "model"
    fp8.save_with_torch(folder, source)
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_format_is_served_as_stored(name: str, source: Path, serve: Serve, backend: str, tmp_path: Path) -> None:
    """With the setting, inputs are quantized even where the checkpoint does not ask for that."""
    save, world, widened = FORMATS[name]
    matrices = save(tmp_path / "fp8", source)
    answers = score_short_prompts(serve(tmp_path / "fp8", {"model.quantization": "fp8"}, world=world), VOCAB_SIZE)
    wide = fp8.write_widened(tmp_path / "wide", source, matrices | {key: matrices[key].bfloat16() for key in widened})
    oracle = Fp8Oracle(wide, stored=set(matrices) - set(widened), world=world)
    assert not faults(oracle.compare(answers), backend)


@pytest.mark.parametrize("name", ["compressed by channel", "compressed static with KV scales", "fp8 by transformers"])
def test_checkpoint_asks_for_quantized_inputs(name: str, source: Path, serve: Serve, tmp_path: Path) -> None:
    FORMATS[name][0](tmp_path / "fp8", source)
    by_itself, told = serve(tmp_path / "fp8"), serve(tmp_path / "fp8", {"model.quantization": "fp8"})
    assert ask(by_itself, range(5, 25), 3) == ask(told, range(5, 25), 3)


def test_adapter_sees_the_dequantized_base(source: Path, serve: Serve, backend: str, tmp_path: Path) -> None:
    """In DoRA's norms, and where it holds a copy of the head."""
    full = fp8.rewrite(tmp_path / "f32", source, lambda held: held.update({key: held[key].float() for key in held}))
    matrices = compressed({"FP8_DYNAMIC": ["Linear"]}, [])(tmp_path / "bf16", source)

    def widen_the_rest(tensors: Matrices) -> None:
        tensors.update({key: value.float() for key, value in tensors.items() if value.element_size() > 1})

    model = fp8.rewrite(tmp_path / "fp8", tmp_path / "bf16", widen_the_rest)
    wide = fp8.write_widened(tmp_path / "wide", full, matrices)
    options = {"use_dora": True, "target_modules": [*PROJECTIONS, "lm_head"]}
    adapter = save_with_peft(tmp_path / "a", wide, options)
    answers = score_short_prompts(serve(model, {"adapter.a.path": adapter}, world=2), VOCAB_SIZE, "a")
    assert not faults(Fp8Oracle(wide, stored=set(matrices) - {"lm_head"}, world=2).compare(answers, adapter), backend)
    # The copy equals the dequantized head, so it is dropped. On the unquantized base it is kept, as PEFT keeps it.
    assert pack.pack(source, adapter)["size"] - pack.pack(model, adapter)["size"] >= matrices["lm_head"].numel()


def group(**weights: object) -> Config:
    groups = {"group_0": {"targets": ["Linear"], "weights": BY_CHANNEL | weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


def test_damaged_tensors_are_refused_by_name(stored: Path, tmp_path: Path) -> None:
    import torch

    weight, scales = f"{Q}.weight", f"{Q}.weight_scale"
    norm = "model.norm.weight"
    cases: list[tuple[Callable[[Matrices], object], str]] = [
        (lambda held: held.pop(scales), f"lack the tensor {scales}"),
        (lambda held: held.update({scales: torch.ones(2, 1)}), f"{scales} has shape [2, 1] for 256 outputs"),
        (lambda held: held.update({scales: torch.ones(256, 4)}), "not per block"),
        (lambda held: held.update({scales: torch.ones(0)}), "has shape [0]"),
        (lambda held: held.update({scales: torch.ones(1, dtype=torch.uint8)}), f"{scales} is stored as U8"),
        (lambda held: held.update({scales: torch.tensor(math.nan)}), f"{scales} holds nan"),
        (lambda held: held.update({weight: held[weight].to(torch.float8_e5m2)}), f"{weight} is stored as F8_E5M2"),
        (lambda held: held.update({weight: held[weight].bfloat16()}), f"{scales} is no part of"),
        (lambda held: held.update({weight: held[weight][:16]}), f"{weight} has shape [16, 128]"),
        (lambda held: held.update({norm: held[norm].to(torch.float8_e4m3fn)}), f"{norm} is stored as F8_E4M3"),
    ]
    for index, (edit, named) in enumerate(cases):
        assert named in Daemon(fp8.rewrite(tmp_path / str(index), stored, edit)).refusal()
    undeclared = fp8.rewrite(tmp_path / "undeclared", stored, len, quantization_config=None)
    assert f"{weight} is stored as F8_E4M3" in refusal(undeclared)


@pytest.mark.parametrize("size", [{"hidden_size": 120}, {"head_dim": 24}])
def test_size_is_refused_by_name(size: Config, tmp_path: Path) -> None:
    ((key, value),) = size.items()
    model = write_checkpoint(tmp_path, overrides=size)
    assert f"{key} is {value}, but FP8 weights need a multiple of 16" in refusal(model, {"model.quantization": "fp8"})
    check(model, {"model.kv_dtype": "fp8"})


def test_check_plans_for_fp8(stored: Path, tmp_path: Path) -> None:
    sizes = {"hidden_size": 512, "intermediate_size": 2048}
    model = write_checkpoint(tmp_path, overrides=sizes)
    report = check(model, {"world.backend": "cuda", "model.quantization": "fp8", "model.kv_dtype": "fp8"})
    shapes = tensor_shapes(make_config(overrides=sizes))
    expected = sum(
        shape[0] * (shape[1] + 4) if "_proj" in name else 2 * math.prod(shape) for name, shape in shapes.items()
    )
    assert report.sizes("weights") == pytest.approx([expected / MIB], abs=0.15)
    config = json.loads((model / "config.json").read_text())
    heads = 2 * config["num_hidden_layers"] * config["num_key_value_heads"]
    assert report.sizes("KV per token") == [heads * (config["head_dim"] + 4)]
    assert report.line("weights").startswith("bf16 with projections quantized to fp8")
    assert report.line("KV cache").startswith("fp8")
    assert check(stored).line("weights").startswith("bf16 with projections stored in fp8")
