"""Chat and completions as the official client sees them."""

from __future__ import annotations

import itertools
import json
import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openai
import pytest
from tokenizers import Tokenizer

from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import TINY, write_checkpoint
from tests.support.daemon import Daemon, Json, run_lockstepd

CONTEXT = TINY["max_position_embeddings"]
HELLO = [{"role": "user", "content": "Hello world"}]
EXACT = {"ignore_eos": True, "return_token_ids": True}
OVERFLOW = "This model's maximum context length is"

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def client_of(daemon: Daemon) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def client(daemon: Daemon) -> Iterator[openai.OpenAI]:
    with client_of(daemon) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokenizer() -> Tokenizer:
    return Tokenizer.from_str(vocabularies.byte_level())


def ids_of(reply: Json) -> list[list[int]]:
    return [choice["token_ids"] for choice in reply["choices"]]


def test_a_chat_gives_the_text_of_its_tokens(daemon: Daemon, client: openai.OpenAI, tokenizer: Tokenizer) -> None:
    reply = client.chat.completions.create(
        model=daemon.model_name, messages=HELLO, max_completion_tokens=12, max_tokens=3, seed=1, extra_body=EXACT
    )
    prompt = "<s><|im_start|>user\nHello world<|im_end|>\n<|im_start|>assistant\n"
    prompt_ids = tokenizer.encode(prompt, add_special_tokens=False).ids
    (choice,) = reply.choices
    assert reply.prompt_token_ids == prompt_ids
    assert (choice.message.role, choice.message.content) == ("assistant", tokenizer.decode(choice.token_ids))
    assert choice.finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt_ids), 12)
    assert reply.usage.total_tokens == len(prompt_ids) + 12


def test_a_streamed_chat_adds_up_to_the_unstreamed_one(daemon: Daemon, client: openai.OpenAI) -> None:
    fields = {"model": daemon.model_name, "messages": HELLO, "max_tokens": 30, "n": 3, "seed": 2}
    fields |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    whole = client.chat.completions.create(**fields)
    with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        joined = stream.until_done().current_completion_snapshot
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert joined.usage == whole.usage
    for streamed, plain in zip(joined.choices, whole.choices, strict=True):
        assert (streamed.message.role, streamed.message.content) == ("assistant", plain.message.content)
        assert (streamed.finish_reason, streamed.logprobs.content) == ("length", plain.logprobs.content)


def test_chat_logprobs_spell_the_text(daemon: Daemon) -> None:
    fields = {"max_tokens": 20, "temperature": 0, "logprobs": True, "top_logprobs": 20, "skip_special_tokens": False}
    (choice,) = daemon.chat(HELLO, **fields, **EXACT)["choices"]
    tokens = choice["logprobs"]["content"]
    assert b"".join(bytes(token["bytes"]) for token in tokens).decode(errors="replace") == choice["message"]["content"]
    for token in tokens:
        values = [other["logprob"] for other in token["top_logprobs"]]
        assert len(values) == 20
        assert values == sorted(values, reverse=True)
        assert token["top_logprobs"][0] == {key: token[key] for key in ("token", "logprob", "bytes")}


def test_usage_comes_in_one_last_chunk(daemon: Daemon) -> None:
    fields = {"prompt": [[5, 6, 7], [8]], "n": 2, "max_tokens": 4, "ignore_eos": True}
    stream = daemon.stream("/v1/completions", **fields, stream_options={"include_usage": True})
    *chunks, last = stream
    assert stream.done
    counts = {"prompt_tokens": 4, "completion_tokens": 16, "total_tokens": 20}
    assert (last["choices"], last["usage"]) == ([], counts | {"prompt_tokens_details": {"cached_tokens": 0}})
    assert all(chunk["usage"] is None and chunk["id"] == last["id"] for chunk in chunks)
    assert sorted(c["choices"][0]["index"] for c in chunks if c["choices"][0]["finish_reason"]) == [0, 1, 2, 3]
    assert all(chunk["choices"] and "usage" not in chunk for chunk in daemon.stream("/v1/completions", **fields))


def test_continuous_usage_counts_each_token(daemon: Daemon) -> None:
    options = {"include_usage": True, "continuous_usage_stats": True}
    stream = daemon.stream("/v1/completions", prompt=[5], max_tokens=3, stream_options=options, **EXACT)
    assert [chunk["usage"]["completion_tokens"] for chunk in stream] == [1, 2, 3, 3]


def test_each_of_several_prompts_gets_what_it_gets_alone(daemon: Daemon) -> None:
    prompts, fields = ["The quick", [5, 6, 7], "What is"], {"n": 2, "seed": 3, "max_tokens": 8, **EXACT}
    together = daemon.complete(prompts, **fields)
    assert [choice["index"] for choice in together["choices"]] == list(range(6))
    assert ids_of(together) == [ids for prompt in prompts for ids in ids_of(daemon.complete(prompt, **fields))]


def test_without_a_seed_equal_prompts_differ(daemon: Daemon) -> None:
    replies = [daemon.complete(["Hello", "Hello"], n=2, **EXACT) for _ in range(2)]
    assert len({tuple(ids) for reply in replies for ids in ids_of(reply)}) == 8
    assert replies[0]["usage"]["completion_tokens"] == 4 * 16
    assert replies[0]["id"] != replies[1]["id"]


def test_every_bit_of_a_seed_counts(daemon: Daemon) -> None:
    def sample(seed: int) -> tuple[int, ...]:
        return tuple(ids_of(daemon.complete([5], seed=seed, **EXACT))[0])

    seeds = [2**63 - 1, 2**63 - 2, -1, -(2**63), 0, 2**32]
    assert list(map(sample, seeds)) == list(map(sample, seeds))
    assert len(set(map(sample, seeds))) == len(seeds)
    assert daemon.post("/v1/completions", {"prompt": [5], "seed": 2**64}).error(400)["param"] == "seed"


def test_echo_scores_the_prompt(daemon: Daemon, client: openai.OpenAI, tokenizer: Tokenizer) -> None:
    prompt = "Le café est déjà fermé. The end"
    fields = {"model": daemon.model_name, "prompt": prompt, "echo": True, "logprobs": 1, "temperature": 0}
    (scored,) = client.completions.create(**fields, max_tokens=0).choices
    encoding = tokenizer.encode(prompt)
    assert (scored.text, scored.finish_reason) == (prompt, "length")
    assert scored.logprobs.text_offset == [start for start, _ in encoding.offsets]
    assert (scored.logprobs.token_logprobs[0], scored.logprobs.top_logprobs[0]) == (None, None)

    (longer,) = client.completions.create(**fields, max_tokens=5, extra_body=EXACT).choices
    assert longer.logprobs.token_logprobs[:-5] == scored.logprobs.token_logprobs
    assert longer.logprobs.text_offset[-5] == len(prompt)
    assert longer.text == prompt + tokenizer.decode(longer.token_ids)
    # Scoring what was generated gives the logprobs that it was generated with.
    (again,) = client.completions.create(**fields | {"prompt": encoding.ids + longer.token_ids}, max_tokens=0).choices
    assert again.logprobs.token_logprobs == longer.logprobs.token_logprobs

    parts = [c.choices[0] for c in client.completions.create(**fields, max_tokens=5, extra_body=EXACT, stream=True)]
    assert "".join(part.text for part in parts) == longer.text
    assert [value for part in parts for value in part.logprobs.token_logprobs] == longer.logprobs.token_logprobs


@pytest.mark.parametrize("logprobs", [None, 0])
@pytest.mark.parametrize("echo", [False, True])
def test_a_request_that_asks_nothing_of_the_model_ends(daemon: Daemon, echo: bool, logprobs: int | None) -> None:
    fields = {"prompt": "a", "add_special_tokens": False, "max_tokens": 0, "echo": echo, "logprobs": logprobs}
    whole, (chunk,) = daemon.complete(**fields), daemon.stream("/v1/completions", **fields)
    assert whole["choices"] == chunk["choices"]
    assert (whole["choices"][0]["text"], whole["usage"]["completion_tokens"]) == ("a" * echo, 0)


def test_a_whole_context_is_scored_and_tokens_that_print_alike_stay_apart(daemon: Daemon) -> None:
    """A chat lists alternatives in an array, so it shows which of them would collide as a completion's keys."""
    chat = daemon.chat(HELLO, max_tokens=40, temperature=0, logprobs=True, top_logprobs=20, **EXACT)
    start, tokens = len(chat["prompt_token_ids"]), chat["prompt_token_ids"] + ids_of(chat)[0]
    prompt = list(itertools.islice(itertools.cycle(tokens), CONTEXT))
    body = daemon.post("/v1/completions", {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 20}).body

    def without_repeats(members: list[tuple[str, Any]]) -> Json:
        assert len(dict(members)) == len(members)
        return dict(members)

    tops = json.loads(body, object_pairs_hook=without_repeats)["choices"][0]["logprobs"]["top_logprobs"]
    assert len(tops) == CONTEXT
    expected = [token["top_logprobs"] for token in chat["choices"][0]["logprobs"]["content"]]
    assert [list(top.values()) for top in tops[start : len(tokens)]] == [
        [o["logprob"] for o in top] for top in expected
    ]
    assert any(len({other["token"] for other in top}) < 20 for top in expected)


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_a_400_that_gateways_recognise(daemon: Daemon, client: openai.OpenAI, stream: bool) -> None:
    common = {"model": daemon.model_name, "stream": stream}
    for ask in (
        lambda: client.completions.create(**common, prompt=[5] * (CONTEXT - 3), max_tokens=4),
        lambda: client.completions.create(**common, prompt=[5], max_tokens=2**62),
        lambda: client.completions.create(**common, prompt=["short", "word " * 100_000]),
        lambda: client.chat.completions.create(**common, messages=[{"role": "user", "content": "~" * CONTEXT}]),
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            ask()
        assert caught.value.code == "context_length_exceeded"
        assert caught.value.body["message"].startswith(f"{OVERFLOW} {CONTEXT} tokens")


def test_a_chat_without_max_tokens_may_fill_the_context(daemon: Daemon) -> None:
    usage = daemon.chat([{"role": "user", "content": "~" * (CONTEXT - 60)}], ignore_eos=True)["usage"]
    assert usage["total_tokens"] == CONTEXT
    assert usage["completion_tokens"] > 16


def test_other_spellings_of_a_message_give_the_same_tokens(daemon: Daemon) -> None:
    def tokens(*messages: Json) -> list[int]:
        return daemon.chat(messages, max_tokens=1, stop=None, **EXACT)["prompt_token_ids"]

    plain = tokens({"role": "system", "content": "a\nb"}, {"role": "assistant", "content": ""})
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert tokens({"role": "system", "content": parts}, {"role": "assistant"}) == plain
    assert tokens({"role": "developer", "content": "a\nb"}, {"role": "assistant", "content": None}) == plain
    assert tokens({"role": "system", "content": "a\nb"}, {"role": "assistant", "tool_calls": []}) == plain


def test_what_clients_send_by_habit_changes_nothing(daemon: Daemon) -> None:
    fields = {"max_tokens": 8, "seed": -5, **EXACT}
    habits = {"tools": [], "tool_choice": "auto", "top_k": -1, "reasoning_effort": "low", "user": "u", "best_of": 1}
    habits |= {"stop": [f"never {n}" for n in range(10)], "response_format": {"type": "text"}, "logit_bias": {}}
    habits |= {"n": 1.0, "temperature": None, "bad_words": [], "use_beam_search": False, "guided_json": None}
    assert ids_of(daemon.chat(HELLO, **fields, **habits)) == ids_of(daemon.chat(HELLO, **fields))


def test_template_options_reach_the_template(daemon: Daemon, tokenizer: Tokenizer) -> None:
    def prompt(**fields: object) -> str:
        ids = daemon.chat(HELLO, max_tokens=1, **EXACT, **fields)["prompt_token_ids"]
        assert daemon.post("/tokenize", {"messages": HELLO, **fields}).ok()["tokens"] == ids
        return tokenizer.decode(ids, skip_special_tokens=False)

    assert prompt(chat_template_kwargs={"opening": "Well"}).endswith("assistant\nWell")
    assert prompt(add_generation_prompt=False).endswith("Hello world<|im_end|>\n")


def test_tokenize_and_detokenize(daemon: Daemon, tokenizer: Tokenizer) -> None:
    text = "Über den Dächern 你好 " * 500
    expected = tokenizer.encode(text)
    reply = daemon.post("/tokenize", {"prompt": text, "return_token_strs": True}).ok()
    assert (reply["tokens"], reply["token_strs"]) == (expected.ids, expected.tokens)
    assert (reply["count"], reply["max_model_len"]) == (len(expected.ids), CONTEXT)
    assert daemon.post("/tokenize", {"prompt": text, "add_special_tokens": False}).ok()["tokens"] == expected.ids[1:]
    assert daemon.post("/detokenize", {"tokens": expected.ids}).ok() == {"prompt": "<s>" + text}
    info = daemon.get("/tokenizer_info").ok()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", vocabularies.CHAT_TEMPLATE)


def test_a_model_answers_to_each_of_its_names(serve: Callable[..., Daemon], tiny_model: Path) -> None:
    with client_of(serve(tiny_model, {"model.name": "acme/tiny, small"})) as client:
        assert [(model.id, model.max_model_len) for model in client.models.list()] == [
            ("acme/tiny", CONTEXT),
            ("small", CONTEXT),
        ]
        assert client.models.retrieve("acme/tiny").id == "acme/tiny"
        assert client.completions.create(model="small", prompt="a", max_tokens=1).model == "small"
        for ask in (lambda: client.models.retrieve("gpt-4"), lambda: client.completions.create(model="x", prompt="a")):
            with pytest.raises(openai.NotFoundError) as caught:
                ask()
            assert caught.value.code == "model_not_found"


def test_the_request_that_the_log_suggests_works(daemon: Daemon) -> None:
    found = re.search(r"ready.*try: (curl .*)", daemon.log())
    assert found, daemon.log()
    printed = subprocess.run(found[1], shell=True, capture_output=True, check=True).stdout
    assert json.loads(printed)["usage"]["completion_tokens"] > 0


def user(content: object) -> Json:
    return {"messages": [{"role": "user", "content": content}]}


REFUSALS = [
    ("/v1/completions", {}, "prompt", "required"),
    ("/v1/completions", {"prompt": 5}, "prompt", "a string or an array"),
    ("/v1/completions", {"prompt": []}, "prompt", "empty"),
    ("/v1/completions", {"prompt": [5, "a"]}, "prompt", "token id"),
    ("/v1/completions", {"prompt": [-1]}, "prompt", "-1"),
    ("/v1/completions", {"prompt": ["a", None]}, "prompt", "null"),
    ("/v1/completions", {"prompt": ["a"] * 17, "n": 128}, "prompt", "at most 2048"),
    ("/v1/completions", {"prompt": "a", "max_tokens": 2, "min_tokens": 3}, "min_tokens", "at most 2"),
    ("/v1/completions", {"prompt": "a", "stop": [1]}, "stop", "strings"),
    ("/v1/completions", {"prompt": "a", "stop": ["a"] * 129}, "stop", "at most 128"),
    ("/v1/completions", {"prompt": "a", "stop_token_ids": [10**6]}, "stop_token_ids", "1000000"),
    ("/v1/completions", {"prompt": "a", "logit_bias": {"the": 1}}, "logit_bias", "'the'"),
    ("/v1/completions", {"prompt": "a", "logit_bias": {"5": "1"}}, "logit_bias", "numbers"),
    ("/v1/completions", {"prompt": "a", "best_of": 3}, "best_of", "not supported"),
    ("/v1/chat/completions", {}, "messages", "required"),
    ("/v1/chat/completions", {"messages": []}, "messages", "at least one"),
    ("/v1/chat/completions", {"messages": ["hi"]}, "messages", "messages[0]"),
    ("/v1/chat/completions", {"messages": [{"role": "robot", "content": "a"}]}, "messages", "'role'"),
    ("/v1/chat/completions", user(None), "messages", "'content'"),
    ("/v1/chat/completions", user([{"type": "image_url", "image_url": {}}]), "messages", "'image_url'"),
    ("/v1/chat/completions", user("a") | {"top_logprobs": 2}, "top_logprobs", "'logprobs'"),
    ("/v1/chat/completions", user("a") | {"tools": [{"function": {"name": "f"}}]}, "tools", "not support tools"),
    ("/tokenize", {}, "prompt", "either"),
    ("/detokenize", {"tokens": [10**6]}, "tokens", "1000000"),
]


@pytest.mark.parametrize(("path", "body", "param", "cause"), REFUSALS)
def test_a_mistake_gets_a_400_that_names_it(daemon: Daemon, path: str, body: Json, param: str, cause: str) -> None:
    error = daemon.post(path, body).error(400)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert cause in error["message"]


def test_the_generation_config_gives_the_sampling_defaults(serve: Callable[..., Daemon], tmp_path: Path) -> None:
    own = {"temperature": 1.5, "top_p": 0.8, "top_k": 5, "min_p": 0.3, "repetition_penalty": 3}
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    model = write_checkpoint(tmp_path)
    (model / "generation_config.json").write_text(json.dumps(own | {"do_sample": True, "max_new_tokens": 2}))
    applied, replaced = serve(model), serve(model, {"model.generation_config": "{}"})

    def sampled(daemon: Daemon, fields: Json) -> list[list[int]]:
        return ids_of(daemon.complete([5, 6, 7], max_tokens=32, n=4, seed=1, **EXACT, **fields))

    assert sampled(applied, {}) == sampled(applied, dict.fromkeys(own)) == sampled(replaced, own)
    assert sampled(applied, neutral) == sampled(replaced, {})
    for name, value in neutral.items():
        assert sampled(applied, {}) != sampled(applied, {name: value}) == sampled(replaced, own | {name: value})
    assert "requests default to temperature 1.5, top_p 0.8, top_k 5, min_p 0.3, repetition_penalty 3" in applied.log()

    (model / "generation_config.json").write_text('{"top_p": 7}')
    refusal = run_lockstepd("check", "--model", model).stderr
    assert "generation_config.json, which model.generation_config can replace: 'top_p' must be from 0 to 1" in refusal
