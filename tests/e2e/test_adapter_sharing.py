"""Several keys and one set of adapters: who may change a name, what errors show, and how the limits are shared."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from tests.e2e.test_adapter_api import (
    CONFIG,
    ENDLESS,
    MIB,
    MODEL,
    answer,
    begin,
    held,
    listed,
    load,
    reply_to,
    succeeded,
    unload,
    use,
    wait_for,
)
from tests.fixtures.adapters import CONFIG_FILE, WEIGHTS_FILE, write_adapter
from tests.fixtures.checkpoints import Tensors, make_config, write_checkpoint
from tests.support.access import GuardedDaemon
from tests.support.adapters import preloading
from tests.support.daemon import LONG, Daemon, Settings, is_sanitized, wait_until
from tests.support.reloads import reload

KEYS = ("key-of-alice-0123456789", "key-of-bob-0123456789")
LOAD = "/v1/load_lora_adapter"


class Clients(NamedTuple):
    """One daemon, as each key reaches it."""

    alice: GuardedDaemon
    bob: GuardedDaemon


Start = Callable[..., Clients]


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("model"), overrides=MODEL)


@pytest.fixture(scope="module")
def slow_disk(tmp_path_factory: pytest.TempPathFactory) -> dict[str, str]:
    return preloading("slow_disk", tmp_path_factory.mktemp("slow-disk"))


@pytest.fixture
def directory(tmp_path: Path) -> Path:
    for seed, name in enumerate(("one", "two", "shared", "shared/checkpoint")):
        write_adapter(tmp_path / "adapters" / name, CONFIG, seed=seed)
    return tmp_path / "adapters"


@pytest.fixture
def start(model: Path, directory: Path, slow_disk: dict[str, str], tmp_path: Path) -> Iterator[Start]:
    """All the daemons of one test have the same state."""
    (tmp_path / "keys").write_text("\n".join(KEYS))
    usual = {"server.api_key_file": tmp_path / "keys", "lora.directory": directory, "scheduler.kv_cache_mb": 128}
    env = slow_disk | {"STATE_DIRECTORY": str(tmp_path / "state")}
    with contextlib.ExitStack() as stack:

        def run(settings: Settings | None = None, base: Path = model) -> Clients:
            alice = stack.enter_context(GuardedDaemon(base, {**usual, **(settings or {})}, key=KEYS[0], env=env))
            bob = copy.copy(alice)
            bob.key = KEYS[1]
            return Clients(alice, bob)

        yield run


def may_not_change(client: Daemon, name: str) -> bool:
    replies = load(client, name, "two"), load(client, name, "two", load_inplace=True), unload(client, name)
    return all(reply.error(403)["code"] == "adapter_not_yours" for reply in replies)


def test_a_plain_key_changes_only_what_it_loaded(start: Start, directory: Path, tmp_path: Path) -> None:
    configured = {"adapter.configured.path": directory / "one"}
    alice, bob = start(configured)
    succeeded(load(alice, "hers", "one"))
    assert may_not_change(bob, "hers") and may_not_change(bob, "configured")
    assert load(bob, "shared", "two").error(403)["code"] == "adapter_not_yours", "nor a folder that nobody has used"
    use(bob, "shared").ok()
    assert may_not_change(bob, "shared")
    succeeded(load(bob, "two", directory / "two"))
    assert answer(bob, "hers") == answer(bob, "configured") == answer(bob, "one")
    alice.stop()

    alice, bob = start(configured)
    assert may_not_change(bob, "hers") and may_not_change(alice, "two")
    succeeded(load(alice, "hers", "two", load_inplace=True))
    succeeded(unload(alice, "hers"))
    succeeded(load(bob, "hers", "one"))
    alice.stop()

    (tmp_path / "admins").write_text(KEYS[0])
    admin, _ = start(configured | {"server.admin_key_file": tmp_path / "admins"})
    for name in ("hers", "configured"):
        succeeded(unload(admin, name))
    admin.stop()
    assert may_not_change(start(configured).alice, "configured"), "nor one that was unloaded"


def test_a_plain_key_puts_no_other_weights_under_the_name_of_a_folder(
    start: Start, directory: Path, tmp_path: Path
) -> None:
    alice, bob = start()
    assert load(bob, "shared", "shared/checkpoint").error(403)["code"] == "adapter_not_yours"
    succeeded(load(bob, "shared", "shared"))
    for path in ("two", "shared/checkpoint"):
        assert load(bob, "shared", path, load_inplace=True).error(403)["code"] == "adapter_not_yours"
    succeeded(load(bob, "shared", directory / "shared", load_inplace=True))
    succeeded(unload(bob, "shared"))

    # A name that was the key's before it was a folder's, as when a trainer saves its result, stays the key's.
    succeeded(load(bob, "trained", "one"))
    write_adapter(directory / "trained", CONFIG)
    succeeded(load(bob, "trained", "two", load_inplace=True))
    alice.stop()

    (tmp_path / "keys").write_text(KEYS[0])
    succeeded(load(start().alice, "shared", "shared/checkpoint"))


def test_of_two_keys_that_load_one_name_only_the_first_gets_it(start: Start, directory: Path) -> None:
    alice, bob = start()
    with held(directory / "one"):
        first = alice.send("POST", LOAD, {"lora_name": "new", "lora_path": "one"})
        wait_for(alice, adapter_reads=1)
        second = bob.send("POST", LOAD, {"lora_name": "new", "lora_path": "two", "load_inplace": True})
        wait_for(alice, adapter_reads_pending=2)
    assert [reply_to(order).status for order in (first, second)] == [200, 403]


def test_errors_show_a_plain_key_no_path(start: Start, directory: Path, tmp_path: Path) -> None:
    base = write_checkpoint(tmp_path / "base", overrides=MODEL)
    other = make_config("llama", {"hidden_size": 96})
    write_adapter(directory / "misfit", other, {"base_model_name_or_path": str(tmp_path / "trained-on")})
    os.truncate(write_adapter(directory / "cut", CONFIG) / WEIGHTS_FILE, 1000)
    (directory / "out").symlink_to(tmp_path)

    def add_magnitudes(tensors: Tensors) -> None:
        for name in [name for name in tensors if "lora_B" in name]:
            tensors[name.replace("lora_B.weight", "lora_magnitude_vector")] = tensors[name][:, 0].copy()

    dora = write_adapter(directory / "dora", CONFIG, edit=add_magnitudes) / CONFIG_FILE
    dora.write_text(dora.read_text().replace("{", '{"use_dora": true,', 1))

    alice, _ = start(base=base)
    succeeded(load(alice, "lost", directory / "two"))
    alice.stop()
    shutil.rmtree(directory / "two")
    alice, bob = start(base=base)
    write_checkpoint(base, overrides=MODEL, seed=1)
    (tmp_path / "state/adapters.json.new").mkdir()
    replies = {
        **{f"load {name}": load(bob, "new", name) for name in ("misfit", "cut", "out", "absent", "dora", "one")},
        **{f"use {name}": use(bob, name) for name in ("misfit", "cut", "out", "absent", "dora", "lost")},
        "tokenize": bob.post("/tokenize", {"model": "absent", "prompt": "a"}),
    }
    for what, reply in replies.items():
        assert reply.status != 200 and str(tmp_path).encode() not in reply.body, what
    assert "It was trained on trained-on; this server runs local/base" in replies["use misfit"].error(400)["message"]
    alice.wait_for_log(f"{base}/model.safetensors has been overwritten")


# Shared limits.


def test_one_keys_slow_reads_hold_up_no_other_key(start: Start, directory: Path) -> None:
    alice, bob = start()
    names = [f"slow-{index}" for index in range(6)]
    with held(*(write_adapter(directory / name, CONFIG) for name in names)):
        waiting = [begin(alice, name) for name in names]
        waiting += [alice.send("POST", LOAD, {"lora_name": name.upper(), "lora_path": name}) for name in names]
        wait_for(alice, adapter_reads=4, adapter_reads_pending=12)
        # Bob's first use is of a folder that is last in Alice's line.
        waiting.append(begin(alice, "one"))
        wait_for(alice, adapter_reads_pending=13)
        sent = begin(bob, "one"), bob.send("POST", LOAD, {"lora_name": "his", "lora_path": "two"})
        wait_until(lambda: {"one", "his"} <= listed(bob).keys(), "Bob's adapters", 10)
    assert {reply_to(connection).status for connection in (*waiting, *sent)} == {200}


def test_a_full_queue_of_orders_refuses_its_largest_user(start: Start, directory: Path) -> None:
    alice, bob = start()
    with held(directory / "one"):
        orders = [alice.send("POST", LOAD, {"lora_name": "hers", "lora_path": "one"})]
        wait_for(alice, adapter_reads_pending=1)
        orders += [alice.send("POST", LOAD, {"lora_name": "hers", "lora_path": "one"}) for _ in range(4096)]
        wait_for(alice, adapter_reads_pending=1 + 4096)
        assert load(alice, "more", "two").error(429)["code"] == "queue_full"
        succeeded(load(bob, "his", "two"))
    statuses = [reply_to(order).status for order in orders]
    assert (statuses.count(200), statuses.count(429)) == (1, 1)


def fill(client: Daemon, prefix: str) -> int:
    """Loads until the host's memory refuses, and gives the number."""
    for count in itertools.count():
        if (reply := load(client, f"{prefix}-{count}", "one")).status != 200:
            assert "lora.host_memory_mb" in reply.error(400)["message"]
            return count
    raise AssertionError


def test_one_key_cannot_take_all_of_the_hosts_memory(start: Start, tmp_path: Path) -> None:
    alice, bob = start({"lora.host_memory_mb": 4})
    hers = fill(alice, "hers")
    fitting = 4 * MIB // alice.status()["adapter_host_bytes"]
    assert hers == fitting // 2 and fill(bob, "his") == (fitting - hers) // 2 > 0
    succeeded(load(alice, "hers-0", "two", load_inplace=True))
    with alice.stream("/v1/completions", model="hers-0", **ENDLESS):
        succeeded(load(alice, "hers-0", "one", load_inplace=True))
        assert load(alice, "hers-1", "two", load_inplace=True).status == 400, "old versions may not pile up"
    alice.stop()
    (tmp_path / "keys").write_text(KEYS[0])
    alone, _ = start({"lora.host_memory_mb": 4})
    fill(alone, "more")
    assert len(listed(alone)) == fitting, "the only key gets all of it"


def test_one_key_cannot_hold_all_the_room_for_first_uses(start: Start, directory: Path) -> None:
    for seed in range(4):
        write_adapter(directory / str(seed), CONFIG, {"r": 80}, seed=seed)
    alice, bob = start({"lora.memory_mb": 2, "lora.max_rank": 80})
    with contextlib.ExitStack() as stack:
        for name in "012":
            stack.enter_context(alice.stream("/v1/completions", model=name, **ENDLESS))
        assert sum(adapter["pool_bytes"] for adapter in listed(alice).values()) > 2 * 2 * MIB
        stack.callback(begin(alice, "3").close)
        wait_until(lambda: "0" not in listed(alice), "Alice's fourth to wait for room")
        stack.callback(begin(bob, "one").close)
        wait_until(lambda: "one" in listed(bob), "Bob's to be read", 10)
        assert "3" not in listed(alice)


def test_reloads_leave_the_fronts_memory_flat(serve: Callable[..., Daemon], model: Path, tmp_path: Path) -> None:
    """Each section has its own scale, and so its own content, beside a link to the same tensors."""
    options = {"r": 16, "target_modules": ["q_proj", "up_proj"]} if LONG else {"r": 16}
    source = write_adapter(tmp_path / "source", CONFIG, options)
    template = (source / CONFIG_FILE).read_text()
    folders = [tmp_path / str(index) for index in range(1000 if LONG else 250)]
    for folder in folders:
        folder.mkdir()
        (folder / WEIGHTS_FILE).symlink_to(source / WEIGHTS_FILE)

    def write_scales(first: int) -> None:
        for alpha, folder in enumerate(folders, first):
            (folder / CONFIG_FILE).write_text(template.replace('"lora_alpha": 16', f'"lora_alpha": {alpha}'))

    write_scales(1)
    config, text = tmp_path / "lockstep.ini", "".join(f"[adapter.a{it.name}]\npath = {it}\n" for it in folders)
    config.write_text(text)
    daemon = serve(model, {"scheduler.kv_cache_mb": 16}, arguments=["-c", config])
    front, adapter_bytes = psutil.Process(daemon.pid), daemon.status()["adapter_host_bytes"]
    assert adapter_bytes > 64 * MIB

    def peak() -> int:
        return int(Path(f"/proc/{daemon.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    first_peak, most = peak(), front.memory_info().rss + adapter_bytes / 4
    for is_touched in (False, False, False, True):
        if is_touched:
            (source / WEIGHTS_FILE).touch()
        assert reload(daemon, config, text) == "reloaded the config"
        assert is_sanitized() or (front.memory_info().rss < most and peak() < first_peak + adapter_bytes / 4)
    assert daemon.log().count('loaded adapter "a0"') == 1

    write_scales(2000)
    assert reload(daemon, config, text) == "reloaded the config"
    wait_until(lambda: is_sanitized() or front.memory_info().rss < most, "the old versions' memory to go back")
