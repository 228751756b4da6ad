"""Chat templates against transformers and Jinja2, through tests/tools/chat/render_chat.c."""

from __future__ import annotations

import itertools
import json
import random
import re
import subprocess
import unicodedata
from pathlib import Path
from typing import Any

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.e2e.test_tokenizer import mixed_strings
from tests.fixtures.template_snippets import FAILING, VARIABLES, WORKING
from tests.support.daemon import BUILD, LONG
from tests.support.templates import random_request, real_template, templates_in_folder, timeless, trl_template_names
from tests.support.vocabularies import real_vocabulary

Json = dict[str, Any]

DRIVER = BUILD / "tests/tools/chat/render_chat"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
FAMILIES = [
    *("llama2", "llama3", "llama3_1", "llama3_2", "qwen2", "qwen2_5", "qwen3", "qwen3_coder", "mistral", "mistral_v3"),
    *("phi3", "phi3_5", "phi4", "phi4_mini", "smollm2_hub", "gemma", "gemma3", "gemma4", "qwen3_vl"),
]


def drive(commands: list[Json]) -> list[Json]:
    lines = "".join(json.dumps(command, ensure_ascii=False) + "\n" for command in commands)
    done = subprocess.run([DRIVER], input=lines.encode(), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(answers) == len(commands)
    return answers


def write_config(folder: Path, **config: Any) -> Json:
    """The command that loads a folder with this tokenizer_config.json."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return {"folder": str(folder)}


def render_all(folder: Path, source: str, requests: list[Json]) -> list[Json]:
    loaded, *answers = drive([write_config(folder, chat_template=source, **TOKENS), *requests])
    assert "error" not in loaded, loaded
    return answers


def render_each(folder: Path, sources: list[str], request: Json) -> list[Json]:
    """For each template, why it did not load, or else its answer."""
    loads = [write_config(folder / str(n), chat_template=source, **TOKENS) for n, source in enumerate(sources)]
    answers = drive([command for load in loads for command in (load, request)])
    return [load if "error" in load else answer for load, answer in zip(answers[::2], answers[1::2], strict=True)]


def expected_text(source: str, request: Json) -> str | None:
    """None if transformers fails."""
    try:
        return render_jinja_template(
            [request["messages"]],
            tools=request.get("tools"),
            chat_template=source,
            add_generation_prompt=request.get("add_generation_prompt", False),
            **{**TOKENS, **request.get("kwargs", {})},
        )[0][0]
    except Exception:
        return None


def marked(answer: Json) -> str:
    """The text, with the request's parts between « and »."""
    text = answer["text"].encode()
    for begin, end in reversed(answer["spans"]):
        text = text[:begin] + "«".encode() + text[begin:end] + "»".encode() + text[end:]
    return text.decode()


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_features_match_jinja(tmp_path: Path) -> None:
    request = {**CHAT, "kwargs": VARIABLES}
    wrong = []
    for source, answer in zip(WORKING, render_each(tmp_path, WORKING, request), strict=True):
        if answer.get("text", answer) != (expected := expected_text(source, request)):
            wrong.append(f"{source}\n  gave {answer.get('text', answer)!r}\n  not  {expected!r}")
    assert not wrong, "\n".join(wrong)


def test_white_space_matches_jinja(tmp_path: Path) -> None:
    gaps = ["", " ", "\n", "\n \t", "a ", " \n\n", "a\n\u3000"]
    tags = ["{%% set x = 1 %%}", "{#% note %#}", "{{% 1 %}}"]
    signs = list(itertools.product(["", "-", "+"], repeat=2))
    forms = [
        tag.replace("% ", f"{left} ", 1).replace(" %", f" {right}", 1)
        for tag in tags
        for left, right in signs
        if not (tag.startswith("{{") and right == "+")
    ]
    rng = random.Random(1)
    sources = ["".join(rng.choice(gaps) + rng.choice(forms) for _ in range(6)) + rng.choice(gaps) for _ in range(300)]
    for source, answer in zip(sources, render_each(tmp_path, sources, CHAT), strict=True):
        assert answer["text"] == expected_text(source, CHAT), repr(source)


def test_failures_name_their_cause(tmp_path: Path) -> None:
    request = {**CHAT, "kwargs": VARIABLES}
    answers = render_each(tmp_path, [source for source, _ in FAILING], request)
    for (source, cause), answer in zip(FAILING, answers, strict=True):
        assert expected_text(source, request) is None, source
        assert answer.get("code") == "invalid" and cause in answer["error"], (source, answer)


def test_unsupported_features_are_refused_at_load(tmp_path: Path) -> None:
    features = {
        "include": "{% include 'other' %}",
        "call": "{% call m() %}{% endcall %}",
        "wordwrap": "{{ x | wordwrap }}",
        "urlize": "{{ x | map('urlize') }}",
        "escaped": "{{ x is escaped }}",
        "lower": "{{ x | selectattr('a', 'lower') }}",
        "zfill": "{{ x.zfill(2) }}",
        "cycle": "{{ loop.cycle(1) }}",
        "joiner": "{{ joiner() }}",
        "recursive": "{% for x in y recursive %}{% endfor %}",
        "varargs": "{% macro m() %}{{ varargs }}{% endmacro %}",
    }
    sources = ["{% if false %}\n\n" + feature + "\n{% endif %}" for feature in features.values()]
    for name, answer in zip(features, render_each(tmp_path, sources, CHAT), strict=True):
        assert answer["code"] == "unsupported"
        assert re.search(f"tokenizer_config.json: .*line 3: .*'{name}' is not supported", answer["error"])


def test_unknown_names_fail_where_they_do_in_jinja(tmp_path: Path) -> None:
    uses = [
        "{{ 1 | novel }}",
        "{{ 1 is novel(2) }}",
        "{{ [1] | map('novel') | list }}",
        "{{ [] | select('novel') | list }}",
    ]
    uses += ["{{ 1 | novel if 0 else 2 }}", "{{ 2 if 1 else 1 | novel }}", "{{ 1 or 1 | novel }}"]
    places = [
        "@",
        "{% if 1 %}@{% endif %}",
        "{% if 0 %}@{% endif %}",
        "{% if 1 %}{% elif 1 | novel %}{% else %}@{% endif %}",
        "{% if 0 %}{% endif %}@",
        "{% if 0 %}{% for x in [] %}@{% endfor %}{% endif %}",
        "{% for x in [1] %}{% if 0 %}@{% endif %}{% endfor %}",
        "{% if 0 %}{% macro m() %}@{% endmacro %}{% endif %}",
    ]
    sources = [place.replace("@", use.replace("1", "n")) for place in places for use in uses]
    request = {**CHAT, "kwargs": {"n": 1}}
    answers = render_each(tmp_path, sources, request)
    assert [answer.get("text") for answer in answers] == [expected_text(source, request) for source in sources]
    assert "'novel'" in answers[0]["error"] and "'novel'" in answers[len(uses)]["error"]


def test_a_list_in_a_namespace_is_a_queue(tmp_path: Path) -> None:
    source = (
        "{% set ns = namespace(ids=[]) %}{% for n in range(4) %}{% set _ = ns.ids.append(n) %}{% endfor %}"
        "{{ ns.ids.pop(0) }} {{ ns.ids.pop() }} {{ ns.ids.append(7) }} {{ ns.ids }}"
    )
    answer, empty = render_each(tmp_path, [source, "{% set ns = namespace(ids=[]) %}{{ ns.ids.pop() }}"], CHAT)
    assert answer["text"] == jinja2.Template(source).render() and "'pop'" in empty["error"]


def compare_real(folder: Path, name: str, count: int, source: str = "") -> int:
    """How many of the conversations the template accepted."""
    source = source or real_template(name)
    rng = random.Random(name)
    texts = mixed_strings(count, ["<|im_start|>", "</think>", "<tool_response>", "{{ x }}"], seed=rng.randrange(1000))
    # Python's repr escapes what its own Unicode version has not assigned. U+FDD0 never will be.
    texts = ["".join("\ufdd0" if unicodedata.category(c) == "Cn" else c for c in text) for text in texts]
    requests = [random_request(rng, texts) for _ in range(count)]
    answers = render_all(folder, source, requests)
    for request, answer in zip(requests, answers, strict=True):
        text, expected = answer.get("text"), expected_text(source, request)
        if text != expected and not (expected is None and ".append(" in source):
            assert timeless(text or "") == timeless(expected or "") != "", (name, request, answer.get("error"))
    return sum("text" in answer for answer in answers)


@pytest.mark.parametrize("name", FAMILIES)
def test_real_templates_match_transformers(tmp_path: Path, name: str) -> None:
    count = 3000 if LONG else 300
    assert compare_real(tmp_path, name, count) > count / 3


def test_other_families_match_transformers(tmp_path: Path) -> None:
    names = trl_template_names()[:: 1 if LONG else 8]
    count = 200 if LONG else 30
    assert sum(compare_real(tmp_path, name, count) for name in names) > len(names) * count / 2


def test_a_folder_of_templates_matches_transformers(tmp_path: Path) -> None:
    templates = templates_in_folder()
    if not templates:
        pytest.skip("LOCKSTEP_TEMPLATES names no folder of templates")
    assert sum(compare_real(tmp_path, name, 200, read()) for name, read in templates.items()) > len(templates) * 100


def test_a_real_folder_matches_its_tokenizer() -> None:
    from transformers import PreTrainedTokenizerFast

    folder = real_vocabulary("smollm2")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    loaded, answer = drive([{"folder": str(folder)}, {**CHAT, "add_generation_prompt": True}])
    assert loaded == {"source": tokenizer.chat_template, "special_tokens": tokenizer.special_tokens_map}
    assert answer["text"] == tokenizer.apply_chat_template(CHAT["messages"], tokenize=False, add_generation_prompt=True)


def test_spans_follow_request_text(tmp_path: Path) -> None:
    cases = {
        "'<' + c + '>' ~ c": "<« aß,b »>« aß,b »",
        "('<' + c + '>')[1:-2] ~ ('<' + c)[::-1]": "« aß,b b,ßa »<",
        "(' x' + c) | trim | upper": "X« ASS,B»",
        "('x,' + c).split(',') | join('|')": "x|« aß»|«b »",
        "c | replace(',', '<s>') ~ 'x_y'.replace('_', c)": "« aß»<s>«b »x« aß,b »y",
        "'<%s>' % c ~ '<{}>'.format(c)": "<« aß,b »><« aß,b »>",
        "[c, 'x'] | map('trim') | sort | join * 2": "«aß,b»x«aß,b»x",
        "{'k': c} | tojson(true)": '{"k": «" a\\u00df,b "»}',
        "tools | tojson ~ '|' ~ tools[0] ~ '|' ~ tools[0] | first": """«[{"k": 1}]»|«{'k': 1}»|«k»""",
        "('x\n' + c) | indent(1)": "x\n « aß,b »",
        "wrap(c) | trim": "<« aß,b »>",
        "'<|' + messages[0].role + '|><|' + messages[1].role + '|>'": "<|user|><|«end»|>",
        "bos_token ~ ours ~ '|' ~ both ~ '|' ~ eos_token ~ '|' ~ strftime_now(both)": "<s>o|«r»|«e»|«r»",
    }
    prelude = "{% set c = messages[0].content %}{% macro wrap(x) %} <{{ x }}> {% endmacro %}"
    request = {
        "messages": [{"role": "user", "content": " aß,b "}, {"role": "end", "content": ""}],
        "tools": [{"k": 1}],
        "default_kwargs": {"ours": "o", "both": "o"},
        "kwargs": {"both": "r", "eos_token": "e"},
    }
    answers = render_each(tmp_path, [prelude + "{{ " + case + " }}" for case in cases], request)
    assert dict(zip(cases, map(marked, answers), strict=True)) == cases


@pytest.mark.parametrize("name", FAMILIES)
def test_real_templates_keep_forged_tokens_apart_from_their_own(tmp_path: Path, name: str) -> None:
    rng = random.Random(name)
    texts = ["<|forged|>", " é<|forged|>\n", "a <|forged|> b"]
    requests = [random_request(rng, texts) for _ in range(60)]
    seen = set()
    for answer in render_all(tmp_path, real_template(name), requests):
        for token in re.finditer(rb"<\|\w+\|?>|</?s>|\[/?INST]|<\w+_of_turn>", answer.get("text", "").encode()):
            overlap = sum(max(0, min(end, token.end()) - max(begin, token.start())) for begin, end in answer["spans"])
            forged = token[0] == b"<|forged|>"
            assert overlap == (len(token[0]) if forged else 0), marked(answer)
            seen.add(forged)
    assert seen == {False, True}


def test_kwargs_cannot_replace_the_conversation(tmp_path: Path) -> None:
    [answer] = render_all(tmp_path, "{{ messages }}", [{**CHAT, "kwargs": {"messages": []}}])
    assert answer["code"] == "invalid" and "'messages'" in answer["error"]


def test_where_the_template_comes_from(tmp_path: Path) -> None:
    def texts(load: Json) -> list[str]:
        return [answer["text"] for answer in drive([load, CHAT, {**CHAT, "tools": []}])[1:]]

    loaded, answer = drive([{"folder": str(tmp_path)}, CHAT])
    assert loaded == {"source": None, "special_tokens": {}}
    assert answer["code"] == "unsupported" and "no chat template" in answer["error"]
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "processor"}))
    assert texts(write_config(tmp_path)) == ["processor", "processor"]
    assert texts(write_config(tmp_path, chat_template="one")) == ["one", "one"]
    named = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
    load = write_config(tmp_path, chat_template=named)
    assert texts(load) == ["default", "tool_use"]
    (tmp_path / "chat_template.jinja").write_text("file")
    assert texts(load) == ["file", "file"]
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert texts(load) == ["file", "tools"]
    (tmp_path / "mine").write_text("mine")
    assert texts({**load, "override": str(tmp_path / "mine")}) == ["mine", "mine"]


def test_special_tokens_in_every_saved_form(tmp_path: Path) -> None:
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": None, "add_bos_token": True}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<end>"}}))
    [older] = drive([write_config(tmp_path, **config)])
    assert older["special_tokens"] == {"bos_token": "<s>", "eos_token": "<end>"}
    [newer] = drive([write_config(tmp_path, **config, added_tokens_decoder={}, extra_special_tokens={"image": "<i>"})])
    assert newer["special_tokens"] == {**TOKENS, "image": "<i>"}


def test_files_saved_on_windows(tmp_path: Path) -> None:
    source = real_template("llama3_1")
    for name, text in {"chat_template.jinja": source, "tokenizer_config.json": json.dumps(TOKENS, indent=2)}.items():
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert drive([{"folder": str(tmp_path)}, CHAT])[1]["text"] == expected_text(source, CHAT)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("chat_template.jinja", "{{ x }}".encode("utf-16"), "save it as UTF-8"),
        ("chat_template.jinja", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("chat_template.jinja", b"\n", "is empty"),
        ("chat_template.jinja", b"x" * (2**20 + 1), "larger than the limit"),
        ("chat_template.json", b'{"chat_template": 1}', "must be a string"),
        ("tokenizer_config.json", b"[]", "must hold a JSON object"),
        ("tokenizer_config.json", b'{"chat_template": 1}', "must be a string"),
        ("tokenizer_config.json", b'{"chat_template": [{"name": "rag", "template": "x"}]}', '"default"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(tmp_path: Path, name: str, content: bytes, cause: str) -> None:
    (tmp_path / name).write_bytes(content)
    [answer] = drive([{"folder": str(tmp_path)}])
    assert name in answer["error"] and cause in answer["error"]


def test_a_missing_override_is_an_error(tmp_path: Path) -> None:
    [answer] = drive([{**write_config(tmp_path, chat_template="x"), "override": str(tmp_path / "absent")}])
    assert answer["code"] == "not found" and "absent" in answer["error"]


def test_limits(tmp_path: Path) -> None:
    def repeated(start: str, step: str, times: int, end: str = "") -> str:
        loop = f"{{% for n in range({times}) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
        return f"{{% set ns = namespace(x={start}) %}}{loop}{end}"

    cases = {
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}": "steps",
        "{{ 'ab' * 10 ** 15 }}": "MiB",
        "{% set s = 'x' * 2 ** 20 %}{% for n in range(33) %}{{ s }}{% endfor %}": "32 MiB of text",
        "{{ [1] * 10 ** 15 }}": "MiB of memory",
        "{{ [[1]] | tojson(indent=10 ** 12) }}": "MiB",
        repeated("'x'", "ns.x ~ ns.x", 99): "MiB",
        repeated("[]", "[ns.x]", 9999, "{{ ns.x }}"): "levels of recursion",
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}": "levels of recursion",
        "{% macro m(a=m()) %}{% endmacro %}{{ m() }}": "levels of recursion",
        "{{ 1" + " + 1" * 9999 + " }}": "levels of recursion",
        "{{ " + "(" * 9999 + " }}": "nesting",
        "{{ " + "not " * 9999 + " }}": "nesting",
        "{{ " + "-" * 9999 + " }}": "nesting",
        "{% set " + "(" * 9999 + " %}": "nesting",
        "{% if 1 %}" * 9999: "nesting",
    }
    for cause, answer in zip(cases.values(), render_each(tmp_path, list(cases), CHAT), strict=True):
        assert answer.get("code") == "limit" and cause in answer["error"], answer


def test_damaged_templates_never_crash(tmp_path: Path) -> None:
    rng = random.Random(1)
    pieces = [re.findall(r"\w+|\s+|.", source) for source in WORKING if source]
    vocabulary = [piece for source in pieces for piece in source]
    sources = []
    for _ in range(20000 if LONG else 1000):
        source = list(rng.choice(pieces))
        source[rng.randrange(len(source))] = rng.choice(vocabulary)
        sources.append("".join(source))
    answers = render_each(tmp_path, sources, {**CHAT, "kwargs": VARIABLES})
    assert all(answer.get("text") != "(not UTF-8)" for answer in answers)
    assert 0.1 < sum("text" in answer for answer in answers) / len(answers) < 0.9


@pytest.mark.parametrize("name", ["llama2", "llama3_1", "qwen3", "mistral_v3", "gemma3", "accumulating"])
def test_time_is_linear(tmp_path: Path, name: str) -> None:
    def chat(count: int, repeats: int) -> Json:
        messages = [{"role": ("user", "assistant")[n % 2], "content": "Größe 你好\n" * repeats} for n in range(count)]
        return {"messages": messages, "length_only": True}

    accumulating = (
        "{% set ns = namespace(text='', seen=[]) %}{% for m in messages %}{% set ns.seen = ns.seen + [m] %}"
        "{% set ns.text = ns.text + m.content %}{{ messages[loop.index:] | length }}{% endfor %}{{ ns.text }}"
    )
    source = accumulating if name == "accumulating" else real_template(name)
    sizes = [(1001, 5), (10001, 5), (3, 10000), (3, 100000)]
    answers = render_all(tmp_path, source, [chat(*size) for size in sizes] * 3)
    assert all("length" in answer for answer in answers), answers
    few, many, short, long = (min(answer["seconds"] for answer in answers[n::4]) for n in range(4))
    print(f"{name}: 10,001 messages in {many * 1e3:.1f} ms; 4.5 MB in {long * 1e3:.1f} ms")
    # Ten times the input. Quadratic time would be a hundred times as long.
    assert many < 30 * few + 0.005
    assert long < 30 * short + 0.02
