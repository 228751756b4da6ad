"""The processes: how they start and meet, that each fault is noticed and named, and how they end.

Signals go to ranks on the CPU. Where a rank must stall or fail at a chosen place, a stand-in takes the GPU's place.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.fixtures.checkpoints import write_checkpoint
from tests.support.daemon import Daemon, Stream, is_running, run_lockstepd, wait_until
from tests.support.load import run_streams
from tests.support.rendezvous import PROTOCOL_VERSION, Caller, frame, hello
from tests.support.stand_in import StandIn

PROMPT = [5, 6, 7]
ENDLESS = {"prompt": PROMPT, "max_tokens": 30_000, "ignore_eos": True}
ROOMY = {"scheduler.kv_cache_mb": 256}
STEP_TIMEOUT = {"world.step_timeout_seconds": 2}
NO_RESTART = {"world.max_restarts": 0}
SLACK_SECONDS = 4  # beyond a deadline, for a loaded machine
SECRET = "a secret for the tests"


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("world"), overrides={"max_position_embeddings": 32_768})


@pytest.fixture
def gpus(stand_in_program: Path, model: Path, tmp_path: Path) -> StandIn:
    return StandIn(stand_in_program, model, tmp_path)


@pytest.fixture
def secret_file(tmp_path: Path) -> dict[str, Path]:
    (tmp_path / "secret").write_bytes(f"\ufeff{SECRET}\r\n".encode())
    return {"world.secret_file": tmp_path / "secret"}


def rank_pid(daemon: Daemon, rank: int) -> int:
    return daemon.status()["ranks"][rank]["pid"]


@contextlib.contextmanager
def requests_that_must_fail(daemon: Daemon, within_seconds: float) -> Iterator[None]:
    """Two streams and a plain request are running when the block starts. Each must then end with an error."""
    streams = [daemon.stream("/v1/completions", **ENDLESS) for _ in range(2)]
    plain = daemon.send("POST", "/v1/completions", {"model": daemon.model_name, **ENDLESS})
    for stream in streams:
        next(stream)
    wait_until(lambda: daemon.status()["running"] == 3, "the requests to run")
    with ThreadPoolExecutor() as pool, contextlib.closing(plain):
        readers = [pool.submit(list, stream) for stream in streams]
        try:
            yield
            for reader in readers:
                *tokens, last = reader.result(within_seconds + SLACK_SECONDS)
                assert last["error"]["message"]
                assert not any(event["choices"][0]["finish_reason"] for event in tokens)
            assert plain.getresponse().status in (500, 503)
        except BaseException:
            daemon.discard()
            raise


def failure(daemon: Daemon, within_seconds: float = 0) -> str:
    """The last words of a daemon that must exit with an error."""
    assert daemon.wait(within_seconds + SLACK_SECONDS) == 1, daemon.log()
    return daemon.log().splitlines()[-1]


def running_stream(daemon: Daemon) -> Stream:
    stream = daemon.stream("/v1/completions", **ENDLESS)
    next(stream)
    return stream


# Starting.


def test_worlds_of_one_to_four_ranks_give_the_same_tokens(serve: Callable[..., Daemon], model: Path) -> None:
    answers = []
    for world in (1, 2, 3, 4):
        daemon = serve(model, ROOMY, world=world)
        status = daemon.status()
        assert (status["state"], status["generation"]) == ("ready", 1)
        assert [(rank["rank"], rank["device"]) for rank in status["ranks"]] == [(n, "cpu") for n in range(world)]
        names = {rank.pid: rank.name() for rank in daemon.ranks()}
        assert names == {rank["pid"]: f"lockstep-rank{rank['rank']}" for rank in status["ranks"]}
        reply = daemon.complete(PROMPT, max_tokens=12, temperature=0, ignore_eos=True, return_token_ids=True)
        answers.append(reply["choices"][0]["token_ids"])
        daemon.stop()
        assert "warning" not in daemon.log().lower()
    assert len(answers[0]) == 12
    assert answers == [answers[0]] * 4


def test_each_visible_gpu_gets_a_rank_and_the_front_loads_no_backend(gpus: StandIn) -> None:
    with gpus.start({"world.backend": "auto", "world.tensor_parallel": None}) as daemon:
        assert [rank["device"] for rank in daemon.status()["ranks"]] == ["cuda:0", "cuda:1"]
        assert "liblockstep-cuda" not in Path(f"/proc/{daemon.pid}/maps").read_text()
        for rank in daemon.ranks():
            assert rank.environ()["NCCL_SOCKET_IFNAME"] == os.environ.get("NCCL_SOCKET_IFNAME", "=lo")


def test_a_taken_rendezvous_port_is_named(model: Path) -> None:
    with Daemon(model, ROOMY) as holder:
        log = Daemon(model, {"world.rendezvous": f"127.0.0.1:{holder.port}"}).refusal()
    assert f"world.rendezvous: cannot listen on 127.0.0.1, port {holder.port}" in log


def test_a_rank_cannot_be_started_by_hand() -> None:
    done = run_lockstepd("internal-rank", "0")
    assert done.returncode == 1
    assert "only as a child" in done.stderr


def test_strangers_are_turned_away_and_do_not_break_the_start(gpus: StandIn, secret_file: dict[str, Path]) -> None:
    gpus.hold("version", 1)
    daemon = gpus.start(secret_file).listening()
    guesser = Caller(daemon)
    guesser.prove("another secret")
    assert guesser.refusal() == "it has the wrong secret"
    for junk in (b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4096, bytes(4), frame(99), frame(1, b"short"), hello()):
        stray = Caller(daemon)
        stray.socket.sendall(junk)
        stray.expect_to_be_dropped()
    silent = [Caller(daemon) for _ in range(300)]  # more than may wait at once
    silent[0].expect_to_be_dropped()
    assert daemon.get("/health").status == 503

    gpus.release("version", 1)
    with daemon:
        assert daemon.complete(PROMPT, max_tokens=3)["usage"]["completion_tokens"] == 3
    for caller in silent:
        caller.socket.close()
    assert daemon.log().count("turned away a connection") == 20


def test_a_caller_that_does_not_fit_is_told_how_it_differs(gpus: StandIn, secret_file: dict[str, Path]) -> None:
    with gpus.start(secret_file) as daemon:
        for greeting, reason in {
            hello(version=1): f"its protocol version is 1, but the world's is {PROTOCOL_VERSION}",
            hello(incarnation=7): "its generation is 7, but the world's is 1",
            hello(world=4): "its number of ranks is 4, but the world's is 2",
            hello(cuda=False): "its backend is cpu, but the world's is cuda",
            hello(): "it has another checkpoint: its fingerprint is abababababab",
        }.items():
            caller = Caller(daemon)
            caller.prove(SECRET)
            caller.expect_proof()
            caller.socket.sendall(greeting)
            assert reason in caller.refusal()
            daemon.wait_for_log(reason)
        assert daemon.complete(PROMPT, max_tokens=3)["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(
    ("place", "cause"),
    [("version", "its NCCL version is 22810, but the world's is 22809"), ("open", "fallen off the bus")],
)
def test_a_rank_that_cannot_start_gives_the_cause(gpus: StandIn, place: str, cause: str) -> None:
    gpus.fail(place, 1)
    last_words = failure(gpus.start().listening())
    assert "rank 1 (cuda:1" in last_words
    assert cause in last_words


def test_a_stalled_first_collective_gives_the_rank_the_stage_and_remedies(gpus: StandIn) -> None:
    gpus.hold("open", 1)
    last_words = failure(gpus.start({**STEP_TIMEOUT, "world.join_timeout_seconds": 2}).listening(), 2)
    assert "rank 1 (cuda:1, opening the device and making the first collective)" in last_words
    assert "NCCL_P2P_DISABLE=1" in last_words


# Faults while serving. Without restarts, the cause is what the daemon says last.


@pytest.mark.parametrize(("world", "victim"), [(1, 0), (3, 0), (3, 2)])
def test_a_killed_rank_ends_the_requests_and_the_daemon(model: Path, world: int, victim: int) -> None:
    daemon = Daemon(model, ROOMY | NO_RESTART, world=world).ready()
    pid = rank_pid(daemon, victim)
    with requests_that_must_fail(daemon, 0):
        os.kill(pid, signal.SIGKILL)
    last_words = failure(daemon)
    assert f"rank {victim} (cpu, pid {pid}" in last_words
    assert "killed by signal 9" in last_words


@pytest.mark.parametrize("victim", [0, 1])
def test_a_frozen_rank_ends_the_requests_and_the_daemon(model: Path, victim: int) -> None:
    daemon = Daemon(model, ROOMY | STEP_TIMEOUT | NO_RESTART, world=2).ready()
    pid = rank_pid(daemon, victim)
    with requests_that_must_fail(daemon, 2):
        os.kill(pid, signal.SIGSTOP)
    last_words = failure(daemon)
    assert f"rank {victim} (cpu, pid {pid}" in last_words
    assert "is frozen" in last_words


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "is frozen"), (signal.SIGTERM, "signal the front")],
)
def test_a_fault_is_noticed_without_traffic(model: Path, number: int, cause: str) -> None:
    daemon = Daemon(model, ROOMY | STEP_TIMEOUT | NO_RESTART, world=2).ready()
    os.kill(rank_pid(daemon, 1), number)
    assert cause in failure(daemon, 2)


def test_a_stuck_step_ends_the_requests_although_heartbeats_go_on(gpus: StandIn) -> None:
    daemon = gpus.start(STEP_TIMEOUT | NO_RESTART).ready()
    with requests_that_must_fail(daemon, 2):
        gpus.hold("step", 1)
    assert "the world is stuck: no progress for 2 s" in failure(daemon)


def test_a_failed_step_gives_its_own_error(gpus: StandIn) -> None:
    daemon = gpus.start(NO_RESTART).ready()
    with requests_that_must_fail(daemon, 0):
        gpus.fail("step", 1)
    last_words = failure(daemon)
    assert "rank 1 (cuda:1" in last_words
    assert "an illegal memory access" in last_words


def test_idle_busy_or_a_paused_front_is_not_stuck(gpus: StandIn, model: Path) -> None:
    with contextlib.ExitStack() as stack:
        idle, busy, paused = (stack.enter_context(Daemon(model, ROOMY | STEP_TIMEOUT, world=2)) for _ in range(3))
        slow = stack.enter_context(gpus.start(STEP_TIMEOUT, step_ms=600))
        stack.enter_context(running_stream(busy))
        paused.process.send_signal(signal.SIGSTOP)
        try:
            assert slow.complete(PROMPT, max_tokens=5)["usage"]["completion_tokens"] == 5
        finally:
            paused.process.send_signal(signal.SIGCONT)
        for daemon in (idle, busy, paused):
            assert daemon.complete(PROMPT, max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
            assert daemon.get("/health").status == 200
        assert [daemon.status()["generation"] for daemon in (idle, busy, paused, slow)] == [1] * 4


# Ending.


def test_no_rank_outlives_a_killed_front_not_even_a_frozen_one(model: Path) -> None:
    daemon = Daemon(model, ROOMY, world=3).ready()
    with running_stream(daemon):
        frozen = psutil.Process(rank_pid(daemon, 1))
        frozen.suspend()
        wait_until(lambda: frozen.status() == psutil.STATUS_STOPPED, "the rank to stop")
        assert len(daemon.ranks()) == 3
        daemon.process.kill()
        assert daemon.wait(SLACK_SECONDS) == -signal.SIGKILL


@pytest.mark.parametrize("place", ["version", "open"])
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_during_the_start_leaves_no_rank(gpus: StandIn, place: str, number: int, code: int) -> None:
    gpus.hold(place, 1)
    daemon = gpus.start().listening()
    gpus.wait_until_held(1)
    assert len(daemon.ranks()) == 2
    daemon.process.send_signal(number)
    assert daemon.wait(SLACK_SECONDS) == code


@pytest.mark.parametrize(
    ("number", "to_ranks"), [(signal.SIGTERM, False), (signal.SIGTERM, True), (signal.SIGINT, True)]
)
def test_a_stop_during_streams_ends_them_with_an_error(model: Path, number: int, to_ranks: bool) -> None:
    """A service manager may signal every process at once."""
    daemon = Daemon(model, ROOMY, world=3).ready()
    with requests_that_must_fail(daemon, 0):
        for pid in [rank.pid for rank in daemon.ranks() if to_ranks] + [daemon.pid]:
            os.kill(pid, number)
    assert daemon.wait(SLACK_SECONDS) == 0
    assert "while stopping" not in daemon.log()


def test_a_frozen_rank_does_not_hold_up_a_stop(model: Path) -> None:
    daemon = Daemon(model, ROOMY | STEP_TIMEOUT, world=2).ready()
    os.kill(rank_pid(daemon, 0), signal.SIGSTOP)
    daemon.process.terminate()
    assert daemon.wait(2 + SLACK_SECONDS) == 0
    assert "has not exited in time; killing it" in daemon.log()


def expect_ranks_to_wait_and_then_close_in_order(gpus: StandIn, daemon: Daemon, place: str) -> int:
    time.sleep(0.3)
    assert [is_running(rank) for rank in daemon.ranks()] == [True, True]
    gpus.release(place, 1)
    code = daemon.wait()
    first, second = gpus.counts(0), gpus.counts(1)
    assert first["submitted"] == first["collected"] == second["submitted"] == second["collected"]
    return code


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_under_mps_ranks_finish_their_start_and_are_not_killed(gpus: StandIn, number: int, code: int) -> None:
    gpus.hold("open", 1)
    daemon = gpus.start(mps=True).listening()
    gpus.wait_until_held(1)
    daemon.ranks()
    daemon.process.send_signal(number)
    assert expect_ranks_to_wait_and_then_close_in_order(gpus, daemon, "open") == code


def test_under_mps_ranks_that_have_not_met_leave_at_once(gpus: StandIn) -> None:
    gpus.hold("version", 1)
    daemon = gpus.start(mps=True).listening()
    gpus.wait_until_held(1)
    daemon.process.terminate()
    assert daemon.wait(SLACK_SECONDS) == 0


def test_under_mps_ranks_finish_their_steps_after_the_front_is_killed(gpus: StandIn) -> None:
    daemon = gpus.start(mps=True).ready()
    with running_stream(daemon):
        gpus.hold("step", 1)
        gpus.wait_until_held(1)
        daemon.process.kill()
        assert expect_ranks_to_wait_and_then_close_in_order(gpus, daemon, "step") == -signal.SIGKILL


def test_under_mps_stuck_ranks_fail_the_requests_and_are_not_killed(gpus: StandIn) -> None:
    daemon = gpus.start(STEP_TIMEOUT, mps=True).ready()
    with requests_that_must_fail(daemon, 2):
        gpus.hold("step", 1)
    assert expect_ranks_to_wait_and_then_close_in_order(gpus, daemon, "step") == 1


# Speed.


@pytest.mark.parametrize(
    ("streams", "step_ms", "tokens", "speculation"), [(1, 10, 60, "off"), (1, 10, 400, "auto"), (1024, 25, 40, "auto")]
)
def test_the_next_step_is_queued_before_the_device_needs_it(
    gpus: StandIn, streams: int, step_ms: int, tokens: int, speculation: str
) -> None:
    """Without the overlap every step would be late; a loaded machine makes a few so. The stand-in repeats itself, so
    with n-grams a lone stream takes far fewer steps than it has tokens."""
    with gpus.start({"scheduler.speculation": speculation}, step_ms=step_ms) as daemon:
        load = run_streams(daemon, [{"prompt": PROMPT, "max_tokens": tokens}] * streams, streams)
    for rank in (0, 1):
        counts = gpus.counts(rank)
        print(counts)
        assert counts["late_steps"] < counts["submitted"] / 2
    steps = min(tokens, counts["submitted"])
    assert max(len(stream.arrivals) for stream in load.streams) > steps / 4, "tokens were held back and sent together"
