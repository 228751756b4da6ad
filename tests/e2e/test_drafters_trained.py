"""How often drafts hit with trained weights, on chat prompts. Each test prints its figures."""

from __future__ import annotations

from collections.abc import Callable

import pytest

from tests.support.daemon import BUILD, LONG, Daemon, Json
from tests.support.drafting import OFF, counted

pytestmark = [
    pytest.mark.skipif(not LONG, reason="takes minutes: for the long run"),
    pytest.mark.timeout(3600),
]

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SETTINGS = {"scheduler.kv_cache_mb": 1024, "model.max_context": 1024, "scheduler.speculation": "drafter"}
DRAFTS = 3
QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Write a short email to my landlord about a leaking tap.",
    "A train covers 180 km in 2.5 hours. What is its mean speed? Show your steps.",
    "Tell me a story about a lighthouse keeper.",
    "What should I see on a weekend in Rome?",
    "What is the difference between a virus and a bacterium?",
    "Give me five tips for a job interview.",
)


def complete_chats(daemon: Daemon, questions: tuple[str, ...], **fields: object) -> list[Json]:
    """All in one batch, which is streamed since it may take minutes. Gives each one's prompt and token_ids."""
    chats = [{"messages": [{"role": "user", "content": question}]} for question in questions]
    prompts = [daemon.post("/tokenize", chat).ok()["tokens"] for chat in chats]
    choices: list[Json] = [{"prompt": prompt, "token_ids": []} for prompt in prompts]
    for event in daemon.stream(
        "/v1/completions", prompt=prompts, max_tokens=64, seed=1, return_token_ids=True, **fields
    ):
        for piece in event["choices"]:
            choices[piece["index"]]["token_ids"] += piece["token_ids"]
    return choices


def tokens_a_step(choices: list[Json], accepted: int) -> float:
    """Of one sequence, after its first token. Each step gives one token that was not a draft."""
    tokens = sum(len(choice["token_ids"]) - 1 for choice in choices)
    return tokens / (tokens - accepted)


def test_a_small_model_drafts_for_a_large_one(serve: Callable[..., Daemon]) -> None:
    daemon = serve(LARGE, SETTINGS | {"model.drafter": SMALL})
    figures = {}
    for temperature in (0, 0.7):
        with counted(daemon) as rise:
            choices = complete_chats(daemon, QUESTIONS, temperature=temperature)
        figures[temperature] = tokens_a_step(choices, rise["accepted_tokens"])
        print(f"at temperature {temperature}: {figures[temperature]:.2f} tokens a step; {rise}")
    assert figures[0] >= 2 and figures[0.7] >= 1.5


def test_a_trained_eagle3_head_is_accepted_as_often_as_in_pytorch(serve: Callable[..., Daemon]) -> None:
    """The head stays in the build's folder for the next run. It knows these forms of question, but not the topics."""
    from tests.fixtures.trained_eagle3 import questions, train_head
    from tests.support.draft_oracle import load_reference

    head, asked = train_head(BUILD / "trained-eagle3", SMALL), tuple(questions(("a mountain", "science")))
    daemon = serve(SMALL, SETTINGS | {"model.drafter": head})
    with counted(daemon) as rise:
        choices = complete_chats(daemon, asked, temperature=0, ignore_eos=True)
    assert choices == complete_chats(serve(SMALL, SETTINGS | OFF), asked, temperature=0, ignore_eos=True)

    reference = load_reference(SMALL, head)
    counts = [n for c in choices for n in reference.accepted_by_step(c["prompt"], c["token_ids"][:-1], DRAFTS)]
    by_position = [sum(count > position for count in counts) for position in range(DRAFTS)]
    print(f"{rise}: {tokens_a_step(choices, rise['accepted_tokens']):.2f} tokens a step")
    print(f"PyTorch accepts {sum(counts)}; by position {by_position}, in {len(counts)} steps")
    assert min(by_position) > 0 and rise["accepted_tokens"] == pytest.approx(sum(counts), rel=0.01)
