"""What an adapter on experts means: its packed form changes each matrix as PEFT does, or it is refused by name."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.fixtures.adapters import CONFIG_FILE, PREFIX, WEIGHTS_FILE, Options, adapt_with_peft, write_adapter
from tests.fixtures.architectures import write_architecture
from tests.fixtures.checkpoints import Tensors, make_config, write_checkpoint
from tests.fixtures.expert_adapters import ROUTERS, STACKS, with_expert_modules
from tests.support.oracle import Oracle
from tests.support.pack import pack, refusal, values_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HIDDEN = 32
SMALL = {
    "hidden_size": HIDDEN,
    "intermediate_size": 24,
    "moe_intermediate_size": 24,
    "num_hidden_layers": 2,
    "vocab_size": 16,
}
BASES = {
    **{
        family: (family, SMALL)
        for family in ("qwen3_moe", "mixtral", "granitemoe", "glm4_moe", "minimax_m2", "gpt_oss")
    },
    # Gate and up together are square here, and `down` is in the other.
    "square": ("qwen3_moe", SMALL | {"moe_intermediate_size": HIDDEN // 2}),
    "square gpt_oss": ("gpt_oss", SMALL | {"intermediate_size": HIDDEN, "moe_intermediate_size": ...}),
}
EVERYTHING: Options = {"target_modules": ["q_proj"], "target_parameters": [*STACKS["target_parameters"], *ROUTERS]}
GATE_UP: Options = {"target_modules": [], "target_parameters": ["gate_up_proj"]}
DOWN: Options = {"target_modules": [], "target_parameters": ["down_proj"]}
EXPERTS = PREFIX + "model.layers.1.mlp.experts"


class Kind(NamedTuple):
    base: str
    options: Options
    # PEFT gets the wrong idea of which way round a stack is, as its releases before 0.19.1 did.
    transposed: bool = False
    has_expert_modules: bool = False
    rewritten: Options | None = None


KINDS = {
    **{family: Kind(family, EVERYTHING | {"r": 3}) for family in list(BASES)[:6]},
    "all-linear": Kind("qwen3_moe", {"r": 5, "target_modules": "all-linear", "use_rslora": True}),
    "Mixtral's old names": Kind("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "gate and up alone": Kind("gpt_oss", GATE_UP),
    "down alone": Kind("granitemoe", DOWN),
    "patterns": Kind(
        "glm4_moe",
        {
            "target_modules": ["gate_proj", "up_proj"],
            "target_parameters": ["down_proj", "mlp.gate.weight", "shared_experts.down_proj.weight"],
            "rank_pattern": {"experts.down_proj": 2, "gate.weight": 1, "gate": 7, "down_proj.weight": 3},
            "alpha_pattern": {r"1\.mlp\.experts\.down_proj": 5},
        },
    ),
    "one layer": Kind(
        "qwen3_moe", DOWN | {"target_parameters": ["1.mlp.experts.gate_up_proj", "0.mlp.experts.down_proj"]}
    ),
    "transposed": Kind("qwen3_moe", EVERYTHING, transposed=True, rewritten={"peft_version": None}),
    "transposed gpt-oss": Kind("square gpt_oss", STACKS, transposed=True, rewritten={"peft_version": "0.19.0"}),
    "square": Kind("square", GATE_UP),
    "square, of 0.18": Kind("square", GATE_UP, transposed=True, rewritten={"peft_version": "0.18.1"}),
    "square, of 0.19.0": Kind("square", GATE_UP, transposed=True, rewritten={"peft_version": "0.19.0"}),
    "square, beside down": Kind("square", STACKS, transposed=True),
    "square gpt-oss, of 0.17": Kind("square gpt_oss", DOWN, rewritten={"peft_version": None}),
    "modules": Kind("qwen3_moe", {"target_modules": "all-linear"}, has_expert_modules=True),
    "modules with DoRA": Kind(
        "mixtral", {"target_modules": ["w3", "w2", "gate"], "use_dora": True}, has_expert_modules=True
    ),
    "modules of some experts": Kind(
        "mixtral", {"target_modules": ["3.w1", "5.w2"], "layers_to_transform": [1]}, has_expert_modules=True
    ),
}

Bases = Callable[[str], Path]


@pytest.fixture(scope="module")
def bases(tmp_path_factory: pytest.TempPathFactory) -> Bases:
    return functools.cache(lambda name: write_checkpoint(tmp_path_factory.mktemp("base"), *BASES[name]))


def rewrite(folder: Path, options: Options | None = None, edit: Callable[[Tensors], object] | None = None) -> Path:
    path = folder / CONFIG_FILE
    path.write_text(json.dumps({**json.loads(path.read_text()), **(options or {})}))
    if edit:
        tensors = load_file(folder / WEIGHTS_FILE)
        edit(tensors)
        save_file(tensors, folder / WEIGHTS_FILE)
    return folder


def matrices_of(model: Any, alternates: bool) -> dict[str, np.ndarray]:
    """Each as [outputs, inputs], by the name that `pack` gives its module."""
    roles = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}
    out = {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy().copy()
        block, is_expert, own = name.removesuffix(".weight").partition(".experts.")
        if values.ndim == 3:
            values = values.transpose(0, 2, 1) if alternates else values
            halves = (values[:, ::2], values[:, 1::2]) if alternates else np.split(values, 2, 1)
            parts = {"down": values} if own == "down_proj" else dict(zip(("gate", "up"), halves, strict=True))
            out |= {
                f"{block}.experts.{own} experts.{role} {e}": part[e]
                for role, part in parts.items()
                for e in range(len(part))
            }
        elif is_expert and "." in own:
            expert, role = own.split(".")[0], roles[own.split(".")[1]]
            stack = "down_proj" if role == "down" else "gate_up_proj"
            out[f"{block.replace('block_sparse_moe', 'mlp')}.experts.{stack} experts.{role} {expert}"] = values
        else:
            out[name.removesuffix(".weight").replace("block_sparse_moe.gate", "mlp.gate")] = values
    return out


def adapt(kind: Kind, model: Path, folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Saves the adapter. Returns each matrix that it changes, before and after PEFT has merged it."""
    loaded = Oracle(model).float32
    alternates = loaded.config.model_type == "gpt_oss"
    loaded = with_expert_modules(loaded) if kind.has_expert_modules else loaded
    for module in loaded.modules():
        if kind.transposed and hasattr(module, "is_transposed"):
            module.is_transposed = not module.is_transposed
    before = matrices_of(loaded, alternates)
    adapted = adapt_with_peft(loaded, kind.options)
    adapted.save_pretrained(folder)
    rewrite(folder, kind.rewritten)
    after = matrices_of(adapted.merge_and_unload(), alternates)
    return {name: (before[name], after[name]) for name in before if not np.array_equal(before[name], after[name])}


def check_changes(changed: dict[str, tuple[np.ndarray, np.ndarray]], model: Path, tmp_path: Path) -> None:
    modules = pack(model, tmp_path / "adapter", out=tmp_path / "packed")["modules"]
    packed = (tmp_path / "packed").read_bytes()
    assert modules.keys() == changed.keys() and any(" experts." in key for key in modules)
    for key, (before, after) in changed.items():
        a, b, gains = (values_of(packed, modules[key][part]) for part in ("a", "b", "gains"))
        ours = (before + modules[key]["scale"] * b @ a) * (gains if gains.size else 1)
        np.testing.assert_allclose(ours, after, rtol=1e-5, atol=1e-6, err_msg=key)


@pytest.mark.parametrize("name", KINDS)
def test_changes_each_matrix_as_peft_does(name: str, bases: Bases, tmp_path: Path) -> None:
    model = bases(KINDS[name].base)
    check_changes(adapt(KINDS[name], model, tmp_path / "adapter"), model, tmp_path)


def test_qwen3_vl_moe_has_its_own_prefix(tmp_path: Path) -> None:
    text = make_config("qwen3_moe", SMALL | {"architectures": ..., "model_type": "qwen3_vl_moe_text", "head_dim": 16})
    text["rope_scaling"] = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "deepstack_visual_indexes": []}
    config = {"model_type": "qwen3_vl_moe", "text_config": text, "vision_config": vision | {"out_hidden_size": HIDDEN}}
    model = write_architecture(tmp_path / "model", config)
    check_changes(adapt(Kind("", EVERYTHING), model, tmp_path / "adapter"), model, tmp_path)


def write_stacks(folder: Path, width: int = 24, experts: int = 8, layers: int = 2, rank: int = 8) -> Path:
    """STACKS for a Qwen3-MoE, in PEFT's shapes and without PEFT's cost."""

    def add(tensors: Tensors) -> None:
        tensors.clear()
        for layer in range(layers):
            module = f"{PREFIX}model.layers.{layer}.mlp.experts"
            for name, outputs, inputs in ((f"{module}.base_layer", 2 * width, HIDDEN), (module, HIDDEN, width)):
                tensors[f"{name}.lora_A.weight"] = np.ones((experts * rank, inputs), np.float32)
                tensors[f"{name}.lora_B.weight"] = np.ones((outputs, rank * experts), np.float32)

    return rewrite(write_adapter(folder, make_config(), edit=add), STACKS)


def put(name: str, *shape: int, value: float = 1) -> Callable[[Tensors], object]:
    return lambda tensors: tensors.update({name: np.full(shape, value, np.float32)})


def only(*parts: str) -> Callable[[Tensors], object]:
    """Leaves one stack, which then has no `base_layer`."""

    def edit(tensors: Tensors) -> None:
        kept = {
            name.replace(".base_layer", ""): values
            for name, values in tensors.items()
            if all(part in name for part in parts)
        }
        tensors.clear()
        tensors.update(kept)

    return edit


REFUSED: dict[str, tuple[Options, Callable[[Tensors], object] | None, str]] = {
    "DoRA": ({"use_dora": True}, None, "DoRA is not supported on model.layers.0.mlp.experts.gate_up_proj"),
    "too high a rank": (
        {"rank_pattern": {r".*\.gate_up_proj": 128}},
        None,
        "gate_up_proj is 128, but lora.max_rank is 64",
    ),
    "another rank": (
        {"r": 4},
        None,
        f"has 64 rows, but the model's number of experts times the rank in {CONFIG_FILE} is 32",
    ),
    "another width": ({}, put(f"{EXPERTS}.lora_A.weight", 64, 16), "1.mlp.experts.lora_A.weight has 16 columns, but"),
    "both forms": ({}, put(f"{EXPERTS}.base_layer.lora_A.weight", 64, 48), "base_layer.lora_A.weight has 48 columns"),
    "three dimensions": ({}, put(f"{EXPERTS}.lora_A.weight", 8, 8, 24), "1.mlp.experts.lora_A.weight"),
    "NaN": (
        {},
        put(f"{EXPERTS}.lora_B.weight", HIDDEN, 64, value=np.nan),
        "experts.lora_B.weight holds values that are not",
    ),
    "no router": (
        {"target_parameters": ["gate_up_proj", "down_proj", "gate.weight"]},
        None,
        "lacks the tensor model.layers.0.mlp.gate.lora_A",
    ),
    "no B": (
        {},
        lambda tensors: tensors.pop(f"{EXPERTS}.lora_B.weight"),
        "lacks the tensor model.layers.1.mlp.experts.lora_B",
    ),
    "a stack that is not selected": (DOWN, None, "experts.base_layer.lora_A.weight is no part of the adapter"),
    "an expert beside its stack": (
        {},
        put(f"{EXPERTS}.3.up_proj.lora_A.weight", 8, HIDDEN),
        "3.up_proj.lora_A.weight is no part",
    ),
    "the embedding": (
        {"target_parameters": ["embed_tokens.weight"]},
        None,
        "target_parameters selects model.embed_tokens.weight, on which",
    ),
    "nothing": ({"target_parameters": ["w13"]}, Tensors.clear, "target_parameters selects no matrix"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_by_name(name: str, bases: Bases, tmp_path: Path) -> None:
    options, edit, message = REFUSED[name]
    assert message in refusal(bases("qwen3_moe"), rewrite(write_stacks(tmp_path), options, edit))


@pytest.mark.parametrize("release", [None, "0.18.2.dev0@abc", "0.19.1.dev0", "latest", 19])
def test_square_stack_of_an_unknown_release_is_refused(release: object, bases: Bases, tmp_path: Path) -> None:
    adapter = rewrite(write_stacks(tmp_path, HIDDEN // 2), GATE_UP | {"peft_version": release}, only("base_layer"))
    message = refusal(bases("square"), adapter)
    assert "experts.lora_A.weight adapts square matrices" in message and "set peft_version" in message


def test_granite_has_the_names_of_either_transformers(bases: Bases, tmp_path: Path) -> None:
    model, folder = bases("granitemoe"), tmp_path / "adapter"
    adapt(KINDS["granitemoe"], model, folder)
    expected = pack(model, folder)["hash"]
    renamed = {"experts.base_layer.": "input_linear.", "experts.": "output_linear.", "router.": "router.layer."}

    def rename(tensors: Tensors) -> None:
        for old, new in renamed.items():
            tensors.update({name.replace(old, new): tensors.pop(name) for name in list(tensors)})

    old = {"target_modules": ["q_proj", "layer"], "target_parameters": ["input_linear.weight", "output_linear.weight"]}
    assert pack(model, rewrite(folder, old, rename))["hash"] == expected


def test_thousands_of_modules_take_the_size_of_their_file(tmp_path: Path) -> None:
    layers, experts, names = 8, 128, ("gate_proj", "up_proj", "down_proj")
    shape = SMALL | {"num_hidden_layers": layers, "num_experts": experts, "moe_intermediate_size": HIDDEN}
    model = write_checkpoint(tmp_path / "model", "qwen3_moe", shape)
    modules = [
        f"model.layers.{i}.mlp.experts.{e}.{name}" for i in range(layers) for e in range(experts) for name in names
    ]

    def add(tensors: Tensors) -> None:
        tensors.clear()
        for module in modules:
            tensors[f"{PREFIX}{module}.lora_A.weight"] = np.ones((8, HIDDEN), np.float32)
            tensors[f"{PREFIX}{module}.lora_B.weight"] = np.ones((HIDDEN, 8), np.float32)

    adapter = rewrite(write_adapter(tmp_path / "adapter", make_config(), edit=add), {"target_modules": modules})
    packed = pack(model, adapter)
    assert len(packed["modules"]) == len(modules) and packed["size"] <= (adapter / WEIGHTS_FILE).stat().st_size
