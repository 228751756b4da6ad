"""GPT-2 with its trained weights, by its id on the hub."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from tests.support.daemon import Daemon, context_of
from tests.support.oracle import Oracle, ask

MODEL = "openai-community/gpt2"
MAX_TOKENS = 20
PROMPTS = ["The Eiffel Tower is located in the city of", "Café owners in Zürich said on Monday that"]


@pytest.fixture(scope="module")
def trained(backend: str) -> Iterator[Daemon]:
    with Daemon(MODEL, {"scheduler.kv_cache_mb": 128}, backend=backend) as daemon:
        yield daemon


def test_greedy_text_and_logprobs_follow_transformers(trained: Daemon, backend: str) -> None:
    import transformers

    tokenizer, oracle = transformers.AutoTokenizer.from_pretrained(MODEL), Oracle(MODEL)
    texts = [choice["text"] for choice in trained.complete(PROMPTS, temperature=0, max_tokens=MAX_TOKENS)["choices"]]
    assert texts[0].startswith(" Paris")
    for prompt, text in zip(PROMPTS, texts, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = oracle.float32.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[0]
        assert prompt + text == tokenizer.decode(tokens)
    oracle.compare([ask(trained, tokenizer.encode(PROMPTS[1]), 8)]).check(backend)


def test_chat_is_refused_for_want_of_a_template(trained: Daemon) -> None:
    reply = trained.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]})
    message = reply.error(400)["message"]
    assert "no chat template" in message and "/v1/completions" in message


def test_context_is_that_of_the_learned_positions(trained: Daemon) -> None:
    assert context_of(trained) == 1024
    assert "1024" in trained.post("/v1/completions", {"prompt": " word" * 1024}).error(400)["message"]
