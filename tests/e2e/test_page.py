"""The page at /, and pages of other origins, in Chromium."""

from __future__ import annotations

import functools
import http.server
import json
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests.fixtures.adapters import write_adapter
from tests.fixtures.scripted import write_scripted
from tests.support.access import GuardedDaemon
from tests.support.browser import Browser
from tests.support.daemon import Daemon, wait_until
from tests.support.faults import paused

KEY = "sk-page-0123456789abcdef"
REPLY = ["<img src=x onerror=window.hacked=1>", "</p><script>window.hacked=1</script>", "&amp;é\u4e00"]
THINKING = ["?", "<think>", "<u>hmm", "</think>", "so", "</s>"]
NAME = "\"><svg onload='window.hacked=1'><b>&lt;"
# The model goes on from the last thing said, and the template can be asked for all that it was given.
TEMPLATE = (
    "{% set last = messages[-1].content %}"
    "{{ raise_exception(messages | map(attribute='content') | join('|')) if last == 'history' else last }}"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Browser]:
    started = Browser(tmp_path_factory.mktemp("profile"))
    yield started
    started.close()


@pytest.fixture(scope="module")
def locked(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    model, files = tmp_path_factory.mktemp("reciter"), tmp_path_factory.mktemp("files")
    write_scripted(model, [["@", *REPLY, "</s>"], ["$", "tick ", "tock ", "tick "], THINKING])
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 100_000}
    (model / "config.json").write_text(json.dumps(config))
    write_adapter(files / "folder", config, {"target_modules": ["q_proj"]})
    (files / "keys").write_text(KEY)
    (files / "template").write_text(TEMPLATE)
    settings = {"model.name": "reciter", "model.chat_template": files / "template", "world.tensor_parallel": 2}
    settings |= {"model.generation_config": '{"temperature": 0}', "lora.directory": files}
    with GuardedDaemon(model, settings | {"server.api_key_file": files / "keys"}, key=KEY) as daemon:
        yield daemon


def wait_for_notes(browser: Browser, count: int) -> str:
    """Gives the line below the last reply, which comes when that has ended."""
    browser.wait_for(f"document.querySelectorAll('#messages small:not(:empty)').length === {count}")
    return browser.texts("#messages small")[-1]


def test_the_page(browser: Browser, locked: Daemon, tmp_path: Path) -> None:
    browser.open(locked.url + "/")
    browser.enter("#key", "wrong")
    wait_until(lambda: browser.texts("#key-error") == ["The API key is not valid."], "the key to be refused")
    browser.enter("#key", KEY)
    wait_until(lambda: browser.texts("#state") == ["ready"], "the state")
    assert browser.texts("#generation") == ["generation 1"]
    assert browser.texts("#ranks td:nth-child(5)") == [str(rank["pid"]) for rank in locked.status()["ranks"]]

    assert locked.post("/v1/load_lora_adapter", {"lora_name": NAME, "lora_path": "folder"}).status == 200
    browser.wait_for("document.querySelector('#model').length === 2")
    assert browser.texts("#adapters td:first-child") == [NAME]
    browser.evaluate("document.querySelector('#model').selectedIndex = 1")
    browser.enter("#prompt", "<i>@")
    assert wait_for_notes(browser, 1).startswith(f"{NAME} · 4 tokens")
    assert browser.texts("#messages p") == ["<i>@", "".join(REPLY)]
    browser.enter("#prompt", "history")
    assert f"<i>@|{''.join(REPLY)}|history" in wait_for_notes(browser, 2)

    browser.enter("#prompt", "?")
    wait_for_notes(browser, 3)
    assert (browser.texts("#messages blockquote"), browser.texts("#messages p")[-1]) == (["<u>hmm"], "so")
    browser.screenshot(tmp_path / "page.png")

    browser.enter("#prompt", "$")
    wait_until(lambda: locked.status()["generated_tokens"] > 100, "the endless reply to begin")
    with paused(locked):
        wait_until(lambda: browser.texts("#messages p")[-1].startswith("tick tock tick"), "its start to be shown")
        wait_until(lambda: browser.texts("#queue b") == ["1", "0"], "the queue to be shown")
        assert browser.texts("#adapters td:last-child") == ["1"]
        for plot in ("throughput", "queue", "kv"):
            browser.wait_for(f"document.querySelector('#{plot} g:last-child .line').getBBox().height > 0")
        browser.evaluate("document.querySelector('#stop').click()")
        assert wait_for_notes(browser, 4) == "stopped"
    wait_until(lambda: locked.status()["running"] == 0, "the request to be cancelled")

    locked.ranks()[0].kill()
    wait_until(lambda: browser.texts("#generation, #state") == ["ready", "generation 2"], "the recovery to be shown")
    assert browser.texts("#ranks td:nth-child(5)") == [str(rank["pid"]) for rank in locked.status()["ranks"]]

    assert (
        browser.evaluate("document.querySelectorAll('#messages :is(p, small, blockquote) *, td *, option *').length")
        == 0
    )
    assert browser.evaluate("window.hacked") is None
    assert not browser.seen("Runtime.exceptionThrown")
    assert not [entry for entry in browser.seen("Log.entryAdded") if entry["entry"]["source"] != "network"]
    assert all(sent["request"]["url"].startswith(locked.url) for sent in browser.seen("Network.requestWillBeSent"))
    assert browser.evaluate("try { document.body.innerHTML = '<b>' } catch (error) { error.name }") == "TypeError"


def test_the_page_of_a_keyless_daemon_asks_for_nothing(browser: Browser, daemon: Daemon) -> None:
    before = daemon.status()
    usage = daemon.complete([5, 6, 7], max_tokens=9, ignore_eos=True)["usage"]
    after = daemon.status()
    assert after["prompt_tokens"] - before["prompt_tokens"] == usage["prompt_tokens"]
    assert after["generated_tokens"] - before["generated_tokens"] == usage["completion_tokens"]

    browser.open(daemon.url + "/")
    browser.wait_for("document.querySelector('#model').length")
    browser.enter("#prompt", "Hi")
    assert " tokens in " in wait_for_notes(browser, 1)
    assert not browser.texts("#key-form")


def test_the_page_shows_replicas_and_their_weights(
    browser: Browser, serve: Callable[..., Daemon], tiny_model: Path
) -> None:
    daemon = serve(tiny_model, {"world.replicas": 2}, world=2)
    version = daemon.complete([5], max_tokens=1)["system_fingerprint"]
    browser.open(daemon.url + "/")
    rows = [
        [number, "ready", version, ranks, "0", "0", "0%", "0"]
        for number, ranks in (("0", "0\u20131"), ("1", "2\u20133"))
    ]
    wait_until(lambda: browser.texts("#replicas td") == rows[0] + rows[1], "the replicas")
    assert browser.texts("#weights") == [f"weights {version}"]
    assert daemon.post("/sleep", b"").status == 200
    wait_until(lambda: browser.texts("#state") == ["asleep"], "the sleep")
    assert browser.texts("#replicas td")[1::8] == ["asleep", "asleep"]


def test_the_page_shows_acceptance_by_position(
    browser: Browser, serve: Callable[..., Daemon], tiny_model: Path, tmp_path: Path
) -> None:
    daemon = serve(tiny_model, {"scheduler.speculation": "ngram"})
    browser.open(daemon.url + "/")
    browser.wait_for("document.querySelector('#model').length && document.querySelector('#speculation').hidden")
    daemon.complete([9] * 20, max_tokens=60, logit_bias={"9": 100})
    daemon.complete([5, 6] * 20, max_tokens=60, logit_bias={"5": 100, "6": 100}, seed=1)

    def shows_the_status() -> bool:
        status, cells = daemon.status(), browser.texts("#positions td")
        drafted, accepted = status["drafted_by_position"], status["accepted_by_position"]
        expected = [
            str(cell)
            for position, (count, right) in enumerate(zip(drafted, accepted, strict=True))
            if count
            for cell in (position, count, right, f"{int(100 * right / count + 0.5)}%")
        ]
        if len(cells) < 8 or cells != expected:
            return False
        shown = float(browser.texts("#draft-yield")[0].split()[0])
        return shown == pytest.approx(1 + status["accepted_tokens"] / drafted[0], abs=0.006)

    wait_until(shows_the_status, "the drafts to be shown")
    assert browser.evaluate("document.querySelector('#speculation').offsetHeight") > 0
    browser.screenshot(tmp_path / "page.png")


@pytest.fixture
def other_port(tmp_path: Path) -> Iterator[int]:
    """Serves an empty page."""
    (tmp_path / "index.html").write_text("<!doctype html><body>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize("host", ["127.0.0.1", "other.test"])
def test_another_origin_cannot_post(browser: Browser, daemon: Daemon, other_port: int, host: str) -> None:
    """Its request needs no preflight, so it does arrive."""
    browser.open(f"http://{host}:{other_port}/")
    before, url = daemon.status()["generated_tokens"], f"{daemon.url}/v1/completions"
    options = {"method": "POST", "mode": "no-cors", "body": json.dumps({"prompt": "Hi"})}
    browser.evaluate(f"fetch('{url}', {json.dumps(options)}).catch(() => {{}})")

    def statuses() -> list[int]:
        browser.evaluate("0")
        return [answer["statusCode"] for answer in browser.seen("Network.responseReceivedExtraInfo")]

    wait_until(lambda: 403 in statuses(), "the refusal")
    assert daemon.status()["generated_tokens"] == before


def test_only_an_allowed_origin_reads_a_stream(browser: Browser, other_port: int, tmp_path: Path) -> None:
    write_scripted(tmp_path / "model", [["$", "tick ", "tock "]])
    config = tmp_path / "lockstep.ini"
    config.write_text(f"[server]\nallowed_origins = http://app.test:{other_port}\n")
    keys = tmp_path / "keys"
    keys.write_text(KEY)
    with GuardedDaemon(tmp_path / "model", {"server.api_key_file": keys}, arguments=["-c", config], key=KEY) as daemon:
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json", "X-Stainless-Lang": "js"}
        body = json.dumps({"prompt": "$", "stream": True, "max_tokens": 2, "temperature": 0})
        post = (
            f"fetch('{daemon.url}/v1/completions', {json.dumps({'method': 'POST', 'headers': headers, 'body': body})})"
        )

        def read_from(host: str) -> str:
            browser.open(f"http://{host}:{other_port}/")
            return browser.evaluate(f"{post}.then(reply => reply.text(), error => error.name)")

        assert "tock" in read_from("app.test")
        assert read_from("other.test") == "TypeError"
        config.write_text(f"[server]\nallowed_origins = http://other.test:{other_port}\n")
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "tock" in read_from("other.test"), "the new list")
        assert read_from("app.test") == "TypeError"


def test_a_rebound_name_learns_nothing(browser: Browser, daemon: Daemon) -> None:
    browser.open(f"http://rebound.test:{daemon.port}/")
    wait_until(lambda: "answers only as localhost" in browser.texts("#state")[0], "the page to show the refusal")
    post = "fetch('v1/completions', {method: 'POST', body: '{\"prompt\": \"Hi\"}'})"
    assert browser.evaluate(f"{post}.then(reply => reply.status)") == 403
