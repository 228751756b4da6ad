"""Masks reach the sampler of either backend. This needs no package beyond those of the other GPU tests."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.fixtures.schemas import of, strict
from tests.support.daemon import Daemon

SCHEMA = strict(
    name=of("string", minLength=2, maxLength=12),
    code=of("string", pattern="^[A-Z]{2}-[0-9]{3}$"),
    sizes=of("array", items=of("integer", minimum=-5, maximum=500), minItems=2, maxItems=4),
)
HELD = {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMA}}}


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 3])
def test_replies_follow_their_schema(serve: Callable[..., Daemon], tiny_model: Path, world: int) -> None:
    daemon = serve(tiny_model, world=world)
    settings = [{"n": 5, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2}]
    for fields in settings + ([{"temperature": 0}, {"n": 40}] if world == 1 else []):
        for choice in daemon.complete([5, 6, 7], max_tokens=450, seed=1, **HELD, **fields)["choices"]:
            value = json.loads(choice["text"])
            assert choice["finish_reason"] == "stop" and list(value) == ["name", "code", "sizes"]
            assert 2 <= len(value["name"]) <= 12 and re.fullmatch("[A-Z]{2}-[0-9]{3}", value["code"])
            assert 2 <= len(value["sizes"]) <= 4 and all(-5 <= size <= 500 for size in value["sizes"])


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2])
def test_late_masks_change_no_token(serve: Callable[..., Daemon], tiny_model: Path, world: int) -> None:
    """Short of `min_tokens`, each step waits for its mask. Under a schema that field has no other effect, but on
    drafts, which would change a GPU's rounding."""
    daemon = serve(tiny_model, {"scheduler.speculation": "off"}, world=world)
    request = HELD | {"max_tokens": 450, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "logprobs": 1}
    for seed in range(3):
        late, waiting = (
            daemon.complete([5, 6, 7], seed=seed, min_tokens=least, **request)["choices"] for least in (0, 450)
        )
        assert late == waiting and len(late[0]["logprobs"]["tokens"]) > 20
