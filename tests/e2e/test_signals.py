"""SIGTERM drains, and SIGHUP applies all of a new config or none of it. test_keys.py has its key files."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import ssl
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.e2e.test_api_http import head, read_reply
from tests.fixtures.adapters import save_with_peft, write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.access import GuardedDaemon, bearer, write_certificate
from tests.support.adapters import load_adapter
from tests.support.daemon import Daemon, Json, wait_until
from tests.support.faults import Listener, wait_for_incarnation
from tests.support.reloads import reload
from tests.support.stand_in import StandIn

MODEL = {"max_position_embeddings": 32_768}
GREEDY = {"prompt": [5, 6, 7], "max_tokens": 8, "ignore_eos": True, "temperature": 0, "logprobs": 0}
ENDLESS = GREEDY | {"max_tokens": 30_000}
# test_balancer.py has the notice that comes before it.
LONG_DRAIN = {"server.drain_seconds": 1000, "server.drain_notice_seconds": 0}
KEY, NEW_KEY = "first-key-0123456789", "second-key-0123456789"

CONFIG = """
[server]
api_key_file = keys
tls_cert = served.pem
tls_key = served.key
[lora]
directory = adapters
[adapter.kept]
path = adapters/one
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("model"), overrides=MODEL)


@pytest.fixture
def gpus(stand_in_program: Path, model: Path, tmp_path: Path) -> StandIn:
    return StandIn(stand_in_program, model, tmp_path)


def test_sigterm_lets_open_requests_finish_and_refuses_new_ones(gpus: StandIn) -> None:
    daemon = gpus.start(LONG_DRAIN).ready()
    body = {"model": daemon.model_name, "prompt": [5], "max_tokens": 50, "ignore_eos": True}
    gpus.hold("step", 1)
    whole = daemon.send("POST", "/v1/completions", body)
    streamed = daemon.send("POST", "/v1/completions", body | {"stream": True})
    wait_until(lambda: (now := daemon.status())["running"] + now["waiting"] == 2, "both to be open")
    daemon.process.terminate()
    wait_until(lambda: daemon.status()["state"] == "draining", "the drain")
    refusal = daemon.post("/v1/completions", body)
    assert (refusal.error(503)["code"], refusal.headers["Connection"]) == ("shutting_down", "close")
    assert [daemon.get(path).status for path in ("/health", "/live", "/metrics")] == [503, 200, 200]
    gpus.release("step", 1)
    with contextlib.closing(whole), contextlib.closing(streamed):
        reply = whole.getresponse()
        assert reply.will_close and b'"completion_tokens":50' in reply.read()
        events = streamed.getresponse().read()
        assert b'"finish_reason":"length"' in events and events.endswith(b"data: [DONE]\n\n")
        assert daemon.wait() == 0, "idle connections do not hold it up"


def test_a_request_whose_body_is_on_its_way_outlasts_sigterm(model: Path) -> None:
    daemon = Daemon(model, LONG_DRAIN).ready()
    body = json.dumps(GREEDY).encode()
    with daemon.connect() as client:
        client.sendall(head("/v1/completions", f"Content-Length: {len(body)}", "Expect: 100-continue"))
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        daemon.process.terminate()
        daemon.wait_for_log("draining 1 open request")
        client.sendall(body)
        assert read_reply(client).ok()["usage"]["completion_tokens"] == 8
    assert daemon.wait() == 0


def test_a_reload_that_hangs_on_a_file_does_not_prevent_the_exit(model: Path, tmp_path: Path) -> None:
    keys = tmp_path / "keys"
    keys.write_text(KEY)
    with Daemon(model, {"server.admin_key_file": keys}) as daemon:
        keys.unlink()
        os.mkfifo(keys)
        daemon.process.send_signal(signal.SIGHUP)
        with keys.open("w"):
            assert daemon.complete(**GREEDY)["choices"]
            daemon.stop()
    assert "exiting without it" in daemon.log()


@pytest.mark.parametrize(
    ("seconds", "signals"), [(1, [signal.SIGTERM]), (1000, [signal.SIGTERM] * 2), (1000, [signal.SIGINT])]
)
def test_what_outlasts_the_drain_ends_with_an_error(gpus: StandIn, seconds: int, signals: list[int]) -> None:
    daemon = gpus.start({"server.drain_seconds": seconds}, world=1, step_ms=10).ready()
    stream = daemon.stream("/v1/completions", prompt=[5], max_tokens=30_000, ignore_eos=True)
    next(stream)
    for number in signals:
        daemon.process.send_signal(number)
        daemon.wait_for_log("stopping on")
    assert list(stream)[-1]["error"]["code"] == "shutting_down"
    assert daemon.wait() == 0
    assert ("drain_seconds have passed; ending 1 open request" in daemon.log()) == (seconds == 1)


def test_sighup_during_the_start_is_kept_for_later(gpus: StandIn) -> None:
    gpus.hold("open", 0)
    daemon = gpus.start(world=1)
    gpus.wait_until_held(0)
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for_log("will be reloaded once the model is ready")
    gpus.release("open", 0)
    with daemon:
        daemon.wait_for_log("reloaded the config")


def begin_recovery(gpus: StandIn, daemon: Daemon) -> None:
    """It lasts until "open" is released."""
    gpus.hold("open", 0)
    daemon.ranks()[0].kill()
    wait_for_incarnation(daemon, 2, "recovering")
    gpus.wait_until_held(0)


def test_a_drain_outlasts_a_recovery(gpus: StandIn) -> None:
    daemon = gpus.start(LONG_DRAIN, world=1).ready()
    gpus.hold("step", 0)
    stream = Listener(daemon, GREEDY)
    gpus.wait_until_held(0)
    (gpus.folder / "held-0").unlink()
    begin_recovery(gpus, daemon)
    daemon.process.terminate()
    daemon.wait_for_log("draining 1 open request")
    gpus.release("step", 0)
    gpus.release("open", 0)
    assert stream.read().fewest_tokens() == 8 and not stream.error and stream.stream.done
    assert daemon.wait() == 0 and "recovered: generation 2" in daemon.log()


def test_sighup_during_a_recovery_applies_at_once(gpus: StandIn, tmp_path: Path) -> None:
    keys = tmp_path / "keys"
    keys.write_text(KEY)
    settings = {"server.admin_key_file": keys, "lora.directory": tmp_path, "lora.memory_mb": 8}
    with gpus.start(settings, world=1) as daemon:
        begin_recovery(gpus, daemon)
        stream = Listener(daemon, GREEDY)
        keys.write_text(NEW_KEY)
        daemon.process.send_signal(signal.SIGHUP)
        daemon.wait_for_log("reloaded the config")
        order = ("POST", "/v1/unload_lora_adapter", {"lora_name": "absent"})
        assert [daemon.request(*order, bearer(key)).status for key in (KEY, NEW_KEY)] == [401, 404]
        assert daemon.status()["state"] == "recovering"
        gpus.release("open", 0)
        assert stream.read().fewest_tokens() == 8 and not stream.error
        assert daemon.status()["generation"] == 2


class Site:
    """A daemon with keys, TLS and an adapter, and the folder of its files."""

    def __init__(self, model: Path, folder: Path) -> None:
        self.folder, self.config = folder, folder / "lockstep.ini"
        write_certificate(folder, "root")
        for seed, name in enumerate(("one", "two"), 1):
            write_certificate(folder, name, "root")
            write_adapter(folder / "adapters" / name, make_config("llama", MODEL), seed=seed)
        self.restore_files()
        self.config.write_text(CONFIG)
        self.daemon = GuardedDaemon(model, {}, key=KEY, authority=folder / "root.pem", arguments=["-c", self.config])

    def use_certificate(self, name: str) -> None:
        for suffix in ("pem", "key"):
            shutil.copy(self.folder / f"{name}.{suffix}", self.folder / f"served.{suffix}")

    def restore_files(self) -> None:
        (self.folder / "keys").write_text(KEY)
        self.use_certificate("one")

    def apply(self, text: str) -> None:
        assert reload(self.daemon, self.config, text) == "reloaded the config"

    def presents(self, name: str) -> bool:
        served = ssl.get_server_certificate((self.daemon.host, self.daemon.port))
        return served == (self.folder / f"{name}.pem").read_text()

    def adapters(self) -> set[str]:
        return {listed["id"] for listed in self.daemon.get("/v1/models").ok()["data"][1:]}

    def logprobs(self, name: str) -> list[float]:
        return self.daemon.complete(model=name, **GREEDY)["choices"][0]["logprobs"]["token_logprobs"]


@pytest.fixture(scope="module")
def shared(model: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Site]:
    made = Site(model, tmp_path_factory.mktemp("site"))
    with made.daemon:
        yield made


@pytest.fixture
def site(shared: Site) -> Iterator[Site]:
    yield shared
    shared.restore_files()
    shared.apply(CONFIG)


def test_adapters_are_added_replaced_and_removed(site: Site) -> None:
    load_adapter(site.daemon, "by-api", "two")
    one, two = site.logprobs("kept"), site.logprobs("by-api")
    assert one != two
    changing = shutil.copytree(site.folder / "adapters/one", site.folder / "changing")
    site.apply(CONFIG + "[adapter.new]\npath = changing")
    assert site.logprobs("new") == one

    shutil.copytree(site.folder / "adapters/two", changing, dirs_exist_ok=True)
    site.apply(CONFIG + "[adapter.new]\npath = changing")
    assert site.logprobs("new") == two

    site.apply(CONFIG)
    assert site.adapters() == {"kept", "by-api"}
    assert site.daemon.log().count('loaded adapter "kept"') == 1
    assert site.daemon.post("/v1/unload_lora_adapter", {"lora_name": "by-api"}).status == 200


def test_an_unchanged_adapter_stays_as_the_api_left_it(model: Path, shared: Site, tmp_path: Path) -> None:
    """Without keys, since a plain one may not change a configured adapter."""
    config, directory = tmp_path / "lockstep.ini", shared.folder / "adapters"
    section = f"[adapter.tuned]\npath = {directory}/{{}}".format
    config.write_text(section("one"))
    with Daemon(model, {"lora.directory": directory}, arguments=["-c", config]) as daemon:

        def after_reload(folder: str) -> list[tuple[str, str]]:
            assert reload(daemon, config, section(folder)) == "reloaded the config"
            return [(adapter["source"], adapter["hash"]) for adapter in daemon.status()["adapters"]]

        ((_, one),) = after_reload("one")
        load_adapter(daemon, "tuned", "two", in_place=True)
        ((source, two),) = after_reload("one")
        assert source == "api" and two != one
        assert daemon.post("/v1/unload_lora_adapter", {"lora_name": "tuned"}).status == 200
        assert after_reload("one") == []
        assert after_reload("two") == [("config", two)]


def test_new_keys_and_certificates_spare_open_streams(site: Site) -> None:
    def logprobs(events: list[Json]) -> list[float]:
        return [value for event in events for value in event["choices"][0]["logprobs"]["token_logprobs"]]

    steps_before, (rank,) = site.daemon.status()["steps"], site.daemon.ranks()
    with site.daemon.stream("/v1/completions", model="kept", **ENDLESS) as stream:
        events = [next(stream)]
        rank.suspend()  # or the stream would run far ahead
        (site.folder / "keys").write_text(NEW_KEY)
        site.use_certificate("two")
        assert site.presents("one")
        site.apply(CONFIG.replace("adapters/one", "adapters/two"))
        assert site.presents("two") and site.daemon.get("/status").status == 401
        steps = site.daemon.request("GET", "/status", None, bearer(NEW_KEY)).ok()["steps"] - steps_before
        rank.resume()
        # Well past what was made before the reload.
        while len(logprobs(events)) < steps + 50:
            events += [next(stream) for _ in range(20)]
    site.restore_files()
    site.apply(CONFIG)
    undisturbed = site.daemon.complete(model="kept", **GREEDY | {"max_tokens": len(logprobs(events))})
    assert logprobs(events) == undisturbed["choices"][0]["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("[log]\nlevl = info", 'lockstep.ini:13: unknown key "levl" in [log]'),
        ("[model]\nmax_context = 64\n[lora]\nmax_rank = 8", "is needed to change model.max_context, lora.max_rank"),
        ("[adapter.broken]\npath = ./absent", "absent"),
        ("[server]\nadmin_key_file = absent", "server.admin_key_file"),
        ("a key of another certificate", "server.tls_cert and server.tls_key"),
        ("no TLS", "turning TLS on or off needs a restart"),
        ("no keys", "server.api_key_file: turning keys off needs a restart"),
    ],
)
def test_one_mistake_leaves_everything_as_it_was(site: Site, mistake: str, message: str) -> None:
    """Except for the key files, which take effect by themselves."""
    (site.folder / "keys").write_text(f"{KEY}\n{NEW_KEY}")
    site.use_certificate("two")
    text = CONFIG + "[adapter.new]\npath = adapters/two\n"
    if mistake == "no TLS":
        text = text.replace("tls_", "#tls_")
    elif mistake == "no keys":
        text = text.replace("api_key_file", "#api_key_file")
    elif mistake == "a key of another certificate":
        shutil.copy(site.folder / "one.key", site.folder / "served.key")
    else:
        text += mistake
    verdict = reload(site.daemon, site.config, text + "\n[log]\nformat = json")
    assert "nothing has changed" in verdict and message in verdict
    assert site.presents("one") and site.adapters() == {"kept"} and site.logprobs("kept")
    assert "\n{" not in site.daemon.log()
    assert site.daemon.request("GET", "/status", None, bearer(NEW_KEY)).ok()["reload"]["refused"]


@pytest.mark.parametrize(("source", "message"), [("file", "admin_key_file: turning keys off"), ("pipe", "is a pipe")])
def test_a_config_that_has_run_empty_drops_no_keys(model: Path, tmp_path: Path, source: str, message: str) -> None:
    config, keys = tmp_path / "lockstep.ini", tmp_path / "keys"
    keys.write_text(KEY)
    config.write_text(f"[server]\nadmin_key_file = {keys}")
    piped = {"launcher": ["bash", "-c", 'exec "$@" -c <(cat "$0")', str(config)]}
    with Daemon(model, **piped if source == "pipe" else {"arguments": ["-c", config]}) as daemon:
        assert message in reload(daemon, config, "")
        assert daemon.post("/v1/unload_lora_adapter", {"lora_name": "a"}).status == 401


def test_a_reload_changes_the_drain_but_cannot_add_the_first_adapter(model: Path, tmp_path: Path) -> None:
    config = tmp_path / "lockstep.ini"
    config.touch()
    daemon = Daemon(model, {"server.drain_seconds": None}, arguments=["-c", config]).ready()
    assert "a restart is needed to add [adapter.a]" in reload(daemon, config, "[adapter.a]\npath = /a")
    assert reload(daemon, config, "[server]\ndrain_seconds = 77\ndrain_notice_seconds = 0") == "reloaded the config"
    with daemon.stream("/v1/completions", **ENDLESS):
        daemon.process.terminate()
        daemon.wait_for_log("for up to 77 s")
    assert daemon.wait() == 0


def test_a_reload_never_fits_dora_to_weights_that_are_not_served(tmp_path: Path) -> None:
    served, config = write_checkpoint(tmp_path / "served"), tmp_path / "lockstep.ini"
    plain = f"[adapter.plain]\npath = {write_adapter(tmp_path / 'plain', make_config())}\n"
    dora = f"[adapter.dora]\npath = {save_with_peft(tmp_path / 'dora', served, {'use_dora': True})}\n"
    config.write_text(dora)
    with Daemon(served, arguments=["-c", config]) as daemon:
        before = daemon.complete(model="dora", **GREEDY)["choices"]
        assert reload(daemon, config, dora) == "reloaded the config"
        write_checkpoint(served, seed=1)
        assert reload(daemon, config, dora) == "reloaded the config", "an unchanged adapter is not fitted again"
        another = dora.replace("[adapter.dora]", "[adapter.another]")
        assert "has been overwritten since the daemon started" in reload(daemon, config, another)
        assert daemon.complete(model="dora", **GREEDY)["choices"] == before
        assert reload(daemon, config, plain) == "reloaded the config"
