"""The tool that times steps runs its cases, with adapters too."""

from __future__ import annotations

import subprocess
from pathlib import Path

from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config
from tests.support.daemon import BUILD

STEP_TIME = BUILD / "tests/tools/model/step_time"


def test_spreads_sequences_over_copies_of_an_adapter(tiny_model: Path, tmp_path: Path) -> None:
    cases = ["2x8@0", "9x1@40/8"]
    command = [STEP_TIME, "cpu", tiny_model, "--fp8", "--adapter", write_adapter(tmp_path, make_config()), *cases]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert [line.split()[0] for line in lines if line.endswith("tokens/s")] == cases
    without = subprocess.run([STEP_TIME, "cpu", tiny_model, cases[1]], capture_output=True, text=True)
    assert without.returncode == 1 and "with --adapter" in without.stderr
