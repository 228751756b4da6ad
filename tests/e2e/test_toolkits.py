"""The build with other CUDA toolkits and NCCLs, and the GPUs that it has machine code for."""

from __future__ import annotations

import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import BUILD, LOCKSTEPD, LONG, ROOT, is_sanitized
from tests.support.doctor import Doctor
from tests.support.package import HAS_CUDA_BACKEND, run

pytestmark = pytest.mark.skipif(is_sanitized(), reason="nothing here depends on how the daemon was built")

FAT_BINARY = struct.pack("<IHH", 0xBA55ED50, 1, 16)
MACHINE_CODE = 2
APT_VERSIONS = ["2.28.9-1+cuda13.0", "2.28.9-1+cuda12.9", "2.9.9-1+cuda12.0", "2.21.5-1+cuda12.4", "2.18.5-1-2"]


def architectures(library: bytes) -> list[set[int]]:
    """Those with machine code, in each source file's fat binary."""
    found = []
    for start in re.finditer(re.escape(FAT_BINARY), library):
        (size,) = struct.unpack_from("<Q", library, start.end())
        at, numbers = start.end() + 8, set()
        while at < start.end() + 8 + size:
            kind, header_size, body_size, number = struct.unpack_from("<H2xIQ12xI", library, at)
            numbers |= {number} if kind == MACHINE_CODE else set()
            at += header_size + body_size
        found.append(numbers)
    return found


@pytest.mark.skipif(not HAS_CUDA_BACKEND, reason="this build has no CUDA backend")
@pytest.mark.skipif("CUDA_ARCHS" in os.environ, reason="this build has chosen its own architectures")
def test_blackwell_has_machine_code_where_nvcc_knows_it() -> None:
    known = run(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc", "--list-gpu-code").split()
    wanted = {number for number in (80, 90, 100, 120) if f"sm_{number}" in known}
    found = architectures((BUILD / "liblockstep-cuda.so").read_bytes())
    assert found.count(wanted) >= len(list(ROOT.glob("lib/backend/cuda/*/*.cu")))


def script(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def prepare_with(toolkit: Path, cuda: str, nccl: str | None) -> subprocess.CompletedProcess[str]:
    """What `make` does before it compiles, with a toolkit that only tells its version, and an apt that only talks."""
    script(toolkit / "bin/nvcc", f"echo 'Cuda compilation tools, release {cuda}, V{cuda}.1'")
    header = "#define NCCL_MAJOR {}\n#define NCCL_MINOR {}".format(*nccl.split(".")) if nccl else "#error absent"
    (toolkit / "include").mkdir()
    (toolkit / "include/nccl.h").write_text(header + "\n")
    listing = "".join(f"libnccl-dev | {version} | a repository\n" for version in APT_VERSIONS)
    script(toolkit / "bin/apt-cache", f"printf '{listing}'")
    script(toolkit / "bin/apt-get", f'echo "$@" >> {toolkit}/apt-calls')
    script(toolkit / "bin/sudo", 'exec "$@"')
    env = {"PATH": f"{toolkit}/bin:{os.environ['PATH']}"}
    command = ["make", "build-packages", f"CUDA_HOME={toolkit}"]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("cuda", "nccl", "complaint"),
    [
        ("11.8", "2.18", "is of CUDA 11.8, but the CUDA backend needs 12.0 or newer"),
        ("12.0", "2.17", "NCCL 2.17 is too old. Install NCCL 2.18 or newer for CUDA 12"),
        ("14.0", None, "needs NCCL 2.18 or newer for CUDA 14, and apt has none"),
        ("12.0", "2.18", None),
    ],
)
def test_minimum_versions_are_checked(tmp_path: Path, cuda: str, nccl: str | None, complaint: str | None) -> None:
    done = prepare_with(tmp_path, cuda, nccl)
    assert (done.returncode != 0) == bool(complaint), done.stderr
    assert not complaint or (complaint in done.stderr and "make CUDA_HOME=" in done.stderr)


@pytest.mark.parametrize(("cuda", "version"), [("12.4", "2.28.9-1+cuda12.9"), ("13.1", "2.28.9-1+cuda13.0")])
def test_nccl_is_installed_for_the_toolkits_major_version(tmp_path: Path, cuda: str, version: str) -> None:
    assert prepare_with(tmp_path, cuda, None).returncode == 0
    assert (tmp_path / "apt-calls").read_text().endswith(f" libnccl2={version} libnccl-dev={version}\n")


@pytest.mark.skipif(not LONG, reason="downloads 500 MB, and compiles for minutes")
@pytest.mark.timeout(1800)
def test_the_oldest_toolkit_and_nccl_build_the_backend(tmp_path: Path) -> None:
    if not shutil.which("micromamba"):
        pytest.skip("NOT TESTED: micromamba is needed to install CUDA 12.0")
    toolkit, build = tmp_path / "cuda", tmp_path / "build"
    packages = ["cuda-version=12.0", "cuda-nvcc-impl", "cuda-cudart-static", "libcublas-dev"]
    run("micromamba", "create", "--yes", "--prefix", toolkit, "--channel", "conda-forge", *packages)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, "nvidia-nccl-cu12==2.18.1")
    goals = ["build-packages", build / "liblockstep-cuda.so"]
    run("make", *goals, f"BUILD={build}", f"CUDA_HOME={toolkit}", f"NCCL_HOME={tmp_path}/nvidia/nccl", cwd=ROOT)
    assert {80, 90} in architectures((build / "liblockstep-cuda.so").read_bytes())
    # The dynamic loader finds every symbol.
    program = Path(shutil.copy(LOCKSTEPD, build))
    report = Doctor({"world.backend": "cpu"}, program, {"LD_LIBRARY_PATH": ""}).ends_with(0).report
    assert re.search(r"^CUDA runtime +12\.0\nNCCL +2\.18\.1\n", report, re.M)
