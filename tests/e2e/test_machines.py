"""Machines that we do not have: broken installations, slow links, several nodes and unified memory."""

from __future__ import annotations

import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.fixtures.checkpoints import write_checkpoint
from tests.support.daemon import LOCKSTEPD, Daemon
from tests.support.doctor import Doctor, two_nodes
from tests.support.faults import kill, wait_for_incarnation
from tests.support.network import unshare, with_shared_memory
from tests.support.simulated import Machine

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# A row of 4,096 values is 8 KiB, so the graphs for 1 to 32 rows reduce these sizes.
WIDE = {
    "hidden_size": 4096,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 1 << 17,
}
SIZES_KIB = (8, 16, 32, 64, 128, 192, 256)
SMALL = {"scheduler.max_sequences": 32, "scheduler.max_batch_tokens": 32, "scheduler.kv_cache_mb": 16}
NVLINK, PCIE = 400, 20  # GB/s
CARD = "/sys/bus/pci/devices/0000:01:00.0"
INSTALL_CARD = (
    f"mount -t tmpfs none /sys/bus; mkdir -p {CARD}; echo 0x10de > {CARD}/vendor; echo 0x030200 > {CARD}/class"
)


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("wide") / "model", overrides=WIDE)


@pytest.fixture
def machine(wide_model: Path, tmp_path: Path) -> Machine:
    return Machine(wide_model, tmp_path)


def after(setup: str) -> list[str]:
    """What runs a command after shell commands that may mount."""
    return [*unshare("-m"), "sh", "-ec", f'{setup}; exec "$@"', "sh"]


def reduces(peers_up_to_kib: int) -> set[tuple[str, int]]:
    return {("peer" if size <= peers_up_to_kib else "nccl", size * KIB) for size in SIZES_KIB}


def take_reduces(machine: Machine, rank: int) -> set[tuple[str, int]]:
    return {call for call in machine.take_calls(rank) if call[0] != "register"}


# An installed GPU that cannot be used.


def program_that_lacks(library: str, folder: Path) -> Path:
    """lockstepd beside a CUDA backend that needs a library which is not there."""
    build = ["cc", "-shared", "-xc", "/dev/null", "-xnone", "-Wl,--no-as-needed"]
    subprocess.run([*build, f"-Wl,-soname,{library}", "-o", "needed.so"], cwd=folder, check=True)
    subprocess.run([*build, "needed.so", "-o", "liblockstep-cuda.so"], cwd=folder, check=True)
    return Path(shutil.copy(LOCKSTEPD, folder))


@pytest.mark.parametrize(
    ("library", "remedy"), [("libcublasLt.so.99", "Install cuBLAS for CUDA 99"), ("libnccl.so.99", "Install NCCL")]
)
def test_a_missing_library_is_no_reason_to_take_the_cpu(
    tiny_model: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, library: str, remedy: str
) -> None:
    program = program_that_lacks(library, tmp_path)
    monkeypatch.setattr("tests.support.daemon.LOCKSTEPD", program)
    log = Daemon(tiny_model, {"world.backend": None}, launcher=after(INSTALL_CARD)).refusal()
    assert re.search(f"an NVIDIA GPU is installed .*{library}.*{remedy}.*world.backend = cpu", log)
    (fault,) = Doctor({}, program, setup=INSTALL_CARD).ends_with(1).advice("FAULT")
    assert remedy in fault
    with Daemon(tiny_model, launcher=after(INSTALL_CARD)) as asked_for_the_cpu:
        assert asked_for_the_cpu.complete("Hello", max_tokens=1)


@pytest.mark.parametrize(
    ("facts", "remedy"),
    [
        ({"driver": 0}, "no NVIDIA driver is installed"),
        ({"driver": 11080}, r"supports CUDA up to 11\.8.*Upgrade the driver"),
        ({"nccl": 21701}, r"NCCL 2\.17 is too old\. Install NCCL 2\.18"),
    ],
)
def test_a_library_of_another_version_is_no_reason_either(machine: Machine, facts: dict[str, int], remedy: str) -> None:
    machine.describe(facts)
    assert re.search(remedy, machine.start({"world.backend": None}, launcher=after(INSTALL_CARD)).refusal())
    (fault,) = Doctor({}, machine.program, machine.env, INSTALL_CARD).ends_with(1).advice("FAULT")
    assert re.search(remedy, fault)


# Peer memory against NCCL. On n ranks, the simulated peer memory takes 4 us and sends 2 (n - 1) times a reduce's
# bytes, and NCCL takes 20 us and sends an nth of that.


@pytest.mark.parametrize(
    ("world", "links", "peers_up_to_kib"),
    [
        (4, {"link": NVLINK}, 256),  # 8 us against 21 at the largest
        (4, {"link": PCIE}, 64),  # 24 us against 25 there, and 43 against 30 at 128 KiB
        (8, {"link": PCIE}, 16),  # 15 against 21, and then 27 against 23
        (4, {"link": NVLINK, "link-2": PCIE}, 64),  # one slow rank decides for all
        (8, {"link": 2}, 0),  # 61 against 27 at the smallest
    ],
)
def test_each_size_takes_the_faster_method(
    machine: Machine, world: int, links: dict[str, int], peers_up_to_kib: int
) -> None:
    machine.describe({"gpus": world, **links})
    with machine.start(SMALL, world=world) as daemon:
        assert [take_reduces(machine, rank) for rank in range(world)] == [reduces(peers_up_to_kib)] * world
        daemon.wait_for_log(": both were timed")


def test_a_recovered_world_keeps_the_first_ones_methods(machine: Machine) -> None:
    """They round differently, so another choice would give other tokens."""
    machine.describe({"gpus": 4, "link": PCIE})
    with machine.start(SMALL, world=4) as daemon:
        assert take_reduces(machine, 0) == reduces(64)
        machine.describe({"link": NVLINK})
        wait_for_incarnation(daemon, kill(daemon, 1))
        assert take_reduces(machine, 0) == reduces(64)


def test_peer_is_taken_at_its_word(machine: Machine) -> None:
    machine.describe({"link": 1})
    with machine.start({**SMALL, "world.collectives": "peer"}):
        assert take_reduces(machine, 0) == reduces(256)


@pytest.mark.parametrize(
    ("name", "value", "forbids"),
    [("NCCL_P2P_DISABLE", "1", True), ("NCCL_P2P_DISABLE", "0", False), ("NCCL_P2P_LEVEL", "LOC", True)],
)
def test_nccls_switch_turns_peer_memory_off(machine: Machine, name: str, value: str, forbids: bool) -> None:
    with machine.start(SMALL, env={name: value}):
        assert take_reduces(machine, 0) == reduces(0 if forbids else 256)
    if forbids:
        log = machine.start({**SMALL, "world.collectives": "peer"}, env={name: value}).refusal()
        assert f"{name} forbids peer memory" in log


# Registration.


@pytest.mark.parametrize(
    ("nccl", "stages", "registers"), [(22809, 1, False), (23200, 1, False), (23300, 1, True), (22809, 2, True)]
)
def test_buffers_are_registered_across_nodes_only_where_that_cannot_hang(
    machine: Machine, port: int, nccl: int, stages: int, registers: bool
) -> None:
    """With two stages, each lies within a node."""
    machine.describe({"nccl": nccl})
    settings = {**SMALL, **two_nodes(machine.folder, port), "world.pipeline_parallel": stages}
    machine.model = write_checkpoint(machine.folder / "model", overrides={"head_dim": 64})
    second = machine.start({**settings, "world.node_rank": 1}, world=2)
    with machine.start(settings, world=2) as first:
        for rank in first.status()["ranks"]:
            assert any(what == "register" for what, _ in machine.take_calls(rank["rank"])) == registers
            # NCCL would otherwise register whatever a CUDA graph holds.
            assert psutil.Process(rank["pid"]).environ().get("NCCL_GRAPH_REGISTER") == "0"
    assert second.wait() == 0


# Memory.


def test_unified_memory_is_sized_as_the_hosts(machine: Machine) -> None:
    machine.describe({"gpus": 1, "unified": 1})
    meminfo = machine.folder / "meminfo"
    meminfo.write_text(f"MemTotal: {128 * MIB} kB\nMemFree: {MIB} kB\nMemAvailable: {100 * MIB} kB\n")
    host = after(f"mount --bind {meminfo} /proc/meminfo; mount -t tmpfs none /sys/fs/cgroup")
    with machine.start({"scheduler.kv_cache_mb": None}, world=1, launcher=host) as daemon:
        pages = daemon.status()["kv_pages_total"]
    command = [*host, machine.program, "check", "--model", machine.model]
    plan = subprocess.run(command, env=machine.env, capture_output=True, text=True, check=True).stdout
    (tokens,) = re.findall(rf"KV cache +(\d+) tokens, in {pages} pages", plan)
    token_bytes = 2 * 8 * 64 * 2
    # Half of what the reserve of 1.5 GiB, the buffers and the weights leave of 100.
    assert 48 * GIB < int(tokens) * token_bytes < 49.25 * GIB


@pytest.mark.parametrize("nccl", [22809, 21805])
def test_a_small_dev_shm_without_p2p_gets_our_message(machine: Machine, nccl: int) -> None:
    machine.describe({"no-p2p": 1, "nccl": nccl})
    log = machine.start(SMALL, launcher=with_shared_memory(64)).refusal()
    (advised,) = set(re.findall(r"/dev/shm has 64 MiB free.*--shm-size=(\d+)m", log))
    with machine.start(SMALL, launcher=with_shared_memory(int(advised))):
        assert take_reduces(machine, 0) == reduces(0)


def test_a_small_dev_shm_that_nccl_does_not_need_is_no_fault(machine: Machine) -> None:
    with machine.start(SMALL, launcher=with_shared_memory(64)):
        assert take_reduces(machine, 0) == reduces(256)
