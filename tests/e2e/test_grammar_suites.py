"""The schema compiler on public collections of schemas, whose folders are given as options."""

from __future__ import annotations

import collections
import itertools
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import jsonschema
import pytest
import referencing

from tests.support.daemon import LONG, Json
from tests.support.follower import Follower, following, joined, write_vocabulary

pytestmark = pytest.mark.skipif(not LONG, reason="only with LOCKSTEP_LONG=1")
# What docs/structured-output.md says is not enforced, of the formats that these collections use.
OTHER_FORMATS = re.compile(
    '"format": "(regex|iri|(iri|uri)-reference|uri-template|idn-email|idn-hostname|(relative-)?json-pointer)"'
)


@pytest.fixture(scope="module")
def follower(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Follower]:
    with following(write_vocabulary(tmp_path_factory.mktemp("awkward"))) as started:
        yield started


def folder_of(request: pytest.FixtureRequest, option: str) -> Path:
    return Path(request.config.getoption(option) or pytest.skip(f"needs {option}"))


def faults(schema: Any, value: Any) -> list[jsonschema.ValidationError]:
    """By the schema's own draft, without formats, and with nothing fetched."""
    judge = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(
        schema, registry=referencing.Registry()
    )
    return list(judge.iter_errors(value))


def is_valid(schema: Any, text: bytes) -> bool:
    """In doubles or else in decimal, since `multipleOf` is exact. OpenAPI's `nullable` is unknown to jsonschema."""
    found = faults(schema, json.loads(text))
    if found and '"multipleOf"' in json.dumps(schema):
        found = faults(json.loads(json.dumps(schema), parse_float=Decimal), json.loads(text, parse_float=Decimal))
    return all(fault.instance is None and fault.schema.get("nullable") for fault in found)


def survey(follower: Follower, cases: Iterator[tuple[str, Json]], walks: int) -> collections.Counter[str]:
    """Fails on any invalid value that a grammar allows, and counts the rest."""
    counts: collections.Counter[str] = collections.Counter()
    wrong: list[tuple[str, object]] = []
    for name, case in cases:
        schema, tests = case["schema"], case.get("tests", [])
        answer = follower.ask(schema=schema, texts=[json.dumps(test["data"]) for test in tests], walks=walks)
        counts["schemas"] += 1
        if "error" in answer:
            counts["refused: " + re.sub(r"^In the schema(, at .*?)?: ", "", answer["error"])[:50]] += 1
            continue
        counts["accepted"] += 1
        for test, accepted in zip(tests, answer["accepted"], strict=True):
            counts["valid" if test["valid"] else "invalid"] += 1
            counts["valid but blocked"] += test["valid"] and not accepted
            if accepted and not test["valid"]:
                counts["invalid only by a format that is not enforced"] += 1
                if not OTHER_FORMATS.search(json.dumps(schema)) or faults(schema, test["data"]):
                    wrong.append((name, test["data"]))
        for text in map(joined, answer["walks"]):
            try:
                wrong += [] if is_valid(schema, text) else [(name, text)]
                counts["walks"] += 1
            except (AttributeError, ArithmeticError, re.error):
                counts["walks that jsonschema cannot judge"] += 1
    print(*(f"{count:6} {what}" for what, count in counts.most_common()), sep="\n")
    assert not wrong, "\n".join(map(ascii, wrong[:100]))
    assert counts["walks that jsonschema cannot judge"] < counts["walks"] / 50
    return counts


def test_maskbench(follower: Follower, request: pytest.FixtureRequest) -> None:
    paths = sorted(folder_of(request, "--maskbench").glob("*.json"))
    counts = survey(follower, ((path.name, json.loads(path.read_bytes())) for path in paths), walks=2)
    assert counts["accepted"] >= 0.9 * counts["schemas"] > 0
    assert counts["valid but blocked"] < 0.1 * counts["valid"]


def test_no_schema_of_maskbench_fails_a_loose_tool(follower: Follower, request: pytest.FixtureRequest) -> None:
    for path in sorted(folder_of(request, "--maskbench").glob("*.json")):
        source = json.dumps(
            ["loose arguments", "it", json.loads(path.read_bytes())["schema"], None], separators=(",", ":")
        )
        assert len(source) > 2**20 or "error" not in follower.ask(source=source), path.name


def test_the_json_schema_test_suite(follower: Follower, request: pytest.FixtureRequest) -> None:
    folder = folder_of(request, "--schema-suite")
    optional = [f"optional/{name}.json" for name in ("anchor", "id", "unknownKeyword", "refOfUnknownKeyword")]
    paths = itertools.chain(
        folder.glob("*.json"), folder.glob("optional/format/*.json"), map(folder.joinpath, optional)
    )
    cases = ((path.name, case) for path in sorted(paths) for case in json.loads(path.read_bytes()))
    counts = survey(follower, cases, walks=20)
    assert counts["accepted"] > counts["schemas"] / 2
