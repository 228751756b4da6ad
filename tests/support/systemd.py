"""The service manager's side of sd_notify(3) and sd_listen_fds(3)."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from tests.support.daemon import wait_until

WATCHDOG_SECONDS = 0.4


class Manager:
    """Hears a daemon that is started with `env`. `heard` holds each assignment, such as READY=1."""

    def __init__(self, receiver: socket.socket) -> None:
        name = uuid.uuid4().hex
        receiver.bind(f"\0{name}")
        self.env = {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": str(int(WATCHDOG_SECONDS * 1e6))}
        self.heard: list[str] = []
        self._receiver = receiver

    def listen(self) -> None:
        while datagram := self._receiver.recv(4096):
            self.heard += datagram.decode().split("\n")

    def values(self, name: str) -> list[str]:
        return [line.removeprefix(f"{name}=") for line in self.heard.copy() if line.startswith(f"{name}=")]

    def wait_for(self, start: str, more: int = 0) -> None:
        """Until an assignment begins so, or until `more` further ones do."""

        def count() -> int:
            return sum(line.startswith(start) for line in self.heard.copy())

        wanted = count() + more if more else 1
        wait_until(lambda: count() >= wanted, f"{start} to be sent", 60)

    def wait_for_silence(self, name: str) -> None:
        """Until `name` has not been assigned for longer than the watchdog would bear."""

        def stays_silent() -> bool:
            before = len(self.values(name))
            time.sleep(1.5 * WATCHDOG_SECONDS)
            return len(self.values(name)) == before

        wait_until(stays_silent, f"{name} to cease", 10)


@contextlib.contextmanager
def service_manager() -> Iterator[Manager]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        manager = Manager(receiver)
        listener = threading.Thread(target=manager.listen, daemon=True)
        listener.start()
        yield manager
        receiver.shutdown(socket.SHUT_RD)
        listener.join()


def passing(listener: socket.socket, count: int = 1) -> dict[str, Any]:
    """A Daemon's options that pass it a socket which stays ours."""
    script = f'exec 3<&0 4<&0 </dev/null; LISTEN_PID=$$ LISTEN_FDS={count} exec "$@"'
    return {"launcher": ["sh", "-c", script, "sh"], "stdin": listener.fileno()}
