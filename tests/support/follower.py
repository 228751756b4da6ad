"""Asks tests/tools/text/follow.c what a grammar allows."""

from __future__ import annotations

import contextlib
import json
import random
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tests.fixtures import vocabularies
from tests.fixtures.schemas import Schema
from tests.support.daemon import BUILD, Json

AWKWARD = [
    *(
        b'{"',
        b'":',
        b'": "',
        b'", "',
        b'"}',
        b'"]}',
        b"},{",
        b"[[",
        b"]]",
        b"}}",
        b'":[{"',
        b"null}",
        b"1,",
        b"0.",
        b"e-",
    ),
    *(b",\n  ", b"\n}", b'\\"', b"\\u", b"\\ud83d\\u", b'a"', b'"a', b"ab", b"abc", b"xxxx", b"00", b"x" * 30),
    *(
        "é".encode(),
        "é你".encode()[:4],
        "你".encode()[1:] + b'"',
        "😀".encode()[:2],
        b'"' + "😀".encode()[:3],
        b"</p>",
        b"p>\n",
        b"x</",
        b"<call>",
        b"call",
        b"<think>",
    ),
]
PIECES = [bytes([byte]) for byte in range(256)] + AWKWARD
THINK = len(PIECES) - 1
SPECIAL = len(PIECES)  # and the next few


class Follower:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def ask(self, **request: object) -> Json:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def accepted(self, schema: Schema, texts: list[str], **options: object) -> list[bool]:
        answer = self.ask(schema=schema, replies=[cut(text.encode(), random.Random(text)) for text in texts], **options)
        assert "error" not in answer, (schema, answer["error"])
        return answer["accepted"]


@contextlib.contextmanager
def following(folder: Path) -> Iterator[Follower]:
    command = [BUILD / "tests/tools/text/follow", folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Follower(process)
    assert process.returncode == 0


def cut(text: bytes, generator: random.Random) -> list[int]:
    """One of the ways to make `text` of PIECES."""
    ids, at = [], 0
    while at < len(text):
        fitting = [256 + i for i, piece in enumerate(AWKWARD) if text.startswith(piece, at)]
        ids.append(generator.choice([text[at], *fitting, *fitting]))
        at += len(PIECES[ids[-1]])
    return ids


def joined(ids: list[int]) -> bytes:
    return b"".join(PIECES[token] for token in ids)


def write_vocabulary(folder: Path) -> Path:
    """Every byte, and tokens that end inside a character or span several symbols."""
    (folder / "tokenizer.json").write_text(vocabularies.of_pieces(PIECES), encoding="utf-8")
    return folder
