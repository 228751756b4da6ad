"""Where replicas run: on several nodes, which come and go and take new weights, and on a device that they share."""

from __future__ import annotations

import operator
import os
import re
import shutil
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.daemon import Daemon, Json, Reply, Settings, wait_until
from tests.support.faults import RECOVERY_SECONDS, Listeners, expect_undisturbed
from tests.support.oracle import Oracle, ask_at_once, random_prompts
from tests.support.stand_in import StandIn
from tests.support.updates import UPDATE, begin, held_open

MODEL = {"max_position_embeddings": 32_768}
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True, "seed": 3, "logprobs": 1}
MIB = 1 << 20


@pytest.fixture(scope="module")
def files(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("node-replicas")
    for seed, name in enumerate(("first", "second", "third")):
        write_checkpoint(folder / name, overrides=MODEL, seed=seed)
    write_adapter(folder / "tuned", make_config("llama", MODEL))
    (folder / "secret").write_text("a secret for the tests")
    return folder


@dataclass
class Cluster:
    """Nodes on this machine. Each has a folder of its own, with its config and its model.update_directory."""

    files: Path
    folder: Path
    port: int
    settings: Settings
    world: int = 1

    def home(self, node: int) -> Path:
        (self.folder / str(node) / "updates").mkdir(parents=True, exist_ok=True)
        return self.folder / str(node)

    def configure(self, node: int, model: str) -> None:
        (self.home(node) / "node.ini").write_text(
            f"[model]\npath = {self.files / model}\nupdate_directory = updates\n"
            f"[world]\nnode_rank = {node}\nrendezvous = 127.0.0.1:{self.port}\nsecret_file = {self.files}/secret\n"
            "[scheduler]\nkv_cache_mb = 64\nmax_sequences = 8\nmax_batch_tokens = 64\n"
        )

    def copy(self, node: int, model: str) -> None:
        shutil.rmtree(self.home(node) / "updates/next", ignore_errors=True)
        shutil.copytree(self.files / model, self.home(node) / "updates/next")

    def start(self, node: int, own: Settings | None = None) -> Daemon:
        if not (self.home(node) / "node.ini").exists():
            self.configure(node, "first")
        settings = {**self.settings, **(own or {})}
        return Daemon(None, settings, world=self.world, arguments=["-c", self.home(node) / "node.ini"])


@pytest.fixture
def cluster(files: Path, tmp_path: Path, port: int) -> Iterator[Cluster]:
    earlier = len(Daemon.recent)
    yield Cluster(files, tmp_path, port, {"world.nodes": 2, "world.replicas": 2})
    for started in Daemon.recent[earlier:]:
        started.discard()


def states(front: Daemon) -> list[str]:
    return [replica["state"] for replica in front.status()["replicas"]]


def pids(front: Daemon) -> list[int]:
    return [rank["pid"] for rank in front.status()["ranks"]]


def wait_until_replaced(front: Daemon, old_pids: list[int]) -> None:
    wait_until(
        lambda: not set(pids(front)) & set(old_pids) and set(states(front)) == {"ready"},
        "every replica to be ready",
        RECOVERY_SECONDS,
    )


def spread(front: Daemon, names: list[str]) -> Listeners:
    return Listeners(front, [{**ENDLESS, "model": name, "prompt": [5 + n, 6, 7]} for n, name in enumerate(names)])


def expect_weights(front: Daemon, model: Path) -> None:
    """Every replica answers as transformers does with that checkpoint."""

    def steps() -> list[int]:
        return [int(count) for count in re.findall(rb"rank_steps_total\{.*\} (\d+)", front.get("/metrics").body)]

    before = steps()
    assert len(before) == len(pids(front))
    prompts = random_prompts([9, 12, 15, 18], make_config()["vocab_size"])
    Oracle(model).compare(ask_at_once(front, [(prompt, 48) for prompt in prompts])).check("cpu")
    wait_until(
        lambda: all(map(operator.gt, steps(), before)),
        "every rank to have had a part in it",
    )


def update(front: Daemon) -> Reply:
    return front.post(UPDATE, {"model_path": "next"})


def stop_all(front: Daemon, *others: Daemon) -> None:
    for other in others:
        other.ranks()
    front.stop()
    assert [other.wait() for other in others] == [0] * len(others)


def test_a_lost_node_takes_down_only_its_own_replicas(cluster: Cluster, files: Path) -> None:
    cluster.settings = {"world.nodes": 2, "world.replicas": 4, "adapter.tuned.path": files / "tuned"}
    front, other = cluster.start(0), cluster.start(1)
    places = [(rank["rank"], rank["replica"], rank["node"]) for rank in front.ready().status()["ranks"]]
    assert places == [(0, 0, 0), (1, 1, 0), (2, 2, 1), (3, 3, 1)]
    first = pids(front)
    assert {rank.pid for rank in other.ranks()} == set(first[2:])
    with spread(front, [front.model_name] * 4 + ["tuned"] * 4) as streams:
        streams.wait_for_tokens()
        os.kill(first[3], signal.SIGKILL)
        wait_until_replaced(front, first[3:])
        second = pids(front)
        assert second[:3] == first[:3]
        other.discard()
        wait_until(lambda: states(front) == ["ready"] * 2 + ["recovering"] * 2, "the loss to be noticed")
        streams.wait_for_tokens()
        assert front.get("/health").status == 200
        other = cluster.start(1)
        wait_until_replaced(front, second[2:])
    assert pids(front)[:2] == first[:2]
    expect_undisturbed(front, streams.all)
    stop_all(front, other)
    assert "rank 3 on node 1" in front.log()


@pytest.mark.parametrize("during_a_failed_update", [False, True])
def test_a_node_that_stays_away_is_left_out_until_it_returns(
    cluster: Cluster, files: Path, during_a_failed_update: bool
) -> None:
    other = cluster.start(1).wait_for_log("calling node 0")
    front = cluster.start(0, {"world.join_timeout_seconds": 2})
    lost = pids(front.ready())[1:]
    other.discard()
    wait_until(lambda: states(front) == ["ready", "failed"], "the replica to be left out")
    assert front.get("/health").status == 200
    if during_a_failed_update:
        cluster.copy(0, "second")
        with held_open(front):
            outcome = begin(front, UPDATE, {"model_path": "next"})
            wait_until(lambda: states(front)[0] == "draining", "the update to begin")
            other = cluster.start(1).wait_for_log("with the content hash")
            os.truncate(cluster.home(0) / "updates/next/model.safetensors", 100)
        assert outcome().error(400)["code"] == "invalid_weights"
    else:
        other = cluster.start(1)
    wait_until_replaced(front, lost)
    expect_weights(front, files / "first")
    stop_all(front, other)


def test_a_replica_spans_nodes_of_which_none_is_the_first(cluster: Cluster, files: Path) -> None:
    cluster.settings, cluster.world = {"world.nodes": 4, "world.replicas": 2, "lora.directory": files}, 2
    nodes = [cluster.start(node) for node in range(4)]
    front = nodes[0].ready()
    first = pids(front)
    assert [[rank.pid for rank in node.ranks()] for node in nodes] == [[pid] for pid in first]
    nodes[2].discard()  # that of the second leader
    nodes[2] = cluster.start(2)
    wait_until_replaced(front, first[2:])
    assert pids(front)[:2] == first[:2]
    expect_weights(front, files / "first")
    stop_all(*nodes)


def test_each_node_opens_its_own_copy_of_new_weights(cluster: Cluster, files: Path) -> None:
    front, other = cluster.start(0), cluster.start(1)
    first = pids(front.ready())
    cluster.copy(0, "second")
    assert re.search(r"node 1: .*updates/next", update(front).body.decode())
    cluster.copy(1, "third")
    refused = update(front)
    assert 400 <= refused.status < 500 and b"node 1: its weights differ from node 0's" in refused.body
    assert pids(front) == first

    cluster.copy(1, "second")
    update(front).ok()
    expect_weights(front, files / "second")
    wait_until(lambda: not holds_open(other, files / "first"), "the node to close the old weights")

    lost = pids(front)[1:]
    other.discard()
    other = cluster.start(1)  # with the first weights as its model.path
    wait_until_replaced(front, lost)
    expect_weights(front, files / "second")

    assert front.post("/sleep", {}).status == 200
    assert not other.ranks()
    for node in (0, 1):
        cluster.copy(node, "third")
    update(front).ok()
    assert front.post("/wake_up", {}).status == 200
    expect_weights(front, files / "third")
    stop_all(front, other)


def holds_open(node: Daemon, folder: Path) -> bool:
    return any(str(folder) in os.path.realpath(link) for link in Path(f"/proc/{node.pid}/fd").iterdir())


@pytest.mark.parametrize(("replicas", "world"), [(2, 1), (1, 2)])
def test_a_reload_has_each_node_read_its_own_path(cluster: Cluster, files: Path, replicas: int, world: int) -> None:
    cluster.settings, cluster.world = {"world.nodes": 2, "world.replicas": replicas}, world
    front, other = cluster.start(0), cluster.start(1)
    first, name = pids(front.ready()), front.model_name
    cluster.configure(0, "second")
    front.process.send_signal(signal.SIGHUP)
    front.wait_for_log("name them in its model.path")
    assert pids(front) == first
    cluster.configure(1, "second")
    front.process.send_signal(signal.SIGHUP)
    wait_until_replaced(front, first)
    assert front.get("/v1/models").ok()["data"][0]["id"] == name
    expect_weights(front, files / "second")
    stop_all(front, other)


def test_replicas_divide_the_cores(files: Path) -> None:
    with Daemon(files / "first", {"world.replicas": 2}, env={"OMP_NUM_THREADS": ""}) as daemon:
        threads = [int(count) for count in re.findall(r"computing on (\d+) CPU thread", daemon.log())]
        assert len(threads) == 2 and sum(threads) <= max(len(os.sched_getaffinity(0)), 2)


@pytest.mark.parametrize(("share", "each_mib"), [(None, 4096), (0.75, 3072)])
def test_replicas_on_one_gpu_keep_their_parts_through_a_restart(
    stand_in_program: Path, files: Path, tmp_path: Path, share: float | None, each_mib: int
) -> None:
    """The stand-in GPU has 8 GiB."""

    def held_mib(rank: Json) -> float:
        return float(rank["weight_bytes"] + rank["kv_bytes"] + rank["buffer_bytes"]) / MIB

    gpus = StandIn(stand_in_program, files / "first", tmp_path)
    settings = {"world.replicas": 2, "world.devices": "0,0", "world.memory_share": share, "scheduler.kv_cache_mb": None}
    with gpus.start(settings, world=1) as daemon:
        before = daemon.status()["ranks"]
        # docs/scaling.md and `check` give the room for a CUDA context, and the reserve.
        assert [held_mib(rank) for rank in before] == pytest.approx([each_mib - 640 - 1536] * 2, abs=1)
        gpus.take_memory(0, each_mib * MIB)  # as the other replica has by now
        os.kill(before[1]["pid"], signal.SIGKILL)
        wait_until_replaced(daemon, [before[1]["pid"]])
        assert daemon.status()["ranks"][1]["kv_bytes"] == before[1]["kv_bytes"]
