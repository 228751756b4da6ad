"""One tab of a headless Chromium, driven over the DevTools protocol's pipe. It reaches nothing but loopback."""

from __future__ import annotations

import base64
import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any

from tests.support.daemon import Json, wait_until

# Every name under .test resolves to loopback, as a rebinding attacker's would. No other name resolves.
NAMES = "MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
OPTIONS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # which containers do not allow, and only our own pages are loaded
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--log-level=3",
    "--no-proxy-server",
    f"--host-resolver-rules={NAMES}",
]
SECONDS = 30


class Browser:
    def __init__(self, profile: Path) -> None:
        self.events: list[Json] = []
        self._calls = 0
        self._session: Json = {}
        self._unread = b""
        self._pipe, theirs = socket.socketpair()
        self._pipe.settimeout(SECONDS)
        with theirs:
            # Chromium reads descriptor 3 and writes to 4.
            command = ["sh", "-c", 'exec chromium "$@" 3<&0 4<&0 </dev/null', "sh", *OPTIONS]
            env = os.environ | dict.fromkeys(("XDG_CONFIG_HOME", "XDG_CACHE_HOME"), str(profile))
            self._process = subprocess.Popen([*command, f"--user-data-dir={profile}"], stdin=theirs, env=env)
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setDeviceMetricsOverride", width=1360, height=860, deviceScaleFactor=1, mobile=False)

    def close(self) -> None:
        self._pipe.close()
        self._process.terminate()
        self._process.wait(SECONDS)

    def _receive(self) -> Json:
        while b"\0" not in self._unread:
            more = self._pipe.recv(1 << 16)
            assert more, "Chromium has ended, or is not installed"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def call(self, method: str, **params: object) -> Json:
        self._calls += 1
        self._pipe.sendall(
            json.dumps({"id": self._calls, "method": method, "params": params, **self._session}).encode()
        )
        self._pipe.sendall(b"\0")
        while (message := self._receive()).get("id") != self._calls:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def seen(self, method: str) -> list[Json]:
        """The parameters of each such event since `open`."""
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, script: str) -> Any:
        done = self.call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in done, done["exceptionDetails"]
        return done["result"].get("value")

    def wait_for(self, script: str) -> Any:
        return wait_until(lambda: self.evaluate(script), script, SECONDS)

    def open(self, url: str) -> None:
        self.events.clear()
        self.call("Page.navigate", url=url)
        self.wait_for(f"location.href === {json.dumps(url)} && document.readyState === 'complete'")

    def texts(self, selector: str) -> list[str]:
        """Of the visible elements that match."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(each => each.checkVisibility()).map(each => each.textContent)")

    def enter(self, selector: str, text: str) -> None:
        """Types into a field, and presses Enter."""
        field = f"document.querySelector({json.dumps(selector)})"
        self.wait_for(f"{field}.checkVisibility()")
        self.evaluate(f"{field}.focus()")
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def screenshot(self, path: Path) -> None:
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
