"""Replicas and their sleep, as an operator or a trainer sees them."""

from __future__ import annotations

from typing import Any

import psutil

from tests.support.daemon import Daemon, wait_until
from tests.support.faults import RECOVERY_SECONDS
from tests.support.gpu import used_mib


def of_replicas(daemon: Daemon, field: str) -> list[Any]:
    return [replica[field] for replica in daemon.status()["replicas"]]


def wait_for_recoveries(daemon: Daemon, count: int) -> None:
    """Until the replicas together have had so many, and all are ready."""

    def reached() -> bool:
        replicas = daemon.status()["replicas"]
        are_ready = all(replica["state"] == "ready" for replica in replicas)
        return are_ready and sum(replica["recoveries"] for replica in replicas) >= count

    wait_until(reached, f"every replica to be ready, after {count} recoveries", RECOVERY_SECONDS)


def order(daemon: Daemon, path: str) -> None:
    """For a route that takes no body and gives none, such as /sleep."""
    reply = daemon.post(path, None)
    assert reply.status == 200, f"{reply.status}: {reply.body!r}"


def held_mib(daemon: Daemon) -> float | None:
    """The memory that the daemon's processes hold: on the GPU, or else in the host. See `used_mib` for None."""
    processes = [psutil.Process(daemon.pid), *daemon.ranks()]
    if daemon.backend == "cuda":
        return used_mib([process.pid for process in processes])
    return sum(process.memory_info().rss for process in processes) / (1 << 20)
