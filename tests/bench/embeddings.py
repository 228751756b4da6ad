"""Embeddings against plain prefill: the same inputs, in the same batches, on the same daemon."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.fixtures.embedders import add_sentence_files
from tests.support.daemon import Daemon, Json

BATCH_INPUTS = 32


def link_embedder(model: Path, mode: str) -> Path:
    """The same weights with the files of sentence-transformers. It keeps its head, so it also generates."""
    folder = model.with_name(f"{model.name}-{mode}")
    folder.mkdir(exist_ok=True)
    for file in model.iterdir():
        (folder / file.name).unlink(missing_ok=True)
        (folder / file.name).symlink_to(file.absolute())
    return add_sentence_files(folder, mode)


def _tokens_per_second(daemon: Daemon, path: str, bodies: Sequence[Json], tokens: int, concurrency: int) -> float:
    """The client's JSON is written before the clock starts, and read after it stops."""
    encoded = [json.dumps(body).encode() for body in bodies]
    with ThreadPoolExecutor(max(concurrency // BATCH_INPUTS, 1)) as pool:
        started = time.perf_counter()
        replies = list(pool.map(lambda body: daemon.post(path, body), encoded))
        seconds = time.perf_counter() - started
    usages = [reply.ok()["usage"] for reply in replies]
    assert sum(usage["prompt_tokens"] for usage in usages) == tokens
    assert not any(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages), "a prompt was cached"
    return tokens / seconds


def rates(daemon: Daemon, prompts: Sequence[list[int]], concurrency: int) -> tuple[float, float]:
    """Prompt tokens a second: when they are embedded, and when each is completed by one token."""
    batches = [prompts[first : first + BATCH_INPUTS] for first in range(0, len(prompts), BATCH_INPUTS)]
    embeddings = [{"input": batch, "encoding_format": "base64"} for batch in batches]
    completions = [{"prompt": batch, "max_tokens": 1, "temperature": 0, "cache_salt": "prefill"} for batch in batches]
    tokens = sum(map(len, prompts))
    return (
        _tokens_per_second(daemon, "/v1/embeddings", embeddings, tokens, concurrency),
        _tokens_per_second(daemon, "/v1/completions", completions, tokens, concurrency),
    )
