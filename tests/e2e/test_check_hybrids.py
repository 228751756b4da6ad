"""`lockstepd check` on the published shapes with recurrent, mixed and latent attention, and their table in
docs/scaling.md."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.e2e.test_check import MIB, NO_GPU, Report, arguments, check
from tests.e2e.test_sizing import BYTES_PER_SECOND, GPUS_PER_NODE, HOP_SECONDS, QUANTIZATIONS, REDUCE_SECONDS
from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import Config
from tests.support.daemon import ROOT, Settings, run_lockstepd
from tests.support.layouts import Layout

COMMIT = "a" * 40
GROUPS = "KV cache groups"

GEMMA_4_31B: Config = (
    {"model_type": "gemma4_text", "num_hidden_layers": 60, "hidden_size": 5376, "intermediate_size": 21504}
    | {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 256, "sliding_window": 1024}
    | {"num_global_key_value_heads": 4, "global_head_dim": 512, "attention_k_eq_v": True}
    | {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10, "hidden_size_per_layer_input": 0}
    | {"vocab_size": 262144, "max_position_embeddings": 262144, "tie_word_embeddings": True}
)
DEEPSEEK_V3: Config = (
    {"model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18432}
    | {"num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    | {"n_group": 8, "topk_group": 4, "vocab_size": 129280, "max_position_embeddings": 163840}
)
QWEN3_5_397B: Config = (
    {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 60, "hidden_size": 4096, "full_attention_interval": 4}
    | {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 256, "linear_conv_kernel_dim": 4}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 64, "linear_key_head_dim": 128}
    | {"linear_value_head_dim": 128, "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 1024}
    | {"shared_expert_intermediate_size": 1024, "vocab_size": 248320, "max_position_embeddings": 262144}
)
QWEN3_5_35B = (
    QWEN3_5_397B
    | {"num_hidden_layers": 40, "hidden_size": 2048, "num_attention_heads": 16, "linear_num_value_heads": 32}
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512}
)

# The number is the memory of a GPU in GB.
ROWS = [
    ("DeepSeek-V3", DEEPSEEK_V3, "FP8", 141, Layout(8, 1)),
    ("DeepSeek-V3", DEEPSEEK_V3, "FP8", 80, Layout(8, 2)),
    ("Qwen3.5-397B-A17B", QWEN3_5_397B, "FP8", 80, Layout(8, 1)),
    ("Qwen3.5-397B-A17B", QWEN3_5_397B, "FP8", 80, Layout(8, 2)),
    ("Qwen3.5-397B-A17B", QWEN3_5_397B, "bf16", 141, Layout(8, 1)),
    ("Qwen3.5-397B-A17B", QWEN3_5_397B, "bf16", 80, Layout(8, 2)),
]
# The page's assumptions, beside those in test_sizing.py. What is free goes by the GPU's nominal GB.
FREE_MIB = {80: 80_000, 141: 142_000}
LAYER_SECONDS = 30e-6

Plan = Callable[..., Report]


def write_without_weights(cache: Path, config: Config) -> dict[str, str]:
    """As `check` leaves the hub's cache for the id "published/model". Returns the environment that uses it."""
    folder = cache / "models--published--model" / "snapshots" / COMMIT
    folder.mkdir(parents=True, exist_ok=True)
    vocabularies.write_tokenizer(folder, vocabularies.byte_level())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16", "eos_token_id": 1}))
    return {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


def on_gpus(settings: Settings | None) -> Settings:
    return {"world.backend": "cuda", "model.revision": COMMIT, **(settings or {})}


@pytest.fixture
def plan(tmp_path: Path) -> Plan:
    def planned(config: Config, settings: Settings | None = None) -> Report:
        return check("published/model", on_gpus(settings), **write_without_weights(tmp_path, config))

    return planned


def group_bytes(report: Report, name: str) -> list[int]:
    return [int(cell) for cell in report.column(GROUPS, name)]


def test_gemma_4_pays_only_for_its_full_layers_past_the_window(plan: Plan) -> None:
    report = plan(GEMMA_4_31B, {"model.max_context": 32768, "scheduler.kv_cache_mb": 16000})
    (full,), (window,) = group_bytes(report, "full, per token"), group_bytes(report, "window 1024, per token")
    assert full == 10 * 4 * 2 * 512 * 2 <= 90_000  # layers, KV heads, keys and values, head size, bf16
    assert window == 50 * 16 * 2 * 256 * 2
    assert int(report.line("sequences").split()[0]) == 16000 * MIB // (32768 * full + 1024 * window) == 4
    assert "10 layers have 32 query and 4 KV heads of 512" in report.text


@pytest.mark.parametrize("ranks", [1, 8])
def test_deepseek_keeps_only_the_latent_values_on_every_rank(ranks: int, plan: Plan) -> None:
    report = plan(DEEPSEEK_V3, {"world.tensor_parallel": ranks})
    assert report.sizes("KV per token") == [(61 + 1) * (512 + 64) * 2] * ranks  # with the MTP layer
    assert max(report.sizes("KV per token")) <= 72_000
    assert "128 heads of latent attention over 512 + 64 values" in report.line("shape")


def test_latent_attention_refuses_a_cache_in_fp8(tmp_path: Path) -> None:
    env = NO_GPU | write_without_weights(tmp_path, DEEPSEEK_V3)
    done = run_lockstepd(*arguments("published/model", on_gpus({"model.kv_dtype": "fp8"})), env=env)
    assert done.returncode == 1 and "model.kv_dtype is fp8, but the KV cache of multi-head latent" in done.stderr


@pytest.mark.parametrize("kv_dtype", [{}, {"model.kv_dtype": "fp8"}], ids=["bf16", "fp8"])
def test_hundreds_of_qwens_states_fit_beside_its_weights(kv_dtype: Settings, plan: Plan) -> None:
    settings = {"model.max_context": 384, "scheduler.kv_cache_mb": 38000, **kv_dtype}
    report = plan(QWEN3_5_35B, settings | {"scheduler.speculation": "off"})
    matrices = 30 * 32 * 128 * 128 * 4  # layers, value heads, a head's matrix, float32
    (state,) = group_bytes(report, "state, per sequence")
    assert matrices < state < 1.1 * matrices
    assert int(report.line("sequences").split()[0]) > 500
    assert report.line("state").startswith("30 of 40 layers are recurrent")
    # Room for drafts takes at most a key, a change and the convolution's inputs for each of 8 rows, and some rounding.
    (with_drafts,) = group_bytes(
        plan(QWEN3_5_35B, settings | {"scheduler.speculation": "ngram"}), "state, per sequence"
    )
    assert state < with_drafts < state + 1.05 * 30 * 32 * 8 * 128 * (2 + 4 + 3 * 2)


def test_a_cache_without_room_for_one_state_is_refused(tmp_path: Path) -> None:
    env = NO_GPU | write_without_weights(tmp_path, QWEN3_5_35B)
    done = run_lockstepd(*arguments("published/model", on_gpus({"scheduler.kv_cache_mb": 50})), env=env)
    assert done.returncode == 1 and "one page of 32 tokens with a recurrent state takes" in done.stderr


def tokens_per_second(report: Report, config: Config, form: str, layout: Layout) -> float:
    layers = config["num_hidden_layers"]
    unchosen = config.get("num_experts", config.get("n_routed_experts")) - config["num_experts_per_tok"]
    expert_bytes = 3 * config["hidden_size"] * config["moe_intermediate_size"] * (1 if form == "FP8" else 2)
    unread_bytes = (layers - config.get("first_k_dense_replace", 0)) * unchosen * expert_bytes
    seconds = (sum(report.sizes("weights")) * MIB - unread_bytes) / layout.tensor / BYTES_PER_SECOND
    seconds += layers * (2 * REDUCE_SECONDS + LAYER_SECONDS)
    return 1 / (seconds + layout.stages * HOP_SECONDS * (layout.stages > 1))


def test_the_table_is_what_check_gives(plan: Plan, tmp_path: Path) -> None:
    secret = tmp_path / "secret"
    secret.touch(0o600)
    secret.write_text("0123456789abcdef" * 4)
    two_nodes = {"world.nodes": 2, "world.rendezvous": "127.0.0.1:7000", "world.secret_file": secret}
    table = ""
    for name, config, form, gpu_gb, layout in ROWS:
        nodes = two_nodes if layout.ranks > GPUS_PER_NODE else {}
        report = plan(config | QUANTIZATIONS[form], layout.settings | nodes)
        ranks = zip(report.sizes("total"), report.sizes("KV per token"), strict=True)
        kv_tokens = int(min((FREE_MIB[gpu_gb] - fixed_mib) * MIB / token_bytes for fixed_mib, token_bytes in ranks))
        state = f"{max(group_bytes(report, 'state, per sequence')) / MIB:.0f}" if GROUPS in report.text else "none"
        cells = [name, form, f"{'2 nodes of ' * bool(nodes)}{GPUS_PER_NODE} x {gpu_gb} GB", layout]
        cells += [f"{max(report.sizes(column)):,.0f}" for column in ("weights", "total", "KV per token")]
        cells += [state, f"{kv_tokens // 1000:,}k", f"{round(tokens_per_second(report, config, form, layout), -1):.0f}"]
        table += f"| {' | '.join(map(str, cells))} |\n"
    assert f"--- |\n{table}\n" in (ROOT / "docs/scaling.md").read_text(), f"the table should be:\n{table}"
