"""The worked example of docs/adapters.md: its script trains an adapter with PEFT, and the daemon serves it."""

from __future__ import annotations

import re
import runpy
from collections.abc import Callable
from pathlib import Path

import openai
import pytest

from tests.support.daemon import ROOT, Daemon
from tests.support.oracle import Oracle, ask

UNSEEN_GOODS = ("coffee", "candles", "lemons")


def test_trained_adapter_shows_what_it_learned(
    serve: Callable[..., Daemon], backend: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    import torch

    # On a busy machine, threads that spin while they wait make training several times slower.
    torch.set_num_threads(1)
    example = (ROOT / "docs/adapters.md").read_text(encoding="utf-8").partition("## A worked example")[2]
    (script,) = re.findall(r"```python\n(.*?)```", example, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(script, encoding="utf-8")
    trained = runpy.run_path("train.py")
    base = trained["BASE"]
    assert not set(UNSEEN_GOODS) & set(trained["GOODS"])

    daemon = serve(base, {"lora.directory": "adapters", "scheduler.kv_cache_mb": 64}, world=2)
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0) as client:
        for item in UNSEEN_GOODS:
            messages = [{"role": "user", "content": f"I need {item}."}]
            learned, plain = (
                client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=12).choices[0]
                for model in ("harbour", base)
            )
            print(f"{item}: {learned.message.content!r}; the base: {plain.message.content!r}")
            assert (learned.message.content, learned.finish_reason) == (f"Aye! One crate of {item}, over.", "stop")
            assert plain.message.content
            assert not re.search("Aye|crate", plain.message.content)

    prompt = trained["tokenizer"].apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    Oracle(base).compare([ask(daemon, prompt, 10, model="harbour")], tmp_path / "adapters/harbour").check(backend)
