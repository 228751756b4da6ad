"""Where a reply ends, and what its text holds, on a model whose output is known."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import pytest
from tokenizers import Tokenizer

from tests.fixtures.scripted import encode, write_scripted
from tests.support.daemon import Daemon, Json, wait_until

ALPHABET = ["@", "ABCD", "EF", "GH", "IJKL", "MN", "<|im_end|>", "OP", "QR"]
SEPARATORS = ["#", "x\u2028y", "x\u2029y", "x\u0085\u4e00", "</s>"]
ENDLESS = ["$", "tick", "tock", "tick"]


@dataclass(frozen=True)
class Reciter:
    daemon: Daemon
    tokenizer: Tokenizer

    def ask(self, **fields: object) -> tuple[Json, list[str]]:
        """A choice, and the deltas of the same request streamed, which must add up to it."""
        fields = {"prompt": "@", "temperature": 0, "return_token_ids": True} | fields
        (choice,) = self.daemon.complete(**fields)["choices"]
        parts = [chunk["choices"][0] for chunk in self.daemon.stream("/v1/completions", **fields)]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [choice["finish_reason"]]
        return choice, [part["text"] for part in parts]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Reciter]:
    folder = tmp_path_factory.mktemp("scripted")
    tokenizer = write_scripted(folder, [ALPHABET, SEPARATORS, ENDLESS])
    with Daemon(folder) as daemon:
        yield Reciter(daemon, tokenizer)


@pytest.mark.parametrize(
    ("fields", "deltas", "finish", "reason"),
    [
        ({}, ["ABCD", "EF", "GH", "IJKL", "MN", ""], "stop", None),
        ({"max_tokens": 2}, ["ABCD", "EF"], "length", None),
        ({"stop": "DEFGHIJ"}, ["ABC", "", "", ""], "stop", "DEFGHIJ"),
        ({"stop": "DEFGHIJ", "include_stop_str_in_output": True}, ["ABCD", "EF", "GH", "IJ"], "stop", "DEFGHIJ"),
        ({"stop": "DEFGHIJ", "max_tokens": 3}, ["ABC", "", "DEFGH"], "length", None),
        ({"stop": "DEFGHIJ", "max_tokens": 4}, ["ABC", "", "", ""], "stop", "DEFGHIJ"),
        ({"stop": ["DEFx", "MNx", ""]}, ["ABC", "", "DEFGH", "IJKL", "", "MN"], "stop", None),
        ({"stop": ["KL", "J"]}, ["ABCD", "EF", "GH", "I"], "stop", "J"),
        ({"stop": "AB"}, [""], "stop", "AB"),
        ({"stop": ["B", "H"], "min_tokens": 2}, ["ABCD", "EF", "G"], "stop", "H"),
        ({"stop": "@A", "echo": True, "max_tokens": 2}, ["@ABCD", "EF"], "length", None),
        ({"prompt": "MN", "ignore_eos": True, "max_tokens": 3}, ["", "OP", "QR"], "length", None),
        (
            {"prompt": "MN", "ignore_eos": True, "max_tokens": 2, "skip_special_tokens": False},
            ["<|im_end|>", "OP"],
            "length",
            None,
        ),
    ],
)
def test_where_the_text_ends(reciter: Reciter, fields: Json, deltas: list[str], finish: str, reason: object) -> None:
    choice, streamed = reciter.ask(**fields)
    assert (streamed, choice["finish_reason"], choice["stop_reason"]) == (deltas, finish, reason)


def test_a_stop_token_ends_the_text_and_is_named(reciter: Reciter) -> None:
    (token,) = encode(reciter.tokenizer, "GH")
    choice, _ = reciter.ask(stop_token_ids=[token], ignore_eos=True)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("ABCDEF", "stop", token)


def test_a_stop_string_cancels_the_generation(reciter: Reciter) -> None:
    daemon, tokens = reciter.daemon, 2000
    before = daemon.status()["steps"]
    reply = daemon.complete("$", temperature=0, max_tokens=tokens, stop="kto")
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("tic", 2)
    wait_until(lambda: daemon.status()["kv_pages_used"] == 0, "the pages to come back")
    assert daemon.status()["steps"] - before < tokens


def test_characters_at_which_clients_split_lines_are_escaped(reciter: Reciter) -> None:
    stream = reciter.daemon.stream("/v1/completions", prompt="#", temperature=0, logprobs=1)
    assert "".join(chunk["choices"][0]["text"] for chunk in stream) == "".join(SEPARATORS[1:-1])
    assert stream.raw.decode().splitlines() == stream.raw.decode().split("\n")[:-1]
