"""A mixture of experts with its trained weights, by its id on the hub. It is a download of 2.7 GB."""

from __future__ import annotations

from typing import Any

import pytest

from tests.support.daemon import LONG, Daemon
from tests.support.oracle import Oracle, ask

pytestmark = pytest.mark.skipif(not LONG, reason="needs LOCKSTEP_LONG=1")

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MAX_TOKENS = 24
# Each with a word that a sensible answer has.
QUESTIONS = {"What is the capital of France?": "Paris", "Which planet is known as the red planet?": "Mars"}
# Without one, the template writes the date into a system message of its own.
SYSTEM = {"role": "system", "content": "You answer briefly."}


@pytest.fixture(scope="module")
def oracle() -> Oracle:
    return Oracle(MODEL)


@pytest.fixture(scope="module")
def expected(oracle: Oracle) -> list[dict[str, Any]]:
    """What transformers makes of each question, from its template to its text."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    replies = []
    for question, word in QUESTIONS.items():
        messages = [SYSTEM, {"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        tokens = oracle.float32.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[0, len(prompt) :]
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        assert word in text
        replies.append({"messages": messages, "prompt": prompt, "tokens": len(tokens), "text": text})
    return replies


@pytest.mark.parametrize(("world", "dealt"), [(1, 1), (3, 1), (3, 3)])
def test_it_chats_as_transformers_does(world: int, dealt: int, oracle: Oracle, expected: list[dict[str, Any]]) -> None:
    with Daemon(MODEL, {"scheduler.kv_cache_mb": 64, "world.expert_parallel": dealt}, world=world) as daemon:
        for reply in expected:
            got = daemon.chat(reply["messages"], temperature=0, max_tokens=MAX_TOKENS)
            print(got["choices"][0]["message"]["content"])
            assert got["choices"][0]["message"]["content"] == reply["text"]
            assert got["usage"]["prompt_tokens"] == len(reply["prompt"])
            assert got["usage"]["completion_tokens"] == reply["tokens"]
        answer = ask(daemon, expected[1]["prompt"], 12)
    oracle.compare([answer]).check("cpu")
