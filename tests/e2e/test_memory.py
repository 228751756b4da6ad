"""What the daemon does when memory is short, and how much of it the processes keep."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import pytest

from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import TINY, write_checkpoint
from tests.fixtures.full_size import CONFIGS, write_full_size
from tests.support.daemon import Daemon, context_of, is_sanitized, wait_until
from tests.support.load import run_streams
from tests.support.oracle import random_prompts

MIB = 1 << 20
SMALL_CACHE = {"scheduler.kv_cache_mb": 1}
LIGHT_MODEL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
OPEN_STREAMS = 1024
FRONT_LIMIT_BYTES = 500 * 1000 * 1000
# Over 10,000 requests, this is about 100 bytes each.
FLAT_BYTES = 1 * MIB
# Enough to fill the steps: each may wait a long time for a GPU that other tests share.
CLIENTS = 40
BATCH_TOKENS = 256

Serve = Callable[..., Daemon]


def free_and_needed_mib(log: str) -> tuple[int, int]:
    found = re.search(r"(\d+) MiB are free.* (\d+) MiB are needed", log)
    assert found, log
    return int(found[1]), int(found[2])


def resident_bytes_of(processes: list[psutil.Process]) -> int:
    """One may end meanwhile."""
    try:
        return sum(process.memory_info().rss for process in processes)
    except psutil.NoSuchProcess:
        return 0


def peak_until_done(work: Future[Any], resident_bytes: Callable[[], int]) -> int:
    done = threading.Event()
    work.add_done_callback(lambda _: done.set())
    peak = 0
    while not done.wait(0.01):
        peak = max(peak, resident_bytes())
    work.result()
    return max(peak, resident_bytes())


@pytest.mark.gpu
def test_default_context_is_lowered_to_what_the_cache_holds(tiny_model: Path, serve: Serve, backend: str) -> None:
    daemon = serve(tiny_model, SMALL_CACHE)
    values_per_token = 2 * TINY["num_hidden_layers"] * TINY["num_key_value_heads"] * TINY["head_dim"]
    context = MIB // (values_per_token * (4 if backend == "cpu" else 2))
    assert context_of(daemon) == context < TINY["max_position_embeddings"]
    lines = [line for line in daemon.log().splitlines() if "context" in line and str(context) in line]
    assert any(str(TINY["max_position_embeddings"]) in line for line in lines), "the lowering is not logged"

    body = {"model": daemon.model_name, "prompt": [7] * (context - 5), "ignore_eos": True}
    assert daemon.post("/v1/completions", body | {"max_tokens": 5}).ok()["usage"]["total_tokens"] == context
    assert daemon.post("/v1/completions", body | {"max_tokens": 6}).error(400)["code"] == "context_length_exceeded"


def test_explicit_context_is_refused_with_the_size_that_fits(serve: Serve, tmp_path: Path) -> None:
    """On three ranks the middle one holds both KV heads, so it alone sets the size."""
    model = write_checkpoint(tmp_path, "llama", {"num_attention_heads": 6})
    log = Daemon(model, SMALL_CACHE | {"model.max_context": 1000}, world=3).refusal()
    found = re.search(r"model\.max_context is 1000.*?(\d+)", log)
    assert found, log
    fits = int(found[1])
    assert context_of(serve(model, SMALL_CACHE | {"model.max_context": fits}, world=3)) == fits
    assert "model.max_context" in Daemon(model, SMALL_CACHE | {"model.max_context": fits + 1}, world=3).refusal()


def test_too_little_memory_is_reported_as_free_against_needed(tiny_model: Path) -> None:
    total_mib = psutil.virtual_memory().total // MIB
    free, needed = free_and_needed_mib(Daemon(tiny_model, {"scheduler.kv_cache_mb": total_mib}).refusal())
    assert 0 < free < total_mib < needed


@pytest.mark.gpu
@pytest.mark.gpu_only
def test_gpu_held_by_another_process_is_reported(tiny_model: Path) -> None:
    """The daemon asks for what an empty GPU would give. Only a part is held, so tests that run beside it have room."""
    import torch

    held_mib, total_mib = 8192, torch.cuda.mem_get_info()[1] // MIB
    held = torch.empty(held_mib * MIB, dtype=torch.uint8, device="cuda")
    log = Daemon(tiny_model, {"scheduler.kv_cache_mb": total_mib - held_mib}, backend="cuda").refusal()
    del held
    torch.cuda.empty_cache()
    free, needed = free_and_needed_mib(log)
    assert free < total_mib - held_mib < needed < total_mib


def test_taken_port_is_reported_before_a_rank_starts(tiny_model: Path, serve: Serve) -> None:
    address = serve(tiny_model).url.removeprefix("http://")
    log = Daemon(tiny_model, {"server.listen": address}).refusal()
    assert address in log
    assert "in use" in log
    assert "rank" not in log.replace(str(tiny_model), "")


@pytest.mark.gpu
@pytest.mark.gpu_only
def test_gpu_rank_keeps_no_weights_in_host_memory(tiny_model: Path, backend: str, tmp_path: Path) -> None:
    def peak_of_rank(model: Path) -> int:
        daemon = Daemon(model, {"scheduler.max_sequences": 8}, backend=backend)
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(lambda: daemon.ready().complete([7] * 100, max_tokens=4))
            peak = peak_until_done(work, lambda: resident_bytes_of(daemon.ranks()))
        daemon.stop()
        return peak

    large_model = write_full_size(tmp_path, CONFIGS["1B"])
    weight_bytes = sum(file.stat().st_size for file in large_model.glob("*.safetensors"))
    small, large = peak_of_rank(tiny_model), peak_of_rank(large_model)
    print(f"a rank's peak: {small // MIB} MiB with a tiny model, {large // MIB} MiB with {weight_bytes // MIB} MiB")
    assert small > 0
    # What does grow is the staging buffers, and the code of the kernels that larger GEMMs use.
    assert large - small < weight_bytes / 4


def test_front_stays_small_with_1024_open_streams(serve: Serve, tmp_path: Path) -> None:
    """The tokenizer has a real model's size, since the front holds it."""
    model = write_checkpoint(tmp_path, "llama", LIGHT_MODEL, tokenizer=vocabularies.words(128256))
    settings = {"scheduler.max_sequences": OPEN_STREAMS, "scheduler.max_batch_tokens": 8192}
    # A sanitizer's quarantine of freed blocks is not the front's memory.
    daemon = serve(model, settings | {"scheduler.kv_cache_mb": 256}, env={"ASAN_OPTIONS": "quarantine_size_mb=16"})
    prompts = random_prompts([128] * OPEN_STREAMS, vocabularies.TOKENS)
    front, (rank,) = psutil.Process(daemon.pid), daemon.ranks()
    with ThreadPoolExecutor(1) as pool:
        # So tiny a model would finish the first streams before the last are open.
        rank.suspend()
        try:
            work = pool.submit(run_streams, daemon, [{"prompt": p, "max_tokens": 64} for p in prompts], OPEN_STREAMS)
            wait_until(lambda: front.num_fds() > OPEN_STREAMS, "every stream to be open")
        finally:
            rank.resume()
        peak = peak_until_done(work, lambda: front.memory_info().rss)
    streams = work.result().streams
    print(f"the front's peak: {peak // MIB} MiB")
    assert max(stream.first for stream in streams) < min(stream.last for stream in streams)
    assert peak < FRONT_LIMIT_BYTES


def mixed_request(daemon: Daemon, index: int) -> None:
    text = f"Request number {index} asks about the weather."
    messages = [{"role": "user", "content": text}]
    match index % 5:
        case 0:
            daemon.chat(messages, max_tokens=4, n=2, stop=["xyz"], logprobs=True, top_logprobs=3)
        case 1:
            daemon.complete([text, text[:9]], max_tokens=3, echo=True, logprobs=2, logit_bias={"9": 1})
        case 2:
            assert list(daemon.stream("/v1/chat/completions", messages=messages, max_tokens=4, presence_penalty=1))
        case 3:
            with daemon.stream("/v1/completions", prompt=text, max_tokens=40, ignore_eos=True) as abandoned:
                next(abandoned)
        case _:
            daemon.post("/v1/completions", {"model": daemon.model_name, "prompt": text, "top_p": 7}).error(400)


@pytest.mark.parametrize("world", [pytest.param(1, marks=[pytest.mark.gpu, pytest.mark.gpu_only]), 2])
def test_memory_stays_flat_over_10000_requests(world: int, serve: Serve, backend: str, tmp_path: Path) -> None:
    """Under the sanitizers, where resident memory says nothing, their leak check at exit judges a shorter run. On a GPU
    it has no drafts, since their CUDA graphs are captured as their shapes come up, until a bounded cache is full."""
    settings = {"scheduler.kv_cache_mb": 2, "scheduler.max_sequences": 64, "scheduler.max_batch_tokens": BATCH_TOKENS}
    settings |= {"scheduler.speculation": "auto" if backend == "cpu" else "off"}
    daemon = serve(write_checkpoint(tmp_path, "llama", LIGHT_MODEL), settings, world=world)
    processes = [psutil.Process(daemon.pid), *daemon.ranks()]
    descriptors = processes[0].num_fds()

    def resident_after(requests: int) -> list[int]:
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda index: mixed_request(daemon, index), range(requests)))
        wait_until(lambda: not any(map(daemon.status().get, ("running", "waiting"))), "every request to end")
        wait_until(lambda: processes[0].num_fds() <= descriptors, "every connection to close")
        return [process.memory_info().rss for process in processes]

    # A CPU rank's cache and buffers become resident when first used, and so does the GPU library's code for a shape.
    daemon.complete([[token] * (context_of(daemon) - 1) for token in (7, 8, 9, 10)], max_tokens=1)
    for rows in range(1, BATCH_TOKENS + 1):
        daemon.complete([7] * rows, max_tokens=1, echo=rows <= BATCH_TOKENS // 2, logprobs=0, cache_salt=str(rows))
    before = resident_after(1000)
    if not is_sanitized():
        growth = [late - early for early, late in zip(before, resident_after(10000), strict=True)]
        print(f"growth of the front and each rank, in bytes: {growth}")
        assert max(growth) < FLAT_BYTES
