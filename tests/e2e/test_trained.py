"""Trained weights from the hub, through the official client."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import openai
import pytest

from tests.support.daemon import Daemon
from tests.support.oracle import Oracle, ask

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 24
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [
    {"role": "system", "content": "You tell stories."},
    {"role": "user", "content": "Tell me about a café in Zürich."},
]


@pytest.fixture(scope="module", params=[1, 2])
def trained(request: pytest.FixtureRequest, backend: str) -> Iterator[Daemon]:
    with Daemon(MODEL, {"scheduler.kv_cache_mb": 64}, world=request.param, backend=backend) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def oracle() -> Oracle:
    return Oracle(MODEL)


@pytest.fixture(scope="module")
def expected(oracle: Oracle) -> list[dict[str, Any]]:
    """What transformers makes of each conversation, from its template to its text."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    replies = []
    for messages in (CAPITAL, STORY):
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        tokens = oracle.float32.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[0, len(prompt) :]
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        finish = "stop" if tokens[-1] == tokenizer.eos_token_id else "length"
        replies.append({"messages": messages, "prompt": prompt, "tokens": len(tokens), "text": text, "finish": finish})
    return replies


def test_streamed_answer_is_sensible_and_follows_transformers(trained: Daemon, expected: list[dict[str, Any]]) -> None:
    assert "Paris" in expected[0]["text"]
    with openai.OpenAI(base_url=f"{trained.url}/v1", api_key="unused", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == [MODEL]
        for reply in expected:
            *chunks, last = client.chat.completions.create(
                model=MODEL,
                messages=reply["messages"],
                temperature=0,
                max_tokens=MAX_TOKENS,
                stream=True,
                stream_options={"include_usage": True},
            )
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply["text"]
            assert chunks[-1].choices[0].finish_reason == reply["finish"]
            assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(reply["prompt"]), reply["tokens"])


def test_logprobs_match_transformers(
    trained: Daemon, oracle: Oracle, expected: list[dict[str, Any]], backend: str
) -> None:
    oracle.compare([ask(trained, expected[1]["prompt"], 12)]).check(backend)
