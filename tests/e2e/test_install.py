"""The units, `make install` and the Debian package. Everything is installed into temporary folders."""

from __future__ import annotations

import os
import re
from pathlib import Path

import pytest

from tests.support.daemon import BUILD, LONG, ROOT, Daemon, is_sanitized, run_lockstepd
from tests.support.network import unshare
from tests.support.package import HAS_CUDA_BACKEND, make, make_deb, next_release, run

pytestmark = pytest.mark.skipif(is_sanitized(), reason="the plain build is the one that is installed")

SERVICES = ("lockstep.service", "lockstep@.service")
CONFIG = "etc/lockstep/lockstep.ini"


def check_serves(program: Path, config: Path, model: Path) -> None:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.daemon.LOCKSTEPD", program)
        patch.chdir("/")
        with Daemon(model, world=2, arguments=["-c", config]) as daemon:
            assert {rank.exe() for rank in daemon.ranks()} == {str(program)}
            assert daemon.complete("Hello", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
            assert b"<html" in daemon.get("/").body
        if HAS_CUDA_BACKEND:
            done = run_lockstepd("doctor", "--set", "world.backend=cuda", env={"CUDA_VISIBLE_DEVICES": ""})
            assert done.returncode == 1 and "the CUDA backend is not at" not in done.stdout + done.stderr


@pytest.fixture(scope="module")
def prefix(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("prefix")
    make("install", f"PREFIX={folder}")
    return folder


def test_an_installed_daemon_serves(prefix: Path, tiny_model: Path) -> None:
    check_serves(prefix / "bin/lockstepd", prefix / CONFIG, tiny_model)


def test_systemd_verifies_the_installed_units(prefix: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    units = prefix / "lib/systemd/system"
    assert f"ExecStart={prefix}/bin/lockstepd -c {prefix}/{CONFIG}\n" in (units / SERVICES[0]).read_text()
    monkeypatch.setenv("MANPATH", f"{prefix}/share/man:")
    names = ("lockstep.service", "lockstep@other.service", "lockstep.socket")
    assert "lockstep" not in run("systemd-analyze", "verify", *(units / name for name in names))


@pytest.mark.parametrize("name", SERVICES)
def test_systemd_rates_a_unit_3_or_lower(prefix: Path, name: str) -> None:
    report = run("systemd-analyze", "security", "--offline=true", prefix / "lib/systemd/system" / name)
    (rating,) = re.findall(r"Overall exposure level for \S+: ([\d.]+)", report)
    print(name, rating)
    assert float(rating) <= 3.0


def test_the_template_differs_only_in_its_names() -> None:
    plain, template = ((ROOT / "systemd" / name).read_text() for name in SERVICES)
    assert template.replace(" for %i", "").replace("%i", "lockstep") == plain


def test_the_installed_docs_are_whole(prefix: Path) -> None:
    # With the usual paths: those of a temporary prefix may not fit a line.
    assert "warning" not in run("man", "--warnings", "--local-file", ROOT / "docs/lockstepd.8")
    manual = run("man", "--local-file", prefix / "share/man/man8/lockstepd.8")
    assert [option for option in re.findall(r"--\w+", run_lockstepd("--help").stdout) if option not in manual] == []
    for name in ("operating", "monitoring", "containers"):
        page = prefix / f"share/doc/lockstep/docs/{name}.md"
        links = re.findall(r"\]\(([\w./-]+)[#)]", page.read_text(encoding="utf-8"))
        assert links and [link for link in links if not (page.parent / link).exists()] == []


def test_destdir_stages_everything_and_a_config_stays(tmp_path: Path) -> None:
    stage = tmp_path / "a stage"
    make("install", f"DESTDIR={stage}")
    assert {path.name for path in stage.iterdir()} == {"etc", "usr"}
    unit = (stage / "usr/local/lib/systemd/system/lockstep.service").read_text()
    assert f"ExecStart=/usr/local/bin/lockstepd -c /{CONFIG}\n" in unit and str(stage) not in unit
    (stage / CONFIG).write_text("# mine")
    make("install", f"DESTDIR={stage}")
    assert (stage / CONFIG).read_text() == "# mine"


def test_the_package_installs_serves_upgrades_and_leaves(tiny_model: Path, tmp_path: Path) -> None:
    package, root = make_deb(tmp_path), tmp_path / "root"
    print(f"{package.name}: {package.stat().st_size / 1e6:.1f} MB")
    assert package.stat().st_size < 20e6
    assert not re.search("nccl|cublas|cuda|nvidia", run("dpkg-deb", "--field", package, "Depends"))
    recommended = run("dpkg-deb", "--field", package, "Recommends")
    if HAS_CUDA_BACKEND:
        (major,) = re.findall(r"libcublasLt\.so\.(\d+)", run("readelf", "--dynamic", BUILD / "liblockstep-cuda.so"))
        assert f"libcublas-{major}-" in recommended and "libnccl2" in recommended
    else:
        assert not recommended.strip()
    (root / "var/lib/dpkg").mkdir(parents=True)

    def dpkg(*arguments: object) -> None:
        options = ("--root", root, "--log", tmp_path / "dpkg.log", "--force-depends,script-chrootless,confdef")
        run(*(unshare("-r") if os.geteuid() else ()), "dpkg", *options, *arguments)

    dpkg("--install", package)
    assert (root / "etc/passwd").read_text().startswith("lockstep:")
    assert (root / "usr/lib/lockstep/liblockstep-cuda.so").exists() == HAS_CUDA_BACKEND
    assert (root / "usr/share/man/man8/lockstepd.8.gz").exists()
    check_serves(root / "usr/bin/lockstepd", root / CONFIG, tiny_model)

    (root / CONFIG).write_text("# mine")
    dpkg("--install", next_release(package, tmp_path))
    assert (root / CONFIG).read_text() == "# mine"
    assert (root / f"{CONFIG}.dpkg-dist").read_text().endswith("# A new key.\n")
    dpkg("--remove", "lockstep")
    assert (root / CONFIG).read_text() == "# mine" and not (root / "usr/bin/lockstepd").exists()
    dpkg("--purge", "lockstep")
    assert not list(root.glob("**/*lockstep*"))


@pytest.mark.skipif(not LONG, reason="builds everything again; set LOCKSTEP_LONG=1")
@pytest.mark.timeout(1800)
def test_a_clone_builds_installs_and_serves(tiny_model: Path, tmp_path: Path) -> None:
    clone, target = tmp_path / "clone", tmp_path / "prefix"
    run("git", "clone", f"file://{ROOT}", clone)
    run("make", "install", f"PREFIX={target}", *([] if HAS_CUDA_BACKEND else ["CUDA_HOME="]), cwd=clone)
    clone.rename(tmp_path / "gone")
    check_serves(target / "bin/lockstepd", target / CONFIG, tiny_model)
