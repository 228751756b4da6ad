"""Every syntax of calls and reasoning against the turns that transformers renders from its template: what is learnt,
what reads back, and what its grammars allow. LOCKSTEP_TEMPLATES names a folder of more templates."""

from __future__ import annotations

import functools
import json
import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2.sandbox
import jsonschema
import pytest

from tests.fixtures import call_templates
from tests.support.daemon import LONG, Json
from tests.support.reciter import HELLO, Order, Reciter, outcome
from tests.support.templates import known_templates, real_template
from tests.support.tools import call, tool

# A real template of each syntax that has one in a package.
REAL = {
    "hermes": "qwen3",
    "qwen_xml": "qwen3_5_think",
    "glm45": "glm4moe",
    "glm47": "glm4_7",
    "harmony": "gptoss",
    "gemma4": "gemma4_v10",
    "llama3_json": "llama3_1",
    "mistral": "mistral_common_v3",
    "mistral_args": "mistral_large_4",
    "deepseek_v3": "deepseekv3",
    "deepseek_v31": "deepseekv3_v5",
    "deepseek_v41": "deepseekv4_1_flash",
    "lfm2": "lfm2_2_5",
    "olmo3": "olmo3_instruct",
}
SYNTAXES = [*REAL, *call_templates.TEMPLATES]
# How a vocabulary may have the markers.
KINDS = ["special", "added", "plain"]
TAG = re.compile(
    r"<\|[^<>\s]+>|<[a-z_]+\|>|\uff5cDSML\uff5c|<\uff5c[^<>\s\uff5c]+\uff5c>|\[/?[A-Z_]{4,}]"
    r"|</?(?:[a-z]+:)?(?:think|tool_call|arg_key|arg_value)>|<(?:start|end)_function_call>|<escape>"
)
# The tokens with which these models end a turn.
TURN_ENDS = re.compile(
    r"<\|(?:im_end|eot_id|eom_id|eot|call|return|calls|observation|user|end_of_text|endoftext|END_OF_TURN_TOKEN"
    r"|eos|message_sep|assistant_end|content_model_end_sampling)\|>|<\|tool_response>|<turn\|>|<end_of_turn>|<seed:eos>"
    r"|<\uff5cend▁of▁sentence\uff5c>|\[e~\[|<SPECIAL_12>|<sep>|<end_of_sentence>|</assistant>|(?<=<\|tools_suffix\|>)"
    r"|<\|end\|>(?!<\|(?:start|begin)\|>assistant)"
)
TEXTS = [
    "Oslo",
    "Größe 你好 🙂",
    'a "b" \\ c',
    "x\ny",
    "  indented\n",
    "{",
    "} ]",
    "1 < 2; [3]",
    "<tool",
    "007",
    "true",
]
POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 99}, "y": {"enum": ["s", "m"]}},
    "required": ["x"],
    "additionalProperties": False,
}
PROPERTIES = {
    "text": ({"type": "string"}, TEXTS),
    "count": ({"type": "integer"}, [0, -7]),
    "ratio": ({"type": "number"}, [2.5, 3]),
    "flag": ({"type": "boolean"}, [True, False]),
    "names": ({"type": "array", "items": {"type": "string"}, "maxItems": 3}, [[], ["a b", "7"]]),
    "point": (POINT, [{"x": 1}, {"x": 2, "y": "m"}]),
}
LOOK_UP = {
    "type": "object",
    "properties": {key: schema | {"description": "It."} for key, (schema, _) in PROPERTIES.items()},
    "required": ["text"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
TOOLS = [tool("look_up", LOOK_UP), tool("other", NOTHING)]
THINKING = {"enable_thinking": True, "thinking": True}
Calls = Sequence[tuple[str, Json]]


def reciter_of(folder: Path, source: str, kind: str) -> Reciter:
    tags = sorted({*TAG.findall(source), *TAG.findall(source.replace('\\"', '"'))})
    model = Reciter(folder, source, tags if kind == "special" else [], tags if kind == "added" else [])
    model.tools = TOOLS
    return model


Models = Callable[[str, str], Reciter]


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> Models:
    def make(syntax: str, kind: str) -> Reciter:
        source = real_template(REAL[syntax]) if syntax in REAL else call_templates.TEMPLATES[syntax]
        return reciter_of(tmp_path_factory.mktemp(syntax), source, kind)

    return functools.cache(make)


def syntax_of(model: Reciter) -> str:
    return model.learnt["calls"].split(",")[0]


def tags_of(model: Reciter) -> tuple[str, str]:
    found = re.fullmatch("from (.*) to (.*)", model.learnt["reasoning"])
    return (found[1].replace("the start of a reply", ""), found[2]) if found else ("", "")


def after_question(model: Reciter, messages: list[Json], tools: list[Json] | None, **kwargs: object) -> str:
    return model.render(HELLO + messages, tools, not messages, **kwargs).rsplit(HELLO[0]["content"], 1)[1]


def rendered_turn(model: Reciter, message: Json, tools: list[Json] | None, **kwargs: object) -> str:
    """What the model would write after the prompt, for the template to render the turn as it does."""
    prompt, whole = after_question(model, [], tools, **kwargs), after_question(model, [message], tools, **kwargs)
    # Some templates space the prompt and the history differently, and most differ in how they show no reasoning.
    opening, closing = tags_of(model)
    is_open = bool(closing) and prompt.rstrip().endswith(opening) and syntax_of(model) != "solar"
    units = re.findall(r"<[^<>]*>|\w+|\S", prompt)
    for unit in units:
        if not whole.lstrip().startswith(unit):
            break
        whole = whole.lstrip()[len(unit) :]
    turn = TURN_ENDS.split(whole)[0]
    turn = turn if turn.startswith(" to=") else turn.lstrip()
    if closing and "reasoning_content" not in message:
        turn = re.sub(rf"^({re.escape(opening)})?\s*{re.escape(closing)}\s*", "", turn)
        return closing + turn if is_open else turn
    return turn


def turn_of_calls(model: Reciter, calls: Calls, tools: list[Json] | None = TOOLS) -> str:
    """In the first form that the template takes and shows."""
    tools = tools if renders(model, tools) else None
    is_kimi = syntax_of(model) == "kimi_k2"
    for as_text, content in [(False, ""), (False, None), (True, ""), (True, None)]:
        made = [
            call(f"functions.{name}:{n}" if is_kimi else f"abcdefgh{n}", name, json.dumps(given) if as_text else given)
            for n, (name, given) in enumerate(calls)
        ]
        try:
            turn = rendered_turn(model, {"role": "assistant", "content": content, "tool_calls": made}, tools)
        except (TypeError, jinja2.TemplateError):
            continue
        if calls[0][0] in turn:
            return turn
    return ""


def random_calls(rng: random.Random, most: int) -> Calls:
    def arguments() -> Json:
        keys = ["text", *rng.sample(sorted(PROPERTIES.keys() - {"text"}), rng.randrange(4))]
        return {key: rng.choice(PROPERTIES[key][1]) for key in keys}

    return [("look_up", arguments()) if rng.random() < 0.8 else ("other", {}) for _ in range(rng.randint(1, most))]


def misread_turns(model: Reciter, rng: random.Random, count: int) -> list[tuple[Calls, str, Any]]:
    """Those of `count` rendered turns that are not read back."""
    # Llama's templates take one call a turn, and DeepSeek R1's ends the turn after the second.
    most = next((n for n in (3, 2) if turn_of_calls(model, [("other", {})] * n).count("other") >= n), 1)
    meant = [random_calls(rng, most) for _ in range(count)]
    turns = [turn_of_calls(model, calls) for calls in meant]
    orders = [Order(model.cut(turn, rng), {"skip_special_tokens": rng.random() < 0.5}) for turn in turns]
    return [
        (calls, turn, read)
        for turn, calls, read in zip(turns, meant, model.read_all(orders), strict=True)
        if json.dumps(read, sort_keys=True) != json.dumps(["", "", calls, "tool_calls"], sort_keys=True)
    ]


def turn_of_reasoning(model: Reciter) -> tuple[str, list[Json] | None] | None:
    """A turn that thinks "Hm, so." and says "Yes." or calls, with its tools. None if the template shows no such."""
    thought = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "Hm, so.") | {"role": "assistant"}
    parts = [{"type": "thinking", "thinking": "Hm, so."}, {"type": "text", "text": "Yes."}]
    made = [call("abcdefghi", "other", {})]
    for fields, tools in [({"content": "Yes."}, None), ({"content": parts}, None), ({"tool_calls": made}, TOOLS)]:
        try:
            turn = rendered_turn(model, thought | {"content": ""} | fields, tools, **THINKING)
        except (TypeError, AttributeError, jinja2.TemplateError):
            continue
        if "Hm, so." in turn and not re.search("thinking['\"]:", turn):
            return turn, tools
    return None


def check_reasoning(model: Reciter, rng: random.Random) -> bool:
    found = turn_of_reasoning(model)
    if found:
        turn, tools = found
        meant = ("Hm, so.", "", [("other", {})], "tool_calls") if tools else ("Hm, so.", "Yes.", [], "stop")
        fields = {"tools": tools, "chat_template_kwargs": THINKING}
        orders = [Order(model.cut(turn, rng), fields | {"skip_special_tokens": n % 2 == 0}) for n in range(4)]
        for reasoning, content, *rest in model.read_all(orders):
            assert (reasoning.strip(), content.strip(), *rest) == meant, turn
    return bool(found)


def kinds_for(syntax: str) -> list[str]:
    return KINDS if LONG else [KINDS[SYNTAXES.index(syntax) % 3]]


every_syntax = pytest.mark.parametrize(("syntax", "kind"), [(s, kind) for s in SYNTAXES for kind in kinds_for(s)])


@every_syntax
def test_a_template_reads_its_own_turns_back_however_they_are_cut(models: Models, syntax: str, kind: str) -> None:
    model, rng = models(syntax, kind), random.Random(syntax + kind)
    assert syntax_of(model) == syntax
    assert misread_turns(model, rng, 50 if LONG else 8) == []
    check_reasoning(model, rng)


def renders(model: Reciter, tools: list[Json] | None) -> bool:
    try:
        return HELLO[0]["content"] in model.render(HELLO, tools)
    except (TypeError, jinja2.TemplateError):
        return False


MORE = known_templates(["inkling", "muse_glimmer"])


@pytest.mark.parametrize("name", MORE)
def test_no_template_is_misread(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, name: str) -> None:
    """It prints a line for each, so run it with -s to count them."""
    # Copies of Kimi's template append to a list, which transformers' sandbox forbids.
    monkeypatch.setattr(jinja2.sandbox, "modifies_known_mutable", lambda *_: False)
    rng, verdict = random.Random(name), ""
    for kind in KINDS:
        model = reciter_of(tmp_path / kind, MORE[name](), kind)
        if not renders(model, None) and not renders(model, TOOLS):
            print(f"\n{name}: transformers renders no question; {model.learnt['calls']}")
            return
        simple = [("look_up", {"text": "Oslo"})]
        if syntax_of(model) == "no known syntax":
            verdict = "none"
        elif "reads back" not in model.learnt["calls"]:
            verdict = "not from its own call"
        elif not turn_of_calls(model, simple):
            verdict = "transformers renders no call"
        else:
            # A template that writes a value ambiguously is still held to the name of the call.
            number = [("look_up", {"count": 7})]
            read = model.read_all([Order(turn_of_calls(model, calls)) for calls in (simple, number)])
            assert read[0][2] == simple or read[1][2] == number
            misread = misread_turns(model, rng, 20)
            verdict = f"reads back only simple values, not {misread[0]}" if misread else "reads back"
        thinks = check_reasoning(model, rng)
        reasoning = model.learnt["reasoning"] + (", read back" if thinks else "")
        print(f"\n{name} ({kind}): {syntax_of(model)}; {verdict}; {reasoning}; {model.learnt['seconds'] * 1e3:.1f} ms")


# Grammars.

# Types that only a reference, a union or a constant tells.
BOOK = {
    "type": "object",
    "properties": {
        "code": {"$ref": "#/$defs/code"},
        "note": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
        "size": {"enum": ["1", 2, "big", True]},
        "when": {"type": ["integer", "string"], "maxLength": 3},
        "at": {"allOf": [{"$ref": "#/$defs/point"}]},
    },
    "required": ["code", "note", "size"],
    "additionalProperties": False,
    "$defs": {"point": POINT, "code": {"type": "string", "pattern": "^[0-9]{2}$"}},
}
SCHEMAS = {"look_up": LOOK_UP, "other": NOTHING, "book": BOOK}
STRICT = [{"type": "function", "function": tool(*each)["function"] | {"strict": True}} for each in SCHEMAS.items()]
ANSWER = {"response_format": {"type": "json_schema", "json_schema": {"name": "point", "schema": POINT}}}
MODES = {
    "auto": {},
    "single": {"parallel_tool_calls": False},
    "required": {"tool_choice": "required"},
    "named": {"tool_choice": tool("book")},
    "either": ANSWER,
    "answer": ANSWER | {"tools": None},
}


def text_turn(model: Reciter, text: str) -> str:
    return rendered_turn(model, {"role": "assistant", "content": text}, TOOLS)


@every_syntax
def test_what_a_grammar_allows_is_valid(models: Models, syntax: str, kind: str) -> None:
    model = models(syntax, kind)
    booked = [("book", {"code": "12", "note": None, "size": "big"})]
    looked = [("look_up", {"count": 7, "names": ["a"], "point": {"x": 1}, "text": "x\ny"})]
    good, bad = (turn_of_calls(model, calls, STRICT) for calls in (booked, [("book", {"code": "x"})]))
    # Mistral's models write no id, Python's strings are held to JSON's quotes, and a stop token is in no grammar.
    good = re.sub(r', "id": "\w+"', "", good).replace("'", '"')
    good = good.removesuffix("".join(map(model.tokenizer.id_to_token, model.learnt["stop_tokens"])))
    answer, prose = text_turn(model, '{"x": 3}'), text_turn(model, "Well, a call: none.")
    script = good + turn_of_calls(model, looked, STRICT) + answer + (turn_of_reasoning(model) or [""])[0]

    # It allows what the template writes, but not every value.
    wanted = [(mode, good, mode != "answer") for mode in MODES] + [(mode, bad, False) for mode in MODES]
    wanted += [(mode, answer, mode not in ("required", "named")) for mode in MODES]
    wanted += [(mode, prose, mode in ("auto", "single")) for mode in MODES]
    wanted.sort()
    # Walks, which may also jump about in a script of such turns.
    walks = [(mode, seed) for mode in MODES for seed in range(20 if LONG else 4)]
    orders = [Order(turn.rstrip(), {"tools": STRICT} | MODES[mode]) for mode, turn, _ in wanted]
    orders += [Order(script, {"tools": STRICT} | MODES[mode], walk=seed) for mode, seed in walks]
    free, *answers = model.run([Order(bad), *orders])
    assert free["allowed"] is None
    assert [(*case[:2], each.get("allowed", each)) for case, each in zip(wanted, answers, strict=False)] == wanted

    made = 0
    for (mode, _), each in zip(walks, answers[len(wanted) :], strict=True):
        _, content, calls, finish = outcome(json.loads(each["body"])["choices"][0])
        said = mode, model.tokenizer.decode(each["said"], skip_special_tokens=False)
        for name, arguments in calls:
            assert jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(arguments), said
        made += len(calls)
        if finish != "length" and mode in ("required", "named"):
            assert calls and not content.strip(), said
        elif finish != "length" and mode in ("either", "answer") and not calls:
            jsonschema.validate(json.loads(content), POINT)
        assert mode not in ("named", "single") or len(calls) <= 1, said
    assert made > 0
