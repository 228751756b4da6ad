"""Tools, conversations that use them, and what a client makes of a streamed turn."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tests.support.daemon import Daemon, Json
from tests.support.templates import real_template

TRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def trained_with_tools(folder: Path) -> Daemon:
    """Qwen's template has this model's turn markers, and adds tools. It never learnt those, so force its calls."""
    template = folder / "tools.jinja"
    template.write_text(real_template("qwen2_5"), encoding="utf-8")
    return Daemon(TRAINED_MODEL, {"model.chat_template": template, "scheduler.kv_cache_mb": 128})


def tool(name: str, parameters: Json | None = None, description: str = "Looks it up.") -> Json:
    schema = {} if parameters is None else {"parameters": parameters}
    return {"type": "function", "function": {"name": name, "description": description, **schema}}


def call(identifier: str, name: str, arguments: object) -> Json:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def as_sent(messages: list[Json]) -> list[Json]:
    """transformers takes a call's arguments as an object, and OpenAI's clients send them as text."""
    sent = json.loads(json.dumps(messages))
    for message in sent:
        for each in message.get("tool_calls", []):
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
            message["content"] = message["content"] or None
    return sent


def gather(chunks: Iterable[Json], index: int = 0) -> Json:
    """One choice of a stream, in the shape of an unstreamed one."""
    message: Json = {"content": "", "reasoning_content": "", "tool_calls": []}
    finish = None
    for choice in (choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index):
        assert finish is None
        finish = choice["finish_reason"]
        for key in ("content", "reasoning_content"):
            message[key] += choice["delta"].get(key) or ""
        for delta in choice["delta"].get("tool_calls", []):
            if "id" in delta:
                assert delta["index"] == len(message["tool_calls"]) and delta["type"] == "function"
                message["tool_calls"].append(call(delta["id"], delta["function"]["name"], ""))
            else:
                assert delta["index"] == len(message["tool_calls"]) - 1 and set(delta["function"]) == {"arguments"}
            message["tool_calls"][-1]["function"]["arguments"] += delta["function"]["arguments"]
    return {"message": message, "finish_reason": finish}


def calls_of(choice: Json) -> list[tuple[str, Any]]:
    """Each call's name and arguments, which are None if they are no JSON."""

    def read(text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            return None

    functions = (each["function"] for each in choice["message"].get("tool_calls", []))
    return [(function["name"], read(function["arguments"])) for function in functions]
