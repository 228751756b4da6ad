"""What is measured: each row's work, its figure, and what that is held against on one H100 80GB SXM."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tests.bench import mixed
from tests.bench.drafts import NOISY, copied, spoilt
from tests.fixtures.schemas import of, strict
from tests.fixtures.vocabularies import SPECIAL_TOKENS
from tests.support.daemon import Json, Settings
from tests.support.load import Load

# Each has rank 16, on all seven projections.
ADAPTER_NAMES = tuple(f"adapter-{index:02}" for index in range(32))
ADAPTER_OPTIONS = {"r": 16, "lora_alpha": 32}

GPU_BYTES_PER_SECOND = 3243e9
# How far another model's share of its own limit may lie below S1's.
SHARE_POINTS = 5
EXPERT_MODELS = ("Qwen3-30B-A3B", "Qwen3-30B-A3B-FP8", "gpt-oss-20b", "gpt-oss-120b")
EXPERT_MODELS += ("Qwen3.5-35B-A3B-FP8", "GLM-4.7-Flash", "Gemma-4-26B-A4B")
WITH_MTP = "Qwen3.5-27B-FP8"
LARGE_MODELS = (*EXPERT_MODELS, WITH_MTP)
# Of the experts that even routing would touch. With fewer, a crowd would read less than it does on a trained model.
LEAST_SPREAD = 0.9
# Of all its prompts together: enough to fill a few steps.
WIDE_WARM_UP_TOKENS = 16384
# How a conversation's next prompt differs. A template drops the tags that opened the last turn's thinking.
DROPPED_TOKENS, REPLY_TOKENS, QUESTION_TOKENS = 4, 256, 64

# Random weights would never end a string, and so keep one mask. These bounds make it change with nearly every token.
RECORD = strict(
    name=of("string", maxLength=30),
    summary=of("string", maxLength=120),
    born=of("string", format="date"),
    score=of("number", minimum=0, maximum=100),
    role={"enum": ["admin", "editor", "viewer"]},
    active=of("boolean"),
    tags=of("array", items=of("string", maxLength=16), maxItems=3),
)
RECORDS = strict(records=of("array", items=RECORD, minItems=100))


@dataclass(frozen=True)
class Work:
    prompt_tokens: int
    output_tokens: int
    requests: int = 1
    concurrency: int = 1
    sampling: Json = field(default_factory=lambda: {"temperature": 0})
    adapters: int = 0  # how many the requests go through, in turn
    held: int = 0  # how many of the first requests are held to RECORDS

    def make_requests(self, generator: np.random.Generator, vocab_size: int) -> list[Json]:
        """New random prompts each time, so that none is ever cached."""
        prompts = generator.integers(len(SPECIAL_TOKENS), vocab_size, (self.requests, self.prompt_tokens)).tolist()
        requests = [{"prompt": prompt, "max_tokens": self.output_tokens, **self.sampling} for prompt in prompts]
        for request, name in zip(requests, itertools.cycle(ADAPTER_NAMES[: self.adapters])):
            request["model"] = name
        for request in requests[: self.held]:
            request["response_format"] = {"type": "json_schema", "json_schema": {"name": "records", "schema": RECORDS}}
        return requests

    def base(self) -> Work:
        """Without adapters or schemas."""
        return replace(self, adapters=0, held=0)

    def warm_up(self) -> Work:
        """As wide as the work itself, but shorter."""
        most = WIDE_WARM_UP_TOKENS // self.concurrency if self.concurrency > 1 else self.prompt_tokens
        return replace(
            self,
            requests=self.concurrency,
            prompt_tokens=min(self.prompt_tokens, most),
            output_tokens=min(self.output_tokens, 16),
        )


def decode_rate(load: Load) -> float:
    """Tokens a second of a lone stream, without its first token."""
    (stream,) = load.streams
    return sum(count for _, count in stream.arrivals[1:]) / (stream.last - stream.first)


def others_rate(load: Load) -> float:
    """The mean decode rate of all streams but the first."""
    return statistics.mean(decode_rate(replace(load, streams=[stream])) for stream in load.streams[1:])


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


def steady_rate(load: Load) -> float:
    """Tokens a second of each stream, while all are decoding."""
    return 1000 / median_gap_ms(load)


def curve_point(load: Load) -> Json:
    """The times are those of the median stream. Its time between tokens includes the others' prefill."""
    streams = load.streams
    return {
        "streams": len(streams),
        "tokens_per_second": output_rate(load),
        "between_tokens_ms": 1000 * statistics.median((s.last - s.first) / (len(s.tokens) - 1) for s in streams),
        "first_token_ms": 1000 * statistics.median(s.first - s.started for s in streams),
    }


def next_turn(request: Json) -> Json:
    """The prompt is random, so its own tokens in reverse will do for a reply and a question."""
    kept = request["prompt"][:-DROPPED_TOKENS]
    return request | {"prompt": kept + kept[::-1][: REPLY_TOKENS + QUESTION_TOKENS]}


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    work: Work
    figure: Callable[[Load], float]
    unit: str
    target: float | None = None
    limit: float | None = None
    floor: float | None = None  # below this the benchmark fails
    model: str = "8B"
    backend: str = "cuda"
    world: int = 1
    has_adapters: bool = False  # its daemon has them all loaded, and in the pool
    has_head: bool = False  # its daemon has a drafter of EAGLE-3's shape, which always misses
    settings: Settings = field(default_factory=dict)  # of its daemon, which makes no drafts unless these say so
    plain: str | None = None  # with speculation: the row that has the same work without it
    prompt_from_reply: Callable[[list[int]], list[int]] | None = None  # for n-gram drafts
    pooling: str | None = None  # its daemon serves the model as one for embeddings, in this mode
    times_start: bool = False  # from exec to the first token
    kills_rank: bool = False  # which must not happen under MPS
    takes_updates: bool = False  # its daemon may be given other weights
    traffic: Callable[[int], list[mixed.Arrival]] | None = None  # of each run; `work` is then only the warm-up
    again: Callable[[Json], Json] = dict  # in the unit SOONER: makes the second request from the first

    @property
    def is_large(self) -> bool:
        """Its checkpoint is written just before its rows, and deleted after them: together those take 350 GB."""
        return self.model in LARGE_MODELS

    def shares_daemon(self, other: Row) -> bool:
        names = ("model", "backend", "world", "has_adapters", "has_head", "settings", "pooling", "takes_updates")
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def verdict(self, value: float) -> str:
        if self.floor is not None and value < self.floor:
            return BELOW_FLOOR
        if self.target is None:
            return ""
        is_cost = self.unit in ("us", "ms", "s", PLAIN_STEPS, OF_AWAKE)
        return "met" if (value <= self.target if is_cost else value >= self.target) else "missed"


BELOW_FLOOR = "BELOW FLOOR"

# Rows in these units are a rate, divided by another.
OF_S1 = "% of S1"
OF_E1 = "% of E1-1"
OF_BASE = "% of base"
OF_OFF = "% of off"  # of the row that `plain` names
OF_PREFILL = "% of fill"  # embeddings against plain prefill. Such a row leaves its figure unused
OF_BANDWIDTH = "% of read"
OF_LIMIT = "% of limit"  # its target and floor follow from S1
OF_AWAKE = "% of awake"  # not a rate, but the memory that is held asleep
# The row that must be measured before one in such a unit.
REFERENCES = {OF_S1: "S1", OF_LIMIT: "S1", OF_E1: "E1-1"}
# The time that new prompts take, divided by the time that they take when they are sent again, or as the next turn.
SOONER = "x sooner"
# The time of a step that makes and checks DRAFTS drafts a stream, divided by that of a step of the row `plain`.
PLAIN_STEPS = "x plain"
DRAFTS = 3

ONE_STREAM = Work(128, 256)
SAMPLED = replace(ONE_STREAM, sampling={"temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.1})

MANY_STREAMS = Work(128, 128, 2048, 1024)
FP8 = {"model.quantization": "fp8", "model.kv_dtype": "fp8"}

ADAPTED = replace(ONE_STREAM, adapters=1)
MANY_ADAPTED = Work(128, 256, 64, 64, adapters=len(ADAPTER_NAMES))

OFF, NGRAM, ALWAYS, DEFAULT = ({"scheduler.speculation": mode} for mode in ("off", "ngram", "drafter", None))
ONE_NOISY = replace(ONE_STREAM, sampling=NOISY)
MANY_NOISY = replace(ONE_NOISY, requests=64, concurrency=64)
SHORT_NOISY = replace(ONE_NOISY, output_tokens=128)
DRAFTING = (
    Row("D1", "S1 with drafts that miss", ONE_NOISY, decode_rate, OF_OFF, 97, floor=97, prompt_from_reply=spoilt),
    Row("D2", "64 of 128/256, drafts miss", MANY_NOISY, output_rate, OF_OFF, 97, floor=97, prompt_from_reply=spoilt),
    Row("D3", "one of 128/128, drafts hit", SHORT_NOISY, decode_rate, OF_OFF, prompt_from_reply=copied),
)

NCCL = {"world.collectives": "nccl"}
SHORT_STREAM = replace(ONE_STREAM, output_tokens=48)
# Rows in this unit time the backend alone, and leave their work and figure unused.
REDUCE_US = "us"
SHARING = (
    Row("T1-2", "S1 on 2 ranks under MPS", ONE_STREAM, decode_rate, OF_S1, 88, 100, world=2),
    Row("T1-4", "S1 on 4 ranks under MPS", ONE_STREAM, decode_rate, OF_S1, 75, 100, world=4),
    Row("T1-2n", "T1-2 over NCCL, 128/48", SHORT_STREAM, decode_rate, OF_S1, world=2, settings=NCCL),
    Row("T1-4n", "T1-4 over NCCL, 128/48", SHORT_STREAM, decode_rate, OF_S1, world=4, settings=NCCL),
    Row("T2-2", "fused reduce and norm, 2 ranks", ONE_STREAM, decode_rate, REDUCE_US, 6, 4.5, world=2),
    Row("T2-4", "fused reduce and norm, 4 ranks", ONE_STREAM, decode_rate, REDUCE_US, 9, 7.2, world=4),
    Row("T2-2n", "T2-2 over NCCL", ONE_STREAM, decode_rate, REDUCE_US, world=2, settings=NCCL),
    Row("T2-4n", "T2-4 over NCCL", ONE_STREAM, decode_rate, REDUCE_US, world=4, settings=NCCL),
)


def crowd(streams: int, temperature: float = 0) -> Work:
    return Work(128, 256, streams, streams, {"temperature": temperature})


def model_rows(name: str, model: str, title: str, targets: tuple[int, ...], limit: int) -> tuple[Row, ...]:
    """Where there are experts, a high temperature keeps a crowd's tokens varied, and so its routes. A model that has
    a target only for one stream gets no crowds."""
    heat = 2 if model in EXPERT_MODELS else 0
    one, first_token, some, many = (*targets, None, None, None)[:4]
    rows = (
        Row(f"{name}-1", f"{title}, one stream", ONE_STREAM, decode_rate, "tok/s", one, limit, model=model),
        Row(f"{name}-8k", f"{name}, first token at 8k", Work(8192, 1), first_token_ms, "ms", first_token, model=model),
        Row(f"{name}-64", f"{name}, 64 of 128/256", crowd(64, heat), output_rate, "tok/s", some, model=model),
        Row(f"{name}-256", f"{name}, 256 of 128/256", crowd(256, heat), output_rate, "tok/s", many, model=model),
    )
    return rows if some else rows[:2]


W1 = model_rows("W1", "8B-int4", "8B in int4", (460, 220, 11000, 18000), 697)
E1 = model_rows("E1", "Qwen3-30B-A3B", "Qwen3-30B-A3B", (350, 150, 2950, 9600), 533)
E2 = model_rows("E2", "Qwen3-30B-A3B-FP8", "E1 in block FP8", (470, 130, 5200, 15000), 962)
E3 = model_rows("E3", "gpt-oss-20b", "gpt-oss-20b", (530, 118, 8500, 17000), 874)
E4 = model_rows("E4", "gpt-oss-120b", "gpt-oss-120b", (380, 195, 2600, 7500), 649)
H1 = model_rows("H1", "Qwen3.5-35B-A3B-FP8", "Qwen3.5-35B-A3B", (450, 130, 4400, 9000), 899)
H2 = model_rows("H2", WITH_MTP, "Qwen3.5-27B", (103,), 119)
H3 = model_rows("H3", "GLM-4.7-Flash", "GLM-4.7-Flash", (280, 170, 2850, 9400), 453)
H4 = model_rows("H4", "Gemma-4-26B-A4B", "Gemma-4-26B-A4B", (290,), 424)
SECOND_TURN = replace(
    H1[1], name="H1-2nd", title="H1, the next turn after 8k", unit=SOONER, target=5, floor=5, again=next_turn
)

SIXTEEN, NOISY_CROWD = crowd(16), crowd(256, NOISY["temperature"])
# What the rows with speculation are measured against, where no other row has their work.
WITHOUT_DRAFTS = (
    *(Row(f"{row.name}-off", f"{row.name} without speculation", row.work, row.figure, "tok/s") for row in DRAFTING),
    Row("K3-off", "8B, each of 16 streams", SIXTEEN, steady_rate, "tok/s"),
    Row("K4-off", "8B, 256 of 128/256", NOISY_CROWD, output_rate, "tok/s"),
)
BY_DEFAULT = (
    Row("A1", "S1 by default, nothing repeats", ONE_NOISY, decode_rate, OF_OFF, 99, settings=DEFAULT, plain="D1-off"),
    Row("A4", "S4 by default", MANY_STREAMS, output_rate, OF_OFF, 99, settings=DEFAULT, plain="S4"),
)
WITH_HEAD = tuple(
    Row(name, title, work, figure, unit, target, has_head=True, settings=settings, plain=plain)
    for name, title, work, figure, unit, target, settings, plain in (
        ("K1", "8B, a step with 3 EAGLE-3 drafts", ONE_STREAM, decode_rate, PLAIN_STEPS, 1.3, ALWAYS, "S1"),
        ("K3", "K1 with 16 streams", SIXTEEN, steady_rate, PLAIN_STEPS, 1.5, ALWAYS, "K3-off"),
        ("K4-1", "S1, a drafter that always misses", ONE_NOISY, decode_rate, OF_OFF, 97, DEFAULT, "D1-off"),
        ("K4-256", "K4 with 256 of 128/256", NOISY_CROWD, output_rate, OF_OFF, 97, DEFAULT, "K4-off"),
    )
)
OWN_MTP = replace(
    H2[0],
    name="K2",
    title="H2, a step with 3 MTP drafts",
    unit=PLAIN_STEPS,
    target=1.45,
    limit=None,
    settings=ALWAYS,
    plain="H2-1",
)

# Rows with the same traffic take their figures from the same runs.
BESIDE_STREAMS = Work(2048, 16, 8, 8)
MIXED = tuple(
    Row(name, title, BESIDE_STREAMS, figure, "ms", target, traffic=traffic)
    for name, title, figure, target, traffic in (
        ("M1-gap", "longest gap beside a 32k prompt", mixed.longest_gap_ms, 60, mixed.long_then_short),
        ("M1-64", "first token at 64, behind 32k", mixed.short_first_token_ms, 150, mixed.long_then_short),
        ("M1-32k", "first token at 32k, beside both", mixed.long_first_token_ms, 1400, mixed.long_then_short),
        ("M2-gap", "Poisson arrivals, gap, p99", mixed.gap_p99_ms, 45, mixed.poisson),
        ("M2-p50", "their first token, p50", mixed.first_token_p50_ms, 70, mixed.poisson),
        ("M2-p99", "their first token, p99", mixed.first_token_p99_ms, 400, mixed.poisson),
        ("M2-min", "their p99 prompt, alone", first_token_ms, None, mixed.p99_prompt_alone),
        ("M2-tok", "their time a token, median", mixed.token_ms, 12.5, mixed.poisson),
    )
)

# Short inputs on a small model have the most vectors for the work, and the mean has the most to add up.
EMBEDDINGS = (
    Row("V1", "8B, embedding 512 of 512", Work(512, 1, 512, 256), output_rate, OF_PREFILL, 90, pooling="lasttoken"),
    Row(
        "V2", "1B, mean of 8,192 of 64", Work(64, 1, 8192, 512), output_rate, OF_PREFILL, 90, model="1B", pooling="mean"
    ),
)

START = Row("F1", "8B, exec to first token", Work(128, 1), first_token_ms, "s", 4, 1.0, times_start=True)
# These have a method of their own.
RECOVERY = Row("F2", "8B, rank killed to next token", Work(128, 16384), first_token_ms, "s", 6, kills_rank=True)
FAILOVER = replace(
    RECOVERY,
    name="N1",
    title="8B twice, pause at a killed rank",
    unit="ms",
    target=300,
    settings={"world.replicas": 2, "world.devices": "0,0"},
)
UPDATE, WAKE_UP, ASLEEP = (
    Row(name, title, Work(128, 1), first_token_ms, unit, target, takes_updates=True)
    for name, title, unit, target in (
        ("N2-new", "8B, new weights to first token", "s", 3),
        ("N2-up", "8B, /wake_up to first token", "s", 3),
        ("N2-mem", "8B, memory held asleep", OF_AWAKE, 5),
    )
)
BASELINE = Row("B1", "S1 in PyTorch with CUDA graphs", ONE_STREAM, decode_rate, "tok/s", limit=216)
CURVE = Row("CURVE", "8B, 128/128", Work(128, 128, 1024, 1024), output_rate, "tok/s")
CURVE_STREAMS = (1, 4, 16, 64, 256, 1024)

# Neighbours share a daemon where they can. F1 leads, so that its first start fills the cache for all the others.
ROWS = (
    START,
    Row("S1", "8B, one stream, 128/256", ONE_STREAM, decode_rate, "tok/s", 192, 216, floor=165),
    Row("S7", "S1 with top-p and a penalty", SAMPLED, decode_rate, OF_S1, 97),
    Row("G1", "S1 under a schema", replace(ONE_STREAM, held=1), decode_rate, OF_S1, 90),
    Row("G2", "63 of 128/128 beside a schema", Work(128, 128, 64, 64, held=1), others_rate, OF_BASE, 95),
    Row("R1", "8B, 32 of 128/256", crowd(32), output_rate, "tok/s", 5300, 6000),
    Row("S3", "8B, 64 streams, 1024/128, gap", Work(1024, 128, 64, 64), median_gap_ms, "ms", 9.5, 7.4),
    Row("S5-2k", "8B, first token at 2k", Work(2048, 1), first_token_ms, "ms", 52, 46),
    Row("S5-8k", "8B, first token at 8k", Work(8192, 1), first_token_ms, "ms", 225, 202),
    Row("S5-32k", "8B, first token at 32k", Work(32768, 1), first_token_ms, "ms", 1350, 1165),
    Row("P1", "8B, a repeated 8k prompt", Work(8192, 1), first_token_ms, SOONER, 5, floor=5),
    Row("S4", "8B, 2,048 of 128/128", MANY_STREAMS, output_rate, "tok/s", 16500, 19000, floor=12000),
    *MIXED,
    CURVE,
    RECOVERY,
    FAILOVER,
    UPDATE,
    WAKE_UP,
    ASLEEP,
    *WITHOUT_DRAFTS,
    *(replace(row, settings=NGRAM, plain=f"{row.name}-off") for row in DRAFTING),
    *BY_DEFAULT,
    *WITH_HEAD,
    Row("S6-1", "S1 with FP8 weights and KV", ONE_STREAM, decode_rate, "tok/s", 320, 405, settings=FP8),
    Row("S6-4", "S4 with FP8 weights and KV", MANY_STREAMS, output_rate, "tok/s", 28500, 34000, settings=FP8),
    Row("R2-16", "16 of 128/256 in FP8", crowd(16), output_rate, "tok/s", 4700, 5980, settings=FP8),
    Row("R2-64", "64 of 128/256 in FP8", crowd(64), output_rate, "tok/s", 14000, 19700, settings=FP8),
    Row("L1", "S1 through a rank-16 adapter", ADAPTED, decode_rate, OF_S1, 92, 99, floor=85, has_adapters=True),
    Row(
        "L2", "64 of 128/256 over 32 adapters", MANY_ADAPTED, output_rate, OF_BASE, 80, 86, floor=70, has_adapters=True
    ),
    Row("L3", "S1 beside 32 unused adapters", ONE_STREAM, decode_rate, OF_S1, 99, floor=99, has_adapters=True),
    Row("S2", "1B, one stream, 128/256", ONE_STREAM, decode_rate, "tok/s", 920, 1310, model="1B"),
    Row("Q1", "Qwen2.5-7B, one stream, 128/256", ONE_STREAM, decode_rate, OF_LIMIT, limit=100, model="Qwen2.5-7B"),
    Row("Q2", "Qwen3-14B, one stream, 128/256", ONE_STREAM, decode_rate, OF_LIMIT, limit=100, model="Qwen3-14B"),
    *EMBEDDINGS,
    BASELINE,
    *W1,
    *E2,
    replace(START, name="E3-0", title="gpt-oss-20b, exec to first token", target=3, limit=None, model=E3[0].model),
    *E3,
    *E4,
    *H1,
    SECOND_TURN,
    *H2,
    OWN_MTP,
    *H3,
    *H4,
    *E1,
    replace(E1[0], name="E1-mps", title="E1-1 on 4 ranks under MPS", unit=OF_E1, target=85, limit=100, world=4),
    *SHARING,
    Row("C1", "1B on the CPU, one stream, 32/48", Work(32, 48), decode_rate, OF_BANDWIDTH, 60, 100, None, "1B", "cpu"),
)
