"""Runs the test programs written in C, so that one report covers every test."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import BUILD

TESTS = Path(__file__).parent
UNIT_TESTS = sorted(str(source.relative_to(TESTS).with_suffix("")) for source in TESTS.glob("unit/*/test_*.c"))
FUZZ_TARGETS = sorted(source.stem.removeprefix("fuzz_") for source in TESTS.glob("fuzz/fuzz_*.c"))


def run(program: str, *arguments: str) -> None:
    # Check's own default is 4 s of wall time, which a sanitized case can take on a busy machine.
    env = {"CK_DEFAULT_TIMEOUT": "60", **os.environ}
    done = subprocess.run([BUILD / "tests" / program, *arguments], cwd=TESTS.parent, env=env, check=False)
    assert done.returncode == 0


@pytest.mark.parametrize("program", UNIT_TESTS)
def test_unit(program: str) -> None:
    run(program)


@pytest.mark.parametrize("target", FUZZ_TARGETS)
def test_fuzz_corpus(target: str) -> None:
    run(f"fuzz/fuzz_{target}", *sorted(map(str, (TESTS / "fuzz/corpus" / target).iterdir())))


@pytest.mark.gpu
def test_kernels(backend: str) -> None:
    run("kernels/kernels", backend)


@pytest.mark.gpu
@pytest.mark.gpu_only
@pytest.mark.parametrize(
    "cases", ["attend", "fp8", "packed", "route", "experts", "mixture", "delta", "latent", "settle"]
)
def test_portable_kernels(cases: str, monkeypatch: pytest.MonkeyPatch) -> None:
    """What a GPU other than Hopper runs."""
    monkeypatch.setenv("LOCKSTEP_PORTABLE_KERNELS", "1")
    run("kernels/kernels", "cuda", cases)
