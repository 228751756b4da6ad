"""Asks the daemon for embeddings, and judges them by transformers' hidden states."""

from __future__ import annotations

import base64
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tests.support.daemon import Daemon
from tests.support.oracle import BF16_ALLOWANCE

ROUTE = "/v1/embeddings"
# Of a vector's length. The CPU backend computes in float32, so only the order of its sums differs.
FLOAT32_ERROR = 1e-4

POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "lasttoken": lambda rows: rows[-1],
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / np.sqrt(len(rows)),
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
    "max": lambda rows: rows.max(0),
}


def vectors_of(reply: Any) -> np.ndarray:
    assert [entry["index"] for entry in reply["data"]] == list(range(len(reply["data"])))
    values = [entry["embedding"] for entry in reply["data"]]
    rows = [np.frombuffer(base64.b64decode(each), "<f4") if isinstance(each, str) else each for each in values]
    return np.array(rows, np.float32)


def embed(daemon: Daemon, inputs: object, **fields: object) -> np.ndarray:
    return vectors_of(daemon.post(ROUTE, {"input": inputs, "encoding_format": "base64", **fields}).ok())


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Of each vector, as a share of its length."""
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


class Judge:
    """The bare model in transformers, with PEFT's adapter if one is given. A GPU is held to the error of bfloat16."""

    def __init__(self, model: Path, backend: str, adapter: Path | None = None) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        types = [torch.float32, torch.bfloat16] if backend == "cuda" else [torch.float32]
        self._models = [transformers.AutoModel.from_pretrained(model, dtype=each) for each in types]
        if adapter:
            import peft

            options = {"autocast_adapter_dtype": False}
            self._models = [peft.PeftModel.from_pretrained(each, adapter, **options) for each in self._models]

    def _vectors(self, model: Any, inputs: Sequence[Sequence[int]], mode: str, normalizes: bool) -> np.ndarray:
        import torch

        with torch.no_grad():
            states = {ids: model(torch.tensor([ids])).last_hidden_state[0] for ids in set(map(tuple, inputs))}
        pooled = np.array([POOLINGS[mode](states[tuple(ids)].double().numpy()) for ids in inputs])
        return unit(pooled) if normalizes else pooled

    def check(
        self, actual: np.ndarray, inputs: Sequence[Sequence[int]], mode: str = "lasttoken", normalizes: bool = True
    ) -> None:
        truth, *rounded = (self._vectors(model, inputs, mode, normalizes) for model in self._models)
        bound = BF16_ALLOWANCE * errors(rounded[0], truth).max() if rounded else FLOAT32_ERROR
        worst = errors(actual, truth).max()
        print(f"{len(inputs)} vectors by {mode}: worst error {worst:.2g}, of {bound:.2g} allowed")
        assert worst <= bound
