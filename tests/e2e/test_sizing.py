"""`lockstepd check` on pipelines, and the sizing table of docs/scaling.md that comes from it."""

from __future__ import annotations

from pathlib import Path

import pytest

from tests.e2e.test_check import LLAMA_70B, MIB, Report, check, refusal, write_hollow
from tests.support.daemon import ROOT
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


def test_check_shows_the_stages(models: dict[str, Path]) -> None:
    report = check(models["70B"], {"world.backend": "cuda"} | Layout(2, 3).settings)
    assert report.line("pipeline") == "3 stages of 2 ranks, with 27 + 27 + 26 layers"
    assert report.column("Shards", "layers") == ["0-26"] * 2 + ["27-53"] * 2 + ["54-79"] * 2
    assert [len(rows) for rows in report.ranges("vocabulary rows")] == [64128] * 2 + [0] * 2 + [64128] * 2
    assert report.sizes("KV per token") == [layers * 4 * 2 * 128 * 2 for layers in (27, 27, 27, 27, 26, 26)]


def test_check_refuses_more_stages_than_layers(tiny_model: Path) -> None:
    assert "pipeline_parallel is 3, but the model has only 2 layers" in refusal(tiny_model, Layout(1, 3).settings)
