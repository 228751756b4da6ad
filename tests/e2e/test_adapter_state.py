"""Loads and unloads outlive a restart, and nothing that happens to the state gives a name other weights.

A name is judged by its answer, which on the CPU has the same bits in every run.
"""

from __future__ import annotations

import contextlib
import hashlib
import http.client
import itertools
import json
import os
import random
import re
import shutil
import signal
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from tests.e2e.test_adapter_api import answer, held, listed, load, succeeded, unload, use, wait_for
from tests.fixtures.adapters import CONFIG_FILE, WEIGHTS_FILE, write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.access import GuardedDaemon
from tests.support.adapters import preloading
from tests.support.daemon import LONG, ROOT, Daemon, Reply, Settings, wait_until
from tests.support.hub import REPOSITORY, Hub
from tests.support.oracle import Answer
from tests.support.reloads import reload

STATE_FILE = "adapters.json"
FOLDERS = ("sql", "sql/checkpoint-400", "sql/checkpoint-800", "configured")


class Site:
    """A lora.directory and a state folder, for one daemon after another."""

    def __init__(self, model: Path, adapters: Path, folder: Path) -> None:
        self.model, self.directory, self.state = model, adapters, folder / "state"

    def start(self, settings: Settings | None = None, **options: Any) -> Daemon:
        """STATE_DIRECTORY is how systemd names the folder."""
        env = {"STATE_DIRECTORY": str(self.state), **options.pop("env", {})}
        usual = {"model.name": "base", "lora.directory": self.directory, "scheduler.kv_cache_mb": 16}
        return GuardedDaemon(self.model, {**usual, **(settings or {})}, env=env, **options)

    def configured(self, folder: str = "configured") -> dict[str, object]:
        return {"adapter.tuned.path": self.directory / folder}

    def with_own_copy(self) -> Site:
        self.directory = shutil.copytree(self.directory, self.state.with_name("adapters"))
        return self


@pytest.fixture(scope="module")
def adapters(tmp_path_factory: pytest.TempPathFactory) -> Path:
    directory = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(FOLDERS):
        write_adapter(directory / name, make_config(), seed=seed)
    return directory


@pytest.fixture
def site(tiny_model: Path, adapters: Path, tmp_path: Path) -> Site:
    return Site(tiny_model, adapters, tmp_path)


@pytest.fixture(scope="module")
def folder_of(tiny_model: Path, adapters: Path) -> Callable[[Daemon, str], str | None]:
    """Which of FOLDERS a name answers as. None if it is unknown."""
    with Daemon(tiny_model, {f"adapter.{name}.path": adapters / name for name in FOLDERS}) as daemon:
        folders: dict[Answer, str] = {answer(daemon, name): name for name in FOLDERS}
    assert len(folders) == len(FOLDERS)

    def find(daemon: Daemon, name: str) -> str | None:
        if (reply := use(daemon, name)).status != 200:
            assert reply.error(404)["code"] == "model_not_found"
            return None
        return folders[answer(daemon, name)]

    return find


FolderOf = Callable[[Daemon, str], str | None]


def kill(daemon: Daemon) -> None:
    daemon.process.kill()
    assert daemon.wait() == -signal.SIGKILL


def test_loads_and_unloads_outlive_a_restart(site: Site, folder_of: FolderOf) -> None:
    odd = 'a "b"\n\\ Größe \u2028'
    daemon = site.start(site.configured()).ready()
    for name in ("sql", "gone", odd):
        succeeded(load(daemon, name, "sql/checkpoint-400"))
    succeeded(load(daemon, "sql", site.directory / "sql/checkpoint-800", load_inplace=True))
    for name in ("gone", "tuned"):
        succeeded(unload(daemon, name))
    before = daemon.get("/v1/models").ok()["data"][1:]
    kill(daemon)
    with site.start(site.configured()) as daemon:
        served = [folder_of(daemon, name) for name in ("sql", odd, "gone", "tuned")]
        assert served == ["sql/checkpoint-800", "sql/checkpoint-400", None, None]
        assert daemon.get("/v1/models").ok()["data"][1:] == before

        # A script that loads its adapters after every start goes on working, and replaces nothing by mistake.
        assert load(daemon, "sql", "sql/checkpoint-400").error(400)["code"] == "adapter_already_loaded"
        assert [load(daemon, "sql", "sql/checkpoint-800").status for _ in range(2)] == [200, 400]
    assert (site.state / STATE_FILE).stat().st_mode & 0o077 == 0


def change_the_scale(folder: Path) -> None:
    (folder / CONFIG_FILE).write_text(json.dumps(json.loads((folder / CONFIG_FILE).read_text()) | {"lora_alpha": 17}))


def change_one_bit(folder: Path) -> None:
    before, data = (folder / WEIGHTS_FILE).stat(), bytearray((folder / WEIGHTS_FILE).read_bytes())
    data[-4] ^= 1
    (folder / WEIGHTS_FILE).write_bytes(data)
    os.utime(folder / WEIGHTS_FILE, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [shutil.rmtree, change_the_scale, change_one_bit])
def test_a_name_whose_files_have_changed_is_an_error_until_it_is_loaded_again(
    site: Site, folder_of: FolderOf, change: Callable[[Path], None]
) -> None:
    settings = site.with_own_copy().configured()
    with site.start(settings) as daemon:
        for name in ("sql", "tuned", "other"):
            succeeded(load(daemon, name, "sql/checkpoint-800", load_inplace=True))
    change(site.directory / "sql/checkpoint-800")
    with site.start(settings) as daemon:
        for name in ("sql", "tuned", "other"):
            error = use(daemon, name).error(404)
            assert error["code"] == "adapter_lost" and "checkpoint-800" in error["message"]
        assert daemon.status()["adapters_lost"] == 3 and 'error front: adapter "sql": ' in daemon.log()
        succeeded(load(daemon, "sql", "sql/checkpoint-400"))
        succeeded(unload(daemon, "other"))
    with site.start(settings) as daemon:
        assert [folder_of(daemon, name) for name in ("sql", "other")] == ["sql/checkpoint-400", None]
        assert use(daemon, "tuned").error(404)["code"] == "adapter_lost"


def test_the_later_of_a_section_and_an_order_holds(site: Site, folder_of: FolderOf, tmp_path: Path) -> None:
    site.with_own_copy()
    config, section = tmp_path / "lockstep.ini", "[adapter.tuned]\npath = adapters/{}".format

    def restart(text: str, spelling: object = config) -> Daemon:
        config.write_text(text)
        return site.start(arguments=["-c", spelling])

    with restart(section("configured")) as daemon:
        succeeded(load(daemon, "tuned", "sql/checkpoint-800", load_inplace=True))
    with restart(section("configured"), f"{tmp_path}//./lockstep.ini") as daemon:
        assert folder_of(daemon, "tuned") == "sql/checkpoint-800"
    with restart(section("sql")) as daemon:
        assert folder_of(daemon, "tuned") == "sql"
    with restart(section("configured")) as daemon:
        assert folder_of(daemon, "tuned") == "configured", "an order that was overruled does not come back"
        succeeded(unload(daemon, "tuned"))
        shutil.copytree(site.directory / "sql/checkpoint-400", site.directory / "configured", dirs_exist_ok=True)
        assert reload(daemon, config, section("configured")) == "reloaded the config"
        assert "tuned" not in (site.state / STATE_FILE).read_text()
    with restart(section("configured")) as daemon:
        assert folder_of(daemon, "tuned") == "sql/checkpoint-400"
        succeeded(load(daemon, "tuned", "sql", load_inplace=True))
    with restart("") as daemon:
        assert folder_of(daemon, "tuned") == "sql"
    with restart(section("configured")) as daemon:
        assert folder_of(daemon, "tuned") == "sql/checkpoint-400"


def test_a_folder_that_is_spelt_as_a_hub_id_gets_a_warning(site: Site, tmp_path: Path) -> None:
    site.with_own_copy()
    config = tmp_path / "lockstep.ini"
    for path, warns in (("adapters/configured", True), ("./adapters/configured", False)):
        config.write_text(f"[adapter.tuned]\npath = {path}")
        with site.start(arguments=["-c", config]) as daemon:
            assert ("begin such paths with ./" in daemon.log()) == warns
    shutil.rmtree(site.directory)
    refusal = site.start({"lora.directory": None}, arguments=["-c", config], env={"HF_HUB_OFFLINE": "1"}).refusal()
    assert "cannot open the adapter's folder" in refusal


# Being killed.

# An order, and what its name means before and after it.
ORDERS: dict[str, tuple[Callable[[Daemon], Reply], str, str | None, str | None]] = {
    "load": (lambda to: load(to, "new", "sql/checkpoint-800"), "new", None, "sql/checkpoint-800"),
    "replace": (
        lambda to: load(to, "sql", "sql/checkpoint-800", load_inplace=True),
        *("sql", "sql/checkpoint-400", "sql/checkpoint-800"),
    ),
    "unload": (lambda to: unload(to, "tuned"), "tuned", "configured", None),
}


@pytest.mark.parametrize("kind", ORDERS)
def test_a_kill_at_each_step_of_the_write(site: Site, folder_of: FolderOf, tmp_path: Path, kind: str) -> None:
    order, name, before, after = ORDERS[kind]
    with site.start(site.configured()) as daemon:
        succeeded(load(daemon, "sql", "sql/checkpoint-400"))
    first_state = (site.state / STATE_FILE).read_bytes()
    env = preloading("sudden_death", tmp_path) | {"DEATH_FOLDER": str(site.state)}

    def start(step: int) -> Daemon:
        return site.start(site.configured(), env=env | {"DEATH_STEP": str(step)}).ready()

    outcomes = []
    for step in itertools.count(1):
        (site.state / STATE_FILE).write_bytes(first_state)
        daemon, is_answered = start(step), False
        with contextlib.suppress(ConnectionError):
            is_answered = bool(succeeded(order(daemon)))
            daemon.process.kill()
        assert daemon.wait() == -signal.SIGKILL
        with site.start(site.configured()) as again:
            outcomes.append(folder_of(again, name))
            assert name == "sql" or folder_of(again, "sql") == "sql/checkpoint-400"
        if is_answered:
            break
    steps = re.findall(r"step: (\w+)", daemon.log())
    # That order is also what lets it survive a loss of power.
    assert re.fullmatch("(write ){2,}fsync synced rename fsync synced", " ".join(steps))
    renamed = steps.index("rename") + 1
    assert outcomes == [before] * renamed + [after] * (len(steps) + 1 - renamed)


def test_a_reload_overrules_an_order_only_once_that_is_written(site: Site, folder_of: FolderOf, tmp_path: Path) -> None:
    site.with_own_copy()
    config, text = tmp_path / "lockstep.ini", "[adapter.tuned]\npath = adapters/configured"
    config.write_text(text)
    daemon = site.start(arguments=["-c", config]).ready()
    succeeded(load(daemon, "tuned", "sql/checkpoint-800", load_inplace=True))
    draft = site.state / f"{STATE_FILE}.new"
    draft.mkdir()
    assert reload(daemon, config, text) == "reloaded the config", "one that overrules nothing needs no write"
    shutil.copytree(site.directory / "sql/checkpoint-400", site.directory / "configured", dirs_exist_ok=True)
    assert f"cannot write {site.state / STATE_FILE}" in reload(daemon, config, text)
    assert folder_of(daemon, "tuned") == "sql/checkpoint-800"
    draft.rmdir()
    assert reload(daemon, config, text) == "reloaded the config"
    kill(daemon)
    with site.start(arguments=["-c", config]) as daemon:
        assert folder_of(daemon, "tuned") == "sql/checkpoint-400"


def test_a_kill_during_the_read_changes_nothing(site: Site, folder_of: FolderOf, tmp_path: Path) -> None:
    daemon = site.start(env=preloading("slow_disk", tmp_path)).ready()
    succeeded(load(daemon, "sql", "sql/checkpoint-400"))
    body = {"lora_name": "sql", "lora_path": "sql/checkpoint-800", "load_inplace": True}
    with (
        held(site.directory / "sql/checkpoint-800"),
        contextlib.closing(daemon.send("POST", "/v1/load_lora_adapter", body)),
    ):
        wait_for(daemon, adapter_reads=2)
        kill(daemon)
    with site.start() as daemon:
        assert folder_of(daemon, "sql") == "sql/checkpoint-400"


def test_kills_at_random_times_lose_no_answered_order(site: Site) -> None:
    """Several clients give orders at once, each for a name of its own."""
    generator = random.Random(0)
    possible: dict[str, set[str | None]] = {f"client-{index}": {None} for index in range(3)}

    def give_orders(daemon: Daemon, name: str) -> None:
        with contextlib.suppress(ConnectionError, http.client.HTTPException):
            for path in itertools.cycle([*FOLDERS, None]):
                possible[name].add(path)
                succeeded(load(daemon, name, path, load_inplace=True) if path else unload(daemon, name))
                possible[name] = {path}

    reads = 0
    for _ in range(200 if LONG else 8):
        daemon = site.start().ready()
        paths = {name: listed(daemon).get(name, {}).get("path") for name in possible}
        assert all(paths[name] in possible[name] for name in paths) and not daemon.status()["adapters_lost"]
        possible = {name: {path} for name, path in paths.items()}
        clients = [threading.Thread(target=give_orders, args=(daemon, name)) for name in possible]
        for client in clients:
            client.start()
        wanted = generator.randint(1, 20)
        reads += wait_until(lambda: (now := daemon.status()["adapter_reads"]) >= wanted and now, "orders")  # noqa: B023
        kill(daemon)
        for client in clients:
            client.join()
    assert reads > 50


# A state that cannot be read or written.

DAMAGE: dict[str, tuple[Callable[[bytes], bytes], str]] = {
    "empty": (lambda _: b"", "is damaged"),
    "zeroed": (lambda good: bytes(len(good)), "is damaged"),
    "cut short": (lambda good: good[:-40], "is damaged"),
    "not UTF-8": (lambda good: good.replace(b'"sql"', b'"s\xf1l"'), "is damaged"),
    "one bit of a name": (lambda good: good.replace(b'"sql"', b'"sqm"'), "checksum does not match"),
    "a lost line": (lambda good: re.sub(rb"\n.*", b"", good, count=1), "checksum does not match"),
    "another file": (lambda _: b"{}", "lacks its version"),
    "a later version": (lambda good: good.replace(b'"version": 1', b'"version": 999'), "from a later release"),
}


def test_a_damaged_state_stops_the_start_and_is_left_alone(site: Site) -> None:
    with site.start() as daemon:
        succeeded(load(daemon, "sql", "sql/checkpoint-800"))
    file = site.state / STATE_FILE
    good = file.read_bytes()
    for kind, (damage, cause) in DAMAGE.items():
        file.write_bytes(damage(good))
        last_words = site.start().refusal().splitlines()[-1]
        assert all(part in last_words for part in (str(file), cause, "delete it")), kind
        assert file.read_bytes() == damage(good)
    file.unlink()
    with site.start() as daemon:
        assert not listed(daemon)


# Root may write anywhere, unless it gives that up.
BOUND_BY_PERMISSIONS = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


def test_a_read_only_folder_is_served_and_refuses_orders(site: Site, folder_of: FolderOf) -> None:
    with site.start() as daemon:
        succeeded(load(daemon, "sql", "sql/checkpoint-800"))
    site.state.chmod(0o500)
    with site.start(launcher=BOUND_BY_PERMISSIONS) as daemon:
        assert f"warning front: cannot write to the state folder {site.state}: Permission denied" in daemon.log()
        for reply in (load(daemon, "sql", "sql", load_inplace=True), load(daemon, "new", "sql"), unload(daemon, "sql")):
            error = reply.error(503)
            assert error["code"] == "state_not_writable" and "server.state_directory" in error["message"]
        served = [folder_of(daemon, name) for name in ("sql", "new", "configured")]
        assert served == ["sql/checkpoint-800", None, "configured"]
        site.state.chmod(0o700)
        succeeded(load(daemon, "new", "sql"))
    (site.state / STATE_FILE).chmod(0)
    assert f"{STATE_FILE} cannot be read" in site.start(launcher=BOUND_BY_PERMISSIONS).refusal()


def test_a_full_disk_refuses_an_order_and_keeps_the_state(site: Site, folder_of: FolderOf) -> None:
    daemon = site.start().ready()
    succeeded(load(daemon, "sql", "sql/checkpoint-800"))
    (site.state / f"{STATE_FILE}.new").mkdir()  # fails the write at its start, as a disk without inodes does
    assert str(site.state) in unload(daemon, "sql").error(503)["message"]
    kill(daemon)
    with site.start() as daemon:
        assert folder_of(daemon, "sql") == "sql/checkpoint-800"


# Where it is.


def test_two_daemons_never_share_a_state(site: Site, folder_of: FolderOf, tmp_path: Path, port: int) -> None:
    home = {"STATE_DIRECTORY": "", "XDG_STATE_HOME": "", "HOME": str(tmp_path / "home")}
    kinds: dict[str, Settings] = {
        "sql/checkpoint-400": {"server.listen": f"127.0.0.1:{port}"},
        "sql/checkpoint-800": {},
        "configured": {"model.name": "another"},
    }
    with contextlib.ExitStack() as stack:
        for path, settings in kinds.items():
            succeeded(load(stack.enter_context(site.start(settings, env=home)), "sql", path))
        with site.start(env=home) as twin:
            assert not listed(twin) and "no restart will find its own" in twin.log()
    for path, settings in reversed(kinds.items()):
        with site.start(settings, env=home) as daemon:
            assert folder_of(daemon, "sql") == path
    # The name is part of the format: a release that chose another would start without the state.
    identity = hashlib.blake2b(f"127.0.0.1\n{site.directory}".encode(), digest_size=32).hexdigest()[:8]
    assert (tmp_path / f"home/.local/state/lockstep/port-{port}-{identity}" / STATE_FILE).exists()

    chosen = {"server.state_directory": tmp_path / "not/there"}
    with site.start(chosen):
        assert "give each its own server.state_directory" in site.start(chosen).refusal()
    assert not site.state.exists()


def test_a_start_without_home_finds_the_state(site: Site, folder_of: FolderOf, tmp_path: Path) -> None:
    env = preloading("account_home", tmp_path) | {"STATE_DIRECTORY": "", "XDG_STATE_HOME": ""}
    without_home = ["env", "-u", "HOME"]
    with site.start(env=env | {"HOME": str(tmp_path)}) as daemon:
        succeeded(load(daemon, "sql", "sql/checkpoint-800"))
    with site.start(env=env | {"ACCOUNT_HOME": str(tmp_path)}, launcher=without_home) as daemon:
        assert folder_of(daemon, "sql") == "sql/checkpoint-800"
    with site.start(env=env, launcher=without_home) as daemon:
        assert "HOME is not set" in load(daemon, "new", "sql").error(503)["message"]


def test_each_unit_has_a_folder_of_its_own() -> None:
    for unit, name in (("lockstep", "lockstep"), ("lockstep@", "%i")):
        text = (ROOT / f"systemd/{unit}.service").read_text(encoding="utf-8")
        assert f"\nStateDirectory=lockstep/{name}\n" in text and f"/etc/lockstep/{name}.ini" in text


# The format.

# Of each sample in docs/state.md. Samples are only ever added: every release must open all that were released.
SAMPLE_CHECKSUMS = ["f14f15f38ba44f9ac4640e75606174697c11460ef123794e392e11679dc23c66"]
SAMPLE_KEY = "sample-key-0123456789abcdef"
SAMPLE_WIDTH = 64


def write_sample_adapter(folder: Path, value: float) -> Path:
    """Byte for byte what the samples have hashed, so it uses no fixture that might change."""
    module, size = "base_model.model.model.layers.0.self_attn.q_proj", 4 * SAMPLE_WIDTH
    header = {
        f"{module}.lora_A.weight": {"dtype": "F32", "shape": [1, SAMPLE_WIDTH], "data_offsets": [0, size]},
        f"{module}.lora_B.weight": {"dtype": "F32", "shape": [SAMPLE_WIDTH, 1], "data_offsets": [size, 2 * size]},
    }
    text = json.dumps(header).encode().ljust(512)
    folder.mkdir(parents=True)
    (folder / WEIGHTS_FILE).write_bytes(struct.pack("<Q", 512) + text + struct.pack("<f", value) * 2 * SAMPLE_WIDTH)
    (folder / CONFIG_FILE).write_text(
        '{"peft_type": "LORA", "r": 1, "target_modules": ["q_proj"], "layers_to_transform": 0}'
    )
    return folder


@pytest.mark.parametrize("checksum", SAMPLE_CHECKSUMS)
def test_the_documented_sample_opens(checksum: str, tmp_path: Path) -> None:
    samples = re.findall(r"```json\n(.*?)```", (ROOT / "docs/state.md").read_text(encoding="utf-8"), re.DOTALL)
    (sample,) = (text for text in samples if checksum in text)
    sizes = {"hidden_size": SAMPLE_WIDTH, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": SAMPLE_WIDTH}
    site = Site(write_checkpoint(tmp_path / "model", overrides=sizes), tmp_path / "adapters", tmp_path)
    write_sample_adapter(site.directory / "sql/checkpoint-800", 0.5)
    write_sample_adapter(site.directory / "support-v2", 0.25)
    site.state.mkdir()
    (site.state / STATE_FILE).write_text(sample)
    (tmp_path / "keys").write_text(SAMPLE_KEY)
    with contextlib.closing(Hub()) as hub:
        hub.publish(write_sample_adapter(tmp_path / "published", 1))
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        sections = {f"adapter.{name}.path": REPOSITORY for name in ("support", "legacy")}
        with site.start(sections | {"server.api_key_file": tmp_path / "keys"}, env=env, key=SAMPLE_KEY) as daemon:
            models = daemon.get("/v1/models").ok()["data"][1:]
            assert [(it["id"], it["created"]) for it in models] == [("sql", 1790000000), ("support", 1790000060)]
            assert {it["source"] for it in listed(daemon).values()} == {"api"}
            assert [use(daemon, name).status for name in ("sql", "support", "legacy")] == [200, 200, 404]
            assert [unload(daemon, name).status for name in ("support", "sql")] == [403, 200]

    *body, last = (site.state / STATE_FILE).read_text().splitlines(keepends=True)
    written = json.loads("".join([*body, last]))
    assert written["checksum"] == hashlib.blake2b("".join(body).encode(), digest_size=32).hexdigest()
    # The sample's release recorded nothing of the files beside an adapter. This one has none.
    assert written["adapters"][0].pop("tokenizer_hash") == hashlib.blake2b(digest_size=32).hexdigest()
    assert written["adapters"] == json.loads(sample)["adapters"][1:]
