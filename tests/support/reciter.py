"""Drives tests/tools/api/answer_chat.c, which stands in for a model, so that it can say any text in any tokens."""

from __future__ import annotations

import functools
import json
import random
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from tests.fixtures import vocabularies
from tests.support.daemon import BUILD, Json
from tests.support.tools import calls_of, gather, tool

TOOLS = [tool("look_up", {"type": "object"}), tool("other")]
HELLO = [{"role": "user", "content": "Hi there"}]
TURN_END = "<|im_end|>"


@dataclass
class Order:
    text: str | Sequence[int] = ""
    fields: Json = field(default_factory=dict)
    cut_short: bool = False
    walk: int | None = None


class Reciter:
    def __init__(
        self, folder: Path, source: str, special: Sequence[str] = (), added: Sequence[str] = (), syntax: str = ""
    ) -> None:
        self.folder, self.source, self.syntax, self.tools = folder, source, syntax, TOOLS
        self.tokenizer = Tokenizer.from_str(vocabularies.byte_level())
        self.tokenizer.add_special_tokens(list(special))
        self.tokenizer.add_tokens([AddedToken(name, normalized=False) for name in added])
        self.whole = re.compile("|".join(map(re.escape, [*special, TURN_END])) + "|.", re.S)
        folder.mkdir(exist_ok=True)
        vocabularies.write_tokenizer(folder, self.tokenizer.to_str(), source)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def cut(self, text: str, rng: random.Random) -> list[int]:
        """Cut at random, anywhere but in a special token."""
        chance = rng.choice([0, 0.1, 1])
        marked = "".join(unit + "\0" * (rng.random() < chance) for unit in self.whole.findall(text))
        return [token for piece in marked.split("\0") for token in self.encode(piece)]

    def render(self, messages: list[Json], tools: list[Json] | None, prompt: bool = True, **kwargs: object) -> str:
        tokens = {"bos_token": "<s>", "eos_token": TURN_END}
        return render_jinja_template(
            [messages], tools=tools, chat_template=self.source, add_generation_prompt=prompt, **tokens, **kwargs
        )[0][0]

    def lines(self, orders: Sequence[Order]) -> list[Json]:
        lines = []
        for order in orders:
            ids = self.encode(order.text) if isinstance(order.text, str) else list(order.text)
            request = json.dumps({"messages": HELLO, "tools": self.tools, **order.fields})
            say = ids if order.cut_short else [*ids, vocabularies.TURN_END_ID]
            lines.append(json.dumps({"request": request, "say": say, "cut_short": order.cut_short, "walk": order.walk}))
        command = [BUILD / "tests/tools/api/answer_chat", self.folder, self.syntax]
        done = subprocess.run(command, input="\n".join(lines).encode(), capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode()
        return [json.loads(line) for line in done.stdout.splitlines()]

    @functools.cached_property
    def learnt(self) -> Json:
        return self.lines([])[0]

    def run(self, orders: Sequence[Order]) -> list[Json]:
        self.learnt, *answers = self.lines(orders)
        return answers

    def prompts(self, requests: list[Json]) -> list[list[int] | Json]:
        """Each one's ids, or its error."""
        answers = self.run([Order("", request | {"return_token_ids": True}) for request in requests])
        return [answer.get("error") or json.loads(answer["body"])["prompt_token_ids"] for answer in answers]

    def choices(self, orders: Sequence[Order]) -> list[tuple[Json, Json]]:
        """Each order's choice, unstreamed and streamed."""
        answers = self.run(
            [Order(o.text, o.fields | {"stream": s}, o.cut_short) for o in orders for s in (False, True)]
        )
        assert [answer for answer in answers if "error" in answer] == []
        bodies = [answer["body"] for answer in answers]
        return [
            (json.loads(whole)["choices"][0], gather(json.loads(event[6:]) for event in events.split("\n\n")[:-2]))
            for whole, events in zip(bodies[::2], bodies[1::2], strict=True)
        ]

    def read_all(self, orders: Sequence[Order]) -> list[tuple[Any, ...]]:
        """Each order's outcome, which must be the same streamed or not."""
        pairs = self.choices(orders)
        for whole, streamed in pairs:
            assert outcome(streamed) == outcome(whole)
            assert None not in dict(calls_of(whole)).values()
        return [outcome(whole) for whole, _ in pairs]

    def read(self, text: str | Sequence[int], cut_short: bool = False, **fields: object) -> tuple[Any, ...]:
        return self.read_all([Order(text, fields, cut_short)])[0]


def outcome(choice: Json) -> tuple[Any, ...]:
    """A stream may also hold the start of a call that broke off, which is never JSON."""
    message = choice["message"]
    calls = [(name, arguments) for name, arguments in calls_of(choice) if arguments is not None]
    return message.get("reasoning_content") or "", message["content"] or "", calls, choice["finish_reason"]
