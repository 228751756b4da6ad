"""Checkpoints that llm-compressor writes, served as it left them."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from tests.bench import fp8_accuracy
from tests.e2e.test_fp8_accuracy import MODEL, scored_by
from tests.e2e.test_quantized_fixtures import SHAPE, decompress, load
from tests.fixtures.checkpoints import write_checkpoint
from tests.fixtures.fp8 import write_widened
from tests.support.daemon import Daemon
from tests.support.fp8 import Fp8Oracle, faults, score_short_prompts
from tests.support.oracle import FLOAT32_MEAN_ERROR, Oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Serve = Callable[..., Daemon]

TOKENS = 1024
VOCAB_SIZE = 512


def compress(folder: Path, source: Path | str, **recipe: object) -> Path:
    """By rounding to the nearest, which needs no data."""
    import transformers
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    oneshot(model=model, recipe=QuantizationModifier(ignore=["lm_head"], **recipe), output_dir=str(folder))
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


class CompressedOracle(Oracle):
    """transformers reads the compressed checkpoint itself."""

    def _load(self, dtype: str) -> Any:
        import transformers

        options = {"dtype": dtype, "quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
        return transformers.AutoModelForCausalLM.from_pretrained(self.model, **options).requires_grad_(False)


def test_smollm2_has_the_perplexity_that_transformers_gives(serve: Serve, tmp_path: Path) -> None:
    """Its hidden size of 576 takes groups of 64, and not the usual 128."""
    import transformers

    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": True}
    model = compress(tmp_path, MODEL, config_groups={"W4A16": {"targets": ["Linear"], "weights": weights}})
    text = fp8_accuracy.default_text()
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"][:TOKENS]
    expected, unquantized = scored_by(CompressedOracle(model), ids), scored_by(Oracle(MODEL), ids)
    print(f"transformers: perplexity {expected.perplexity:.5f}, and {unquantized.perplexity:.5f} before quantizing")
    assert expected.perplexity > 1.01 * unquantized.perplexity
    for world in (1, 3):
        daemon = serve(model, {"scheduler.max_sequences": 1, "model.max_context": TOKENS + 1}, world=world)
        found = fp8_accuracy.score(daemon, text, TOKENS, TOKENS)
        daemon.stop()
        error = np.abs(found.logprobs - expected.logprobs).mean()
        print(f"{world} ranks: perplexity {found.perplexity:.5f}, mean error of a logprob {error:.2g}")
        assert error < FLOAT32_MEAN_ERROR
        assert found.perplexity == pytest.approx(expected.perplexity, rel=FLOAT32_MEAN_ERROR)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "NVFP4A16", "FP8_BLOCK"])
def test_preset_is_served(preset: str, serve: Serve, tmp_path: Path) -> None:
    from compressed_tensors.quantization import QuantizationConfig

    source = write_checkpoint(tmp_path / "source", overrides=SHAPE | {"vocab_size": VOCAB_SIZE})
    model = compress(tmp_path / "saved", source, targets="Linear", scheme=preset)
    settings = json.loads((model / "config.json").read_text())["quantization_config"]
    tensors, config = load(model), QuantizationConfig(**{key: settings[key] for key in ("config_groups", "format")})
    modules = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
    assert len(modules) == 7
    wide = write_widened(tmp_path / "wide", source, {key: decompress(tensors, key, config) for key in modules})
    answers = score_short_prompts(serve(model), VOCAB_SIZE)
    if preset == "FP8_BLOCK":
        assert not faults(Fp8Oracle(wide, stored=modules, in_blocks=True).compare(answers), "cpu")
    else:
        Oracle(wide).compare(answers).check("cpu")
