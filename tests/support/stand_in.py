"""Runs the daemon on tests/fixtures/stand_in_gpu.c, whose ranks can be held up or failed at a chosen place."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from tests.support.daemon import LOCKSTEPD, ROOT, Daemon, Json, Settings, wait_until

POISON = 13


def install(folder: Path) -> Path:
    """A copy of lockstepd that finds the stand-in beside it."""
    source, library = ROOT / "tests/fixtures/stand_in_gpu.c", folder / "liblockstep-cuda.so"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-O1", "-shared", "-fPIC", "-I", ROOT, "-o", library, source], check=True)
    return Path(shutil.copy(LOCKSTEPD, folder))


def start_copy(
    program: Path, model: Path, settings: Settings | None, world: int, env: Mapping[str, str], launcher: Sequence[str]
) -> Daemon:
    """`program` is a copy of the daemon, which takes the library beside it for its CUDA backend."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.daemon.LOCKSTEPD", program)
        settings = {"world.devices": None, **(settings or {})}
        return Daemon(model, settings, world=world, backend="cuda", env=env, launcher=launcher)


class StandIn:
    def __init__(self, program: Path, model: Path, folder: Path) -> None:
        self.program, self.model, self.folder = program, model, folder

    def start(
        self,
        settings: Settings | None = None,
        *,
        world: int = 2,
        gpus: int = 2,
        step_ms: int = 2,
        upload_ms: int = 0,
        mps: bool = False,
        launcher: Sequence[str] = (),
    ) -> Daemon:
        """Spawns a daemon with a GPU for each rank, and does not wait for it."""
        env: Mapping[str, str] = {
            "STAND_IN_FOLDER": str(self.folder),
            "STAND_IN_GPUS": str(gpus),
            "STAND_IN_STEP_US": str(step_ms * 1000),
            "STAND_IN_UPLOAD_US": str(upload_ms * 1000),
            **({"CUDA_MPS_PIPE_DIRECTORY": str(self.folder)} if mps else {}),
        }
        return start_copy(self.program, self.model, settings, world, env, launcher)

    def hold(self, place: str, rank: int) -> None:
        (self.folder / f"hold-{place}-{rank}").touch()

    def wait_until_held(self, rank: int) -> None:
        wait_until((self.folder / f"held-{rank}").exists, f"rank {rank} to be held")

    def release(self, place: str, rank: int) -> None:
        (self.folder / f"hold-{place}-{rank}").unlink()

    def fail(self, place: str, rank: int) -> None:
        (self.folder / f"fail-{place}-{rank}").touch()

    def take_memory(self, rank: int, size: int) -> None:
        """As another process would, in place of what was taken before."""
        with (self.folder / f"taken-memory-{rank}").open("ab") as sparse:
            sparse.truncate(size)

    def counts(self, rank: int) -> Json:
        """Of a rank that has closed its backend in order."""
        return json.loads((self.folder / f"closed-{rank}").read_text())
