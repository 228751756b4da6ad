"""Model folders: what a configuration means, which files are read, and how damaged or foreign ones are refused."""

from __future__ import annotations

import json
import os
import random
import shutil
import struct
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import ARCHITECTURES, DTYPES, Config, Tensors, make_config, write_checkpoint
from tests.support.daemon import BUILD, LONG, SANITIZER_REPORT, Daemon, Json

INSPECT = BUILD / "tests/tools/model/inspect"
WEIGHTS, INDEX, SECOND_SHARD = "model.safetensors", "model.safetensors.index.json", "model-00002-of-00003.safetensors"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"
# The numbers of the enum dtype.
DTYPE_NUMBERS = {"f32": 0, "bf16": 1, "f16": 2}
# Two float32 steps. torch's own vector and scalar pow differ by one.
ROPE_TOLERANCE = 2.4e-7


def run_inspect(*arguments: object) -> subprocess.CompletedProcess[bytes]:
    done = subprocess.run([INSPECT, *map(str, arguments)], capture_output=True, timeout=30)
    assert done.returncode in (0, 1) and not SANITIZER_REPORT.search(done.stderr.decode(errors="replace")), done.stderr
    return done


def inspect(*arguments: object) -> Json:
    done = run_inspect(*arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*arguments: object) -> str:
    done = run_inspect(*arguments)
    assert done.returncode == 1, done.stdout
    return done.stderr.decode()


def write_config(folder: Path, config: Config) -> Path:
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_json(path: Path, **changes: object) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


# Configurations.


def ropes_of(model: Any) -> Json:
    rope = type(model.model.rotary_emb)(model.config)
    prefixes = {"rope": "full_attention_", "window_rope": "sliding_attention_"}
    if hasattr(rope, "inv_freq"):
        prefixes = dict.fromkeys(prefixes, "")
    found = {}
    for name, prefix in prefixes.items():
        if hasattr(rope, f"{prefix}inv_freq"):
            frequencies = getattr(rope, f"{prefix}inv_freq").tolist()
            found[f"{name}_frequencies"] = pytest.approx(frequencies, rel=ROPE_TOLERANCE, abs=0)
            found[f"{name}_scale"] = float(np.float32(getattr(rope, f"{prefix}attention_scaling")))
    if rope.rope_type == "longrope":
        # transformers starts with the short factors.
        return {f"short_{key}": value for key, value in found.items() if key.startswith("rope")}
    return found


def as_transformers_reads(folder: Path) -> Json:
    """Taken from the modules that transformers builds, since a model ignores some of its configuration's keys."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    layers = model.model.layers
    attention, mlp, norm = layers[0].self_attn, getattr(layers[0], "mlp", None), model.model.norm
    shared_window = config.sliding_window if config.model_type in ("mistral", "mixtral", "phi3") else None
    projections = [module for name, module in attention.named_children() if name.endswith("_proj") and name != "o_proj"]
    queries = attention.o_proj.in_features
    found = ropes_of(model)
    if hasattr(mlp, "down_proj"):  # and not experts
        found |= {"mlp_size": mlp.down_proj.in_features, "mlp_bias": mlp.down_proj.bias is not None}
        found["gates_by_gelu"] = "GELU" in str(mlp)
    return found | {
        "layers": len(layers),
        "hidden_size": attention.o_proj.out_features,
        "vocab_size": model.lm_head.out_features,
        "q_heads": queries // attention.head_dim,
        "kv_heads": (sum(module.out_features for module in projections) - queries) // (2 * attention.head_dim),
        "head_dim": attention.head_dim,
        "tied_head": model.lm_head.weight is model.model.embed_tokens.weight,
        "qkv_bias": projections[0].bias is not None,
        "o_bias": attention.o_proj.bias is not None,
        "qk_norm": hasattr(attention, "q_norm"),
        "windows": [getattr(layer.self_attn, "sliding_window", shared_window) or 0 for layer in layers],
        "norm_epsilon": float(np.float32(getattr(norm, "eps", None) or norm.variance_epsilon)),
        "score_scale": pytest.approx(attention.scaling, rel=ROPE_TOLERANCE),
        "score_cap": getattr(config, "attn_logit_softcapping", None) or 0,
        "logit_cap": getattr(config, "final_logit_softcapping", None) or 0,
        "weight_type": {torch.bfloat16: "bf16", torch.float16: "f16"}.get(config.dtype, "f32"),
    }


LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 512}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
FOUR_LAYERS = {"num_hidden_layers": 4, "sliding_window": 32}
ALTERNATING = ["sliding_attention", "full_attention"] * 2
FACTORS = {"short_factor": [1 + pair / 50 for pair in range(16)], "long_factor": list(range(1, 17))}
PHI = {"head_dim": ..., "max_position_embeddings": 131072}
LINEAR = {"rope_type": "linear", "factor": 8.0}

CONFIGS: dict[str, Config] = {
    **{f"{family}-all-defaults": {"model_type": family} for family in ARCHITECTURES},
    # Its own defaults give heads of 42, half of which no rope can turn.
    "glm4_moe-all-defaults": {"model_type": "glm4_moe", "head_dim": 128},
    **{
        f"{family}-bias-and-window-keys": make_config(family, {"attention_bias": True, "mlp_bias": True, **FOUR_LAYERS})
        for family in ARCHITECTURES
    },
    # Lockstep folds this multiplier into the norms' epsilon, which then differs from transformers'.
    "granitemoe-bias-and-window-keys": make_config(
        "granitemoe", {"attention_bias": True, "residual_multiplier": 1.0, **FOUR_LAYERS}
    ),
    "tied": make_config("qwen2", {"tie_word_embeddings": True}),
    "head-dim-wins": make_config("mistral", {"hidden_size": 640, "head_dim": 128}),
    "head-dim-null": make_config("mistral", {"hidden_size": 256, "head_dim": None}),
    "head-dim-omitted-qwen3": make_config("qwen3", {"head_dim": ...}),
    "kv-heads-null": make_config("qwen2", {"num_key_value_heads": None}),
    "kv-heads-omitted": make_config("llama", {"num_key_value_heads": ...}),
    "torch-dtype": make_config(dtype="f16"),
    "dtype": make_config("llama", {"torch_dtype": ..., "dtype": "float16"}),
    "window-null": make_config("mistral", {"sliding_window": None}),
    "window-off": make_config("qwen2", {**FOUR_LAYERS, "use_sliding_window": False, "max_window_layers": 1}),
    "window-on": make_config("qwen2", {**FOUR_LAYERS, "use_sliding_window": True, "max_window_layers": 1}),
    "window-types": make_config("qwen3", {**FOUR_LAYERS, "use_sliding_window": True, "layer_types": ALTERNATING}),
    "window-types-mistral": make_config("mistral", {**FOUR_LAYERS, "layer_types": ALTERNATING}),
    "rope-null": make_config("llama", {"rope_scaling": None, "rope_theta": 1000000}),
    "rope-parameters": make_config("qwen3", {"rope_theta": ..., "rope_parameters": {"rope_theta": 1e6}}),
    "rope-parameters-win": make_config("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
    "linear-type": make_config("llama", {"rope_scaling": {"type": "linear", "factor": 2.5}}),
    "linear-rope-type": make_config("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.5}}),
    "llama3": make_config("llama", {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    "llama3-parameters": make_config(
        "llama",
        {"head_dim": 128, "rope_theta": ..., "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    ),
    "yarn": make_config("qwen2", {"rope_theta": 1e6, "head_dim": 128, "rope_scaling": YARN}),
    "yarn-only-factor": make_config("qwen3", {"rope_scaling": {"type": "yarn", "factor": 3.0}}),
    "yarn-betas": make_config("llama", {"rope_scaling": {**YARN, "beta_fast": 16, "beta_slow": 2, "truncate": False}}),
    "yarn-mscale": make_config("llama", {"rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7}}),
    "yarn-attention-factor": make_config("llama", {"rope_scaling": {**YARN, "attention_factor": 0.9}}),
    "yarn-top-level-context": make_config("llama", {"original_max_position_embeddings": 256, "rope_scaling": YARN}),
    "longrope": make_config("phi3", {**PHI, "rope_scaling": {"type": "longrope", **FACTORS}}),
    "longrope-as-yarn": make_config("phi3", {**PHI, "rope_scaling": {"type": "yarn", "factor": 4.0, **FACTORS}}),
    "longrope-partial": make_config(
        "phi3",
        {**PHI, "hidden_size": 256, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 512}
        | {"rope_scaling": {"type": "longrope", **FACTORS}},
    ),
    "caps-null": make_config("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "ropes-by-old-keys": make_config(
        "gemma3_text", {**FOUR_LAYERS, "sliding_window_pattern": 3, "rope_local_base_freq": 500, "rope_scaling": LINEAR}
    ),
    "ropes-by-layer-type": make_config(
        "gemma3_text",
        {**FOUR_LAYERS, "layer_types": ALTERNATING, "rope_theta": ..., "query_pre_attn_scalar": 168}
        | {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 500}}},
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_configuration_means_what_it_does_in_transformers(name: str, tmp_path: Path) -> None:
    expected = as_transformers_reads(write_config(tmp_path, CONFIGS[name]))
    found = inspect("config", tmp_path)
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_checkpoint_saved_by_transformers_opens_with_its_defaults(family: str, tmp_path: Path) -> None:
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_attention_heads=2, num_key_value_heads=1, pad_token_id=None
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / INDEX).exists()
    saved = inspect("open", tmp_path)
    assert saved["max_context"] == config.max_position_embeddings
    assert saved["stop_tokens"] == ([config.eos_token_id] if config.eos_token_id in range(50) else [])

    (tmp_path / "generation_config.json").unlink()
    write_config(tmp_path, {"model_type": family, **sizes, "num_attention_heads": 2, "num_key_value_heads": 1})
    assert inspect("open", tmp_path) == saved


def test_rope_override_replaces_the_scaling_and_keeps_theta(tmp_path: Path) -> None:
    expected = as_transformers_reads(
        write_config(tmp_path, make_config("qwen2", {"rope_theta": 1e6, "rope_scaling": YARN}))
    )
    linear = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}
    write_config(tmp_path, make_config("qwen2", {"rope_theta": ..., "rope_parameters": linear}))
    found = inspect("config", tmp_path, json.dumps(YARN))
    assert {key: found[key] for key in expected} == expected
    assert found["max_context"] == 4 * 2048
    assert "factr" in refusal("config", tmp_path, '{"rope_type": "yarn", "factor": 2, "factr": 4}')


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, '"mamba", but the supported architectures are llama, mistral, qwen2, qwen3'),
        ({"model_type": ...}, "model_type is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq", "bits": 4}}, '"hqq"'),
        ({"quantization_config": {"load_in_4bit": True}}, "load_in_4bit"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, '"dynamic"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, '"longrope"'),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_theta": float("nan")}, "rope_theta is nan"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "phi3", "architectures": ..., "partial_rotary_factor": 0.3}, "an even number"),
        ({"rope_scaling": {"type": "longrope", **FACTORS}}, "short_factor, a list of 32 numbers"),
        ({"model_type": "gemma2", "architectures": ..., "attn_logit_softcapping": 0}, "attn_logit_softcapping"),
        ({"model_type": "gemma2", "architectures": ..., "sliding_window": None}, "sliding_window"),
        ({"model_type": "gemma3_text", "architectures": ..., "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3", "architectures": ..., "text_config": []}, "text_config"),
        ({"hidden_act": "mish"}, '"mish"'),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"num_hidden_layers": 2**40}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 1024}, "head_dim"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
    ],
)
def test_configuration_is_refused_by_name(change: Config, named: str, tmp_path: Path) -> None:
    (tmp_path / WEIGHTS).touch()
    message = refusal("open", write_config(tmp_path, make_config("llama", change)))
    assert "config.json" in message and named in message


def test_files_saved_on_windows_give_the_same_model(tmp_path: Path) -> None:
    expected = inspect("open", write_checkpoint(tmp_path, shards=3))
    for name in ("config.json", INDEX):
        (tmp_path / name).write_text((tmp_path / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert inspect("open", tmp_path) == expected


# The end of a turn.


def test_a_stop_token_that_is_no_id_is_refused(tmp_path: Path) -> None:
    edit_json(write_checkpoint(tmp_path) / "config.json", eos_token_id="</s>")
    message = refusal("open", tmp_path)
    assert "config.json" in message and "eos_token_id" in message


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "expected"),
    [(7, None, {7}), (None, 9, {9}), (7, [9, 11], {7, 9, 11}), ([7.0, 9], 9, {7, 9}), ([7, -1, 10**6], [], {7})],
)
def test_stop_tokens_are_a_union(in_config: Any, in_generation_config: Any, expected: set[int], tmp_path: Path) -> None:
    write_checkpoint(tmp_path, overrides={"eos_token_id": in_config})
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": in_generation_config}))
    assert sorted(inspect("open", tmp_path)["stop_tokens"]) == sorted(expected)


def test_daemon_stops_on_an_id_from_any_of_the_three_files(serve: Callable[..., Daemon], tmp_path: Path) -> None:
    write_checkpoint(tmp_path, overrides={"eos_token_id": 70})
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [80, 90]}))
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|im_end|>")
    daemon = serve(tmp_path)
    for token, finish in {70: "stop", 80: "stop", 90: "stop", vocabularies.TURN_END_ID: "stop", 100: "length"}.items():
        reply = daemon.complete([5, 6], max_tokens=3, temperature=0, logit_bias={token: 100})
        assert reply["choices"][0]["finish_reason"] == finish, token


# Which files and tensors count.


def test_only_indexed_files_are_read_and_known_extras_are_skipped(tiny_model: Path, tmp_path: Path) -> None:
    extras = {f"model.layers.{layer}.self_attn.rotary_emb.inv_freq": np.ones(32, np.float32) for layer in range(2)}
    write_checkpoint(tmp_path, shards=3, edit=lambda tensors: tensors.update(extras))
    for name in ("consolidated.safetensors", "pytorch_model.bin"):
        (tmp_path / name).write_bytes(LFS_POINTER)
    assert inspect("open", tmp_path) == inspect("open", tiny_model)


def test_fingerprint_tells_configurations_and_types_apart(tiny_model: Path, tmp_path: Path) -> None:
    models = [
        tiny_model,
        write_checkpoint(tmp_path / "rope", overrides={"rope_theta": 20000}),
        write_checkpoint(tmp_path / "type", dtype="f32"),
    ]
    assert len({inspect("open", model)["fingerprint"] for model in models}) == len(models)


def test_tensors_correct_the_declared_head_and_type(tmp_path: Path) -> None:
    write_checkpoint(tmp_path, dtype="f16")
    edit_json(tmp_path / "config.json", tie_word_embeddings=True, torch_dtype="bfloat16")
    found = inspect("open", tmp_path)
    assert (found["tied_head"], found["weight_type"]) == (False, "f16")


@pytest.mark.parametrize("stored", DTYPES)
def test_slices_equal_those_of_safetensors(stored: str, tmp_path: Path) -> None:
    import torch
    from safetensors.torch import load_file

    sizes = {"num_hidden_layers": 1, "intermediate_size": 9001, "vocab_size": 5003}
    tensors = load_file(write_checkpoint(tmp_path, "qwen3", sizes | {"attention_bias": True}, dtype=stored) / WEIGHTS)
    slices = [
        ("model.embed_tokens.weight", "embedding.tokens", 3, 5000, 0, 128, 128),
        ("model.layers.0.mlp.down_proj.weight", "mlp.down", 0, 128, 8990, 11, 16),
        ("model.layers.0.mlp.down_proj.weight", "mlp.down", 1, 127, 1, 9000, 9008),
        ("model.layers.0.self_attn.q_proj.bias", "attention.query", 64, 128, 0, 1, 1),
        ("model.layers.0.self_attn.k_norm.weight", "attention.key_norm", 0, 64, 0, 1, 1),
    ]
    for name, role, row, rows, column, columns, stride in slices:
        matrix = tensors[name].reshape(len(tensors[name]), -1)
        for wanted, (torch_name, size) in DTYPES.items():
            expected = torch.full((rows, stride * size), 0xEE, dtype=torch.uint8).view(getattr(torch, torch_name))
            expected[:, :columns] = matrix[row : row + rows, column : column + columns]
            place = (role, int(name.endswith("bias")), row, rows, column, columns)
            done = run_inspect("read", tmp_path, *place, DTYPE_NUMBERS[wanted], stride)
            assert done.stdout == expected.view(torch.uint8).numpy().tobytes(), (name, wanted)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (
            lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"),
            "lack the tensor model.layers.1.mlp.up_proj",
        ),
        (lambda tensors: tensors.pop("lm_head.weight"), "tie_word_embeddings is not set"),
        (
            lambda tensors: tensors.update({"model.norm.weight": np.ones(7)}),
            "[7], but the configuration calls for [128]",
        ),
        (lambda tensors: tensors.update({"model.norm.bias": np.ones(128)}), "model.norm.bias is no part of the llama"),
    ],
)
def test_tensors_must_match_the_configuration(edit: Callable[[Tensors], object], named: str, tmp_path: Path) -> None:
    assert named in refusal("open", write_checkpoint(tmp_path, edit=edit))


# Damaged and foreign files.


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: data + b"\0", "1 bytes follow its last tensor"),
        (lambda data: bytes(len(data)), "is not a safetensors file"),
        (lambda data: LFS_POINTER, "git lfs pull"),
        (lambda data: b"GGUF\3\0\0\0" + data, "GGUF"),
        (lambda data: b"<!DOCTYPE html><title>Sign in</title>", "web page"),
    ],
)
def test_damaged_shard_is_named_with_its_cause(damage: Callable[[bytes], bytes], cause: str, tmp_path: Path) -> None:
    shard = write_checkpoint(tmp_path, shards=3) / SECOND_SHARD
    shard.write_bytes(damage(shard.read_bytes()))
    message = refusal("open", tmp_path)
    assert SECOND_SHARD in message and cause in message


def test_shard_that_is_missing_a_pipe_or_a_copy(tmp_path: Path) -> None:
    shard = write_checkpoint(tmp_path, shards=3) / SECOND_SHARD
    shutil.copy(tmp_path / "model-00001-of-00003.safetensors", shard)
    assert "is in both" in refusal("open", tmp_path)
    shard.unlink()
    assert f"{SECOND_SHARD}: No such file" in refusal("open", tmp_path)
    os.mkfifo(shard)
    assert f"{SECOND_SHARD} is not a regular file" in refusal("open", tmp_path)


def test_daemon_refuses_a_truncated_shard_at_the_start(tmp_path: Path) -> None:
    os.truncate(write_checkpoint(tmp_path, shards=3) / SECOND_SHARD, 5000)
    assert f"{SECOND_SHARD} is truncated" in Daemon(tmp_path, world=2).refusal()


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (["config.json", "pytorch_model.bin", "training_args.bin"], "pytorch_model.bin is a PyTorch pickle"),
        (["config.json", "pytorch_model.bin.index.json"], "pytorch_model.bin.index.json lists .bin files"),
        (["tiny-Q4_K_M.gguf"], "tiny-Q4_K_M.gguf is a GGUF file"),
        (["config.json", "consolidated.safetensors"], "consolidated.safetensors is neither"),
        (["adapter_config.json", "adapter_model.safetensors"], "name its base model"),
        (["config.json"], "there are no weights"),
        ([WEIGHTS], "config.json: No such file"),
    ],
)
def test_other_formats_are_refused_by_name(files: list[str], named: str, tmp_path: Path) -> None:
    for name in files:
        (tmp_path / name).write_text(json.dumps(make_config()))
    assert named in refusal("open", tmp_path)


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        *(({"a": name}, "plain file name") for name in ("../model.safetensors", "sub/a", "..", "", "a\0b", 5)),
        ({}, "weight_map is missing or empty"),
        ({str(shard): f"{shard}.safetensors" for shard in range(1000)}, "more than 900 shards"),
    ],
)
def test_bad_index_is_refused(weight_map: Json, cause: str, tmp_path: Path) -> None:
    (write_config(tmp_path, make_config()) / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    message = refusal("open", tmp_path)
    assert INDEX in message and cause in message


def framed(header: bytes) -> bytes:
    return struct.pack("<Q", len(header)) + header + bytes(8)


def one_tensor(**changes: object) -> bytes:
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    return framed(json.dumps({"model.embed_tokens.weight": entry | changes}).encode())


EIGHT_BYTES = b'{"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}'
HOSTILE_HEADERS: dict[str, tuple[Callable[[], bytes], str]] = {
    "endless": (lambda: b"\xff" * 8 + b"{}", "does not start with a header"),
    "past-the-end": (lambda: struct.pack("<Q", 99_999_999) + b"{}", "is truncated"),
    "empty": (lambda: bytes(8), "bad header"),
    "array": (lambda: framed(b"[]"), "does not start with a header"),
    "not-utf8": (lambda: framed(b'{"\xff": 1}'), "not UTF-8"),
    "deep": (lambda: framed(b'{"a":' * 100_000), "nested"),
    "wide": (lambda: framed(b'{"a": [' + b"0," * 3_000_000 + b"0]}"), "more than 2097152 values"),
    "no-object": (lambda: framed(b'{"a": 1}'), "malformed"),
    "overlap": (lambda: framed(b'{"a": %b, "b": %b}' % (EIGHT_BYTES, EIGHT_BYTES)), "does not start where"),
    "hole": (lambda: one_tensor(shape=[1], data_offsets=[4, 8]), "does not start where"),
    "negative": (lambda: one_tensor(data_offsets=[-8, 0]), "malformed"),
    "reversed": (lambda: one_tensor(data_offsets=[8, 0]), "malformed"),
    "huge-offset": (lambda: one_tensor(data_offsets=[0, 2**63 - 1]), "malformed"),
    "huge-tensor": (lambda: one_tensor(shape=[2**59], data_offsets=[0, 2**61]), "is truncated"),
    "wrapping-shape": (lambda: one_tensor(shape=[2**61 + 1, 2]), "does not match"),
    "fractional-shape": (lambda: one_tensor(shape=[2.0]), "malformed"),
    "nine-dimensions": (lambda: one_tensor(shape=[1] * 8 + [2]), "malformed"),
    "integers": (lambda: one_tensor(dtype="I32"), "stored as I32"),
}


@pytest.mark.parametrize("name", HOSTILE_HEADERS)
def test_hostile_header_is_refused(name: str, tmp_path: Path) -> None:
    make, cause = HOSTILE_HEADERS[name]
    (write_config(tmp_path, make_config()) / WEIGHTS).write_bytes(make())
    message = refusal("open", tmp_path)
    assert WEIGHTS in message and cause in message


def test_changed_header_opens_only_if_safetensors_opens_it(tmp_path: Path) -> None:
    from safetensors import safe_open

    path = write_checkpoint(tmp_path, overrides={"num_hidden_layers": 1, "vocab_size": 8}) / WEIGHTS
    whole = path.read_bytes()
    first, end = whole.index(b'"model.'), 8 + int.from_bytes(whole[:8], "little")
    generator, refused, rounds = random.Random(1), 0, 3000 if LONG else 60
    for _ in range(rounds):
        changed = bytearray(whole)
        changed[generator.randrange(first, end)] = generator.choice(b'0189-.e"[]{}, \0\xff')
        path.write_bytes(changed)
        if run_inspect("open", tmp_path).returncode:
            refused += 1
        else:
            with safe_open(path, "np") as file:
                assert len(file.keys()) == 12
    assert refused > rounds / 2
