"""How the families of test_hybrids.py read config.json, what they refuse, and how they are cut. No weights are read."""

from __future__ import annotations

from pathlib import Path

import pytest
from tokenizers import Regex, normalizers, pre_tokenizers

from tests.e2e.test_check import check
from tests.e2e.test_check import refusal as refusal_to_check
from tests.e2e.test_checkpoint import inspect, refusal, write_config
from tests.e2e.test_tokenizer import assert_matches_tokenizers, saved, then_bytes, trained
from tests.fixtures.checkpoints import Config
from tests.fixtures.fp8 import rewrite
from tests.fixtures.hybrids import hybrid_config, write_hybrid

TEXT_TYPES = ["qwen2_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "gemma4_unified_text"]
WHOLE_TYPES = ["qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_unified"]


@pytest.mark.parametrize("model_type", TEXT_TYPES + WHOLE_TYPES)
def test_omitted_keys_have_transformers_defaults(model_type: str, tmp_path: Path) -> None:
    import transformers

    config = {"model_type": model_type} | ({"text_config": {}} if model_type in WHOLE_TYPES else {})
    found = inspect("config", write_config(tmp_path, config))
    transformers.AutoConfig.from_pretrained(tmp_path).to_json_file(tmp_path / "config.json", use_diff=False)
    assert inspect("config", tmp_path) == found


FULL, SLIDING = "full_attention", "sliding_attention"
REFUSALS: list[tuple[str, Config, str]] = [
    ("qwen3_5", {"hidden_act": "gelu"}, '"gelu", but only silu is supported for gated DeltaNet'),
    ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
    ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate is false"),
    ("qwen3_5", {"linear_num_value_heads": 3}, "must be a multiple of linear_num_key_heads, 2"),
    ("qwen3_5", {"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim is 0"),
    ("qwen3_5", {"full_attention_interval": 0}, "full_attention_interval is 0"),
    ("qwen3_5", {"layer_types": [FULL]}, "must list each of the 4 layers"),
    ("qwen3_5", {"layer_types": [SLIDING] * 4}, "only linear_attention and full_attention"),
    ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob is false"),
    ("qwen3_5_moe", {"mlp_only_layers": [1]}, "leaves layer 1 without experts"),
    ("qwen3_next", {"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size is 0"),
    ("gemma4_text", {"use_bidirectional_attention": "all"}, "only causal models"),
    ("gemma4_text", {"global_head_dim": 1024}, "global_head_dim is 1024"),
    ("gemma4_text", {"num_global_key_value_heads": 3}, "layer 2 has 3 KV heads"),
    ("gemma4_text", {"per_layer_config": []}, "must be an object"),
    ("gemma4_text", {"per_layer_config": {"3": {}}}, "one of the 3 layers"),
    ("gemma4_text", {"per_layer_config": {"2": {"intermediate_size": 8}}}, "intermediate_size"),
    ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 128}}}, "layer 1 has other heads"),
    ("gemma4_text", {"num_kv_shared_layers": 1}, "no layer before those has the type of layer 2"),
    ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers is 3"),
    ("gemma4_text", {"enable_moe_block": True}, "needs num_experts, top_k_experts and moe_intermediate_size"),
    ("gemma4_moe", {"top_k_experts": 7}, "top_k_experts is 7"),
    ("gemma4_moe", {"hidden_activation": "relu"}, "only silu and gelu_pytorch_tanh are supported for experts"),
    ("gemma4_e", {"hidden_size_per_layer_input": 20}, "must be a multiple of 16"),
    ("gemma4_e", {"vocab_size_per_layer_input": 100}, "must be at least vocab_size"),
]


@pytest.mark.parametrize(("name", "changes", "cause"), REFUSALS, ids=lambda value: str(value)[:40])
def test_it_refuses_by_name(name: str, changes: Config, cause: str, tmp_path: Path) -> None:
    assert cause in refusal("config", write_config(tmp_path, hybrid_config(name, changes)))


def test_layers_stay_with_the_keys_and_values_that_they_read(tmp_path: Path) -> None:
    """Layers 5 and 6 read those of 2 and 4."""
    types = [SLIDING, FULL, SLIDING, FULL, FULL, SLIDING, FULL]
    model = write_hybrid(tmp_path, "gemma4_e", {"num_hidden_layers": 7, "layer_types": types})
    for stages, layers in {2: ["0-1", "2-6"], 3: ["0", "1", "2-6"]}.items():
        found = check(model, {"world.tensor_parallel": 1, "world.pipeline_parallel": stages}).ranges("layers")
        assert found == [range(int(span[0]), int(span[-1]) + 1) for span in layers]
    assert "the most is 3" in refusal_to_check(model, {"world.tensor_parallel": 1, "world.pipeline_parallel": 4})


def test_a_key_head_goes_to_each_rank_that_needs_it(tmp_path: Path) -> None:
    model = write_hybrid(tmp_path / "model", "qwen3_5_text", {"num_attention_heads": 6})
    report = check(model, {"world.tensor_parallel": 3})
    assert report.ranges("recurrent value heads") == [range(2), range(2, 3), range(3, 4)]
    assert report.ranges("recurrent key heads") == [range(1), range(1, 2), range(1, 2)]
    assert "only 4 recurrent value heads" in refusal_to_check(model, {"world.tensor_parallel": 5})

    def flatten_taps(tensors: Config) -> None:
        tensors.update({name: tensors[name][:, 0].clone() for name in tensors if "conv1d" in name})

    assert "conv1d.weight" in refusal_to_check(rewrite(tmp_path / "flat", model, flatten_taps))


def test_qwen3_5_splits_text_as_tokenizers_does(tmp_path: Path) -> None:
    """Unlike Qwen3's, its pattern keeps combining marks with their letters."""
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

    layout = then_bytes(pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"))
    assert_matches_tokenizers(saved(trained(**layout, normalizer=normalizers.NFC()), tmp_path), 200)
