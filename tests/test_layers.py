"""The layer check passes the sources, and fails a copy of them with one include that crosses a layer."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import ROOT


@pytest.fixture
def sources(tmp_path: Path) -> Path:
    for folder in ("daemon", "lib", "proto"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def check(root: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run([ROOT / ".tools/check-layers"], cwd=root, capture_output=True, text=True, check=False)


def test_the_sources_keep_to_the_layers() -> None:
    done = check(ROOT)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("folder", "line"),
    [
        ("daemon/cluster/node", '#include "daemon/front/service.h"'),
        ("daemon/cluster", '#include "daemon/rank/worker.h"'),
        ("daemon/front", '#include "daemon/cluster/supervisor.h"'),
        ("daemon/front", '#include "lib/model/model.h"'),
        ("daemon/front/http", '#include "daemon/front/service.h"'),
        ("daemon/rank", '#include "daemon/config/config.h"'),
        ("daemon/rank", "#  include <daemon/config/config.h>"),
        ("daemon/net", '#include "../front/front.h"'),
        ("daemon/net", "#include <nccl.h>"),
        ("lib/sched", '#include "lib/model/model.h" /* not #include "proto/plan.h" */'),
        ("lib/api", "#include <uv.h>"),
    ],
)
def test_an_include_that_crosses_a_layer_is_named(sources: Path, folder: str, line: str) -> None:
    (sources / folder / "added.c").write_text(f'#include "lib/base/str.h"\n{line}\n')
    done = check(sources)
    assert done.returncode == 1
    assert set(done.stdout.splitlines()) == {f"{folder}/added.c:2:{line}"}


@pytest.mark.parametrize("folder", ["daemon/added", "lib/added"])
def test_a_new_folder_needs_a_rule(sources: Path, folder: str) -> None:
    (sources / folder).mkdir()
    (sources / folder / "added.c").touch()
    done = check(sources)
    assert done.returncode == 1
    assert f"{folder}/ has no rule" in done.stderr
