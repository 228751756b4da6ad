"""Replicas under load, with stand-in ranks: what routing keeps of the prefix cache, and what one front can carry."""

from __future__ import annotations

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.daemon import LONG, Daemon, Settings, is_sanitized
from tests.support.load import encode_request, record_replies
from tests.support.replicas import of_replicas
from tests.support.stand_in import StandIn

CONVERSATIONS, SLOTS, KV_MB = 200, 128, 512
# What eight H100s make of Llama-3.1-8B, with 256 streams on each.
TOKENS_A_SECOND, GPUS, STREAMS_A_GPU = 150_000, 8, 256


@pytest.fixture
def gpus(stand_in_program: Path, tiny_model: Path, tmp_path: Path) -> StandIn:
    return StandIn(stand_in_program, tiny_model, tmp_path)


def start(gpus: StandIn, replicas: int, settings: Settings, step_ms: int) -> Daemon:
    common = {"world.replicas": replicas, "scheduler.speculation": "off"}
    return gpus.start({**common, **settings}, world=1, gpus=replicas, step_ms=step_ms)


def converse(daemon: Daemon, seed: int, system_prompts: int) -> int:
    """Three to six turns. Returns how many of its prompts' tokens were in the cache."""

    def words(chance: random.Random, count: int) -> list[int]:
        return [chance.randrange(20, 250) for _ in range(count)]

    chance, cached = random.Random(seed), 0
    # The first system prompt is the most popular by far.
    popular = min(int(chance.expovariate(1)), system_prompts - 1)
    history = words(random.Random(f"system {popular}"), 300) if system_prompts else []
    for _ in range(chance.randint(3, 6)):
        history += words(chance, chance.randint(20, 180))
        reply = daemon.complete(history, max_tokens=chance.randint(8, 64), return_token_ids=True)
        history += reply["choices"][0]["token_ids"]
        cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        time.sleep(chance.uniform(0, 0.05))
    return cached


@pytest.mark.parametrize(
    ("system_prompts", "at_once"), [(0, 64), (1, 200), (4, 64), (1, 8), (0, 200)] if LONG else [(4, 100)]
)
def test_four_replicas_keep_the_prefix_hits_of_one_and_share_the_load(
    gpus: StandIn, system_prompts: int, at_once: int
) -> None:
    def hits(daemon: Daemon) -> int:
        with ThreadPoolExecutor(at_once) as pool:
            return sum(pool.map(lambda seed: converse(daemon, seed, system_prompts), range(CONVERSATIONS)))

    def sized(replicas: int) -> Daemon:
        settings = {"scheduler.max_sequences": SLOTS // replicas, "scheduler.kv_cache_mb": KV_MB // replicas}
        return start(gpus, replicas, settings, step_ms=2)

    with sized(1) as large:
        most = hits(large)
    with sized(4) as daemon:
        kept = hits(daemon) / most
        replicas = daemon.status()["replicas"]
    loads = {
        "requests": [replica["requests"] for replica in replicas],
        "prefilled tokens": [replica["prefix_cache_queries"] - replica["prefix_cache_hits"] for replica in replicas],
    }
    excess = {name: max(load) / statistics.mean(load) for name, load in loads.items()}
    print(f"{kept:.1%} of {most} cached tokens are kept; {loads}; the busiest over the mean: {excess}")
    assert kept >= 0.9 and max(excess.values()) <= 1.3


@pytest.mark.skipif(is_sanitized(), reason="a sanitizer distorts the time")
def test_one_front_carries_the_tokens_of_eight_gpus(gpus: StandIn) -> None:
    """The ranks offer 256,000 tokens a second. They and the client need processors too, so on a small machine the
    front's own time says more than the clock. A front that falls behind sends several of a stream's tokens in one
    write, which is what makes them cheap enough."""
    streams, length = GPUS * STREAMS_A_GPU, 1024 if LONG else 256
    settings = {"scheduler.max_sequences": STREAMS_A_GPU, "scheduler.kv_cache_mb": 400, "server.max_queue": streams}
    with start(gpus, GPUS, settings, step_ms=8) as daemon:
        fields = {"max_tokens": length, "return_token_ids": False}
        requests = [encode_request(daemon, fields | {"prompt": [20 + index % 200] * 128}) for index in range(streams)]
        front = psutil.Process(daemon.pid)
        began, used = time.perf_counter(), sum(front.cpu_times()[:2])
        replies = record_replies(daemon, requests, streams)
        seconds, used = time.perf_counter() - began, sum(front.cpu_times()[:2]) - used
        assert daemon.status()["generated_tokens"] == streams * length
        assert max(of_replicas(daemon, "requests")) <= 1.3 * STREAMS_A_GPU
    bodies = [b"".join(reply.pieces) for reply in replies]
    assert all(b'"completion_tokens":%d' % length in body and b"[DONE]" in body for body in bodies)
    tokens, events = streams * length, sum(body.count(b"data: ") for body in bodies)
    print(f"{tokens / seconds:,.0f} tokens a second, with the client and the ranks on the same machine")
    assert events >= tokens
    print(f"the front took {1e6 * used / tokens:.2f} us for each: a core carries {tokens / used:,.0f} a second")
    assert max(tokens / seconds, tokens / used) >= TOKENS_A_SECOND
