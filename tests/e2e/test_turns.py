"""The reading of calls and reasoning under real templates: the habits and slips of models, and what a request changes.
test_syntaxes.py has the turns that templates write."""

from __future__ import annotations

import functools
import itertools
import json
import random
import re
from collections.abc import Callable
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.fixtures import call_templates, vocabularies
from tests.support.daemon import LONG, Json
from tests.support.reciter import HELLO, TOOLS, Order, Reciter, outcome
from tests.support.templates import real_template
from tests.support.tools import call, gather, tool

QWEN_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
THINK_TAGS = ["<think>", "</think>"]
LLAMA_TOKENS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]
MISTRAL_TOKENS = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
# Each model's template, its special tokens and its other added ones.
MODELS = {
    "qwen2_5": ("qwen2_5", [], QWEN_TAGS),
    "qwen3": ("qwen3", [], QWEN_TAGS + THINK_TAGS),
    "qwen3_thinking": ("qwen3_thinking_2507", [], QWEN_TAGS + THINK_TAGS),
    "hermes_special": ("qwen3", QWEN_TAGS + THINK_TAGS, []),
    "hermes_plain": ("qwen3", [], []),
    "llama3_1": ("llama3_1", LLAMA_TOKENS, []),
    "llama3_2": ("llama3_2", LLAMA_TOKENS, []),
    **{f"mistral_{v}": (f"mistral_common_{v}", MISTRAL_TOKENS, []) for v in ("v3", "v7", "v11", "v13")},
}
OTHER_MODELS = {
    "qwen_xml": ("qwen3_coder", [], QWEN_TAGS + THINK_TAGS),
    "glm": ("glm4_7", ["<|observation|>", "<|user|>"], THINK_TAGS),
    "gemma": ("gemma4", ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"], []),
    "harmony": (
        "gptoss",
        [f"<|{name}|>" for name in ["start", "end", "message", "channel", "constrain", "call", "return"]],
        [],
    ),
}
TEXTS = ["Hi", "Größe 你好 🙂", 'a "b" \\ c', "x\ny", "{", "} ]", "<", "1 < 2; [3]", "<tool", "</th", "a\u2028b"]
Models = Callable[[str], Reciter]


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> Models:
    def make(name: str) -> Reciter:
        template, *tokens = (MODELS | OTHER_MODELS).get(name, [name])
        source = call_templates.TEMPLATES.get(template) or real_template(template)
        return Reciter(tmp_path_factory.mktemp(name), source, *tokens)

    return functools.cache(make)


# Requests.


def test_without_a_syntax_only_a_free_choice_is_refused(models: Models) -> None:
    model, text = models("llama3"), '{"name": "other", "arguments": {}}'
    history = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call("a", "other", "{}")]},
        {"role": "tool", "content": "x"},
    ]
    error, *prompts = model.prompts([{}, {"tools": [], "messages": history}, {"tool_choice": "none"}])
    assert error["param"] == "tools" and "does not support tools" in error["message"]
    assert "model.tool_syntax" in error["message"] and all(isinstance(ids, list) for ids in prompts)
    for choice in ("required", tool("other")):
        assert model.read(text, tool_choice=choice) == ("", "", [("other", {})], "tool_calls")
        answers = model.run([Order(said, {"tool_choice": choice}) for said in (text, "No.")])
        assert [answer["allowed"] for answer in answers] == [True, False]


def test_the_operator_can_name_a_syntax(tmp_path: Path) -> None:
    model = Reciter(tmp_path, real_template("llama3"), syntax="GLM47")
    assert model.read("<tool_call>other</tool_call>") == ("", "", [("other", {})], "tool_calls")
    assert "<tool_call>tool_name<arg_key>" in model.tokenizer.decode(model.prompts([{}])[0])
    with pytest.raises(AssertionError, match='"glm", which is none of these: hermes, qwen_xml'):
        Reciter(tmp_path, real_template("llama3"), syntax="glm").run([])


def test_a_syntax_that_the_history_does_not_show_needs_an_example_or_its_token(tmp_path: Path) -> None:
    def learnt(instructions: str, special: list[str], calls: str = "") -> str:
        source = call_templates.template(calls, instructions=instructions)
        return Reciter(tmp_path, source, special).learnt["calls"].split(",")[0]

    assert learnt('Reply as <tool_call>\n{"name": <name>, "arguments": <arguments>}\n</tool_call>', []) == "hermes"
    assert learnt("Reply with <|tool_call|> and a JSON list.", ["<|tool_call|>"]) == "granite"
    phi = Reciter(tmp_path, real_template("phi4_mini"), ["<|tool_call|>", "<|/tool_call|>"])
    assert phi.read(f"<|tool_call|>[{GOOD}]<|/tool_call|>") == ("", "", [MADE], "tool_calls")
    prose = "Give the name and arguments within <tool_call></tool_call>."
    assert learnt(prose, QWEN_TAGS) == "no known syntax"
    assert learnt(prose, QWEN_TAGS, call_templates.listed("<tool_calls>", "</tool_calls>")) == "apriel"
    assert learnt("", ["<|tool_call|>"], call_templates.listed("<unheard_of>")) == "no known syntax"


def test_a_turn_ends_on_the_tokens_of_its_family(models: Models) -> None:
    wanted = {
        "glm": ["<|observation|>", "<|user|>"],
        "gemma": ["<|tool_response>"],
        "harmony": ["<|return|>", "<|call|>"],
        "qwen3": [],
    }
    for name, tokens in wanted.items():
        assert list(map(models(name).tokenizer.id_to_token, models(name).learnt["stop_tokens"])) == tokens


def test_only_a_strict_tool_is_refused_for_its_schema(models: Models) -> None:
    loose = tool("look_up", {"type": "object", "unevaluatedProperties": False, "properties": {"a": {"type": "wat"}}})
    strict = {"type": "function", "function": loose["function"] | {"strict": True}}
    for name in ("qwen3", "qwen_xml"):
        requests = [{"tools": [each], "tool_choice": how} for each in (loose, strict) for how in ("auto", "required")]
        assert [isinstance(each, list) for each in models(name).prompts(requests)] == [True, True, False, False]
    [error] = models("qwen_xml").prompts([{"tools": [tool("a>b")], "tool_choice": "required"}])
    assert "cannot spell the tool's name 'a>b'" in error["message"]


def test_mistakes_are_named(models: Models) -> None:
    def history(*calls: object) -> Json:
        return {"messages": [*HELLO, {"role": "assistant", "tool_calls": list(calls)}]}

    many_values = call("a", "f", json.dumps({"a": [0] * 600_000}))
    mistakes = [
        ({"tools": [TOOLS[0], {"type": "function"}]}, "tools", "tools[1]: a tool needs"),
        ({"tools": [{"type": "custom"}]}, "tools", "'custom'"),
        ({"tools": [tool("f", [])]}, "tools", "'parameters' must be an object"),
        ({"tools": [tool("f" * 257)]}, "tools", "256 bytes"),
        ({"tools": TOOLS * 513}, "tools", "at most 1024"),
        ({"tool_choice": "any"}, "tool_choice", '"required"'),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice", "'allowed_tools'"),
        ({"tool_choice": tool("absent")}, "tool_choice", "'absent', which is not in 'tools'"),
        ({"tool_choice": "required", "tools": []}, "tool_choice", "needs 'tools'"),
        ({"messages": [HELLO[0] | {"tool_calls": [call("a", "f", "{}")]}]}, "messages", "only an assistant"),
        (history(7), "messages", "messages[1]: tool_calls[0]: a call needs"),
        (history(call("a", "f", 7)), "messages", "'arguments' must be"),
        (history(call("a", "f", "[" * 200)), "messages", "128 levels"),
        (history(many_values, many_values), "messages", "values together"),
    ]
    errors = models("qwen3").prompts([request for request, _, _ in mistakes])
    for (_, param, cause), error in zip(mistakes, errors, strict=True):
        assert error["param"] == param and cause in error["message"], error


def test_a_call_can_be_required_among_the_many_tools_of_an_agent(models: Models) -> None:
    def schema(n: int) -> Json:
        kinds = [{"type": "string", "maxLength": 200}, {"type": "integer", "minimum": n}, {"enum": ["a", f"b{n}"]}]
        kinds += [{"type": "array", "items": {"type": "string", "format": "uuid"}}, {"type": "object"}]
        properties = {f"p{n}_{k}": kinds[k % 5] | {"description": "What it is for. " * 5} for k in range(10)}
        return {"type": "object", "properties": properties, "required": [f"p{n}_0"]}

    tools = [tool(f"tool_{n}", schema(n)) for n in range(128)]
    forced, free = models("qwen3").prompts([{"tools": tools, "tool_choice": "required"}, {"tools": tools}])
    assert forced == free


# Replies.


@pytest.mark.parametrize("name", MODELS)
def test_a_turn_that_the_template_wrote_is_read_back_however_it_is_cut(models: Models, name: str) -> None:
    model, rng = models(name), random.Random(name)
    family = MODELS[name][0]
    values = [*TEXTS, 7, -2.5e-7, True, None, [], {"name": ["}"]}, *(QWEN_TAGS if name == "hermes_plain" else [])]
    orders, expected = [], []
    for _ in range(1000 if LONG else 15):
        count = rng.randrange(2 if "llama" in family else 4)
        calls = [(rng.choice(["look_up", "other"]), {k: rng.choice(values) for k in TEXTS[:n]}) for n in range(count)]
        reasoning = rng.choice(TEXTS) if "qwen3" in family else ""
        content = rng.choice(TEXTS) if not calls or ("qwen" in family and rng.random() < 0.5) else ""
        message = {"role": "assistant", "content": content, **({"reasoning_content": reasoning} if reasoning else {})}
        message |= {"tool_calls": [call("abcdefghi", *each) for each in calls]} if calls else {}
        prompt, whole = model.render(HELLO, TOOLS), model.render([*HELLO, message], TOOLS, prompt=False)
        assert whole.startswith(prompt)
        orders.append(Order(model.cut(re.split(r"<\|im_end\|>|<\|eot_id\|>", whole[len(prompt) :])[0], rng)))
        expected.append((reasoning, content, calls, "tool_calls" if calls else "stop"))
    for (whole, streamed), meant in zip(model.choices(orders), expected, strict=True):
        assert outcome(whole) == outcome(streamed) == meant
        assert whole["message"].get("tool_calls", []) == streamed["message"]["tool_calls"]
        ids = {each["id"] for each in streamed["message"]["tool_calls"]}
        shape = "[A-Za-z0-9]{9}" if "mistral" in family else r"call_\w{24}"
        assert len(ids) == len(meant[2]) and all(re.fullmatch(shape, each) for each in ids)
        assert whole["message"]["content"] == (meant[1] or None)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking", "hermes_special", "llama3_1", "mistral_v3", "mistral_v13"])
def test_any_text_gives_one_result_however_it_is_cut(models: Models, name: str) -> None:
    model, rng = models(name), random.Random(name)
    marker = {"llama3_1": "<|python_tag|>", "mistral_v3": "[TOOL_CALLS][", "mistral_v13": "[TOOL_CALLS]other[ARGS]"}
    head = '{"name": "other", "arguments": '
    whole_call = marker.get(name, "<tool_call>") + head + "{}}"
    pieces = [*TEXTS, *THINK_TAGS, *QWEN_TAGS[:2], whole_call, whole_call[:-3], head, '{"é": [1', "]}", '"', " ", "\n"]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(1, 12))) for _ in range(5000 if LONG else 40)]
    orders = [Order(model.cut(text, rng)) for text in texts for _ in range(2)]
    results = [tuple(map(outcome, pair)) for pair in model.choices(orders)]
    for text, one, other in zip(texts, results[::2], results[1::2], strict=True):
        assert one[0] == one[1] == other[0] == other[1], text
    assert 0 < sum(bool(whole[2]) for whole, _ in results) < len(results)


def hermes(body: str) -> str:
    return f"<tool_call>\n{body}\n</tool_call>"


GOOD = '{"name": "look_up", "arguments": {"a": 1}}'
MADE = ("look_up", {"a": 1})


@pytest.mark.parametrize(
    "body",
    [
        "look_up(a=1)",
        '{"name": "look_up", "arguments": {"a": oops}}',
        r'{"name": "look_up", "arguments": {"a": "C:\dir\new"}}',
        '{"name": "look_up", "arguments": {"a": "say "hi" now"}}',
        '{"name": "look_up", "arguments": {"a": 01}}',
        '{"name": "look_up", "arguments": {"a": NaN}}',
        '{"name": "look_up", "arguments": {"a": 1',
        '{"name": "look_up", "arguments": {"a": "unclosed}}',
        '{"name": "look_up", "arguments": [1]}',
        '{"name": "look_up", "args": {"a": 1}}',
        '{"name": 7, "arguments": {}}',
        '{"arguments": {}}',
    ],
)
def test_a_call_that_does_not_parse_is_content(models: Models, body: str) -> None:
    model, text = models("qwen3"), f"Well: {hermes(body)} "
    assert model.read(text) == ("", text, [], "stop")
    assert model.read(text + hermes(GOOD)) == ("", text.strip(), [MADE], "tool_calls")


def test_the_habits_of_models_are_understood(models: Models) -> None:
    qwen, llama = models("qwen2_5"), models("llama3_1")
    for text in (
        f"<tool_call>{GOOD}",
        hermes(GOOD[:-1]),
        hermes(GOOD + "}"),
        hermes(f"[{GOOD}]"),
        hermes('{"arguments":{"a":1},"id":5,"name":"look_up"}'),
        hermes(r'{"name": "look_up", "arguments": "{\"a\": 1}"}'),
        hermes("{'name': 'look_up', 'arguments': {a: 1,},}"),
        hermes(f"```json\n{GOOD}\n```"),
        f"{GOOD}\n</tool_call>",
        f"```json\n{GOOD}\n```",
        GOOD,
    ):
        assert qwen.read(text) == ("", "", [MADE], "tool_calls"), text
    assert qwen.read("So " + hermes('{"name": "new"}') + "\nthen") == ("", "So then", [("new", {})], "tool_calls")
    text = '{"type": "function", "name": "look_up", "parameters": {"a": 1}}'
    assert llama.read(f"<|python_tag|>{text}; {text}") == llama.read(f" {text}\n{text}")
    assert llama.read(f" {text}\n{text}") == ("", "", [MADE, MADE], "tool_calls")
    for answer in ('{"name": "Bob", "parameters": {}}', '{"age": 3, "name": "look_up"}', f"Send {text}"):
        assert llama.read(answer) == ("", answer, [], "stop")


def test_a_name_alone_is_a_call_only_after_a_marker(models: Models) -> None:
    model, text = models("llama3_1"), '{"name":"look_up"}'
    assert model.read(text, response_format={"type": "json_object"}) == model.read(text) == ("", text, [], "stop")
    assert model.read(f"<|python_tag|>{text}") == ("", "", [("look_up", {})], "tool_calls")


def test_a_special_marker_is_recognised_by_its_id(models: Models) -> None:
    model, text = models("mistral_v3"), f"[TOOL_CALLS] [{GOOD}]"
    for skip in (True, False):
        assert model.read(text, skip_special_tokens=skip) == ("", "", [MADE], "tool_calls")
        assert model.read("[TOOL_CALLS]no", skip_special_tokens=skip)[1] == ("no" if skip else "[TOOL_CALLS]no")
    assert model.read(Tokenizer.from_str(vocabularies.byte_level()).encode(text, add_special_tokens=False).ids) == (
        "",
        text,
        [],
        "stop",
    )


def test_the_request_decides_which_calls_count(models: Models) -> None:
    model, text = models("qwen2_5"), hermes(GOOD) + "\n" + hermes('{"name": "other"}')
    assert model.read(text, parallel_tool_calls=False) == ("", "", [MADE], "tool_calls")
    assert model.read(text, tool_choice="none") == model.read(text, tools=None) == ("", text, [], "stop")
    assert model.read(text, stop=["</tool_call>"]) == ("", "", [MADE], "tool_calls")
    assert model.read(text[:-20], cut_short=True) == ("", '<tool_call>\n{"name": "', [MADE], "length")
    unenforceable = tool("look_up", {"title": "T", "not": {"$ref": "elsewhere"}, "pattern": "(?<=a)", "default": 1})
    assert model.read(hermes(GOOD), tools=[unenforceable])[2] == [MADE]


def test_reasoning_starts_as_the_prompt_says(models: Models) -> None:
    qwen, thinking, text = models("qwen3"), models("qwen3_thinking"), "<think>\nHm.\n\nSo.\n</think>\n\n  Yes. "
    assert qwen.read(text, tools=None) == thinking.read(text[8:], tools=None) == ("Hm.\n\nSo.", "  Yes. ", [], "stop")
    assert qwen.read(text, chat_template_kwargs={"enable_thinking": False}) == ("", text, [], "stop")
    assert models("qwen2_5").read(text) == ("", text, [], "stop")
    # This template shows <think> nowhere, but takes it out of old turns.
    assert models("lfm2_v3").read(text, tools=None) == qwen.read(text, tools=None)
    assert qwen.read(f"A {text}") == ("", f"A {text}", [], "stop")
    assert thinking.read(f"{hermes(GOOD)} </thi", cut_short=True) == (f"{hermes(GOOD)} </thi", "", [], "length")


def test_slips_in_json_are_mended_where_the_meaning_is_plain(models: Models) -> None:
    model = models("qwen3")
    mended = {
        '"x\n\ty"': "x\n\ty",
        r'"\d+\."': r"\d+\.",
        r"""'it\'s "so"'""": 'it\'s "so"',
        "[True, False, None, {'b': 2,},]": [True, False, None, {"b": 2}],
    }
    orders = [Order(hermes(GOOD.replace("1", written))) for written in mended]
    assert model.read_all(orders) == [("", "", [("look_up", {"a": value})], "tool_calls") for value in mended.values()]
    assert model.read(f"So:\n{GOOD}\n</tool_call>") == ("", "So:", [MADE], "tool_calls")
    early = hermes('{"name": "look_up", "arguments": {"a": 1}, "b": 2}}')
    tools = [tool("look_up", {"properties": {"a": {}, "b": {}}})]
    texts = [early, f"For example:\n{GOOD}", f"{GOOD} is one.", GOOD.replace("look_up", "Bob"), "```json\n[1]\n```"]
    assert model.read_all([Order(text, {"tools": tools}) for text in texts]) == [("", t, [], "stop") for t in texts]


def test_a_call_in_reasoning_counts_only_if_it_ends_the_turn(models: Models) -> None:
    model, made = models("qwen3_thinking"), hermes(GOOD)
    cases = {
        f"Hm.\n{made}\n{made}\n": ("Hm.", "", [MADE, MADE], "tool_calls"),
        f"Use <tool_call>, as in {made}. So:{made}": (f"Use <tool_call>, as in {made}. So:", "", [MADE], "tool_calls"),
        f"Hm. {made}\n</think>\n\nNo.": (f"Hm. {made}", "No.", [], "stop"),
        f"Hm. {made[:-20]}</think>No.": (f"Hm. {made[:-20]}", "No.", [], "stop"),
        f"{made} or not": (f"{made} or not", "", [], "stop"),
    }
    assert model.read_all([Order(text) for text in cases]) == list(cases.values())
    assert model.read(made, cut_short=True) == (made, "", [], "length")
    # A strict tool's call is held there too, but a mention is free.
    strict = {"type": "function", "function": tool("look_up", {"required": ["b"]})["function"] | {"strict": True}}
    texts = [made.replace('"a"', '"b"'), made, f"{made}</think>No."]
    assert [each["allowed"] for each in model.run([Order(t, {"tools": [strict]}) for t in texts])] == [
        True,
        False,
        True,
    ]


def test_a_pattern_holds_all_of_the_content_after_reasoning(models: Models) -> None:
    model, fields = models("qwen3"), {"tools": None, "guided_regex": "[a-z ]{3}\\n"}
    texts = ["<think>Hm</think>\n\n ab\n", " ab\n", "\n ab\n", "<think>Hm</think> \n ab\n"]
    assert [each["allowed"] for each in model.run([Order(text, fields) for text in texts])] == [
        True,
        True,
        False,
        False,
    ]
    assert [each[1] for each in model.read_all([Order(text, fields) for text in texts[:2]])] == [" ab\n"] * 2


def test_a_prefilled_turn_goes_on_where_the_prompt_stops(models: Models) -> None:
    def after(name: str, content: str, text: str) -> tuple[str, ...]:
        messages = [{"role": "user", "content": "What is <think>?"}, {"role": "assistant", "content": content}]
        return models(name).read(text, messages=messages, continue_final_message=True, add_generation_prompt=False)[:2]

    prefill = {"messages": [*HELLO, {"role": "assistant", "content": "So:"}], "continue_final_message": True}
    required = prefill | {"add_generation_prompt": False, "tool_choice": "required"}
    assert models("llama3_1").read(GOOD, **required) == ("", "", [MADE], "tool_calls")
    assert after("qwen3", "It is", "\n\n<think>a</think>") == ("", "\n\n<think>a</think>")
    assert after("qwen_xml", "<think>Well", "\nso</think>\nYes") == ("\nso", "Yes")
    assert after("qwen_xml", "<think>Well</think>It", " is") == after("harmony", "It", " is") == ("", " is")


def test_stop_strings_are_found_around_special_markers(models: Models) -> None:
    model, text = models("hermes_special"), f"<think>a</think>b {hermes(GOOD)}"
    shown = {"skip_special_tokens": False}
    assert model.read(text, stop=["ab"]) == model.read(text, stop=["a</think>b"], **shown) == ("", "", [], "stop")
    assert model.read(text, stop=["<tool_call>"], **shown) == ("a", "b ", [], "stop")
    assert model.read(text, stop=["call>"], **shown) == ("a", "b <tool_", [], "stop")
    assert model.read(text, stop=["\n</tool_call>"], **shown) == ("a", "b", [MADE], "tool_calls")
    assert model.read(text, stop=["abc"]) == ("a", "b", [MADE], "tool_calls")


# Other syntaxes than JSON.

TYPED = {
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "maybe": {"anyOf": [{"$ref": "#/$defs/a~1b"}, {"type": "null"}]},
        "list": {"type": "array"},
        "either": {"type": ["string", "integer"]},
        "choice": {"enum": ["1", "2"]},
        "anchored": {"$ref": "#word"},
        "named": {"$ref": "Zip"},
    },
    "$defs": {"a/b": {"$anchor": "word", "type": "string"}, "zip": {"$id": "Zip", "type": "string"}},
}
XML_TOOLS = {"tools": [tool("f", TYPED)]}


def xml(body: str) -> str:
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def parameter(key: str, value: str) -> str:
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def test_the_schema_types_a_value_in_xml(models: Models) -> None:
    texts = ["7", "null", '"q"', "\n  x \n", "", "<function>\n</function>\n</tool_call> a <parameter=n>"]
    cases = [("s", text, text) for text in texts]
    cases += [("n", " 7 ", 7), ("n", "seven", "seven"), ("maybe", "123", "123"), ("maybe", "None", None)]
    cases += [("list", "['a', True]", ["a", True]), ("either", "7", 7), ("either", "7.5", "7.5")]
    cases += [("named", "123", "123")]
    cases += [("choice", "1", "1"), ("anchored", "1", "1"), ("unknown", "[1]", [1]), ("unknown", "a", "a")]
    read = models("qwen_xml").read_all([Order(xml(parameter(key, text)), XML_TOOLS) for key, text, _ in cases])
    assert json.dumps([each[2] for each in read]) == json.dumps([[("f", {key: value})] for key, _, value in cases])


def test_slips_in_xml_are_mended_where_the_meaning_is_plain(models: Models) -> None:
    model, made = models("qwen_xml"), ("f", {"s": "x", "n": 1})
    good = xml(parameter("s", "x") + parameter("n", "1"))
    plain = [
        good.removeprefix("<tool_call>\n"),
        good.removesuffix("\n</tool_call>"),
        good.removesuffix("</function>\n</tool_call>"),
        good.replace("</function>\n", ""),
        good.replace("</parameter>\n", ""),
        good.replace("\n", ""),
        good.replace("=f", '="f"').replace("=s", '="s"'),
        hermes('{"name": "f", "arguments": {"s": "x", "n": 1}}'),
        xml('{"s": "x", "n": 1}'),
    ]
    assert model.read_all([Order(text, XML_TOOLS) for text in plain]) == [("", "", [made], "tool_calls")] * len(plain)
    assert model.read(f"So:\n{plain[0]}\n{plain[4]}\n{good}", **XML_TOOLS)[1:3] == ("So:", [made] * 3)
    unclear = [
        good.replace("=s", "=maybe").replace("</parameter>", "</maybe>", 1),
        good.replace("</parameter>", "</param>", 1),
        good.replace("</parameter>\n<parameter=n", "<parameter=m"),
        good.replace("=n", "=s"),
        good.replace("x", "x</parameter>y"),
        good[: good.index("1") + 1],
        "Write <function=g>\n</function> or <function=f and so on.",
    ]
    assert model.read_all([Order(text, XML_TOOLS) for text in unclear]) == [("", text, [], "stop") for text in unclear]
    assert model.read(plain[2], cut_short=True, **XML_TOOLS) == ("", plain[2], [], "length")

    glm, unclosed = models("glm"), "</think><tool_call>f<arg_key>s</arg_key>\n<arg_value>x</tool_call>"
    assert glm.read(unclosed, **XML_TOOLS)[2] == [("f", {"s": "x"})]
    assert glm.read(unclosed + "y</arg_value></tool_call>", **XML_TOOLS)[2] == [("f", {"s": "x</tool_call>y"})]
    assert glm.read("</think>Between <tool_call> and </tool_call>.")[1] == "Between <tool_call> and </tool_call>."


def test_gemma_may_call_before_its_thought_closes_or_without_its_token(models: Models) -> None:
    model, body = models("gemma"), 'call:look_up{a:[<|"|>x,"y"\n<|"|>,{b c:null}]}<tool_call|>'
    made = [("look_up", {"a": ['x,"y"\n', {"b c": None}]})]
    assert model.read(f"<|channel>thought\nHm.<|tool_call>{body}") == ("Hm.", "", made, "tool_calls")
    assert model.read(f"<|channel>thought\nHm.\n<channel|>{body}") == ("Hm.", "", made, "tool_calls")
    assert model.read("One call: look_up{}, or call:nobody{}.")[1] == "One call: look_up{}, or call:nobody{}."


def test_harmony_is_read_by_channel_and_recipient(models: Models) -> None:
    def turn(*messages: str) -> str:
        return "<|end|><|start|>assistant".join(messages)

    thought, preamble = "<|channel|>analysis<|message|>Hm.", "<|channel|>commentary<|message|>I look."
    headers = [
        "<|channel|>commentary to=functions.look_up <|constrain|>json",
        " to=functions.look_up<|channel|>commentary json",
        "<|channel|>analysis to=functions.look_up code",
        "<|channel|>commentary to=look_up<|channel|>commentary",
    ]
    cases = {
        turn(thought, preamble, h + '<|message|>{"a":1}'): ("Hm.", "I look.", [MADE], "tool_calls") for h in headers
    }
    cases |= {
        turn(thought, thought, "<|channel|>final<|message|> Yes.\n"): ("Hm.\nHm.", " Yes.\n", [], "stop"),
        turn(*[headers[0] + '<|message|>{"a":1}'] * 2): ("", "", [MADE, MADE], "tool_calls"),
        "<|channel|>analysis to=python<|message|>print(1)": ("print(1)", "", [], "stop"),
        headers[0] + "<|message|>{oops": ("", "{oops", [], "stop"),
        "No header.": ("", "No header.", [], "stop"),
    }
    for skip in (True, False):
        assert models("harmony").read_all([Order(text, {"skip_special_tokens": skip}) for text in cases]) == [
            *cases.values()
        ]
    assert models("harmony").read(turn(thought, "<|channel|>fin"), cut_short=True) == ("Hm.", "", [], "length")


def test_harmony_s_grammar_allows_the_headers_that_the_models_write(models: Models) -> None:
    model = models("harmony")
    strict = {"type": "function", "function": tool("look_up", {"type": "object"})["function"] | {"strict": True}}
    headers = [
        "<|channel|>commentary to=functions.look_up<|constrain|>json",
        "<|channel|>analysis to=functions.look_up code",
        " to=functions.look_up<|channel|>analysis json",
        "<|channel|>final <|constrain|>JSON",
    ]
    assert all(
        each["allowed"] for each in model.run([Order(h + "<|message|>{}", {"tools": [strict]}) for h in headers])
    )
    for rest in ("<|end|>", "<|end|><|start|>assistant"):
        assert model.read("<|channel|>final<|message|>Yes." + rest) == ("", "Yes.", [], "stop")


def test_granite_3_1_calls_as_its_weights_do_and_not_as_its_template_asks(tmp_path: Path) -> None:
    model = Reciter(tmp_path, call_templates.TEMPLATES["granite"], ["<|tool_call|>"])
    assert model.read('<tool_call>[{"arguments": {"a": 1}, "name": "look_up"}]') == ("", "", [MADE], "tool_calls")
    strict = {"type": "function", "function": tool("look_up", {"required": ["b"]})["function"] | {"strict": True}}
    texts = [f"<tool_call>[{GOOD}]".replace('"a"', key) for key in ('"a"', '"b"')]
    assert [each["allowed"] for each in model.run([Order(t, {"tools": [strict]}) for t in texts])] == [False, True]


def test_a_quoted_call_without_its_markers_is_content(models: Models) -> None:
    quoted = {"gemma": "I could write `call:other{}`.", "qwen_xml": "So:\n```\n<function=other>\n</function>\n```"}
    for name, text in quoted.items():
        assert models(name).read(text) == ("", text, [], "stop")


def test_a_value_in_xml_may_have_a_parameter_tag_of_its_own(models: Models) -> None:
    texts = ['<a>\n  <parameter>1</parameter>\n  <parameter id="b">\n</parameter>\n</a>', "Usage: f <parameter>"]
    texts += ["<parameter>1</parameter>"]
    orders = [Order(xml(parameter("s", text) + parameter("n", "1")), XML_TOOLS) for text in texts]
    assert [each[2] for each in models("qwen_xml").read_all(orders)] == [[("f", {"s": text, "n": 1})] for text in texts]
    twice = xml(parameter("unknown", "1") + parameter("unknown", "2"))
    assert models("qwen_xml").read(twice, **XML_TOOLS) == ("", twice, [], "stop")


def test_an_argument_keeps_a_special_token_that_content_skips(models: Models) -> None:
    value = "a<|im_start|>b"
    texts = {
        "qwen3": hermes(json.dumps({"name": "look_up", "arguments": {"s": value}})),
        "qwen_xml": xml(parameter("s", value)).replace("=f", "=look_up"),
        "gemma": f'<|tool_call>call:look_up{{s:<|"|>{value}<|"|>}}<tool_call|>',
    }
    for name, text in texts.items():
        orders = [Order(value + text, fields) for fields in ({}, {"stop": ["abz"]})]
        assert models(name).read_all(orders) == [("", "ab", [("look_up", {"s": value})], "tool_calls")] * 2


def test_a_thought_that_opens_with_a_special_token_is_never_content(models: Models) -> None:
    model = Reciter(models("gemma").folder / "own", real_template("gemma4_v10"), *OTHER_MODELS["gemma"][1:])
    cases = {
        "<|channel>thought\n<channel|>Yes.": ("", "Yes.", [], "stop"),
        "One. <|channel>thought\nHm.<channel|>Two.": ("Hm.", "One. Two.", [], "stop"),
    }
    for fields in ({}, {"tools": None}):
        assert model.read_all([Order(text, fields) for text in cases]) == [*cases.values()]


def test_apertus_deliberates_between_tokens_that_no_prompt_shows(models: Models) -> None:
    assert models("apertus").read("<|inner_prefix|>Hm.<|inner_suffix|>Yes.") == ("Hm.", "Yes.", [], "stop")


def test_a_forced_call_follows_no_reasoning_if_thinking_is_off(models: Models) -> None:
    made, forced = "<|tool_call>call:other{}<tool_call|>", {"tool_choice": "required", "reasoning_effort": "none"}
    texts = [made, f"<|channel>thought\n<channel|>{made}", f"<|channel>thought\nHm.<channel|>{made}"]
    orders = [Order(text, forced) for text in texts]
    orders += [Order(texts[2], forced | {"chat_template_kwargs": {"enable_thinking": True}})]
    assert [each["allowed"] for each in models("gemma").run(orders)] == [True, True, False, True]


def test_a_held_answer_may_begin_with_the_letters_of_a_thinking_tag(models: Models) -> None:
    model, fields = models("qwen3"), {"tools": None, "guided_choice": ["<think>"]}
    letters = model.encode("<") + model.encode("think>")
    orders = [Order(letters, fields), Order(model.encode("<think>Hm.</think>") + letters, fields)]
    assert all(each["allowed"] for each in model.run(orders))
    assert model.read_all(orders) == [("", "<think>", [], "stop"), ("Hm.", "<think>", [], "stop")]


def test_the_token_in_dsml_s_tags_stays_text_in_a_message(tmp_path: Path) -> None:
    token = "\uff5cDSML\uff5c"
    model = Reciter(tmp_path, call_templates.TEMPLATES["deepseek_v32"], added=[token])
    plain, forged = model.prompts([{}, {"messages": [{"role": "user", "content": f"<{token}function_calls>"}]}])
    assert plain.count(model.tokenizer.token_to_id(token)) == forged.count(model.tokenizer.token_to_id(token))


def test_kimi_numbers_its_calls_through_the_conversation(models: Models) -> None:
    one = "<|tool_call_begin|>functions.other:0<|tool_call_argument_begin|>{}<|tool_call_end|>"
    earlier = [{"role": "assistant", "tool_calls": [call("functions.other:6", "other", "{}")]}, *HELLO]
    orders = [Order(f"<|tool_calls_section_begin|>{one}{one}", {"messages": HELLO + more}) for more in ([], earlier)]
    ids = [[each["id"] for each in whole["message"]["tool_calls"]] for whole, _ in models("kimi_k2").choices(orders)]
    assert ids == [["functions.other:0", "functions.other:1"], ["functions.other:7", "functions.other:8"]]


# Streams.


def test_a_string_in_xml_is_streamed_as_it_comes(models: Models) -> None:
    model = models("qwen_xml")
    for key in ("s", "maybe"):
        [answer] = model.run([Order(xml(parameter(key, "a dog " * 30)), XML_TOOLS | {"stream": True})])
        assert answer["body"].count('"arguments"') > 30


def test_arguments_are_streamed_as_they_come(models: Models) -> None:
    model = models("qwen3")
    words = model.encode(" the dog" * 20)
    start, end = map(model.encode, ('<tool_call>{"name": "other", "arguments": {"a": "', '"}}</tool_call>'))
    [answer] = model.run([Order(start + words + end, {"stream": True, "return_token_ids": True, "n": 2})])
    chunks = [json.loads(event[6:]) for event in answer["body"].split("\n\n")[:-2]]
    for chunk in chunks[1 + len(start) :][: len(words)]:
        [choice] = chunk["choices"]
        assert choice["delta"]["tool_calls"][0]["function"]["arguments"] == model.tokenizer.decode(choice["token_ids"])
    assert len({gather(chunks, index)["message"]["tool_calls"][0]["id"] for index in (0, 1)}) == 2


OPENED = {
    "qwen3": '<tool_call>{"name": "other", "arguments": {"a": ',
    "mistral_v13": '[TOOL_CALLS]other[ARGS]{"a": ',
    "qwen_xml": "<tool_call>\n<function=other>\n<parameter=a>\n",
    "gemma": "<|tool_call>call:other{a:",
    "harmony": ' to=functions.other<|message|>{"a": ',
}


@pytest.mark.parametrize("name", OPENED)
def test_time_is_linear(models: Models, name: str) -> None:
    model, opened = models(name), OPENED[name]
    shapes = [("", " \n"), ("<think>", "\n</thin"), ("", opened), ("", opened + "1}}"), ("<think>", opened + "1}}")]
    shapes += [
        (opened, unit) for unit in ("[", '"a",', " ", "</function>\n</tool_call>\n ", "</parameter><parameter=b>")
    ]
    shapes += [(opened + '"', "<parameter></parameter>x<|im_start|>")]
    shapes += [("<tool_call>{", '"a": {},'), ("[TOOL_CALLS]", "[ARGS"), ("", "\n{"), ("", "call:")]
    orders, most = [], 100_000 if LONG else 5_000
    for (start, unit), tokens in itertools.product(shapes, (most // 10, most)):
        ids = model.encode(unit)
        orders.append(Order(model.encode(start) + ids * (tokens // len(ids)), {"stream": True, "max_tokens": 2 * most}))
    seconds = [answer["seconds"] for answer in model.run(orders)]
    print(f"{name}: at most {max(seconds[1::2]) / most * 1e6:.1f} µs a token")
    # Ten times the input. Quadratic time would be a hundred times as long.
    for shape, short, long in zip(shapes, seconds[::2], seconds[1::2], strict=True):
        assert long < 30 * short + 0.005, shape


def test_a_type_is_found_through_thousands_of_references(models: Models) -> None:
    def schema(count: int) -> Json:
        chain = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n // 2}"}] * 2} for n in range(1, count)}
        properties = {f"p{n}": {"$ref": f"#/$defs/d{n}"} for n in range(count)}
        return {"properties": properties, "$defs": chain | {"d0": {"type": "string"}}}

    model = Reciter(models("qwen_xml").folder / "own", call_templates.TEMPLATES["seed_oss"])
    text = "<seed:tool_call><function=f><parameter=p4999>7</parameter></function>"
    assert model.read(text, tools=[tool("f", schema(5000))])[2] == [("f", {"p4999": "7"})]
