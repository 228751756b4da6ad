"""lm-evaluation-harness gives the same scores through the daemon as through transformers."""

from __future__ import annotations

import json
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, Json
from tests.support.tools import TRAINED_MODEL

CAPITALS = {
    "France": "Paris",
    "Norway": "Oslo",
    "Peru": "Lima",
    "Australia": "Canberra",
    "Iceland": "Reykjavík",
    "Bhutan": "Thimphu",
    "Kenya": "Nairobi",
    "Togo": "Lomé",
    "Palau": "Ngerulmud",
    "Switzerland": "Bern",
    "Burundi": "Gitega",
    "Belize": "Belmopan",
}
# docs/testing.md gives this bound for a token's logprob on the CPU.
TOKEN_TOLERANCE = 0.001


def tasks(folder: Path) -> list[Json]:
    cities, path = list(CAPITALS.values()), folder / "capitals.jsonl"
    rows = []
    for n, (country, city) in enumerate(CAPITALS.items()):
        options = sorted([city, cities[n - 1], cities[n - 2]])
        rows.append({"country": country, "city": city, "options": options, "right": options.index(city)})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(path)}}, "test_split": "test"}
    question = {**data, "doc_to_text": "Q: What is the capital of {{country}}?\nA: The capital of {{country}} is"}
    return [
        question
        | {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "right"},
        question
        | {
            "task": "write",
            "output_type": "generate_until",
            "doc_to_target": " {{city}}",
            "target_delimiter": "",
            "generation_kwargs": {"until": [".", ",", "\n"], "do_sample": False, "temperature": 0, "max_gen_toks": 8},
        },
        data
        | {
            "task": "read",
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "{{city}} is the capital of {{country}}.",
        },
    ]


@pytest.mark.timeout(1200)
def test_scores_equal_those_of_the_transformers_backend(trained: Daemon, tmp_path: Path) -> None:
    import lm_eval
    from lm_eval.tasks import TaskManager

    def evaluate(backend: str, **arguments: object) -> Json:
        manager = TaskManager(include_defaults=False)
        return lm_eval.simple_evaluate(
            backend, arguments, tasks(tmp_path), batch_size=4, device="cpu", task_manager=manager, bootstrap_iters=0
        )

    ours = evaluate("local-completions", model=TRAINED_MODEL, base_url=f"{trained.url}/v1/completions", max_retries=1)
    theirs = evaluate("hf", pretrained=TRAINED_MODEL, dtype="float32")

    def replies(run: Json, task: str) -> list[object]:
        return [reply for sample in run["samples"][task] for reply in sample["filtered_resps"]]

    assert replies(ours, "write") == replies(theirs, "write")
    pairs = list(zip(replies(ours, "choose"), replies(theirs, "choose"), strict=True))
    assert len(pairs) == 3 * len(CAPITALS) and all(a[1] == b[1] for a, b in pairs)
    worst = max(abs(a[0] - b[0]) for a, b in pairs)
    print(f"the worst error of a choice's logprob is {worst:.2g}")
    assert worst < TOKEN_TOLERANCE
    for task, metric in [
        ("choose", "acc"),
        ("choose", "acc_norm"),
        ("write", "exact_match"),
        ("read", "bits_per_byte"),
    ]:
        score, expected = (run["results"][task][f"{metric},none"] for run in (ours, theirs))
        print(f"{task} {metric}: {score:.6f}, and {expected:.6f} through transformers")
        assert score == pytest.approx(expected, abs=1e-5) and score > 0
