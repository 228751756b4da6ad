"""Runs the daemon with the CUDA backend's real C code, on the machine that tests/simulated/libraries.c imagines."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from tests.support.daemon import BUILD, LOCKSTEPD, Daemon, Settings
from tests.support.stand_in import start_copy

LIBRARY = BUILD / "tests/simulated/liblockstep-cuda.so"


class Machine:
    def __init__(self, model: Path, folder: Path) -> None:
        if not (BUILD / "liblockstep-cuda.so").exists():
            pytest.skip("NOT TESTED: this build has no CUDA backend")
        self.model, self.folder = model, folder
        self.program = Path(shutil.copy(LOCKSTEPD, folder))
        (folder / LIBRARY.name).symlink_to(LIBRARY)
        self.env = {"SIMULATED_FOLDER": str(folder), "XDG_CACHE_HOME": str(folder)}

    def describe(self, facts: Mapping[str, int]) -> None:
        """The names are those of libraries.c. It also holds for ranks that start later."""
        for name, value in facts.items():
            (self.folder / name).write_text(str(value))

    def start(
        self,
        settings: Settings | None = None,
        *,
        world: int = 2,
        env: Mapping[str, str] | None = None,
        launcher: Sequence[str] = (),
    ) -> Daemon:
        """Spawns a daemon with a GPU for each rank, and does not wait for it."""
        return start_copy(self.program, self.model, settings, world, {**self.env, **(env or {})}, launcher)

    def graph_counts(self, rank: int) -> list[int]:
        """How many CUDA graphs the rank had, after each change."""
        return [int(line) for line in (self.folder / f"graphs-{rank}").read_text().split()]

    def take_calls(self, rank: int) -> set[tuple[str, int]]:
        """What the rank has called since the last time, with the bytes of each."""
        path = self.folder / f"calls-{rank}"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return {(what, int(size)) for what, size in map(str.split, lines)}
