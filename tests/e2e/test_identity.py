"""A name keeps its weights: what a daemon serves after its files, its folder or its own release have changed."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import mmap
import os
import shutil
import struct
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests.fixtures.checkpoints import write_checkpoint
from tests.support.daemon import ROOT, Daemon, Json, Settings
from tests.support.faults import Listener, Listeners, expect_undisturbed, kill, wait_for_incarnation
from tests.support.hub import REPOSITORY, Hub
from tests.support.stand_in import StandIn

MODEL = {"max_position_embeddings": 32_768, "num_hidden_layers": 2}
ROOMY = {"scheduler.kv_cache_mb": 128}
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 30_000, "ignore_eos": True, "logprobs": 2, "seed": 1}
GREEDY = {"prompt": [20, 21, 22], "max_tokens": 8, "temperature": 0, "logprobs": 1}
SCHEMA = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 4, "maxItems": 4}
FORMAL = {"max_tokens": 200, "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}}
EMBEDDING = "model.embed_tokens.weight"
BLOCK_BYTES = 1 << 20

Serve = Callable[..., Daemon]


@pytest.fixture(scope="module")
def original(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("identity") / "model", overrides=MODEL, shards=2)


@pytest.fixture
def model(original: Path, tmp_path: Path) -> Iterator[Path]:
    """A copy to spoil. No daemon that the test starts outlives it."""
    earlier = len(Daemon.recent)
    yield shutil.copytree(original, tmp_path / "model")
    for started in Daemon.recent[earlier:]:
        started.discard()


@pytest.fixture
def two_nodes(port: int, tmp_path: Path) -> Settings:
    (tmp_path / "secret").write_text("a secret for the tests")
    return ROOMY | {"world.nodes": 2, "world.rendezvous": f"127.0.0.1:{port}", "world.secret_file": tmp_path / "secret"}


@pytest.fixture(scope="module")
def slow_hash(tmp_path_factory: pytest.TempPathFactory) -> dict[str, str]:
    """With these variables, hashing FILE waits while FILE.hold exists."""
    library, source = tmp_path_factory.mktemp("slow-hash") / "slow_disk.so", ROOT / "tests/fixtures/slow_disk.c"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source], check=True)
    sanitizer = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    return {"LD_PRELOAD": str(library), "SLOW_DISK_THREAD": "hash", "ASAN_OPTIONS": sanitizer}


def shard_of(folder: Path, tensor: str = EMBEDDING) -> Path:
    return folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][tensor]


def ten_rows(path: Path) -> slice:
    """Where the embeddings of the tokens 20 to 29 lie."""
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    entry = json.loads(data[8 : 8 + length])[EMBEDDING]
    begin, end = (8 + length + offset for offset in entry["data_offsets"])
    row = (end - begin) // entry["shape"][0]
    return slice(begin + 20 * row, begin + 30 * row)


def zero_ten_rows(path: Path) -> None:
    """In place, and with the time of modification put back."""
    rows, before = ten_rows(path), path.stat()
    with path.open("r+b") as file:
        file.seek(rows.start)
        file.write(bytes(rows.stop - rows.start))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_short(path: Path) -> None:
    os.truncate(path, 1000)


def lengthen(path: Path) -> None:
    os.truncate(path, path.stat().st_size + 1)


def spoil_header(path: Path) -> None:
    with path.open("r+b") as file:
        file.write(b"no header")


def last_words(daemon: Daemon) -> str:
    assert daemon.wait(15) == 1, daemon.log()
    return daemon.log().splitlines()[-1]


def answer(daemon: Daemon, **fields: object) -> Json:
    return daemon.complete(**GREEDY | fields)["choices"]


# What is served.


class Hash128(ctypes.Structure):
    _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))


def xxh128(data: bytes) -> bytes:
    function = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    function.argtypes, function.restype = (ctypes.c_char_p, ctypes.c_size_t), Hash128
    result = function(data, len(data))
    return struct.pack(">QQ", result.high, result.low)


def content_hash(folder: Path) -> str:
    """As docs/models.md defines it."""
    text = (folder / "config.json").read_bytes()
    for path in sorted(folder.glob("*.safetensors")):
        data = path.read_bytes()
        blocks = b"".join(xxh128(data[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES))
        text += f"{xxh128(blocks).hex()}  {path.name}\n".encode()
    return hashlib.sha256(text).hexdigest()


def expect_identity(daemon: Daemon, commit: str | None, folder: Path) -> None:
    expected = {"commit": commit, "content_hash": content_hash(folder)}
    for shown in (daemon.status()["model"], daemon.get("/v1/models").ok()["data"][0]):
        assert {key: shown[key] for key in expected} == expected
    assert all(value in daemon.log() for value in expected.values() if value)


def test_a_folder_shows_the_hash_of_every_byte(serve: Serve, tmp_path: Path) -> None:
    folder = write_checkpoint(tmp_path, overrides={"intermediate_size": 2048}, shards=2)
    assert all(path.stat().st_size > BLOCK_BYTES for path in folder.glob("*.safetensors"))
    expect_identity(serve(folder), None, folder)


def test_a_start_after_the_hub_has_moved_shows_the_new_commit(model: Path, tmp_path: Path) -> None:
    with contextlib.closing(Hub()) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        env |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "*"}
        for _ in range(2):
            commit = hub.publish(model)
            with Daemon(REPOSITORY, env=env) as daemon:
                expect_identity(daemon, commit, model)
            zero_ten_rows(shard_of(model))


# Files that are overwritten.


@pytest.mark.parametrize("spoil", [zero_ten_rows, cut_short, lengthen, spoil_header])
def test_overwritten_weights_are_never_served(model: Path, spoil: Callable[[Path], None]) -> None:
    daemon = Daemon(model, ROOMY, world=2).ready()
    before = answer(daemon)
    spoil(shard_of(model))
    assert answer(daemon) == before, "running ranks have their own copy"
    stream = Listener(daemon, ENDLESS)
    kill(daemon, 1)
    assert f"{shard_of(model)} has been overwritten since the daemon started" in last_words(daemon)
    assert stream.read().error and stream.error["code"] == "rank_failed"
    assert "recovered" not in daemon.log() and "restart 3" not in daemon.log()


def test_a_write_through_a_mapping_that_changes_no_file_time_is_found(model: Path) -> None:
    """The kernel notes only the first write to a clean page."""
    path = shard_of(model)
    rows = ten_rows(path)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[rows] = mapped[rows]
        daemon = Daemon(model, ROOMY).ready()
        mapped[rows] = bytes(rows.stop - rows.start)
    kill(daemon)
    assert f"{path} has been overwritten" in last_words(daemon)


@pytest.mark.parametrize("change", ["overwritten", "overwritten and put back", "deleted"])
def test_a_change_after_the_hash_and_before_the_load_is_noticed(
    stand_in_program: Path, model: Path, tmp_path: Path, change: str
) -> None:
    gpus, path = StandIn(stand_in_program, model, tmp_path), shard_of(model)
    daemon, saved = gpus.start(world=1).ready(), path.read_bytes()
    gpus.hold("open", 0)
    kill(daemon)
    gpus.wait_until_held(0)
    time.sleep(0.1)  # a hash that is still running would only make this easier
    if change == "deleted":
        shutil.rmtree(model)
    else:
        zero_ten_rows(path)
    if change == "overwritten and put back":
        path.write_bytes(saved)
    gpus.release("open", 0)
    if change == "overwritten":
        assert f"{path} has been overwritten" in last_words(daemon) and "recovered" not in daemon.log()
        return
    assert wait_for_incarnation(daemon, 2)["generation"] == (2 if change == "deleted" else 3)
    daemon.stop()
    assert (f"{path} was written to while the ranks loaded it" in daemon.log()) == (change != "deleted")


def test_ranks_serve_only_once_the_hash_is_known_and_a_stalled_one_is_named(
    model: Path, slow_hash: dict[str, str]
) -> None:
    Path(f"{shard_of(model)}.hold").touch()
    settings = {"world.join_timeout_seconds": 1, "world.step_timeout_seconds": 1}
    assert f"hashing the weights in {model} got no further" in Daemon(model, settings, env=slow_hash).refusal()


# Files that are replaced.


def delete(folder: Path) -> None:
    shutil.rmtree(folder)


def rename_another_over(folder: Path) -> None:
    newer = write_checkpoint(folder.with_name("newer"), overrides=MODEL | {"rope_theta": 500}, shards=2, seed=1)
    for path in newer.iterdir():
        path.rename(folder / path.name)


def rewrite_small_files(folder: Path) -> None:
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["c"] = ids["c"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1}))


@pytest.mark.parametrize("change", [delete, rename_another_over, rewrite_small_files])
def test_the_daemon_goes_on_with_the_files_that_it_started_with(model: Path, change: Callable[[Path], None]) -> None:
    with Daemon(model, ROOMY, world=2) as daemon:
        before, identity = answer(daemon), daemon.status().get("model")
        change(model)
        formal = answer(daemon, **FORMAL)
        assert set(json.loads(formal[0]["text"])) <= {"a", "b"}
        with Listeners(daemon, [ENDLESS]) as streams:
            streams.wait_for_tokens()
            assert wait_for_incarnation(daemon, kill(daemon))["generation"] == 2
            streams.wait_for_tokens()
        expect_undisturbed(daemon, streams.all)
        assert (answer(daemon), answer(daemon, **FORMAL), daemon.status()["model"]) == (before, formal, identity)


@pytest.mark.parametrize("how", ["renamed over", "copied over"])
def test_new_ranks_run_the_release_that_the_daemon_started_with(
    stand_in_program: Path, model: Path, tmp_path: Path, how: str
) -> None:
    installed = shutil.copytree(stand_in_program.parent, tmp_path / "bin")
    program, library = installed / stand_in_program.name, installed / "liblockstep-cuda.so"
    with StandIn(program, model, tmp_path).start(world=1) as daemon:
        for path in (program, library) if how == "renamed over" else (library,):
            if how == "renamed over":
                path.unlink()
            path.write_text("a release that does not fit")
        assert wait_for_incarnation(daemon, kill(daemon))["generation"] == 2
        assert daemon.complete([5], max_tokens=2)["usage"]["completion_tokens"] == 2


# Other nodes.


def test_a_node_with_other_weights_never_serves(original: Path, model: Path, two_nodes: Settings) -> None:
    def join() -> Daemon:
        return Daemon(model, {**two_nodes, "world.node_rank": 1}, world=2)

    path = shard_of(model)
    saved, refusal = path.read_bytes(), f"node 1: its weights differ from node 0's, first in {path.name}"
    front = Daemon(original, two_nodes, world=2)
    zero_ten_rows(path)
    assert refusal in last_words(join())
    assert "starting 1 cpu rank" not in front.wait_for_log(refusal).log()

    path.write_bytes(saved)
    other = join()
    before = answer(front.ready())
    zero_ten_rows(path)
    kill(front, 1)
    assert f"{path} has been overwritten" in last_words(other)
    front.wait_for_log(f"{path} has been overwritten")
    assert refusal in last_words(join())
    assert front.status()["state"] == "recovering" and "recovered" not in front.log()

    path.write_bytes(saved)
    other = join()
    generation = wait_for_incarnation(front, 2)["generation"]
    shutil.rmtree(model)
    assert wait_for_incarnation(front, kill(front, 1))["generation"] == generation + 1
    assert answer(front) == before
    front.stop()
    assert other.wait() == 0


def test_a_node_may_hash_beyond_the_deadline_for_joining(
    original: Path, model: Path, two_nodes: Settings, slow_hash: dict[str, str]
) -> None:
    hold = Path(f"{shard_of(model)}.hold")
    hold.touch()
    other = Daemon(model, {**two_nodes, "world.node_rank": 1}, world=2, env=slow_hash).wait_for_log("calling node 0")
    front = Daemon(original, {**two_nodes, "world.join_timeout_seconds": 2}, world=2).wait_for_log("node 1 has joined")
    time.sleep(2.2)
    assert not front.ranks() and front.listening().get("/health").status == 503
    hold.unlink()
    front.ready().stop()
    assert other.wait() == 0
