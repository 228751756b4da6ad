"""CUDA and NCCL within the unit's confinement, under a real systemd.

It needs root, cgroup2 and LOCKSTEP_LONG=1, and NVIDIA's libraries on the root file system.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.bench import mps
from tests.fixtures.checkpoints import TINY, write_checkpoint
from tests.support.container import Machine, boot, needs_container
from tests.support.daemon import wait_until
from tests.support.oracle import Answer, Oracle, random_prompts
from tests.support.package import make_deb

pytestmark = [pytest.mark.gpu, pytest.mark.gpu_only, needs_container]

CONFIG = "[model]\npath = /srv/model\n[scheduler]\nkv_cache_mb = 64\nmax_sequences = 64\n[world]\nbackend = cuda\n"
TWO_RANKS = "tensor_parallel = 2\ndevices = 0,0\ncollectives = "
WORLDS = {"one rank": "devices = 0", "peer memory": TWO_RANKS + "peer", "NCCL": TWO_RANKS + "nccl"}


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Wide enough for its GEMMs to be timed."""
    return write_checkpoint(tmp_path_factory.mktemp("srv") / "model", overrides={"intermediate_size": 32_768})


@pytest.fixture(scope="module")
def booted(model: Path) -> Iterator[Machine]:
    if mps.may_be_running():
        pytest.skip("NOT TESTED: no rank may be killed under MPS")
    make_deb(model.parent)
    with boot(model.parent, [node.name for node in Path("/dev").glob("nvidia*") if node.is_char_device()]) as machine:
        yield machine


@pytest.fixture
def machine(booted: Machine) -> Iterator[Machine]:
    yield booted
    booted.reset()


def ask(machine: Machine, seed: int) -> Answer:
    (prompt,) = random_prompts([100], TINY["vocab_size"], seed)
    fields = {"max_tokens": 24, "temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
    (choice,) = machine.complete({"prompt": prompt, "echo": True, **fields})["choices"]
    return Answer(tuple(prompt), tuple(choice["token_ids"]), tuple(choice["logprobs"]["token_logprobs"][1:]))


@pytest.mark.parametrize("world", WORLDS)
def test_the_unit_serves_on_a_gpu_and_replaces_a_rank(machine: Machine, model: Path, world: str) -> None:
    machine.write("/etc/lockstep/lockstep.ini", CONFIG + WORLDS[world])
    machine.sh("rm -rf /var/cache/lockstep; systemctl start lockstep")
    assert "cuda rank" in machine.show("StatusText")
    answers = [ask(machine, 0)]

    rank = machine.sh(f"pgrep --newest --parent {machine.show('MainPID')}")
    assert machine.sh(f"ps -o user= {rank}") == "lockstep"
    assert "Seccomp:\t2" in machine.sh(f"cat /proc/{rank}/status")
    machine.sh(f"kill -KILL {rank}")
    wait_until(lambda: machine.show("StatusText").endswith("generation 2"), "the recovery", 60)
    answers.append(ask(machine, 1))

    machine.sh("systemctl stop lockstep")
    assert [machine.show(name) for name in ("Result", "ExecMainStatus", "NRestarts")] == ["success", "0", "0"]
    Oracle(model).compare(answers).check("cuda")
    kept = machine.sh("find /var/cache/lockstep -type f -not -path '*/cuda/*'")
    assert bool(kept) == (world == "one rank"), "timed GEMMs are kept, and ranks that share a GPU time none"


def test_the_gpu_is_shut_without_its_line_in_the_unit(machine: Machine) -> None:
    """So the test above ran with the device filter in force."""
    machine.write("/etc/lockstep/lockstep.ini", CONFIG + WORLDS["one rank"])
    machine.write("/etc/systemd/system/lockstep.service.d/shut.conf", "[Service]\nDeviceAllow=\n")
    assert "refused" in machine.sh("systemctl daemon-reload; systemctl start lockstep || echo refused")
    journal = f"journalctl _SYSTEMD_INVOCATION_ID={machine.show('InvocationID')}"
    wait_until(lambda: "looking for GPUs" in machine.sh(journal), "the cause")
