"""Constraints and token filters over HTTP: replies are valid, and are the same however they are scheduled."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.fixtures import vocabularies
from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.fixtures.schemas import CASES, PERSON, Schema, of, strict
from tests.support.daemon import LONG, Daemon, Json, Stream, wait_until
from tests.support.layouts import Layout
from tests.support.schemas import check

Serve = Callable[..., Daemon]
CHAT = "/v1/chat/completions"
MAX_IDLE_GRAMMARS = 256  # that the leader keeps
ASKING = [{"role": "user", "content": "Answer in JSON."}]
BOUNDED = strict(
    name=of("string", minLength=2, maxLength=12),
    sizes=of("array", items=of("integer", minimum=-5, maximum=500), minItems=8, maxItems=12),
    kind={"enum": ["é", "other"]},
)


# Most pairs of these are banned, so a filter that forgot the last token would soon show.
FILTERED = {"regex": "[qzx]{200}", "bad_words": ["qq", "zz", "xx", "qz", "zxq"]}


def holding(schema: Schema) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "strict": True, "schema": schema}}}


def chat(daemon: Daemon, schema: Schema, **fields: object) -> list[Json]:
    body = {"model": daemon.model_name, "messages": ASKING, "max_tokens": 400, "seed": 1, "return_token_ids": True}
    return daemon.post(CHAT, body | holding(schema) | fields).ok()["choices"]


def valid(schema: Schema, choices: list[Json]) -> list[list[int]]:
    for choice in choices:
        assert choice["finish_reason"] == "stop"
        check(schema, choice["message"]["content"])
    return [choice["token_ids"] for choice in choices]


@pytest.mark.parametrize("vocabulary", [vocabularies.byte_level, vocabularies.sentencepiece])
def test_random_weights_give_valid_replies(serve: Serve, tmp_path: Path, vocabulary: Callable[[], str]) -> None:
    config = {"num_hidden_layers": 1, "max_position_embeddings": 8192}
    daemon = serve(write_checkpoint(tmp_path, overrides=config, tokenizer=vocabulary()))
    each = 20 if LONG else 2

    def replies(schema: Schema) -> int:
        choices = chat(daemon, schema, n=each, temperature=1, max_tokens=8000 if LONG else 1500)
        return len(valid(schema, [choice for choice in choices if choice["finish_reason"] != "length"]))

    with ThreadPoolExecutor(10) as pool:
        stopped = dict(zip(CASES, pool.map(replies, (case.schema for case in CASES.values())), strict=True))
    total = each * len(CASES)
    print(f"{sum(stopped.values())} of {total} stopped; short of it:", {k: n for k, n in stopped.items() if n < each})
    assert len(CASES) == 50 and sum(stopped.values()) >= (0.95 if LONG else 0.8) * total


def test_json_object_streamed_and_as_a_completion(daemon: Daemon) -> None:
    closing = daemon.post("/tokenize", {"prompt": '"}]', "add_special_tokens": False}).ok()["tokens"]
    fields = {"response_format": {"type": "json_object"}, "seed": 2, "max_tokens": 400}
    fields["logit_bias"] = dict.fromkeys(map(str, closing), 5)
    choices = daemon.complete("Hello", n=8, **fields)["choices"]
    assert all(isinstance(json.loads(choice["text"]), dict) for choice in choices)
    with daemon.stream("/v1/completions", prompt="Hello", **fields) as stream:
        assert "".join(event["choices"][0]["text"] for event in stream) == choices[0]["text"]


def test_the_schema_wins_over_other_sampling_fields(daemon: Daemon) -> None:
    specials = dict.fromkeys(map(str, range(len(vocabularies.SPECIAL_TOKENS))), 100)
    comma = daemon.post("/tokenize", {"prompt": ",", "add_special_tokens": False}).ok()["tokens"]
    for fields in (
        {"top_k": 1},
        {"top_p": 0.01, "min_p": 0.5},
        {"logit_bias": specials},
        {"min_tokens": 400},
        {"repetition_penalty": 50, "frequency_penalty": 2},
    ):
        for ids in valid(BOUNDED, chat(daemon, BOUNDED, n=2, **fields)):
            assert min(ids[:-1]) >= len(vocabularies.SPECIAL_TOKENS) > ids[-1]
    assert valid(BOUNDED, chat(daemon, BOUNDED, top_k=1)) == valid(BOUNDED, chat(daemon, BOUNDED, temperature=0))
    # A stop token that is text waits for the end, and min_tokens holds as long as the schema has a way on.
    free = of("string", maxLength=20)
    valid(free, chat(daemon, free, stop_token_ids=comma, logit_bias={str(comma[0]): 100}))
    assert len(valid(of("integer"), chat(daemon, of("integer", minimum=1), min_tokens=7, logit_bias=specials))[0]) == 8


def test_without_stop_tokens_a_reply_ends_with_its_value(daemon: Daemon) -> None:
    (stopped,) = valid(BOUNDED, chat(daemon, BOUNDED))
    fields = {"ignore_eos": True, "stop": "}never"}
    (choice,) = chat(daemon, BOUNDED, **fields)
    assert valid(BOUNDED, [choice]) == [stopped[:-1]]
    with daemon.stream(CHAT, messages=ASKING, seed=1, max_tokens=400, **holding(BOUNDED), **fields) as stream:
        parts = [event["choices"][0] for event in stream]
    assert "".join(part["delta"].get("content") or "" for part in parts) == choice["message"]["content"]
    assert parts[-1]["finish_reason"] == "stop"


def test_logprobs_stay_the_models_own(daemon: Daemon) -> None:
    prompt = [9, 8, 7]
    (held,) = daemon.complete(prompt, max_tokens=12, logprobs=3, return_token_ids=True, **holding(BOUNDED))["choices"]
    (scored,) = daemon.complete(prompt + held["token_ids"], max_tokens=0, echo=True, logprobs=3)["choices"]
    for key in ("token_logprobs", "top_logprobs"):
        assert held["logprobs"][key] == scored["logprobs"][key][len(prompt) :]


def test_bad_formats_are_refused(daemon: Daemon) -> None:
    large = of("null", description="x" * 300_000)
    for fields, cause in (
        ({"response_format": {"type": "yaml"}}, "json_object or json_schema"),
        ({"response_format": {"type": "json_schema"}}, "'json_schema'"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "it"}}}, "'schema'"),
        (
            holding(strict(a={"unevaluatedItems": False})),
            "#/properties/a/unevaluatedItems: the keyword 'unevaluatedItems'",
        ),
        (holding({"pattern": "^[ab]*a[ab]{40}$"}), "too complex"),
        (holding(large) | {"n": 128}, "times the choices"),
    ):
        error = daemon.post(CHAT, {"model": daemon.model_name, "messages": ASKING, **fields}).error(400)
        assert cause in error["message"] and error["param"] == "response_format"


def mixed_batch(daemon: Daemon) -> list[list[list[int]]]:
    """Replies with schemas and without, all at once. Those without repeat themselves, so they draft."""

    def free(seed: int) -> list[list[int]]:
        few = dict.fromkeys(map(str, range(300, 302)), 100)
        fields = {"seed": seed, "logit_bias": few, "max_tokens": 80, "return_token_ids": True}
        return [daemon.complete([5, 6, 7], **fields)["choices"][0]["token_ids"]]

    def filtered(**fields: object) -> list[list[int]]:
        choices = daemon.complete([5, 6, 7], seed=5, n=2, max_tokens=60, return_token_ids=True, **fields)["choices"]
        assert not any(word in choice["text"] for word in FILTERED["bad_words"] for choice in choices)
        return [choice["token_ids"] for choice in choices]

    letters = daemon.post("/tokenize", {"prompt": "qzx", "add_special_tokens": False}).ok()["tokens"]
    with ThreadPoolExecutor(7) as pool:
        work = [
            pool.submit(filtered, **FILTERED),
            pool.submit(filtered, allowed_token_ids=letters, bad_words=FILTERED["bad_words"], min_tokens=9),
            pool.submit(lambda: valid(BOUNDED, chat(daemon, BOUNDED, n=3))),
            pool.submit(lambda: valid(BOUNDED, chat(daemon, BOUNDED, seed=2, presence_penalty=1, min_tokens=30))),
            pool.submit(lambda: [choice["token_ids"] for choice in chat(daemon, PERSON, max_tokens=90)]),
            pool.submit(free, 3),
            pool.submit(free, 4),
        ]
        return [job.result() for job in work]


@pytest.fixture(scope="module")
def expected(daemon: Daemon) -> list[list[list[int]]]:
    return mixed_batch(daemon)


def test_speculation_changes_no_reply(serve: Serve, tiny_model: Path, expected: list[list[list[int]]]) -> None:
    daemon = serve(tiny_model, {"scheduler.speculation": "ngram"})
    assert mixed_batch(daemon) == expected
    assert daemon.status()["accepted_tokens"] > 0


def test_preemption_changes_no_reply(serve: Serve, tiny_model: Path, expected: list[list[list[int]]]) -> None:
    settings = {"scheduler.kv_cache_mb": 1, "model.max_context": 448, "scheduler.max_batch_tokens": 16}
    daemon = serve(tiny_model, settings | {"scheduler.max_sequences": 16, "scheduler.prefix_cache": "false"})
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(mixed_batch, [daemon] * 3)) == [expected] * 3
    assert daemon.status()["preemptions"] > 0


def test_a_pipeline_of_several_ranks(serve: Serve, tiny_model: Path, expected: list[list[list[int]]]) -> None:
    layout = Layout(2, 2)
    daemon = serve(tiny_model, layout.settings | {"scheduler.speculation": "ngram"}, world=layout.ranks)
    assert mixed_batch(daemon) == expected


def test_an_adapter(serve: Serve, tiny_model: Path, tmp_path: Path) -> None:
    daemon = serve(tiny_model, {"adapter.tuned.path": write_adapter(tmp_path / "tuned", make_config("llama"))})
    assert valid(BOUNDED, chat(daemon, BOUNDED, model="tuned")) != valid(BOUNDED, chat(daemon, BOUNDED))


def test_a_recovery_goes_on_inside_the_schema_and_the_filter(serve: Serve, tiny_model: Path) -> None:
    daemon = serve(tiny_model)
    letters = daemon.post("/tokenize", {"prompt": "qzx", "add_special_tokens": False}).ok()["tokens"]
    common = {"messages": ASKING, "seed": 1, "return_token_ids": True, "max_tokens": 300}
    requests = [
        common | holding(of("array", items=BOUNDED, minItems=100)),
        common | {"allowed_token_ids": letters, "bad_words": FILTERED["bad_words"], "n": 4},
    ]
    wholes = [[choice["token_ids"] for choice in daemon.chat(**fields)["choices"]] for fields in requests]
    pid = daemon.status()["ranks"][0]["pid"]
    streams = [daemon.stream(CHAT, **fields) for fields in requests]
    starts = [[next(stream) for _ in range(20)] for stream in streams]
    os.kill(pid, signal.SIGKILL)
    for whole, start, stream in zip(wholes, starts, streams, strict=True):
        received: list[list[int]] = [[] for _ in whole]
        for event in (*start, *stream):
            received[event["choices"][0]["index"]] += event["choices"][0].get("token_ids") or []
        assert received == whole
    assert daemon.status()["ranks"][0]["pid"] != pid


def test_compiling_holds_up_no_other_stream(serve: Serve, tmp_path: Path) -> None:
    daemon = serve(write_checkpoint(tmp_path, overrides={"num_hidden_layers": 1, "max_position_embeddings": 65536}))
    valid(BOUNDED, chat(daemon, BOUNDED))

    def steps_while_compiling(value: int) -> int:
        """A stream begins once its generation is submitted, and that waits until the leader has compiled."""
        slow = {"allOf": [{"enum": [*range(-4000, 0), value]}, {"enum": list(range(4000))}]}
        with daemon.stream("/v1/completions", prompt=[5], **holding(slow)) as held:
            seen = {status["steps"] for status in (daemon.status() for _ in range(100)) if status["waiting"]}
            assert json.loads("".join(event["choices"][0]["text"] for event in held)) == value
        return len(seen)

    with daemon.stream("/v1/completions", prompt=[5], max_tokens=60_000, ignore_eos=True) as other:
        next(other)
        # On a busy machine the polls may miss a compilation.
        assert any(steps_while_compiling(value) >= 5 for value in range(10))


def test_a_schema_is_compiled_again_only_once_it_is_evicted(daemon: Daemon) -> None:
    processes = [psutil.Process(pid) for pid in (daemon.pid, daemon.status()["ranks"][0]["pid"])]
    slow = {"allOf": [{"enum": [*range(-5000, 0), 7]}, {"enum": list(range(5000))}]}

    def cpu_seconds() -> list[float]:
        """That the front and the leader spend on a reply under the slow schema."""
        before = [sum(process.cpu_times()[:2]) for process in processes]
        daemon.complete([5], max_tokens=1, **holding(slow))
        return [sum(process.cpu_times()[:2]) - start for process, start in zip(processes, before, strict=True)]

    daemon.complete([5], max_tokens=1, **holding(BOUNDED))
    first, again = cpu_seconds(), min((cpu_seconds() for _ in range(3)), key=sum)
    assert again[0] < first[0] / 2 and again[1] < first[1] / 2
    for value in range(MAX_IDLE_GRAMMARS + 1):
        daemon.complete([5], max_tokens=1, **holding({"const": value}))
    evicted = cpu_seconds()
    print(f"first {first}, again {again}, evicted {evicted}")
    assert evicted[1] > 2 * again[1]


def test_a_heavy_grammar_is_followed_off_the_loop(daemon: Daemon) -> None:
    """So many readings at once take more effort than the loop's thread grants."""
    wide = of("object", properties={f"{n:04}": of("null") for n in range(4000)})
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda seed: valid(wide, chat(daemon, wide, n=3, seed=seed)), (1, 2, 1)))
    assert replies[0] == replies[2] != replies[1]


def test_clients_hang_up_and_the_daemon_stops_while_grammars_compile(serve: Serve, tiny_model: Path) -> None:
    daemon = serve(tiny_model, {"server.drain_seconds": 0})

    def opened(salt: int) -> Stream:
        schema = strict(**{f"{salt // 2} {n}": of("string", pattern=f"^a{{{n}}}.+$") for n in range(150)})
        return daemon.stream(CHAT, messages=ASKING, n=2, **holding(schema))

    for salt in range(12):
        with opened(salt) as stream:
            for _ in range(salt % 3):
                next(stream)
    wait_until(lambda: daemon.status()["running"] + daemon.status()["waiting"] == 0, "the generations to go")
    valid(BOUNDED, chat(daemon, BOUNDED))
    with opened(20), opened(30), opened(40):
        daemon.stop()


@pytest.mark.parametrize("world", [1, 2])
def test_the_daemon_stops_while_a_step_waits_for_its_masks(serve: Serve, tiny_model: Path, world: int) -> None:
    daemon = serve(tiny_model, {"server.drain_seconds": 0}, world=world)
    with daemon.stream(CHAT, messages=ASKING, n=8, **holding(of("string", minLength=10_000))) as stream:
        for _ in range(40):
            next(stream)
        daemon.stop()
    assert "while stopping" not in daemon.log()
