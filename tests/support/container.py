"""A real systemd, as process 1 of a container without a network, over a copy-on-write view of this machine."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import subprocess
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import pytest

from tests.support.daemon import LONG, Json, is_sanitized, wait_until
from tests.support.package import run

CGROUPS = [disk.mountpoint for disk in psutil.disk_partitions(all=True) if disk.fstype == "cgroup2"]
needs_container = pytest.mark.skipif(
    not LONG or os.geteuid() != 0 or not CGROUPS or is_sanitized(), reason="needs LOCKSTEP_LONG=1, root and cgroup2"
)

# $1 is an empty folder, $2 appears as /srv, and $3 lists further devices. No service of the machine starts, and its
# sysctls are read-only.
BOOT = """
mount -t tmpfs tmpfs "$1"; cd "$1"; mkdir upper work root
mount -t overlay overlay -o lowerdir=/,upperdir=upper,workdir=work root; cd root
for folder in dev run tmp var/tmp; do mount -t tmpfs -o mode=755 tmpfs $folder; done
for node in null zero full random urandom $3; do touch dev/$node; mount --bind /dev/$node dev/$node; done
mount -t proc proc proc; mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys; mount -t cgroup2 cgroup2 sys/fs/cgroup
cp -r "$2"/. srv; chmod -R a+rX srv
rm -rf etc/systemd/system/* lib/systemd/system/*.wants lib/systemd/system-generators etc/fstab usr/sbin/policy-rc.d
printf '[Unit]\\nWants=systemd-journald.service dbus.socket\\n' >etc/systemd/system/default.target
mkdir old; pivot_root . old; umount -l /old
exec env -i container=test setpriv --bounding-set=-sys_module,-sys_time,-sys_rawio \\
    /lib/systemd/systemd
"""


class Machine:
    def __init__(self, pid: int) -> None:
        self._enter = ["nsenter", "--target", pid, "--mount", "--pid", "--net", "--ipc", "--uts", "--cgroup"]

    def sh(self, script: str) -> str:
        return run(*self._enter, "sh", "-ec", script).strip()

    def write(self, path: str, text: str) -> None:
        self.sh(f"mkdir -p {Path(path).parent}; printf %s {shlex.quote(text)} >{path}")

    def show(self, name: str, unit: str = "lockstep") -> str:
        return self.sh(f"systemctl show --value -p {name} {unit}")

    def complete(self, request: Json, port: int = 8000) -> Json:
        body = shlex.quote(json.dumps(request))
        return json.loads(self.sh(f"curl -sS --noproxy '*' --fail-with-body -d {body} 127.0.0.1:{port}/v1/completions"))

    def serves(self, port: int = 8000) -> bool:
        reply = self.complete({"prompt": "Hello", "max_tokens": 3, "ignore_eos": True}, port)
        return reply["usage"]["completion_tokens"] == 3

    def reset(self) -> None:
        """Prints the journal, stops the units and drops their overrides."""
        print(self.sh("journalctl -n 60; systemctl stop 'lockstep*'; systemctl reset-failed"))
        self.sh("rm -rf /etc/systemd/system/lockstep*; systemctl daemon-reload")


@contextlib.contextmanager
def boot(files: Path, devices: Sequence[str] = ()) -> Iterator[Machine]:
    """`files` become /srv, and the package among them is installed. `devices` are names in /dev."""
    group = Path(CGROUPS[0], f"lockstep-test-{uuid.uuid4().hex}")
    group.mkdir()
    layers = tempfile.TemporaryDirectory()
    command = ["sh", "-ec", f'echo $$ >{group}/cgroup.procs; exec "$@"', "sh", "unshare", "-mpniuC", "--kill-child"]
    command += ["sh", "-ec", BOOT, "sh", layers.name, str(files), " ".join(devices)]
    container = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        (init,) = wait_until(
            lambda: [p for p in psutil.Process(container.pid).children() if p.name() == "systemd"], "it"
        )
        wait_until(Path(f"/proc/{init.pid}/root/run/systemd/private").exists, "systemd to listen")
        machine = Machine(init.pid)
        machine.sh("dpkg --install /srv/lockstep_*.deb")
        yield machine
    finally:
        container.kill()
        container.wait()
        wait_until(lambda: "populated 0" in (group / "cgroup.events").read_text(), "the container to end")
        for folder, _, _ in os.walk(group, topdown=False):
            Path(folder).rmdir()
        layers.cleanup()
