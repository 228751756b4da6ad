"""The shape of Llama-3.2-1B on the GPU with the default batch limits, so that the kernels which the benchmark times are
the ones compared with transformers and PEFT."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import strong_distribution
from tests.fixtures.full_size import CONFIGS, write_full_size
from tests.support.adapters import Served, answer_of, ask_together, check_all, judge
from tests.support.daemon import Daemon
from tests.support.load import run_streams
from tests.support.oracle import Answer, Oracle, ask, random_prompts

pytestmark = [pytest.mark.gpu, pytest.mark.gpu_only]

CONFIG = CONFIGS["1B"]
LONG_PROMPT_TOKENS = 4096
# Streams, and the tokens that each generates. Different kernels serve one row, a few, and many.
LOADS = {1: 96, 3: 48, 8: 32, 27: 32, 200: 32}
COMPARED_STREAMS = 67
ADAPTERS = ("first", "second")
ADAPTED_LOADS = {1: 64, 5: 32, 16: 32, 40: 32}


def under_load(daemon: Daemon, streams: int, max_tokens: int, compared: int = COMPARED_STREAMS) -> list[Answer]:
    lengths = [20 + (index + 3) * 37 % 300 for index in range(streams)]
    prompts = random_prompts(lengths, CONFIG["vocab_size"], seed=streams)
    requests = [{"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0} for prompt in prompts]
    timelines = run_streams(daemon, requests, streams).streams
    answers = list(map(answer_of, prompts, timelines))
    return answers[:: -(-streams // compared)]


def through_adapters(daemon: Daemon) -> dict[str, list[Served]]:
    """A lone stream has an adapter. Among several, every third has none."""
    (long_prompt,) = random_prompts([1000], CONFIG["vocab_size"], seed=1)
    served = {"adapted prompt": [(name, ask(daemon, long_prompt, 32, model=name)) for name in ADAPTERS]}
    for streams, tokens in ADAPTED_LOADS.items():
        prompts = random_prompts([9 + index * 37 % 100 for index in range(streams)], CONFIG["vocab_size"], streams)
        requests = list(zip(itertools.cycle([*ADAPTERS, None]), prompts))
        served[f"{streams} at once with adapters"] = ask_together(daemon, requests, tokens)
    return served


def test_1b_shape_matches_transformers(serve: Callable[..., Daemon], backend: str, tmp_path: Path) -> None:
    """One test, so that parallel workers do not each write and load the model."""
    folder = write_full_size(tmp_path / "model", CONFIG, strong_distribution)
    daemon = serve(folder, {"scheduler.kv_cache_mb": 4096})
    scored, plain = random_prompts([LONG_PROMPT_TOKENS] * 2, CONFIG["vocab_size"])
    answers = {"4k prompt, scored": [ask(daemon, scored, 64)], "4k prompt": [ask(daemon, plain, 64, echo=False)]}
    answers |= {f"{streams} at once": under_load(daemon, streams, tokens) for streams, tokens in LOADS.items()}
    daemon.stop()

    directory = tmp_path / "adapters"
    for seed, name in enumerate(ADAPTERS):
        write_adapter(directory / name, CONFIG, {"r": 16}, dtype="bf16", seed=seed)
    daemon = serve(folder, {"scheduler.kv_cache_mb": 1024, "lora.directory": directory, "lora.memory_mb": 128})
    adapted = through_adapters(daemon)
    daemon.stop()

    oracle = Oracle(folder, backend)
    comparisons = {title: oracle.compare(group) for title, group in answers.items()}
    check_all(comparisons | judge(oracle, directory, adapted), backend)
    assert oracle.compare([answer for _, answer in adapted["adapted prompt"]]).faults(float32=False), (
        "the adapters change nothing"
    )


def test_a_damaged_cache_of_timed_gemms_only_costs_time(backend: str, tmp_path: Path) -> None:
    """Of every four lines, one is kept, one names the wrong algorithm, one names none that exists, and one is junk."""
    folder = write_full_size(tmp_path / "model", CONFIG | {"num_hidden_layers": 1}, strong_distribution)
    settings, env = {"scheduler.max_sequences": 192}, {"CACHE_DIRECTORY": str(tmp_path / "cache")}
    Daemon(folder, settings, backend=backend, env=env).ready().stop()
    (cache,) = (tmp_path / "cache").iterdir()
    lines = cache.read_bytes().splitlines()
    assert len(lines) >= 8
    for index, line in enumerate(lines):
        shape = line.rpartition(b" ")[0]
        lines[index] = (line, shape + b" 3", shape + b" 2000000000", b"\0\xff" * 100)[index % 4]
    cache.write_bytes(b"\n".join(lines)[:-1])

    with Daemon(folder, settings, backend=backend, env=env) as daemon:
        answers = under_load(daemon, 27, 8) + under_load(daemon, 192, 8)
    assert cache.read_bytes().count(b"\n") > len(lines), "the lost GEMMs were not timed again"
    Oracle(folder, backend).compare(answers[::4]).check(backend)
