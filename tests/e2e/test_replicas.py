"""Several replicas behind one front: where requests go, and what becomes of them when a replica fails."""

from __future__ import annotations

import os
import random
import signal
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.daemon import LONG, Daemon, Json, Settings, wait_until
from tests.support.faults import Listener, Listeners, expect_undisturbed, kill
from tests.support.replicas import of_replicas
from tests.support.stand_in import POISON, StandIn

MODEL = {"max_position_embeddings": 32_768, "num_hidden_layers": 2}
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 30_000, "ignore_eos": True, "logprobs": 2}
SHORT = ENDLESS | {"max_tokens": 9}
PAGE = 32


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("replicas") / "model", overrides=MODEL)


@pytest.fixture
def gpus(stand_in_program: Path, model: Path, tmp_path: Path) -> StandIn:
    return StandIn(stand_in_program, model, tmp_path)


def replicated(count: int, more: Settings | None = None) -> Settings:
    return {"world.replicas": count, "scheduler.kv_cache_mb": 64, "scheduler.speculation": "off", **(more or {})}


def start(gpus: StandIn, count: int, more: Settings | None = None) -> Daemon:
    return gpus.start(replicated(count, {"world.devices": ",".join(("01" * count)[:count]), **(more or {})}), world=1)


def wait_for_states(daemon: Daemon, *states: str) -> None:
    wait_until(lambda: of_replicas(daemon, "state") == list(states), f"the replicas to be {states}")


def endless(count: int) -> list[Json]:
    return [ENDLESS | {"seed": seed} for seed in range(count)]


def cached_tokens(daemon: Daemon, prompt: list[int], **fields: object) -> int:
    return daemon.complete(prompt, max_tokens=1, **fields)["usage"]["prompt_tokens_details"]["cached_tokens"]


# Routing.


def test_requests_follow_their_prefix_and_their_adapter(
    serve: Callable[..., Daemon], model: Path, tmp_path: Path
) -> None:
    names = ["a", "b", "c"]
    for seed, name in enumerate(names):
        write_adapter(tmp_path / name, make_config("llama", MODEL), seed=seed)
    daemon = serve(model, replicated(3, {f"adapter.{name}.path": tmp_path / name for name in names}))
    chance = random.Random(0)
    prompts = [[chance.randrange(20, 500) for _ in range(4 * PAGE + 1)] for _ in range(6)]
    assert [cached_tokens(daemon, prompt) for prompt in prompts] == [0] * 6
    assert all(of_replicas(daemon, "steps"))
    chance.shuffle(prompts)
    assert [cached_tokens(daemon, prompt) for prompt in prompts] == [4 * PAGE] * 6

    for name in chance.choices(names, k=20):
        daemon.complete([5, chance.randrange(20, 500)], model=name, max_tokens=2)
    assert daemon.status()["adapter_placements"] == len(names)


def test_load_is_spread_but_the_choices_of_a_prompt_stay_together(gpus: StandIn) -> None:
    with start(gpus, 2) as daemon:
        with Listeners(daemon, [ENDLESS | {"n": 12}]) as streams:
            streams.wait_for_tokens()
            assert sorted(of_replicas(daemon, "running")) == [0, 12]
        wait_until(lambda: daemon.status()["running"] == 0, "the choices to be cancelled")
        with Listeners(daemon, endless(12)) as streams:
            streams.wait_for_tokens()
            assert of_replicas(daemon, "running") == [6, 6]


def test_a_replica_that_falls_idle_takes_over_from_the_other_ones_queue(gpus: StandIn) -> None:
    with start(gpus, 2, {"scheduler.max_sequences": 2}) as daemon:
        # Each replica gets every other one, so the first is left with four that never end.
        kinds = [ENDLESS, ENDLESS | {"max_tokens": 200}] * 4
        listeners = [Listener(daemon, kind) for kind in kinds]
        assert [listener.read().fewest_tokens() for listener in listeners[1::2]] == [200] * 4
        wait_until(lambda: of_replicas(daemon, "running") == [2, 2], "all four to run")
        assert daemon.status()["waiting"] == 0
        for listener in listeners:
            listener.stream.close()


# Failover.


@pytest.mark.parametrize("world", [1, 2])
def test_streams_go_on_as_if_undisturbed_on_other_replicas(model: Path, world: int) -> None:
    requests = [*endless(5), ENDLESS | {"n": 2, "seed": 9, "presence_penalty": 0.5, "echo": True}]
    with Daemon(model, replicated(3), world=world) as daemon:
        with Listeners(daemon, requests) as streams:
            for replica in range(3):
                streams.wait_for_tokens()
                generation = kill(daemon, replica * world + replica % world)
                wait_until(lambda goal=generation: daemon.status()["generation"] == goal, "the restart")
                wait_for_states(daemon, "ready", "ready", "ready")
            streams.wait_for_tokens()
        assert of_replicas(daemon, "recoveries") == [1, 1, 1] and daemon.status()["failovers"] >= 7
        assert [rank["replica"] for rank in daemon.status()["ranks"]] == [0] * world + [1] * world + [2] * world
        expect_undisturbed(daemon, streams.all)


def test_nobody_waits_for_the_restart_while_another_replica_serves(gpus: StandIn) -> None:
    with start(gpus, 2) as daemon, Listeners(daemon, endless(4)) as streams:
        streams.wait_for_tokens()
        for rank in (0, 1):
            gpus.hold("open", rank)
        kill(daemon, 0)
        wait_for_states(daemon, "recovering", "ready")
        streams.wait_for_tokens()
        assert Listener(daemon, SHORT).read().fewest_tokens() == 9
        assert (daemon.get("/health").status, daemon.status()["state"]) == (200, "ready")

        kill(daemon, 1)
        wait_for_states(daemon, "recovering", "recovering")
        assert (daemon.get("/health").status, daemon.status()["state"]) == (503, "recovering")
        for rank in (0, 1):
            gpus.release("open", rank)
        streams.wait_for_tokens()


def test_a_replica_does_not_show_as_ready_while_the_cause_of_its_fault_is_sought(gpus: StandIn) -> None:
    with start(gpus, 2) as daemon, Listeners(daemon, endless(2)) as streams:
        streams.wait_for_tokens()
        for rank in (0, 1):
            gpus.hold("open", rank)
        gpus.fail("step", 0)
        now = wait_until(lambda: (status := daemon.status())["failovers"] and status, "a stream to move")
        assert now["replicas"][0]["state"] == "recovering"
        for rank in (0, 1):
            gpus.release("open", rank)


@pytest.mark.skipif(not LONG, reason="waits for 5 s; LOCKSTEP_LONG=1 runs it")
def test_streams_leave_a_frozen_replica_before_it_is_declared_dead(gpus: StandIn) -> None:
    with start(gpus, 2, {"world.step_timeout_seconds": 600}) as daemon, Listeners(daemon, endless(4)) as streams:
        streams.wait_for_tokens()
        frozen = daemon.status()["ranks"][0]["pid"]
        os.kill(frozen, signal.SIGSTOP)
        wait_until(lambda: of_replicas(daemon, "running")[1] == 4, "the streams to move")
        streams.wait_for_tokens()
        assert daemon.get("/health").status == 200
        os.kill(frozen, signal.SIGCONT)
        wait_until(lambda: of_replicas(daemon, "running") == [0, 4], "the first replica to drop them")
        assert daemon.status()["generation"] == 1


def test_a_replica_that_cannot_restart_is_left_out_and_the_last_one_ends_the_daemon(gpus: StandIn) -> None:
    daemon = start(gpus, 2, {"world.max_restarts": 2}).ready()
    stream = Listener(daemon, ENDLESS)
    for rank in (0, 1):
        gpus.fail("open", rank)
    kill(daemon, 0)
    daemon.wait_for_log("replica 0 is left out until the next update or /wake_up: gave up after 2 restarts")
    wait_for_states(daemon, "failed", "ready")
    assert daemon.get("/health").status == 200
    wait_until(lambda: of_replicas(daemon, "running") == [0, 1], "the stream to run on the other")

    kill(daemon, 1)
    assert stream.read().error and stream.error["code"] == "rank_failed"
    assert daemon.wait() == 1
    assert "gave up after 2 restarts" in daemon.log().splitlines()[-1]


def test_a_replica_that_was_left_out_comes_back_on_a_wake_up(gpus: StandIn) -> None:
    with start(gpus, 2, {"world.max_restarts": 0}) as daemon:
        kill(daemon, 1)
        wait_for_states(daemon, "ready", "failed")
        assert "was killed by signal 9" in daemon.status()["replicas"][1]["error"]
        assert daemon.post("/wake_up", {}).status == 200
        wait_for_states(daemon, "ready", "ready")
        with Listeners(daemon, endless(2)) as streams:
            streams.wait_for_tokens()
            assert of_replicas(daemon, "running") == [1, 1]


@pytest.mark.parametrize(("count", "restarts"), [(2, 10), (4, 10), (3, 0)])
def test_a_request_that_kills_ranks_fails_alone_and_spares_some_replicas(
    gpus: StandIn, count: int, restarts: int
) -> None:
    for rank in range(count):
        gpus.fail("poison", rank)
    with start(gpus, count, {"world.max_restarts": restarts}) as daemon, Listeners(daemon, endless(2 * count)) as old:
        old.wait_for_tokens()
        pids = [rank["pid"] for rank in daemon.status()["ranks"]]
        culprit = Listener(daemon, SHORT | {"prompt": [5, POISON, 7], "n": 2})
        assert culprit.read().error and culprit.error["code"] == "request_causes_faults"
        old.wait_for_tokens()
        spared = [pid for pid in pids if pid in [rank.pid for rank in daemon.ranks()]]
        assert len(spared) >= max(count - 2, 1)
