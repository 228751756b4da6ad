"""N-gram drafts over HTTP: that they change no answer, what they save, and that they back off."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import TINY, Tensors, make_config, write_checkpoint
from tests.support.daemon import Daemon, Json, wait_until
from tests.support.drafting import EXACT, OFF, answers_of, check_ends_inside_drafts, counted, same_choices
from tests.support.oracle import Oracle, random_prompts

PLAIN = OFF | {"scheduler.max_sequences": 16, "scheduler.max_batch_tokens": 72}
NGRAM = PLAIN | {"scheduler.speculation": "ngram"}
NOISY = {"temperature": 100}
TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The harbour opens at six in the morning, and the first ferry leaves twenty minutes later. Tickets are sold at the "
    "red kiosk beside the lighthouse. Bicycles travel free, but dogs must stay on the lower deck. In a storm the "
    "captain may cancel a crossing, and every passenger then gets the full fare back."
)

Serve = Callable[..., Daemon]


@pytest.fixture(scope="module")
def plain(tiny_model: Path, backend: str) -> Iterator[Daemon]:
    with Daemon(tiny_model, PLAIN, backend=backend) as started:
        yield started


@pytest.fixture(scope="module")
def drafting(tiny_model: Path, backend: str) -> Iterator[Daemon]:
    with Daemon(tiny_model, NGRAM, backend=backend) as started:
        yield started


def prompt_of(tokens: int, seed: int) -> list[int]:
    return random_prompts([tokens], TINY["vocab_size"], seed)[0]


def among(count: int) -> Json:
    """Random weights copy nothing. With so few tokens to choose from, some drafts hit and some miss."""
    return {"logit_bias": {str(token): 100 for token in range(300, 300 + count)}}


def foretelling(daemon: Daemon, prompt_tokens: int, seed: int, **fields: object) -> list[int]:
    """A prompt that holds most of its own reply under NOISY, since noise depends only on the seed and the position."""
    fields = EXACT | NOISY | fields
    return daemon.complete(prompt_of(prompt_tokens, seed), max_tokens=prompt_tokens, **fields)["choices"][0][
        "token_ids"
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0} | among(2),
        {"temperature": 0, "repetition_penalty": 1.02, "frequency_penalty": 0.3, "presence_penalty": 1} | among(2),
        {"temperature": 0.5, "top_p": 0.9, "n": 2, "echo": True} | among(2),
    ],
)
def test_drafts_change_no_bit(fields: Json, drafting: Daemon, plain: Daemon) -> None:
    with counted(drafting) as rise:
        for seed in range(4):
            same_choices(drafting, plain, prompt_of(40, seed), max_tokens=100, **fields)
    assert 0 < rise["accepted_tokens"] < rise["drafted_tokens"]
    assert plain.status()["drafted_tokens"] == 0


@pytest.mark.parametrize("fields", [{}, {"repetition_penalty": 50}, {"presence_penalty": 2, "frequency_penalty": 2}])
def test_sampled_drafts_change_no_bit(fields: Json, drafting: Daemon, plain: Daemon) -> None:
    prompts = [foretelling(plain, tokens, tokens, **fields) for tokens in (100, 70, 31)]
    with counted(drafting) as rise:
        same_choices(drafting, plain, prompts, max_tokens=110, **NOISY, **fields)
    assert 30 < rise["accepted_tokens"] < rise["drafted_tokens"]


def test_a_reply_ends_inside_a_draft_as_it_does_without(drafting: Daemon, plain: Daemon) -> None:
    check_ends_inside_drafts(drafting, plain, foretelling(plain, 60, 10), range(8, 20), **NOISY)


def test_the_next_turn_finds_only_accepted_rows_in_the_cache(drafting: Daemon, plain: Daemon) -> None:
    prompt, fields = prompt_of(40, 21), {"temperature": 0, "max_tokens": 140} | among(2)
    with counted(drafting) as rise:
        (first,) = same_choices(drafting, plain, prompt, **fields)
    assert 0 < rise["accepted_tokens"] < rise["drafted_tokens"]
    hits = drafting.status()["prefix_cache_hits"]
    same_choices(drafting, plain, prompt + first["token_ids"], **fields)
    assert drafting.status()["prefix_cache_hits"] - hits == 160


def test_a_client_that_hangs_up_leaves_nothing(drafting: Daemon, plain: Daemon) -> None:
    prompt = foretelling(plain, 300, 30)
    with counted(drafting) as rise:
        with drafting.stream("/v1/completions", prompt=prompt, max_tokens=1500, **EXACT, **NOISY) as stream:
            received = 0
            while received < 30:
                received += len(next(stream)["choices"][0]["token_ids"])
        wait_until(lambda: drafting.status()["kv_pages_used"] == 0, "its pages")
    assert rise["accepted_tokens"] > 0
    same_choices(drafting, plain, prompt, max_tokens=50, **NOISY)


def test_misses_stop_the_drafts(drafting: Daemon) -> None:
    with counted(drafting) as rise:
        drafting.complete(prompt_of(40, 40), max_tokens=500, temperature=5, **EXACT, **among(4))
    assert 0 < rise["drafted_tokens"] < 25


@pytest.mark.parametrize("choices", [64, 65])
def test_only_a_small_batch_has_drafts(choices: int, serve: Serve, tiny_model: Path) -> None:
    drafting = serve(tiny_model, NGRAM | {"scheduler.max_sequences": 80, "scheduler.max_batch_tokens": 512})
    with counted(drafting) as rise:
        drafting.complete([[300] * 4] * choices, max_tokens=20, temperature=0, **EXACT, **among(1))
    assert (rise["accepted_tokens"] > 0) == (choices == 64)


def test_adapters_and_preemption_on_three_ranks(tiny_model: Path, serve: Serve, tmp_path: Path) -> None:
    adapter = write_adapter(tmp_path / "tuned", make_config("llama"))
    settings = {"adapter.tuned.path": adapter, "scheduler.kv_cache_mb": 1}
    drafting, plain = (serve(tiny_model, base | settings, world=3) for base in (NGRAM, PLAIN))
    pages = drafting.status()["kv_pages_total"]
    prompts = [prompt_of(pages // 4 * 32 - 70, 50 + index) for index in range(4)]
    same_choices(drafting, plain, prompts, model="tuned", max_tokens=160, temperature=0, **among(2))
    status = drafting.status()
    assert status["preemptions"] > 0 and 0 < status["accepted_tokens"] < status["drafted_tokens"]
    assert status["kv_pages_used"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2])
def test_drafted_rows_match_transformers(world: int, serve: Serve, backend: str, tmp_path: Path) -> None:
    """With only two tokens that can be the likeliest, even a greedy reply without biases repeats itself."""

    def edit(tensors: Tensors) -> None:
        head = tensors["lm_head.weight"]
        head[301] = -head[300]
        head[:300] = head[302:] = 0

    model = write_checkpoint(tmp_path / "model", edit=edit)
    adapter = write_adapter(tmp_path / "tuned", make_config("llama"))
    daemon, oracle = serve(model, NGRAM | {"adapter.tuned.path": adapter}, world=world), Oracle(model)
    prompts = [prompt_of(tokens, 60 + tokens) for tokens in (25, 70, 150)]
    for name, folder, batch in (
        (daemon.model_name, None, prompts[:1]),
        (daemon.model_name, None, prompts),
        ("tuned", adapter, prompts[1:]),
    ):
        with daemon.turn(), counted(daemon) as rise:
            reply = daemon.complete(batch, model=name, max_tokens=64, temperature=0, **EXACT)
        print(rise)
        assert rise["drafted_tokens"] > 0
        oracle.compare(answers_of(batch, reply), folder).check(backend)
    status = daemon.status()
    assert 0 < status["accepted_tokens"] < status["drafted_tokens"]


@pytest.mark.gpu
def test_each_drafted_row_has_its_own_penalties(serve: Serve, tmp_path: Path) -> None:
    """All logits are zero, so the reply follows from the biases and the counts alone, on any backend. Tokens join in
    as the others are used up, and drafts miss there."""
    model = write_checkpoint(tmp_path, edit=lambda tensors: tensors["lm_head.weight"].fill(0))
    biases = {300: 100.0, 301: 99.75, 302: 99.5, 303: 87.25, 304: 77.125}
    scores, expected = dict(biases), []
    for _ in range(120):
        expected.append(max(scores, key=scores.__getitem__))
        scores[expected[-1]] -= 1
    daemon = serve(model, NGRAM)
    with counted(daemon) as rise:
        reply = daemon.complete([5, 6], max_tokens=120, temperature=0, frequency_penalty=1, logit_bias=biases, **EXACT)
    assert reply["choices"][0]["token_ids"] == expected
    assert 60 < rise["accepted_tokens"] < rise["drafted_tokens"]


def test_a_trained_model_copies_in_half_the_steps(serve: Serve) -> None:
    drafting, plain = (serve(TRAINED, settings | {"scheduler.kv_cache_mb": 64}) for settings in (NGRAM, PLAIN))
    messages = [{"role": "user", "content": f"Repeat this text exactly:\n\n{TEXT}"}]
    ours, expected = (
        daemon.chat(messages, max_tokens=90, temperature=0, logprobs=True) for daemon in (drafting, plain)
    )
    assert ours["choices"] == expected["choices"]
    assert ours["choices"][0]["message"]["content"].startswith(TEXT[:200])
    steps = [daemon.status()["steps"] for daemon in (drafting, plain)]
    print(f"{steps[0]} steps in place of {steps[1]}")
    assert 2 * steps[0] <= steps[1]
