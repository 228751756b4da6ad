"""Builds config/Containerfile with Buildah on a new Debian root, and serves from the image. No container engine or
registry is needed: mmdebstrap makes the base image, and each step runs in a chroot."""

from __future__ import annotations

import json
import os
import re
import shutil
import ssl
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import pytest

from tests.support.daemon import LONG, ROOT, Daemon, is_sanitized
from tests.support.package import run

pytestmark = [
    pytest.mark.skipif(not LONG or os.geteuid() != 0 or is_sanitized(), reason="needs LOCKSTEP_LONG=1 and root"),
    pytest.mark.timeout(3600),
]
HOPPER = "-gencode=arch=compute_90a,code=sm_90a"
Buildah = Callable[..., list[str]]


@pytest.fixture(scope="module")
def buildah() -> Iterator[Buildah]:
    """Makes commands for a store of its own, which holds the image `base`."""
    run(ROOT / ".tools/install-packages", "image")
    with tempfile.TemporaryDirectory() as name:
        folder, root = Path(name), Path(name, "root")

        def command(*arguments: object) -> list[str]:
            store = ["--root", folder / "store", "--runroot", folder / "run", "--storage-driver", "overlay"]
            return list(map(str, ["env", "BUILDAH_ISOLATION=chroot", "buildah", *store, *arguments]))

        run("mmdebstrap", "--variant=minbase", "bookworm", root, "http://deb.debian.org/debian")
        # pip inside trusts the authorities that this machine does.
        shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/authorities.pem")
        (root / "etc/pip.conf").write_text("[global]\ncert = /etc/authorities.pem\n")
        run(*command("from", "--name", "new", "scratch"))
        run(*command("add", "new", root, "/"))
        run(*command("config", "--env", "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "new"))
        run(*command("commit", "--rm", "new", "base"))
        yield command
        run(*command("rm", "--all"))


@pytest.mark.parametrize("backend", ["cuda", "cpu"])
def test_the_image_builds_and_serves(buildah: Buildah, backend: str, tiny_model: Path, tmp_path: Path) -> None:
    arguments = [f"--build-arg={each}" for each in ("BASE=base", f"BACKEND={backend}", f"CUDA_ARCHS={HOPPER}")]
    run(
        *buildah("build", "--layers", "--pull-never", *arguments, "-f", "config/Containerfile", "-t", backend), cwd=ROOT
    )
    image = json.loads(run(*buildah("inspect", "--type", "image", backend)))["OCIv1"]["config"]
    container = run(*buildah("from", "--pull-never", backend)).strip()
    print(backend, run("du", "-sxm", run(*buildah("mount", container)).strip()))

    model = shutil.copytree(tiny_model, tmp_path / "model")
    run("chmod", "-R", "a+rX", model)
    inside = buildah("run", "--volume", f"{model}:/model:ro", container, "--")
    recommended = run(*inside, "dpkg-query", "--show", "--showformat=${Recommends}", "lockstep")
    assert recommended == ("libcublas-13-0 | libcublaslt13, libnccl2 (>= 2.18)" if backend == "cuda" else "")
    if backend == "cuda":
        # The dynamic loader finds every library and symbol of the backend.
        report = run(*inside, *image["Entrypoint"], "doctor", "--set", "world.backend=cpu")
        assert re.search(r"^CUDA runtime +13\.0\nNCCL +2\.28\.9\n", report, re.M), report

    # The shell drops the path of this machine's program.
    launcher = [*inside, "sh", "-c", f'exec {" ".join(image["Entrypoint"])} "$@"']
    daemon = Daemon("/model", {"world.replicas": 2, "lora.directory": "/model"}, launcher=launcher)
    try:
        assert daemon.ready().complete("Hello", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        front = psutil.Process(daemon.status()["ranks"][0]["pid"]).parent()
        assert front.uids().effective == 10001
        front.terminate()
        assert daemon.process.wait(60) == 0
    finally:
        daemon.discard()
