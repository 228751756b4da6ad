"""Each drafter against its version in PyTorch. A wrong tap, norm or position changes no answer, and shows only here."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from tests.fixtures.drafters import two_tokens
from tests.fixtures.vocabularies import TOKENS
from tests.support.daemon import BUILD, LONG, Daemon, Json
from tests.support.drafting import EVERY_DRAFTER, EXACT, KINDS, Pair, counted, write_pair
from tests.support.layouts import Layout
from tests.support.oracle import BF16_ALLOWANCE, FLOAT32_MEAN_ERROR, FLOAT32_WORST_ERROR, random_prompts

DRAFT_LOGITS = BUILD / "tests/tools/model/draft_logits"
DRAFTS = 3
# Of each step after the prompt: how many tokens it checks, how many of those are right, and how many it drafts. They
# take the text over a page's border, and the one that drafts nothing must still fill the drafter's KV cache.
SCRIPT = [(3, 3, 3), (3, 1, 3), (3, 0, 3), (2, 2, 0), (0, 0, 2), (3, 2, 3), (3, 3, 1), (1, 0, 3)]
ON_GPU = (*KINDS, "eagle3.1", "eagle3-speculators", "dflash-16", "dflash-speculators", "recurrent@qwen3_5")


def marked(names: tuple[str, ...]) -> list[object]:
    return [pytest.param(name, marks=[pytest.mark.gpu] if name in ON_GPU else []) for name in names]


def listed(tokens: list[int]) -> str:
    return ",".join(map(str, tokens))


def run_tool(backend: str, pair: Pair, steps: list[str], output: Path) -> list[Json]:
    command = [DRAFT_LOGITS, backend, pair.served, pair.drafter or "mtp", output, *steps]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stderr}"
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("name", marked(EVERY_DRAFTER))
def test_draft_logits_match_pytorch(name: str, backend: str, tmp_path: Path) -> None:
    """The prompt comes in two chunks. The steps check the target's greedy tokens, spoilt where SCRIPT says."""
    import torch

    from tests.support.draft_oracle import load_reference

    pair = write_pair(tmp_path, name)
    exact = load_reference(pair.served, pair.drafter)
    (prompt,) = random_prompts([25], TOKENS)
    greedy = list(prompt)
    for _ in range(1 + sum(right + 1 for _, right, _ in SCRIPT) + DRAFTS):
        greedy.append(int(exact.target(torch.tensor([greedy]), use_cache=False).logits[0, -1].argmax()))
    steps, known = [f"p:0:{listed(prompt[:14])}", f"p:{DRAFTS}:{listed(prompt[14:])}"], len(prompt) + 1
    for checked, right, drafts in SCRIPT:
        tokens = [token ^ (index == right) for index, token in enumerate(greedy[known : known + checked])]
        steps.append(f"d:{drafts}:{listed(tokens)}")
        known += right + 1

    lines = run_tool(backend, pair, steps, tmp_path / "logits")
    text, proposals = list(prompt), []
    for line in lines:
        text = text + line["tokens"]
        proposals += [(text, line["drafts"])] if line["drafts"] else []
    expected = torch.cat([exact.logits(*proposal) for proposal in proposals])
    ours = torch.from_numpy(np.fromfile(tmp_path / "logits", "<f4")).view_as(expected)
    errors = (ours - expected).abs()
    print("the worst error of each draft:", errors.amax(-1))
    assert len(ours) == DRAFTS + sum(drafts for _, _, drafts in SCRIPT)
    assert [exact.likeliest(row) for row in ours] == [token for _, drafts in proposals for token in drafts]
    if backend == "cpu":
        assert text == greedy[:known] and [line["accepted"] for line in lines[2:]] == [right for _, right, _ in SCRIPT]
        assert errors.mean() <= FLOAT32_MEAN_ERROR and errors.max() <= FLOAT32_WORST_ERROR
        return
    rough = load_reference(pair.served, pair.drafter, "bfloat16")
    allowed = BF16_ALLOWANCE * (torch.cat([rough.logits(*proposal) for proposal in proposals]) - expected).abs()
    print("allowed:", allowed.amax(-1))
    assert errors.mean(-1).median() <= allowed.mean(-1).median()
    # An MTP layer's router has near ties, at which one row may rightly take another expert.
    assert errors.max() <= allowed.max() or "moe" in name


WORLDS = [(name, Layout(1, 1)) for name in KINDS] + [("eagle3", Layout(1, 3)), ("dflash", Layout(2, 2))]
WORLDS += [
    ("eagle3", Layout(3, 1)),
    ("model", Layout(2, 1)),
    ("recurrent@qwen3_5", Layout(2, 2)),
    ("mtp@qwen3_5", Layout(2, 1)),
    ("eagle3@windows", Layout(1, 1)),
]
MORE_WORLDS = [(name, layout) for name in KINDS for layout in (Layout(3, 1), Layout(1, 2), Layout(2, 2))]


@pytest.mark.parametrize(("name", "layout"), dict.fromkeys(WORLDS + MORE_WORLDS * LONG), ids=str)
def test_the_daemon_keeps_the_drafts_that_pytorch_would(
    name: str, layout: Layout, serve: Callable[..., Daemon], tmp_path: Path
) -> None:
    """Between two tokens about every other draft hits, so the counts agree only if nearly every draft does. This
    covers what the tool does not: a batch, the scheduler's chunks, the prefix cache, ranks and stages."""
    from tests.support.draft_oracle import load_reference

    pair = write_pair(tmp_path, name, two_tokens)
    reference = load_reference(pair.served, pair.drafter)
    settings = {"scheduler.max_sequences": 4, "scheduler.max_batch_tokens": 40, "scheduler.kv_cache_mb": 64}
    daemon = serve(pair.served, pair.settings | settings | layout.settings, world=layout.ranks)
    prompts = random_prompts([70, 9], TOKENS, seed=1)
    length = {"dflash": 7, "medusa": 4}.get(name, DRAFTS)
    expected = None
    for is_cached in (False, True):
        with counted(daemon) as rise:
            choices = daemon.complete(prompts, max_tokens=30, temperature=0, **EXACT)["choices"]
        # The last token is never a draft.
        expected = expected or [
            count
            for prompt, choice in zip(prompts, choices, strict=True)
            for count in reference.accepted_by_step(prompt, choice["token_ids"][:-1], length)
        ]
        assert (rise["prefix_cache_hits"] > 0) == is_cached
        assert 0 < rise["accepted_tokens"] == sum(expected) < rise["drafted_tokens"], expected
