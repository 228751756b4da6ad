"""The benchmark's models with experts or quantized weights, a few layers deep, on the GPU with the default batch
limits. So the kernels which the benchmark times are the ones compared with transformers."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.e2e.test_full_size import under_load
from tests.fixtures.checkpoints import Config, encode, strong_distribution
from tests.fixtures.experts import expert_count
from tests.fixtures.full_size import CONFIGS, shallow, write_dequantized, write_full_size
from tests.fixtures.full_size_layouts import has_experts, norms_add_one
from tests.support.adapters import check_all
from tests.support.daemon import Daemon
from tests.support.fp8 import Fp8Oracle
from tests.support.oracle import Oracle, ask, ask_at_once, random_prompts

pytestmark = [pytest.mark.gpu, pytest.mark.gpu_only]

LONG_PROMPT_TOKENS = 4096
# Streams, and the tokens that each generates. Different kernels serve one row, a few, and many.
LOADS = {1: 64, 3: 24, 12: 16, 64: 16, 250: 16}
COMPARED_STREAMS = 13  # transformers takes the experts one by one
# Steps of so few rows never quantize their inputs.
FEW_ROWS = 16
KEY_RANGE, KEY_WEIGHT, ROUTER_NOISE = (24, 32), 0.4, 0.15
ROUTERS = (".mlp.gate.weight", ".mlp.router.weight", ".router.proj.weight")
# Where layers differ in kind, there are two of the commoner one.
DEPTHS = dict.fromkeys(["Qwen3-30B-A3B", "Qwen3-30B-A3B-FP8", "gpt-oss-20b", "8B-int4"], 2)
DEPTHS |= dict.fromkeys(["Qwen3.5-35B-A3B-FP8", "Qwen3.5-27B-FP8", "GLM-4.7-Flash", "Gemma-4-26B-A4B"], 3)


def keyed_routes(config: Config, name: str, make: Callable[[], np.ndarray]) -> np.ndarray | None:
    """Among a hundred experts, bfloat16 would often and rightly choose another one than float32 does. So each token's
    embedding has a large value in as many of its first places as it needs experts, and a router gives each of those
    places to one expert. The layers add too little to change the choice, but enough to move the weights."""
    experts, random = expert_count(config), np.random.default_rng(zlib.crc32(name.encode()))
    is_gemma = config["model_type"] == "gemma4_text"  # its embedding is scaled up, and is its head too
    if name.endswith("embed_tokens.weight"):
        table = make()
        places = random.random((len(table), experts)).argsort()[
            :, : config["top_k_experts" if is_gemma else "num_experts_per_tok"]
        ]
        keys = random.uniform(*KEY_RANGE, places.shape) / (config["hidden_size"] ** 0.5 if is_gemma else 1)
        np.put_along_axis(table, places, encode(keys, "bf16"), 1)
        return table
    if name.endswith("post_attention_layernorm.weight"):
        return np.concatenate([encode(np.ones(experts) - norms_add_one(config), "bf16"), make()[experts:]])
    if name == "model.norm.weight" and is_gemma:  # or the keys would decide the next token
        return np.concatenate([encode(np.zeros(experts), "bf16"), make()[experts:]])
    if name.endswith(ROUTERS):
        router = random.standard_normal((experts, config["hidden_size"])) * ROUTER_NOISE / config["hidden_size"] ** 0.5
        router[np.arange(experts), random.permutation(experts)] = KEY_WEIGHT
        return encode(router, "bf16")
    return None


@pytest.mark.parametrize("name", DEPTHS)
def test_shape_matches_transformers(name: str, serve: Callable[..., Daemon], backend: str, tmp_path: Path) -> None:
    config = shallow(CONFIGS[name], DEPTHS[name])
    edit = partial(keyed_routes, config) if has_experts(config, DEPTHS[name] - 1) else None
    folder = write_full_size(tmp_path / "model", config, strong_distribution, edit)
    daemon = serve(folder, {"scheduler.kv_cache_mb": 1024})
    vocab_size = config["vocab_size"]
    small = {
        "alone": [ask(daemon, random_prompts([FEW_ROWS], vocab_size)[0], 64, echo=False)],
        "five short ones": ask_at_once(
            daemon, [(prompt, 24, False) for prompt in random_prompts([3] * 5, vocab_size, 1)]
        ),
    }
    large = {"4k prompt": [ask(daemon, random_prompts([LONG_PROMPT_TOKENS], vocab_size, 2)[0], 32)]}
    large |= {
        f"{streams} at once": under_load(daemon, streams, tokens, COMPARED_STREAMS) for streams, tokens in LOADS.items()
    }
    daemon.stop()

    plain, modules = write_dequantized(tmp_path / "dequantized", folder, backend)
    oracle = Oracle(plain, backend)
    comparisons = {title: oracle.compare(group) for title, group in small.items()}
    if config.get("quantization_config", {}).get("quant_method") == "fp8":
        oracle = Fp8Oracle(plain, stored=modules, in_blocks=True, device=backend)
    check_all(comparisons | {title: oracle.compare(group) for title, group in large.items()}, backend)
