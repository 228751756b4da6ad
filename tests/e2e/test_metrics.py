"""GET /metrics, judged by Prometheus's tools and by what clients count for themselves."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.adapters import load_adapter
from tests.support.daemon import ROOT, Daemon, Json, wait_until
from tests.support.metrics import Scrape

MODEL = {"max_position_embeddings": 32_768}
NAME = 'a "quoted\\ name}'
ADAPTER = 'é"} 1\\n'
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 30_000, "ignore_eos": True}
LABELLED_ADAPTERS = 256


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("model"), overrides=MODEL)


@pytest.fixture(scope="module")
def directory(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("adapters")
    write_adapter(folder / "one", make_config("llama", MODEL), seed=1)
    return folder


@pytest.fixture(scope="module")
def shared(model: Path, directory: Path) -> Iterator[Daemon]:
    settings = {"model.name": NAME, "lora.directory": directory, "scheduler.speculation": "ngram"}
    with Daemon(model, settings | {"scheduler.max_sequences": 4, "scheduler.kv_cache_mb": 128}, world=2) as daemon:
        load_adapter(daemon, ADAPTER, "one")
        yield daemon


def promtool(*arguments: object, text: str = "") -> tuple[int, list[str]]:
    program = shutil.which("promtool", path=f"{os.environ['PATH']}:{ROOT / 'build/tools'}")
    assert program, "promtool is missing; `make build/tools/promtool` fetches it"
    done = subprocess.run([program, *map(str, arguments)], input=text, capture_output=True, text=True, check=False)
    return done.returncode, (done.stdout + done.stderr).splitlines()


def idle(daemon: Daemon) -> Scrape:
    """Once the ranks have ended their last step, and said so."""

    def settled() -> Scrape | None:
        status, now = daemon.status(), Scrape(daemon)
        steps = set(now.by("rank", "rank_steps_total").values())
        return now if steps == {status["steps"]} and not status["kv_pages_used"] else None

    return wait_until(settled, "the ranks to be idle")


def test_promtool_objects_only_to_the_colon(shared: Daemon) -> None:
    shared.complete("Hello", model=ADAPTER, max_tokens=4)
    now = Scrape(shared)
    assert now.reply.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
    assert {(sample.labels["model_name"], sample.labels["engine"]) for sample in now.samples} == {(NAME, "0")}
    code, remarks = promtool("check", "metrics", text=now.text)
    assert code == (3 if remarks else 0), "1 would be a page that does not parse"
    assert all(remark.endswith(" metric names should not contain ':'") for remark in remarks), remarks


@pytest.mark.parametrize("prefix", ["lockstep_", "vllm:"])
def test_another_prefix(serve: Callable[..., Daemon], model: Path, directory: Path, prefix: str) -> None:
    daemon = serve(model, {"server.metric_prefix": prefix, "model.name": NAME, "lora.directory": directory})
    load_adapter(daemon, ADAPTER, "one")
    daemon.complete([5, 6], model=ADAPTER, max_tokens=4, ignore_eos=True)
    now = Scrape(daemon, prefix)
    assert all(family.name.startswith(prefix) and family.samples for family in now.families)
    assert now("generation_tokens_total") == now("adapter_generation_tokens_total", adapter=ADAPTER) == 4
    if ":" not in prefix:
        assert promtool("check", "metrics", text=now.text) == (0, [])


def test_the_docs_list_every_metric_and_their_alerts_are_valid(shared: Daemon, tmp_path: Path) -> None:
    page, now = (ROOT / "docs/monitoring.md").read_text(encoding="utf-8"), Scrape(shared)
    assert [name for name in re.findall(r"# TYPE lockstep:(\w+)", now.text) if f"`{name}`" not in page] == []
    (rules,) = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert set(re.findall(r"lockstep:\w+", page)) <= {sample.name for sample in now.samples}
    (tmp_path / "rules.yaml").write_text(rules)
    code, said = promtool("check", "rules", tmp_path / "rules.yaml")
    assert code == 0, said


def test_a_metric_names_the_backend(shared: Daemon) -> None:
    assert Scrape(shared).by("backend", "backend_info") == {"cpu": 1}


def test_counters_agree_with_the_clients(shared: Daemon) -> None:
    def ask(body: Json) -> tuple[Json, list[Json]]:
        if not body.get("stream"):
            reply = shared.complete(**body)
            return reply["usage"], reply["choices"]
        *chunks, last = shared.stream("/v1/completions", **body, stream_options={"include_usage": True})
        return last["usage"], [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["finish_reason"]]

    greedy = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 12}
    text = shared.complete(**greedy)["choices"][0]["text"]
    shapes = [
        greedy,
        greedy | {"stop": text[-2:]},
        greedy | {"logit_bias": {"9": 100}, "stop_token_ids": [9], "min_tokens": 3},
        greedy | {"logit_bias": {"9": 100}, "max_tokens": 60},
        {"prompt": [[5, 6, 7], [8, 9]], "n": 3, "max_tokens": 5},
        {"prompt": list(range(10, 90)), "max_tokens": 2},
        {"prompt": [5, 6, 7], "max_tokens": 0, "echo": True, "logprobs": 1},
        {"prompt": [5, 6, 7], "max_tokens": 0, "echo": True},
    ]
    bodies = [shape | extra for extra in ({}, {"stream": True}, {"model": ADAPTER}) for shape in shapes]
    before, began = idle(shared), time.monotonic()
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(ask, bodies))
    assert shared.post("/v1/completions", {"model": "absent", "prompt": "a"}).status == 404
    assert shared.post("/v1/completions", b"{").status == 400
    after, elapsed = idle(shared), time.monotonic() - began

    def grown(name: str, **labels: str) -> float:
        return after(name, **labels) - before(name, **labels)

    def total(key: str, first: int = 0) -> int:
        return sum(usage[key] for usage, _ in answers[first:])

    reasons = Counter(choice["finish_reason"] for _, choices in answers for choice in choices)
    assert reasons["stop"] >= 5 and reasons["length"] >= 5
    for reason in ("stop", "length", "abort", "error"):
        assert grown("request_success_total", finished_reason=reason) == reasons[reason]
    assert grown("prompt_tokens_total") == total("prompt_tokens")
    assert grown("generation_tokens_total") == grown("request_generation_tokens_sum") == total("completion_tokens")
    assert grown("e2e_request_latency_seconds_count") == grown("request_prompt_tokens_count") == reasons.total()
    assert grown("request_generation_tokens_bucket", le="1.0") >= 6
    with_tokens = sum(len(choices) for usage, choices in answers if usage["completion_tokens"])
    assert grown("time_to_first_token_seconds_count") == with_tokens
    assert grown("inter_token_latency_seconds_count") == total("completion_tokens") - with_tokens
    token_seconds = grown("time_to_first_token_seconds_sum") + grown("inter_token_latency_seconds_sum")
    assert 0 < token_seconds <= grown("e2e_request_latency_seconds_sum") < reasons.total() * elapsed

    adapted = 2 * len(shapes)
    for name, counted in {
        "adapter_prompt_tokens_total": total("prompt_tokens", adapted),
        "adapter_generation_tokens_total": total("completion_tokens", adapted),
        "adapter_requests_total": reasons.total() / 3,
    }.items():
        assert after.by("adapter", name) == {ADAPTER: before.by("adapter", name).get(ADAPTER, 0) + counted}
    assert after("http_requests_total", status="404") == after("http_requests_total", status="400") == 1
    assert 0 < grown("spec_decode_num_accepted_tokens_total") <= grown("spec_decode_num_draft_tokens_total")
    for rank in "01":
        assert 0 < grown("rank_step_seconds_total", rank=rank) < elapsed
    assert after.went_back_since(before) == []


def by_position(now: Scrape, kind: str) -> list[float]:
    counts = now.by("position", f"spec_decode_num_{kind}_tokens_per_pos_total")
    return [counts[str(position)] for position in range(len(counts))]


def test_drafts_are_counted_by_position(shared: Daemon) -> None:
    shared.complete([9] * 20, max_tokens=60, logit_bias={"9": 100})
    shared.complete([5, 6, 7, 8] * 9, max_tokens=200, logit_bias={"5": 100, "6": 100}, seed=1)
    now, status = idle(shared), shared.status()
    drafted, accepted = by_position(now, "draft"), by_position(now, "accepted")
    assert (drafted, accepted) == (status["drafted_by_position"], status["accepted_by_position"])
    assert (sum(drafted), sum(accepted)) == (status["drafted_tokens"], status["accepted_tokens"])
    assert now("spec_decode_num_drafts_total") == drafted[0] > accepted[0] >= accepted[1] > 0
    assert drafted == sorted(drafted, reverse=True) and accepted == sorted(accepted, reverse=True)
    assert all(right <= count for right, count in zip(accepted, drafted, strict=True))


def test_prefix_hits_are_those_of_the_replies(shared: Daemon) -> None:
    before = idle(shared)
    usages = [shared.complete(list(range(100, 200)), max_tokens=1)["usage"] for _ in range(3)]
    after = idle(shared)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert after("prefix_cache_hits_total") - before("prefix_cache_hits_total") == cached > 0
    assert after("prefix_cache_queries_total") - before("prefix_cache_queries_total") == 300


def test_gauges_follow_open_requests_and_hang_ups_count_as_aborts(shared: Daemon) -> None:
    before = idle(shared)
    streams = [shared.stream("/v1/completions", **ENDLESS) for _ in range(6)]

    def is_full(now: Scrape) -> bool:
        return (now("num_requests_running"), now("num_requests_waiting")) == (4, 2)

    wait_until(lambda: is_full(Scrape(shared)), "four requests to run and two to wait")
    assert 0 < Scrape(shared)("kv_cache_usage_perc") < 1
    for stream in streams:
        stream.close()
    after = idle(shared)
    assert [after(name) for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")] == [0] * 3
    aborted = {"name": "request_success_total", "finished_reason": "abort"}
    assert after(**aborted) - before(**aborted) == 6
    for rank in shared.status()["ranks"]:
        assert after("rank_weight_bytes", rank=str(rank["rank"])) == rank["weight_bytes"] > 0
        assert after("rank_resident_bytes", rank=str(rank["rank"])) > 1 << 20


def test_adapter_labels_are_bounded(shared: Daemon) -> None:
    names = [f"name-{index}" for index in range(LABELLED_ADAPTERS + 10)]
    before = sum(Scrape(shared).by("adapter", "adapter_requests_total").values())
    for name in names:
        load_adapter(shared, name, "one")
        shared.complete([5], model=name, max_tokens=0, echo=True)
    counts = Scrape(shared).by("adapter", "adapter_requests_total")
    assert len(counts) == LABELLED_ADAPTERS + 1 and counts[""] >= 10
    assert sum(counts.values()) == before + len(names)

    # An unloaded adapter is reported once more, and then gives up its label.
    assert shared.post("/v1/unload_lora_adapter", {"lora_name": names[0]}).status == 200
    assert Scrape(shared)("adapter_requests_total", adapter=names[0]) == 1
    shared.complete([5], model=names[-1], max_tokens=1)
    counts = Scrape(shared).by("adapter", "adapter_requests_total")
    assert names[0] not in counts and counts[names[-1]] == 1


def test_counters_outlast_the_ranks(serve: Callable[..., Daemon], tiny_model: Path) -> None:
    daemon = serve(tiny_model, {"scheduler.speculation": "ngram"})
    for _ in range(3):
        daemon.complete(list(range(10, 90)), max_tokens=20, logit_bias={"9": 100})
    before = idle(daemon)
    os.kill(daemon.status()["ranks"][0]["pid"], signal.SIGKILL)
    wait_until(lambda: (now := Scrape(daemon))("recoveries_total") and now("healthy"), "the recovery")
    daemon.complete([5, 6], max_tokens=1)
    after = idle(daemon)
    assert (before("recoveries_total"), after("recoveries_total")) == (0, 1)
    assert after.went_back_since(before) == []
    assert after("prefix_cache_queries_total") == before("prefix_cache_queries_total") + 2
    assert by_position(after, "accepted") == by_position(before, "accepted") and by_position(after, "accepted")[0]
