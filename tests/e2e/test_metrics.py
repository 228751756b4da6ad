"""GET /metrics, judged by Prometheus's tools and by what clients count for themselves."""

from __future__ import annotations

import contextlib
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.samples import Sample

from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.adapters import load_adapter
from tests.support.daemon import ROOT, Daemon, Json, wait_until
from tests.support.faults import kill
from tests.support.metrics import Scrape
from tests.support.prometheus import promtool
from tests.support.systemd import service_manager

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


def test_the_docs_list_every_metric(shared: Daemon) -> None:
    page, now = (ROOT / "docs/monitoring.md").read_text(encoding="utf-8"), Scrape(shared)
    assert [name for name in re.findall(r"# TYPE lockstep:(\w+)", now.text) if f"`{name}`" not in page] == []
    assert set(re.findall(r"lockstep:\w+", page)) <= {sample.name for sample in now.samples}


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


def test_a_requests_time_goes_to_the_queue_until_it_runs(shared: Daemon) -> None:
    def phases(before: Scrape) -> list[float]:
        after, names = Scrape(shared), [f"request_{phase}_time_seconds" for phase in ("queue", "prefill", "decode")]
        assert [after(f"{name}_count") - before(f"{name}_count") for name in names] == [1, 1, 1]
        queue, prefill, decode = (after(f"{name}_sum") - before(f"{name}_sum") for name in names)
        whole = "request_inference_time_seconds_sum"
        assert after(whole) - before(whole) == pytest.approx(prefill + decode)
        return [queue, prefill, decode]

    # Its prompt takes many steps, and the leader has room for it at once.
    before, began = idle(shared), time.monotonic()
    shared.complete([5 + index % 97 for index in range(3000)], max_tokens=1)
    elapsed = time.monotonic() - began
    queue, prefill, decode = phases(before)
    assert 0 < queue < prefill < elapsed and decode == 0

    # It waits at the leader for a slot, all of which earlier requests hold.
    before = idle(shared)
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as streams:
        for _ in range(4):
            next(streams.enter_context(shared.stream("/v1/completions", **ENDLESS)))
        began = time.monotonic()
        reply = pool.submit(shared.complete, [5, 6], max_tokens=20, ignore_eos=True)
        wait_until(lambda: shared.status()["waiting"] == 1, "it to wait")
        time.sleep(0.5)
        streams.close()
        reply.result()
    elapsed = time.monotonic() - began
    queue, prefill, decode = phases(before)
    assert queue >= 0.5 and prefill > 0 and decode > 0 and queue + prefill + decode < elapsed


def test_the_longest_choice_of_each_prompt_is_counted(shared: Daemon) -> None:
    before = idle(shared)
    fields = {"n": 4, "max_tokens": 40, "seed": 1, "allowed_token_ids": [5, 6, 7, 8, 9], "stop_token_ids": [9]}
    choices = shared.complete([[5], [6]], return_token_ids=True, **fields)["choices"]
    lengths, after = [len(choice["token_ids"]) for choice in choices], Scrape(shared)
    name = "request_max_num_generation_tokens"
    assert len(set(lengths)) > 2 and after(f"{name}_count") - before(f"{name}_count") == 2
    assert after(f"{name}_sum") - before(f"{name}_sum") == max(lengths[:4]) + max(lengths[4:])


def test_what_the_inference_gateway_reads(shared: Daemon) -> None:
    """Its model server protocol asks for gauges. It takes the first sample of each, and splits names at commas."""

    def gauge(name: str) -> Sample:
        (family,) = (family for family in Scrape(shared).families if family.name == f"lockstep:{name}")
        (sample,) = family.samples
        assert family.type == "gauge"
        return sample

    def in_use() -> list[list[str]]:
        labels = gauge("lora_requests_info").labels
        return [labels[f"{state}_lora_adapters"].split(",") for state in ("running", "waiting")]

    idle(shared)
    status, cache, info = shared.status(), gauge("cache_config_info"), gauge("lora_requests_info")
    config = make_config("llama", MODEL)
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    token_bytes = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head * 4
    tokens = sum(rank["kv_bytes"] for rank in status["ranks"]) / token_bytes
    assert int(cache.labels["block_size"]) * int(cache.labels["num_gpu_blocks"]) == pytest.approx(tokens, rel=0.01)
    assert (cache.value, cache.labels["enable_prefix_caching"]) == (1, "True")
    fitting = status["ranks"][0]["adapter_bytes"] / status["adapters"][0]["pool_bytes"]
    assert int(info.labels["max_lora"]) == pytest.approx(fitting, abs=1)
    assert info.value == pytest.approx(time.time(), abs=30) and in_use() == [[""], [""]]

    for name in ("b", "a", "later", "posing,as"):
        load_adapter(shared, name, "one")
    with contextlib.ExitStack() as streams:
        for name in ("b", ADAPTER, "posing,as", "a"):
            next(streams.enter_context(shared.stream("/v1/completions", **ENDLESS, model=name)))
        for name in ("later", "a"):
            streams.enter_context(shared.stream("/v1/completions", **ENDLESS, model=name))
        wait_until(lambda: gauge("num_requests_waiting").value == 2, "two requests to wait")
        assert in_use() == [["a", "b", ADAPTER], ["a", "later"]]
    wait_until(lambda: in_use() == [[""], [""]], "the names to go")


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
    kill(daemon)
    wait_until(lambda: (now := Scrape(daemon))("recoveries_total") and now("healthy"), "the recovery")
    daemon.complete([5, 6], max_tokens=1)
    after = idle(daemon)
    assert (before("recoveries_total"), after("recoveries_total")) == (0, 1)
    assert after.went_back_since(before) == []
    assert after("prefix_cache_queries_total") == before("prefix_cache_queries_total") + 2
    assert by_position(after, "accepted") == by_position(before, "accepted") and by_position(after, "accepted")[0]


def test_replicas_and_versions_are_shown(serve: Callable[..., Daemon], tmp_path: Path) -> None:
    for seed in (1, 2):
        write_checkpoint(tmp_path / f"v{seed}", seed=seed)
    with service_manager() as systemd:
        daemon = serve(tmp_path / "v1", {"world.replicas": 2, "model.update_directory": tmp_path}, env=systemd.env)
        first, before = daemon.complete([5], max_tokens=2)["system_fingerprint"], Scrape(daemon)
        assert before.by("fingerprint", "weights_info") == {first: 1} and daemon.status()["fingerprint"] == first
        assert sorted(before.by("replica", "replica_requests_total").values()) == [0, 1]
        assert [rank["replica"] for rank in daemon.status()["ranks"]] == [0, 1]

        kill(daemon, rank=1)
        wait_until(
            lambda: [each["generation"] * each["healthy"] for each in daemon.status()["replicas"]] == [1, 2], "it"
        )
        assert Scrape(daemon).by("replica", "replica_recoveries_total") == {"0": 0, "1": 1}

        assert daemon.post("/update_weights_from_disk", {"model_path": "absent"}).status == 400
        second = daemon.post("/update_weights_from_disk", {"model_path": "v2"}).ok()["system_fingerprint"]
        now, status = Scrape(daemon), daemon.status()
        assert second != first and now.by("fingerprint", "weights_info") == {second: 1}
        assert [now("replica_info", replica=number, state="ready", fingerprint=second) for number in "01"] == [1, 1]
        assert [(each["state"], each["fingerprint"]) for each in status["replicas"]] == [("ready", second)] * 2
        assert now("weight_updates_total") == now("weight_updates_failed_total") == now("recoveries_total") == 1
        assert (status["updates"], status["failed_updates"], status["recoveries"]) == (1, 1, 1)
        assert now.went_back_since(before) == []
        serving = f"2 of 2 replicas up, weights {second}"
        wait_until(lambda: systemd.values("STATUS")[-1].endswith(serving), "systemd to hear of the weights")

        assert daemon.post("/sleep", b"").status == 200
        now = Scrape(daemon)
        assert (now("asleep"), now("healthy"), daemon.status()["state"]) == (1, 0, "asleep")
        assert now.by("state", "replica_info") == {"asleep": 1} and now.went_back_since(before) == []
        systemd.wait_for("STATUS=Asleep")
        systemd.wait_for("WATCHDOG=1", more=3)

        assert daemon.post("/wake_up", b"").status == 200
        now = Scrape(daemon)
        assert (now("asleep"), now("healthy"), now.by("replica", "replica_healthy")) == (0, 1, {"0": 1, "1": 1})
        daemon.stop()
