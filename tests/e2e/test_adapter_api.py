"""Loading, naming and unloading adapters, and how long each version lives.

On the CPU an answer has the same bits in any batch. So a name is judged by comparing its answer with that of the same
folder in the config file; the parity tests hold those to PEFT's.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import shutil
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from openai import OpenAI

from tests.fixtures.adapters import CONFIG_FILE, WEIGHTS_FILE, write_adapter, write_large_adapters
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.adapters import preloading
from tests.support.daemon import Daemon, Json, Reply, Stream, is_sanitized, run_lockstepd, wait_until
from tests.support.hub import REPOSITORY, Hub
from tests.support.oracle import Answer, ask
from tests.support.reloads import reload

MIB = 1 << 20
MODEL = {"max_position_embeddings": 32_768}
CONFIG = make_config("llama", MODEL)
PROMPT = [5, 6, 7, 8]
ENDLESS = {"prompt": PROMPT, "max_tokens": 30_000, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hi"}]
SEEDS = {"one": 1, "two": 2}
SMALL = {"scheduler.kv_cache_mb": 128}


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("model"), overrides=MODEL)


@pytest.fixture(scope="module")
def outside(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Good adapters that are not in lora.directory, which is the folder `directory` in this one."""
    folder = tmp_path_factory.mktemp("outside")
    for name, seed in SEEDS.items():
        write_adapter(folder / name, CONFIG, seed=seed)
    return folder


@pytest.fixture(scope="module")
def directory(outside: Path) -> Path:
    (outside / "directory").mkdir()
    return outside / "directory"


@pytest.fixture(scope="module")
def slow_disk(tmp_path_factory: pytest.TempPathFactory) -> dict[str, str]:
    return preloading("slow_disk", tmp_path_factory.mktemp("slow-disk"))


@pytest.fixture(scope="module")
def shared(model: Path, outside: Path, directory: Path, slow_disk: dict[str, str]) -> Iterator[Daemon]:
    settings = {"model.name": "base, alias", "lora.directory": directory, "lora.memory_mb": 2, "lora.max_rank": 256}
    configured = {f"adapter.{name}.path": outside / name for name in SEEDS}
    with Daemon(model, SMALL | settings | configured, world=2, env=slow_disk) as started:
        yield started


@pytest.fixture
def daemon(shared: Daemon, directory: Path) -> Iterator[Daemon]:
    """After each test, the configured adapters still serve, and no other holds any memory."""
    before, host_bytes = answer(shared, "one"), shared.status()["adapter_host_bytes"]
    yield shared
    wait_until(lambda: not shared.status()["adapter_reads_pending"], "the reads to end")
    for name in listed(shared).keys() - SEEDS.keys():
        succeeded(unload(shared, name))
    wait_until(lambda: shared.status()["adapter_host_bytes"] == host_bytes, "the adapters to be freed")
    assert answer(shared, "one") == before
    shutil.rmtree(directory)
    directory.mkdir()


def answer(daemon: Daemon, name: str, max_tokens: int = 6) -> Answer:
    return ask(daemon, PROMPT, max_tokens, model=name)


def listed(daemon: Daemon) -> dict[str, Json]:
    return {adapter["name"]: adapter for adapter in daemon.status()["adapters"]}


def load(daemon: Daemon, name: object, path: object, **fields: object) -> Reply:
    path = str(path) if isinstance(path, Path) else path
    return daemon.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path, **fields})


def unload(daemon: Daemon, name: object) -> Reply:
    return daemon.post("/v1/unload_lora_adapter", {"lora_name": name})


def succeeded(reply: Reply) -> str:
    assert reply.status == 200, reply.body
    return reply.body.decode()


def use(daemon: Daemon, name: str, **fields: object) -> Reply:
    return daemon.post("/v1/completions", {"model": name, "prompt": PROMPT, "max_tokens": 1, **fields})


def begin(daemon: Daemon, name: str) -> http.client.HTTPConnection:
    return daemon.send("POST", "/v1/completions", {"model": name, "prompt": PROMPT, "max_tokens": 1})


def reply_to(connection: http.client.HTTPConnection) -> Reply:
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def wait_for(daemon: Daemon, **counts: int) -> None:
    wait_until(lambda: counts.items() <= daemon.status().items(), f"/status to show {counts}")


@contextlib.contextmanager
def held(*folders: Path) -> Iterator[None]:
    """Reading these adapters does not end within the block."""
    marks = [folder / f"{WEIGHTS_FILE}.hold" for folder in folders]
    for mark in marks:
        mark.touch()
    try:
        yield
    finally:
        for mark in marks:
            mark.unlink()


# Names.


def test_model_picks_an_adapter_on_every_route(daemon: Daemon) -> None:
    assert len({answer(daemon, name) for name in ("base", "one", "two")}) == 3
    assert answer(daemon, "alias") == answer(daemon, "base")
    with OpenAI(base_url=f"{daemon.url}/v1", api_key="unused") as client:
        fields = {"messages": HELLO, "max_tokens": 8, "temperature": 0}
        base, whole = (client.chat.completions.create(model=name, **fields) for name in ("base", "one"))
        chunks = list(client.chat.completions.create(model="one", stream=True, **fields))
    assert {whole.model, *(chunk.model for chunk in chunks)} == {"one"}
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == whole.choices[0].message.content != base.choices[0].message.content
    for path, body in {"/tokenize": {"messages": HELLO}, "/detokenize": {"tokens": PROMPT}}.items():
        assert daemon.post(path, body | {"model": "one"}).ok() == daemon.post(path, body).ok()
        assert daemon.post(path, body | {"model": "three"}).error(404)["code"] == "model_not_found"
    assert use(daemon, "one", max_tokens=0, echo=True).ok()["model"] == "one"
    assert use(daemon, "three", stream=True).error(404)["code"] == "model_not_found"


def test_models_and_status_describe_each_adapter(daemon: Daemon, outside: Path) -> None:
    base, alias, one, two = daemon.get("/v1/models").ok()["data"]
    assert [(entry["id"], entry["parent"]) for entry in (base, alias, one, two)] == [
        ("base", None),
        ("alias", None),
        ("one", "base"),
        ("two", "base"),
    ]
    assert (one["root"], one["max_model_len"]) == (str(outside / "one"), base["max_model_len"])
    assert daemon.get("/v1/models/one").ok() == one
    daemon.get("/v1/models/three").error(404)

    status = daemon.status()
    first, second = status["adapters"]
    assert {"name": "one", "source": "config", "rank": 8, "requests": 0}.items() <= first.items()
    assert first["hash"] != second["hash"]
    file_bytes = (outside / "one" / WEIGHTS_FILE).stat().st_size
    assert status["adapter_host_bytes"] == pytest.approx(2 * file_bytes, rel=0.05)
    assert file_bytes / 2 < first["pool_bytes"] < file_bytes
    assert [rank["adapter_bytes"] for rank in status["ranks"]] == pytest.approx([2 * MIB] * 2, abs=256)


@pytest.mark.parametrize("name", ['<b>"a\\b"</b>', "a\r\nfront ERROR %s%n\x1b[2J", "../one", "Größe \u2028", "x" * 255])
def test_a_name_is_only_text(daemon: Daemon, directory: Path, name: str) -> None:
    write_adapter(directory / "a", CONFIG, seed=1)
    reply = load(daemon, name, "a")
    assert succeeded(reply) == f"Success: LoRA adapter '{name}' added successfully."
    assert reply.headers["Content-Type"] == "text/plain; charset=utf-8"
    assert reply.headers["X-Content-Type-Options"] == "nosniff"
    assert use(daemon, name).ok()["model"] == daemon.get("/v1/models").ok()["data"][-1]["id"] == name
    assert name in listed(daemon)
    daemon.wait_for_log(reply.headers["X-Request-Id"])
    assert "\x1b" not in daemon.log() and "\nfront ERROR" not in daemon.log()


# Loading and unloading.


def test_load_replace_and_unload(daemon: Daemon, directory: Path) -> None:
    folder = write_adapter(directory / "team/checkpoint-1", CONFIG, seed=1)
    host_bytes = daemon.status()["adapter_host_bytes"]
    succeeded(load(daemon, "new", "team/checkpoint-1"))
    assert answer(daemon, "new") == answer(daemon, "one")
    assert daemon.status()["adapter_host_bytes"] == host_bytes, "equal adapters share their bytes"

    write_adapter(folder, CONFIG, seed=2)
    error = load(daemon, "new", folder).error(400)
    assert error["code"] == "adapter_already_loaded" and "load_inplace" in error["message"]
    load(daemon, "new", "missing", load_inplace=True).error(404)
    assert answer(daemon, "new") == answer(daemon, "one")
    succeeded(load(daemon, "new", folder, load_inplace=True))
    shutil.rmtree(folder)
    assert answer(daemon, "new") == answer(daemon, "two")

    assert succeeded(unload(daemon, "new")) == "Success: LoRA adapter 'new' removed successfully."
    assert use(daemon, "new").error(404)["code"] == "model_not_found"
    for name in ("new", "base"):
        assert unload(daemon, name).error(404)["code"] == "adapter_not_found"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({"lora_name": name}, "lora_name") for name in (None, "", 7, "alias", "a\0b", "x" * 256)),
        *(({"lora_path": path}, "lora_path") for path in (None, "", ["a"], "a\0b", "x" * 5000)),
        ({"load_inplace": "yes"}, "load_inplace"),
        ({"is_3d_lora_weight": True}, "is_3d_lora_weight"),
    ],
)
def test_a_bad_order_names_its_field(daemon: Daemon, directory: Path, fields: Json, param: str) -> None:
    write_adapter(directory / "a", CONFIG)
    reply = daemon.post("/v1/load_lora_adapter", {"lora_name": "new", "lora_path": "a", **fields})
    assert reply.error(400)["param"] == param
    assert listed(daemon).keys() == SEEDS.keys()


def truncated(folder: Path) -> None:
    os.truncate(write_adapter(folder, CONFIG) / WEIGHTS_FILE, 50_000)


BAD_ADAPTERS: dict[str, tuple[Callable[[Path], object], str]] = {
    "another model": (lambda to: write_adapter(to, make_config("llama", {"hidden_size": 96})), "96"),
    "truncated": (truncated, WEIGHTS_FILE),
    "not finite": (lambda to: write_adapter(to, CONFIG, edit=lambda all: all[max(all)].fill(np.nan)), "finite"),
    "high rank": (lambda to: write_adapter(to, CONFIG, {"r": 257}), "lora.max_rank"),
    "larger than the pool": (lambda to: write_adapter(to, CONFIG, {"r": 192}, dtype="bf16"), "lora.memory_mb"),
}


@pytest.mark.parametrize("kind", BAD_ADAPTERS)
def test_a_bad_adapter_is_refused_with_its_cause(daemon: Daemon, directory: Path, kind: str) -> None:
    write, cause = BAD_ADAPTERS[kind]
    write(directory / "bad")
    replies = [
        (load(daemon, "bad", "bad"), "bad", "lora_path"),
        (load(daemon, "one", "bad", load_inplace=True), "one", "lora_path"),
        (use(daemon, "bad", stream=True), "bad", "model"),
    ]
    for reply, name, param in replies:
        error = reply.error(400)
        assert (error["code"], error["param"]) == ("invalid_adapter", param)
        assert error["message"].startswith(f'adapter "{name}": ') and cause in error["message"]
    write_adapter(directory / "bad", CONFIG, seed=2)
    assert answer(daemon, "bad") == answer(daemon, "two"), "a failure is not remembered"


def test_nothing_outside_the_directory_is_read(daemon: Daemon, directory: Path, outside: Path) -> None:
    write_adapter(directory / "good", CONFIG, seed=1)
    write_adapter(directory / ".hidden", CONFIG)
    write_adapter(outside / "directory-2", CONFIG)
    (directory / "link-out").symlink_to(outside / "one")
    (directory / "link-in").symlink_to("good")
    (directory / "empty").mkdir()
    for file in (CONFIG_FILE, WEIGHTS_FILE):
        (write_adapter(directory / file, CONFIG) / file).unlink()
        (directory / file / file).symlink_to(outside / "one" / file)
        assert "lora.directory" in use(daemon, file).error(400)["message"]

    escapes = ["../one", "good/../../one", outside / "one", directory / "../one", outside / "directory-2", "link-out"]
    for path in (*escapes, "../missing", CONFIG_FILE, WEIGHTS_FILE):
        assert "lora.directory" in load(daemon, "new", path).error(400)["message"], path
    for path in ("missing", "empty", REPOSITORY):
        assert load(daemon, "new", path).error(404)["code"] == "adapter_not_found"
    tricks = ["", ".", "..", "./good", "good/", "good\0", directory / "good", ".hidden", "empty", "x" * 300]
    for name in (*escapes, *tricks):
        assert use(daemon, str(name)).error(404)["code"] == "model_not_found", name
    assert listed(daemon).keys() == SEEDS.keys()
    assert answer(daemon, "link-in") == answer(daemon, "one")


def test_without_a_directory_the_api_is_off(serve: Callable[..., Daemon], model: Path, outside: Path) -> None:
    plain, configured = serve(model, SMALL), serve(model, SMALL | {"adapter.one.path": outside / "one"})
    for daemon in (plain, configured):
        for reply in (load(daemon, "two", outside / "two"), unload(daemon, "one")):
            assert "lora.directory" in reply.error(403)["message"]
        use(daemon, "two").error(404)
    use(configured, "one").ok()
    assert plain.status()["ranks"][0]["adapter_bytes"] == 0


# Lifetimes.


def test_a_request_finishes_on_the_version_that_it_began_with(daemon: Daemon, directory: Path) -> None:
    """The ranks are paused meanwhile, so the requests cannot end first, and no order may need a rank."""
    fields = {"prompt": PROMPT, "max_tokens": 40, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    host_bytes, streams = daemon.status()["adapter_host_bytes"], {}
    try:
        for rank in daemon.ranks():
            rank.suspend()
        for seed in (11, 12):
            succeeded(load(daemon, "new", write_adapter(directory / "a", CONFIG, seed=seed), load_inplace=True))
            streams[seed] = daemon.stream("/v1/completions", model="new", **fields)
        succeeded(unload(daemon, "new"))
        shutil.rmtree(directory / "a")
        assert daemon.status()["adapter_host_bytes"] == 2 * host_bytes
    finally:
        for rank in daemon.ranks():
            rank.resume()
    tokens = {seed: [id for event in it for id in event["choices"][0]["token_ids"]] for seed, it in streams.items()}
    assert daemon.status()["adapter_host_bytes"] == host_bytes
    for seed, generated in tokens.items():
        write_adapter(directory / str(seed), CONFIG, seed=seed)
        assert tuple(generated) == answer(daemon, str(seed), 40).generated
    assert tokens[11] != tokens[12]


def test_an_adapter_that_is_gone_when_the_leader_asks_for_it(daemon: Daemon, directory: Path) -> None:
    host_bytes = daemon.status()["adapter_host_bytes"]
    succeeded(load(daemon, "new", write_adapter(directory / "a", CONFIG, seed=13)))
    leader = psutil.Process(daemon.status()["ranks"][0]["pid"])
    leader.suspend()
    try:
        with daemon.stream("/v1/completions", model="new", **ENDLESS):
            succeeded(unload(daemon, "new"))
        wait_for(daemon, adapter_host_bytes=host_bytes)
    finally:
        leader.resume()
    assert answer(daemon, "a") != answer(daemon, "base")


def test_unloading_after_many_choices_and_aborted_requests(daemon: Daemon, directory: Path) -> None:
    host_bytes = daemon.status()["adapter_host_bytes"]
    succeeded(load(daemon, "new", write_adapter(directory / "a", CONFIG, seed=14)))
    assert len(use(daemon, "new", n=16, max_tokens=4, stop=["e"]).ok()["choices"]) == 16
    assert listed(daemon)["new"]["requests"] == 0
    with daemon.stream("/v1/completions", model="new", **ENDLESS, n=16) as stream:
        next(stream)
        assert listed(daemon)["new"]["requests"] == 1
        succeeded(unload(daemon, "new"))
        use(daemon, "two").ok()
        assert daemon.status()["adapter_host_bytes"] > host_bytes
    wait_for(daemon, adapter_host_bytes=host_bytes, running=0, kv_pages_used=0)


# Reads that take long.


def test_first_uses_share_one_read(daemon: Daemon, directory: Path) -> None:
    reads = daemon.status()["adapter_reads"]
    with ThreadPoolExecutor(8) as pool:
        with held(write_adapter(directory / "new", CONFIG, seed=2)):
            leaver = begin(daemon, "new")
            wait_for(daemon, adapter_reads=reads + 1)
            answers = [pool.submit(answer, daemon, "new") for _ in range(7)]
            tokens = pool.submit(daemon.post, "/tokenize", {"model": "new", "prompt": "Hi"})
            leaver.close()
            expected = answer(daemon, "two")
            assert "new" not in listed(daemon)
        assert {future.result() for future in answers} == {expected}
        assert tokens.result().ok()["tokens"]
    assert daemon.status()["adapter_reads"] == reads + 1
    assert listed(daemon)["new"]["source"] == "first_use"
    assert answer(daemon, "new") == expected and daemon.status()["adapter_reads"] == reads + 1


def test_a_request_after_a_change_does_not_share_the_read_of_the_old_files(daemon: Daemon, directory: Path) -> None:
    reads = daemon.status()["adapter_reads"]
    (directory / "new").symlink_to("v1")
    write_adapter(directory / "v2", CONFIG, seed=2)
    with held(write_adapter(directory / "v1", CONFIG, seed=1)):
        early = begin(daemon, "new")
        wait_for(daemon, adapter_reads=reads + 1)
        (directory / "next").symlink_to("v2")
        (directory / "next").rename(directory / "new")
        assert answer(daemon, "new") == answer(daemon, "two")
    early.close()


def test_stalled_reads_hold_up_nothing_else_and_waiting_ones_are_cancelled(daemon: Daemon, directory: Path) -> None:
    reads, names = daemon.status()["adapter_reads"], [f"slow-{index}" for index in range(8)]
    with held(*(write_adapter(directory / name, CONFIG) for name in names)):
        users = [begin(daemon, name) for name in names]
        bodies = [{"lora_name": name.upper(), "lora_path": name} for name in names]
        orders = [daemon.send("POST", "/v1/load_lora_adapter", body) for body in bodies]
        wait_for(daemon, adapter_reads=reads + 4, adapter_reads_pending=16)
        assert daemon.post("/tokenize", {"prompt": "On a worker thread. " * 1000}).ok()["count"] > 1000
        use(daemon, "one").ok()
        use(daemon, "mistyped").error(404)
        for connection in (*users, orders.pop()):
            connection.close()
        wait_for(daemon, adapter_reads_pending=2 + 8)
    for order in orders:
        succeeded(reply_to(order))
    wait_for(daemon, adapter_reads=reads + 2 + 8, adapter_reads_pending=0)
    assert listed(daemon).keys() >= {name.upper() for name in names}


def test_a_stream_that_waits_for_a_read_is_kept_alive(daemon: Daemon, directory: Path) -> None:
    good, bad = (write_adapter(directory / name, CONFIG, seed=2) for name in ("good", "bad"))
    os.truncate(bad / WEIGHTS_FILE, 1000)
    with held(good, bad):
        body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "stream": True}
        sent = [daemon.send("POST", "/v1/completions", body | {"model": name}) for name in ("good", "bad")]
        served, refused = map(Stream, sent)
        assert served.response.readline() == refused.response.readline() == b": keep-alive\n"
    expected = use(daemon, "two", max_tokens=6, temperature=0).ok()["choices"][0]["text"]
    assert "".join(chunk["choices"][0]["text"] for chunk in served) == expected
    assert [event["error"]["code"] for event in refused] == ["invalid_adapter"]
    assert (served.done, refused.done) == (True, False)
    assert use(daemon, "bad", stream=True).error(400)["code"] == "invalid_adapter"


def test_orders_for_one_name_take_effect_in_turn(daemon: Daemon, directory: Path) -> None:
    write_adapter(directory / "quick", CONFIG, seed=2)
    orders = []
    with held(write_adapter(directory / "slow", CONFIG, seed=1)):
        for path, in_place in (("slow", False), ("slow", False), ("quick", True)):
            body = {"lora_name": "new", "lora_path": path, "load_inplace": in_place}
            orders.append(daemon.send("POST", "/v1/load_lora_adapter", body))
            wait_for(daemon, adapter_reads_pending=len(orders))
    assert [reply_to(order).status for order in orders] == [200, 400, 200]
    assert answer(daemon, "new") == answer(daemon, "two")


def test_an_order_overtakes_a_first_use_of_its_name(daemon: Daemon, directory: Path) -> None:
    reads = daemon.status()["adapter_reads"]
    with held(write_adapter(directory / "new", CONFIG, seed=1)):
        user = begin(daemon, "new")
        wait_for(daemon, adapter_reads=reads + 1)
        succeeded(load(daemon, "new", write_adapter(directory / "other", CONFIG, seed=2)))
        reply_to(user).ok()
    wait_for(daemon, adapter_reads_pending=0)
    assert answer(daemon, "new") == answer(daemon, "two")


def test_waiting_requests_count_in_the_queue_and_end_with_the_daemon(
    model: Path, slow_disk: dict[str, str], tmp_path: Path
) -> None:
    settings = SMALL | {"lora.directory": tmp_path, "scheduler.max_sequences": 1, "server.max_queue": 0}
    with Daemon(model, settings, env=slow_disk) as daemon:
        with held(write_adapter(tmp_path / "slow", CONFIG)):
            order = daemon.send("POST", "/v1/load_lora_adapter", {"lora_name": "new", "lora_path": "slow"})
            user = begin(daemon, "slow")
            wait_for(daemon, adapter_reads=2)
            assert use(daemon, "slow").error(429)["code"] == "queue_full"
            daemon.process.send_signal(signal.SIGTERM)
            for connection in (order, user):
                assert reply_to(connection).error(503)["code"] == "shutting_down"
        assert daemon.wait() == 0


# Host memory.


def first_used(daemon: Daemon) -> list[str]:
    return [name for name, adapter in listed(daemon).items() if adapter["source"] == "first_use"]


def test_first_uses_are_kept_up_to_two_pools_and_the_least_recent_goes(daemon: Daemon, directory: Path) -> None:
    names = [f"many-{index}" for index in range(24)]
    for seed, name in enumerate(names):
        write_adapter(directory / name, CONFIG, {"r": 32}, seed=seed)
    succeeded(load(daemon, "ordered", names[0]))
    first = answer(daemon, names[1])
    for name in names:
        use(daemon, name).ok()
        use(daemon, names[0]).ok()
    kept = -(-2 * 2 * MIB // listed(daemon)["ordered"]["pool_bytes"])
    assert first_used(daemon) == [names[0], *names[1 - kept :]]
    assert {"ordered", *SEEDS} < listed(daemon).keys()
    assert answer(daemon, names[1]) == first


@pytest.mark.parametrize("evicts", [False, True])
def test_a_folder_serves_what_it_holds_now_whatever_was_evicted(daemon: Daemon, directory: Path, evicts: bool) -> None:
    def other_traffic() -> None:
        for name in "0123" if evicts else "":
            use(daemon, name).ok()
        assert ("new" in listed(daemon)) != evicts

    for seed in range(4):
        write_adapter(directory / str(seed), CONFIG, {"r": 112}, seed=seed)
    folder = write_adapter(directory / "new", CONFIG, seed=1)
    assert answer(daemon, "new") == answer(daemon, "one")
    other_traffic()
    assert load(daemon, "new", "0").error(400)["code"] == "adapter_already_loaded"
    write_adapter(folder, CONFIG, seed=2)
    assert answer(daemon, "new") == answer(daemon, "two")
    other_traffic()
    shutil.rmtree(folder)
    assert use(daemon, "new").error(404)["code"] == "model_not_found"


def test_a_first_use_waits_while_requests_hold_all_the_room(daemon: Daemon, directory: Path) -> None:
    for seed in range(4):
        write_adapter(directory / str(seed), CONFIG, {"r": 112}, seed=seed)
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(daemon.stream("/v1/completions", model=name, **ENDLESS)) for name in "012"]
        assert sum(listed(daemon)[name]["pool_bytes"] for name in "012") > 2 * 2 * MIB
        before = daemon.status()
        newcomer = begin(daemon, "3")
        wait_until(lambda: first_used(daemon) == ["1", "2"], "the oldest to lose its name")
        wait_for(daemon, adapter_reads=before["adapter_reads"], adapter_host_bytes=before["adapter_host_bytes"])
        streams[0].close()
        wait_until(lambda: "3" in listed(daemon), "the newcomer to be read")
    reply_to(newcomer).ok()


def test_the_api_loads_no_more_than_fits(serve: Callable[..., Daemon], model: Path, tmp_path: Path) -> None:
    for seed in range(8):
        write_adapter(tmp_path / str(seed), CONFIG, {"r": 32}, seed=seed)
    daemon = serve(model, SMALL | {"lora.directory": tmp_path, "lora.host_memory_mb": 2})
    succeeded(load(daemon, "0", "0"))
    fitting = 2 * MIB // daemon.status()["adapter_host_bytes"]
    for name in map(str, range(1, fitting)):
        succeeded(load(daemon, name, name))
    assert "lora.host_memory_mb" in load(daemon, "more", "7").error(400)["message"]
    use(daemon, "7").ok()
    succeeded(load(daemon, "0", "7", load_inplace=True))
    with daemon.stream("/v1/completions", model="0", **ENDLESS):
        succeeded(unload(daemon, "0"))
        load(daemon, "more", "7").error(400)
    wait_until(lambda: load(daemon, "more", "7").status == 200, "the unloaded adapter's room to come back")


def test_large_adapters_leave_no_copy_behind(serve: Callable[..., Daemon], tmp_path: Path) -> None:
    wide = {"hidden_size": 512, "intermediate_size": 2048}
    folders = [tmp_path / "adapters" / name for name in "abcd"]
    write_large_adapters(folders, make_config("llama", wide), {"r": 256})
    settings = {"lora.directory": tmp_path / "adapters", "lora.max_rank": 256, "lora.memory_mb": 16}
    daemon = serve(write_checkpoint(tmp_path / "model", overrides=wide), SMALL | settings, world=2)
    processes = [psutil.Process(daemon.pid), *daemon.ranks()]

    def cycle(folders: list[Path]) -> list[int]:
        for folder in folders:
            succeeded(load(daemon, folder.name, folder))
            use(daemon, folder.name).ok()
        for folder in folders:
            succeeded(unload(daemon, folder.name))
        wait_for(daemon, adapter_host_bytes=0)
        return [process.memory_info().rss for process in processes]

    front, (_, *ranks) = processes[0].memory_info().rss, cycle(folders[:1])
    cycle(folders[1:])
    assert daemon.status()["adapter_placements"] == len(folders)
    slack = (folders[0] / WEIGHTS_FILE).stat().st_size / 2
    limits = [(process, rss + slack) for process, rss in zip(processes, [front, *ranks], strict=True)]
    wait_until(lambda: is_sanitized() or all(it.memory_info().rss < most for it, most in limits), "memory to go back")


# The start, and `lockstepd check`.


def test_an_adapter_from_the_hub(serve: Callable[..., Daemon], model: Path, outside: Path, tmp_path: Path) -> None:
    with contextlib.closing(Hub()) as hub:
        hub.publish(outside / "one")
        hub.publish(outside / "two", "v2")
        paths = {"main": REPOSITORY, "v2": f"{REPOSITORY}@v2", "one": outside / "one", "two": outside / "two"}
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        daemon = serve(model, SMALL | {f"adapter.{name}.path": path for name, path in paths.items()}, env=env)
    assert answer(daemon, "main") == answer(daemon, "one") != answer(daemon, "two") == answer(daemon, "v2")
    assert daemon.get("/v1/models/main").ok()["root"] == REPOSITORY


@pytest.mark.parametrize(("path", "deleted"), [("tuned", "tuned"), (REPOSITORY, REPOSITORY), (REPOSITORY, "owner")])
def test_a_deleted_folder_is_not_looked_for_on_the_hub(
    model: Path, outside: Path, tmp_path: Path, path: str, deleted: str
) -> None:
    config, text = tmp_path / "lockstep.ini", f"[model]\npath = models/base\n[adapter.tuned]\npath = {path}"
    config.write_text(text)
    shutil.copytree(outside / "one", tmp_path / path)
    shutil.copytree(model, tmp_path / "models/base")
    with contextlib.closing(Hub()) as hub:
        hub.publish(outside / "two")
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        with Daemon(None, SMALL, arguments=["-c", config], env=env) as daemon:
            before = answer(daemon, "tuned")
            (tmp_path / "models").rename(tmp_path / "moved")
            assert reload(daemon, config, text) == "reloaded the config"
            shutil.rmtree(tmp_path / deleted)
            assert f"{tmp_path / path}: No such file" in reload(daemon, config, text)
            assert answer(daemon, "tuned") == before
        if deleted == path:
            assert f"{tmp_path / path}: No such file" in Daemon(model, arguments=["-c", config], env=env).refusal()
        assert not hub.requests


@pytest.mark.parametrize("kind", BAD_ADAPTERS)
def test_a_bad_configured_adapter_stops_the_start_and_the_check(
    kind: str, model: Path, outside: Path, tmp_path: Path
) -> None:
    write, cause = BAD_ADAPTERS[kind]
    write(tmp_path)
    paths = {"adapter.good.path": outside / "one", "adapter.bad.path": tmp_path}
    daemon = Daemon(model, SMALL | paths | {"lora.memory_mb": 2, "lora.max_rank": 256})
    _, last_words = daemon.refusal().splitlines()[-1].split(" error front: ", 1)
    assert last_words.startswith('adapter "bad": ') and cause in last_words
    assert "rendezvous" not in daemon.log(), "no rank was started"
    done = run_lockstepd("check", *daemon.command[1:])
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, f"lockstepd: {last_words}")


def test_a_missing_directory_stops_the_start(model: Path, tmp_path: Path) -> None:
    log = Daemon(model, {"lora.directory": tmp_path / "missing"}).refusal()
    assert f"lora.directory is {tmp_path}/missing: No such file" in log


def test_check_shows_the_pool_and_each_adapter(daemon: Daemon, directory: Path) -> None:
    odd_name = "a\n\x1b[2J"
    write_adapter(directory / odd_name, CONFIG, {"r": 40, "target_modules": ["q_proj"]})
    truncated(directory / "bad")
    done = run_lockstepd("check", *daemon.command[1:])
    assert done.returncode == 0 and 'in lora.directory, adapter "bad": ' in done.stderr
    memory, adapters = (part.splitlines()[1:] for part in done.stdout.split("\n\n")[-2:])
    for row in memory[1:]:
        sizes = dict(zip(memory[0].split()[2:6], map(float, row.split()[2:6]), strict=True))
        assert sizes["adapters"] == 2
        assert float(row.split()[7]) == pytest.approx(sum(map(float, row.split()[2:7])), abs=0.3)
    use(daemon, odd_name).ok()
    rows = [row.split(maxsplit=3) for row in adapters[1:]]
    assert [(json.loads(name), int(rank), int(matrices), size) for rank, matrices, size, name in rows] == [
        (name, it["rank"], 2 if name == odd_name else 14, f"{it['pool_bytes'] / MIB:.1f}")
        for name, it in listed(daemon).items()
    ]
