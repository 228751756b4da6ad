"""The schema compiler and the matcher, without a daemon, against jsonschema and Python's `re`."""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
import json
import math
import random
import re
import statistics
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from tokenizers import Tokenizer

from tests.fixtures.schemas import BOOLEAN, CASES, INTEGER, NULL, PERSON, SOMEONE, STRING, Schema, of, ref, strict
from tests.support.daemon import LONG, is_sanitized
from tests.support.follower import SPECIAL, THINK, Follower, following, joined, write_vocabulary
from tests.support.schemas import check, validator
from tests.support.vocabularies import real_vocabulary

ROUNDS = 10 if LONG else 1
CHARACTERS = 'abcx019 ,-."\\/\n\t\x00\x7féèαω你\u2028\uffff😀😏\U0010ffff'


@pytest.fixture(scope="module")
def awkward(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_vocabulary(tmp_path_factory.mktemp("awkward"))


@pytest.fixture(scope="module")
def follower(awkward: Path) -> Iterator[Follower]:
    with following(awkward) as started:
        yield started


def spellings(value: object) -> list[str]:
    return [
        json.dumps(value),
        json.dumps(value, ensure_ascii=False, separators=(",", ":")),
        json.dumps(value, ensure_ascii=False, indent=2),
        re.sub(r"(?<!\\)\\u([0-9a-f]{4})", lambda found: "\\u" + found[1].upper(), json.dumps(value, indent="\t")),
    ]


def mutated(value: Any, generator: random.Random) -> Any:
    """A value nearby, valid or not. It gains no key, and keeps the order of those that it has."""
    choose = generator.choice
    if generator.random() < 0.05:
        return choose([None, True, 5, 0.5, "x", [], {}])
    if isinstance(value, dict) and value:
        key = choose(list(value))
        drops = generator.random() < 0.2
        return {k: mutated(v, generator) if k == key else v for k, v in value.items() if k != key or not drops}
    if isinstance(value, list) and value:
        at = generator.randrange(len(value))
        return value[:at] + choose([[], [value[at]] * 2, [mutated(value[at], generator)]]) + value[at + 1 :]
    if isinstance(value, str):
        at = generator.randint(0, len(value))
        return value[:at] + choose(["", choose(CHARACTERS), choose(value or "x")]) + value[at + choose([0, 1]) :]
    if isinstance(value, int | float) and not isinstance(value, bool):
        changed = round(choose([value + 1, value - 1, -value, value * 10, value + 0.25, value - 0.125]), 3)
        return value if abs(changed) > 1e15 else int(changed) if changed == int(changed) else changed
    return value


@pytest.mark.parametrize("name", CASES)
def test_the_masks_allow_what_is_valid_and_nothing_else(follower: Follower, name: str) -> None:
    schema, documents = CASES[name]
    judge, generator = validator(schema), random.Random(name)
    assert all(map(judge.is_valid, documents))
    values = list(documents)
    for _ in range(40 * ROUNDS):
        values.append(mutated(generator.choice(documents if generator.random() < 0.7 else values), generator))
    texts = [(value, text) for value in values for text in spellings(value)]
    # jsonschema's formats are laxer than the standards, and to Python a $ also matches before a last line end.
    is_lax = '"format"' in json.dumps(schema)
    for (value, text), accepted in zip(texts, follower.accepted(schema, [text for _, text in texts]), strict=True):
        if accepted or value in documents or not (is_lax or ('\\n"' in text and "pattern" in json.dumps(schema))):
            assert accepted == judge.is_valid(value), text

    walks = follower.ask(schema=schema, walks=30 * ROUNDS)["walks"]
    assert len(walks) > 10 * ROUNDS
    for ids in walks:
        check(schema, joined(ids))


def test_masks_agree_with_single_tokens_however_little_effort_and_memory_there_is(follower: Follower) -> None:
    for name in ("lengths", "overlapping", "extras", "search", "foreign names", "tuple"):
        schema, documents = CASES[name]
        assert all(follower.accepted(schema, [spellings(documents[-1])[1]], audit=True))
    plain = follower.ask(schema=PERSON, walks=10)
    cramped = follower.ask(schema=PERSON, walks=10, effort=300, cache_bytes=60_000)
    assert cramped["walks"] == plain["walks"] and cramped["bytes"] < plain["bytes"] / 2


def test_malformed_json_is_never_allowed(follower: Follower) -> None:
    texts = [b"01", b"1.", b"-", b"+1", b".5", b"[1,]", b"[,1]", b'{"a"}', b'{"a":1,}', b"nul", b"NaN", b"1 ", b'"\n"']
    texts += [
        b'"\\x"',
        b'"\\u12"',
        b'"\\ud83d"',
        b'"\\ude00"',
        b'"\\ud83d\\u0041"',
        b'"\x80"',
        b'"\xc3"',
        b'"\xc0\x80"',
    ]
    texts += [b'"\xe0\x9f\xbf"', b'"\xed\xa0\x80"', b'"\xf0\x8f\xbf\xbf"', b'"\xf4\x90\x80\x80"']
    texts += [b"[  1]", b"[\n\n1]", b"[\n" + b" " * 41 + b"1]", b" " * 5 + b"1"]
    replies = [list(text) for text in texts] + [[ord('"'), SPECIAL, ord('"')]]
    assert not any(follower.ask(schema={}, replies=replies)["accepted"])


def random_pattern(generator: random.Random, depth: int = 0) -> str:
    def term() -> str:
        if generator.random() < 0.1:
            return generator.choice("^$")
        atoms = ["a", "b", "é", ".", "[ab]", "[^a]", r"\d", r"\D", r"\s", r"[\w-]", r"[^\W]", r"\u00e9", r"\."]
        atom = f"({random_pattern(generator, depth + 1)})" if depth < 2 and generator.random() < 0.25 else None
        if atom is None:
            atom = generator.choice([choice for choice in atoms if "w" not in choice.lower()] if depth else atoms)
        return atom + generator.choice(["", "", "", "*", "+", "?", "{2}", "{1,2}", "{2,}", "*?"])

    branches = generator.choice([1, 1, 2])
    return "|".join("".join(term() for _ in range(generator.randint(0, 3))) for _ in range(branches))


def test_patterns_match_as_in_python(follower: Follower) -> None:
    generator = random.Random(1)
    texts = ["".join(letters) for length in range(4) for letters in itertools.product("ab1é ", repeat=length)]
    refusals = []
    for _ in range(150 * ROUNDS):
        form = generator.choice(["{}", "^(?:{})$"] * 2 + ["^(?!{1})(?:{0})", "^(?={1})(?!{2})(?:{0})$"])
        # In a negative lookahead \w also holds é.
        pattern = form.format(random_pattern(generator), random_pattern(generator, 2), random_pattern(generator, 2))
        least, most = generator.choice([(0, 99), (0, 2), (2, 3), (3, 99)])
        schema = of(["string", "null"], pattern=pattern, minLength=least, maxLength=most)
        answer = follower.ask(schema=schema, replies=[list(f'"{text}"'.encode()) for text in texts], walks=3)
        if "error" in answer:
            refusals.append(answer["error"])
            continue
        for text, accepted in zip(texts, answer["accepted"], strict=True):
            expected = bool(re.search(pattern, text, re.ASCII)) and least <= len(text) <= most
            assert accepted == expected, (schema, text)
    print(f"{len(refusals)} of {150 * ROUNDS} were refused")
    # Now and then a random pattern is explosive.
    assert len(refusals) < ROUNDS and all("too complex" in error for error in refusals), refusals


def test_classes_hold_what_the_dialects_agree_on(follower: Follower) -> None:
    for pattern, allowed, refused in (
        (r"^\w$", "a_0", "é-"),
        (r"^\W$", "-€", "éa"),
        (r"^\D$", "aé", "1٣"),
        (r"^[\s\S]$", "a \x85\ufeff\n", ""),
        (r"^\p{Lu}$", "AÉ", "aé1"),
        (r"^[^\P{L}b]$", "a你", "b1"),
        (r"^\ud83d\ude00|^\u{1F60F}|^\x41|^[\b]", "😀😏A\b", "😁"),
    ):
        accepted = follower.accepted(of("string", pattern=pattern), [json.dumps(text) for text in allowed + refused])
        assert accepted == [True] * len(allowed) + [False] * len(refused), pattern


def test_numbers_obey_their_bounds_exactly(follower: Follower) -> None:
    generator = random.Random(2)
    edges = ["-1000", "-99.95", "-10", "-1", "-0.05", "0", "0.05", "0.5", "1", "1.05", "9", "10", "19.5", "100", "1001"]
    steps = ["0", "1", "-1", "0.01", "-0.01", "0.5", "10"]
    texts = sorted({f"{float(Fraction(e) + Fraction(s)):.2f}".removesuffix(".00") for e in edges for s in steps})
    tests = {
        "minimum": lambda x, bound: x >= bound,
        "maximum": lambda x, bound: x <= bound,
        "exclusiveMinimum": lambda x, bound: x > bound,
        "exclusiveMaximum": lambda x, bound: x < bound,
        "multipleOf": lambda x, factor: x % factor == 0,
    }
    for _ in range(150 * ROUNDS):
        kind = generator.choice(["integer", "number"])
        rules = {
            name: generator.choice(["0.01", "0.5", "1.5", "3", "10"] if name == "multipleOf" else edges)
            for name in generator.sample(sorted(tests), generator.randint(1, 3))
        }
        schema = of([kind, "null"], **{name: json.loads(bound) for name, bound in rules.items()})
        answer = follower.ask(schema=schema, replies=[list(text.encode()) for text in texts], walks=5)
        walked = [joined(ids).decode().strip() for ids in answer["walks"]]
        for text, accepted in [*zip(texts, answer["accepted"], strict=True), *((text, True) for text in walked)]:
            if text != "null":
                obeys = all(tests[name](Fraction(text), Fraction(bound)) for name, bound in rules.items())
                assert accepted == (obeys and (kind == "number" or "." not in text)), (schema, text)
    # A client would read these two as 1.
    below_one = of("number", exclusiveMaximum=1)
    assert follower.accepted(below_one, ["0.9999999999999999", "0.99999999999999999"]) == [True, False]
    assert follower.accepted(of("integer", maximum=2**63 - 1), [str(2**63 - 1), str(2**63)]) == [True, False]
    assert follower.accepted(of("integer", minimum=1, exclusiveMinimum=True), ["1", "2"]) == [False, True]


def assert_judged_alike(follower: Follower, schema: Schema, values: list[Any], meaning: Schema | None = None) -> None:
    """The masks take those of the values that jsonschema finds valid under `meaning`, or else under the schema."""
    expected = [validator(meaning or schema).is_valid(value) for value in values]
    assert follower.accepted(schema, [json.dumps(value) for value in values]) == expected, schema


def test_nullable_adds_null_to_any_schema(follower: Follower) -> None:
    values = [None, "a", "b", 1]
    for schema in (STRING, of("string", enum=["a"]), {"anyOf": [STRING, INTEGER]}, {"allOf": [ref("a")]}):
        named = {"$defs": {"a": {"const": "a"}}}
        assert_judged_alike(follower, named | schema | {"nullable": True}, values, named | {"anyOf": [schema, NULL]})
        assert_judged_alike(follower, named | schema | {"nullable": False}, values)
    assert_judged_alike(follower, {"allOf": [STRING, STRING | {"nullable": True}]}, values)


def test_not_of_everything_is_false(follower: Follower) -> None:
    assert_judged_alike(follower, {"anyOf": [{"not": {}}, STRING]}, ["a", 1, None, {}])
    assert_judged_alike(follower, of("object", properties={"a": of("null", **{"not": True})}), [{}, {"a": None}])


def test_the_schemas_of_a_grammar_share_their_strings_but_not_their_references(follower: Follower) -> None:
    def schema(n: int) -> Schema:
        return strict(to=of("string", format="email", pattern="^[a-z]"), n=ref("n")) | {"$defs": {"n": {"const": n}}}

    source = json.dumps(["choice", *(["sequence", ["text", f"{n}"], ["object", "it", schema(n)]] for n in range(256))])
    cases = [(n, {"to": to, "n": m}) for n in (0, 255) for m in (0, 255) for to in ("a@b.cc", "A@b.cc", "a")]
    answer = follower.ask(source=source, replies=[list(f"{n}{json.dumps(value)}".encode()) for n, value in cases])
    assert answer.get("accepted") == [validator(schema(n)).is_valid(value) for n, value in cases], answer


def test_references_follow_ids_and_anchors(follower: Follower) -> None:
    values = [[None], ["a"], [1], [True], None]
    inner = {"$id": "urn:inner", "$defs": {"n": NULL | {"$anchor": "x"}}, **of("array", items=ref("n"))}
    named = {
        "data": {"x-note": {"$id": "../c/file.json"}},
        "inner": inner,
        "n": STRING | {"$anchor": "x"},
        "file": INTEGER | {"$id": "../c/file.json"},
    }
    root = {"$id": "https://example.org/a/b/root.json", "$defs": named}
    for target in ("#x", "root.json#x", "urn:inner#x", "urn:inner#/$defs/n", "/a/c/file.json", "./../c/file.json#"):
        assert_judged_alike(follower, root | of("array", items={"$ref": target}), values)
    assert_judged_alike(follower, root | ref("inner"), values)
    for draft, keyword in (("04", "id"), ("07", "$id")):
        old = {"$schema": f"http://json-schema.org/draft-{draft}/schema#", "definitions": {"a": NULL | {keyword: "#x"}}}
        assert follower.accepted(old | {"$ref": "#x"}, ["null", "1"]) == [True, False]


def test_a_whole_number_may_be_written_either_way(follower: Follower) -> None:
    texts = ["-2", "-2.0", "1", "1.0", "2", "1.5", "[1.0]", f"{2**53 + 1}", f"{2**53 + 1}.0"]
    for schema in ({"const": -2.0}, {"enum": [1, 1.5, [1], 2**53 + 1]}):
        assert follower.accepted(schema, texts) == [validator(schema).is_valid(json.loads(text)) for text in texts]
    assert follower.accepted(of("integer", enum=[-2.0, 1]), texts[:4]) == [True, False, True, False]


def test_ipv6_may_end_in_ipv4(follower: Follower) -> None:
    heads = [":".join("a" * before) + "::" + "b:" * after for before in range(8) for after in range(8)]
    heads += ["f:" * groups for groups in range(8)]
    addresses = [head + tail for head in heads for tail in ("192.168.0.1", "1.2.3", "1.2.3.256", "c")]
    assert_judged_alike(follower, of("string", format="ipv6"), addresses)


def test_a_skipped_optional_key_may_come_later_and_only_once(follower: Follower) -> None:
    """Capitals are required. They keep their order, and no key comes before one of them that precedes it."""
    for names, bounds in itertools.product(("abcd", "aBcD", "AbCd"), ({}, {"minProperties": 3}, {"maxProperties": 3})):
        required = [name for name in names if name.isupper()]
        schema = of("object", properties=dict.fromkeys(names, NULL), required=required, **bounds)
        orders = [order for length in range(6) for order in itertools.product(names, repeat=length)]
        texts = ["{" + ", ".join(f'"{key}": null' for key in order) + "}" for order in orders]
        for order, accepted in zip(orders, follower.ask(schema=schema, texts=texts)["accepted"], strict=True):
            valid = len(set(order)) == len(order) and validator(schema).is_valid(dict.fromkeys(order))
            in_order = all(
                first in order[:at]
                for at, key in enumerate(order)
                for first in required
                if names.index(first) < names.index(key)
            )
            assert accepted == (valid and in_order), (schema, order)
        for ids in follower.ask(schema=schema, walks=10)["walks"]:
            check(schema, joined(ids))


def test_a_key_that_only_a_branch_requires_may_come_later(follower: Follower) -> None:
    branches = [{"properties": {"shape": {"const": shape}}, "required": [size]} for shape, size in ("or", "xs")]
    schema = of("object", properties={"r": INTEGER, "s": INTEGER, "shape": STRING}, required=["shape"], oneOf=branches)
    values = [{"shape": shape, size: 1} for shape in "ox" for size in "rs"] + [{"r": 1, "shape": "o"}, {"shape": "o"}]
    assert_judged_alike(follower, schema, values)


def test_hundreds_of_optional_keys_in_any_order(follower: Follower) -> None:
    names = [f"key_{index}" for index in range(400)]
    schema = of("object", properties=dict.fromkeys(names, INTEGER))
    random.Random(5).shuffle(names)
    text = json.dumps(dict.fromkeys(names, 1))
    answer = follower.ask(schema=schema, texts=[text, text[:-1] + ', "key_7": 1}'], cache_bytes=1 << 20)
    assert answer["accepted"] == [True, False] and answer["bytes"] < 4 << 20


def test_a_key_that_no_value_satisfies_leads_into_no_corner(follower: Follower) -> None:
    never = strict(again=ref("never"))
    named = {"$defs": {"never": never}}
    for inner in (
        of("object", properties={"a": NULL, "b": ref("never"), "c": NULL}),
        of("object", properties={"a": NULL, "b": ref("never"), "c": NULL}, required=["b"]),
        of("object", properties={"a": NULL, "b": ref("never")}, required=["a"], minProperties=2),
        of("object", properties={"a": NULL, "b": ref("never")}, minProperties=2),
    ):
        schema = named | {"anyOf": [inner, NULL]}
        for ids in follower.ask(schema=schema, walks=20)["walks"]:
            check(schema, joined(ids))


def test_any_of_the_keys_may_make_up_the_least_number(follower: Follower) -> None:
    keys = {"again": {"$ref": "#"}, "never": {"enum": []}, "a": NULL, "b": NULL}
    flat = {"a": None, "b": None}
    values = [flat, {"a": None}, {"b": None, "again": flat}, {"again": flat}]
    assert_judged_alike(follower, of("object", properties=keys, minProperties=2), values)
    assert "No value" in follower.ask(schema=of("object", properties=keys, minProperties=3))["error"]


def test_unique_items_from_a_list(follower: Follower) -> None:
    arrays = [list(items) for length in range(5) for items in itertools.product(["a", 1, True, None], repeat=length)]
    for items in (
        {"enum": ["a", 1, 1.0, None]},
        of(["boolean", "null"]),
        {"anyOf": [{"const": "a"}, {"enum": ["a", 1]}]},
    ):
        for bounds in ({}, {"minItems": 2, "maxItems": 2}, {"minItems": 4}):
            schema = of(["array", "null"], items=items, uniqueItems=True, **bounds)
            assert_judged_alike(follower, schema, arrays)
            for ids in follower.ask(schema=schema, walks=5)["walks"]:
                check(schema, joined(ids))


def test_pattern_properties(follower: Follower) -> None:
    patterns = {"^a": of(["integer", "null"]), "b$": of(["integer", "string"])}
    objects = [{key: value} for key in ("a", "ab", "b", "c", "abb", "aé") for value in (1, -1, None, "x", True)]
    for others in (False, BOOLEAN):
        schema = of(
            "object", properties={"abb": {"minimum": 0}}, patternProperties=patterns, additionalProperties=others
        )
        assert_judged_alike(follower, schema, objects)
    undeclared = of("object", patternProperties=patterns)
    assert follower.accepted(undeclared, ['{"a": 1, "b": "x"}', '{"c": 1}']) == [True, False]
    # To Python, these keys match.
    digits = of("object", patternProperties={r"^\d$": NULL}, additionalProperties=INTEGER)
    assert follower.accepted(digits, ['{"٣": 1}', '{"1\\n": 1}', '{"x": 1}']) == [False, False, True]


def test_the_usual_logic_loses_no_value(follower: Follower) -> None:
    base = of(
        "object", properties={"kind": {"enum": ["x", "y", "z"]}, "a": INTEGER, "b": INTEGER}, additionalProperties=False
    )
    choices = itertools.product(["x", "y", "z", None], [0, 5, None], [0, None])
    objects = [
        {key: value for key, value in zip(base["properties"], row, strict=True) if value is not None} for row in choices
    ]

    def when(kind: str, then: Schema) -> Schema:
        return {"if": {"properties": {"kind": {"const": kind}}}, "then": then}

    for logic in (
        {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"oneOf": [{"properties": {"a": {"minimum": 3}}}, {"properties": {"kind": {"const": "x"}}}]},
        {"not": {"required": ["a", "b"]}},
        {"not": {"properties": {"a": {"const": 0}, "kind": {"pattern": "x"}}}},
        {"dependentRequired": {"a": ["b"], "b": ["kind"]}},
        {"dependentSchemas": {"b": {"properties": {"a": {"maximum": 1}}}}},
        when("x", {"required": ["a"]}) | {"else": {"not": {"required": ["b"]}}},
        {"allOf": [when("x", {"required": ["a"]}), when("y", {"required": ["b"]})]},
    ):
        assert_judged_alike(follower, base | logic, objects)
    assert_judged_alike(follower, base | {"enum": [*objects[:9], {"c": 1}], "required": ["a"]}, [*objects, {"c": 1}])
    kinds = [f"kind {n}" for n in range(40)]
    many = strict(kind={"enum": kinds}, a=INTEGER)
    many["allOf"] = [when(kind, {"properties": {"a": {"const": n}}}) for n, kind in enumerate(kinds)]
    assert_judged_alike(follower, many, [{"kind": kind, "a": n} for kind in kinds for n in (0, 39)])


SMALL_VALUES: list[Any] = [None, True, 0, 1, 2.5, "", "a", "ab", [], [0], ["a", 0], [1, 1]]
SMALL_VALUES += [{}, *({key: value} for key in "ab" for value in (0, "a", None, {"a": 0})), {"a": 1, "b": "a"}]


def random_schema(generator: random.Random, depth: int = 0) -> Schema:
    choose = generator.choice

    def inner() -> Schema | bool:
        return random_schema(generator, depth + 1) if generator.random() < 0.9 else choose([True, False])

    leaves = [
        lambda: {"type": choose(["object", "array", "string", "integer", "number", ["null", "boolean", "object"]])},
        lambda: {"enum": generator.sample(SMALL_VALUES, 3)},
        lambda: {"const": choose(SMALL_VALUES)},
        lambda: {"required": generator.sample("ab", choose([1, 2]))},
        lambda: {choose(["min", "max"]) + choose(["Length", "Items", "Properties"]): choose([0, 1, 2])},
        lambda: {choose(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]): choose([1, 2])},
        lambda: {"pattern": choose(["^a", "b$", r"^\w*$"])},
        lambda: {"dependentRequired": {choose("ab"): [choose("ab")]}},
    ]
    branches = [
        lambda: {choose(["oneOf", "oneOf", "anyOf", "allOf"]): [inner() for _ in range(choose([2, 3]))]},
        lambda: {choose(["not", "not", "items", "contains", "additionalProperties", "propertyNames"]): inner()},
        lambda: {"properties": {key: inner() for key in generator.sample("ab", choose([1, 2]))}},
        lambda: {"properties": {choose("ab"): {"$ref": "#"}}},
        lambda: {"patternProperties": {choose(["^a", "b", r"\w"]): inner()}},
        lambda: {"if": inner(), choose(["then", "else"]): inner(), "then": inner()},
        lambda: {"dependentSchemas": {choose("ab"): inner()}},
        lambda: {"prefixItems": [inner()]},
    ]
    schema: Schema = {}
    for _ in range(choose([1, 2, 3 - depth // 2])):
        schema |= choose(branches if generator.random() < 0.7 - 0.3 * depth else leaves)()
    return schema


def test_random_logic_lets_nothing_invalid_through(follower: Follower) -> None:
    generator, texts, compiled = random.Random(6), [json.dumps(value) for value in SMALL_VALUES], 0
    for _ in range(200 * ROUNDS**2):
        schema = random_schema(generator)
        answer = follower.ask(schema=schema, texts=texts, walks=4)
        if "error" in answer:
            assert re.search("cannot be enforced|No value satisfies|too (complex|large)|more than", answer["error"]), (
                schema
            )
            continue
        compiled += 1
        for text in [*itertools.compress(texts, answer["accepted"]), *map(joined, answer["walks"])]:
            assert validator(schema).is_valid(json.loads(text)), (schema, text)
    assert compiled > 150 * ROUNDS**2


def test_a_leading_bracket_is_a_member_of_its_class(follower: Follower) -> None:
    for pattern in ("^[^]]$", "^[]a]+$", "^[]-a]$", r"^[^]\s]$", r"^[\[:]$"):
        assert_judged_alike(follower, of("string", pattern=pattern), ["a", "]", "a]", "^", ":", " ", ""])
    # Only ECMA-262 can read this one.
    assert follower.accepted(of("string", pattern=r"^[^]\]$"), ['"a]"', '"a"']) == [True, False]


def test_lookaheads_at_the_start(follower: Follower) -> None:
    zod = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
    addresses = ["o'neil.x+y@mail.example.org", ".a@b.cc", "a..b@c.dd", "a.@b.cc", "a!@b.cc", "a@b"]
    # What Python alone would match must be forbidden too.
    texts = ["a", "a\n", "٣", "é", "\rb", "aB1", "aB", "-", ""]
    forbidding = [r"^(?!\d)", r"^(?!\w)", "^(?!.*b)", "^(?!a$)", r"^a(?!$\s)", r"^(?=.*[A-Z])(?=.*1).{3,}$"]
    for schema, values in [
        (of("string", pattern=zod), addresses),
        (of("string", format="email", pattern=zod, maxLength=30), addresses),
        *((of("string", pattern=pattern), texts) for pattern in forbidding),
    ]:
        assert_judged_alike(follower, schema, values)
        for ids in follower.ask(schema=schema, walks=5)["walks"]:
            check(schema, joined(ids))


def test_lookaheads_further_on(follower: Follower) -> None:
    generator = random.Random(3)
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("ab1", repeat=length)]
    forms = ["^(?:{})(?={})(?:{})$", "(?:{})(?!{})(?:{})", "^(?:{}|(?!{}){})?b$", "a(?={0})(?:{2})(?!{1})"]
    refusals = []
    for _ in range(100 * ROUNDS):
        parts = [re.sub(r"(?<!\[)\^", "", random_pattern(generator, 2)) for _ in range(3)]
        schema = of(["string", "null"], pattern=generator.choice(forms).format(*parts))
        if error := follower.ask(schema=schema).get("error"):
            refusals.append(error)
        else:
            assert_judged_alike(follower, schema, texts)
    print(f"{len(refusals)} of {100 * ROUNDS} were refused")
    assert len(refusals) < ROUNDS and all("too complex" in error for error in refusals), refusals
    name = of("string", pattern=r"^\p{Lu}(?!.*--)[\p{L}-]{1,10}$")
    assert follower.accepted(name, ['"Éa-b"', '"Éa--b"', '"éa"']) == [True, False, False]
    # A sum of five digits, two of them decimals.
    money = of("string", pattern=r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}$|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)")
    assert_judged_alike(follower, money, ["", "-", "123", "1234", "-123.45", "1.234", "001.2300", ".5", "1.2.3"])


def test_a_bounded_number_may_have_an_exponent(follower: Follower) -> None:
    generator = random.Random(4)
    sizes = ["3e-05", "3.25e-5", "9.99e-1", "1e0", "1.001E+00", "2.5e002", "1e+35", "1.5e35", "4e-300", "1e308"]
    texts = [sign + size for size in sizes for sign in ("", "-")]
    for _ in range(100 * ROUNDS):
        names = generator.sample(
            ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], generator.randint(1, 2)
        )
        schema = of(["number", "null"], **{name: float(generator.choice([*texts[:-2], "0", "0"])) for name in names})
        assert follower.accepted(schema, texts) == [validator(schema).is_valid(float(text)) for text in texts], schema
        for ids in follower.ask(schema=schema, walks=5)["walks"]:
            check(schema, joined(ids))
    tiny = ["0." + "0" * 29 + last for last in "01"] + ["5e-324", "1e-324"]
    assert follower.accepted(of("number", exclusiveMinimum=0), tiny) == [float(text) > 0 for text in tiny]
    assert not any(follower.accepted(of("number", minimum=0), ["1.8e308", "1e", "1.e1", "1e+", "1e1.0", "1e0001"]))


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


class Negation(pydantic.BaseModel):
    inner: Expression
    kind: Literal["not"]


class Pair(pydantic.BaseModel):
    inner: Expression
    other: Expression
    kind: Literal["pair"]


Expression = Annotated[Leaf | Negation | Pair, pydantic.Field(discriminator="kind")]


def test_a_discriminated_union_may_hold_itself(follower: Follower) -> None:
    leaf = {"kind": "leaf"}
    negation = {"inner": leaf, "kind": "not"}
    values = [leaf, {"inner": negation, "other": leaf, "kind": "pair"}, negation | {"kind": "pair"}]
    schema = pydantic.TypeAdapter(Expression).json_schema()
    assert_judged_alike(follower, schema, values)
    assert_judged_alike(follower, json.loads(json.dumps(schema).replace('"discriminator"', '"x-note"')), values)


def test_wide_unions_compile_wherever_their_tag_is(follower: Follower) -> None:
    branches = [strict(left={"$ref": "#"}, right={"$ref": "#"}, op={"const": n}) for n in range(30)]
    leaf = {"op": "leaf"}
    values = [{"left": leaf, "right": leaf, "op": op} for op in (29, 30)]
    assert_judged_alike(follower, {"oneOf": [*branches, strict(op={"const": "leaf"})]}, values)
    assert_judged_alike(follower, {"oneOf": [{"const": f"zone {n}"} for n in range(1024)]}, ["zone 1023", "zone"])


def test_no_number_overflows_a_double(follower: Follower) -> None:
    texts = ["3333333330e304", "-20E+307", "9" * 28 + "e281", "9" * 28 + "e279", "9.99e307", "1e309", "12.5e-999"]
    assert follower.accepted(of("number"), texts) == [math.isfinite(json.loads(text)) for text in texts]


def test_round_factors_fit_between_wide_bounds(follower: Follower) -> None:
    safe = 2**53 - 1  # Zod bounds every integer so
    for factor, least in ((1000, -safe), (500, 0), (3600, -safe), (10**6, -safe), (64, 1)):
        schema, last = of("integer", multipleOf=factor, minimum=least, maximum=safe), safe // factor
        values = [n * factor + off for n in (-last - 1, -last, 0, 1, 17, last, last + 1) for off in (0, 1, factor // 2)]
        assert_judged_alike(follower, schema, values)
        for ids in follower.ask(schema=schema, walks=5)["walks"]:
            check(schema, joined(ids))


def test_pydantics_formats(follower: Follower) -> None:
    def parses(adapter: pydantic.TypeAdapter[Any], text: str | bytes) -> bool:
        with contextlib.suppress(pydantic.ValidationError):
            return adapter.validate_json(text) is not None
        return False

    uuids = [f"123e4567-e89b-{version}2d3-{variant}456-426614174000" for version in range(9) for variant in "78Bc"]
    hosts = [host + prefix for host in ("10.0.0.1", "1.2.3", "fe80::1") for prefix in ("", "/32", "/33", "/129")]
    networks = [f"10.{octet}.0.0/{prefix}" for octet in range(257) for prefix in range(8, 17)]
    networks += [f"{ipaddress.IPv4Address(1 << bit >> 1)}/{prefix}" for bit in range(33) for prefix in range(34)]
    for kind, values in [
        *((getattr(pydantic, f"UUID{version}"), uuids) for version in (1, 3, 4, 5, 6, 7, 8)),
        *((kind, hosts) for kind in (pydantic.IPvAnyAddress, pydantic.IPvAnyInterface)),
        *((kind, hosts) for kind in (ipaddress.IPv4Interface, ipaddress.IPv6Interface)),
        (ipaddress.IPv4Network, hosts + networks),
    ]:
        adapter, texts = pydantic.TypeAdapter(kind), [json.dumps(value) for value in values]
        answer = follower.ask(schema=adapter.json_schema(), replies=[list(text.encode()) for text in texts], walks=5)
        assert answer["accepted"] == [parses(adapter, text) for text in texts], kind
        assert all(parses(adapter, joined(ids)) for ids in answer["walks"]), kind


def test_a_fractional_factor_is_exact_in_decimal(follower: Follower) -> None:
    adapter = pydantic.TypeAdapter(Annotated[float, pydantic.Field(multiple_of=0.01, ge=0, le=1)])
    judge = validator(json.loads(json.dumps(adapter.json_schema()), parse_float=Decimal))
    texts = [str(thousandths / 1000) for thousandths in range(0, 1000, 5)]
    for text, accepted in zip(texts, follower.accepted(adapter.json_schema(), texts), strict=True):
        assert accepted == judge.is_valid(Decimal(text)), text
        assert not accepted or adapter.validate_json(text) == float(text)


def test_text_and_tokens_around_json(follower: Follower) -> None:
    def accepted(parts: list[object], *replies: list[int]) -> list[bool]:
        return follower.ask(source=json.dumps(parts)[1:-1], replies=replies, audit=True)["accepted"]

    thought = [["optional", ["token", THINK], ["until", "</a</b", SPECIAL]], ["schema", "it", STRING]]
    good = [[*b'""'], [THINK, *b'x</a</a</b""'], [THINK, 0xFF, SPECIAL, *b'""'], [*b'"<think>"']]
    bad = [[THINK, *b'""'], [THINK, *b'</a</bx""'], [THINK, SPECIAL + 1, SPECIAL, *b'""'], [*b'"', THINK, *b'"']]
    assert accepted(thought, *good, *bad) == [True] * 4 + [False] * 4

    call = ["choice", ["sequence", ["text", "f"], ["object", "f", True]], ["sequence", ["text", "ff"], ["anything"]]]
    calls = [call, ["repeat", ["token", SPECIAL], call]]
    replies = [[*b"f{}"], [*b"f{}", SPECIAL, *b"ff", SPECIAL + 1, THINK], [*b"f1"], [*b"f{}", SPECIAL]]
    assert accepted(calls, *replies) == [True, True, False, False]


REFUSED = [
    *(({keyword: NULL}, f"'{keyword}' cannot be enforced") for keyword in ("unevaluatedItems", "$dynamicRef")),
    (
        of("object", properties={"a": of("array", allOf=[{"contains": NULL}, {"contains": STRING}])}),
        "/contains: 'contains' cannot be enforced",
    ),
    ({"contains": NULL, "maxContains": 1}, "'maxContains' cannot be enforced"),
    (strict(a=of("array", uniqueItems=True)), "at #/properties/a/uniqueItems: the keyword 'uniqueItems'"),
    ({"oneOf": [INTEGER, of("number")]}, "'oneOf' cannot be enforced"),
    (of("string", **{"not": {"format": "date"}}), "at #/not: 'not' cannot be enforced"),
    ({"oneOf": [strict(a=NULL), strict(a={"oneOf": [INTEGER, of("number")]})]}, "at #/oneOf/1/properties/a/oneOf"),
    (of("object", minProperties=2), "'minProperties' cannot"),
    ({"patternProperties": {r"\ba": NULL}}, "'patternProperties': a word boundary"),
    ({"pattern": "((?=a).)+"}, "at #/pattern: 'pattern': a lookahead"),
    *(({"pattern": pattern}, "a lookahead") for pattern in ("a*(?!^b)", "^(?!a)b|c", "^(?!(?!a))", "(?=a)^a")),
    ({"pattern": "^(?<!a)"}, "a lookbehind"),
    ({"pattern": r"(a)\1"}, "a backreference"),
    ({"pattern": r"\ba"}, "a word boundary"),
    ({"pattern": "(?i)a"}, "a flag"),
    ({"pattern": "[[:alpha:]]"}, "'[:' in a class"),
    ({"pattern": r"\p{Greek}"}, "'Greek'"),
    *(({"pattern": pattern}, "at byte") for pattern in ("(a", "a)", "[a", "*", "[b-a]", "a{2,1}", "\\", r"\u12")),
    ({"$ref": "other.json"}, "same schema"),
    (ref("missing"), "points to nothing"),
    ({"anyOf": [NULL, {"$ref": "#"}]}, "in a circle"),
    (of("text"), "a 'type' must be"),
    ({"minLength": -1}, "'minLength' cannot be -1"),
    ({"multipleOf": 0}, "'multipleOf' cannot be 0"),
    ({"required": "a"}, "'required' cannot be a string"),
    ({"items": 1}, "'items' cannot be"),
    *(
        (schema, "No value satisfies the schema")
        for schema in (
            {"enum": []},
            of("integer", exclusiveMinimum=1, exclusiveMaximum=2),
            of("string", pattern="^(aa)+$", minLength=3, maxLength=3),
            strict(again={"$ref": "#"}),
            of("array", items=False, minItems=1),
            of("object", required=["a"], additionalProperties=False),
        )
    ),
]


def test_refusals_name_their_cause(follower: Follower) -> None:
    for schema, cause in REFUSED:
        assert cause in follower.ask(schema=schema).get("error", ""), schema
    annotated = of("integer", format="int32", examples=[1], deprecated=False, uniqueItems=False, **{"x-order": 1})
    assert follower.accepted(annotated, ["1"]) == [True]


def nested(depth: int) -> Schema:
    return of("array", items=nested(depth - 1)) if depth else NULL


def doubling(keyword: str, levels: int) -> Schema:
    definitions = {str(level): {keyword: [ref(str(level + 1))] * 2} for level in range(levels)}
    return {"$defs": definitions | {str(levels): NULL}, **ref("0")}


def test_explosive_schemas_are_refused_at_once(awkward: Path) -> None:
    words = [f"word number {index}" for index in range(40_000)]
    explosive = {
        "subsets": {"pattern": "^[ab]*a[ab]{40}$"},
        "repeats": {"pattern": "((a{1000}){1000}){1000}"},
        "empty repeats": {"pattern": "(((){1000}){1000}){1000}"},
        "optional repeats": {"pattern": "^(a?){9000}$"},
        "groups": {"pattern": "(" * 100_000 + ")" * 100_000},
        "lookaheads": {"pattern": "^" + "".join(f"(?=.*{letter})" for letter in "abcdefghijklmnopqrst")},
        "later lookaheads": {"pattern": "^" + "".join(f".(?=.*{letter})" for letter in "abcdefghijklmnopqrst")},
        "classes": {"pattern": r"\W" * 100_000},
        "wide classes": {"pattern": r"^\p{L}{9000}$"},
        "product": {"allOf": [{"pattern": f"^(.{{{prime}}})*$"} for prime in (11, 13, 17, 19, 23)]},
        "length": {"pattern": "^a{0,900}b*$", "minLength": 10**9},
        "multiple": {"multipleOf": 999_983},
        "any of": doubling("anyOf", 30),
        "all of": doubling("allOf", 30),
        "crossed": {"allOf": [{"anyOf": [{"minLength": n}, {"minimum": n}]} for n in range(40)]},
        "conditions": {"allOf": [{"if": {"required": [f"{n}"]}, "then": {"required": [f"-{n}"]}} for n in range(40)]},
        "dependencies": {"dependentRequired": {f"{n}": [f"-{n}"] for n in range(40)}},
        "paradox": {"not": {"$ref": "#"}},
        "key patterns": {"patternProperties": dict.fromkeys("abcdefghijklmnopqrst", True)},
        "set": {"items": {"enum": words[:20_000]}, "uniqueItems": True},
        "ids": {"$id": "x" * 400_000 + "/", "anyOf": [{"$id": "a"}] * 20_000},
        "one of": {"oneOf": [{"enum": list(range(n * 100, n * 100 + 100))} for n in range(900)]},
        "two enums": {"allOf": [{"enum": words[:20_000]}, {"enum": words[20_000:]}]},
        "enum": {"enum": words},
        "properties": strict(**dict.fromkeys(words[:20_000], True)),
        "numbers": {"prefixItems": [{"minimum": n * 1e-300, "maximum": 1e300} for n in range(9000)]},
        "references": {"$defs": dict.fromkeys(words[:20_000], True), "prefixItems": [ref(words[0])] * 15_000},
        "size": {"description": "x" * 2**20},
        "depth": nested(126),
    }
    with following(awkward) as alone:
        for name, schema in explosive.items():
            answer = alone.ask(schema=schema)
            print(f"{name}: {answer['compile_seconds']:.3f} s, {answer['peak_bytes'] >> 20} MiB: {answer.get('error')}")
            assert re.search("too (complex|large)|more than|deep", answer.get("error", "")), name
            assert is_sanitized() or (answer["compile_seconds"] < 1 and answer["peak_bytes"] < 128 << 20), name


def test_large_schemas_within_openais_limits_compile(follower: Follower) -> None:
    names = [f"property_{index}" for index in range(5000)]
    wide = strict(**{name: of(["string", "number"], description=name) for name in names})
    assert follower.accepted(wide, [json.dumps(dict.fromkeys(names, 1))]) == [True]
    assert follower.accepted({"enum": names[:1000]}, ['"property_999"', '"property_1000"']) == [True, False]
    assert follower.accepted(nested(100), ["[" * 100 + "null" + "]" * 100]) == [True]
    assert follower.accepted(of("string", pattern="^.{1,2000}$", maxLength=10**12), ['"a"', '""']) == [True, False]
    assert follower.accepted(of("string", pattern=r"^[\p{L} ]{1,255}$"), ['"é a"', '"1"']) == [True, False]
    # Each level could be either branch, which must not double the work.
    twofold = {"anyOf": [of("array", items={"$ref": "#"}), of("array", items={"$ref": "#"}, maxItems=9)]}
    assert follower.accepted(twofold, ["[" * 2000 + "]" * 2000]) == [True]


@pytest.mark.parametrize("name", ["llama3", "mistral", *(["qwen"] if LONG else [])])
def test_real_vocabularies(name: str) -> None:
    folder = real_vocabulary(name)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def encoded(values: list[Any]) -> list[list[int]]:
        texts = [text for value in values for text in spellings(value) if "<|" not in text]
        return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]

    with following(folder) as real:
        times = []
        for schema, documents in CASES.values():
            answer = real.ask(schema=schema, replies=encoded(documents))
            assert all(answer["accepted"]), schema
            times += answer["mask_us"]
        reply = encoded([SOMEONE])[2]
        answer = real.ask(schema=PERSON, replies=[reply, reply])
        line = of("string", pattern="^[^<>]*$", maxLength=500)
        limited = real.ask(schema=line, replies=encoded(["A line of plain words, and so on. " * 5])[:1])["mask_us"]
    first, again = answer["mask_us"][: len(reply)], answer["mask_us"][len(reply) :]
    print(f"{name}: the person compiles in {answer['compile_seconds'] * 1e6:.0f} us")
    rows = {"the person, new": first, "the person, again": again, "all schemas": times, "a limited pattern": limited}
    for title, each in rows.items():
        ninety_ninth = statistics.quantiles(each, n=100, method="inclusive")[-1]
        print(f"{title}: mean {statistics.mean(each):.1f} us, 99% {ninety_ninth:.0f}, worst {max(each):.0f}")
    assert statistics.mean(again) < statistics.mean(first)
