"""Two machines in network namespaces, joined by a cable that leads nowhere else, and daemons that run on them."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pytest

from tests.support.daemon import REQUEST_SECONDS, Daemon, Reply

ADDRESSES = ("192.0.2.1", "192.0.2.2")
CABLE = "wire"  # the interface at either end
IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or "ip"


def failure_of(*command: str) -> str:
    """Empty if the command succeeds."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return f"`{' '.join(command)}` gave: {done.stderr.strip()}" if done.returncode else ""


def unshare(*options: str) -> list[str]:
    """What runs a command in new namespaces, with the privileges that we have or else in a user namespace."""
    reasons = []
    for command in (["unshare", *options], ["unshare", "-r", *options]):
        if not (reason := failure_of(*command, "true")):
            return command
        reasons.append(reason)
    pytest.skip(f"NOT TESTED: this user cannot make namespaces. {'; '.join(reasons)}")


def with_shared_memory(mib: int) -> list[str]:
    """What runs a command with a /dev/shm of its own."""
    return [*unshare("-m"), "sh", "-ec", f'mount -t tmpfs -o size={mib}m tmpfs /dev/shm; exec "$@"', "sh"]


class Network:
    def __init__(self, outer: Sequence[str], names: Sequence[str]) -> None:
        self._outer, self._names = outer, names

    def inside(self, machine: int) -> list[str]:
        """What runs a command on a machine."""
        return [*self._outer, IP, "netns", "exec", self._names[machine]]

    def ip(self, machine: int, *commands: str) -> None:
        batch = [*self._outer, IP, "-n", self._names[machine], "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands) + "\n", text=True, check=True)

    def connect(self) -> None:
        self.ip(0, f"link add name {CABLE} type veth peer name {CABLE} netns {self._names[1]}")
        for machine, address in enumerate(ADDRESSES):
            self.ip(machine, f"address add {address}/24 dev {CABLE}", f"link set dev {CABLE} up", "link set dev lo up")

    def cut(self) -> None:
        """Neither side gets a reset."""
        self.ip(1, f"link set dev {CABLE} down")


@contextlib.contextmanager
def _right_to_add_namespaces(name: str) -> Iterator[list[str]]:
    """Gives what runs a command where `ip netns add` works: here, or in a user namespace with a /run of its own."""
    if not (reason := failure_of(IP, "netns", "add", name)):
        subprocess.run([IP, "netns", "delete", name], check=True)
        yield []
        return
    command = ["unshare", "-rnm", "sh", "-ec", "mount -t tmpfs tmpfs /run; echo ready; exec cat"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True) as holder:
        assert holder.stdout
        if (said := holder.stdout.readline().strip()) != "ready":
            pytest.skip(f"NOT TESTED: this user cannot make network namespaces. {reason}; `unshare -rnm` gave: {said}")
        yield ["nsenter", "-t", str(holder.pid), "-U", "-n", "-m", "--preserve-credentials"]


@contextlib.contextmanager
def two_machines() -> Iterator[Network]:
    names = [f"lockstep-{uuid.uuid4().hex[:8]}-{machine}" for machine in (0, 1)]
    with _right_to_add_namespaces(names[0]) as outer, contextlib.ExitStack() as stack:
        for name in names:
            subprocess.run([*outer, IP, "netns", "add", name], check=True)
            stack.callback(subprocess.run, [*outer, IP, "netns", "delete", name], check=True)
        network = Network(outer, names)
        network.connect()
        yield network


class Resident(Daemon):
    """A daemon on one of the machines. Its port is out of our reach, so curl makes plain requests from in there."""

    def __init__(
        self, network: Network, machine: int, *arguments: Any, launcher: Sequence[str] = (), **options: Any
    ) -> None:
        self._inside = network.inside(machine)
        super().__init__(*arguments, launcher=[*self._inside, *launcher], **options)

    def request(self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Reply:
        command = [*self._inside, "curl", "-sS", "--noproxy", "*", "-m", str(REQUEST_SECONDS), "-w", "%{http_code}"]
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            command += ["-H", f"{name}: {value}"]
        if body is not None:
            command += ["-d", json.dumps(body)]
        done = subprocess.run([*command, "-X", method, self.url + path], capture_output=True, check=False)
        if done.returncode:
            raise ConnectionError(done.stderr.decode())
        return Reply(int(done.stdout[-3:]), http.client.HTTPMessage(), done.stdout[:-3])
