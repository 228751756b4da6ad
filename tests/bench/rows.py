"""What is measured: each row's work, its figure, and what that is held against on one H100 80GB SXM."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tests.fixtures.vocabularies import SPECIAL_TOKENS
from tests.support.daemon import Json
from tests.support.load import Load

# Each has rank 16, on all seven projections.
ADAPTER_NAMES = tuple(f"adapter-{index:02}" for index in range(32))
ADAPTER_OPTIONS = {"r": 16, "lora_alpha": 32}


@dataclass(frozen=True)
class Work:
    prompt_tokens: int
    output_tokens: int
    requests: int = 1
    concurrency: int = 1
    sampling: Json = field(default_factory=lambda: {"temperature": 0})
    adapters: int = 0  # how many the requests go through, in turn

    def draw(self, generator: np.random.Generator, vocab_size: int) -> list[Json]:
        """New random prompts each time, so that none is ever cached."""
        prompts = generator.integers(len(SPECIAL_TOKENS), vocab_size, (self.requests, self.prompt_tokens)).tolist()
        requests = [{"prompt": prompt, "max_tokens": self.output_tokens, **self.sampling} for prompt in prompts]
        for request, name in zip(requests, itertools.cycle(ADAPTER_NAMES[: self.adapters])):
            request["model"] = name
        return requests

    def warm_up(self) -> Work:
        """As wide as the work itself, but shorter."""
        return replace(self, requests=self.concurrency, output_tokens=min(self.output_tokens, 32))


def decode_rate(load: Load) -> float:
    """Tokens a second of a lone stream, without its first token."""
    (stream,) = load.streams
    return sum(count for _, count in stream.arrivals[1:]) / (stream.last - stream.first)


def output_rate(load: Load) -> float:
    """All output tokens, over the time from the first request to the last reply. Prefill counts."""
    return sum(len(stream.tokens) for stream in load.streams) / load.seconds


def first_token_ms(load: Load) -> float:
    (stream,) = load.streams
    return 1000 * (stream.first - stream.started)


def median_gap_ms(load: Load) -> float:
    """Between a stream's tokens, from when the last stream has begun until the first one ends."""
    begin, end = max(stream.first for stream in load.streams), min(stream.last for stream in load.streams)
    gaps = []
    for stream in load.streams:
        for (before, _), (after, count) in itertools.pairwise(stream.arrivals):
            if begin <= before and after <= end:
                gaps += [(after - before) / count] * count
    assert gaps, "the streams never all decoded at once"
    return 1000 * statistics.median(gaps)


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    work: Work
    figure: Callable[[Load], float]
    unit: str
    target: float
    limit: float | None = None
    floor: float | None = None  # below this the benchmark fails
    model: str = "8B"
    backend: str = "cuda"
    world: int = 1
    has_adapters: bool = False  # its daemon has them all loaded, and in the pool

    def meets_target(self, value: float) -> bool:
        return value <= self.target if self.unit in ("ms", "s") else value >= self.target


# Rows in these units are a rate, divided by another.
OF_S1 = "% of S1"
OF_BASE = "% of base"
OF_BANDWIDTH = "% of read"
# The time that new prompts take, divided by the time that they take when they are sent again.
SOONER = "x sooner"

ONE_STREAM = Work(128, 256)
SAMPLED = replace(ONE_STREAM, sampling={"temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.1})

ADAPTED = replace(ONE_STREAM, adapters=1)
MANY_ADAPTED = Work(128, 256, 64, 64, adapters=len(ADAPTER_NAMES))

# Timed from exec, so each repeat has a daemon of its own.
START = Row("F1", "8B, exec to first token", Work(128, 1), first_token_ms, "s", 4, 1.0)

# Neighbours with the same model, world and adapters share a daemon.
ROWS = (
    Row("S1", "8B, one stream, 128/256", ONE_STREAM, decode_rate, "tok/s", 192, 216, floor=165),
    Row("S7", "S1 with top-p and a penalty", SAMPLED, decode_rate, OF_S1, 97),
    Row("S3", "8B, 64 streams, 1024/128, gap", Work(1024, 128, 64, 64), median_gap_ms, "ms", 9.5, 7.4),
    Row("S5-2k", "8B, first token at 2k", Work(2048, 1), first_token_ms, "ms", 52, 46),
    Row("S5-8k", "8B, first token at 8k", Work(8192, 1), first_token_ms, "ms", 225, 202),
    Row("S5-32k", "8B, first token at 32k", Work(32768, 1), first_token_ms, "ms", 1350, 1165),
    Row("P1", "8B, a repeated 8k prompt", Work(8192, 1), first_token_ms, SOONER, 5, floor=5),
    Row("S4", "8B, 2,048 of 128/128", Work(128, 128, 2048, 1024), output_rate, "tok/s", 16500, 19000, floor=12000),
    Row("L1", "S1 through a rank-16 adapter", ADAPTED, decode_rate, OF_S1, 92, 99, floor=85, has_adapters=True),
    Row(
        "L2", "64 of 128/256 over 32 adapters", MANY_ADAPTED, output_rate, OF_BASE, 80, 86, floor=70, has_adapters=True
    ),
    Row("L3", "S1 beside 32 unused adapters", ONE_STREAM, decode_rate, OF_S1, 99, floor=99, has_adapters=True),
    START,
    Row("S2", "1B, one stream, 128/256", ONE_STREAM, decode_rate, "tok/s", 920, 1310, model="1B"),
    Row("T1-2", "S1 on 2 ranks under MPS", ONE_STREAM, decode_rate, OF_S1, 88, 100, world=2),
    Row("T1-4", "S1 on 4 ranks under MPS", ONE_STREAM, decode_rate, OF_S1, 75, 100, world=4),
    Row("C1", "1B on the CPU, one stream, 32/48", Work(32, 48), decode_rate, OF_BANDWIDTH, 60, 100, None, "1B", "cpu"),
)
