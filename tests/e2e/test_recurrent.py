"""A model with recurrent layers under everything that the scheduler does to a sequence.

On the CPU each answer must have the bits that it has alone, in one chunk, with no cache and no drafts. On a GPU the
batch changes the rounding, so there transformers judges each one.
"""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pytest

from tests.e2e.test_structured_output_gpu import HELD
from tests.e2e.test_windows import GREEDY, complete
from tests.fixtures.checkpoints import Tensors
from tests.fixtures.embedders import add_sentence_files
from tests.fixtures.hybrids import write_hybrid
from tests.fixtures.schemas import of
from tests.fixtures.vocabularies import TOKENS, UNKNOWN_ID
from tests.support.daemon import LONG, Daemon, Settings, wait_until
from tests.support.embeddings import Judge, embed
from tests.support.faults import Listeners, kill, wait_for_incarnation
from tests.support.layouts import Layout
from tests.support.oracle import Answer, Oracle, ask, random_prompts

Serve = Callable[..., Daemon]
Check = Callable[..., None]

ALONE = {"scheduler.max_sequences": 1, "scheduler.max_batch_tokens": 2048, "scheduler.prefix_cache": "false"}
CHUNKED = {"scheduler.max_sequences": 8, "scheduler.max_batch_tokens": 100, "scheduler.kv_cache_mb": 64}
NGRAM = CHUNKED | {"scheduler.speculation": "ngram"}
# A state takes nearly 1 MiB, so this holds four sequences, and not all of their replies.
CRAMPED = NGRAM | {"scheduler.kv_cache_mb": 5, "model.max_context": 1024}
# Random weights copy nothing. With two tokens to choose from, some drafts hit and some miss.
TWO_TOKENS = {"logit_bias": {"300": 100, "301": 100}, "frequency_penalty": 0.3}
ONE_RANK = Layout(1, 1)


def poison(tensors: Tensors) -> None:
    """With a logit of zero the token is never the likeliest, so no healthy request samples it."""
    tensors["embed_tokens.weight"][UNKNOWN_ID] = np.nan
    tensors["lm_head.weight"][UNKNOWN_ID] = 0


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Its third layer of four attends."""
    changes = {"max_position_embeddings": 32768, "tie_word_embeddings": False}
    return write_hybrid(tmp_path_factory.mktemp("recurrent"), "qwen3_5_text", changes, poison)


@pytest.fixture(scope="module")
def oracle(model: Path) -> Oracle:
    return Oracle(model)


@pytest.fixture(scope="module")
def alone(model: Path, backend: str) -> Iterator[Daemon | None]:
    if backend != "cpu":
        yield None
        return
    with Daemon(model, ALONE) as started:
        yield started


@pytest.fixture(scope="module")
def chunked(model: Path, backend: str) -> Iterator[Daemon]:
    """Each test uses its own prompts, so it finds the slots and blocks of the others, but no hits."""
    with Daemon(model, NGRAM, backend=backend) as started:
        yield started


@pytest.fixture
def check(alone: Daemon | None, oracle: Oracle, backend: str) -> Check:
    def judge(answers: Sequence[Answer], **fields: object) -> None:
        if alone:
            for answer in dict.fromkeys(answers):
                if len(answer.logprobs) > len(answer.generated):
                    assert answer == ask(alone, answer.prompt, len(answer.generated))
                else:
                    assert [answer] == complete(alone, [list(answer.prompt)], len(answer.generated), **fields)[0]
            return
        comparison = oracle.compare(answers)
        if "logit_bias" in fields:  # the bias chose the tokens, so they are judged only by their logprobs
            comparison = dataclasses.replace(comparison, is_generated=np.zeros_like(comparison.is_generated))
        comparison.check(backend)

    return judge


def prompts_of(*lengths: int, seed: int) -> list[list[int]]:
    return random_prompts(lengths, TOKENS, seed)


def start(serve: Serve, model: Path, settings: Settings, layout: Layout) -> Daemon:
    return serve(model, dict(settings) | layout.settings, world=layout.ranks)


@pytest.mark.gpu
def test_batches_and_chunks(chunked: Daemon, check: Check, oracle: Oracle, backend: str) -> None:
    """Eleven sequences share eight slots. As they start and end, a GPU pads their steps to the sizes of its graphs."""
    answers, _ = complete(chunked, prompts_of(1, 2, 3, 4, 31, 33, 64, 65, 101, 230, 5, seed=1), 12)
    answers.append(ask(chunked, *prompts_of(250, seed=2), 3))
    for count in (3, 5, 7):
        answers += complete(chunked, prompts_of(*[2] * count, seed=count), 6)[0]
    check(answers)
    oracle.compare(answers[8:12]).check(backend)
    assert chunked.status()["kv_pages_used"] == 0


@pytest.mark.gpu
def test_cache_hits(chunked: Daemon, check: Check) -> None:
    system, first, second, third, turn = prompts_of(330, 110, 110, 110, 20, seed=10)
    answers: list[Answer] = []

    def cached(prompts: list[list[int]], tokens: int, **fields: object) -> int:
        new, cached_tokens = complete(chunked, prompts, tokens, **fields)
        answers.extend(new)
        return cached_tokens

    assert cached([system + first, system + second], 4) == 320, "prompts that come together share their start"
    assert cached([system + third], 50) == 320, "and so does a later one"
    assert cached([system + third + list(answers[-1].generated) + turn], 4) == 480, "the next turn of a chat"
    assert cached([system + third[:-30] + turn], 4) == 384, "one whose template has dropped the thinking"
    assert cached([system + third], 4) == 384, "a repeated prompt"
    hits = chunked.status()["prefix_cache_hits"]
    assert cached([first + second], 4, n=3) == 0
    assert chunked.status()["prefix_cache_hits"] - hits == 2 * 160, "the later choices of a prompt"
    check(answers)


@pytest.mark.gpu
def test_rejected_drafts(chunked: Daemon, check: Check) -> None:
    before = chunked.status()
    answers, _ = complete(chunked, prompts_of(70, 9, seed=20), 100, **TWO_TOKENS)
    drafted, accepted = (chunked.status()[key] - before[key] for key in ("drafted_tokens", "accepted_tokens"))
    assert drafted > accepted > 0
    # A snapshot of a reply with drafts has absorbed only the accepted ones.
    more, cached_tokens = complete(chunked, [[*answers[0].prompt, *answers[0].generated]], 4, **TWO_TOKENS)
    assert cached_tokens >= 128
    check(answers + more, **TWO_TOKENS)


@pytest.mark.gpu
def test_late_masks(model: Path, serve: Serve, backend: str) -> None:
    """Short of `min_tokens`, each step waits for its mask. Under a schema that field has no other effect. The two
    would draft differently, which changes a GPU's rounding."""
    chunked = serve(model, CHUNKED | {"scheduler.speculation": "auto" if backend == "cpu" else "off"})
    request = HELD | {"max_tokens": 450, "repetition_penalty": 1.2, "logprobs": 1}
    for seed in range(3):
        late, waiting = (
            chunked.complete([5, 6, 7], seed=seed, min_tokens=least, **request)["choices"] for least in (0, 450)
        )
        assert late == waiting and len(late[0]["logprobs"]["tokens"]) > 20


@pytest.mark.gpu
def test_masks_that_come_too_late(model: Path, serve: Serve) -> None:
    """So wide a schema is followed on other threads. A step does not wait for that, and its row is computed again.
    Drafts would change the number of steps, and a GPU's rounding."""
    chunked = serve(model, CHUNKED | {"scheduler.speculation": "off"})
    wide = of("object", properties={f"{n:04}": of("null") for n in range(4000)})
    request = {"response_format": {"type": "json_schema", "json_schema": {"name": "wide", "schema": wide}}}
    request |= {"max_tokens": 40, "logprobs": 1}
    steps = [chunked.status()["steps"]]
    replies = []
    for least in (0, 40):
        replies.append(chunked.complete([8, 9], seed=1, min_tokens=least, **request)["choices"])
        steps.append(chunked.status()["steps"])
    assert replies[0] == replies[1]
    assert steps[1] - steps[0] > steps[2] - steps[1] + 1, "more than the one step that overlaps the end"


@pytest.mark.gpu
def test_a_state_that_is_not_finite_or_was_abandoned_reaches_nobody(chunked: Daemon, check: Check) -> None:
    healthy, other = prompts_of(260, 70, seed=30)
    body = {"prompt": [*healthy[:150], UNKNOWN_ID, *healthy[151:]], "max_tokens": 4}
    for fields in ({}, {"n": 4}):
        assert chunked.post("/v1/completions", body | fields).error(500)["code"] == "logits_not_finite"
    with chunked.stream("/v1/completions", prompt=other, max_tokens=1500, **GREEDY) as stream:
        next(stream)
    wait_until(lambda: chunked.status()["kv_pages_used"] == 0, "their last steps")
    check(complete(chunked, [healthy, healthy[:151], other, other[:1]], 6)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("caches", ["true", "false"][: 1 + LONG])
def test_preemption(caches: str, model: Path, serve: Serve, check: Check, backend: str) -> None:
    """A GPU's pages take half the memory, so its replies must be longer."""
    daemon = serve(model, CRAMPED | {"scheduler.prefix_cache": caches})
    answers, _ = complete(daemon, prompts_of(20, 24, 28, 30, seed=40), 300 if backend == "cpu" else 750, **TWO_TOKENS)
    assert daemon.status()["preemptions"] > 0 and daemon.status()["accepted_tokens"] > 0
    daemon.stop()
    check(answers, **TWO_TOKENS)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [Layout(1, 4), *([Layout(1, 2), Layout(1, 3)] if LONG else [])], ids=str)
def test_a_pipeline(layout: Layout, model: Path, serve: Serve, check: Check) -> None:
    """With four stages, three have no attention and one has no recurrent layer."""
    daemon = start(serve, model, NGRAM, layout)
    prompts = prompts_of(150, 33, 2, seed=50)
    answers, _ = complete(daemon, prompts, 40, **TWO_TOKENS)
    again, cached_tokens = complete(daemon, prompts[:1], 4, **TWO_TOKENS)
    assert cached_tokens == 96 and daemon.status()["accepted_tokens"] > 0
    daemon.stop()
    check(answers + again, **TWO_TOKENS)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [Layout(3, 1), *([Layout(2, 2), Layout(4, 1)] if LONG else [])], ids=str)
def test_ranks_that_share_the_heads(layout: Layout, model: Path, serve: Serve, oracle: Oracle, backend: str) -> None:
    """Three ranks have states and pages of different sizes, in the same blocks."""
    daemon = start(serve, model, CHUNKED, layout)
    prompts = prompts_of(150, 33, seed=60)
    answers, _ = complete(daemon, prompts, 8)
    again, cached_tokens = complete(daemon, prompts[:1], 8)
    daemon.stop()
    assert cached_tokens == 96 and (backend != "cpu" or again == answers[:1])
    oracle.compare(answers + again).check(backend)


@pytest.mark.gpu
def test_recovery(model: Path, serve: Serve, check: Check) -> None:
    daemon = serve(model, CHUNKED)
    (prompt,) = prompts_of(130, seed=70)
    with Listeners(daemon, [{"prompt": prompt, "max_tokens": 30_000, **GREEDY}]) as streams:
        (choice,) = streams.all[0].choices
        streams.wait_for_tokens()
        wait_for_incarnation(daemon, kill(daemon))
        streams.wait_for_tokens()
        tokens = len(choice.tokens)
    daemon.stop()
    check([Answer(tuple(prompt), tuple(choice.tokens[:tokens]), tuple(map(float, choice.logprobs[:tokens])))])


@pytest.mark.parametrize("mode", ["lasttoken", "mean"][: 1 + LONG])
def test_embeddings(mode: str, model: Path, serve: Serve, tmp_path: Path) -> None:
    embedder = shutil.copytree(model, tmp_path / "embedder")
    add_sentence_files(embedder, mode)
    daemon = serve(embedder, CHUNKED)
    inputs = prompts_of(150, 33, 1, seed=80)
    together = embed(daemon, inputs)
    assert np.array_equal(together, np.concatenate([embed(daemon, [each]) for each in inputs]))
    assert daemon.status()["prefix_cache_hits"] == (96 if mode == "lasttoken" else 0)
    Judge(embedder, "cpu").check(together, inputs, mode)


def test_a_model_without_attention(serve: Serve, tmp_path: Path) -> None:
    changes = {"num_hidden_layers": 2, "layer_types": ["linear_attention"] * 2}
    model = write_hybrid(tmp_path, "qwen3_5_text", changes)
    daemon = serve(model, CHUNKED)
    (first, _), (again, cached_tokens) = (complete(daemon, prompts_of(150, seed=90), 8) for _ in range(2))
    assert cached_tokens == 96 and again == first
    Oracle(model).compare(first).check("cpu")
