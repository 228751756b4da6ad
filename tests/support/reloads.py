"""Changing a running daemon's config."""

from __future__ import annotations

import re
import signal
from pathlib import Path

from tests.support.daemon import Daemon, wait_until

OUTCOME = re.compile("reloaded the config|the reload was refused.*")


def reload(daemon: Daemon, config: Path, text: str) -> str:
    """Gives the log's verdict."""
    before = len(OUTCOME.findall(daemon.log()))
    config.write_text(text)
    daemon.process.send_signal(signal.SIGHUP)
    return wait_until(lambda: OUTCOME.findall(daemon.log())[before:], "the reload")[0]
