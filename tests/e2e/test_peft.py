"""What an adapter means: its packed form holds the modules, scales, factors and DoRA gains that PEFT loads."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pytest

from tests.fixtures.adapters import CONFIG_FILE, PROJECTIONS, Options, save_with_peft
from tests.fixtures.checkpoints import Tensors, write_checkpoint
from tests.support.pack import pack, refusal, values_of

if TYPE_CHECKING:
    from peft import PeftModel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# A few float32 steps of a norm over a few hundred terms.
GAIN_TOLERANCE = 2e-6
EVERYTHING = [*PROJECTIONS, "embed_tokens", "lm_head"]
ODD_SIZES = {"hidden_size": 72, "intermediate_size": 51, "head_dim": 16, "num_hidden_layers": 3}


class Kind(NamedTuple):
    options: Options
    base: str = "plain"
    dtype: str = "f32"
    # PEFT rewrites some options as it saves, and sorts keys. These are put in the file afterwards.
    rewritten: Options | None = None


KINDS = {
    "plain": Kind({}),
    "bf16": Kind({"r": 5, "lora_alpha": 2.5}, dtype="bf16"),
    "f16 rslora": Kind({"r": 3, "use_rslora": True}, dtype="f16"),
    "rank 64": Kind({"r": 64}),
    "default targets": Kind({"target_modules": None}, rewritten={"target_modules": None}),
    "all-linear": Kind({"target_modules": "all-linear"}, rewritten={"target_modules": "ALL-linear"}),
    "target regex": Kind({"target_modules": r"(?i).*\.[02]\.(SELF_attn|mlp)\.(k|down)_proj|lm_head"}),
    "parts of names": Kind({"target_modules": ["proj", "1.mlp.up_proj", "attn.q_proj", "qkv_proj"]}),
    "excluded names": Kind({"exclude_modules": ["k_proj", "model.layers.0.mlp.up_proj"]}),
    "excluded regex": Kind({"exclude_modules": r".*\.1\..*|q_proj"}),
    "layer zero": Kind({"layers_to_transform": 0, "target_modules": EVERYTHING}),
    "layers by pattern": Kind({"layers_to_transform": [0, 2], "layers_pattern": ["h", "lay.rs"]}),
    "patterns": Kind(
        {
            "rank_pattern": {"^model.layers.1.mlp.up_proj": 2, r"[02]\.self_attn\.(q|v)_proj": 13, "proj": 3},
            "alpha_pattern": {"down_proj": 0.5, r"layers\.\d\.self_attn.*": 40, "lm_head": 3},
            "use_rslora": True,
            "target_modules": EVERYTHING,
        }
    ),
    "first pattern wins": Kind({}, rewritten={"alpha_pattern": {"v_proj": 1, ".*_proj": 2, "q_proj": 3}}),
    "embedding and head": Kind({"target_modules": ["embed_tokens", "lm_head"], "r": 7}),
    "head of a tied base": Kind({"target_modules": ["lm_head"]}, "tied"),
    "tied adapters": Kind({"target_modules": ["lm_head", "q_proj"], "ensure_weight_tying": True}, "tied"),
    "tied adapters, both stored": Kind({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, "both"),
    "nothing to tie": Kind({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "dora": Kind({"use_dora": True, "r": 5, "target_modules": EVERYTHING}),
    "dora on a tied base": Kind({"use_dora": True, "use_rslora": True, "target_modules": EVERYTHING}, "tied", "bf16"),
    "eva": Kind({"init_lora_weights": "eva", "lora_dropout": 0.1}),
    "orthogonal": Kind({"init_lora_weights": "orthogonal"}),
    "mica": Kind({"init_lora_weights": "mica"}),
    "loftq's options alone": Kind({}, rewritten={"loftq_config": {"loftq_bits": 4, "loftq_iter": 1}}),
    "gaussian": Kind({"init_lora_weights": "Gaussian"}, rewritten={"fan_in_fan_out": True}),
}


def store_the_head_too(tensors: Tensors) -> None:
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Holds the bases and the kinds by name. All are written first, since a new folder is waited for."""
    root = tmp_path_factory.mktemp("peft")
    tied = {**ODD_SIZES, "tie_word_embeddings": True}
    write_checkpoint(root / "bases/plain", "qwen2", ODD_SIZES, shards=2)
    write_checkpoint(root / "bases/tied", "qwen3", tied, dtype="f32")
    write_checkpoint(root / "bases/both", "qwen3", tied, edit=store_the_head_too)
    for name, kind in KINDS.items():
        path = save_with_peft(root / name, root / "bases" / kind.base, kind.options, dtype=kind.dtype) / CONFIG_FILE
        if kind.rewritten:
            path.write_text(json.dumps({**json.loads(path.read_text()), **kind.rewritten}))
    shutil.copytree(root / "tied adapters", root / "tied, but unequal")
    for name in ("tied adapters", "tied adapters, both stored"):
        # The fixture draws each factor on its own. Loading ties them, as training would have.
        load_with_peft(root / "bases" / KINDS[name].base, root / name).save_pretrained(root / name)
    return root


def load_with_peft(model: Path, adapter: Path) -> PeftModel:
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, adapter)


@pytest.mark.parametrize("name", KINDS)
def test_holds_what_peft_loads(saved: Path, tmp_path: Path, name: str) -> None:
    model = saved / "bases" / KINDS[name].base
    described = pack(model, saved / name, out=tmp_path / "packed")
    packed = (tmp_path / "packed").read_bytes()
    assert described["hash"] == hashlib.blake2b(packed, digest_size=32).hexdigest()
    loaded = load_with_peft(model, saved / name).get_base_model()
    layers = {path: layer for path, layer in loaded.named_modules() if hasattr(layer, "lora_A")}
    assert layers and described["modules"].keys() == layers.keys()
    for module_name, layer in layers.items():
        module = described["modules"][module_name]
        embeds = "default" in layer.lora_embedding_A
        a = (layer.lora_embedding_A["default"] if embeds else layer.lora_A["default"].weight).detach()
        b = (layer.lora_embedding_B["default"] if embeds else layer.lora_B["default"].weight).detach()
        scale = layer.scaling["default"]
        assert (module["rank"], np.float32(module["scale"])) == (layer.r["default"], np.float32(scale))
        assert module["a"]["type"] == module["b"]["type"] == KINDS[name].dtype
        np.testing.assert_array_equal(values_of(packed, module["a"]), a)
        np.testing.assert_array_equal(values_of(packed, module["b"]), b)
        gains = np.empty(0)
        if layer.use_dora["default"]:
            dora = layer.lora_magnitude_vector["default"]
            gains = (dora.weight / dora.get_weight_norm(layer.base_layer.weight, b @ a, scale)).detach().numpy()
        np.testing.assert_allclose(values_of(packed, module["gains"])[:, 0], gains, rtol=GAIN_TOLERANCE)


def test_tied_factors_must_be_equal(saved: Path) -> None:
    assert "ensure_weight_tying is true, but" in refusal(saved / "bases/tied", saved / "tied, but unequal")


def test_a_tie_needs_the_factors_of_the_head(saved: Path, tmp_path: Path) -> None:
    """PEFT would give the head the embedding's factors, so serving the embedding's alone would differ from it."""
    path = save_with_peft(tmp_path, saved / "bases/tied", {"target_modules": ["embed_tokens"]}) / CONFIG_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ensure_weight_tying": True}))
    assert "lacks the tensor lm_head" in refusal(saved / "bases/tied", tmp_path)


def test_the_hash_names_the_content(saved: Path) -> None:
    """These differ in options that matter only in training, or not at all, or in their scales alone."""
    plain, same, other = (pack(saved / "bases/plain", saved / name) for name in ("plain", "eva", "first pattern wins"))
    assert plain["hash"] == same["hash"] != other["hash"]


def test_gains_have_the_same_bits_on_one_core(saved: Path) -> None:
    together = pack(saved / "bases/plain", saved / "dora")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert pack(saved / "bases/plain", saved / "dora") == together
    finally:
        os.sched_setaffinity(0, cores)


def test_is_checked_and_sized_without_the_weights_of_the_base(saved: Path) -> None:
    whole, planned = (pack(saved / "bases/plain", saved / "dora", weights=answer) for answer in ("yes", "no"))
    assert (planned["size"], planned["modules"]) == (whole["size"], whole["modules"])
