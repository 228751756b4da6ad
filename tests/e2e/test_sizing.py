"""`lockstepd check` on pipelines, and the sizing tables of docs/scaling.md that come from it."""

from __future__ import annotations

import json
import math
import os
import struct
from pathlib import Path

import pytest

from tests.e2e.test_check import LLAMA_70B, MIB, Report, check, refusal, write_hollow
from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import Config, Shape, make_config, tensor_shapes
from tests.support.daemon import LONG, ROOT
from tests.support.layouts import Layout

LLAMA_405B = LLAMA_70B | {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
}
FP8 = {"model.quantization": "fp8", "model.kv_dtype": "fp8"}
GPUS_PER_NODE = 8
ROWS = [("70B", Layout(*shape)) for shape in [(2, 1), (1, 2), (4, 1), (2, 2), (8, 1)]] + [("405B", Layout(8, 2))]

# The page's assumptions.
FREE_MIB = 80_000
BYTES_PER_SECOND = 3e12
REDUCE_SECONDS = 10e-6
HOP_SECONDS = 100e-6


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    configs = {"70B": LLAMA_70B, "405B": LLAMA_405B}
    return {name: write_hollow(tmp_path_factory.mktemp(name), config) for name, config in configs.items()}


def kv_tokens(report: Report) -> int:
    ranks = zip(report.sizes("total"), report.sizes("KV per token"), strict=True)
    return int(min((FREE_MIB - fixed_mib) * MIB / token_bytes for fixed_mib, token_bytes in ranks))


def tokens_per_second(report: Report, layout: Layout) -> float:
    seconds = sum(report.sizes("weights")[:: layout.tensor]) * MIB / BYTES_PER_SECOND
    seconds += 2 * report.ranges("layers")[-1].stop * REDUCE_SECONDS * (layout.tensor > 1)
    return 1 / (seconds + layout.stages * HOP_SECONDS * (layout.stages > 1))


def test_the_table_is_what_check_gives(models: dict[str, Path], tmp_path: Path) -> None:
    secret = tmp_path / "secret"
    secret.touch(0o600)
    secret.write_text("0123456789abcdef" * 4)
    two_nodes = {"world.nodes": 2, "world.rendezvous": "127.0.0.1:7000", "world.secret_file": secret}
    table = ""
    for name, layout in ROWS:
        for precision, settings in {"bf16": {}, "FP8": FP8}.items():
            nodes = two_nodes if layout.ranks > GPUS_PER_NODE else {}
            report = check(models[name], {"world.backend": "cuda"} | layout.settings | settings | nodes)
            cells = [name, precision, f"2 nodes of {GPUS_PER_NODE}" if nodes else layout.ranks, layout]
            cells += [f"{max(report.sizes(column)):,.0f}" for column in ("weights", "total", "KV per token")]
            cells += [f"{kv_tokens(report) // 1000:,}k", f"{tokens_per_second(report, layout):.0f}"]
            table += f"| {' | '.join(map(str, cells))} |\n"
    assert f"--- |\n{table}\n" in (ROOT / "docs/scaling.md").read_text(), f"the table should be:\n{table}"


GPT_OSS_120B = make_config(
    "gpt_oss",
    {"num_hidden_layers": 36, "hidden_size": 2880, "intermediate_size": 2880, "vocab_size": 201088}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "num_local_experts": 128, "num_experts_per_tok": 4}
    | {"sliding_window": 128, "max_position_embeddings": 131072},
)
QWEN3_235B = make_config(
    "qwen3_moe",
    {"num_hidden_layers": 94, "hidden_size": 4096, "moe_intermediate_size": 1536, "vocab_size": 151936}
    | {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128}
    | {"num_experts_per_tok": 8, "max_position_embeddings": 40960},
)
QUANTIZATIONS: dict[str, Config] = {
    "bf16": {},
    "MXFP4": {"quantization_config": {"quant_method": "mxfp4"}},
    "FP8": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
}
EXPERTS_ROWS = [
    ("gpt-oss-120b", GPT_OSS_120B, "MXFP4", [Layout(1, 1), Layout(2, 1), Layout(4, 1), Layout(8, 1)]),
    ("Qwen3-235B-A22B", QWEN3_235B, "FP8", [Layout(4, 1), Layout(2, 2), Layout(8, 1)]),
    ("Qwen3-235B-A22B", QWEN3_235B, "bf16", [Layout(8, 1)]),
]


def stored_as(form: str, name: str, shape: Shape) -> dict[str, tuple[str, Shape]]:
    """The types and shapes of what a published checkpoint has in the place of one tensor."""
    if form == "MXFP4" and len(shape) == 3:
        blocks = (shape[0], shape[2], shape[1] // 32)
        return {f"{name}_blocks": ("U8", (*blocks, 16)), f"{name}_scales": ("U8", blocks)}
    if form == "FP8" and name.endswith("_proj.weight"):
        return {name: ("F8_E4M3", shape), f"{name}_scale_inv": ("BF16", (shape[0] // 128, shape[1] // 128))}
    return {name: ("BF16", shape)}


def write_hollow_in(folder: Path, config: Config, form: str) -> Path:
    header, offset = {}, 0
    for name, whole in tensor_shapes(config).items():
        for part, (dtype, shape) in stored_as(form, name, whole).items():
            end = offset + math.prod(shape) * (2 if dtype == "BF16" else 1)
            header[part], offset = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}, end
    text, path = json.dumps(header).encode(), folder / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, path.stat().st_size + offset)
    vocabularies.write_tokenizer(folder, vocabularies.byte_level())
    (folder / "config.json").write_text(json.dumps(config | QUANTIZATIONS[form]))
    return folder


def test_the_table_of_experts_is_what_check_gives(tmp_path_factory: pytest.TempPathFactory) -> None:
    """Qwen's 73,000 tensors take seconds, so its rows are checked only with LOCKSTEP_LONG=1."""
    table = ""
    for name, config, form, layouts in EXPERTS_ROWS if LONG else EXPERTS_ROWS[:1]:
        model = write_hollow_in(tmp_path_factory.mktemp(form), config, form)
        for layout in layouts:
            report = check(model, {"world.backend": "cuda"} | layout.settings)
            cells = [name, form, layout.ranks, layout, len(set(report.ranges("experts")))]
            cells += [f"{max(report.sizes(column)):,.0f}" for column in ("weights", "total", "KV per token")]
            table += f"| {' | '.join(map(str, cells))} | {kv_tokens(report) // 1000:,}k |\n"
    assert f"--- |\n{table}" in (ROOT / "docs/scaling.md").read_text(), f"the table should be:\n{table}"


def test_check_shows_the_stages(models: dict[str, Path]) -> None:
    report = check(models["70B"], {"world.backend": "cuda"} | Layout(2, 3).settings)
    assert report.line("pipeline") == "3 stages of 2 ranks, with 27 + 27 + 26 layers"
    assert report.column("Shards", "layers") == ["0-26"] * 2 + ["27-53"] * 2 + ["54-79"] * 2
    assert [len(rows) for rows in report.ranges("vocabulary rows")] == [64128] * 2 + [0] * 2 + [64128] * 2
    assert report.sizes("KV per token") == [layers * 4 * 2 * 128 * 2 for layers in (27, 27, 27, 27, 26, 26)]


def test_check_refuses_more_stages_than_layers(tiny_model: Path) -> None:
    assert "pipeline_parallel is 3, but the model has only 2 layers" in refusal(tiny_model, Layout(1, 3).settings)
