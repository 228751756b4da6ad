"""What `lockstepd check` says of models with experts, and which of their configurations it refuses."""

from __future__ import annotations

import json
from pathlib import Path

import pytest

from tests.e2e.test_check import check, refusal, write_hollow
from tests.fixtures.checkpoints import Config, make_config


def test_it_describes_the_experts_and_their_shares(tmp_path: Path) -> None:
    model = write_hollow(tmp_path, make_config("glm4_moe", {"moe_intermediate_size": 512}))
    report = check(model, {"world.tensor_parallel": 4})
    assert report.line("shape").startswith("glm4_moe, 3 layers, hidden 128, MLP 200, 4 query")
    assert report.line("experts") == (
        "12 of width 512 in 2 layers, of which a token chooses 3, and a shared one of width 512"
    )
    assert report.line("dealing") == "world.expert_parallel is 2 by default, so an expert lies on 2 ranks"
    assert report.column("Shards", "experts") == ["0-5", "0-5", "6-11", "6-11"]
    assert report.column("Shards", "expert rows") == ["0-255", "256-511"] * 2
    assert report.column("Shards", "shared rows") == ["0-127", "128-255", "256-383", "384-511"]
    report = check(model, {"world.tensor_parallel": 4, "world.expert_parallel": 4})
    assert report.column("Shards", "experts") == ["0-2", "3-5", "6-8", "9-11"]


def test_expert_parallel_must_divide_the_stage(tmp_path: Path) -> None:
    """It is refused before the model is looked for, which might take a long download."""
    said = refusal(tmp_path, {"world.tensor_parallel": 4, "world.expert_parallel": 3})
    assert "world.expert_parallel is 3, but must divide world.tensor_parallel, which is 4" in said


def test_expert_parallel_changes_nothing_without_experts(tiny_model: Path) -> None:
    reports = [check(tiny_model, {"world.tensor_parallel": 2, "world.expert_parallel": runs}) for runs in (1, 2)]
    assert reports[0].ranges("MLP rows") == reports[1].ranges("MLP rows") == [range(128), range(128, 200)]


MIXED_WINDOWS: Config = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
REFUSALS: list[tuple[str, Config, str]] = [
    ("mixtral", {"num_local_experts": 0}, "num_local_experts is 0"),
    ("mixtral", {"num_local_experts": 513}, "num_local_experts is 513"),
    ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9, but the number of experts is 8"),
    ("mixtral", {"num_local_experts": 64, "num_experts_per_tok": 17}, "num_experts_per_tok is 17"),
    ("mixtral", {"hidden_act": "relu"}, '"relu", but only silu and gelu_pytorch_tanh are supported for experts'),
    ("mixtral", {"num_local_experts": 7}, "block_sparse_moe.gate.weight"),
    ("mixtral", {"intermediate_size": 128}, "block_sparse_moe.experts.0.w1.weight"),
    ("qwen3_moe", {"num_local_experts": 4}, "num_experts is 8, but num_local_experts, which means the same, is 4"),
    ("qwen3_moe", {"mlp_only_layers": "0"}, "must be a list of layers' numbers"),
    ("qwen3_moe", {"mlp_only_layers": [1]}, "model.layers.1.mlp.gate_proj.weight"),
    ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
    ("qwen3_moe", {"shared_expert_intermediate_size": 64}, "such a shared expert is not supported"),
    ("glm4_moe", {"n_group": 5}, "n_group is 5, but must divide the 12 experts"),
    ("glm4_moe", {"n_group": 12}, "into groups of two or more"),
    ("glm4_moe", {"topk_group": 4}, "topk_group is 4, but n_group is only 3"),
    ("glm4_moe", {"n_group": 6, "topk_group": 1}, "n_group and topk_group leave only 2 experts"),
    ("glm4_moe", {"routed_scaling_factor": 0}, "routed_scaling_factor is 0"),
    ("glm4_moe", {"n_shared_experts": 0}, "shared_experts"),
    ("minimax_m2", {"scoring_func": "softmax"}, '"softmax", but only sigmoid is supported'),
    ("minimax_m2", {"qk_norm_type": "per_head"}, "only per_layer is supported"),
    ("minimax_m2", {"use_routing_bias": False}, "use_routing_bias is false"),
    ("minimax_m2", {"rotary_dim": 66}, "rotary_dim is 66"),
    ("minimax_m2", {"rotary_dim": 31, "partial_rotary_factor": ...}, "rotary_dim is 31, but must be even"),
    ("mixtral", MIXED_WINDOWS, "layer_types has full_attention, but in mixtral sliding_window applies to every layer"),
    ("qwen3_moe", MIXED_WINDOWS | {"use_sliding_window": True}, "layer_types has full_attention"),
    (
        "qwen3_moe",
        {"model_type": "qwen3_vl_moe", "architectures": [], "text_config": {"norm_topk_prob": False}},
        "norm_topk_prob is false",
    ),
    ("gpt_oss", {"swiglu_limit": 5}, "swiglu_limit is 5, but only 7 is supported"),
    ("gpt_oss", {"intermediate_size": 128}, "mlp.experts.gate_up_proj"),
    ("mixtral", {"model_type": "nemotron_h"}, "Mamba-2 layers"),
    ("mixtral", {"model_type": "deepseek_v32"}, "multi-head latent attention"),
]


@pytest.mark.parametrize(("family", "changes", "cause"), REFUSALS, ids=lambda value: str(value)[:40])
def test_it_refuses_by_name(family: str, changes: Config, cause: str, tmp_path: Path) -> None:
    model = write_hollow(tmp_path, make_config(family))
    (model / "config.json").write_text(json.dumps(make_config(family, changes)))
    assert cause in refusal(model)
