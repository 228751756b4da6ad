"""Notification, the watchdog and socket activation, over their real protocols."""

from __future__ import annotations

import contextlib
import http.client
import json
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import pytest

from tests.fixtures.checkpoints import write_checkpoint
from tests.support.daemon import REQUEST_SECONDS, Daemon, wait_until
from tests.support.faults import wait_for_incarnation
from tests.support.hub import REPOSITORY, Hub
from tests.support.stand_in import StandIn
from tests.support.systemd import Manager, passing, service_manager

SHORT = {"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": True}
LONG_DRAIN = {"server.drain_seconds": 1000, "server.drain_notice_seconds": 0}
ENDLESS = SHORT | {"max_tokens": 30_000}
Serve = Callable[..., Daemon]


@pytest.fixture
def manager() -> Iterator[Manager]:
    with service_manager() as made:
        yield made


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("model"), overrides={"max_position_embeddings": 32_768})


@pytest.fixture
def gpus(
    stand_in_program: Path, model: Path, tmp_path: Path, manager: Manager, monkeypatch: pytest.MonkeyPatch
) -> StandIn:
    for name, value in manager.env.items():
        monkeypatch.setenv(name, value)
    return StandIn(stand_in_program, model, tmp_path)


def ask(port: int) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=REQUEST_SECONDS)
    connection.request("POST", "/v1/completions", json.dumps(SHORT))
    return connection


def answer(connection: http.client.HTTPConnection) -> tuple[int, str]:
    with contextlib.closing(connection):
        response = connection.getresponse()
        body = json.load(response)
        return response.status, body["error"]["code"] if "error" in body else body["choices"][0]["finish_reason"]


def test_a_slow_load_gets_time_only_while_it_gets_further(gpus: StandIn, manager: Manager) -> None:
    slow = gpus.folder / "slow-load-0"
    slow.touch()
    daemon = gpus.start({"world.join_timeout_seconds": 500}, world=1).listening()
    manager.wait_for("STATUS=Starting rank 0 of 1: loading weights")
    manager.wait_for("EXTEND_TIMEOUT_USEC=", more=3)
    gpus.hold("load", 0)
    gpus.wait_until_held(0)
    manager.wait_for_silence("EXTEND_TIMEOUT_USEC")
    assert not manager.values("READY") and daemon.get("/health").status == 503
    # The daemon's own deadline comes first, since its message names a cause.
    assert all(500e6 < int(value) < 600e6 for value in manager.values("EXTEND_TIMEOUT_USEC"))

    slow.unlink()
    gpus.release("load", 0)
    manager.wait_for("READY=1")
    assert daemon.post("/v1/completions", SHORT).status == 200
    assert manager.values("STATUS")[-1] == f"Serving {gpus.model} on 1 cuda rank, generation 1"
    (rank,) = daemon.ranks()
    assert not manager.env.keys() & rank.environ().keys()
    daemon.stop()
    manager.wait_for("STOPPING=1")


@pytest.mark.parametrize("by_another", [False, True])
def test_a_download_gets_time_too(manager: Manager, tiny_model: Path, tmp_path: Path, by_another: bool) -> None:
    finish = threading.Event()

    def trickle(body: bytes) -> Iterator[bytes]:
        sent = 0
        while not finish.wait(0.02) and sent + 1 < len(body):
            yield body[sent : sent + 1]
            sent += 1
        yield body[sent:]

    with contextlib.closing(Hub()) as hub:
        hub.publish(tiny_model)
        hub.deliver = trickle
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        env |= {"no_proxy": "*"}
        started = [Daemon(REPOSITORY, env=env if by_another else env | manager.env)]
        wait_until(hub.weight_requests, "the weights to be asked for")
        if by_another:
            started.append(Daemon(REPOSITORY, env=env | manager.env).wait_for_log("waiting for another download"))
        manager.wait_for("EXTEND_TIMEOUT_USEC=", more=3)
        assert manager.values("STATUS")[-1].startswith("Downloading: ") and not manager.values("READY")
        finish.set()
        manager.wait_for("READY=1")
        for daemon in started:
            daemon.ready().stop()


def test_a_failed_start_gives_its_cause_and_is_never_ready(manager: Manager, tmp_path: Path) -> None:
    Daemon(tmp_path / "a\nREADY=1", env=manager.env).refusal()
    Daemon(tmp_path / "absent", env=manager.env).refusal()
    wait_until(lambda: any(line.startswith("Failed: ") and "absent" in line for line in manager.values("STATUS")), "it")
    assert not manager.values("READY")


def test_the_watchdog_is_fed_while_idle_or_working_but_not_while_stuck(gpus: StandIn, manager: Manager) -> None:
    with gpus.start() as daemon:
        assert "WatchdogSec of 0.4 s may end the daemon before it finds a frozen rank" in daemon.log()
        manager.wait_for("WATCHDOG=1", more=3)
        with daemon.stream("/v1/completions", **ENDLESS) as stream:
            next(stream)
            manager.wait_for("WATCHDOG=1", more=3)
            gpus.hold("step", 1)
            gpus.wait_until_held(1)
            manager.wait_for_silence("WATCHDOG")
            gpus.release("step", 1)
            manager.wait_for("WATCHDOG=1", more=3)


def test_the_watchdog_is_fed_during_a_recovery(gpus: StandIn, manager: Manager) -> None:
    with gpus.start() as daemon:
        gpus.hold("open", 1)
        psutil.Process(daemon.status()["ranks"][0]["pid"]).kill()
        gpus.wait_until_held(1)
        manager.wait_for("STATUS=Recovering")
        manager.wait_for("WATCHDOG=1", more=3)
        gpus.release("open", 1)
        manager.wait_for(f"STATUS=Serving {gpus.model} on 2 cuda ranks, generation 2")
    assert manager.values("READY") == ["1"]


def test_a_reload_is_announced_and_its_refusal_stays_in_the_status(
    serve: Serve, manager: Manager, tiny_model: Path, tmp_path: Path
) -> None:
    config = tmp_path / "lockstep.ini"
    config.touch()
    daemon = serve(tiny_model, arguments=["-c", config], env=manager.env)
    refusal = "generation 1. The last reload was refused: a restart is needed to change server.max_queue"
    for text, status in (("[server]\nmax_queue = 1", refusal), ("", "generation 1")):
        wait_until(lambda: len(manager.values("READY")) == len(manager.values("RELOADING")) + 1, "READY=1")
        before = len(manager.heard)
        config.write_text(text)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "READY=1" in manager.heard[before:], "the reload")  # noqa: B023 - called at once
        said = [line for line in manager.heard[before:] if line != "WATCHDOG=1"]
        assert [line.split("=")[0] for line in said] == ["RELOADING", "MONOTONIC_USEC", "STATUS", "READY"]
        assert said[2].endswith(status)


def test_a_drain_asks_for_its_time(serve: Serve, manager: Manager, model: Path) -> None:
    daemon = serve(model, LONG_DRAIN, env=manager.env)
    with daemon.stream("/v1/completions", **ENDLESS) as stream:
        next(stream)
        daemon.process.terminate()
        manager.wait_for("STATUS=Draining")
        assert manager.values("STOPPING") == ["1"] and int(manager.values("EXTEND_TIMEOUT_USEC")[-1]) > 1000e6
    assert daemon.wait() == 0


def test_another_node_reports_and_reloads_too(manager: Manager, tiny_model: Path, tmp_path: Path, port: int) -> None:
    secret, config = tmp_path / "secret", tmp_path / "lockstep.ini"
    secret.write_text("a secret")
    config.touch()
    world = {"world.nodes": 2, "world.secret_file": secret, "world.rendezvous": f"127.0.0.1:{port}"}
    node = Daemon(tiny_model, world | {"world.node_rank": 1}, world=2, arguments=["-c", config], env=manager.env)
    manager.wait_for("STATUS=Calling node 0")
    assert not manager.values("READY")
    with Daemon(tiny_model, world, world=2):
        manager.wait_for("READY=1")
        manager.wait_for("WATCHDOG=1", more=2)
        config.write_text("[log]\ndirectory = logs")
        node.process.send_signal(signal.SIGHUP)
        wait_until((tmp_path / "logs/rank-1.log").exists, "its rank's log")
    assert node.wait() == 0


def test_another_node_gets_time_to_wait_and_feeds_the_watchdog_only_while_its_ranks_live(
    stand_in_program: Path, model: Path, tmp_path: Path, port: int, manager: Manager, monkeypatch: pytest.MonkeyPatch
) -> None:
    gpus = StandIn(stand_in_program, model, tmp_path)
    (tmp_path / "secret").write_text("a secret")
    world = {"world.nodes": 2, "world.secret_file": tmp_path / "secret", "world.rendezvous": f"127.0.0.1:{port}"}
    (tmp_path / "slow-load-0").touch()
    front = gpus.start(world)
    for name, value in manager.env.items():
        monkeypatch.setenv(name, value)
    node = gpus.start(world | {"world.node_rank": 1})
    manager.wait_for("STATUS=Starting rank 1")
    manager.wait_for("EXTEND_TIMEOUT_USEC=", more=8)
    assert not manager.values("READY")
    (tmp_path / "slow-load-0").unlink()
    with front, front.stream("/v1/completions", **ENDLESS) as stream:
        next(stream)
        gpus.hold("step", 1)
        manager.wait_for_silence("WATCHDOG")
        gpus.hold("open", 0)
        psutil.Process(front.status()["ranks"][0]["pid"]).kill()
        manager.wait_for("WATCHDOG=1", more=3)
        gpus.release("step", 1)
        gpus.release("open", 0)
        wait_for_incarnation(front, 2)
    assert node.wait() == 0


def test_the_request_that_activates_the_daemon_is_served(tiny_model: Path, port: int) -> None:
    daemon = Daemon(tiny_model, launcher=["systemd-socket-activate", "--listen", f"127.0.0.1:{port}"])
    daemon.wait_for_log("Listening on")
    assert answer(ask(port)) == (200, "length")
    with daemon:
        assert daemon.port == port
        assert not [rank for rank in daemon.ranks() for held in rank.net_connections() if held.laddr.port == port]


def test_no_request_on_a_passed_socket_is_refused_by_a_restart(model: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        old = Daemon(model, LONG_DRAIN, **passing(listener)).ready()
        with old.stream("/v1/completions", **ENDLESS) as stream:
            next(stream)
            pooled = ask(old.port)
            assert pooled.getresponse().read()
            old.process.terminate()
            old.wait_for_log("draining 1 open request")
            with contextlib.closing(pooled):
                pooled.sock.settimeout(5)
                assert pooled.sock.recv(1) == b"", "a client's pool must let go of it"
            during = ask(old.port)
            next(stream)
        assert old.wait() == 0
        between = ask(old.port)
        with Daemon(model, **passing(listener)):
            assert answer(during) == answer(between) == (200, "length")


@pytest.mark.parametrize(("end", "code"), [("fails", "rank_failed"), ("is stopped", "shutting_down")])
def test_waiting_requests_hear_of_a_start_that_ends(
    stand_in_program: Path, model: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, end: str, code: str
) -> None:
    gpus = StandIn(stand_in_program, model, tmp_path)
    gpus.hold("open", 0)
    monkeypatch.setattr("tests.support.daemon.LOCKSTEPD", stand_in_program)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        env = {"STAND_IN_FOLDER": str(tmp_path)}
        daemon = Daemon(model, backend="cuda", env=env, **passing(listener)).listening()
    gpus.wait_until_held(0)
    first, impatient, last = (ask(daemon.port) for _ in range(3))
    assert daemon.get("/health").status == 503 and daemon.get("/live").status == 200
    impatient.close()
    daemon.wait_for_log("status=499 outcome=abandoned")
    if end == "fails":
        gpus.fail("open", 0)
        gpus.release("open", 0)
    else:
        daemon.process.terminate()
    assert answer(first) == answer(last) == (503, code)
    assert daemon.wait() == (end == "fails")


@pytest.mark.parametrize(
    ("kind", "count", "message"),
    [(socket.SOCK_STREAM, 2, "has passed 2 sockets"), (socket.SOCK_DGRAM, 1, "does not listen on TCP")],
)
def test_an_unfit_socket_is_refused(tiny_model: Path, kind: int, count: int, message: str) -> None:
    with socket.socket(type=kind) as unfit:
        assert message in Daemon(tiny_model, **passing(unfit, count)).refusal()


def test_a_passed_socket_beyond_loopback_needs_keys(tiny_model: Path) -> None:
    with socket.create_server(("0.0.0.0", 0)) as listener:
        assert "not a loopback address; set server.api_key_file" in Daemon(tiny_model, **passing(listener)).refusal()
