"""The shape of Llama-3.2-1B on the GPU with the default batch limits, so that the kernels which the benchmark times are
the ones compared with transformers."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import pytest

from tests.fixtures.checkpoints import strong_distribution
from tests.fixtures.full_size import CONFIGS, write_full_size
from tests.support.daemon import Daemon
from tests.support.load import run_streams
from tests.support.oracle import Answer, Oracle, ask, random_prompts

pytestmark = [pytest.mark.gpu, pytest.mark.gpu_only]

CONFIG = CONFIGS["1B"]
LONG_PROMPT_TOKENS = 4096
# Streams, and the tokens that each generates. Different kernels serve one row, a few, and many.
LOADS = {1: 96, 3: 48, 8: 32, 27: 32, 200: 32}
COMPARED_STREAMS = 67


def under_load(daemon: Daemon, streams: int, max_tokens: int) -> list[Answer]:
    lengths = [20 + (index + 3) * 37 % 300 for index in range(streams)]
    prompts = random_prompts(lengths, CONFIG["vocab_size"], seed=streams)
    requests = [{"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0} for prompt in prompts]
    timelines = run_streams(daemon, requests, streams).streams
    answers = [
        Answer(tuple(prompt), tuple(timeline.tokens), tuple(timeline.logprobs))
        for prompt, timeline in zip(prompts, timelines, strict=True)
    ]
    return answers[:: -(-streams // COMPARED_STREAMS)]


def test_1b_shape_matches_transformers(serve: Callable[..., Daemon], backend: str, tmp_path: Path) -> None:
    """One test, so that parallel workers do not each write and load the model."""
    folder = write_full_size(tmp_path, CONFIG, strong_distribution)
    daemon = serve(folder, {"scheduler.kv_cache_mb": 4096})
    scored, plain = random_prompts([LONG_PROMPT_TOKENS] * 2, CONFIG["vocab_size"])
    answers = {"4k prompt, scored": [ask(daemon, scored, 64)], "4k prompt": [ask(daemon, plain, 64, echo=False)]}
    answers |= {f"{streams} at once": under_load(daemon, streams, tokens) for streams, tokens in LOADS.items()}
    daemon.stop()

    oracle = Oracle(folder, backend)
    faults = []
    for title, group in answers.items():
        comparison = oracle.compare(group)
        print(f"{title}: {comparison}")
        faults += [f"{title}: {fault}" for fault in comparison.faults(float32=False)]
    assert not faults
