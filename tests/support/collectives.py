"""Runs tests/collectives, which forks a world of ranks and drives a backend without the daemon."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import tempfile

from tests.support.daemon import BUILD, LOCKSTEPD

COLLECTIVES = BUILD / "tests/collectives/collectives"


def takes_turns(method: str) -> bool:
    """Whether the ranks share a GPU without MPS, so that each collective takes milliseconds."""
    return method != "cpu" and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ


def run_collectives(play: str, method: str, ranks: int, stages: int = 1, replays: int = 1) -> str:
    """Gives its output. No signal from here or the terminal reaches the ranks: under MPS that can wedge the GPU."""
    command = [COLLECTIVES, *map(str, (method, ranks, stages, replays, play))]
    with contextlib.ExitStack() as stack:
        if takes_turns(method):
            fcntl.flock(stack.enter_context(LOCKSTEPD.open("rb")), fcntl.LOCK_EX)  # as Daemon.turn does
        log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        code = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True).wait()
        log.seek(0)
        output = log.read()
    assert code == 0, output
    return output
