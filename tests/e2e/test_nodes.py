"""Several nodes: they serve one model, and each way in which they fail to is explained on both sides."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from tests.fixtures.adapters import write_adapter, write_large_adapters
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.adapters import MARGIN, load_adapter, times_the_tolerance
from tests.support.daemon import LONG, Daemon, Settings, is_running, wait_until
from tests.support.faults import Listeners, expect_undisturbed, wait_for_incarnation
from tests.support.network import ADDRESSES, CABLE, Network, Resident, two_machines, with_shared_memory
from tests.support.oracle import Comparison, Oracle, ask_at_once, random_prompts
from tests.support.rendezvous import PROTOCOL_VERSION, Caller, hello
from tests.support.stand_in import StandIn

MODEL = {"max_position_embeddings": 32_768}
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 30_000, "ignore_eos": True}
SECRET = "a secret for the tests"
DEADLINE_SECONDS = 2
SLACK_SECONDS = 4  # beyond a deadline, for a loaded machine
HASTY = {"world.join_timeout_seconds": DEADLINE_SECONDS}
NO_RESTART = {"world.max_restarts": 0}
NAMELESS = ["unshare", "-u", "sh", "-ec", 'hostname nowhere.invalid; exec "$@"', "sh"]

Start = Callable[..., Daemon]


@pytest.fixture(scope="module")
def files(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("nodes")
    shutil.copytree(write_checkpoint(folder / "model", overrides=MODEL), folder / "copy")
    write_adapter(folder / "adapters/tuned", make_config("llama", MODEL))
    (folder / "secret").write_text(SECRET)
    (folder / "world.ini").write_text(
        "[model]\npath = model\n"
        f"[world]\nnodes = 2\nrendezvous = {ADDRESSES[0]}:29500\nsecret_file = secret\n"
        "[scheduler]\nkv_cache_mb = 64\nmax_sequences = 8\nmax_batch_tokens = 64\n"
        "[lora]\ndirectory = adapters\nmemory_mb = 8\n"
        "[adapter.first]\npath = ./adapters/tuned\n"
    )
    return folder


@pytest.fixture(scope="module")
def oracle(files: Path) -> Oracle:
    return Oracle(files / "model")


@pytest.fixture
def gpus(stand_in_program: Path, files: Path, tmp_path: Path) -> StandIn:
    return StandIn(stand_in_program, files / "model", tmp_path)


@pytest.fixture
def network() -> Iterator[Network]:
    with two_machines() as made:
        yield made


@pytest.fixture
def cleanup() -> Iterator[None]:
    earlier = len(Daemon.recent)
    yield
    for started in Daemon.recent[earlier:]:
        started.discard()


@pytest.fixture
def start(network: Network, files: Path, cleanup: None) -> Start:
    """Spawns a node on its machine, from the one config file."""

    def spawn(node: int, settings: Settings | None = None, world: int = 2, **options: Any) -> Daemon:
        own = {"world.node_rank": node, **(settings or {})}
        return Resident(network, node, None, own, world=world, arguments=["-c", files / "world.ini"], **options)

    return spawn


@pytest.fixture
def loopback(files: Path, port: int, cleanup: None) -> Settings:
    return {"world.nodes": 2, "world.rendezvous": f"127.0.0.1:{port}", "world.secret_file": files / "secret"}


def failure(daemon: Daemon, within_seconds: float = 0) -> str:
    """The last words of a daemon that must exit with an error, and leave no rank."""
    assert daemon.wait(within_seconds + SLACK_SECONDS) == 1, daemon.log()
    return daemon.log().splitlines()[-1]


def is_admitted(node: Daemon) -> bool:
    wait_until(lambda: node.process.poll() is not None or "joined node 0" in node.log(), "node 0's answer")
    return "joined node 0" in node.log()


def stop_both(front: Daemon, other: Daemon) -> None:
    other.ranks()
    front.stop()
    assert other.wait() == 0, other.log()


def check_answers(front: Daemon, oracle: Oracle, adapter: Path, name: str) -> None:
    prompts = random_prompts([40, 9], make_config()["vocab_size"])
    base, *tuned = ask_at_once(front, [(prompts[0], 24), *((prompt, 24, True, name) for prompt in prompts)])
    Comparison.joined([oracle.compare([base]), oracle.compare(tuned, adapter)]).check(front.backend)
    assert times_the_tolerance(oracle.compare(tuned)) > MARGIN, "the adapter changes too little to be missed"


# Serving.


@pytest.mark.parametrize(("first", "tensor", "stages"), [(0, 2, 1), (1, 2, 2)])
def test_two_machines_serve_a_model_and_its_adapters_in_either_start_order(
    start: Start, files: Path, oracle: Oracle, first: int, tensor: int, stages: int
) -> None:
    shape = {"world.pipeline_parallel": stages}
    # The second machine has the weights elsewhere, and no adapter.
    settings = [shape, shape | {"model.path": files / "copy", "adapter.first.path": "/none", "lora.directory": "/none"}]
    early = start(first, settings[first], tensor).wait_for_log("calling node 0" if first else "waiting for 1 more")
    if first == 0:
        assert early.listening().get("/health").status == 503
        assert {rank["stage"] for rank in early.status()["ranks"]} == {"waiting for the nodes"}
    late = start(1 - first, settings[1 - first], tensor)
    front, other = (late, early) if first else (early, late)

    listed = front.ready().status()["ranks"]
    assert [rank["node"] for rank in listed] == [0] * stages + [1] * stages
    for node, daemon in enumerate((front, other)):
        assert {rank["pid"] for rank in listed if rank["node"] == node} == {rank.pid for rank in daemon.ranks()}
    if first:
        load_adapter(front, "later", "tuned")
    check_answers(front, oracle, files / "adapters/tuned", "later" if first else "first")
    stop_both(front, other)
    assert "warning" not in (front.log() + other.log()).lower()
    assert "listening on http" not in other.log()


@pytest.mark.gpu
def test_two_nodes_share_one_machine(loopback: Settings, files: Path, oracle: Oracle, backend: str) -> None:
    settings = {**loopback, "world.devices": "0" if backend == "cuda" else None}
    options: dict[str, Any] = {"world": 2, "backend": backend, "arguments": ["-c", files / "world.ini"]}
    front, other = (Daemon(None, settings | {"world.node_rank": node}, **options) for node in (0, 1))
    assert [rank["node"] for rank in front.ready().status()["ranks"]] == [0, 1]
    check_answers(front, oracle, files / "adapters/tuned", "first")
    stop_both(front, other)


def test_tokens_flow_while_a_rank_on_another_node_takes_in_adapters(
    stand_in_program: Path, loopback: Settings, tmp_path: Path
) -> None:
    """The rank is held at the first, so the second, which is larger than a socket's buffers, backs up on the way."""
    shape = MODEL | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2}
    gpus = StandIn(stand_in_program, write_checkpoint(tmp_path / "model", overrides=shape), tmp_path)
    write_large_adapters([tmp_path / "adapters" / name for name in "ab"], make_config("llama", shape), {"r": 384})
    settings = {**loopback, "lora.directory": tmp_path / "adapters", "lora.max_rank": 512, "lora.memory_mb": 64}
    settings |= {"scheduler.max_batch_tokens": 64}
    front, other = (gpus.start(settings | {"world.node_rank": node}) for node in (0, 1))
    for name in "ab":
        load_adapter(front.ready(), name, name)
    gpus.hold("upload", 1)
    with ThreadPoolExecutor() as pool:
        try:
            replies = [pool.submit(front.complete, [5], model=name, max_tokens=1) for name in "ab"]
            gpus.wait_until_held(1)
            wait_until(lambda: front.status()["waiting"] == 2, "both adapters to be asked for")
            assert front.complete([5], max_tokens=50, ignore_eos=True)["usage"]["completion_tokens"] == 50
            assert not any(reply.done() for reply in replies)
        finally:
            gpus.release("upload", 1)
        assert [reply.result()["model"] for reply in replies] == ["a", "b"]
    stop_both(front, other)


# Joining.


def test_a_wrong_secret_is_named_on_both_sides(start: Start, tmp_path: Path) -> None:
    (tmp_path / "secret").write_text("another secret")
    other = start(1, {"world.secret_file": tmp_path / "secret"}).wait_for_log("calling node 0")
    front = start(0, HASTY)
    assert f"{ADDRESSES[0]}:29500 turned this node away: it has the wrong secret" in failure(other)
    last_words = failure(front, DEADLINE_SECONDS)
    assert "node 1 did not join" in last_words
    assert f"{ADDRESSES[1]}: it has the wrong secret" in last_words


def test_a_node_that_differs_is_told_how_and_keeps_no_other_out(start: Start, tmp_path: Path) -> None:
    front = start(0)
    stretched = write_checkpoint(tmp_path / "stretched", overrides=MODEL | {"rope_theta": 20000})
    for change, difference in [
        ({"model.path": stretched}, "its checkpoint's fingerprint"),
        ({"world.tensor_parallel": 4}, "its world.tensor_parallel is 4, but node 0's is 2"),
        ({"world.pipeline_parallel": 2}, "its world.pipeline_parallel is 2, but node 0's is 1"),
        ({"world.expert_parallel": 2}, "its world.expert_parallel is 2, but node 0's is 0"),
        ({"world.nodes": 4, "world.tensor_parallel": 4}, "its world.nodes is 4, but node 0's is 2"),
        ({"model.kv_dtype": "fp8"}, "its model.kv_dtype is fp8, but node 0's is auto"),
    ]:
        told = failure(start(1, change)).partition("turned this node away: ")[2]
        assert told.startswith(f"node 1: {difference}")
        front.wait_for_log(told)
    other = start(1)
    front.ready()
    assert f"{ADDRESSES[1]} has already joined with that world.node_rank" in failure(start(1))
    assert front.complete([5], max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
    stop_both(front, other)


def test_another_release_is_told_so(loopback: Settings, files: Path) -> None:
    front = Daemon(files / "model", loopback, world=2)
    for greeting, difference in {
        hello(version=1): f"its protocol version is 1, but the world's is {PROTOCOL_VERSION}",
        hello(shared_config=b"version=0.0.1\n"): "node 1: its version is 0.0.1, but node 0's is",
    }.items():
        caller = Caller(front)
        caller.prove(SECRET)
        caller.expect_proof()
        caller.socket.sendall(greeting)
        assert difference in caller.refusal()
        front.wait_for_log(difference)
    front.stop()


def test_a_node_that_never_comes_is_named_by_the_other(start: Start) -> None:
    front, other = start(0, HASTY), start(1, HASTY | {"world.rendezvous": f"{ADDRESSES[0]}:29501"})
    expected = f"node 1 did not join at {ADDRESSES[0]}:29500, on interface {CABLE}, within {DEADLINE_SECONDS} s"
    assert expected in failure(front, DEADLINE_SECONDS)
    assert f"node 0: cannot join {ADDRESSES[0]}:29501 within {DEADLINE_SECONDS} s" in failure(other)


def test_a_node_that_left_before_the_start_may_join_again(loopback: Settings, files: Path) -> None:
    def spawn(node: int) -> Daemon:
        return Daemon(files / "model", {**loopback, "world.nodes": 3, "world.node_rank": node}, world=3)

    front = spawn(0)
    spawn(1).wait_for_log("joined node 0").discard()
    front.wait_for_log("lost node 1")
    second, third = spawn(1), spawn(2)
    assert [rank["node"] for rank in front.ready().status()["ranks"]] == [0, 1, 2]
    stop_both(front, second)
    assert third.wait() == 0


def test_nine_interfaces_and_a_host_name_that_does_not_resolve(
    start: Start, network: Network, gpus: StandIn, monkeypatch: pytest.MonkeyPatch
) -> None:
    for machine in (0, 1):
        for pair in range(4):
            ends = f"eth{pair}", f"{CABLE}{pair}"  # NCCL would take a bare name for a prefix
            commands = [f"link add name {ends[0]} type veth peer name {ends[1]}"]
            for side, name in enumerate(ends):
                commands += [f"address add 198.51.100.{2 * pair + side + 1}/32 dev {name}", f"link set dev {name} up"]
            network.ip(machine, *commands)
    monkeypatch.setattr("tests.support.daemon.LOCKSTEPD", gpus.program)
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    env = {"STAND_IN_FOLDER": str(gpus.folder), "STAND_IN_STEP_US": "1000", "STAND_IN_UPLOAD_US": "0"}
    nodes = [start(node, {"world.devices": 0}, backend="cuda", env=env, launcher=NAMELESS) for node in (0, 1)]
    assert nodes[0].ready().complete([5], max_tokens=2)["usage"]["completion_tokens"] == 2
    for number, node in enumerate(nodes):
        node.wait_for_log(f"the rendezvous is {ADDRESSES[0]}:29500, on interface {CABLE}\n")
        (variables,) = (rank.environ() for rank in node.ranks())
        assert (variables["NCCL_SOCKET_IFNAME"], variables["NCCL_HOSTID"]) == (f"={CABLE}", f"lockstep-node-{number}")
    stop_both(*nodes)


def test_a_small_dev_shm_is_refused_before_any_rank_starts(gpus: StandIn) -> None:
    shared = {"world.devices": "0,0"}
    log = gpus.start(shared, launcher=with_shared_memory(64)).refusal()
    assert "/dev/shm has 64 MiB free, but NCCL needs 66 MiB for 2 ranks that share a GPU" in log
    assert "starting 2" not in log
    gpus.start(shared, launcher=with_shared_memory(66)).ready().stop()


def test_a_small_dev_shm_on_another_node_is_named_on_both(gpus: StandIn, loopback: Settings) -> None:
    front = gpus.start(loopback, world=4)
    other = gpus.start({**loopback, "world.node_rank": 1}, world=4, launcher=with_shared_memory(64))
    assert "/dev/shm has 64 MiB free, but NCCL needs 66 MiB" in failure(other)
    assert "lost node 1 (127.0.0.1): /dev/shm has 64 MiB free" in failure(front)


def test_a_first_collective_that_stalls_on_another_node_is_named_on_both(gpus: StandIn, loopback: Settings) -> None:
    gpus.hold("open", 1)
    settings = {**loopback, **HASTY, "world.step_timeout_seconds": DEADLINE_SECONDS}
    for daemon in [gpus.start(settings | {"world.node_rank": node}) for node in (0, 1)]:
        last_words = failure(daemon, DEADLINE_SECONDS)
        assert "rank 1 (cuda:0, opening the device and making the first collective)" in last_words
        assert "NCCL_P2P_DISABLE=1" in last_words


# Faults while serving.


@pytest.mark.parametrize("busy", [True, False] if LONG else [True])
def test_a_cut_link_is_noticed_by_both_sides(start: Start, network: Network, busy: bool) -> None:
    front, other = (start(node, {"world.step_timeout_seconds": DEADLINE_SECONDS} | NO_RESTART) for node in (0, 1))
    front.ready()
    assert other.ranks()
    with ThreadPoolExecutor() as pool:
        if busy:
            reply = pool.submit(front.post, "/v1/completions", {"model": "first", **ENDLESS})
            wait_until(lambda: front.status()["steps"] > 1, "the request to run")
        network.cut()
        began = time.monotonic()
        assert f"lost node 1 ({ADDRESSES[1]}): nothing heard for 2 s" in failure(front, DEADLINE_SECONDS)
        assert f"lost node 0 ({ADDRESSES[0]}): nothing heard for 2 s" in failure(other)
        print(f"both had exited after {time.monotonic() - began:.2f} s")
        assert not busy or reply.result().status in (500, 503)


def test_a_killed_rank_on_another_node_is_named_on_both(loopback: Settings, files: Path) -> None:
    settings = {**loopback, **NO_RESTART}
    front, other = (Daemon(files / "model", settings | {"world.node_rank": node}, world=4) for node in (0, 1))
    pid = front.ready().status()["ranks"][3]["pid"]
    assert len(other.ranks()) == 2
    os.kill(pid, signal.SIGKILL)
    for daemon in (front, other):
        assert f"rank 3 on node 1 (cpu, pid {pid}, idle) was killed by signal 9" in failure(daemon)


@pytest.mark.parametrize(("victim", "cause"), [(0, "lost node 0 (127.0.0.1)"), (1, "node 1 did not join")])
def test_a_killed_node_that_stays_away_ends_the_other(loopback: Settings, files: Path, victim: int, cause: str) -> None:
    settings = {**loopback, "world.join_timeout_seconds": 2 * DEADLINE_SECONDS}
    nodes = [Daemon(files / "model", settings | {"world.node_rank": node}, world=2) for node in (0, 1)]
    nodes[0].ready()
    assert nodes[1].ranks()
    nodes[victim].process.kill()
    assert cause in failure(nodes[1 - victim], 2 * DEADLINE_SECONDS)
    assert f"lost node {victim} (127.0.0.1)" in nodes[1 - victim].log()
    assert nodes[victim].wait(SLACK_SECONDS) == -signal.SIGKILL


def test_streams_outlast_a_rank_on_another_node_and_that_node(loopback: Settings, files: Path) -> None:
    def spawn(node: int) -> Daemon:
        return Daemon(None, {**loopback, "world.node_rank": node}, world=2, arguments=["-c", files / "world.ini"])

    def kill_rank() -> Daemon:
        os.kill(front.status()["ranks"][1]["pid"], signal.SIGKILL)
        return other

    def kill_node() -> Daemon:
        other.discard()
        wait_until(lambda: front.status()["ranks"][1]["stage"] == "waiting for the nodes", "the loss to be noticed")
        assert (front.status()["state"], front.get("/health").status) == ("recovering", 503)
        return spawn(1)

    def replace_silent_node() -> Daemon:
        """As after a power cut, its link stays open, and the step timeout is far off."""
        other.process.send_signal(signal.SIGSTOP)
        while not is_admitted(successor := spawn(1)):
            assert "has already joined" in failure(successor)
            time.sleep(0.5)
        other.discard()
        return successor

    front, other = spawn(0), spawn(1)
    requests = [{**ENDLESS, "model": name, "seed": 3, "logprobs": 1} for name in (front.ready().model_name, "first")]
    with Listeners(front, requests) as streams:
        for incarnation, fault in enumerate((kill_rank, kill_node, replace_silent_node), 2):
            streams.wait_for_tokens()
            other = fault()
            wait_for_incarnation(front, incarnation)
        streams.wait_for_tokens()
    expect_undisturbed(front, streams.all)
    stop_both(front, other)
    assert "rank 1 on node 1" in front.log() and "another has called in its place" in front.log()


@pytest.mark.parametrize("stopped", [0, 1])
def test_under_mps_a_stop_of_either_node_lets_all_ranks_finish(gpus: StandIn, loopback: Settings, stopped: int) -> None:
    front, other = nodes = [gpus.start({**loopback, "world.node_rank": node}, mps=True) for node in (0, 1)]
    with contextlib.closing(front.ready().stream("/v1/completions", **ENDLESS)):
        gpus.hold("step", 1)
        gpus.wait_until_held(1)
        ranks = front.ranks() + other.ranks()
        nodes[stopped].process.terminate()
        time.sleep(0.2)
        assert [is_running(rank) for rank in ranks] == [True, True]
        gpus.release("step", 1)
        assert (front.wait(), other.wait()) == (stopped, 0)
    assert ("lost node 1 (127.0.0.1): it was told to stop" in front.log()) == bool(stopped)
    first, second = gpus.counts(0), gpus.counts(1)
    assert first["submitted"] == first["collected"] == second["submitted"] == second["collected"]
