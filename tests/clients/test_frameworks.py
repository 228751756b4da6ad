"""LangChain and LiteLLM."""

from __future__ import annotations

import functools
import json
import operator

import pytest

from tests.e2e.test_tools import Capital, Weather
from tests.support.daemon import Daemon
from tests.support.tools import TRAINED_MODEL, tool

ASK_WEATHER = {"role": "user", "content": "What is the weather in Oslo?"}
ASK_CAPITAL = {"role": "user", "content": "What is the capital of France? Answer in JSON."}
FORECAST = "Snow, -17 degrees."
PARIS = Capital(country="France", capital="Paris")
GREEDY = {"api_key": "unused", "temperature": 0, "max_tokens": 100, "max_retries": 0}


def test_langchain_binds_tools(trained: Daemon) -> None:
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=TRAINED_MODEL, base_url=f"{trained.url}/v1", **GREEDY)
    calling = model.bind_tools([Weather], tool_choice="any", parallel_tool_calls=False)
    for turn in (calling.invoke([ASK_WEATHER]), functools.reduce(operator.add, calling.stream([ASK_WEATHER]))):
        [made] = turn.tool_calls
        assert (made["name"], made["args"]) == ("Weather", {"city": "Oslo"})
    answer = model.bind_tools([Weather]).invoke([ASK_WEATHER, turn, ToolMessage(FORECAST, tool_call_id=made["id"])])
    assert "17" in answer.content


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(trained: Daemon, method: str) -> None:
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=TRAINED_MODEL, base_url=f"{trained.url}/v1", **GREEDY)
    assert model.with_structured_output(Capital, method=method).invoke([ASK_CAPITAL]) == PARIS


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm(trained: Daemon, provider: str) -> None:
    import litellm

    litellm.telemetry = False
    ask = functools.partial(litellm.completion, f"{provider}/{TRAINED_MODEL}", api_base=f"{trained.url}/v1", **GREEDY)
    assert Capital.model_validate_json(ask([ASK_CAPITAL], response_format=Capital).choices[0].message.content) == PARIS

    tools = [tool("Weather", Weather.model_json_schema(), Weather.__doc__)]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    streamed = litellm.stream_chunk_builder(list(ask([ASK_WEATHER], **forced, stream=True)))
    for [choice] in (ask([ASK_WEATHER], **forced).choices, streamed.choices):
        [made] = choice.message.tool_calls
        assert (choice.finish_reason, json.loads(made.function.arguments)) == ("tool_calls", {"city": "Oslo"})
    result = {"role": "tool", "tool_call_id": made.id, "content": FORECAST}
    assert "17" in ask([ASK_WEATHER, choice.message, result], tools=tools).choices[0].message.content

    with pytest.raises(litellm.ContextWindowExceededError):
        ask([ASK_WEATHER], max_tokens=10**6)
