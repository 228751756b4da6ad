"""Revoking keys, naming them, and what each kind of key may see."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import select
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.e2e.test_api_http import head, read_reply
from tests.e2e.test_signals import LONG_DRAIN
from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.access import GuardedDaemon, bearer
from tests.support.daemon import Reply, run_lockstepd, wait_until
from tests.support.metrics import Scrape
from tests.support.reloads import OUTCOME, reload
from tests.support.stand_in import StandIn

ANN, BOB, NEW, ADMIN, SCRAPER = (f"sk-{who}-0123456789abcdef" for who in ("ann", "bob", "new", "admin", "scraper"))
SHORT = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True}
LABELLED_KEYS = 256
CONFIG = """
[server]
api_key_file = keys
[lora]
directory = adapters
[adapter.tuned]
path = ./tuned
"""
WITH_ADMINS = CONFIG + "[server]\nadmin_key_file = admins\n"


class Site:
    """A daemon that Ann and Bob use, and the folder of its files. Requests are Ann's unless they say otherwise."""

    def __init__(self, model: Path, folder: Path, text: str) -> None:
        self.folder, self.text, self.config, self.keys = folder, text, folder / "lockstep.ini", folder / "keys"
        write_adapter(folder / "adapters/one", make_config())
        (folder / "admins").write_text(ADMIN)
        (folder / "scrapers").write_text(SCRAPER)
        self.restore_files()
        self.daemon = GuardedDaemon(model, {}, key=ANN, arguments=["-c", self.config], env={"HF_HUB_OFFLINE": "1"})

    def restore_files(self) -> None:
        for path, text in ((self.config, self.text), (self.keys, f"{ANN}\n{BOB}\n")):
            path.unlink(missing_ok=True)
            path.write_text(text)
        shutil.copytree(self.folder / "adapters/one", self.folder / "tuned", dirs_exist_ok=True)

    def reload(self, keys: str | None = None, config: str | None = None) -> str:
        if keys is not None:
            self.keys.write_bytes(keys.encode(errors="surrogateescape"))
        return reload(self.daemon, self.config, config or self.text)

    def get(self, key: str, path: str = "/status") -> Reply:
        return self.daemon.request("GET", path, None, bearer(key))

    def complete(self, key: str, **fields: object) -> Reply:
        return self.daemon.request("POST", "/v1/completions", SHORT | fields, bearer(key))

    def working(self) -> set[str]:
        return {key for key in (ANN, BOB, NEW, "") if self.get(key).status != 401}

    def logged_as(self, key: str) -> str:
        """The `key` field of a request's line in the log."""
        request_id = self.complete(key).headers["X-Request-Id"]
        log = self.daemon.wait_for_log(f"id={request_id}").log()
        found = re.search(f"id={request_id} key=(.*) route=", log)
        assert found, "the log does not say who sent it"
        return found[1]


@pytest.fixture(scope="module")
def shared(tiny_model: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Site]:
    made = Site(tiny_model, tmp_path_factory.mktemp("site"), WITH_ADMINS)
    with made.daemon:
        yield made
    assert "0123456789abcdef" not in made.daemon.log()


@pytest.fixture
def site(shared: Site) -> Iterator[Site]:
    yield shared
    wait_until(lambda: not shared.get(ADMIN).ok().get("reload", {}).get("pending"), "earlier reloads")
    shared.restore_files()
    assert shared.reload() == "reloaded the config"


# Revoking.


def test_a_refused_reload_revokes_and_shows(site: Site) -> None:
    before = Scrape(site.daemon)
    shutil.rmtree(site.folder / "tuned")
    assert "refused" in site.reload(ANN)
    assert site.working() == {ANN}
    assert site.complete(ANN, model="tuned").status == 200
    assert site.get(ANN).ok()["reload"] == {"pending": False, "refused": True, "error": None}
    assert str(site.folder) in site.get(ADMIN).ok()["reload"]["error"]
    now = Scrape(site.daemon)
    assert (before("last_reload_refused"), now("last_reload_refused")) == (0, 1)

    site.restore_files()
    site.reload()
    assert site.get(ADMIN).ok()["reload"] == {"pending": False, "refused": False, "error": None}
    now = Scrape(site.daemon)
    assert (now("last_reload_refused"), now("reloads_refused_total") - before("reloads_refused_total")) == (0, 1)


@pytest.mark.parametrize(
    "mistake", ["[server\n", "[log]\nlevl = info", "[model]\nmax_context = 64", "[server]\nmetrics_key_file = absent"]
)
def test_a_broken_config_does_not_block_a_revocation(site: Site, mistake: str) -> None:
    assert "refused" in site.reload(f"{ANN}\n{NEW}", WITH_ADMINS + mistake)
    assert site.working() == {ANN, NEW}


@pytest.mark.parametrize("line", ["two words", "[staging]", "# caf\udce9", f"{ANN} name="])
def test_a_key_file_with_a_bad_line_revokes_but_adds_nothing(site: Site, line: str) -> None:
    assert "keys:1" in site.reload(f"{line}\n{ANN}\n{NEW}")
    assert site.working() == {ANN}


def test_the_last_key_can_be_revoked(site: Site) -> None:
    assert "holds no key" in site.reload("")
    assert site.working() == set()


def test_a_key_file_that_cannot_be_read_locks_nobody_out(site: Site) -> None:
    site.keys.unlink()
    assert "cannot open" in site.reload()
    assert site.working() == {ANN, BOB} and site.daemon.status()["reload"]["refused"]


def test_naming_another_key_file_revokes_although_the_rest_needs_a_restart(site: Site) -> None:
    (site.folder / "others").write_text(NEW)
    text = WITH_ADMINS.replace("= keys", "= others") + "[model]\nmax_context = 64"
    assert "a restart is needed" in site.reload(config=text)
    assert site.working() == {NEW}


@pytest.mark.parametrize("name", ["admins", "lockstep.ini"])
def test_a_file_that_hangs_does_not_block_a_revocation(site: Site, name: str) -> None:
    """A FIFO with a silent writer stands for a dead mount."""
    path, pipe, kept = site.folder / name, site.folder / "pipe", (site.folder / name).read_text()
    os.mkfifo(pipe)
    with pipe.open("r+b", buffering=0):
        pipe.rename(path)
        try:
            for keys in ({ANN}, {NEW}):
                site.keys.write_text("\n".join(keys))
                site.daemon.process.send_signal(signal.SIGHUP)
                wait_until(lambda: site.working() == keys, "the revocation", 10)  # noqa: B023 - called at once
        finally:
            path.unlink()
            path.write_text(kept)


def test_queued_schemas_do_not_delay_a_revocation(tiny_model: Path, tmp_path: Path) -> None:
    site = Site(tiny_model, tmp_path, CONFIG)
    with site.daemon as daemon, contextlib.ExitStack() as stack:
        queued = []
        for number in range(100):
            slow = {"allOf": [{"enum": [*range(-4000, 0), number]}, {"enum": list(range(4000))}]}
            body = SHORT | {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": slow}}}
            queued.append(stack.enter_context(contextlib.closing(daemon.send("POST", "/v1/completions", body))).sock)
        site.keys.write_text(ANN)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: site.get(BOB).status == 401, "the revocation", 120)
        assert len(select.select(queued, [], [], 0)[0]) < 50, "it waited for the schemas"


def test_a_revoked_key_cannot_keep_a_request_in_reserve(site: Site) -> None:
    body = json.dumps(SHORT).encode()
    with site.daemon.connect() as client:
        headers = f"Content-Length: {len(body)}", "Expect: 100-continue", f"Authorization: Bearer {BOB}"
        client.sendall(head("/v1/completions", *headers))
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        site.reload(ANN)
        client.sendall(body)
        assert read_reply(client).error(401)["code"] == "invalid_api_key"


@pytest.mark.parametrize("state", ["starting", "draining"])
def test_keys_are_revoked_in_any_state(stand_in_program: Path, tiny_model: Path, tmp_path: Path, state: str) -> None:
    def status() -> int:
        return daemon.request("POST", "/v1/unload_lora_adapter", {}, bearer(BOB)).status

    gpus, keys = StandIn(stand_in_program, tiny_model, tmp_path), tmp_path / "keys"
    keys.write_text(f"{ANN}\n{BOB}")
    gpus.hold("open", 0)
    daemon = gpus.start(LONG_DRAIN | {"server.admin_key_file": keys}, world=1).listening()
    gpus.wait_until_held(0)
    with contextlib.ExitStack() as stack:
        stack.callback(daemon.discard)
        if state == "starting":
            stack.callback(gpus.release, "open", 0)
        else:
            gpus.release("open", 0)
            daemon.ready()
            gpus.hold("step", 0)
            stack.callback(gpus.release, "step", 0)
            stack.enter_context(daemon.stream("/v1/completions", **SHORT))
            daemon.process.terminate()
        wait_until(lambda: daemon.status()["state"] == state, state)
        assert status() != 401
        keys.write_text(ANN)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: status() == 401, "the revocation", 10)
        assert daemon.status()["state"] == state and not OUTCOME.search(daemon.log())


# Names.


def test_the_log_and_the_metrics_carry_a_key_s_name(site: Site) -> None:
    name = "Zoë's {team}, \\n"
    site.reload(f'\ufeff"{ANN}"\tName = "{name}" # since May\r\n{BOB} name=billing\r\n{NEW} name=billing\r\n')
    assert json.loads(site.logged_as(ANN)) == name
    assert site.logged_as(BOB) == site.logged_as(NEW) == "billing"
    site.complete(BOB, n=2, max_tokens=5).ok()
    now = Scrape(site.daemon, key=ADMIN)
    for metric, of_ann, of_billing in (("requests", 1, 4), ("prompt_tokens", 3, 9), ("generation_tokens", 4, 18)):
        counts = now.by("key", f"key_{metric}_total")
        assert (counts[name], counts["billing"]) == (of_ann, of_billing)
    assert Scrape(site.daemon, key=BOB).by("key", "key_requests_total") == {"billing": 4}


def test_a_key_is_the_same_tenant_under_any_name_and_shares_nothing_by_a_name(site: Site) -> None:
    def cached(key: str) -> int:
        return site.complete(key, prompt=list(range(5, 105))).ok()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached(ANN) == 0
    site.reload(f"{BOB} name=team\n{ANN} name=team")
    assert (cached(BOB), cached(ANN)) == (0, 96)


def test_a_key_without_a_name_has_a_label_that_does_not_give_it_away(site: Site) -> None:
    site.reload(f"{BOB}\nshort\n{ANN}")
    assert site.logged_as(ANN) == "key-" + hashlib.blake2b(ANN.encode(), digest_size=32).hexdigest()[:8]
    assert site.logged_as("short") == "api-line-2"


@pytest.mark.parametrize(
    "line",
    [
        "K name=",
        "K name=a SECRET",
        "K name=a,SECRET",
        "K name=K",
        "K name=" + "x" * 65,
        "K SECRET",
        "K name=a\nK name=b",
    ],
)
def test_a_bad_name_is_refused_unquoted(tiny_model: Path, tmp_path: Path, line: str) -> None:
    (tmp_path / "keys").write_text(line.replace("K", ANN))
    result = run_lockstepd("check", "--model", tiny_model, "--set", f"server.api_key_file={tmp_path / 'keys'}")
    assert result.returncode and re.search(r"keys:\d.*name", result.stderr)
    assert "SECRET" not in result.stderr and ANN not in result.stderr


def test_labels_are_bounded_and_revoked_keys_give_theirs_up(tiny_model: Path, tmp_path: Path) -> None:
    site = Site(tiny_model, tmp_path, WITH_ADMINS)
    keys = [f"{ANN}-{number}" for number in range(LABELLED_KEYS + 10)]
    site.keys.write_text("\n".join(f"{key} name=n{number}" for number, key in enumerate(keys)))
    with site.daemon:
        for key in keys:
            site.complete(key, max_tokens=1).ok()
        counts = Scrape(site.daemon, key=ADMIN).by("key", "key_requests_total")
        assert counts == {f"n{number}": 1 for number in range(LABELLED_KEYS)} | {"": 10}
        site.reload(f"{keys[0]} name=n0\n{NEW} name=new")
        assert len(Scrape(site.daemon, key=ADMIN).by("key", "key_requests_total")) == LABELLED_KEYS + 1
        site.complete(NEW).ok()
        assert Scrape(site.daemon, key=ADMIN).by("key", "key_requests_total") == {"n0": 1, "new": 1, "": 10}


def test_a_full_queue_is_counted_for_the_key_that_met_it(tiny_model: Path, tmp_path: Path) -> None:
    site = Site(tiny_model, tmp_path, WITH_ADMINS + "max_queue = 1\n[scheduler]\nmax_sequences = 1")
    site.keys.write_text(f"{ANN} name=ann")
    with site.daemon as daemon:
        (rank,) = daemon.ranks()
        rank.suspend()
        try:
            with daemon.stream("/v1/completions", **SHORT), daemon.stream("/v1/completions", **SHORT):
                assert site.complete(ANN).status == 429
        finally:
            rank.resume()
        wait_until(lambda: Scrape(daemon).by("key", "key_throttled_total") == {"ann": 1}, "the count")


# What a key may see.


def test_a_metrics_key_reads_the_metrics_and_nothing_else(tiny_model: Path, tmp_path: Path) -> None:
    site = Site(tiny_model, tmp_path, WITH_ADMINS + "metrics_key_file = scrapers")
    site.keys.write_text(f"{ANN} name=ann")
    with site.daemon as daemon:
        site.complete(ANN).ok()
        assert Scrape(daemon, key=SCRAPER).by("key", "key_requests_total") == {"ann": 1}
        assert [site.get(key, "/metrics").status for key in (ADMIN, ANN, "")] == [200, 403, 401]
        assert site.complete(SCRAPER).error(403)["code"] == "metrics_key_only"
        assert [site.get(SCRAPER, path).status for path in ("/status", "/v1/models", "/tokenizer_info")] == [403] * 3
        assert daemon.request("POST", "/v1/unload_lora_adapter", {}, bearer(SCRAPER)).status == 403
        (tmp_path / "scrapers").write_text(NEW)
        site.reload()
        assert [site.get(key, "/metrics").status for key in (SCRAPER, NEW)] == [401, 200]


@pytest.mark.parametrize("text", [CONFIG, WITH_ADMINS], ids=["without admins", "with admins"])
def test_a_plain_key_sees_no_paths(tmp_path: Path, text: str) -> None:
    model = write_checkpoint(tmp_path / "hidden/llama")
    (model / "chat_template.jinja").write_text("{{ messages[0].content.missing() }}")
    site = Site(model, tmp_path / "hidden", text)
    (shutil.copytree(site.folder / "tuned", site.folder / "adapters/broken") / "adapter_config.json").write_text("{")
    bad_paths = ("absent", "broken", "../tuned")
    with site.daemon as daemon:
        site.complete(ANN, model="one").ok()
        assert "hidden" in site.reload(config=text + "[adapter.gone]\npath = ./gone")
        pages = ["/status", "/metrics", "/tokenizer_info", "/v1/models"]
        pages += [f"/v1/models/{name}" for name in ("tuned", "one", "absent")]
        replies = [site.get(ANN, path) for path in pages]
        replies += [site.complete(ANN, **fields) for fields in ({}, {"stream": True}, {"model": "tuned"})]
        replies += [site.complete(ANN, model=name) for name in ("", "a" * 300, "absent", "../absent", "broken")]
        replies += [daemon.post("/tokenize", {"model": "absent", "prompt": "Hi"})]
        replies += [daemon.post("/v1/load_lora_adapter", {"lora_name": "new", "lora_path": path}) for path in bad_paths]
        replies += [daemon.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})]
        assert [reply.body for reply in replies if b"hidden" in reply.body] == []

        listed = [(entry["id"], entry["root"], entry["parent"]) for entry in daemon.get("/v1/models").ok()["data"]]
        name = "local/llama"
        assert listed == [(name, name, None), ("tuned", "tuned", name), ("one", "one", name)]
        for key in (ANN, ADMIN) if text == WITH_ADMINS else (ANN,):
            assert [site.complete(key, model=each).ok()["model"] for each in (name, str(model))] == [name, str(model)]
        if text == WITH_ADMINS:
            assert site.get(ADMIN, "/v1/models").ok()["data"][0]["root"] == str(model)
            assert "hidden" in site.get(ADMIN).ok()["adapters"][0]["path"]
