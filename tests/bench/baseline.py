"""The process that times torch_llama. It imports torch early and then sleeps, off the GPU, until its turn."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

from tests.support.daemon import ROOT


class Baseline:
    def __init__(self) -> None:
        command = [sys.executable, "-m", "tests.bench.torch_llama"]
        self._process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def wait_until_idle(self) -> None:
        """If the import has failed, `decode_rates` says so."""
        assert self._process.stdout
        self._process.stdout.readline()

    def decode_rates(self, model: Path, device: str, prompts: list[list[int]], output_tokens: int) -> list[float]:
        """One for each prompt. The process then ends, and so gives back all that it took of the GPU."""
        job = {"folder": str(model.absolute()), "device": device, "prompts": prompts, "output_tokens": output_tokens}
        output, _ = self._process.communicate(json.dumps(job))
        assert self._process.returncode == 0, f"PyTorch's process exited with {self._process.returncode}"
        return json.loads(output.splitlines()[-1])

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
