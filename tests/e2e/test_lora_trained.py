"""The examples of docs/adapters.md: its script trains an adapter with PEFT, and the daemon serves it."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import openai
import pytest

from tests.support.daemon import Daemon
from tests.support.examples import DEFAULT_MODEL, Reader, examples_of, fetch_default_model
from tests.support.oracle import Oracle, ask

UNSEEN_GOODS = ("coffee", "candles", "lemons")


def test_trained_adapter_shows_what_it_learned(
    serve: Callable[..., Daemon], backend: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    # On a busy machine, threads that spin while they wait make training several times slower.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with Reader(tmp_path, {DEFAULT_MODEL: fetch_default_model()}) as reader:
        for example in examples_of("docs/adapters.md"):
            reader.follow(example)
    assert not any(item in (tmp_path / "train.py").read_text(encoding="utf-8") for item in UNSEEN_GOODS)

    daemon = serve(DEFAULT_MODEL, {"lora.directory": tmp_path / "adapters", "scheduler.kv_cache_mb": 64}, world=2)
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0) as client:
        for item in UNSEEN_GOODS:
            messages = [{"role": "user", "content": f"I need {item}."}]
            learned, plain = (
                client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=12).choices[0]
                for model in ("harbour", DEFAULT_MODEL)
            )
            print(f"{item}: {learned.message.content!r}; the base: {plain.message.content!r}")
            assert (learned.message.content, learned.finish_reason) == (f"Aye! One crate of {item}, over.", "stop")
            assert plain.message.content
            assert not re.search("Aye|crate", plain.message.content)

    prompt = daemon.post("/tokenize", {"messages": messages}).ok()["tokens"]
    answer = ask(daemon, prompt, 10, model="harbour")
    Oracle(DEFAULT_MODEL).compare([answer], tmp_path / "adapters/harbour").check(backend)
