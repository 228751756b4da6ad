"""The memory and descriptors that a daemon holds, to be compared before and after many faults."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.daemon import Daemon, wait_until

MIB = 1 << 20


def lasting_descriptors(process: psutil.Process) -> int:
    """Without the file that a rank opens for a moment at each heartbeat."""
    count = 0
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += link.readlink() != Path(f"/proc/{process.pid}/stat")
    return count


@dataclass(frozen=True)
class Usage:
    """Of the front and of the ranks."""

    descriptors: tuple[int, int]
    resident_bytes: tuple[int, int]
    shared_bytes: int  # of NCCL's files in /dev/shm: the daemon makes none of its own, and others' do not count

    @staticmethod
    def of(daemon: Daemon, open_streams: int = 0) -> Usage:
        front, ranks = psutil.Process(daemon.pid), daemon.ranks()
        expected = len(daemon.status()["ranks"])
        assert len(ranks) == expected == len(front.children()), "a rank was left behind, or was not reaped"

        def clients() -> int:
            return len({link.raddr for link in front.net_connections() if link.laddr.port == daemon.port} - {()})

        wait_until(lambda: clients() == open_streams, "the test's other connections to be closed")
        return Usage(
            (lasting_descriptors(front), sum(map(lasting_descriptors, ranks))),
            (front.memory_info().rss, sum(rank.memory_info().rss for rank in ranks)),
            sum(path.stat().st_size for path in Path("/dev/shm").glob("nccl-*")),
        )

    def __str__(self) -> str:
        pairs = zip(self.resident_bytes, self.descriptors, strict=True)
        front, ranks = (f"{size / MIB:.1f} MiB and {count} descriptors" for size, count in pairs)
        return f"the front has {front}, the ranks {ranks}, and /dev/shm {self.shared_bytes} bytes"
