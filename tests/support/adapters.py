"""Requests through adapters, and PEFT's judgement of them. An adapter's name is its folder's; None is the base."""

from __future__ import annotations

import os
import subprocess
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.support.daemon import ROOT, Daemon
from tests.support.faults import paused
from tests.support.load import Timeline, run_streams
from tests.support.oracle import BF16_ALLOWANCE, Answer, Comparison, Oracle, ask_at_once

Request = tuple[str | None, Sequence[int]]  # an adapter and a prompt
Served = tuple[str | None, Answer]
Serve = Callable[..., Daemon]

# A mistake must show this many times over the bound on the mean error in bfloat16.
MARGIN = 5
ATTEMPTS_TO_OVERLAP = 8


@dataclass(frozen=True)
class Suite:
    """A base, and a directory of its adapters."""

    oracle: Oracle
    directory: Path
    settings: dict[str, object]


Suites = Callable[[str], Suite]


def preloading(fixture: str, folder: Path) -> dict[str, str]:
    """Builds tests/fixtures/FIXTURE.c in `folder`, and gives the environment that loads it into a daemon."""
    library, source = folder / f"{fixture}.so", ROOT / f"tests/fixtures/{fixture}.c"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source], check=True)
    return {
        "LD_PRELOAD": str(library),
        "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
    }


def load_adapter(daemon: Daemon, name: str, path: str, in_place: bool = False) -> None:
    reply = daemon.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path, "load_inplace": in_place})
    assert reply.status == 200, reply.body


def answer_of(prompt: Sequence[int], stream: Timeline) -> Answer:
    return Answer(tuple(prompt), tuple(stream.tokens), tuple(stream.logprobs))


def ask_each(
    daemon: Daemon, names: Sequence[str | None], prompts: Sequence[Sequence[int]], max_tokens: int
) -> dict[str, list[Served]]:
    """Scores and continues every prompt through every adapter, all at once. It gives a group for each adapter."""
    requests = [(prompt, max_tokens, True, name) for prompt in prompts for name in names]
    groups = defaultdict(list)
    for (*_, name), answer in zip(requests, ask_at_once(daemon, requests), strict=True):
        groups[name or "base"].append((name, answer))
    return groups


def ask_together(daemon: Daemon, requests: Sequence[Request], max_tokens: int) -> list[Served]:
    """Greedy answers from streams that all decoded at once, with nothing taken from the prefix cache."""
    for _ in range(ATTEMPTS_TO_OVERLAP):
        fields = {"max_tokens": max_tokens, "temperature": 0, "logprobs": 0, "cache_salt": uuid.uuid4().hex}
        bodies = [{"model": name or daemon.model_name, "prompt": list(prompt), **fields} for name, prompt in requests]
        # A tiny model would finish the first streams before the last are sent.
        with paused(daemon) as pause:
            streams = run_streams(daemon, bodies, len(bodies), pause.close).streams
        if len(streams) == 1 or max(stream.first for stream in streams) < min(stream.last for stream in streams):
            return [(name, answer_of(prompt, stream)) for (name, prompt), stream in zip(requests, streams, strict=True)]
    raise AssertionError(f"{len(requests)} streams never all decoded at once")


def judge(oracle: Oracle, directory: Path, groups: Mapping[str, Sequence[Served]]) -> dict[str, Comparison]:
    """One comparison for each group. PEFT loads each adapter once, however many groups it is in."""
    everything = defaultdict(list)
    for group in groups.values():
        for name, answer in group:
            everything[name].append(answer)
    folders = {name: directory / name if name else None for name in everything}
    for name, answers in everything.items():
        oracle.compare(answers, folders[name])
    return {
        title: Comparison.joined([oracle.compare([answer], folders[name]) for name, answer in group])
        for title, group in groups.items()
    }


def check_all(comparisons: dict[str, Comparison], backend: str) -> None:
    faults = []
    for title, comparison in comparisons.items():
        print(f"{title}: {comparison}")
        faults += [f"{title}: {fault}" for fault in comparison.faults(float32=backend == "cpu")]
    assert not faults, "; ".join(faults)


def times_the_tolerance(comparison: Comparison) -> float:
    """The mean error, over the most that any backend is allowed."""
    return float(comparison.error.mean() / (BF16_ALLOWANCE * comparison.bf16_error.mean()))
