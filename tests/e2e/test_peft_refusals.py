"""Adapters that are damaged, foreign or unsupported are refused by name, and harmless variations are not."""

from __future__ import annotations

import json
import os
import random
import struct
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from tests.fixtures.adapters import CONFIG_FILE, PREFIX, PROJECTIONS, WEIGHTS_FILE, write_adapter
from tests.fixtures.checkpoints import Config, Tensors, encode, make_config, random_tensors, write_checkpoint
from tests.support.daemon import LONG
from tests.support.pack import pack, refusal, run_pack

Maker = Callable[[Path], object]

BASE = make_config()
Q = "model.layers.1.self_attn.q_proj"
TRAINED = "model.embed_tokens.token_adapter.trainable_tokens_delta"
EMBEDDING = (encode(random_tensors(BASE)["model.embed_tokens.weight"], "bf16").astype(np.uint32) << 16).view(np.float32)
VOCABULARY = len(EMBEDDING)


def adapter(
    edit: Callable[[Tensors], object] | None = None, *, base: Config = BASE, dtype: str = "f32", **options: object
) -> Maker:
    """A plain adapter, whose configuration then gets `options`. One of `...` is left out."""

    def make(folder: Path) -> None:
        path = write_adapter(folder, base, edit=edit, dtype=dtype) / CONFIG_FILE
        config = {**json.loads(path.read_text()), **options}
        path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))

    return make


def with_file(name: str, change: Callable[[bytes], bytes]) -> Maker:
    def make(folder: Path) -> None:
        path = write_adapter(folder, BASE) / name
        path.write_bytes(change(path.read_bytes()))

    return make


def with_weights_named(name: str) -> Maker:
    return lambda folder: (write_adapter(folder, BASE) / WEIGHTS_FILE).rename(folder / name)


def put(name: str, values: np.ndarray) -> Callable[[Tensors], object]:
    return lambda tensors: tensors.update({PREFIX + name: values})


def drop(part: str) -> Callable[[Tensors], object]:
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


def rename(old: str, new: str) -> Callable[[Tensors], object]:
    return lambda tensors: tensors.update({name.replace(old, new): tensors.pop(name) for name in list(tensors)})


def end_with(value: float, name: str) -> Callable[[Tensors], object]:
    return lambda tensors: tensors[PREFIX + name].put(-1, value)


def magnitudes(suffix: str = "", last: float = 1) -> Callable[[Tensors], object]:
    def edit(tensors: Tensors) -> None:
        for name in [name for name in tensors if "lora_B" in name]:
            vector = np.append(np.ones(len(tensors[name]) - 1), last)
            tensors[name.replace("lora_B.weight", "lora_magnitude_vector" + suffix)] = vector

    return edit


def nan_at(token: int) -> np.ndarray:
    copy = EMBEDDING.copy()
    copy[token, -1] = np.nan
    return copy


UNSUPPORTED = {
    "bias": "lora_only",
    "lora_bias": True,
    "alora_invocation_tokens": [5, 6],
    "layer_replication": [[0, 2], [1, 2]],
    "use_qalora": True,
    "use_bdlora": {"nblocks": 2},
    "use_something_new": True,
    "arrow_config": {"top_k": 3},
    "megatron_config": {"num_layers": 2},
    "monteclora_config": {"num_samples": 8},
    "velora_config": {"num_groups": 4},
    "peft_type": "ADALORA",
}
MISTYPED = {
    "r": 0,
    "lora_alpha": "16",
    "use_dora": "true",
    "use_rslora": 1,
    "target_modules": ["q_proj", 1],
    "exclude_modules": 3,
    "target_parameters": "down_proj",
    "modules_to_save": "lm_head",
    "trainable_token_indices": {"embed_tokens": [-1]},
    "layers_to_transform": "0",
    "rank_pattern": [],
}
INITIALISATIONS = ["pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga", "new"]

REFUSED: dict[str, tuple[Maker, str]] = {
    **{
        key: (adapter(**{key: value}), f"{CONFIG_FILE}: {key} is {json.dumps(value, separators=(',', ':'))}, but")
        for key, value in (UNSUPPORTED | MISTYPED).items()
    },
    **{name: (adapter(init_lora_weights=name), f'init_lora_weights is "{name}"') for name in INITIALISATIONS},
    "no type": (adapter(peft_type=...), "peft_type is missing"),
    "too high a rank": (adapter(r=65), "q_proj is 65, but lora.max_rank is 64"),
    "too high a rank by pattern": (adapter(rank_pattern={Q: 2**31 - 1}), f"{Q} is 2147483647, but lora.max_rank"),
    "another rank": (adapter(rank_pattern={Q: 4}), f"{Q}.lora_A.weight has 8 rows, but its rank in {CONFIG_FILE} is 4"),
    "fractional rank": (adapter(rank_pattern={"q_proj": 1.5}), "rank_pattern: q_proj is 1.5"),
    "null alpha": (adapter(alpha_pattern={"q_proj": None}), "alpha_pattern: q_proj is null"),
    "broken regex": (adapter(alpha_pattern={"q_proj[": 1}), 'alpha_pattern: "q_proj[" is not a usable regular'),
    "ambiguous regex": (adapter(alpha_pattern={r"\d{,2}.*": 1}), 'holds "{,"'),
    "explosive regex": (adapter(target_modules=r"((.*)*)*\d\d\d"), "is too slow to match"),
    "many slow regexes": (
        adapter(alpha_pattern={rf".*.*.*\d{{{3 + i % 50},{60 + i}}}": 1 for i in range(8000)}),
        "together take more than 2 seconds",
    ),
    "another model": (
        adapter(base=make_config(overrides={"hidden_size": 96}), base_model_name_or_path="owner/other"),
        "model.layers.0.self_attn.q_proj.lora_A.weight has 96 columns, but the model's hidden size is 128. "
        "It was trained on owner/other; this server runs owner/served\n",
    ),
    "other heads": (
        adapter(base=make_config(overrides={"num_key_value_heads": 4}), base_model_name_or_path="owner/served"),
        "k_proj.lora_B.weight has 256 rows, but the model's key width is 128\n",
    ),
    "deeper model": (adapter(base=make_config(overrides={"num_hidden_layers": 3})), "layers.2.self_attn.q_proj.lora_A"),
    "missing layer": (adapter(drop("layers.1.")), f"lacks the tensor {Q}.lora_A.weight"),
    "missing factor": (adapter(drop(f"{Q}.lora_B")), f"lacks the tensor {Q}.lora_B.weight"),
    "missing magnitudes": (adapter(use_dora=True), "lacks the tensor model.layers.0.self_attn.q_proj.lora_magnitude"),
    "stray magnitudes": (adapter(magnitudes()), "layers.0.self_attn.q_proj.lora_magnitude_vector is no part"),
    "stray prefix": (
        adapter(rename("model.layers", "language_model.layers")),
        f"the tensor {PREFIX}language_model.layers.0.self_attn.q_proj.lora_A.weight is no part",
    ),
    "stray bias": (adapter(put(f"{Q}.lora_B.bias", np.ones(256))), "lora_B.bias is no part"),
    "not targeted": (adapter(target_modules=PROJECTIONS[:-1]), "layers.0.mlp.down_proj.lora_A.weight is no part"),
    "no targets": (adapter(drop(""), target_modules=["c_attn"]), "target_modules selects no matrix"),
    "three dimensions": (adapter(put(f"{Q}.lora_A.weight", np.ones((8, 128, 1)))), "has shape [8, 128, 1]"),
    "integers": (with_file(WEIGHTS_FILE, lambda data: data.replace(b"F32", b"I32", 1)), "is stored as I32"),
    "named twice": (with_file(WEIGHTS_FILE, lambda data: data.replace(b"k_proj", b"v_proj", 1)), "is there twice"),
    **{
        f"{value} in {dtype}": (adapter(end_with(value, f"{Q}.lora_B.weight"), dtype=dtype), f"{Q}.lora_B.weight holds")
        for value, dtype in [(np.nan, "f32"), (np.inf, "bf16"), (-np.inf, "f16")]
    },
    "nan magnitude": (adapter(magnitudes(last=np.nan), use_dora=True), "vector holds values that are not finite"),
    "overflowing norm": (adapter(magnitudes(), use_dora=True, lora_alpha=1e30), "q_proj by its norm, which is inf"),
    "nan in the embedding": (
        adapter(put("model.embed_tokens.base_layer.weight", nan_at(VOCABULARY - 1))),
        f"embed_tokens has values that are not finite (NaN or infinity) for token {VOCABULARY - 1}",
    ),
    "saved norm": (adapter(modules_to_save=["norm"]), "modules_to_save selects model.norm, but only the embedding"),
    "saved block": (adapter(modules_to_save=["layers.1.mlp"]), "modules_to_save selects model.layers.1.mlp."),
    "missing saved head": (adapter(modules_to_save=["lm_head"]), "lacks the tensor lm_head.weight"),
    "missing trained tokens": (adapter(trainable_token_indices=[1]), f"lacks the tensor {TRAINED}"),
    "stray trained tokens": (adapter(put(TRAINED, EMBEDDING[:1])), "trainable_tokens_delta is no part"),
    "too few trained tokens": (
        adapter(put(TRAINED, EMBEDDING[:1]), trainable_token_indices=[1, 2]),
        "has 1 rows, but the model's number of trained tokens is 2",
    ),
    "trained token past the end": (
        adapter(put("lm_head.weight", EMBEDDING[:9]), trainable_token_indices=[9]),
        "has the trained token 9, but the vocabulary ends at 8",
    ),
    "too many added tokens": (
        adapter(put("model.embed_tokens.weight", np.ones((VOCABULARY + 65, 128)))),
        "which is 65 more than the model's, but lora.max_added_tokens is 64",
    ),
    "huge trained token": (adapter(trainable_token_indices=[2**31 - 2]), "but lora.max_added_tokens is 64"),
    "ends of unequal size": (
        adapter(lambda to: [put("model.embed_tokens.weight", EMBEDDING[:9])(to), put("lm_head.weight", EMBEDDING)(to)]),
        f"lm_head.weight has {VOCABULARY} rows, but the model's resized vocabulary is 9",
    ),
    "truncated": (with_file(WEIGHTS_FILE, lambda data: data[:-1]), f"{WEIGHTS_FILE} is truncated"),
    "empty": (with_file(WEIGHTS_FILE, lambda _: b""), f"{WEIGHTS_FILE} is truncated"),
    "pointer": (with_file(WEIGHTS_FILE, lambda _: b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "pickle": (with_weights_named("adapter_model.bin"), "adapter_model.bin is a PyTorch pickle"),
    "no weights": (with_weights_named("other"), f"has no {WEIGHTS_FILE}"),
    "truncated config": (with_file(CONFIG_FILE, lambda data: data[:-1]), f"{CONFIG_FILE}: "),
    "config of another type": (with_file(CONFIG_FILE, lambda _: b"[1]"), "peft_type is missing"),
    "config in UTF-16": (with_file(CONFIG_FILE, lambda data: data.decode().encode("utf-16")), "save it as UTF-8"),
    "huge config": (with_file(CONFIG_FILE, lambda data: data + b" " * 2**22), "larger than the limit"),
    "long lists": (adapter(target_modules=["a"] * 20_000), "16384"),
}

AS_PLAIN: dict[str, Maker] = {
    "unset options": adapter(**{key: None for key in UNSUPPORTED if key != "peft_type"}),
    "empty options": adapter(
        modules_to_save=[], trainable_token_indices=[], loftq_config={}, use_qalora=False, layers_to_transform=[]
    ),
    "early version": adapter(enable_lora=None, merge_weights=False, runtime_config={"ephemeral_gpu_offload": False}),
    "saved modules that the model lacks": adapter(modules_to_save=["classifier", "score"]),
    "default rank": adapter(r=..., task_type=..., base_model_name_or_path="a/fine-tune"),
    "saved on Windows": with_file(CONFIG_FILE, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")),
    "copy of the embedding": adapter(put("model.embed_tokens.weight", EMBEDDING)),
    "embedding by way of f16": adapter(put("model.embed_tokens.base_layer.weight", EMBEDDING.astype(np.float16))),
}
OTHERS = {
    "plain": adapter(),
    "dora": adapter(magnitudes(), use_dora=True),
    "dora with weight": adapter(magnitudes(".weight"), use_dora=True),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Holds each case by its place in the tables. All are written first, since a new folder is waited for."""
    root = tmp_path_factory.mktemp("adapters")
    for index, (make, _) in enumerate(REFUSED.values()):
        make(root / str(index))
    for name, make in (AS_PLAIN | OTHERS).items():
        make(root / name)
    return root


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_by_name(tiny_model: Path, saved: Path, name: str) -> None:
    message = refusal(tiny_model, saved / str(list(REFUSED).index(name)))
    assert message.startswith("refused: ") and REFUSED[name][1] in message


@pytest.mark.parametrize("name", AS_PLAIN)
def test_is_the_plain_adapter(tiny_model: Path, saved: Path, name: str) -> None:
    assert pack(tiny_model, saved / name) == pack(tiny_model, saved / "plain")


def test_magnitudes_have_two_spellings(tiny_model: Path, saved: Path) -> None:
    assert pack(tiny_model, saved / "dora") == pack(tiny_model, saved / "dora with weight")


def test_limits_are_inclusive(tiny_model: Path, saved: Path) -> None:
    size = pack(tiny_model, saved / "plain")["size"]
    assert pack(tiny_model, saved / "plain", max_rank=8, max_bytes=size)["max_rank"] == 8
    assert "lora.memory_mb" in refusal(tiny_model, saved / "plain", max_bytes=size - 1)
    assert "lora.max_rank is 7" in refusal(tiny_model, saved / "plain", max_rank=7)


def test_a_load_can_be_cancelled(tiny_model: Path, saved: Path) -> None:
    assert "cancelled" in refusal(tiny_model, saved / "dora", cancelled="yes")


def test_too_large_an_adapter_is_refused_from_its_header(tmp_path: Path) -> None:
    """Both files are sparse."""
    tokens, rank = 3_000_000, 512
    model = write_checkpoint(tmp_path / "model", overrides={"tie_word_embeddings": True}, edit=drop("embed_tokens"))
    config = make_config(overrides={"tie_word_embeddings": True, "vocab_size": tokens})
    (model / "config.json").write_text(json.dumps(config))
    append_sparse(model / "model.safetensors", {"model.embed_tokens.weight": (tokens, 128)})
    adapter(drop(""), target_modules=["lm_head"], r=rank)(tmp_path / "large")
    factors = {f"{PREFIX}lm_head.lora_A.weight": (rank, 128), f"{PREFIX}lm_head.lora_B.weight": (tokens, rank)}
    append_sparse(tmp_path / "large" / WEIGHTS_FILE, factors)
    start = time.monotonic()
    assert "take 5860 MiB, and the limit is 4096 MiB" in refusal(model, tmp_path / "large", max_rank=rank)
    assert time.monotonic() - start < 5


def append_sparse(path: Path, shapes: dict[str, tuple[int, int]]) -> None:
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header, end = json.loads(data[8:start]), len(data) - start
    for name, (rows, columns) in shapes.items():
        header[name] = {"dtype": "F32", "shape": [rows, columns], "data_offsets": [end, end + 4 * rows * columns]}
        end += 4 * rows * columns
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data[start:])
    os.truncate(path, 8 + len(text) + end)


def test_random_damage_never_crashes(tiny_model: Path, tmp_path: Path) -> None:
    chance = random.Random(0)
    folders = [tmp_path / str(index) for index in range(2000 if LONG else 60)]
    for folder in folders:
        adapter(magnitudes(), use_dora=True, rank_pattern={r"[01]\.mlp.*": 8}, layers_to_transform=[0, 1])(folder)
        path = folder / chance.choice([CONFIG_FILE, WEIGHTS_FILE])
        data = bytearray(path.read_bytes())
        for _ in range(chance.randint(1, 2)):
            data[chance.randrange(min(len(data), 5000))] = chance.choice(b'0123456789-.,"{}[]\\*\0a')
        path.write_bytes(data)
    assert sum(run_pack(tiny_model, folder).returncode for folder in folders) > len(folders) / 2
