"""Real models' chat templates, read from the packages that ship them, and conversations to render with them."""

from __future__ import annotations

import ast
import functools
import json
import os
import random
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.support.vocabularies import MISTRAL_PACKAGE, packaged_file, real_vocabulary

Json = dict[str, Any]

TRL_VERSION = "1.20.0"


def trl_file(member: str) -> str:
    return packaged_file(f"trl=={TRL_VERSION}", member).decode()


def trl_template_names() -> list[str]:
    return re.findall(r"^trl/chat_templates/(\w+)\.jinja,", trl_file(f"trl-{TRL_VERSION}.dist-info/RECORD"), re.M)


def llama2_template() -> str:
    """Older releases of transformers hold it in the Llama tokenizer's source."""
    source = packaged_file("transformers==4.40.2", "transformers/models/llama/tokenization_llama.py")
    strings = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    template = next(text for text in strings if isinstance(text, str) and "USE_DEFAULT_PROMPT ==" in text)
    return template.replace("USE_DEFAULT_PROMPT", "false")


def mistral_template(version: str) -> str:
    """Runs the generator of Mistral's own package, which needs nothing else of it but three enumerations."""

    def statements(path: str) -> list[ast.stmt]:
        return ast.parse(packaged_file(MISTRAL_PACKAGE, f"mistral_common/{path}.py")).body

    needed = {"SpecialTokens", "TokenizerVersion", "ReasoningEffort"}
    defined = statements("tokens/tokenizers/base") + statements("protocol/instruct/request")
    body = ast.parse("from __future__ import annotations\nfrom enum import StrEnum, auto").body
    body += [node for node in defined if isinstance(node, ast.ClassDef) and node.name in needed]
    generator = statements("integrations/chat_templates/template_generator")
    body += [node for node in generator if not getattr(node, "module", "").startswith("mistral_common")]
    module = sys.modules["mistral_templates"] = types.ModuleType("mistral_templates")
    exec(compile(ast.Module(body, []), module.__name__, "exec"), vars(module))
    config = module.TemplateConfig(module.TokenizerVersion(version), use_special_token_variables=True)
    return module.build_chat_template(config)


def real_template(name: str) -> str:
    """`name` is llama2, smollm2_hub, one of trl_template_names(), or mistral_common_ and a version such as v3."""
    if name.startswith("mistral_common_"):
        return mistral_template(name.removeprefix("mistral_common_"))
    if name == "llama2":
        return llama2_template()
    if name == "smollm2_hub":
        return json.loads((real_vocabulary("smollm2") / "tokenizer_config.json").read_bytes())["chat_template"]
    return trl_file(f"trl/chat_templates/{name}.jinja")


def random_tool(rng: random.Random, texts: list[str], name: str) -> Json:
    schemas = [
        {"type": "string", "enum": rng.sample(texts, 2)},
        {"type": "number", "minimum": -0.5, "default": 1.0},
        {"type": "array", "items": {"type": "integer"}},
        {"type": "object", "properties": {"deep": {"type": "boolean", "description": "d"}}, "required": ["deep"]},
        {"type": ["string", "null"], "nullable": True},
    ]
    names = rng.sample(["city", "Größe", "type", "Unit", "n"], rng.randrange(4))
    properties = {key: {**rng.choice(schemas), "description": rng.choice(texts)} for key in names}
    parameters = {"type": "object", "properties": properties, "required": names[:1]}
    return {"type": "function", "function": {"name": name, "description": rng.choice(texts), "parameters": parameters}}


def random_tool_turn(rng: random.Random, texts: list[str]) -> list[Json]:
    values = [rng.choice(texts), 7, 2.5, 1e-7, True, None, [1, rng.choice(texts)], {"k": rng.choice(texts)}]
    calls = [
        {
            "id": f"call{rng.randrange(10**5):05}",
            "type": "function",
            "function": {"name": "look_up", "arguments": {key: rng.choice(values) for key in ("city", "Größe")}},
        }
        for _ in range(rng.choice([1, 1, 1, 2]))
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": rng.choice(texts)} for call in calls]
    return [{"role": "assistant", "content": rng.choice(["", rng.choice(texts)]), "tool_calls": calls}, *results]


def random_request(rng: random.Random, texts: list[str]) -> Json:
    """Mostly a well-formed chat, at times with tools, reasoning, lists of parts or roles out of order."""
    tools = [random_tool(rng, texts, name) for name in ("look_up", "other")] if rng.random() < 0.3 else None
    messages = [{"role": "system", "content": rng.choice(texts)}] if rng.random() < 0.4 else []
    for _ in range(rng.randrange(1, 4)):
        messages.append({"role": "user", "content": rng.choice(texts)})
        if tools and rng.random() < 0.6:
            messages += random_tool_turn(rng, texts)
        answer, thought = rng.sample(texts, 2)
        forms = [{"content": f"<think>\n{thought}\n</think>\n\n{answer}"}, {"reasoning_content": thought}, {}, {}]
        messages.append({"role": "assistant", "content": answer, **rng.choice(forms)})
    if rng.random() < 0.7:
        messages.pop()
    if rng.random() < 0.1:
        rng.choice(messages)["content"] = [{"type": "text", "text": text} for text in rng.sample(texts, 2)]
    if rng.random() < 0.05:
        rng.shuffle(messages)
    kwargs = rng.choice([{}, {}, {"enable_thinking": False}, {"enable_thinking": True, "date_string": "1 May 2031"}])
    return {"messages": messages, "tools": tools, "add_generation_prompt": rng.random() < 0.7, "kwargs": kwargs}


def templates_in_folder() -> dict[str, Callable[[], str]]:
    """A reader for each template in the folder that LOCKSTEP_TEMPLATES names, if any."""
    folder = os.environ.get("LOCKSTEP_TEMPLATES")
    files = sorted(Path(folder).rglob("*.jinja")) if folder else []
    return {path.name: functools.partial(path.read_text, encoding="utf-8") for path in files}


def known_templates(names: list[str]) -> dict[str, Callable[[], str]]:
    """A reader for each of those and of `names`. A long run adds TRL's, but for their copies for training."""
    if os.environ.get("LOCKSTEP_LONG") == "1":
        names = sorted({*names, *(name for name in trl_template_names() if "training" not in name)})
    return {name: functools.partial(real_template, name) for name in names} | templates_in_folder()


def timeless(text: str) -> str:
    """Some templates print the time of day."""
    return re.sub(r"\d\d:\d\d:\d\d", "12:00:00", text)
