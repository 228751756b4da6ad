"""The loop of reinforcement learning, on trained weights from the hub: train, save, update and sample."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import openai
import pytest

from tests.support.daemon import LONG, Daemon
from tests.support.oracle import FLOAT32_MEAN_ERROR, FLOAT32_WORST_ERROR
from tests.support.replicas import order
from tests.support.updates import update

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Name a colour, and say in one sentence why you like it."}]
ROUNDS, STEPS, SAMPLES, MAX_TOKENS = 3, 3, 4, 16


def logprobs_of(model: Any, prompt: list[int], replies: list[list[int]]) -> Any:
    """[replies, tokens], as the trainer computes them."""
    import torch

    ids = torch.tensor([prompt + reply for reply in replies])
    logits = model(ids[:, :-1], logits_to_keep=MAX_TOKENS, use_cache=False).logits
    return logits.log_softmax(-1).gather(-1, ids[:, -MAX_TOKENS:, None])[..., 0]


def sample(daemon: Daemon, seed: int) -> tuple[str | None, list[list[int]], np.ndarray]:
    """The version that answered, each reply's tokens, and their logprobs."""
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0) as client:
        reply = client.chat.completions.create(
            model=MODEL,
            messages=QUESTION,
            n=SAMPLES,
            temperature=1,
            seed=seed,
            max_tokens=MAX_TOKENS,
            logprobs=True,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
    logprobs = [[token.logprob for token in choice.logprobs.content] for choice in reply.choices]
    return reply.system_fingerprint, [choice.token_ids for choice in reply.choices], np.array(logprobs)


@pytest.mark.skipif(not LONG, reason="trains a model from the hub; LOCKSTEP_LONG=1 runs it")
@pytest.mark.timeout(1200)
def test_the_samples_have_the_trainers_logprobs_after_each_update(serve: Callable[..., Daemon], tmp_path: Path) -> None:
    """The trainer saves into the same folder each time. In the second round the daemon sleeps while it trains."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    daemon = serve(MODEL, {"model.update_directory": tmp_path, "scheduler.kv_cache_mb": 64})
    fingerprint, replies, _ = sample(daemon, 0)
    seen = {fingerprint}

    for number in range(1, ROUNDS + 1):
        sleeps = number == 2
        if sleeps:
            order(daemon, "/sleep")
        before = copy.deepcopy(model)
        rewards = torch.tensor([float(len(tokenizer.decode(reply))) for reply in replies])
        advantages = (rewards - rewards.mean()) / rewards.std()
        for _ in range(STEPS):
            optimizer.zero_grad()
            (-advantages @ logprobs_of(model, prompt, replies).mean(-1)).backward()
            optimizer.step()
        model.save_pretrained(tmp_path / "policy")
        tokenizer.save_pretrained(tmp_path / "policy")

        began = time.monotonic()
        announced = update(daemon, tmp_path / "policy")
        if sleeps:
            order(daemon, "/wake_up")
        seconds = time.monotonic() - began
        fingerprint, replies, served = sample(daemon, number)
        assert fingerprint == announced and fingerprint not in seen
        seen.add(fingerprint)

        with torch.no_grad():
            error = np.abs(served - logprobs_of(model, prompt, replies).numpy())
            moved = np.abs(served - logprobs_of(before, prompt, replies).numpy()).mean()
        print(f"round {number}: {fingerprint} after {seconds:.1f} s; {tokenizer.decode(replies[0])!r}")
        print(f"  mean error {error.mean():.2g}, worst {error.max():.2g}; against the weights before, {moved:.2g}")
        assert error.mean() <= FLOAT32_MEAN_ERROR and error.max() <= FLOAT32_WORST_ERROR
        assert moved > 100 * FLOAT32_MEAN_ERROR, "the training was too slight to tell the versions apart"
