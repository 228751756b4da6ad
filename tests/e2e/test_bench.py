"""The benchmark's rows that compare two loads, on a tiny model and the CPU: their method, and not their figures."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import pytest

from tests.bench.measure import Bench
from tests.bench.rows import ROWS
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.fixtures.full_size import CONFIGS

NAMES = ["S1", "P1", "L1", "L2", "L3"]
SMALL = {"num_hidden_layers": 1}


def test_rows_for_adapters_and_the_prefix_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(CONFIGS, "tiny", make_config("llama", SMALL))
    write_checkpoint(tmp_path / "tiny", "llama", SMALL)
    rows = []
    for row in (row for row in ROWS if row.name in NAMES):
        work = replace(row.work, prompt_tokens=row.work.prompt_tokens * 3 // 16)
        rows.append(replace(row, work=work, model="tiny", backend="cpu", floor=None))

    bench = Bench(tmp_path, {"scheduler.kv_cache_mb": 64}, 1, "CPU", None)
    bench.write_models(rows)
    bench.run(rows)
    assert not bench.failures
    assert list(bench.results) == NAMES
