"""Prometheus's own programs, as `make test` unpacks them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from tests.support.daemon import ROOT, Json, wait_until


def program(name: str) -> str:
    found = shutil.which(name, path=f"{os.environ['PATH']}:{ROOT / 'build/tools'}")
    assert found, f"{name} is missing; `make build/tools/{name}` fetches it"
    return found


def promtool(*arguments: object, text: str = "") -> tuple[int, list[str]]:
    command = [program("promtool"), *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    return done.returncode, (done.stdout + done.stderr).splitlines()


class Prometheus:
    def __init__(self, port: int) -> None:
        self._url = f"http://127.0.0.1:{port}/api/v1/"

    def get(self, path: str, **fields: str) -> Json:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self._url}{path}?{urllib.parse.urlencode(fields)}", timeout=60) as reply:
            return json.load(reply)["data"]

    def values(self, query: str) -> list[float]:
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]


@contextlib.contextmanager
def prometheus(folder: Path, job: Mapping[str, object], rule_files: Sequence[Path]) -> Iterator[Prometheus]:
    """A server on loopback that scrapes `job` five times a second."""
    config, log = folder / "prometheus.yaml", folder / "prometheus.log"
    periods = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    config.write_text(
        json.dumps({"global": periods, "rule_files": list(map(str, rule_files)), "scrape_configs": [job]})
    )
    options = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data", "--web.listen-address=127.0.0.1:0"]
    with log.open("w") as output, psutil.Popen([program("prometheus"), *options], stderr=output) as server:
        try:
            wait_until(lambda: re.search("Server is ready", log.read_text()) or server.poll(), "Prometheus", 60)
            assert server.poll() is None, log.read_text()
            (port,) = {each.laddr.port for each in server.net_connections() if each.status == psutil.CONN_LISTEN}
            yield Prometheus(port)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                server.kill()
