"""Far more adapters than the pool holds, used at random while they are loaded, replaced and unloaded."""

from __future__ import annotations

import random
import statistics
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support import gpu
from tests.support.adapters import MARGIN, Served, check_all, judge, load_adapter, times_the_tolerance
from tests.support.daemon import LONG, Daemon, is_sanitized, wait_until
from tests.support.oracle import Oracle, ask, random_prompts

MIB = 1 << 20
ADAPTERS = 1000 if LONG else 96
NAMES = [f"adapter-{index}" for index in range(ADAPTERS)]
POOL_HOLDS = 32
# For that many of the mean size, on the backend's world.
WORLD = {"cpu": 2, "cuda": 1}
POOL_MB = {"cpu": 3, "cuda": 2}
# More than the pool holds, so that some must wait for room.
CLIENTS = 40
TURNS = 400 if LONG else 12
FLAT_BYTES = 2 * MIB
SETTINGS = {"scheduler.kv_cache_mb": 4, "scheduler.max_sequences": 48, "scheduler.max_batch_tokens": 128}

MODEL = {"num_hidden_layers": 1, "intermediate_size": 192}
CONFIG = make_config("llama", MODEL)
# Of several sizes, so that the pool's free room comes in pieces.
KINDS = ({"r": 8}, {"r": 16}, {"r": 24}, {"r": 24, "target_modules": ["v_proj", "o_proj", "down_proj"]})
# All share it, and it is longer than a page: a hit in the prefix cache under the wrong adapter changes the answer.
(PROMPT,) = random_prompts([36], CONFIG["vocab_size"])
OUTPUT_TOKENS = 4


def unload(daemon: Daemon, name: str) -> int:
    return daemon.post("/v1/unload_lora_adapter", {"lora_name": name}).status


def ask_through(daemon: Daemon, model: str | None, adapter: str | None) -> Served:
    return adapter, ask(daemon, PROMPT, OUTPUT_TOKENS, echo=False, model=model)


def take_turns(daemon: Daemon, seed: int) -> list[Served]:
    """One client. It loads adapters under a name of its own, so it knows which version must answer."""
    chance, own_name, served = random.Random(seed), f"client-{seed}", []

    for _ in range(TURNS):
        name, other = chance.sample(NAMES, 2)
        match chance.randrange(8):
            case 0:
                served.append(ask_through(daemon, None, None))
            case 1:
                # Others may be using it, or have unloaded it. Its next use loads it again.
                assert unload(daemon, name) in (200, 404)
            case 2:
                load_adapter(daemon, own_name, name)
                served.append(ask_through(daemon, own_name, name))
                load_adapter(daemon, own_name, other, in_place=True)
                served.append(ask_through(daemon, own_name, other))
                assert unload(daemon, own_name) == 200
                daemon.post("/v1/completions", {"model": own_name, "prompt": PROMPT}).error(404)
            case 3:
                # It hangs up at any stage: while the adapter is read, waits for room, is placed, or runs.
                connection = daemon.send("POST", "/v1/completions", {"model": name, "prompt": PROMPT})
                served.append(ask_through(daemon, other, other))
                connection.close()
            case _:
                served.append(ask_through(daemon, name, name))
    return served


def storm(daemon: Daemon, first_seed: int) -> list[Served]:
    """Ends by using every adapter."""
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = pool.map(lambda seed: take_turns(daemon, seed), range(first_seed, first_seed + CLIENTS))
        served = [answer for client in clients for answer in client]
        served += pool.map(lambda name: ask_through(daemon, name, name), NAMES)
    wait_until(lambda: not any(map(daemon.status().get, ("running", "waiting"))), "every request to end")
    return served


@pytest.mark.timeout(1200 if LONG else 300)
@pytest.mark.gpu
def test_many_adapters_through_a_small_pool(serve: Callable[..., Daemon], backend: str, tmp_path: Path) -> None:
    oracle, directory = Oracle(write_checkpoint(tmp_path / "model", "llama", MODEL)), tmp_path / "adapters"
    for index, name in enumerate(NAMES):
        write_adapter(directory / name, CONFIG, KINDS[index % len(KINDS)], dtype="bf16", seed=index)
    settings = SETTINGS | {"lora.directory": directory, "lora.memory_mb": POOL_MB[backend]}
    # With a heap for each reading thread, the front wanders up and down by 7 MiB, which would hide a small leak.
    daemon = serve(oracle.model, settings, world=WORLD[backend], env={"MALLOC_ARENA_MAX": "1"})
    processes = [psutil.Process(daemon.pid), *daemon.ranks()]

    def memory() -> tuple[list[int], int | None]:
        device_mib = gpu.used_mib([rank.pid for rank in processes[1:]]) if backend == "cuda" else 0
        return [process.memory_info().rss for process in processes], device_mib

    for name in NAMES[: len(KINDS)]:
        load_adapter(daemon, name, name)
    status = daemon.status()
    holds = status["ranks"][0]["adapter_bytes"] / statistics.mean(each["pool_bytes"] for each in status["adapters"])
    assert POOL_HOLDS - 4 < holds < POOL_HOLDS + 1

    # A GPU loads a kernel when a step of its size first comes.
    for prompt in random_prompts(range(1, SETTINGS["scheduler.max_batch_tokens"] + 1), CONFIG["vocab_size"], seed=1):
        ask(daemon, prompt, 1, model=NAMES[0])
    served = storm(daemon, 0)
    host_before, device_before = memory()
    served += storm(daemon, CLIENTS)
    host_after, device_after = memory()
    status = daemon.status()
    print(f"the pool holds {holds:.1f}; {status['adapter_reads']} reads, {status['adapter_placements']} placements")
    assert status["adapter_placements"] > 2 * ADAPTERS
    for adapter in status["adapters"]:
        assert unload(daemon, adapter["name"]) == 200
    wait_until(lambda: daemon.status()["adapter_host_bytes"] == 0, "the front to free every adapter")
    daemon.stop()

    growth = [late - early for early, late in zip(host_before, host_after, strict=True)]
    print(f"{len(served)} answers; the front and each rank grew by {growth} bytes")
    assert is_sanitized() or max(growth) < FLAT_BYTES
    if device_before is None or device_after is None:
        warnings.warn("device memory was not measured: run this test without -n", stacklevel=1)
    elif backend == "cuda":
        print(f"device memory went from {device_before} to {device_after} MiB")
        assert device_after <= device_before

    # The bounds on the worst error and on each greedy token hold every single answer to PEFT's.
    mistaken = [(NAMES[0], answer) for name, answer in served if name in NAMES[1:9]]
    comparisons = judge(oracle, directory, {"served": served, "mistaken": mistaken})
    assert times_the_tolerance(comparisons.pop("mistaken")) >= MARGIN
    check_all(comparisons, backend)
