"""Reads an adapter as the front does, without a daemon."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

import numpy as np

from tests.support.daemon import BUILD, SANITIZER_REPORT, Json

PACK = BUILD / "tests/tools/model/pack"


def run_pack(model: Path, adapter: Path | str, **options: object) -> subprocess.CompletedProcess[str]:
    command = [PACK, model, adapter, *(f"{key}={value}" for key, value in options.items())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode in (0, 1) and not SANITIZER_REPORT.search(done.stderr), done.stderr
    return done


def pack(model: Path, adapter: Path | str, **options: object) -> Json:
    done = run_pack(model, adapter, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(model: Path, adapter: Path | str, **options: object) -> str:
    done = run_pack(model, adapter, **options)
    assert done.returncode == 1, done.stdout
    return done.stderr


def values_of(packed: bytes, tensor: Json) -> np.ndarray:
    stored = {"f32": np.float32, "f16": np.float16, "bf16": np.uint16}[tensor["type"]]
    values = np.frombuffer(packed, stored, np.prod(tensor["shape"]), tensor["offset"]).reshape(tensor["shape"])
    return (values.astype(np.uint32) << 16).view(np.float32) if tensor["type"] == "bf16" else values
