"""The machine's GPU, asked about without taking a context on it."""

from __future__ import annotations

import shutil
import subprocess


def gpu_name() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    done = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    return done.stdout.partition("\n")[0] if done.returncode == 0 else None
