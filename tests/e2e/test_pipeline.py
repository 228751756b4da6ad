"""Pipeline stages: they change no bit of an answer, hold only their own share, stay busy, and stop in order."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import TINY, Config, make_config, write_checkpoint
from tests.support.daemon import Daemon, Json, Settings, wait_until
from tests.support.layouts import Layout
from tests.support.load import run_streams
from tests.support.oracle import random_prompts
from tests.support.stand_in import StandIn

Serve = Callable[..., Daemon]

SHAPE: Config = {"num_hidden_layers": 5, "max_position_embeddings": 32768}
EXACT = {"ignore_eos": True, "return_token_ids": True, "logprobs": 2, "seed": 1}
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 30_000, "ignore_eos": True}
FEW_TOKENS = {"logit_bias": {"300": 100, "301": 100}}  # so that drafts both hit and miss
STAGES = 4
STEP_MS = 20


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("pipeline"), "llama", SHAPE)


def start(serve: Serve, model: Path, layout: Layout, settings: Settings | None = None) -> Daemon:
    return serve(model, {**layout.settings, **(settings or {})}, world=layout.ranks)


def varied_choices(daemon: Daemon) -> list[Json]:
    prompts = random_prompts((1, 20, 33, 70, 130), TINY["vocab_size"])
    requests = [
        {"temperature": 0, "echo": True},
        {"temperature": 0.9, "top_p": 0.9, "n": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"temperature": 0, "model": "a", "max_tokens": 40, **FEW_TOKENS},
        {"temperature": 1, "model": "b", "min_tokens": 3},
    ]
    return [daemon.complete(prompts, **EXACT | {"max_tokens": 8} | fields)["choices"] for fields in requests]


@pytest.mark.parametrize(
    ("layout", "precision"),
    [(Layout(1, 5), "none"), (Layout(2, 3), "none"), (Layout(3, 2), "none"), (Layout(2, 2), "fp8")],
    ids=str,
)
def test_stages_change_no_bit(layout: Layout, precision: str, model: Path, serve: Serve, tmp_path: Path) -> None:
    """One adapter has nothing on the earlier stages."""
    config = make_config("llama", SHAPE)
    settings = {
        "model.quantization": precision,
        "adapter.a.path": write_adapter(tmp_path / "a", config),
        "adapter.b.path": write_adapter(tmp_path / "b", config, {"layers_to_transform": [4]}, seed=1),
    }
    whole = start(serve, model, Layout(layout.tensor, 1), settings)
    pipelined = start(serve, model, layout, settings | {"scheduler.speculation": "ngram"})
    assert varied_choices(pipelined) == varied_choices(whole)
    counts = pipelined.status()
    assert counts["drafted_tokens"] > counts["accepted_tokens"] > 0
    assert counts["prefix_cache_hits"] > 0


def test_preemption_and_cancellation_harm_no_other_request(model: Path, serve: Serve) -> None:
    prompts = random_prompts([20] * 8, TINY["vocab_size"])
    fields = EXACT | {"max_tokens": 60, "presence_penalty": 1}
    expected = serve(model).complete(prompts, **fields)["choices"]
    daemon = start(serve, model, Layout(1, 3), {"scheduler.kv_cache_mb": 1})
    with daemon.stream("/v1/completions", prompt=[5], max_tokens=400, ignore_eos=True) as dropped:
        next(dropped)
    assert daemon.complete(prompts, **fields)["choices"] == expected
    assert daemon.status()["preemptions"] > 0
    wait_until(lambda: daemon.status()["kv_pages_used"] == 0, "every page to come back")


@pytest.mark.parametrize("tied", [False, True])
def test_a_stage_holds_only_its_own_share(tied: bool, serve: Serve, tmp_path: Path) -> None:
    model = write_checkpoint(tmp_path, "llama", SHAPE | {"tie_word_embeddings": tied})
    small = {"scheduler.max_sequences": 1, "model.max_context": 64}
    (whole,) = serve(model, small).status()["ranks"]
    ranks = start(serve, model, Layout(1, 3), small).status()["ranks"]
    stages = [(rank["pipeline_stage"], rank["first_layer"], rank["layer_count"]) for rank in ranks]
    assert stages == [(0, 0, 2), (1, 2, 2), (2, 4, 1)]
    table_bytes = ranks[0]["weight_bytes"] - ranks[1]["weight_bytes"]
    assert table_bytes == pytest.approx(2 * TINY["vocab_size"] * TINY["hidden_size"], rel=0.1)
    assert sum(rank["weight_bytes"] for rank in ranks) == whole["weight_bytes"] + tied * table_bytes
    assert [rank["kv_bytes"] for rank in ranks] == [whole["kv_bytes"] // 5 * count for count in (2, 2, 1)]
    assert ranks[1]["buffer_bytes"] < ranks[2]["buffer_bytes"] == whole["buffer_bytes"]


def test_more_stages_than_layers_are_refused(model: Path) -> None:
    log = Daemon(model, Layout(1, 6).settings).refusal()
    assert "world.pipeline_parallel is 6, but the model has only 5 layers" in log


def test_it_stops_in_order_while_every_stage_works(model: Path, serve: Serve) -> None:
    daemon = start(serve, model, Layout(2, 3))
    with daemon.stream("/v1/completions", **ENDLESS | {"n": 6}) as stream:
        next(stream)
        daemon.stop()
    assert "while stopping" not in daemon.log()
    assert "has not exited" not in daemon.log()


# On a stand-in for the GPUs, whose steps take a set time.


@pytest.fixture
def gpus(stand_in_program: Path, model: Path, tmp_path: Path) -> StandIn:
    return StandIn(stand_in_program, model, tmp_path)


def start_stages(gpus: StandIn, settings: Settings | None = None, mps: bool = False) -> Daemon:
    return gpus.start({**Layout(1, STAGES).settings, **(settings or {})}, world=STAGES, step_ms=STEP_MS, mps=mps)


@pytest.mark.parametrize(
    ("streams", "prompt_tokens", "max_tokens"), [(8, 1, 12), (1, 48 * 64, 1)], ids=["decodes", "one long prompt"]
)
def test_every_stage_stays_busy(streams: int, prompt_tokens: int, max_tokens: int, gpus: StandIn) -> None:
    """With one step in flight a stage would work a quarter of the time, and with two, half."""
    with start_stages(gpus, {"scheduler.max_batch_tokens": 64 * STAGES}) as daemon:
        prompts = random_prompts([prompt_tokens] * streams, TINY["vocab_size"])
        run_streams(daemon, [{"prompt": prompt, "max_tokens": max_tokens} for prompt in prompts], streams)
    for counts in map(gpus.counts, range(STAGES)):
        busy_us = counts["submitted"] * STEP_MS * 1000
        share = busy_us / (busy_us + counts["idle_us"])
        print(f"{counts['submitted']} steps, busy {share:.1%} of the time")
        assert counts["submitted"] <= 48 + 2 * STAGES
        assert share > 0.7


@pytest.mark.parametrize("slow_stage", [1, STAGES - 1])
def test_no_stage_leaves_before_the_last_is_done(slow_stage: int, gpus: StandIn) -> None:
    with start_stages(gpus, mps=True) as daemon, daemon.stream("/v1/completions", **ENDLESS | {"n": 8}) as stream:
        next(stream)
        gpus.hold("step", slow_stage)
        gpus.wait_until_held(slow_stage)
        daemon.process.send_signal(signal.SIGTERM)
        time.sleep(0.3)
        living = len(daemon.ranks())
        gpus.release("step", slow_stage)
        assert daemon.wait() == 0
    assert living == STAGES
    assert len({gpus.counts(rank)[key] for rank in range(STAGES) for key in ("submitted", "collected")}) == 1


def test_the_watchdog_sees_a_stuck_stage_behind_an_idle_one(gpus: StandIn) -> None:
    daemon = start_stages(gpus, {"world.step_timeout_seconds": 1, "world.max_restarts": 0}).ready()
    gpus.hold("step", 2)
    with contextlib.closing(daemon.send("POST", "/v1/completions", {"model": daemon.model_name, **ENDLESS})):
        assert daemon.wait(15) != 0
    assert "the world is stuck" in daemon.log()
    assert "rank 1 (cuda:1, idle, 1 steps done), rank 2 (cuda:2, running a step, 0 steps done)" in daemon.log()
