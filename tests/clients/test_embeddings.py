"""Embeddings against sentence-transformers itself, on the folders that it reads and on those that it saves."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from tests.fixtures.embedders import (
    MODES,
    SETTINGS_FILE,
    add_sentence_files,
    update_json,
    write_like_e5,
    write_like_qwen3,
)
from tests.fixtures.vocabularies import CORPUS
from tests.support.daemon import Daemon
from tests.support.embeddings import FLOAT32_ERROR, embed, errors
from tests.support.examples import fetch_default_model
from tests.support.oracle import BF16_ALLOWANCE

pytestmark = pytest.mark.gpu

Serve = Callable[..., Daemon]

TEXTS = [*CORPUS, " spaces around \n", "a", "an </s> within", " ".join(CORPUS[:2])]
CHUNKED = {"scheduler.max_batch_tokens": 48, "scheduler.max_sequences": 8}


def load(folder: Path, dtype: str = "float32", **options: Any) -> Any:
    from sentence_transformers import SentenceTransformer

    arguments = {"device": "cpu", "local_files_only": True, "model_kwargs": {"dtype": dtype}}
    return SentenceTransformer(str(folder), **arguments, **options)


def expect_same(
    daemon: Daemon,
    folder: Path,
    texts: list[str] = TEXTS,
    fields: dict[str, object] | None = None,
    encoding: dict[str, object] | None = None,
    **options: Any,
) -> None:
    """In a batch and alone. `fields` go to the daemon, `encoding` to `encode`, and `options` to the loader."""
    expected = load(folder, **options).encode(texts, **encoding or {})
    bound = FLOAT32_ERROR
    if daemon.backend == "cuda":
        bound = (
            BF16_ALLOWANCE * errors(load(folder, "bfloat16", **options).encode(texts, **encoding or {}), expected).max()
        )
    batch = embed(daemon, texts, **fields or {})
    alone = np.concatenate([embed(daemon, text, cache_salt="alone", **fields or {}) for text in texts])
    worst = max(errors(batch, expected).max(), errors(alone, expected).max())
    print(f"worst error {worst:.2g}, of {bound:.2g} allowed")
    assert worst <= bound


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_in_the_old_files_and_in_those_that_are_saved_now(mode: str, serve: Serve, tmp_path: Path) -> None:
    old = add_sentence_files(write_like_qwen3(tmp_path / "old"), mode, normalizes=mode == "lasttoken")
    load(old).save(str(tmp_path / "new"), create_model_card=False)
    assert '"pooling_mode"' in (tmp_path / "new/1_Pooling/config.json").read_text()
    for folder in (old, tmp_path / "new"):
        expect_same(serve(folder, CHUNKED), folder)


def test_a_model_like_e5_gets_its_eos_and_is_truncated_alike(serve: Serve, tmp_path: Path) -> None:
    """transformers 5 ignores add_eos_token in the file, so it is given what version 4 took from there."""
    folder = write_like_e5(tmp_path)
    texts = [*CORPUS, " ".join(CORPUS)]
    specials = {"add_bos_token": True, "add_eos_token": True}
    expect_same(serve(folder, world=2), folder, texts, {"truncate_prompt_tokens": -1}, processor_kwargs=specials)


def test_a_default_prompt_fewer_dimensions_and_truncation_from_the_left(serve: Serve, tmp_path: Path) -> None:
    folder = write_like_qwen3(tmp_path, "mean")
    update_json(folder / SETTINGS_FILE, {"default_prompt_name": "query", "truncate_dim": 40})
    update_json(folder / "tokenizer_config.json", {"truncation_side": "left", "model_max_length": 30})
    daemon, cut = serve(folder), {"truncate_prompt_tokens": -1}
    expect_same(daemon, folder, TEXTS, cut)
    expect_same(daemon, folder, TEXTS, cut | {"dimensions": 24}, {"truncate_dim": 24, "normalize_embeddings": True})


def test_an_adapter_that_sentence_transformers_saved(serve: Serve, tmp_path: Path) -> None:
    import peft
    import torch

    base, tuned = write_like_qwen3(tmp_path / "base"), tmp_path / "tuned"
    trained = load(base)
    torch.manual_seed(0)
    options = {"target_modules": "all-linear", "init_lora_weights": False}
    trained.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", **options))
    trained.save(str(tuned), create_model_card=False)
    daemon = serve(base, {"adapter.tuned.path": tuned, "lora.memory_mb": 8})
    expect_same(daemon, tuned, TEXTS, {"model": "tuned"})
    assert errors(embed(daemon, TEXTS, model="tuned"), embed(daemon, TEXTS)).min() > 0.1


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_trained_weights(mode: str, serve: Serve, tmp_path: Path) -> None:
    """SmolLM2's, whose rows have the few huge values that random weights lack."""
    folder = add_sentence_files(shutil.copytree(fetch_default_model(), tmp_path / "model"), mode)
    expect_same(serve(folder), folder)
