"""An adapter's way to the ranks, on a stand-in for the GPU whose copies can be slowed, held up or failed."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.fixtures.adapters import write_large_adapters
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.daemon import Daemon, Reply, wait_until
from tests.support.stand_in import StandIn, install

MODEL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 2}
PROMPT = [5, 6, 7]
STEP_TIMEOUT_SECONDS = 2
POOL_FOR_ONE_MB = 32


@pytest.fixture(scope="module")
def files(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The adapters are far larger than a socket's buffer, and each is copied to the device in several pieces."""
    folder = tmp_path_factory.mktemp("transfer")
    install(folder)
    write_checkpoint(folder / "model", overrides=MODEL)
    write_large_adapters([folder / "adapters" / name for name in "ab"], make_config("llama", MODEL), {"r": 384})
    return folder


@pytest.fixture
def gpus(files: Path, tmp_path: Path) -> StandIn:
    return StandIn(files / "lockstepd", files / "model", tmp_path)


@pytest.fixture
def pool() -> Iterator[ThreadPoolExecutor]:
    executor = ThreadPoolExecutor()
    yield executor
    executor.shutdown(wait=False)


def start(gpus: StandIn, pool_mb: int = 2 * POOL_FOR_ONE_MB, step_timeout: int = 60, upload_ms: int = 0) -> Daemon:
    settings = {
        "lora.directory": gpus.model.parent / "adapters",
        "lora.max_rank": 512,
        "lora.memory_mb": pool_mb,
        "scheduler.max_batch_tokens": 64,
        "world.step_timeout_seconds": step_timeout,
        "world.max_restarts": 0,
    }
    return gpus.start(settings, upload_ms=upload_ms).ready()


def use(daemon: Daemon, name: str) -> Reply:
    return daemon.post("/v1/completions", {"model": name, "prompt": PROMPT, "max_tokens": 1})


def hold_upload(gpus: StandIn, daemon: Daemon, pool: ThreadPoolExecutor) -> list[Future[Reply]]:
    """Leaves rank 1 in the middle of placing one adapter, with the next one filling its socket."""
    gpus.hold("upload", 1)
    replies = [pool.submit(use, daemon, name) for name in "ab"]
    gpus.wait_until_held(1)
    wait_until(lambda: daemon.status()["waiting"] == 2, "both requests to wait")
    return replies


def last_words(daemon: Daemon, replies: list[Future[Reply]]) -> str:
    assert {reply.result().error(503)["code"] for reply in replies} == {"rank_failed"}
    assert daemon.wait() == 1
    return daemon.log().splitlines()[-1]


def test_others_are_served_until_the_last_rank_has_the_adapter(gpus: StandIn, pool: ThreadPoolExecutor) -> None:
    with start(gpus) as daemon:
        replies = hold_upload(gpus, daemon, pool)
        assert daemon.complete(PROMPT, max_tokens=50)["usage"]["completion_tokens"] == 50
        assert not any(reply.done() for reply in replies) and daemon.status()["adapter_placements"] == 0
        gpus.release("upload", 1)
        assert [reply.result().ok()["model"] for reply in replies] == ["a", "b"]
        use(daemon, "a").ok()
        assert daemon.status()["adapter_placements"] == 2


def test_a_rank_overwrites_no_adapter_that_its_own_step_still_reads(gpus: StandIn, pool: ThreadPoolExecutor) -> None:
    with start(gpus, POOL_FOR_ONE_MB) as daemon:
        gpus.hold("collect", 1)
        use(daemon, "a").ok()
        gpus.fail("upload", 1)
        gpus.hold("upload", 0)
        reply = pool.submit(use, daemon, "b")
        gpus.wait_until_held(0)
        time.sleep(0.5)
        (gpus.folder / "fail-upload-1").unlink()
        gpus.release("upload", 0)
        gpus.release("collect", 1)
        reply.result().ok()


def test_a_slow_transfer_is_not_a_stuck_rank(gpus: StandIn) -> None:
    with start(gpus, step_timeout=STEP_TIMEOUT_SECONDS, upload_ms=500) as daemon:
        began = time.monotonic()
        use(daemon, "a").ok()
        assert time.monotonic() - began > STEP_TIMEOUT_SECONDS


def test_a_stuck_transfer_is_noticed_although_steps_go_on(gpus: StandIn, pool: ThreadPoolExecutor) -> None:
    daemon = start(gpus, step_timeout=STEP_TIMEOUT_SECONDS)
    replies = hold_upload(gpus, daemon, pool)
    with contextlib.suppress(ConnectionError):  # it may end between two requests
        while use(daemon, daemon.model_name).status == 200 and not replies[0].done():
            pass
    words = last_words(daemon, replies)
    assert "rank 1 (cuda:1" in words and "placing an adapter got no further for 2 s" in words


def test_a_failed_copy_ends_the_requests_with_the_cause(gpus: StandIn, pool: ThreadPoolExecutor) -> None:
    daemon = start(gpus)
    replies = hold_upload(gpus, daemon, pool)
    gpus.fail("upload", 1)
    gpus.release("upload", 1)
    words = last_words(daemon, replies)
    assert "rank 1 (cuda:1" in words and "placing an adapter: the copy has failed" in words


def test_a_rank_that_dies_during_a_transfer_is_the_cause(gpus: StandIn, pool: ThreadPoolExecutor) -> None:
    daemon = start(gpus)
    replies = hold_upload(gpus, daemon, pool)
    psutil.Process(daemon.status()["ranks"][1]["pid"]).kill()
    words = last_words(daemon, replies)
    assert "rank 1 (cuda:1" in words and "killed by signal 9" in words


def test_a_stop_during_a_transfer_is_orderly(gpus: StandIn, pool: ThreadPoolExecutor) -> None:
    daemon = start(gpus)
    replies = hold_upload(gpus, daemon, pool)
    daemon.process.send_signal(signal.SIGTERM)
    assert {reply.result().error(503)["code"] for reply in replies} == {"shutting_down"}
    gpus.release("upload", 1)
    assert daemon.wait() == 0
    assert gpus.counts(0) == gpus.counts(1)
