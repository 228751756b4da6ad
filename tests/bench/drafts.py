"""Prompts whose drafts hit or miss by design, for models with random weights, which copy nothing.

At the highest temperature noise decides nearly every token, and noise depends only on the seed and the position. So a
request's reply can be learnt beforehand, and put into its prompt: whole, or spoilt just where a draft would begin.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tests.support.daemon import Daemon, Json
from tests.support.load import run_streams

NOISY = {"temperature": 100}
# Each is just long enough to be trusted after the misses before it, and comes twice in case a token differs.
RUNS_THAT_MISS = (4, 4, 6, 6, 9, 9, 13, 13, 19, 19)


def copied(reply: list[int]) -> list[int]:
    return reply


def spoilt(reply: list[int]) -> list[int]:
    ends = [end - 1 for end in itertools.accumulate(run + 1 for run in RUNS_THAT_MISS)]
    return [token ^ (index in ends or index > ends[-1]) for index, token in enumerate(reply)]


def with_replies(daemon: Daemon, requests: Sequence[Json]) -> list[tuple[Json, list[int]]]:
    """Gives each request a seed, and learns as much of its reply as its prompt could hold."""
    seeded = [request | {"seed": seed} for seed, request in enumerate(requests)]
    probes = [request | {"max_tokens": len(request["prompt"])} for request in seeded]
    streams = run_streams(daemon, probes, len(probes)).streams
    return [(request, stream.tokens) for request, stream in zip(seeded, streams, strict=True)]
