"""Other people's clients, unchanged, against trained weights. `make test-clients` installs them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

import pytest

from tests.support.daemon import Daemon
from tests.support.tools import trained_with_tools

# The clients read these as they are imported, so the tests import them late.
STAY_LOCAL = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "NO_PROXY": "*",
    "no_proxy": "*",
}

Admit = Callable[[Daemon], contextlib.AbstractContextManager[Daemon]]


@pytest.fixture(scope="session")
def admit(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Admit]:
    """While a daemon that was admitted runs, an attempt of this process to reach anything else is stopped, and fails
    the run."""
    addresses: set[tuple[str, int]] = set()
    strays = []

    def guard(event: str, arguments: tuple[object, ...]) -> None:
        address = {"socket.connect": arguments[1:2], "socket.getaddrinfo": (arguments[:2],)}.get(event)
        if address and addresses and address[0][:2] not in addresses:
            strays.append(address[0])
            raise PermissionError(f"a client tried to reach {address[0]}")

    @contextlib.contextmanager
    def admitted(daemon: Daemon) -> Iterator[Daemon]:
        address = (daemon.listening().host, daemon.port)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (STAY_LOCAL | {"HF_DATASETS_CACHE": str(tmp_path_factory.mktemp("data"))}).items():
                patch.setenv(name, value)
            addresses.add(address)
            try:
                with daemon:
                    yield daemon
            finally:
                addresses.remove(address)

    sys.addaudithook(guard)
    yield admitted
    assert not strays


@pytest.fixture(scope="module")
def trained(admit: Admit, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    with admit(trained_with_tools(tmp_path_factory.mktemp("trained"))) as daemon:
        yield daemon
