"""Other people's clients, unchanged, against trained weights. `make test-clients` installs them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.daemon import Daemon
from tests.support.tools import trained_with_tools

# The clients read these as they are imported, so the tests import them late.
STAY_LOCAL = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "NO_PROXY": "*",
    "no_proxy": "*",
}


@pytest.fixture(scope="session")
def trained(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    """From its start on, an attempt of this process to reach anything else is stopped, and fails the run."""
    folder: Path = tmp_path_factory.mktemp("trained")
    strays = []

    def guard(event: str, arguments: tuple[object, ...]) -> None:
        address = {"socket.connect": arguments[1:2], "socket.getaddrinfo": (arguments[:2],)}.get(event)
        if address and not daemon.ended and address[0][:2] != (daemon.host, daemon.port):
            strays.append(address[0])
            raise PermissionError(f"a client tried to reach {address[0]}")

    with trained_with_tools(folder) as daemon:
        os.environ.update(STAY_LOCAL, HF_DATASETS_CACHE=str(folder))
        sys.addaudithook(guard)
        yield daemon
    assert not strays
