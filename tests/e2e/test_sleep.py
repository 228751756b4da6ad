"""vLLM's routes for a trainer on the same GPUs: /sleep, /wake_up, /is_sleeping, /reset_prefix_cache and /version."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from tests.e2e.test_adapter_api import held
from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.adapters import load_adapter, preloading
from tests.support.daemon import Daemon, run_lockstepd, wait_until
from tests.support.examples import examples_of
from tests.support.oracle import Oracle
from tests.support.updates import GREEDY, PROMPT, answers_of, begin, held_open, sample, update

Serve = Callable[..., Daemon]


def order(daemon: Daemon, path: str) -> None:
    reply = daemon.post(path, None)
    assert (reply.status, reply.body) == (200, b"")


def is_sleeping(daemon: Daemon) -> bool:
    return daemon.get("/is_sleeping").ok()["is_sleeping"]


def wait_for_sleep_to_begin(daemon: Daemon) -> None:
    wait_until(lambda: daemon.get("/health").status == 503, "the sleep to begin")


@pytest.mark.gpu
def test_asleep_there_are_no_ranks(serve: Serve, tiny_model: Path, tmp_path: Path) -> None:
    write_adapter(tmp_path / "plain", make_config())
    daemon = serve(tiny_model, {"lora.directory": tmp_path})
    before = [sample(daemon)["choices"], sample(daemon, model="plain")["choices"]]
    for path in ("/wake_up", "/sleep?level=2", "/sleep", "/reset_prefix_cache"):
        order(daemon, path)
    assert is_sleeping(daemon) and not daemon.ranks()
    for reply in (daemon.get("/health"), daemon.post("/v1/completions", GREEDY | {"stream": True})):
        assert reply.error(503)["code"] == "model_asleep"
    assert [daemon.get(path).status for path in ("/live", "/status", "/metrics", "/v1/models")] == [200] * 4
    assert daemon.post("/tokenize", {"prompt": "Hi"}).ok()["count"] > 0
    load_adapter(daemon, "late", "plain")
    order(daemon, "/wake_up")
    assert not is_sleeping(daemon) and daemon.get("/health").status == 200
    assert [sample(daemon)["choices"], sample(daemon, model="late")["choices"]] == before
    order(daemon, "/sleep")  # and it stops cleanly from there


def test_open_requests_finish_first_and_later_ones_wait_for_a_wake_up(serve: Serve, tiny_model: Path) -> None:
    daemon = serve(tiny_model)
    before = sample(daemon)["choices"]
    with held_open(daemon) as events:
        sleep = begin(daemon, "/sleep")
        wait_for_sleep_to_begin(daemon)
        assert not is_sleeping(daemon)
        assert daemon.post("/v1/completions", GREEDY).error(503)["code"] == "model_asleep"
        wake_up = begin(daemon, "/wake_up")
        wait_until(lambda: "waking" in daemon.get("/health").error(503)["message"], "the wake-up to be posted")
        waiting = begin(daemon, "/v1/completions", GREEDY | {"max_tokens": 8})
    assert len(events) == 8 and events[-1]["choices"][0]["finish_reason"] == "length"
    assert (sleep().status, wake_up().status) == (200, 200)
    assert waiting().ok()["choices"] == before


@pytest.mark.parametrize("earlier", [[], ["/sleep"]], ids=["alone", "behind one that waits"])
def test_a_sleep_may_abort_open_requests(serve: Serve, tiny_model: Path, earlier: list[str]) -> None:
    daemon = serve(tiny_model)
    with held_open(daemon) as events:
        sleeps = []
        for path in (*earlier, "/sleep?mode=abort"):
            sleeps.append(begin(daemon, path))
            wait_for_sleep_to_begin(daemon)
        daemon.wait_for_log("code=request_aborted")
    assert events[-1]["error"]["code"] == "request_aborted"
    assert {sleep().status for sleep in sleeps} == {200} and is_sleeping(daemon)


def test_a_request_that_waits_for_its_adapter_finishes_first(serve: Serve, tiny_model: Path, tmp_path: Path) -> None:
    """The adapter turns out to have a template of its own, so the request is parsed and queued again."""
    folder = write_adapter(tmp_path / "slow", make_config())
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    daemon = serve(tiny_model, {"lora.directory": tmp_path}, env=preloading("slow_disk", tmp_path))
    with held(folder):
        stream = daemon.stream("/v1/completions", model="slow", max_tokens=8, **GREEDY)
        sleep = begin(daemon, "/sleep")
        wait_for_sleep_to_begin(daemon)
    assert sleep().status == 200
    assert daemon.status()["generated_tokens"] == 8
    with stream:
        assert len(list(stream)) == 8


def test_a_client_that_does_not_read_holds_up_no_sleep(serve: Serve, tiny_model: Path) -> None:
    """Its echo needs no rank, and is larger than the sockets' buffers."""
    daemon = serve(tiny_model)
    body = {"prompt": [list(PROMPT) * 25] * 64, "n": 32, "max_tokens": 0, "echo": True, "return_token_ids": True}
    with contextlib.closing(daemon.send("POST", "/v1/completions", body)) as connection:
        response = connection.getresponse()
        order(daemon, "/sleep")
        assert len(json.load(response)["choices"]) == 64 * 32


def test_it_wakes_once_both_tags_are_given(daemon: Daemon) -> None:
    for first, second in (("weights", "kv_cache"), ("kv_cache", "weights"), ("scheduling", "weights&tags=kv_cache")):
        order(daemon, "/sleep")
        order(daemon, f"/wake_up?tags={first}")
        assert is_sleeping(daemon)
        order(daemon, f"/wake_up?tags={second}")
        assert not is_sleeping(daemon)


@pytest.mark.parametrize("query", ["/sleep?level=3", "/sleep?level", "/sleep?mode=keep", "/wake_up?tags=%0Aall"])
def test_a_bad_parameter_is_refused(daemon: Daemon, query: str) -> None:
    assert daemon.post(query, None).error(400)["param"] == query.partition("?")[2].partition("=")[0]
    assert not is_sleeping(daemon)


def test_strangers_cannot_turn_an_open_server_off(serve: Serve, tiny_model: Path, tmp_path: Path) -> None:
    daemon = serve(tiny_model, {"server.allow_anonymous": "true"})
    assert daemon.post("/sleep", None).error(403)["code"] == "admin_key_required"
    assert not is_sleeping(daemon)
    order(serve(tiny_model, {"server.allow_anonymous": "true", "model.update_directory": tmp_path}), "/sleep")


def test_weights_that_were_overwritten_do_not_wake_until_they_are_posted(serve: Serve, tmp_path: Path) -> None:
    folder, tuned = write_checkpoint(tmp_path / "policy"), write_checkpoint(tmp_path / "tuned", seed=1)
    daemon = serve(folder, {"model.update_directory": tmp_path})
    order(daemon, "/sleep")
    shutil.copyfile(tuned / "model.safetensors", folder / "model.safetensors")
    refusal = daemon.post("/wake_up", None).error(503)
    assert refusal["code"] == "wake_up_failed" and "has been overwritten" in refusal["message"]
    assert is_sleeping(daemon)
    fingerprint = update(daemon, "policy")
    assert is_sleeping(daemon) and not daemon.ranks()
    order(daemon, "/wake_up")
    assert sample(daemon)["system_fingerprint"] == fingerprint
    Oracle(tuned).compare(answers_of(sample(daemon))).check("cpu")


def test_the_trainer_of_the_docs_samples_its_own_logprobs(serve: Serve, tiny_model: Path, tmp_path: Path) -> None:
    import torch

    example: dict[str, Any] = {}
    exec(next(iter(examples_of("docs/weights.md"))).text, example)
    daemon, model = serve(tiny_model, {"model.update_directory": tmp_path}), Oracle(tiny_model).float32
    optimizer, ids = torch.optim.Adam(model.requires_grad_().parameters(), 0.01), torch.tensor([PROMPT])

    def train(trained: Any) -> None:
        optimizer.zero_grad()
        trained(ids, labels=ids).loss.backward()
        optimizer.step()

    fingerprints = set()
    for _ in range(3):
        fingerprint = example["train_and_hand_over"](model, train, daemon.url, tmp_path)
        reply = sample(daemon, echo=True, max_tokens=0)
        own = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        assert reply["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(own.tolist(), abs=1e-3)
        assert reply["system_fingerprint"] == fingerprint
        fingerprints.add(fingerprint)
    assert len(fingerprints) == 3


def test_a_reset_empties_the_prefix_cache(daemon: Daemon) -> None:
    def cached() -> int:
        return sample(daemon)["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() == 64
    order(daemon, "/reset_prefix_cache?reset_running_requests=true")
    assert [cached(), cached()] == [0, 64]


def test_the_version_is_the_programs(daemon: Daemon) -> None:
    assert daemon.get("/version").ok() == {"version": run_lockstepd("--version").stdout.split()[1]}
