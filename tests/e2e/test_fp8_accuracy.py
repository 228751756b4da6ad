"""A short run of the measurement of FP8's cost, on trained weights from the hub."""

from __future__ import annotations

import numpy as np
import pytest

from tests.bench import fp8_accuracy
from tests.bench.fp8_accuracy import Scores
from tests.support.fp8 import Fp8Oracle
from tests.support.oracle import FLOAT32_WORST_ERROR, Oracle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 128
# Flips make ours another draw of the simulation's noise. Over so many tokens, a mean varies by about a tenth.
NOISE_ALLOWANCE = 1.5


def scored_by(oracle: Oracle, ids: list[int]) -> Scores:
    import torch

    logprobs = oracle.float32(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    return Scores(logprobs[range(len(ids) - 1), ids[1:]].numpy(), logprobs.argmax(-1).numpy())


def test_costs_what_the_simulation_costs(backend: str) -> None:
    import transformers

    text = fp8_accuracy.default_text()
    scores = fp8_accuracy.measure(MODEL, text, TOKENS, TOKENS, backend, ["bf16", "both"])
    print(fp8_accuracy.report(MODEL, scores))
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"][:TOKENS]
    exact, simulated = scored_by(Oracle(MODEL), ids), scored_by(Fp8Oracle(MODEL, weights=True, kv=True), ids)
    base, found = scores["bf16"], scores["both"]
    assert base.perplexity == pytest.approx(exact.perplexity, rel=FLOAT32_WORST_ERROR)
    noise = np.abs(simulated.logprobs - exact.logprobs).mean()
    changed = 1 - simulated.agreement(exact)
    assert noise / NOISE_ALLOWANCE < np.abs(found.logprobs - base.logprobs).mean() < NOISE_ALLOWANCE * noise
    # Three standard errors of the difference between two counts.
    assert 1 - found.agreement(base) < changed + 3 * np.sqrt(2 * changed / TOKENS)
