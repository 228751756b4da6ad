"""The parts of a grammar that hold tool calls: free text, notations and loose schemas; and patterns of raw text.

The writers and readers of notations here follow the description in lib/text/grammar.h, and jsonschema is the judge.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import random
import re
from collections.abc import Iterator
from typing import Any, ClassVar

import pytest

from tests.fixtures.schemas import BOOLEAN, CASES, INTEGER, NULL, STRING, Schema, of, ref, strict
from tests.support.daemon import Json
from tests.support.follower import PIECES, SPECIAL, THINK, Follower, cut, following, write_vocabulary
from tests.support.schemas import validator

CALL, WORD = PIECES.index(b"<call>"), PIECES.index(b"call")
QUOTE = '<|"|>'


@pytest.fixture(scope="module")
def follower(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Follower]:
    with following(write_vocabulary(tmp_path_factory.mktemp("awkward"))) as started:
        yield started


def ask(follower: Follower, *parts: object, **request: object) -> Json:
    answer = follower.ask(source=json.dumps(parts)[1:-1], **request)
    assert "error" not in answer, (parts, answer["error"])
    return answer


def test_a_pattern_matches_raw_text_whole(follower: Follower) -> None:
    texts = ["".join(letters) for length in range(4) for letters in itertools.product('a"\\\né', repeat=length)]
    for pattern in ('a|a"', r"(\\|\n)+é?", "^a*$", "", "[^a]{2}", "^(?!a).+", "(?=.*é).*"):
        accepted = ask(follower, ["regex", "it", pattern], texts=texts)["accepted"]
        assert accepted == [bool(re.fullmatch(pattern, text)) for text in texts], pattern
    assert ask(follower, ["regex", "it", "[^>]*>a"], replies=[[*b"xy>a"], [0xFF, *b">a"]], audit=True)["accepted"] == [
        True,
        False,
    ]
    for pattern, error in ((r"\ba", "In the regex: a word boundary"), ("a^b", "No value satisfies the regex")):
        assert error in follower.ask(source=json.dumps(["regex", "the regex", pattern]))["error"]


def test_free_text_runs_up_to_a_marker_and_never_through_it(follower: Follower) -> None:
    free = ["free", {"<call>": CALL, "": SPECIAL, "<<a": -1}, []]
    marker = ["choice", ["token", CALL], ["text", "<call>"], ["token", SPECIAL]]
    parts = [
        free,
        ["repeat", marker, ["text", "1"], free],
        ["optional", ["text", "names them"], ["token", WORD], ["token", THINK]],
    ]
    symbols = [*b"<>1a", 0xFF, WORD, CALL, THINK, SPECIAL, SPECIAL + 1]
    generator = random.Random(1)
    replies = [list(reply) for length in range(4) for reply in itertools.product(symbols, repeat=length)]
    replies += [generator.choices([*symbols, *b"<>1", WORD], k=6) for _ in range(2000)] + [[*b"<call>"], [*b"<call>1"]]
    for reply, accepted in zip(replies, ask(follower, *parts, replies=replies)["accepted"], strict=True):
        # A parser may drop a special token that is no marker. Only free text takes a named token as its text.
        names = {CALL: b"!", SPECIAL: b"!", SPECIAL + 1: b"~", WORD: b"CALL"}
        outside = re.sub(b"(<call>|!)1", b"1", b"".join(names.get(token) or PIECES[token] for token in reply))
        assert accepted == (not re.search(b"<call>|!|<<a", outside.lower().replace(b"~", b""))), reply
    assert all(ask(follower, *parts, replies=[[*b"x<cal", THINK, CALL, *b"1<"]], audit=True)["accepted"])


def test_free_text_avoids_its_openings(follower: Follower) -> None:
    parts = ["choice", ["text", '{"f": 1}'], ["free", {"</p>": -1}, ['{"f": ', '{"fg":', '{"f":2']]]
    allowed = ['{"f": 1}', "", '{"f"', '{"g": 1}', 'So {"f": 2}', '{"fgh": 1}']
    refused = ['{"f": 2}', '\n { "f" : 1}', '{"fg":', '{"f": 1} and', "a</p>"]
    replies = [cut(text.encode(), random.Random(text)) for text in allowed + refused]
    assert ask(follower, parts, replies=replies, audit=True)["accepted"] == [True] * 6 + [False] * 5


class Tags:
    """A list of arguments in which only the schema tells a string from another value."""

    notation: ClassVar[Json] = {
        "before_key": "<p=",
        "before_text": ">\n",
        "before_value": ">\n",
        "after_value": "\n</p>\n",
        "end": "</p>",
        "python_constants": True,
    }

    def write(self, arguments: Json) -> str:
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
        return "".join(f"<p={key}>\n{text}\n</p>\n" for key, text in texts.items())

    def read(self, text: str, types: dict[str, tuple[type, ...]]) -> Json:
        found = {}
        assert text == "" or text.endswith("</p>\n")
        for argument in text.split("</p>\n")[:-1]:
            match = re.fullmatch("<p=([^>]+)>\n(.*)\n", argument, re.DOTALL)
            assert match, text
            key, found[match[1]] = match[1], match[2]
            with contextlib.suppress(ValueError):
                value = json.loads({"True": "true", "False": "false", "None": "null"}.get(match[2].strip(), match[2]))
                if type(value) in types.get(key, types["*"]):
                    found[key] = value
        return found


class TypedTags(Tags):
    notation: ClassVar[Json] = {
        "tokens": {"<think>": THINK},
        "before_key": '<think>p name="',
        "before_text": '" string="true">',
        "before_value": '" string="false">',
        "after_value": "</p>",
        "separator": "\n",
        "end": "</p>",
    }

    def write(self, arguments: Json) -> str:
        return "\n".join(
            f'<think>p name="{key}" string="{json.dumps(isinstance(value, str))}">'
            f"{value if isinstance(value, str) else json.dumps(value)}</p>"
            for key, value in arguments.items()
        )

    def read(self, text: str, types: dict[str, tuple[type, ...]]) -> Json:
        pattern = re.compile('\n?<think>p name="(.*?)" string="(true|false)">(.*?)</p>', re.DOTALL)
        assert pattern.sub("", text) == ""
        return {key: value if raw == "true" else json.loads(value) for key, raw, value in pattern.findall(text)}


class Quoted(Tags):
    notation: ClassVar[Json] = {"tokens": {QUOTE: SPECIAL}, "quote": QUOTE}

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            keys = sorted(arguments, key=str.lower)
            return "{" + ",".join(f"{key}:{self.write(arguments[key])}" for key in keys) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        return QUOTE + arguments + QUOTE if isinstance(arguments, str) else json.dumps(arguments)

    def read(self, text: str, types: dict[str, tuple[type, ...]]) -> Json:
        pieces = text.split(QUOTE)
        pieces[1::2] = map(json.dumps, pieces[1::2])
        pieces[::2] = (re.sub(r"(?<=[{,])[^:,{}\[\]]+(?=:)", lambda key: json.dumps(key[0]), p) for p in pieces[::2])
        return json.loads("".join(pieces))


class Keywords(Tags):
    notation: ClassVar[Json] = {"before_value": "=", "separator": ", ", "python_constants": True}

    def write(self, arguments: Json) -> str:
        return ", ".join(f"{key}={json.dumps(value)}" for key, value in arguments.items())

    def read(self, text: str, types: dict[str, tuple[type, ...]]) -> Json:
        words = {"True": "true", "False": "false", "None": "null"}
        text = re.sub(r'"(\\.|[^"\\])*"|(True|False|None)(?=[\s,\]}]|$)', lambda x: words.get(x[0], x[0]), text)
        found = {}
        while text:
            key, text = text.split("=", 1)
            found[key], end = json.JSONDecoder().raw_decode(text)
            text = text[end:].removeprefix(", ")
        return found


OTHERS = (type(None), bool, int, float, list, dict)
# Each has the types other than string that its keys allow, valid arguments, and invalid ones.
TOOLS: list[tuple[Schema, dict[str, tuple[type, ...]], list[Json], list[Json]]] = [
    (strict(), {"*": ()}, [{}], [{"a": 1}]),
    (
        of("object", properties={"zip": of(["string", "null"]), "Text": of("string", maxLength=30), "n": INTEGER}),
        {"zip": (type(None),), "n": (int,), "*": ()},
        [{}, {"n": 1, "zip": "123"}, {"Text": 'a "b"\n\\ <é> </p'}, {"Text": "null", "zip": None}, {"Text": ""}],
        [{"n": "a"}, {"Text": "x" * 31}],
    ),
    (
        strict(
            unit=ref("unit"),
            on=BOOLEAN,
            day=of("string", format="date"),
            id=of(["string", "integer"], minimum=5, pattern="^[0-9a]{1,2}$"),
        )
        | {"$defs": {"unit": {"enum": ["C", "1", 'q"']}}},
        {"on": (bool,), "id": (int,), "*": ()},
        [{"unit": unit, "on": True, "day": "2024-02-29", "id": n} for unit, n in (("1", 7), ('q"', "1a"))],
        [
            {"unit": unit, "on": True, "day": day, "id": n}
            for unit, day, n in (("K", "2024-02-29", 7), ("C", "x", 7), ("C", "2024-02-29", 4))
        ],
    ),
    (
        strict(rows=of("array", items=strict(b=of("string", maxLength=4), a=of(["null", "boolean"])), maxItems=2)),
        {"*": (list,)},
        [{"rows": [{"b": 'é"\n', "a": None}]}],
        [{"rows": [{"b": 1, "a": None}]}, {}],
    ),
    (
        {"anyOf": [strict(k={"const": "s"}, v=of("string", pattern="^[1x]$")), strict(k={"const": "n"}, v=INTEGER)]},
        {"v": (int,), "*": ()},
        [{"k": "s", "v": "x"}, {"k": "n", "v": 1}],
        [{"k": "n", "v": "x"}],
    ),
    (of("object", maxProperties=2), {"*": OTHERS}, [{}, {"a_b": "x", "c": {"d": [1]}}], [dict.fromkeys("abc", 1)]),
]


def ids_of(text: str, tokens: dict[str, int]) -> list[int]:
    pieces = re.split(f"({re.escape(QUOTE)}|<think>)", text)
    return [
        token
        for piece in pieces
        for token in ([tokens[piece]] if piece in tokens else cut(piece.encode(), random.Random(text)))
    ]


@pytest.mark.parametrize(
    "syntax", [Tags(), TypedTags(), Quoted(), Keywords()], ids=lambda syntax: type(syntax).__name__
)
def test_arguments_in_a_notation_read_back_valid(follower: Follower, syntax: Tags) -> None:
    tokens = syntax.notation.get("tokens", {})
    for schema, types, valid, invalid in TOOLS:
        part = ["arguments", "it", schema, syntax.notation]
        expected = [validator(schema).is_valid(arguments) for arguments in valid + invalid]
        replies = [ids_of(syntax.write(arguments), tokens) for arguments in valid + invalid]
        answer = ask(follower, part, replies=replies, walks=25)
        assert answer["accepted"] == expected == [True] * len(valid) + [False] * len(invalid), schema
        for ids in answer["walks"]:
            text = b"".join(PIECES[token] if token < SPECIAL else QUOTE.encode() for token in ids).decode()
            assert validator(schema).is_valid(syntax.read(text, types)), text
    schema, _, valid, _ = TOOLS[1]
    reply = ids_of(syntax.write(valid[2] | {"zip": "a"}), tokens)
    assert ask(follower, ["arguments", "it", schema, syntax.notation], replies=[reply], audit=True)["accepted"] == [
        True
    ]


def test_no_string_holds_the_end_of_its_value_or_looks_like_another_type(follower: Follower) -> None:
    schema = of(
        "object", properties={"a": STRING, "b": of("array"), "c": of(["string", "array"], maxItems=0), "d": BOOLEAN}
    )
    texts = [Tags().write(each) for each in ({"a": "x</p>y"}, {"b": ["</p>"]}, {"c": " [1] "}, {"b": "[True]"})]
    texts += [Tags().write(each) for each in ({"a": "[1]"}, {"c": "[1] x"}, {"d": "True"})]
    assert (
        ask(follower, ["arguments", "it", schema, Tags.notation], texts=texts)["accepted"] == [False] * 4 + [True] * 3
    )


def test_no_string_looks_like_a_type_that_the_parser_cannot_rule_out(follower: Follower) -> None:
    """It reads each declaration by itself, matches no patterns, and follows no conditions."""
    strings = of("object", additionalProperties=STRING)
    for schema, may_be_digits in (
        (strings, True),
        (of("object", patternProperties={"^a": STRING}), True),
        (of("object", properties={"a": STRING}, patternProperties={"^b": INTEGER}), True),
        (of("object", patternProperties={"^a": STRING, "^b": INTEGER}), False),
        (of("object", **{"if": True, "then": strict(a=STRING)}), False),
        ({"allOf": [strict(a=of(["string", "integer"])), strict(a=STRING)]}, False),
        ({"anyOf": [strings, strict(a=INTEGER, b=NULL)]}, False),
    ):
        texts = [Tags().write({"a": text}) for text in ("x", "123")]
        answer = ask(follower, ["arguments", "it", schema, Tags.notation], texts=texts)
        assert answer["accepted"] == [True, may_be_digits], schema


def test_each_call_has_its_own_keys(follower: Follower) -> None:
    call = ["arguments", "it", of("object", properties={"a": NULL, "b": NULL}), Keywords.notation]
    texts = ["b=None, a=None;a=None;;", "a=None, a=None;"]
    assert ask(follower, ["repeat", call, ["text", ";"]], texts=texts)["accepted"] == [True, False]


def test_a_loose_schema_loses_only_what_cannot_be_enforced(follower: Follower) -> None:
    def accepted(schema: Schema, *values: object) -> list[bool]:
        return ask(follower, ["loose arguments", "it", schema, None], texts=list(map(json.dumps, values)))["accepted"]

    for part, value in (
        (of("array", items=STRING, uniqueItems=True), ["a", "b"]),
        (of("string", pattern=r"\bword"), "a word"),
        (of("string", **{"not": {"format": "date"}}), "a"),
        ({"oneOf": [INTEGER, of("number")]}, 0.5),
        (of("object", minProperties=2), {"a": 1, "b": 2}),
        (of("object", patternProperties={r"\ba": NULL}, additionalProperties=False), {"a": None}),
        (of("object", properties={}, **{"if": True, "then": strict(a=NULL)}), {"a": None}),
        (of("object", properties={}, **{"$ref": "other.json"}), {"a": None}),
        (of("array", contains=NULL), [1, None]),
        (of("dict", required=True, minLength=-1, properties={"a": "string"}), {"a": "x"}),
    ):
        assert accepted(strict(x=part, n=INTEGER), {"x": value, "n": 1}, {"x": value, "n": "1"}) == [True, False], part
    closed = of("object", properties={"a": NULL}, unevaluatedProperties=False)
    assert accepted(closed, {"a": None}, {"b": None}) == [True, False]
    hopeless = [strict(x=False), strict(x={"multipleOf": 999_983}), {"$ref": "#"}, STRING]
    hopeless += [strict(x={"allOf": [{"pattern": f"^(.{{{prime}}})*$"} for prime in (11, 13, 17, 19, 23)]})]
    for schema in hopeless:
        assert accepted(schema, {"y": 1}, 1) == [True, False], schema
    # The others keep their schemas, and a strict one is still refused.
    tools = [
        ["sequence", ["text", f"{n}"], ["loose arguments", "it", schema, None]]
        for n, schema in enumerate([strict(), *hopeless])
    ]
    assert ask(follower, ["choice", *tools], texts=['0{"y": 1}', "0{}", '1{"y": 1}'])["accepted"] == [False, True, True]
    source = json.dumps(["choice", *tools, ["arguments", "the strict one", hopeless[0], None]])
    assert follower.ask(source=source)["error"] == "No value satisfies the strict one."
    for schema, documents in CASES.values():
        if schema.get("type") == "object":
            assert all(accepted(schema, *documents))
