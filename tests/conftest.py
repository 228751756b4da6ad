"""Options, fixtures and reports shared by the end-to-end tests."""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import pytest

from tests.bench import mps
from tests.fixtures.checkpoints import write_checkpoint
from tests.support import stand_in
from tests.support.daemon import Daemon, daemons
from tests.support.gpu import gpu_name
from tests.support.load import allow_many_connections

REQUIRED_GPU_WORLDS = (1, 2, 3, 4)
SHOWN_LOG_CHARACTERS = 8000

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


class WorldCensus:
    """Counts passed tests by world size, so that a GPU run cannot leave the multi-rank ones out unseen."""

    def __init__(self, backend: str, required: tuple[int, ...]) -> None:
        self.backend, self.required = backend, required
        self.passed: Counter[int] = Counter()

    def missing(self) -> list[int]:
        return [world for world in self.required if not self.passed[world]]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            self.passed.update(value for name, value in report.user_properties if name == "world")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.missing() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for world in sorted({*self.passed, *self.required}):
            terminalreporter.line(f"{self.backend}, world size {world}: {self.passed[world]} tests passed")
        for world in self.missing():
            terminalreporter.line(f"FAILED: no test passed at world size {world}", red=True)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--backend", choices=("cpu", "cuda"), default="cpu", help="the backend that the daemon runs on")
    parser.addoption("--mps", action="store_true", help="start NVIDIA's MPS for the tests, and quit it afterwards")
    parser.addoption("--maskbench", metavar="FOLDER", help="maskbench/data of JSONSchemaBench, for the long run")
    parser.addoption("--schema-suite", metavar="FOLDER", help="tests/draft2020-12 of the JSON Schema Test Suite")


def pytest_configure(config: pytest.Config) -> None:
    allow_many_connections()
    backend = config.getoption("backend")
    if backend == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or `backend = auto` would insist on the machine's GPUs
    if hasattr(config, "workerinput"):
        return
    if backend == "cuda" and not gpu_name():
        raise pytest.UsageError("--backend=cuda needs a GPU, and nvidia-smi finds none")
    if config.getoption("mps"):
        service = contextlib.ExitStack()
        service.enter_context(mps.private_service())
        config.add_cleanup(service.close)
    is_whole_gpu_run = backend == "cuda" and not config.getoption("keyword")
    config.pluginmanager.register(WorldCensus(backend, REQUIRED_GPU_WORLDS if is_whole_gpu_run else ()))


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """A GPU run does not even import the other files, so its machine needs none of their packages."""
    if config.getoption("backend") == "cuda" and collection_path.match("test_*.py"):
        return "pytest.mark.gpu" not in collection_path.read_text(encoding="utf-8") or None
    return None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("backend") == "cpu":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu_only")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu_only")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        for started in Daemon.recent:
            text = f"$ {shlex.join(started.command)}\n{started.log()[-SHOWN_LOG_CHARACTERS:]}"
            report.sections.append((f"lockstepd {started.pid}", text))
    if report.when == "call":
        backend = item.config.getoption("backend")
        worlds = {started.world for started in Daemon.recent if started.backend == backend}
        report.user_properties += [("world", world) for world in sorted(worlds)]
    if report.when == "teardown":
        Daemon.recent[:] = [started for started in Daemon.recent if not started.ended]
    return report


@pytest.fixture(scope="session", autouse=True)
def no_daemon_outlives_the_run() -> Iterator[None]:
    yield
    for started in Daemon.recent:
        started.discard()


@pytest.fixture(scope="session", autouse=True)
def no_state_reaches_the_home(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """For a lockstepd that a test starts by other means than Daemon."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("STATE_DIRECTORY", raising=False)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def backend(pytestconfig: pytest.Config) -> str:
    return pytestconfig.getoption("backend")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The default checkpoint. It is shared: to change one, write your own."""
    return write_checkpoint(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def stand_in_program(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The daemon, beside a stand-in for the CUDA backend."""
    return stand_in.install(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture
def port() -> Iterator[int]:
    """Of 127.0.0.1. It refuses callers until a daemon listens on it, and is given to nobody who asks for a free one."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def serve(backend: str) -> Iterator[Callable[..., Daemon]]:
    """serve(model, settings, world=1, ...) gives a ready daemon, which is stopped and checked after the test."""
    with daemons(backend) as start:
        yield start


@pytest.fixture(scope="module")
def daemon(tiny_model: Path, backend: str) -> Iterator[Daemon]:
    """The default checkpoint on one rank, shared by a module's tests."""
    with Daemon(tiny_model, backend=backend) as started:
        yield started
