"""Installs and packages the build under test, without building anything."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from tests.support.daemon import BUILD, ROOT

HAS_CUDA_BACKEND = (BUILD / "liblockstep-cuda.so").exists()


def run(*command: object, cwd: Path | None = None) -> str:
    """The output of a command that must succeed. It hears nothing of a make that runs these tests."""
    env = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "MAKELEVEL", "SANITIZE")}
    env["PATH"] += ":/usr/sbin:/sbin"
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}"
    return done.stdout


def make(*arguments: str) -> None:
    run("make", "--old-file=all", f"BUILD={BUILD}", *([] if HAS_CUDA_BACKEND else ["CUDA_HOME="]), *arguments, cwd=ROOT)


def make_deb(folder: Path) -> Path:
    make("deb", f"DEB_FOLDER={folder}")
    (package,) = folder.glob("*.deb")
    return package


def next_release(package: Path, folder: Path) -> Path:
    """The same under a higher version, with another default config."""
    tree, repacked = folder / "next", folder / "next.deb"
    run("dpkg-deb", "--raw-extract", package, tree)
    control = tree / "DEBIAN/control"
    control.write_text(control.read_text().replace("Version: ", "Version: 1:"))
    with (tree / "etc/lockstep/lockstep.ini").open("a") as config:
        config.write("# A new key.\n")
    run("dpkg-deb", "--root-owner-group", "-Znone", "--build", tree, repacked)
    return repacked
