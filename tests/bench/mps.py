"""NVIDIA's Multi-Process Service, under which ranks that share a GPU run side by side instead of taking turns."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator

CONTROL = "nvidia-cuda-mps-control"
FOLDER_VARIABLES = ("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY")
QUIT_SECONDS = 120


def is_running() -> bool:
    return FOLDER_VARIABLES[0] in os.environ


def may_be_running() -> bool:
    """Also as the machine's own service, in its default folder."""
    return is_running() or os.path.exists("/tmp/nvidia-mps/control")


@contextlib.contextmanager
def private_service() -> Iterator[None]:
    """Serves the processes started within the block. The GPU's compute mode stays as it is."""
    with tempfile.TemporaryDirectory(prefix="mps-") as pipes, tempfile.TemporaryDirectory(prefix="mps-") as logs:
        os.environ.update(zip(FOLDER_VARIABLES, (pipes, logs), strict=True))
        try:
            subprocess.run([CONTROL, "-d"], check=True)
            yield
        finally:
            subprocess.run([CONTROL], input="quit\n", text=True, timeout=QUIT_SECONDS)
            for name in FOLDER_VARIABLES:
                del os.environ[name]
