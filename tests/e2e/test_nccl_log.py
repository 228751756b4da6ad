"""The real NCCL's log. The other tests of the log need packages that a GPU run does without."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.support.daemon import Daemon


@pytest.mark.gpu
@pytest.mark.gpu_only
def test_nccl_logs_to_its_ranks_file(serve: Callable[..., Daemon], tiny_model: Path, tmp_path: Path) -> None:
    daemon = serve(tiny_model, {"log.directory": tmp_path, "log.format": "json"}, world=2, env={"NCCL_DEBUG": "INFO"})
    daemon.stop()
    for rank in "01":
        lines = map(json.loads, (tmp_path / f"rank-{rank}.log").read_text(encoding="utf-8").splitlines())
        assert any("NCCL INFO" in line["message"] and line["rank"] == rank for line in lines)
