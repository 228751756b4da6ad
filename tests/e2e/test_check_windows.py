"""`lockstepd check` on a model whose layers with a sliding window keep only that window."""

from __future__ import annotations

from pathlib import Path

import pytest

from tests.e2e.test_check import MIB, check, write_hollow
from tests.fixtures.checkpoints import make_config

GEMMA_3_27B = {
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
}
CONTEXT = 32768
# About what an 80 GB GPU has left beside the weights, the buffers and the reserve.
CACHE_MIB = 24000
SETTINGS = {"world.backend": "cuda", "model.max_context": CONTEXT, "scheduler.kv_cache_mb": CACHE_MIB}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_hollow(tmp_path_factory.mktemp("gemma"), make_config("gemma3_text", GEMMA_3_27B))


@pytest.mark.parametrize(
    ("settings", "head_bytes", "heads"),
    [({}, 2 * 128, 16), ({"model.kv_dtype": "fp8"}, 128 + 4, 16), ({"world.tensor_parallel": 2}, 2 * 128, 8)],
)
def test_gemma_holds_four_times_the_sequences_that_whole_layers_would(
    settings: dict[str, object], head_bytes: int, heads: int, gemma: Path
) -> None:
    report = check(gemma, SETTINGS | settings)
    layer_token_bytes = 2 * heads * head_bytes
    without_windows = CACHE_MIB * MIB / (62 * CONTEXT * layer_token_bytes)
    without_waste = CACHE_MIB * MIB / ((10 * CONTEXT + 52 * 1024) * layer_token_bytes)
    assert 4 * without_windows <= int(report.line("sequences").split()[0]) <= without_waste
    assert report.line("window").startswith("52 of 62 layers keep only their last 1024 tokens")
    assert CACHE_MIB - 2 < report.sizes("KV cache")[0] <= CACHE_MIB


def test_a_context_within_the_window_costs_what_it_does_without_one(gemma: Path) -> None:
    report = check(gemma, SETTINGS | {"model.max_context": 1024})
    assert report.sizes("KV per token") == [62 * 2 * 16 * 128 * 2]
    assert report.line("sequences").startswith(f"{CACHE_MIB // 496} of the whole context")
    assert "keep only" not in report.text
