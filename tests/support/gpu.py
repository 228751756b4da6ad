"""The machine's GPU, asked about without taking a context on it."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Collection


def gpu_name() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    done = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    return done.stdout.partition("\n")[0] if done.returncode == 0 else None


def _query(option: str) -> list[str]:
    command = ["nvidia-smi", option, "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def used_mib(pids: Collection[int]) -> int | None:
    """The device memory of these processes. In a container the driver may know them by other ids: then it is that of
    the whole GPU, or None if parallel tests share it."""
    rows = [line.replace(" ", "").split(",") for line in _query("--query-compute-apps=pid,used_memory")]
    listed = {int(row[0]): int(row[1]) for row in rows if len(row) == 2 and all(map(str.isdigit, row))}
    if all(pid in listed for pid in pids):
        return sum(listed[pid] for pid in pids)
    return None if "PYTEST_XDIST_WORKER" in os.environ else int(_query("--query-gpu=memory.used")[0])
