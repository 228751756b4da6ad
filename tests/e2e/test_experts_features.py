"""Experts together with the rest of the engine."""

from __future__ import annotations

from pathlib import Path

import pytest

from tests.e2e.test_experts import Serve, World, write
from tests.e2e.test_speculation import among
from tests.e2e.test_structured_output import holding
from tests.fixtures.vocabularies import TOKENS
from tests.support.daemon import Daemon, Json
from tests.support.oracle import random_prompts

CROWDED = {"scheduler.kv_cache_mb": 1, "scheduler.max_batch_tokens": 45, "scheduler.speculation": "ngram"}
# With heads so large, the least KV cache holds only a few of these contexts.
SMALL_CONTEXT = {"max_position_embeddings": 128, "rope_scaling": {"rope_type": "default"}, "head_dim": 256}
EXACT: Json = {"return_token_ids": True, "logprobs": 2, "seed": 1}


def exercise(daemon: Daemon) -> list[Json]:
    """The prompts share their first page, and their replies repeat themselves, so that drafts are made."""
    stem, *endings = random_prompts([40, *range(1, 13)], TOKENS)
    prompts = [stem + ending for ending in endings]
    free = daemon.complete(prompts, max_tokens=70, ignore_eos=True, **EXACT, **among(3))
    schema = {"type": "array", "items": {"enum": ["abc", "abd"]}, "minItems": 6}
    asking = [{"role": "user", "content": "abc"}]
    bound = daemon.chat(asking, n=3, max_tokens=40, return_token_ids=True, seed=1, **holding(schema))
    return free["choices"] + bound["choices"]


# The first stage of GLM has only its dense layer, and one rank of each of Mixtral's stages has no expert.
@pytest.mark.parametrize(
    ("name", "world"),
    [("glm4_moe", World(2, 2, stages=3)), ("mixtral-few", World(4, 4, stages=2)), ("gpt_oss", World(2, 1))],
    ids=str,
)
def test_drafts_cached_prefixes_preemption_grammars_and_stages_change_no_bit(
    name: str, world: World, serve: Serve, tmp_path: Path
) -> None:
    model = write(tmp_path, name, SMALL_CONTEXT)
    plain = world._replace(stages=1).serve(serve, model, **{"scheduler.prefix_cache": "false"})
    expected = exercise(plain)
    plain.stop()
    daemon = world.serve(serve, model, **CROWDED)
    assert exercise(daemon) == expected
    status = daemon.status()
    assert not [key for key in ("accepted_tokens", "prefix_cache_hits", "preemptions") if not status[key]]
