"""/v1/messages and count_tokens. The anthropic SDK's types and its stream accumulator judge the replies, and a chat
with the same meaning judges each prompt."""

from __future__ import annotations

import base64
import json
import re
import signal
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent
from tokenizers import Tokenizer

from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import write_checkpoint
from tests.fixtures.scripted import write_scripted
from tests.support.access import GuardedDaemon
from tests.support.daemon import Daemon, Json, Reply
from tests.support.faults import kill, paused, wait_for_incarnation
from tests.support.templates import real_template
from tests.support.tools import as_sent, call, tool

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
CONTEXT = 1024
PAGE_TOKENS = 32
END = "<|im_end|>"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks it up.", "input_schema": CITY}
CLOCK = {"name": "clock", "description": "Looks it up.", "input_schema": {"type": "object", "properties": {}}}
CHAT_TOOLS = [tool(each["name"], each["input_schema"]) for each in (WEATHER, CLOCK)]
THINK = {"type": "enabled", "budget_tokens": 1024}
ROUND = ["one ", "twö ", "three\n"]

SCRIPTS = [
    ["¶plain", "Snow ", 'in "Tromsø"', ", all ", "day.", END],
    ["¶muse", "<think>\nIt is ", "cold 🙂.\n</th", "ink>\n\nWear ", "a hat.", END],
    [
        "¶ask",
        "<think>\nTwo cities.\n</think>\n\n",
        "I will look.\n<tool_",
        'call>\n{"name": "weather", "arguments": {"ci',
        'ty": "Oslo"}}\n</tool_call>\n',
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Li',
        'ma"}}\n</tool_call>',
        END,
    ],
    ["¶slip", '<tool_call>\n{"name": "weather", "arguments": {"city": "Ber', 'n" and so on', END],
    ["¶bare", "<tool_call>", END],
    ["¶answer", "Both are mild.", END],
    ["¶mute", END],
    ["¶round", *ROUND, ROUND[0]],
]
# The model hears only a prompt's last token, so a request names its script in the variable `cue`. The effort is shown
# so that a comparison of prompts sees it.
CUE = """
{%- if cue and add_generation_prompt %}
    {{- reasoning_effort }}{{ '¶answer' if cue == '¶ask' and messages[-1].role == 'tool' else cue }}
{%- endif %}"""


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("scripted")
    write_scripted(folder, SCRIPTS)
    config = json.loads((folder / "config.json").read_bytes()) | {"max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(real_template("qwen3") + CUE, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def daemon(model: Path) -> Iterator[Daemon]:
    with Daemon(model, {"model.max_context": CONTEXT}) as started:
        yield started


def client_of(daemon: Daemon, key: str = "unused") -> anthropic.Anthropic:
    return anthropic.Anthropic(base_url=daemon.url, api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(daemon: Daemon) -> Iterator[anthropic.Anthropic]:
    with client_of(daemon) as made:
        yield made


def user(*content: Json | str) -> Json:
    return {"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}


def assistant(*content: Json | str) -> Json:
    return user(*content) | {"role": "assistant"}


def system(content: str, **more: object) -> Json:
    return {"role": "system", "content": content, **more}


def text(words: str, **more: object) -> Json:
    return {"type": "text", "text": words, **more}


def use(identifier: str, city: str = "Oslo") -> Json:
    return {"type": "tool_use", "id": identifier, "name": "weather", "input": {"city": city}}


def result(identifier: str, content: object, **more: object) -> Json:
    return {"type": "tool_result", "tool_use_id": identifier, "content": content, **more}


HELLO = [user("Hi")]


def body_of(cue: str = "¶plain", **fields: object) -> Json:
    """Each has a cache of its own, so that usage does not depend on what came before."""
    own = {"chat_template_kwargs": {"cue": cue}, "cache_salt": uuid.uuid4().hex}
    return {"messages": HELLO, "max_tokens": 100, "temperature": 0, **own, **fields}


def arguments_of(daemon: Daemon, cue: str, **fields: object) -> Json:
    """The same for the SDK."""
    body = body_of(cue, **fields)
    extra = {name: body.pop(name) for name in ("chat_template_kwargs", "cache_salt", "temperature")}
    return {"model": daemon.model_name, "extra_body": extra, **body}


EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def strictly(adapter: pydantic.TypeAdapter[Any], value: Json) -> Json:
    """No member is coerced, and none is unknown to the SDK."""
    adapter.validate_json(json.dumps(value), strict=True, extra="forbid")
    return value


def error_of(reply: Reply, status: int, kind: str) -> str:
    error = reply.error(status)
    assert strictly(pydantic.TypeAdapter(ErrorResponse), reply.json()) and error["type"] == kind
    return error["message"]


def events_of(raw: bytes) -> list[Json]:
    """Each one's `event:` line names its type. Pings are left out."""
    *frames, rest = raw.decode().split("\n\n")
    events = []
    for frame in frames:
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert (name, data[:6], rest) == (f"event: {events[-1]['type']}", "data: ", "")
    return [event for event in events if event != {"type": "ping"}]


def gathered(events: list[Json]) -> Json:
    """The message that they build, if they come in Anthropic's order."""
    order = " ".join(strictly(EVENT, event)["type"].removeprefix("content_block_") for event in events)
    assert re.fullmatch(r"message_start( start( delta)+ stop)* message_delta message_stop", order)
    message, blocks = events[0]["message"], events[0]["message"]["content"]
    for event in events[1:-2]:
        blocks += [event["content_block"]] if "content_block" in event else []
        assert event["index"] == len(blocks) - 1
        for key, piece in event.get("delta", {}).items():
            if key != "type":
                blocks[-1][key] = blocks[-1].get(key, "") + piece
    for block in blocks:
        if block["type"] == "tool_use":
            block["input"] = json.loads(block.pop("partial_json"))
    usage = events[-2]["usage"]
    assert all(usage[name] == count for name, count in message["usage"].items() if name != "output_tokens")
    return message | events[-2]["delta"] | {"usage": usage}


def without_ids(message: Json) -> Json:
    identifiers = [block["id"] for block in message["content"] if "id" in block]
    assert len(set(identifiers)) == len(identifiers) and all(re.fullmatch(r"toolu_[\w-]+", i) for i in identifiers)
    return message | {
        "id": "",
        "content": [block | {"id": ""} if "id" in block else block for block in message["content"]],
    }


def ask(daemon: Daemon, cue: str, **fields: object) -> Json:
    """The reply without its random ids, which a stream and the SDK's accumulator must give too."""
    whole = without_ids(strictly(pydantic.TypeAdapter(Message), daemon.post(PATH, body_of(cue, **fields)).ok()))
    streamed = daemon.post(PATH, body_of(cue, stream=True, **fields))
    assert without_ids(gathered(events_of(streamed.body))) == whole
    return whole


def thought(words: str) -> Json:
    return {"type": "thinking", "thinking": words, "signature": base64.b64encode(b"lockstep:").decode()}


# Replies.

MUSED, LOOK = thought("It is cold 🙂."), [thought("Two cities."), text("I will look.")]
WITH_TOOLS = {"tools": [WEATHER], "thinking": THINK}
ONLY_ROME = WEATHER | {"input_schema": CITY | {"properties": {"city": {"const": "Rome"}}}}
ONE_CALL = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
THINKS_ANYWAY = {"chat_template_kwargs": {"cue": "¶muse", "enable_thinking": True}}
REPLIES = {
    "text": ("¶plain", {}, [text('Snow in "Tromsø", all day.')], "end_turn", 5),
    "nothing": ("¶mute", {}, [], "end_turn", 1),
    "cut": ("¶plain", {"max_tokens": 2}, [text('Snow in "Tromsø"')], "max_tokens", 2),
    "no output": ("¶plain", {"max_tokens": 0}, [], "max_tokens", 0),
    "no output of none": ("¶mute", {"max_tokens": 0}, [], "max_tokens", 0),
    "a fixed limit": ("¶answer", {"max_tokens": 64000}, [text("Both are mild.")], "end_turn", 2),
    "thinking": ("¶muse", {"thinking": THINK}, [MUSED, text("Wear a hat.")], "end_turn", 5),
    "adaptive": ("¶muse", {"thinking": {"type": "adaptive"}}, [MUSED, text("Wear a hat.")], "end_turn", 5),
    "cut thinking": ("¶muse", {"thinking": THINK, "max_tokens": 1}, [thought("It is ")], "max_tokens", 1),
    "thinking unasked": ("", THINKS_ANYWAY, [text("Wear a hat.")], "end_turn", 5),
    "calls": ("¶ask", WITH_TOOLS, [*LOOK, use(""), use("", "Lima")], "tool_use", 7),
    "prefill": ("", {"messages": [*HELLO, assistant("Well: ¶answer")]}, [text("Both are mild.")], "end_turn", 2),
}


@pytest.mark.parametrize(("cue", "fields", "content", "reason", "tokens"), REPLIES.values(), ids=list(REPLIES))
def test_a_reply(daemon: Daemon, cue: str, fields: Json, content: list[Json], reason: str, tokens: int) -> None:
    reply = ask(daemon, cue, **fields)
    assert (reply["content"], reply["stop_reason"], reply["stop_sequence"]) == (content, reason, None)
    assert (reply["usage"]["output_tokens"], reply["model"]) == (tokens, daemon.model_name)
    count = strictly(pydantic.TypeAdapter(MessageTokensCount), daemon.post(COUNT, body_of(cue, **fields)).ok())
    assert reply["usage"]["input_tokens"] == count["input_tokens"]


def test_a_stop_sequence_is_named_and_left_out(daemon: Daemon) -> None:
    reply = ask(daemon, "¶plain", stop_sequences=["never", 'ø", a'])
    assert reply["content"] == [text('Snow in "Troms')]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", 'ø", a')


def calls_in(reply: Json) -> list[str]:
    return [block["input"]["city"] for block in reply["content"] if block["type"] == "tool_use"]


def test_only_a_finished_call_is_a_block(daemon: Daemon) -> None:
    for tokens, cities in enumerate([[], [], [], ["Oslo"], ["Oslo"], ["Oslo", "Lima"]], 1):
        reply = ask(daemon, "¶ask", **WITH_TOOLS, max_tokens=tokens)
        assert (calls_in(reply), reply["stop_reason"]) == (cities, "max_tokens")
    reply = ask(daemon, "¶ask", **WITH_TOOLS, stop_sequences=["Osl"])
    assert (calls_in(reply), reply["stop_reason"]) == ([], "stop_sequence")
    reply = ask(daemon, "¶slip", **WITH_TOOLS)
    assert (calls_in(reply), reply["stop_reason"]) == ([], "end_turn") and "and so on" in reply["content"][-1]["text"]


def test_the_choice_of_tools(daemon: Daemon) -> None:
    assert calls_in(ask(daemon, "¶ask", **WITH_TOOLS, **ONE_CALL)) == ["Oslo"]
    assert calls_in(ask(daemon, "¶ask", **WITH_TOOLS, tool_choice={"type": "none"})) == []
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}):
        tools = [ONLY_ROME | {"defer_loading": True}, CLOCK] if "name" in choice else [ONLY_ROME]
        reply = ask(daemon, "", tools=tools, tool_choice=choice, max_tokens=300)
        assert (reply["content"], reply["stop_reason"]) == ([use("", "Rome")], "tool_use")


def test_a_strict_tool_is_held_to_its_schema(daemon: Daemon) -> None:
    """The script opens a call and ends."""
    assert calls_in(ask(daemon, "¶bare", tools=[ONLY_ROME])) == []
    assert calls_in(ask(daemon, "¶bare", tools=[ONLY_ROME | {"strict": True}], **ONE_CALL)) == ["Rome"]


def test_the_context_lowers_the_limit_and_then_refuses_in_the_words_that_agents_know(daemon: Daemon) -> None:
    def counted(words: int) -> tuple[Json, int]:
        fields = {"messages": [user("¶mute" * words)], "max_tokens": 32000}
        return fields, daemon.post(COUNT, body_of("¶round", **fields)).ok()["input_tokens"]

    room = CONTEXT - counted(0)[1]
    reply = ask(daemon, "¶round", **counted(room - 3)[0])
    assert (reply["content"], reply["stop_reason"]) == ([text("".join(ROUND))], "model_context_window_exceeded")
    assert ask(daemon, "¶round", **counted(room - 3)[0] | {"max_tokens": 3})["stop_reason"] == "max_tokens"
    for excess in (0, 100, 3 * CONTEXT):
        fields, tokens = counted(room + excess)
        message = error_of(daemon.post(PATH, body_of("¶round", **fields)), 400, "invalid_request_error")
        found = re.match(r"prompt is too long[^0-9]*(\d+)\s*tokens?\s*>\s*(\d+) maximum", message)
        assert tokens == CONTEXT + excess
        assert found and (int(found[1]), int(found[2])) == (min(tokens, 2 * CONTEXT), CONTEXT - 1)


def test_a_warmed_cache_shows_from_the_first_event_on_despite_the_billing_line(daemon: Daemon) -> None:
    def body(nonce: str, **fields: object) -> Json:
        blocks = [text(f"x-anthropic-billing-header: cc_version=2; cch={nonce};"), text("Be brief. " * 20)]
        return body_of(system=blocks, cache_salt="billing", **fields)

    length = daemon.post(PATH, body("1a", max_tokens=0)).ok()["usage"]["input_tokens"]
    usage = events_of(daemon.post(PATH, body("2b", stream=True)).body)[0]["message"]["usage"]
    cached = (length - 1) // PAGE_TOKENS * PAGE_TOKENS
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (length - cached, cached) and cached > 0


# The SDK.


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_the_sdk_finishes_a_tool_loop(daemon: Daemon, client: anthropic.Anthropic, streams: bool, display: str) -> None:
    def turn(messages: list[Json]) -> Message:
        arguments = arguments_of(
            daemon, "¶ask", messages=messages, tools=[WEATHER], thinking=THINK | {"display": display}
        )
        if not streams:
            return client.messages.create(**arguments)
        with client.messages.stream(**arguments) as stream:
            return stream.get_final_message()

    first = turn(HELLO)
    thinking, remark, *uses = first.content
    assert (thinking.thinking, remark.text) == ("" if display == "omitted" else "Two cities.", "I will look.")
    assert [each.input for each in uses] == [{"city": "Oslo"}, {"city": "Lima"}] and first.stop_reason == "tool_use"
    assert first.usage.output_tokens_details and first.usage.output_tokens_details.thinking_tokens <= 1
    history = [*HELLO, {"role": "assistant", "content": first.content}, user(*(result(u.id, "mild") for u in uses))]
    last = turn(history)
    assert ([block.text for block in last.content], last.stop_reason) == (["Both are mild."], "end_turn")

    calls = [call(each.id, each.name, each.input) for each in uses]
    chat = [*HELLO, assistant("I will look.") | {"reasoning_content": "Two cities.", "tool_calls": calls}]
    chat += [{"role": "tool", "tool_call_id": each.id, "content": "mild"} for each in uses]
    history[1] = assistant(*(block.to_dict() for block in first.content))
    expect_same_prompt(daemon, {"messages": history, "tools": [WEATHER]}, {"messages": chat, "tools": CHAT_TOOLS[:1]})


def test_the_sdk_runs_its_own_loop_with_the_fields_of_a_coding_agent(
    daemon: Daemon, client: anthropic.Anthropic
) -> None:
    asked = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks it up."""
        asked.append(city)
        return "mild"

    arguments = arguments_of(
        daemon,
        "¶ask",
        tools=[weather],
        max_tokens=4096,
        system=[text("Be brief.", cache_control={"type": "ephemeral", "ttl": "1h"})],
        betas=["interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
        metadata={"user_id": "someone"},
        thinking={"type": "adaptive"},
        output_config={"effort": "max"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    last = client.beta.messages.tool_runner(**arguments, stream=True).until_done()
    assert (asked, last.content[0].text) == (["Oslo", "Lima"], "Both are mild.")


class Verdict(pydantic.BaseModel):
    mild: bool
    unit: Literal["C"]


def test_the_sdk_parses_structured_output_and_counts(daemon: Daemon, client: anthropic.Anthropic) -> None:
    reply = client.messages.parse(**arguments_of(daemon, "", max_tokens=300), output_format=Verdict)
    assert reply.parsed_output and reply.parsed_output.unit == "C"
    older = ask(daemon, "", output_format={"type": "json_schema", "schema": {"const": [1]}})
    assert json.loads(older["content"][0]["text"]) == [1]
    count = client.messages.count_tokens(model=daemon.model_name, messages=HELLO).input_tokens
    chat = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}}
    assert count == daemon.post("/tokenize", chat).ok()["count"]


def test_the_sdk_finds_the_id_of_the_line_in_the_log(daemon: Daemon, client: anthropic.Anthropic) -> None:
    client = client.with_options(default_headers={"X-Request-Id": "mine"})
    assert client.messages.create(**arguments_of(daemon, "", max_tokens=1))._request_id == "mine"
    with pytest.raises(anthropic.NotFoundError) as refusal:
        client.messages.count_tokens(model="opus", messages=HELLO)
    assert refusal.value.request_id == "mine"


def test_pings_fill_a_wait_before_the_first_event(daemon: Daemon, client: anthropic.Anthropic) -> None:
    with paused(daemon) as pause, client.messages.stream(**arguments_of(daemon, "¶answer")) as beside:
        with daemon.stream(PATH, **body_of("¶answer")) as stream:
            assert next(stream) == {"type": "ping"} and stream.raw.startswith(b"event: ping\n")
            pause.close()
            assert list(stream)[-1] == {"type": "message_stop"}
        assert beside.get_final_text() == "Both are mild."


# Prompts.


def expect_same_prompt(daemon: Daemon, fields: Json, chat: Json) -> None:
    """The chat's prompt is in the prefix cache, so the same length and a hit up to the last page prove equal tokens.
    That page holds only padding."""
    common = body_of("¶mute" * (PAGE_TOKENS + 1), max_tokens=1)
    variables = common["chat_template_kwargs"] | chat.pop("variables", {"enable_thinking": False})
    chat = chat | {"messages": as_sent(chat.get("messages", HELLO)), "chat_template_kwargs": variables}
    length = daemon.post("/v1/chat/completions", common | chat).ok()["usage"]["prompt_tokens"]
    usage = daemon.post(PATH, common | fields).ok()["usage"]
    assert usage["cache_read_input_tokens"] == (length - 1) // PAGE_TOKENS * PAGE_TOKENS
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == length
    assert daemon.post(COUNT, common | fields).ok() == {"input_tokens": length}


def after_call(*messages: Json, **fields: object) -> Json:
    return {"messages": [*HELLO, assistant(use("a")), *messages], "tools": [WEATHER], **fields}


def chat_after_call(content: str, *messages: Json, tools: int = 1) -> Json:
    called = assistant("") | {"tool_calls": [call("a", "weather", {"city": "Oslo"})]}
    answer = {"role": "tool", "tool_call_id": "a", "content": content}
    return {"messages": [*HELLO, called, answer, *messages], "tools": CHAT_TOOLS[:tools]}


def changing(kind: str, changed: Json, **more: object) -> Json:
    return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": changed}], **more}


CLOCK_BY_NAME = {"type": "tool_reference", "name": "clock"}
CACHED = {"cache_control": {"type": "ephemeral"}}
BRIEF = {"messages": [system("Be brief.\nBe kind."), *HELLO]}
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Snow."}}
FOUND = {"type": "search_result", "source": "wiki/Oslo", "title": "Oslo", "content": [text("Snow."), text("Ice.")]}
DEFERRED = [WEATHER, CLOCK | {"defer_loading": True}]
REDACTED = {"type": "redacted_thinking", "data": "c2VjcmV0"}
PROMPTS = {
    "system": ({"system": "Be brief.\nBe kind."}, BRIEF),
    "system blocks": ({"system": [text("Be brief.", **CACHED), text(""), text("Be kind.")], **CACHED}, BRIEF),
    "billing line": ({"system": "x-anthropic-billing-header: cch=1;\nBe brief.\nBe kind."}, BRIEF),
    "only a billing line": ({"system": [text("x-anthropic-billing-header: cch=1;")]}, {}),
    "later system": ({"messages": [*HELLO, system("Be brief.")]},) * 2,
    "cleared system": (
        {
            "messages": [
                *HELLO,
                system("Old.", clear_at="next_user_message"),
                user("You"),
                system("New.", clear_at="next_user_message"),
            ]
        },
        {"messages": [user("Hi\nYou"), system("New.")]},
    ),
    "one turn": (
        {"messages": [user("A"), user(text("B"), text("C", **CACHED)), assistant("D"), assistant(text("E")), *HELLO]},
        {"messages": [user("A\nB\nC"), assistant("D\nE"), *HELLO]},
    ),
    "empty turns": (
        {"messages": [user(""), {"role": "assistant", "content": []}, *HELLO, assistant("")]},
        {"messages": [user(""), assistant(""), *HELLO]},
    ),
    "documents": (
        {
            "messages": [
                user(
                    DOCUMENT | {"title": "Oslo", "context": "May"},
                    DOCUMENT | {"source": {"type": "content", "content": [text("Ice.")]}},
                )
            ]
        },
        {"messages": [user("Title: Oslo\nContext: May\nSnow.\nIce.")]},
    ),
    "result blocks": (
        after_call(user(result("a", [text("Found:"), FOUND], **CACHED))),
        chat_after_call("Found:\nTitle: Oslo\nSource: wiki/Oslo\nSnow.\nIce."),
    ),
    "empty result": (after_call(user(result("a", None))), chat_after_call("")),
    "failure": (after_call(user(result("a", "no city", is_error=True))), chat_after_call("Error: no city")),
    "plain failure": (after_call(user(result("a", "Error 7", status="failed"))), chat_after_call("Error 7")),
    "text around a result": (
        after_call(user("Wait."), user(result("a", "mild"), text("Go on."))),
        chat_after_call("mild", user("Wait.\nGo on.")),
    ),
    "foreign thinking": (
        {
            "messages": [
                *HELLO,
                assistant(REDACTED, thought("") | {"signature": "EqQB"}, use("a")),
                user(result("a", "x")),
            ],
            "tools": [WEATHER],
        },
        chat_after_call("x"),
    ),
    "deferred tool": (after_call(user(result("a", "x")), tools=DEFERRED), chat_after_call("x")),
    "loaded tool": (
        after_call(user(result("a", [{"type": "tool_reference", "tool_name": "clock"}])), tools=DEFERRED),
        chat_after_call("This tool can now be called: clock", tools=2),
    ),
    "added tool": (
        {"messages": [changing("addition", CLOCK_BY_NAME, clear_at="next_user_message"), *HELLO], "tools": DEFERRED},
        {"tools": CHAT_TOOLS},
    ),
    "redefined tool": (
        {
            "messages": [*HELLO, changing("addition", {"type": "tool_definition", "definition": CLOCK})],
            "tools": [CLOCK | {"description": "Old."}, WEATHER],
        },
        {"messages": [*HELLO, system("This tool can now be called: clock")], "tools": CHAT_TOOLS},
    ),
    "removed tool": (
        {"messages": [*HELLO, changing("removal", CLOCK_BY_NAME)], "tools": [WEATHER, CLOCK]},
        {"messages": [*HELLO, system("This tool can no longer be called: clock")], "tools": CHAT_TOOLS[:1]},
    ),
    "examples": (
        {"tools": [WEATHER | {"type": "custom", "input_examples": [{"city": "Rome"}], **CACHED}]},
        {"tools": [tool("weather", CITY, 'Looks it up.\nExample input: {"city":"Rome"}')]},
    ),
    "no thinking": ({"thinking": {"type": "disabled"}}, {}),
    "adaptive": ({"thinking": {"type": "adaptive"}}, {"variables": {}}),
    "small budget": ({"thinking": THINK}, {"variables": {"reasoning_effort": "low"}}),
    "middling budget": ({"thinking": THINK | {"budget_tokens": 10000}}, {"variables": {"reasoning_effort": "medium"}}),
    "large budget": ({"thinking": THINK | {"budget_tokens": 31999}}, {"variables": {"reasoning_effort": "high"}}),
    "effort": ({"thinking": THINK, "output_config": {"effort": "high"}}, {"variables": {"reasoning_effort": "high"}}),
    "later effort": (
        {
            "messages": [system("", output_config={"effort": "medium"}), *HELLO],
            "thinking": THINK,
            "output_config": {"effort": "high"},
        },
        {"variables": {"reasoning_effort": "medium"}},
    ),
    "what changes nothing": (
        {"mcp_servers": [], "service_tier": "auto", "speed": "fast", "tools": [], "system": []},
        {},
    ),
}


@pytest.mark.parametrize(("fields", "chat"), PROMPTS.values(), ids=list(PROMPTS))
def test_the_prompt_is_that_of_the_same_chat(daemon: Daemon, fields: Json, chat: Json) -> None:
    expect_same_prompt(daemon, fields, dict(chat))


PLACES: dict[str, Callable[[str], Json]] = {
    "system": lambda words: {"system": [text(words)]},
    "user": lambda words: {"messages": [user(words)]},
    "title": lambda words: {"messages": [user(DOCUMENT | {"title": words})]},
    "result": lambda words: after_call(user(result("a", [FOUND | {"content": [text(words)]}], is_error=True))),
    "reference": lambda words: after_call(user(result("a", [{"type": "tool_reference", "tool_name": words}]))),
    "input": lambda words: after_call(assistant(use("b", words)), user(result("a", "x"), result("b", "x"))),
    "example": lambda words: {"tools": [WEATHER | {"input_examples": [{"city": words}]}]},
    "signature": lambda words: after_call(
        assistant(thought("") | {"signature": base64.b64encode(f"lockstep:{words}".encode()).decode()}),
        user(result("a", "x")),
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_control_token_in_text_stays_text(daemon: Daemon, place: str) -> None:
    """As a token, each repetition would add one to the count."""
    once, often = (daemon.post(COUNT, body_of(**PLACES[place](END * times))).ok()["input_tokens"] for times in (1, 11))
    assert often - once >= 30


def test_calls_and_a_prefill_with_a_template_that_has_its_own_ids(serve: Callable[..., Daemon], tmp_path: Path) -> None:
    """Mistral's refuses any id but nine letters and digits, and its tokenizer drops the space that begins a text."""
    tokenizer = Tokenizer.from_str(vocabularies.sentencepiece())
    tokenizer.add_special_tokens(["[TOOL_CALLS]"])
    size = {"vocab_size": tokenizer.get_vocab_size(), "num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
    write_checkpoint(
        tmp_path, overrides=size, tokenizer=tokenizer.to_str(), chat_template=real_template("mistral_common_v3")
    )
    daemon = serve(tmp_path)
    forced = {"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "clock"}, "max_tokens": 300}
    [block] = daemon.post(PATH, body_of(**forced)).ok()["content"]
    messages = [*HELLO, assistant(block), user(result(block["id"], "noon"), text("And now?")), system("Be brief.")]
    [again] = daemon.post(PATH, body_of(**forced, messages=messages, output_config={"effort": "max"})).ok()["content"]
    assert (again["name"], again["input"]) == ("clock", {}) and again["id"] != block["id"]

    word = {"logit_bias": {tokenizer.token_to_id("▁the"): 100}, "max_tokens": 2}
    assert ask(daemon, "", messages=[*HELLO, assistant("In")], **word)["content"] == [text(" the the")]


# Errors.

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
FORMAT = {"type": "json_schema", "schema": CITY}
PREFILLED = {"messages": [*HELLO, assistant("{")]}
BAD_PROMPTS = [
    ({"messages": None}, "'messages' is required"),
    ({"messages": "Hi"}, "'messages' must be an array"),
    ({"messages": [], "system": "Hi"}, "at least one message"),
    ({"messages": [assistant("")]}, "at least one message"),
    ({"messages": [*HELLO, 7]}, "messages[1]: a message must be"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "'role' is user, assistant or system"),
    ({"messages": [{"role": "user"}]}, "a string or an array of blocks"),
    ({"messages": [user(text("a"), {"text": "b"})]}, "messages[0]: content[1]: a block must be"),
    ({"messages": [user({"type": "text", "text": 7})]}, "'text' is required"),
    ({"messages": [user(IMAGE)]}, "vision or audio tower, that is not loaded"),
    ({"messages": [user(IMAGE | {"type": "video"})]}, "'video' is not supported by this server, which reads only text"),
    (after_call(user(result("a", [IMAGE]))), "messages[2]: content[0]: content[0]: 'image' is not supported"),
    ({"messages": [user(DOCUMENT | {"source": {"type": "base64", "media_type": "application/pdf"}})]}, "PDFs"),
    ({"messages": [user(DOCUMENT | {"citations": {"enabled": True}})]}, "'citations' is not supported"),
    ({"messages": [user(use("a"))]}, "'tool_use' belongs in an assistant's message"),
    ({"messages": [user(result("a", [result("b", "x")]))]}, "'tool_result' belongs in a user's message"),
    ({"messages": [*HELLO, assistant({"type": "server_tool_use"})]}, "'server_tool_use' is not supported"),
    ({"messages": [*HELLO, assistant(use("a") | {"input": "{}"}), *HELLO]}, "the object 'input'"),
    ({"messages": [*HELLO, assistant("") | {"tool_calls": [{}]}]}, "'tool_calls' belongs to /v1/chat/completions"),
    (after_call(), "tool_result must follow"),
    (after_call(user({"type": "tool_result"})), "'tool_use_id' is required"),
    (after_call(user(result("a", "x", is_error="yes"))), "'is_error' must be true or false"),
    (after_call(user(result("a", "x", status="running"))), "'status' must be"),
    ({"messages": [*HELLO, assistant(thought("Hm"))]}, "must end with text"),
    (
        {"messages": [assistant(thought("") | {"signature": base64.b64encode(b"lockstep:\xff").decode()})]},
        "`signature`",
    ),
    ({"messages": [system("x", clear_at="noon")]}, "'clear_at' must be"),
    ({"system": 7}, "system: the content must be"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]: a tool of type 'web_search_2025"),
    ({"tools": [{"name": "weather", "parameters": CITY}]}, "'input_schema'"),
    ({"tools": [WEATHER], "tool_choice": "auto"}, "'tool_choice' must be an object"),
    ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "auto, any, none, or tool"),
    ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "clock"}}, "'clock', which is not in 'tools'"),
    ({"tool_choice": {"type": "any"}}, "needs 'tools'"),
    ({"tools": [WEATHER], "tool_choice": {"type": "any"}, **PREFILLED}, "'tool_choice' cannot hold"),
    ({"output_config": {"format": FORMAT}, **PREFILLED}, "'output_config.format' cannot hold"),
    ({"output_config": {"format": FORMAT}, "output_format": FORMAT}, "Give either"),
    ({"output_config": {"format": {"type": "json_object"}}}, "'output_config.format' must be"),
    ({"output_config": {"effort": "some"}}, "'output_config.effort' must be"),
    ({"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "task_budget' is not supported"),
    ({"thinking": {"type": "deep"}}, "'type' of 'thinking'"),
    ({"thinking": THINK | {"budget_tokens": -1}}, "'budget_tokens' must be at least 0"),
    ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112' is not supported"),
    ({"mcp_servers": [{"name": "x"}]}, "'mcp_servers' is not supported"),
    ({"container": "a"}, "'container' is not supported"),
    ({"messages": [*HELLO, changing("addition", {"type": "mcp_tool_reference"})]}, "MCP servers are not supported"),
    (
        {"messages": [*HELLO, changing("addition", {"type": "tool_definition", "definition": {"name": "a"}})]},
        "tool_addition: a tool needs",
    ),
    ({"temperature": -1}, "'temperature' must be"),
]
BAD_LIMITS = [
    ({"max_tokens": None}, "'max_tokens' is required"),
    ({"max_tokens": -1}, "'max_tokens' must be at least 0"),
    ({"stop_sequences": "x"}, "'stop_sequences' must be an array"),
    ({"stop_sequences": ["x"] * 129}, "'stop_sequences' may hold"),
    ({"stop_sequences": ["x"], "stop": "y"}, "Give either"),
    ({"output_config": {"format": FORMAT | {"schema": {"$ref": "#/none"}}}}, "'output_config.format'"),
]


def test_a_bad_body_is_refused_with_its_cause(daemon: Daemon) -> None:
    cases = [(path, *case) for case in BAD_PROMPTS for path in (PATH, COUNT)] + [(PATH, *case) for case in BAD_LIMITS]
    for path, fields, cause in cases:
        assert cause in error_of(daemon.post(path, body_of(**fields, stream=True)), 400, "invalid_request_error")
    for path in (PATH, COUNT):
        assert "JSON" in error_of(daemon.post(path, b'{"messages": ['), 400, "invalid_request_error")
        assert daemon.model_name in error_of(daemon.post(path, body_of(model="opus")), 404, "not_found_error")
        error_of(daemon.get(path), 405, "invalid_request_error")


def test_keys_limits_a_dead_rank_and_a_stop(model: Path, tmp_path: Path) -> None:
    key = "a-key-for-this-test-0123456789"
    (tmp_path / "keys").write_text(key)
    (tmp_path / "metrics").write_text("for-metrics-" + key)
    settings = {"server.api_key_file": tmp_path / "keys", "server.metrics_key_file": tmp_path / "metrics"}
    settings |= {"server.max_body_mb": 1, "model.max_context": 32768}
    settings |= {"scheduler.kv_cache_mb": 128, "scheduler.max_sequences": 1, "server.max_queue": 0}
    with GuardedDaemon(model, settings, key=key) as daemon, client_of(daemon, key) as client:
        error_of(daemon.request("POST", PATH, body_of(), {"x-api-key": "wrong"}), 401, "authentication_error")
        error_of(daemon.request("POST", PATH, body_of(), {"x-api-key": "for-metrics-" + key}), 403, "permission_error")
        error_of(daemon.post(PATH, body_of(system="x" * 2**20)), 413, "invalid_request_error")

        said = ""
        arguments = arguments_of(daemon, "¶round", max_tokens=32000)
        with client.messages.stream(**arguments) as stream, pytest.raises(anthropic.APIStatusError) as ending:
            pieces = stream.text_stream
            said += next(pieces)
            error_of(daemon.post(PATH, body_of()), 429, "rate_limit_error")
            before = wait_for_incarnation(daemon, kill(daemon))["generated_tokens"]
            while len(said.split()) < before + 20:
                said += next(pieces)
            daemon.process.send_signal(signal.SIGTERM)
            for piece in pieces:
                said += piece
        assert said == ("".join(ROUND) * len(said))[: len(said)] and len(said.split()) >= before + 20
        assert strictly(pydantic.TypeAdapter(ErrorResponse), ending.value.body)["error"]["type"] == "overloaded_error"
        assert daemon.wait() == 0
