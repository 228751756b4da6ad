"""`lockstepd doctor`: its report on the machine, its table of collectives, and the faults that it finds."""

from __future__ import annotations

import re
import shutil
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import pytest

from tests.support.daemon import (
    LOCKSTEPD,
    LONG,
    Settings,
    run_lockstepd,
    wait_until,
    world_settings,
)
from tests.support.doctor import HEALTHY, ROWS, Doctor, two_nodes
from tests.support.gpu import gpu_name
from tests.support.stand_in import install


def all_ok(rows: Sequence[str] = ROWS) -> list[tuple[str, str]]:
    return [(row, "ok") for row in rows]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return install(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture(scope="module")
def without_cuda(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return Path(shutil.copy(LOCKSTEPD, tmp_path_factory.mktemp("bare")))


@pytest.fixture
def steering(tmp_path: Path) -> dict[str, str]:
    return {"STAND_IN_FOLDER": str(tmp_path)}


@pytest.mark.gpu
def test_two_ranks(backend: str) -> None:
    done = Doctor(world_settings(backend, 2)).ends_with(0)
    print(done.report)
    assert done.results() == all_ok()
    assert all(done.latencies_us(row) for row in ROWS)
    assert f"Collectives on 2 {backend} ranks\n" in done.report
    assert f"The fused reduce uses {'peer memory' if backend == 'cuda' else 'sockets'}" in done.report
    assert done.report.endswith(HEALTHY)
    if backend == "cuda":
        assert re.search(r"^NVIDIA driver .*for CUDA \d+\.\d+\nCUDA runtime +1\d\.\d+\nNCCL +2\.\d+", done.report, re.M)


@pytest.mark.parametrize("world", [3, 4, *([8] if LONG else [])])
def test_larger_worlds(world: int) -> None:
    assert Doctor(world_settings("cpu", world)).ends_with(0).results() == all_ok()


@pytest.mark.skipif(bool(gpu_name()), reason="this machine has a GPU")
def test_no_gpu_is_no_fault(without_cuda: Path) -> None:
    done = Doctor({}, without_cuda).ends_with(0)
    assert re.search(r"^CUDA runtime +not loaded\nNCCL +not loaded\nGPUs +none: the CUDA backend is", done.report, re.M)
    assert "Collectives on 1 cpu rank\n" in done.report
    assert done.results() == [(row, "needs two ranks" if row == "send/receive" else "ok") for row in ROWS]


def test_the_model_and_adapters_are_not_read(tmp_path: Path) -> None:
    (tmp_path / "lockstep.ini").write_text(f"[world]\nbackend = cpu\n[adapter.a]\npath = {tmp_path}\n")
    done = run_lockstepd("doctor", "-c", tmp_path / "lockstep.ini", "--model", tmp_path)
    assert (done.returncode, done.stdout.endswith(HEALTHY)) == (0, True), done.stderr
    assert "lockstepd doctor" in run_lockstepd("--help").stdout


@pytest.mark.parametrize(("tensor", "stages"), [(1, 3), *([(2, 2), (3, 2)] if LONG else [])])
def test_stages(tensor: int, stages: int) -> None:
    done = Doctor({**world_settings("cpu", tensor), "world.pipeline_parallel": stages}).ends_with(0)
    assert f"Collectives on {tensor * stages} cpu ranks, across the stages\n" in done.report
    assert done.results()[: len(ROWS) - 1] == all_ok(ROWS[:-1])
    assert done.results()[-1] == ("fused reduce", "ok")


def test_two_nodes_of_one_stage_each(tmp_path: Path, port: int) -> None:
    settings = {**world_settings("cpu", 2), "world.pipeline_parallel": 2, **two_nodes(tmp_path, port)}
    second, first = Doctor({**settings, "world.node_rank": 1}), Doctor(settings)
    assert first.ends_with(0).results() == all_ok(ROWS[:-1]) + all_ok()
    assert second.ends_with(0).report.endswith("Node 0 reports on the collectives.\n")


def test_each_replica_has_a_table(tmp_path: Path, port: int) -> None:
    settings = {**world_settings("cpu", 2), "world.replicas": 2, **two_nodes(tmp_path, port)}
    second, first = Doctor({**settings, "world.node_rank": 1}), Doctor(settings)
    assert first.ends_with(0).results() == all_ok() * 2
    assert sorted(re.findall(r"(?m)^Replica (\d)\n+Collectives on 2 cpu ranks$", first.report)) == ["0", "1"]
    second.ends_with(0)


def test_wrong_results_are_named(stand_in: Path, steering: dict[str, str], tmp_path: Path) -> None:
    for place in ("sum", "gather", "receive", "fused"):
        (tmp_path / f"fail-{place}-1").touch()
    done = Doctor({"world.collectives": "nccl"}, stand_in, steering).ends_with(1)
    wrong = {"all-reduce sum", "all-gather", "send/receive", "fused reduce"}
    assert done.results() == [(row, "WRONG" if row in wrong else "ok") for row in ROWS]
    assert "The fused reduce uses NCCL.\n" in done.report
    assert re.search(
        r"lockstepd: rank 1 \(cuda:1.*all-reduce sum of 8072 bytes gave a wrong result: f32 element 2017 is \S+ "
        r"instead of .*NCCL_P2P_DISABLE=1",
        done.log,
    )
    assert (tmp_path / "closed-0").exists()
    assert (tmp_path / "closed-1").exists()


def test_a_stall_names_the_rank_and_the_stage(stand_in: Path, steering: dict[str, str], tmp_path: Path) -> None:
    (tmp_path / "hold-sum-1").touch()
    settings = {"world.step_timeout_seconds": 2, "world.join_timeout_seconds": 2}
    done = Doctor(settings, stand_in, steering).ends_with(1)
    assert re.search(r"no progress for 2 s at .*rank 1 \(cuda:1, examining all-reduce sum\).*NCCL_P2P_DIS", done.log)


def test_an_interrupted_run_does_not_pass(stand_in: Path, steering: dict[str, str], tmp_path: Path) -> None:
    (tmp_path / "hold-sum-1").touch()
    running = Doctor({}, stand_in, steering)
    wait_until((tmp_path / "held-1").exists, "rank 1 to be held")
    running.process.send_signal(signal.SIGINT)
    assert "lockstepd: interrupted" in running.ends_with(1).log


@pytest.mark.parametrize("delay_ms", [4, *([100] if LONG else [])])
def test_slow_collectives_are_repeated_less(stand_in: Path, steering: dict[str, str], delay_ms: int) -> None:
    started = time.monotonic()
    done = Doctor({}, stand_in, {**steering, "STAND_IN_STEP_US": str(delay_ms * 1000)}).ends_with(0)
    assert time.monotonic() - started < 30
    assert done.results() == all_ok()
    assert all(us >= delay_ms * 1000 for row in ROWS for us in done.latencies_us(row))
    assert "The fused reduce uses peer memory" in done.report
    assert re.search(r"^NVIDIA driver .*for CUDA 13\.1\nCUDA runtime +12\.8\nNCCL +2\.28\.9\n", done.report, re.M)
    assert re.findall(r"Stand-in GPU: 8192 of 8192 MiB free; peer access to (.*)", done.report) == ["1", "0"]


@pytest.mark.parametrize("settings", [{"world.backend": "cuda"}, {"world.devices": "0"}])
def test_a_gpu_that_is_asked_for_must_be_there(without_cuda: Path, settings: Settings) -> None:
    done = Doctor(settings, without_cuda).ends_with(1)
    (fault,) = done.advice("FAULT")
    assert ("cannot be used" if gpu_name() else "ask for a GPU") in fault
    assert not done.results()


@pytest.mark.parametrize(
    ("settings", "text"),
    [({"world.devices": "0,5"}, "need GPU 5"), ({"world.tensor_parallel": 3}, "only 2 GPUs are visible")],
)
def test_too_few_gpus(stand_in: Path, steering: dict[str, str], settings: Settings, text: str) -> None:
    (fault,) = Doctor(settings, stand_in, steering).ends_with(1).advice("FAULT")
    assert text in fault


def test_full_gpus_without_peer_access(stand_in: Path, steering: dict[str, str], tmp_path: Path) -> None:
    (tmp_path / "fail-open-0").touch()
    done = Doctor({}, stand_in, {**steering, "STAND_IN_FULL": "1", "STAND_IN_NO_PEER_ACCESS": "1"}).ends_with(1)
    assert done.report.count("128 of 8192 MiB free; peer access to none") == 2
    assert [fault[:25] for fault in done.advice("FAULT")] == [f"GPU {gpu} has less than 1024 " for gpu in (0, 1)]
    assert sum("cannot reach the memory" in warning for warning in done.advice("warning")) == 2
    assert "the device has fallen off the bus" in done.log


def test_replicas_need_no_peer_access_to_each_other(stand_in: Path, steering: dict[str, str]) -> None:
    done = Doctor({"world.replicas": 2}, stand_in, {**steering, "STAND_IN_NO_PEER_ACCESS": "1"}).ends_with(0)
    assert not any("cannot reach the memory" in warning for warning in done.advice("warning"))
    assert done.report.count("Collectives on 1 cuda rank\n") == 2


@pytest.mark.parametrize("old", [True, False])
def test_the_driver_is_compared_with_the_toolkit(stand_in: Path, steering: dict[str, str], old: bool) -> None:
    done = Doctor({"world.devices": "0"}, stand_in, {**steering, **({"STAND_IN_OLD_DRIVER": "1"} if old else {})})
    warnings = done.ends_with(0).advice("warning")
    assert any("for CUDA 12.4, older than the toolkit's 12.8" in warning for warning in warnings) == old


@pytest.mark.parametrize("variable", ["STAND_IN_NO_PEER_ACCESS", "NCCL_P2P_DISABLE"])
def test_a_small_dev_shm_without_p2p(stand_in: Path, steering: dict[str, str], variable: str) -> None:
    done = Doctor({}, stand_in, {**steering, variable: "1"}, "mount -t tmpfs -o size=64m none /dev/shm").ends_with(0)
    assert any(re.search(r"64 MiB free.*--shm-size=320m", warning) for warning in done.advice("warning"))


def test_a_small_dev_shm(stand_in: Path, steering: dict[str, str], tmp_path: Path) -> None:
    fill = "; ".join(f"head -c {size}M /dev/zero > '/dev/shm/\x1b{size}'" for size in (3, 1, 6, 2, 5, 4))
    setup = f"mount -t tmpfs -o size=64m none /dev/shm; {fill}; truncate -s 9G /dev/shm/sparse"
    setup += f'; trap "ls /dev/shm > {tmp_path}/left" EXIT; "$@"; exit'
    done = Doctor({"world.devices": "0,0"}, stand_in, steering, setup).ends_with(1)
    assert re.search(r"^/dev/shm +21\.0 of 64\.0 MiB used$", done.report, re.M)
    assert re.findall(r'([\d.]+) MiB in "(.*)"', done.report) == [(f"{n}.0", rf"\u001b{n}") for n in (6, 5, 4, 3, 2)]
    (fault,) = done.advice("FAULT")
    assert re.search(r"43 MiB free, but NCCL needs 66 MiB.*--shm-size", fault)
    assert not done.results()
    assert len((tmp_path / "left").read_text().splitlines()) == 7


@pytest.mark.parametrize(("files", "level", "code"), [(256, "FAULT", 1), (1024, "warning", 0)])
def test_few_open_files(files: int, level: str, code: int) -> None:
    done = Doctor(world_settings("cpu", 1), setup=f"ulimit -n {files}; ulimit -l 64").ends_with(code)
    assert re.search(rf"^locked memory +64 KiB \(hard limit: 64 KiB\)\nopen files +{files} ", done.report, re.M)
    (finding,) = done.advice(level)
    assert "LimitNOFILE" in finding
    assert ("fused reduce", "ok") in done.results()


@pytest.mark.parametrize(("disabled", "level"), [("0", "FAULT"), ("1", "warning")])
def test_little_locked_memory_with_infiniband(
    stand_in: Path, steering: dict[str, str], tmp_path: Path, port: int, disabled: str, level: str
) -> None:
    setup = "ulimit -l 64; mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/mlx5_0"
    settings = {"world.devices": "5", **two_nodes(tmp_path, port)}
    done = Doctor(settings, stand_in, {**steering, "NCCL_IB_DISABLE": disabled}, setup).ends_with(1)
    assert any("LimitMEMLOCK=infinity" in finding for finding in done.advice(level))
