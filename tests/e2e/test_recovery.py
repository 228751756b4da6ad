"""What clients and operators see of a recovery, and when it is given up. test_recovery_faults.py has the long runs."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import openai
import pytest

from tests.fixtures.checkpoints import write_checkpoint
from tests.support.daemon import LONG, Daemon, Json, Settings, wait_until
from tests.support.faults import Listener, Listeners, expect_undisturbed, kill, wait_for_incarnation
from tests.support.stand_in import POISON, StandIn

MODEL = {"max_position_embeddings": 32_768, "num_hidden_layers": 2}
ROOMY = {"scheduler.kv_cache_mb": 128}
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 30_000, "ignore_eos": True, "logprobs": 2, "seed": 1}
COUNTERS = ("steps", "prefix_cache_queries", "prefix_cache_hits", "drafted_tokens", "accepted_tokens", "preemptions")
RESERVE_MARGIN = 512 << 20


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("recovery") / "model", overrides=MODEL)


@pytest.fixture
def gpus(stand_in_program: Path, model: Path, tmp_path: Path) -> StandIn:
    return StandIn(stand_in_program, model, tmp_path)


def token_bytes(status: Json) -> int:
    return status["ranks"][0]["kv_bytes"] // (32 * status["kv_pages_total"])


# Going on.


@pytest.mark.parametrize(
    "settings",
    [{"scheduler.speculation": "off"}, {"scheduler.speculation": "ngram"}, {"world.pipeline_parallel": 2}],
    ids=str,
)
def test_every_kind_of_stream_goes_on_as_if_undisturbed(
    serve: Callable[..., Daemon], model: Path, settings: Settings
) -> None:
    daemon = serve(model, {**ROOMY, **settings})
    cached = list(range(20, 120))
    daemon.complete(cached, max_tokens=1)
    kinds = [
        {"n": 3, "presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.3},
        {"temperature": 0, "logit_bias": {"40": 100}, "echo": True},  # its drafts hit
        {"prompt": cached, "stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    ]
    counts = []
    with Listeners(daemon, [ENDLESS | kind for kind in kinds]) as streams:
        for rank in (0, -1, 0):
            streams.wait_for_tokens()
            counts.append(daemon.status())
            counts.append(wait_for_incarnation(daemon, kill(daemon, rank)))
        streams.wait_for_tokens()
    last = daemon.status()
    assert all(a[name] <= b[name] for a, b in pairwise([*counts, last]) for name in COUNTERS)
    assert (last["prefix_cache_queries"], last["prefix_cache_hits"]) == (2 * len(cached) + 4 * 3, 96)
    assert streams.all[2].usage and streams.all[2].usage["prompt_tokens_details"]["cached_tokens"] == 96
    assert (last["accepted_tokens"] > counts[-1]["accepted_tokens"]) == ("off" not in settings.values())
    expect_undisturbed(daemon, streams.all)


def test_limits_and_grammars_count_the_tokens_from_before_a_fault(serve: Callable[..., Daemon], model: Path) -> None:
    """The first choice's stop token wins as soon as it may be sampled. Short lives of the ranks cut all many times."""
    daemon = serve(model, ROOMY | {"world.max_restarts": 1000})
    eager = {"min_tokens": 400, "stop_token_ids": [40], "logit_bias": {"40": 100}}
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 40, "maxItems": 40}
    formal = {"response_format": {"type": "json_schema", "json_schema": {"name": "flags", "schema": schema}}}
    kinds = eager, {"max_tokens": 400}, formal | {"ignore_eos": False}
    stopping, limited, held = listeners = [Listener(daemon, ENDLESS | fields) for fields in kinds]
    # The readers slow this thread down so much that all might end before its first blow.
    wait_until(lambda: daemon.status()["generated_tokens"] >= 100, "the first tokens")
    wait_for_incarnation(daemon, kill(daemon))
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(listener.read) for listener in listeners]
        while not all(reader.done() for reader in readers):
            target = daemon.status()["generated_tokens"] + 100
            while daemon.status()["generated_tokens"] < target and not all(reader.done() for reader in readers):
                pass
            wait_for_incarnation(daemon, kill(daemon))
    wait_until(lambda: re.search(r"takes up [1-3] open", daemon.log()), "a recovery with open streams")
    ends = [(len(choice.tokens), choice.finish) for choice in stopping.choices + limited.choices]
    assert ends == [(401, "stop"), (400, "length")]
    assert len(json.loads(held.choices[0].text)) == 40
    expect_undisturbed(daemon, listeners)


def test_a_stuck_rank_is_replaced_while_clients_wait(gpus: StandIn) -> None:
    with gpus.start({"world.step_timeout_seconds": 2}) as daemon, Listeners(daemon, [ENDLESS]) as streams:
        streams.wait_for_tokens()
        gpus.hold("open", 0)
        gpus.hold("step", 1)
        wait_for_incarnation(daemon, 2, "recovering")
        daemon.wait_for_log("the world is stuck: no progress for 2 s")
        assert (daemon.get("/health").status, daemon.get("/live").status) == (503, 200)

        short = ENDLESS | {"max_tokens": 5}
        late = Listener(daemon, short)
        plain = daemon.send("POST", "/v1/completions", {"model": daemon.model_name, **short})
        with daemon.stream("/v1/completions", **ENDLESS):
            wait_until(lambda: daemon.status()["waiting"] == 4, "new requests to queue")
        wait_until(lambda: daemon.status()["waiting"] == 3, "the one that hung up to be dropped")
        wait_until(lambda: streams.all[0].stream.comments, "a comment to keep the stream alive")

        gpus.release("step", 1)
        gpus.release("open", 0)
        assert late.read().fewest_tokens() == 5 and late.stream.done
        assert plain.getresponse().status == 200
        plain.close()
        streams.wait_for_tokens()
        assert daemon.get("/health").status == 200
        assert [daemon.status()[key] for key in ("state", "generation", "running")] == ["ready", 2, 1]


def test_later_ranks_may_have_less_kv_but_no_less_context(gpus: StandIn) -> None:
    settings = {"scheduler.kv_cache_mb": None, "scheduler.max_sequences": 64, "scheduler.max_batch_tokens": 64}
    gpus.take_memory(0, 6 << 30)
    with gpus.start(settings, world=1) as daemon, Listeners(daemon, [ENDLESS]) as streams:
        first = daemon.status()
        kv_bytes = first["ranks"][0]["kv_bytes"]
        # Half of the context fits once the margin is spent.
        gpus.take_memory(0, (6 << 30) + kv_bytes + RESERVE_MARGIN - 16_384 * token_bytes(first))
        kill(daemon)
        daemon.wait_for_log("clients were promised a context of 32768 tokens, but the KV cache now holds")
        gpus.take_memory(0, (6 << 30) + kv_bytes // 2)
        assert wait_for_incarnation(daemon, 3)["kv_pages_total"] == pytest.approx(first["kv_pages_total"] / 2, abs=1)
        assert daemon.get("/v1/models").ok()["data"][0]["max_model_len"] == 32_768
        streams.wait_for_tokens()


def test_a_context_that_was_lowered_to_fit_outlasts_a_loss_of_memory(gpus: StandIn) -> None:
    settings = {"scheduler.kv_cache_mb": None, "scheduler.max_sequences": 64, "scheduler.max_batch_tokens": 64}
    gpus.take_memory(0, 6 << 30)
    with gpus.start(settings, world=1) as daemon:
        roomy = daemon.status()
    taken = (6 << 30) + roomy["ranks"][0]["kv_bytes"] - 4096 * token_bytes(roomy)
    gpus.take_memory(0, taken)
    with gpus.start(settings | {"world.max_restarts": 1}, world=1) as daemon:
        pages = daemon.status()["kv_pages_total"]
        gpus.take_memory(0, taken + (100 << 20))
        assert wait_for_incarnation(daemon, kill(daemon))["kv_pages_total"] == pages
        assert daemon.wait_for_log("recovered: generation 2").log().count("the context is lowered") == 1


# Blame.


def test_a_request_that_brings_the_ranks_down_fails_alone(gpus: StandIn) -> None:
    """It comes amid others that have no tokens yet, so that all of them are suspected."""
    gpus.fail("poison", 1)
    with gpus.start() as daemon, Listeners(daemon, [ENDLESS] * 2) as old:
        old.wait_for_tokens()
        gpus.hold("step", 1)
        gpus.wait_until_held(1)
        short = ENDLESS | {"max_tokens": 9}
        new = [Listener(daemon, short | {"prompt": [5, token, 7]}) for token in (20, 21, POISON, 22)]
        gpus.release("step", 1)
        *others, culprit = sorted((listener.read() for listener in new), key=lambda listener: bool(listener.error))
        assert culprit is new[2] and culprit.error and culprit.error["code"] == "request_causes_faults"
        assert [(listener.error, listener.fewest_tokens()) for listener in others] == [(None, 9)] * 3
        old.wait_for_tokens()
        assert daemon.status()["generation"] == 1 + 5


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_client_does_not_retry_such_a_request(gpus: StandIn) -> None:
    gpus.fail("poison", 0)
    with gpus.start(world=1) as daemon:
        transport = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", http_client=transport)
        with client, pytest.raises(openai.InternalServerError, match="also when it ran alone"):
            client.completions.create(model=daemon.model_name, prompt=[POISON])
        assert wait_for_incarnation(daemon, 1)["generation"] == 1 + 3


@pytest.mark.parametrize("most", [1, 3])
def test_a_client_that_sends_nothing_else_does_not_end_the_daemon(gpus: StandIn, most: int) -> None:
    gpus.fail("poison", 0)
    with gpus.start({"world.max_restarts": most}, world=1) as daemon:
        for _ in range(5):
            reply = daemon.post("/v1/completions", {"model": daemon.model_name, "prompt": [POISON]})
            assert reply.error(500)["code"] == "request_causes_faults"
        assert daemon.complete([5], max_tokens=2)["usage"]["completion_tokens"] == 2
        assert [daemon.status()[key] for key in ("generation", "generated_tokens")] == [1 + 5 * 3, 2]


def test_nor_does_one_that_leaves_before_it_is_blamed(gpus: StandIn) -> None:
    with gpus.start({"world.max_restarts": 2}, world=1) as daemon:
        for _ in range(4):
            gpus.hold("step", 0)
            with daemon.stream("/v1/completions", **ENDLESS):
                gpus.wait_until_held(0)
            wait_until(lambda: daemon.log().count("abandoned") == daemon.status()["generation"], "the hang-up")
            following = kill(daemon)
            gpus.release("step", 0)
            daemon.wait_for_log(f"recovered: generation {following}")
            wait_until(lambda: daemon.log().count("restart 2 of") == daemon.log().count("served a probe"), "a probe")
            (gpus.folder / "held-0").unlink(missing_ok=True)


def test_a_request_with_many_choices_is_blamed_too(gpus: StandIn) -> None:
    gpus.fail("poison", 0)
    with gpus.start({"scheduler.max_sequences": 8}, world=1) as daemon:
        reply = daemon.post("/v1/completions", {"prompt": [POISON], "n": 40})
        assert reply.error(500)["code"] == "request_causes_faults"
        assert wait_for_incarnation(daemon, 1)["generation"] <= 1 + 6


def test_a_request_that_only_waits_through_faults_is_not_blamed(gpus: StandIn) -> None:
    with gpus.start({"scheduler.max_sequences": 2}, world=1) as daemon, Listeners(daemon, [ENDLESS] * 3) as streams:
        for _ in range(8):
            target = daemon.status()["generated_tokens"] + 40
            wait_until(lambda target=target: daemon.status()["generated_tokens"] > target, "two streams to go on")
            wait_for_incarnation(daemon, kill(daemon))
        streams.expect_all_open()


# Giving up.


def test_restarts_back_off_and_then_the_daemon_exits_with_the_cause(gpus: StandIn) -> None:
    daemon = gpus.start({"world.max_restarts": 4}, world=1).ready()
    stream = Listener(daemon, ENDLESS)
    gpus.fail("open", 0)
    kill(daemon)
    assert stream.read().error and stream.error["code"] == "rank_failed" and not stream.choices[0].finish
    assert daemon.wait() == 1
    *lines, last_words = daemon.log().splitlines()
    assert "gave up after 4 restarts" in last_words and "fallen off the bus" in last_words

    def times(text: str) -> list[float]:
        return [datetime.fromisoformat(line.split()[0]).timestamp() for line in lines if text in line]

    assert re.findall(r"recovering: restart \d of at most 4 .* in (\S+) s", daemon.log()) == ["0", "0.1", "0.2", "0.4"]
    assert times("starting 1 cuda rank")[4] - times("recovering: restart")[3] > 0.3


def test_a_device_that_fails_every_request_ends_the_daemon(gpus: StandIn) -> None:
    daemon = gpus.start({"world.max_restarts": 3}, world=1).ready()
    gpus.fail("step", 0)
    assert daemon.post("/v1/completions", {"prompt": [5]}).error(503)["code"] == "rank_failed"
    assert daemon.wait() == 1
    assert daemon.log().count("recovered: generation") == 3


@pytest.mark.skipif(not LONG, reason="waits for 10 s; LOCKSTEP_LONG=1 runs it")
def test_a_quiet_time_makes_up_for_earlier_restarts(gpus: StandIn) -> None:
    with gpus.start({"world.max_restarts": 1}, world=1) as daemon:
        wait_for_incarnation(daemon, kill(daemon))
        time.sleep(10.2)
        gpus.fail("poison", 0)
        assert daemon.post("/v1/completions", {"prompt": [POISON]}).error(500)["code"] == "request_causes_faults"


@pytest.mark.parametrize("verb", ["hold", "fail"], ids=["while it starts", "while it backs off"])
def test_a_stop_during_a_recovery_is_orderly(gpus: StandIn, verb: str) -> None:
    daemon = gpus.start(world=1).ready()
    stream = Listener(daemon, ENDLESS)
    getattr(gpus, verb)("open", 0)
    kill(daemon)
    if verb == "hold":
        gpus.wait_until_held(0)
    else:
        daemon.wait_for_log("restart 3 of")
    daemon.stop()
    assert stream.read().error and stream.error["code"] == "shutting_down"
