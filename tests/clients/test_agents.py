"""Agent libraries with their defaults, and a model that decides by itself to call a tool.

The clients get only an address, a key and the model's name. The daemon samples greedily, so that a run repeats.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic
import pytest

from tests.clients.conftest import Admit
from tests.support.daemon import Daemon
from tests.support.examples import Reader, examples_of
from tests.support.tools import TRAINED_MODEL

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GREEDY = {"model.generation_config": '{"temperature": 0}', "scheduler.kv_cache_mb": 1024}
QUESTION = "What is the weather in Oslo?"
FORECAST = "Snow, -17 degrees."
DESCRIPTION = "Get the current weather in a city."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

# The model was trained to write calls, but not to read results: under Qwen 2.5's template it answers <tool_response>
# with the same call again. So this template gives it a result in plain words.
TEMPLATE = """\
{% if tools %}<|im_start|>system
You may call these functions:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}To call one, reply with:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|im_end|>
{% endif %}
{% for message in messages %}
{% if message.role == "tool" %}<|im_start|>user
The function returned: {{ message.content }}
Do not call it again. Using that, answer my question in one sentence.<|im_end|>
{% else %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}
"""

pytestmark = pytest.mark.timeout(900)


class Person(pydantic.BaseModel):
    name: str
    age: int


def test_instructor_on_the_default_model(admit: Admit) -> None:
    """Its template has no tools, and instructor names one."""
    with admit(Daemon(TRAINED_MODEL, GREEDY)) as daemon:
        import instructor
        import openai

        client = instructor.from_openai(openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused"))
        messages = [{"role": "user", "content": "Extract: Jason is 25 years old."}]
        found = client.chat.completions.create(model=TRAINED_MODEL, response_model=Person, messages=messages)
    assert (found.name, found.age) == ("Jason", 25)


@pytest.fixture(scope="module")
def loop() -> Iterator[asyncio.Runner]:
    """The Agents SDK keeps its connections for the whole process, so its runs share an event loop."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def caller(admit: Admit, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    template = tmp_path_factory.mktemp("caller") / "tools.jinja"
    template.write_text(TEMPLATE, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        daemon = Daemon(MODEL, GREEDY | {"model.chat_template": template})
        with admit(daemon):
            patch.setenv("OPENAI_BASE_URL", f"{daemon.url}/v1")
            patch.setenv("ANTHROPIC_BASE_URL", daemon.url)
            for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
                patch.setenv(name, "unused")
            yield daemon


class Weather:
    def __init__(self) -> None:
        self.asked: list[str] = []

    def get_weather(self, city: str) -> str:
        """Get the current weather in a city."""
        self.asked.append(city)
        return FORECAST

    def check(self, answer: str) -> None:
        assert self.asked == ["Oslo"] and "17" in answer, (self.asked, answer)


@pytest.fixture
def weather(caller: Daemon) -> Weather:
    return Weather()


def validated(kind: Any, value: pydantic.BaseModel) -> None:
    """The SDKs build their objects without checking them."""
    pydantic.TypeAdapter(kind).validate_python(value.to_dict(warnings=False), strict=True)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_openai_responses(weather: Weather, streamed: bool, stored: bool) -> None:
    import openai
    from openai.types.responses import Response, ResponseStreamEvent

    client = openai.OpenAI()
    tools = [{"type": "function", "name": "get_weather", "description": DESCRIPTION, "parameters": CITY}]

    def ask(**fields: Any) -> Response:
        reply = client.responses.create(model=MODEL, tools=tools, stream=streamed, **fields)
        if streamed:
            for event in reply:
                validated(ResponseStreamEvent, event)
            reply = event.response
        validated(Response, reply)
        return reply

    first = ask(input=QUESTION)
    results = [
        {
            "type": "function_call_output",
            "call_id": item.call_id,
            "output": weather.get_weather(**json.loads(item.arguments)),
        }
        for item in first.output
        if item.type == "function_call"
    ]
    history = [{"role": "user", "content": QUESTION}, *first.output, *results]
    weather.check((ask(input=results, previous_response_id=first.id) if stored else ask(input=history)).output_text)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk(weather: Weather, loop: asyncio.Runner, streamed: bool) -> None:
    import agents

    agent = agents.Agent(
        name="Assistant",
        model=f"openai/{MODEL}",
        tools=[agents.function_tool(weather.get_weather)],
    )

    async def run() -> str:
        if not streamed:
            return (await agents.Runner.run(agent, QUESTION)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    weather.check(loop.run(run()))


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai(weather: Weather, provider: str) -> None:
    import pydantic_ai

    agent = pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[weather.get_weather])
    weather.check(asyncio.run(agent.run(QUESTION)).output)


@pytest.mark.parametrize("streamed", [False, True])
def test_anthropic(weather: Weather, streamed: bool) -> None:
    import anthropic
    from anthropic.types import Message, RawMessageStreamEvent

    client = anthropic.Anthropic()
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    fields = {"model": MODEL, "messages": messages}
    fields["tools"] = [{"name": "get_weather", "description": DESCRIPTION, "input_schema": CITY}]

    def ask() -> Message:
        """The limit is a coding agent's, and beyond this model's context."""
        if not streamed:
            return client.messages.create(max_tokens=20000, **fields)
        for event in client.messages.create(max_tokens=32000, stream=True, **fields):
            validated(RawMessageStreamEvent, event)
        with client.messages.stream(max_tokens=32000, **fields) as stream:
            return stream.get_final_message()

    while (reply := ask()).stop_reason == "tool_use" and len(messages) < 5:
        validated(Message, reply)
        counted = client.messages.count_tokens(**fields).input_tokens
        assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": weather.get_weather(**block.input)}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    validated(Message, reply)
    assert reply.stop_reason == "end_turn"
    weather.check(reply.content[0].text)


def test_the_examples_in_the_docs(caller: Daemon, tmp_path: Path) -> None:
    """This model stands in for the one that the page names."""
    from huggingface_hub import try_to_load_from_cache

    model = tmp_path / "model"
    model.mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (model / name).symlink_to(Path(str(try_to_load_from_cache(MODEL, name))).resolve())
    (model / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    (model / "generation_config.json").write_text(GREEDY["model.generation_config"])
    examples, answers = examples_of("docs/responses.md"), []
    with Reader(tmp_path, {examples[0].text.removeprefix("lockstepd --model "): model}) as reader:
        for example in examples:
            if example.language != "text":
                reader.follow(example)
                answers += [reader.output] * ("def weather" in example.text)
    assert len(answers) == 2 and all("rain" in answer for answer in answers), answers
