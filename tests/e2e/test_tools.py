"""Tool calls and reasoning through the daemon: forced calls of a random model, and the official client's helpers."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from tokenizers import Tokenizer

from tests.e2e.test_api_schema import SPEC, check
from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import write_checkpoint
from tests.fixtures.scripted import write_scripted
from tests.support.daemon import LONG, Daemon, Json
from tests.support.templates import real_template
from tests.support.tools import TRAINED_MODEL, calls_of, gather, tool, trained_with_tools

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hi"}]
POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 99}, "größe": {"enum": ["s", "m"]}},
    "required": ["x", "größe"],
    "additionalProperties": False,
}
SCHEMAS = {
    "move": {"title": "Move", "description": "Where to.", **POINT},
    "book": {
        "type": "object",
        "properties": {
            "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$", "default": "AA1"},
            "day": {"type": "string", "format": "date"},
            "at": {"$ref": "#/$defs/point"},
        },
        "required": ["code", "day", "at"],
        "additionalProperties": False,
        "$defs": {"point": POINT},
    },
    "wait": None,
}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
ANSWER = {"type": "json_schema", "json_schema": {"name": "point", "schema": POINT}}
# Each template's markers, special and not.
MARKERS = {
    "qwen2_5": ([], []),
    "qwen3": ([], ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "qwen3_thinking_2507": (["<tool_call>", "</tool_call>", "<think>", "</think>"], []),
    "llama3_1": (["<|python_tag|>"], []),
    "mistral_common_v3": (["[TOOL_CALLS]"], []),
    "mistral_common_v13": (["[TOOL_CALLS]", "[ARGS]"], []),
}


class RandomModel:
    def __init__(self, folder: Path, template: str) -> None:
        self.template = template
        tokenizer = Tokenizer.from_str(
            vocabularies.sentencepiece() if template == "mistral_common_v3" else vocabularies.byte_level()
        )
        tokenizer.add_special_tokens(MARKERS[template][0])
        tokenizer.add_tokens(MARKERS[template][1])
        size = {"vocab_size": tokenizer.get_vocab_size(), "num_hidden_layers": 1, "max_position_embeddings": 4096}
        write_checkpoint(folder, overrides=size, tokenizer=tokenizer.to_str(), chat_template=real_template(template))
        self.daemon = Daemon(folder)
        # So that it reasons at times, briefly, and does not go on calling for ever.
        self.end_of_list = tokenizer.encode("]", add_special_tokens=False).ids[-1]
        self.bias = {vocabularies.TURN_END_ID: 2.0, self.end_of_list: 3.0}
        if "qwen3" in template:
            self.bias |= {tokenizer.token_to_id("<think>"): 1.0, tokenizer.token_to_id("</think>"): 6.0}

    def ask(self, **fields: object) -> list[Json]:
        """The choices that the model ended itself, which are most."""
        count = 128 if LONG else 12
        fields = {"tools": TOOLS, "n": count, "seed": 1, "max_tokens": 500, "logit_bias": self.bias} | fields
        choices = self.daemon.chat(HELLO, **fields)["choices"]
        ended = [choice for choice in choices if choice["finish_reason"] != "length"]
        assert len(ended) > count / 2
        return ended


@pytest.fixture(scope="module", params=MARKERS)
def model(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[RandomModel]:
    made = RandomModel(tmp_path_factory.mktemp("model"), request.param)
    with made.daemon:
        yield made


def valid_calls(choice: Json) -> list[str]:
    """Their names."""
    assert choice["finish_reason"] == "tool_calls" and choice["message"]["content"] is None, choice
    for name, arguments in calls_of(choice):
        jsonschema.validate(arguments, SCHEMAS[name] or {"const": {}}, format_checker=jsonschema.FormatChecker())
    return [name for name, _ in calls_of(choice)]


def test_a_required_call_is_held_to_its_schema(model: RandomModel) -> None:
    choices = model.ask(tool_choice="required")
    turns = [valid_calls(choice) for choice in choices]
    assert len({name for turn in turns for name in turn}) > 1
    assert any("reasoning_content" in choice["message"] for choice in choices) == ("qwen3" in model.template)
    one = model.ask(tool_choice="required", parallel_tool_calls=False)
    assert all(len(valid_calls(choice)) == 1 for choice in one)


def test_a_required_call_may_be_several(model: RandomModel) -> None:
    endless = {"logit_bias": model.bias | {model.end_of_list: -100}, "ignore_eos": True, "max_tokens": 300, "seed": 1}
    [choice] = model.daemon.chat(HELLO, tools=[tool("wait")], tool_choice="required", **endless)["choices"]
    if model.template == "llama3_1":
        assert valid_calls(choice) == ["wait"]
    else:
        assert len(calls_of(choice)) > 2


def test_a_named_call_is_the_only_one(model: RandomModel) -> None:
    assert all(valid_calls(choice) == ["book"] for choice in model.ask(tool_choice=tool("book")))


def test_a_schema_holds_the_answer_but_not_the_reasoning_or_a_call(model: RandomModel) -> None:
    for choice in model.ask(response_format=ANSWER, tools=None):
        jsonschema.validate(json.loads(choice["message"]["content"]), POINT)
    unenforceable = tool("wait", {"type": "object", "unevaluatedProperties": False})
    for fields in ({"response_format": ANSWER}, {"tool_choice": "required"}):
        assert model.daemon.chat(HELLO, tools=[unenforceable], max_tokens=1, **fields)["choices"]
    unenforceable["function"]["strict"] = True
    error = model.daemon.post(PATH, {"messages": HELLO, "tools": [unenforceable], "tool_choice": "required"}).error(400)
    assert error["param"] == "tools" and "unevaluatedProperties" in error["message"] and "'wait'" in error["message"]
    for choice in model.ask(response_format=ANSWER):
        if choice["finish_reason"] == "stop":
            jsonschema.validate(json.loads(choice["message"]["content"]), POINT)
        else:
            assert valid_calls(choice)


def test_a_stream_gives_the_same_calls_and_both_fit_the_specification(model: RandomModel) -> None:
    body = {"messages": HELLO, "tools": TOOLS, "tool_choice": tool("move"), "seed": 2, "logit_bias": model.bias}
    operation = SPEC["paths"][PATH]["post"]
    check(json.loads(json.dumps(body)), operation["requestBody"])
    reply, chunks = model.daemon.post(PATH, body).ok(), list(model.daemon.stream(PATH, **body))
    check(reply, operation["responses"]["200"])
    for chunk in chunks:
        check(chunk, operation["responses"]["200"], "text/event-stream")
    assert calls_of(gather(chunks)) == calls_of(reply["choices"][0]) != []


def test_harmony_ends_a_turn_with_its_call_and_not_with_a_message(serve: Callable[..., Daemon], tmp_path: Path) -> None:
    tokenizer = Tokenizer.from_str(vocabularies.byte_level())
    tokenizer.add_special_tokens(["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"])
    end, call = map(tokenizer.token_to_id, ("<|end|>", "<|call|>"))
    size = {"vocab_size": tokenizer.get_vocab_size(), "num_hidden_layers": 1, "max_position_embeddings": 4096}
    write_checkpoint(tmp_path, overrides=size, tokenizer=tokenizer.to_str(), chat_template=real_template("gptoss"))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    daemon = serve(tmp_path)
    for token, finish in ((end, "length"), (call, "stop")):
        assert daemon.chat(HELLO, logit_bias={token: 100}, max_tokens=3)["choices"][0]["finish_reason"] == finish
    fields = {"tools": TOOLS, "tool_choice": tool("move"), "logit_bias": {end: 100}, "n": 8, "seed": 1}
    assert [valid_calls(choice) for choice in daemon.chat(HELLO, **fields)["choices"]] == [["move"]] * 8


# The official client.


class Weather(pydantic.BaseModel):
    """Gives the weather in a city."""

    city: Literal["Paris", "Oslo", "Lima"]


class Capital(pydantic.BaseModel, str_to_lower=True):
    country: str
    capital: str


def client_of(daemon: Daemon) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0)


def streamed_turn(client: openai.OpenAI, **fields: object) -> tuple[Json, int]:
    """The finished choice, and how many deltas its arguments came in."""
    with client.chat.completions.stream(tools=[openai.pydantic_function_tool(Weather)], temperature=0, **fields) as s:
        deltas = sum(event.type == "tool_calls.function.arguments.delta" for event in s)
        return s.get_final_completion().choices[0].model_dump(), deltas


def test_the_client_follows_a_model_that_reasons_and_calls_by_itself(
    serve: Callable[..., Daemon], tmp_path: Path
) -> None:
    calls = ['ink>\n\n<tool_call>\n{"name": "Weather", "arguments": {"ci', 'ty": "Os', 'lo"}}\n</tool_call>\n<tool_']
    calls += ['call>\n{"name": "Weather", "arguments": {"city"', ': "Lima"}}\n</tool_call>']
    first = ["¶ask", "<think>\nTwo ", "cities.\n</th", *calls, "<|im_end|>"]
    write_scripted(tmp_path, [first, ["¶answer", "Both are mild.", "<|im_end|>"]])
    # The model hears only a prompt's last token.
    cue = "{{ '¶answer' if messages[-1].role == 'tool' else '¶ask' }}"
    (tmp_path / "chat_template.jinja").write_text(real_template("qwen3") + cue)
    daemon = serve(tmp_path, {"model.max_context": 2048})
    with client_of(daemon) as client:
        choice, deltas = streamed_turn(client, model=daemon.model_name, messages=HELLO)
        message = choice["message"]
        assert (message["reasoning_content"], choice["finish_reason"], deltas) == ("Two cities.", "tool_calls", 5)
        assert [each["function"]["parsed_arguments"]["city"] for each in message["tool_calls"]] == ["Oslo", "Lima"]
        results = [{"role": "tool", "tool_call_id": each["id"], "content": "mild"} for each in message["tool_calls"]]
        choice, _ = streamed_turn(client, model=daemon.model_name, messages=[*HELLO, message, *results])
        assert (choice["message"]["content"], choice["finish_reason"]) == ("Both are mild.", "stop")
    body = {"messages": [*HELLO, message, *results], "tools": [openai.pydantic_function_tool(Weather)]}
    prompt = daemon.post("/detokenize", daemon.post("/tokenize", body).ok()).ok()["prompt"]
    assert "<think>\nTwo cities.\n</think>" in prompt and '"arguments": {"city": "Lima"}}' in prompt


def test_the_client_parses_and_loops_with_trained_weights(tmp_path: Path) -> None:
    with trained_with_tools(tmp_path) as daemon, client_of(daemon) as client:
        question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
        reply = client.chat.completions.parse(
            model=TRAINED_MODEL, messages=question, response_format=Capital, temperature=0, max_tokens=60
        )
        assert reply.choices[0].message.parsed == Capital(country="France", capital="Paris")

        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        options = {"model": TRAINED_MODEL, "messages": messages, "max_tokens": 100}
        choice, deltas = streamed_turn(client, **options, tool_choice="required", parallel_tool_calls=False)
        [made] = choice["message"]["tool_calls"]
        assert made["function"]["parsed_arguments"] == {"city": "Oslo"} and deltas > 2
        messages += [choice["message"], {"role": "tool", "tool_call_id": made["id"], "content": "Snow, -17 degrees."}]
        stream = client.chat.completions.create(
            **options, tools=[openai.pydantic_function_tool(Weather)], temperature=0, stream=True
        )
        assert "17" in gather(chunk.model_dump(exclude_unset=True) for chunk in stream)["message"]["content"]
