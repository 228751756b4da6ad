"""Downloads into the Hugging Face cache: from a mock hub on loopback, and once from the real one."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import pty
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests.fixtures.adapters import CONFIG_FILE, WEIGHTS_FILE, write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.daemon import BUILD, LONG, SANITIZER_REPORT, Daemon, wait_until
from tests.support.hub import REPOSITORY, Hub

RESOLVE = BUILD / "tests/tools/hub/resolve"
INSPECT = BUILD / "tests/tools/model/inspect"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
FOLDER_NAME = "models--owner--tiny"
TOKEN = "hf_madeUpForTheMock"
FIRST_PART = 100_000


class User:
    """Someone with an empty home folder, whose environment knows only the mock hub."""

    def __init__(self, home: Path, hub: Hub) -> None:
        home.mkdir()
        self.home, self.cache = home, home / ".cache/huggingface/hub"
        self.repository = self.cache / FOLDER_NAME
        self.env = {key: value for key, value in os.environ.items() if key.endswith("SAN_OPTIONS")}
        self.env |= {"HOME": str(home), "HF_ENDPOINT": hub.url}
        self.log = ""

    def start(
        self, name: str = REPOSITORY, revision: str = "", mode: str = "serve", stderr: int = subprocess.PIPE
    ) -> subprocess.Popen[str]:
        command = [RESOLVE, name, revision, mode]
        return subprocess.Popen(command, env=self.env, cwd=self.home, stdout=subprocess.PIPE, stderr=stderr, text=True)

    def finish(self, process: subprocess.Popen[str], code: int = 0) -> str:
        try:
            output, log = process.communicate(timeout=240)
        finally:
            process.kill()
        self.log = log or ""
        assert process.returncode == code and not SANITIZER_REPORT.search(self.log), self.log
        assert TOKEN not in self.log
        return output

    def fetch(self, **arguments: str) -> Path:
        return Path(json.loads(self.finish(self.start(**arguments)))["folder"])

    def refusal(self, **arguments: str) -> str:
        self.finish(self.start(**arguments), code=1)
        return self.log

    def python(self, code: str) -> str:
        """huggingface_hub reads its variables when it is imported, so it gets a process of its own."""
        command = [sys.executable, "-c", f"import huggingface_hub as hf\n{code}"]
        return subprocess.run(command, env=self.env, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def partial_bytes(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in self.repository.glob("blobs/*.incomplete"))
        return 0


@pytest.fixture
def hub(tiny_model: Path) -> Iterator[Hub]:
    with contextlib.closing(Hub()) as started:
        started.publish(tiny_model)
        yield started


@pytest.fixture
def user(tmp_path: Path, hub: Hub) -> User:
    return User(tmp_path / "home", hub)


@pytest.fixture
def dead_endpoint() -> Iterator[str]:
    """A port that this test holds and does not listen on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def stall(hub: Hub) -> Iterator[threading.Event]:
    """The first download of weights stops after FIRST_PART bytes, until the event is set."""
    released, whole = threading.Event(), hub.deliver

    def deliver(body: bytes) -> Iterator[bytes]:
        hub.deliver = whole
        yield body[:FIRST_PART]
        released.wait()
        yield body[FIRST_PART:]

    hub.deliver = deliver
    yield released
    released.set()


def contents(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def first_bytes(hub: Hub) -> list[int]:
    return [request.first_byte for request in hub.weight_requests()]


# The cache.


def test_huggingface_hub_reads_our_cache_offline(user: User, tiny_model: Path) -> None:
    folder = user.fetch()
    assert contents(folder) == contents(tiny_model)
    user.env["HF_HUB_OFFLINE"] = "1"
    found = user.python(f"""
cache = hf.scan_cache_dir()
(repository,) = cache.repos
assert not cache.warnings and set(repository.refs) == {{"main"}}, cache
assert hf.hf_hub_download("{REPOSITORY}", "{WEIGHTS}") == "{folder / WEIGHTS}"
print(hf.snapshot_download("{REPOSITORY}"))""")
    assert found == str(folder)


def test_a_template_for_tools_is_fetched_into_its_folder(user: User, hub: Hub, tiny_model: Path) -> None:
    name = "additional_chat_templates/tool_use.jinja"
    hub.publish(tiny_model, extra={name: b"for tools", "additional_chat_templates/rag.jinja": b"unused"})
    path = user.fetch() / name
    assert contents(path.parent) == {path.name: b"for tools"}
    assert hub.requests and not any("/" in request.name for request in hub.requests)
    user.env["HF_HUB_OFFLINE"] = "1"
    assert user.python(f"print(hf.hf_hub_download('{REPOSITORY}', '{name}'))") == str(path)


def test_we_read_the_cache_of_huggingface_hub(user: User, hub: Hub, tiny_model: Path, tmp_path: Path) -> None:
    user.python(f"for name in {list(contents(tiny_model))}: hf.hf_hub_download('{REPOSITORY}', name)")
    hub.requests.clear()
    folder = user.fetch()
    assert [request.name for request in hub.requests] == ["main"]
    user.env["HF_HUB_OFFLINE"] = "1"
    assert user.fetch() == folder and contents(folder) == contents(tiny_model)

    ours = User(tmp_path / "other", hub).fetch()
    assert {path.name: path.readlink() for path in ours.iterdir()} == {
        path.name: path.readlink() for path in folder.iterdir()
    }


def test_only_needed_files_are_fetched(user: User, hub: Hub, tmp_path: Path) -> None:
    model = write_checkpoint(tmp_path / "model", shards=3)
    unneeded = ("consolidated.safetensors", "pytorch_model.bin", "original/model.safetensors", "README.md")
    hub.publish(model, extra=dict.fromkeys(unneeded, b"unneeded"))
    assert contents(user.fetch()) == contents(model)
    assert {request.name for request in hub.requests} == {"main", *contents(model)}


def test_revisions_share_blobs(user: User, hub: Hub, tiny_model: Path) -> None:
    first = user.fetch().name
    proposed = hub.publish(tiny_model, "refs/pr/7")
    assert user.fetch(revision="refs/pr/7").name == proposed == (user.repository / "refs/refs/pr/7").read_text()
    moved = hub.publish(tiny_model)
    assert user.fetch().name == moved == (user.repository / "refs/main").read_text()
    assert user.fetch(revision=first).name == first
    assert len(hub.weight_requests()) == 1
    assert "no such revision" in user.refusal(revision="v9")


def test_deleted_blob_is_fetched_again(user: User, tiny_model: Path) -> None:
    (user.fetch() / WEIGHTS).resolve().unlink()
    assert contents(user.fetch()) == contents(tiny_model)


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "my models"}, "my models/hub"),
        ({"HF_HOME": "~/h", "HUGGINGFACE_HUB_CACHE": "~/old"}, "old"),
        ({"HF_HOME": "~/h", "HUGGINGFACE_HUB_CACHE": "~/old", "HF_HUB_CACHE": "~/new/"}, "new"),
    ],
)
def test_variables_move_the_cache(variables: dict[str, str], cache: str, user: User, hub: Hub) -> None:
    user.env |= variables | {"HF_ENDPOINT": f"{hub.url}/"}
    assert user.fetch() == user.home / cache / FOLDER_NAME / "snapshots" / hub.refs["main"]


def test_a_folder_wins_over_a_hub_id(user: User, hub: Hub) -> None:
    (user.home / REPOSITORY).mkdir(parents=True)
    (user.home / "tiny.gguf").touch()
    assert user.fetch() == user.fetch(name=f"~/{REPOSITORY}/") == user.home / REPOSITORY
    assert "GGUF" in user.refusal(name="tiny.gguf")
    assert "is a URL" in user.refusal(name=f"{hub.url}/{REPOSITORY}")
    assert "No such file" in user.refusal(name="./missing")
    assert not hub.requests


# Interruptions.


@pytest.mark.usefixtures("stall")
@pytest.mark.parametrize("honours_range", [True, False])
def test_killed_download_resumes(honours_range: bool, user: User, hub: Hub, tiny_model: Path) -> None:
    hub.honours_range = honours_range
    with user.start() as process:
        try:
            wait_until(lambda: user.partial_bytes() == FIRST_PART, "the first part")
        finally:
            process.kill()
    assert not list(user.repository.glob(f"snapshots/*/{WEIGHTS}"))
    assert contents(user.fetch()) == contents(tiny_model)
    assert first_bytes(hub) == [0, FIRST_PART] and user.partial_bytes() == 0


def test_busy_hub_and_dropped_connections_are_retried(user: User, hub: Hub, tiny_model: Path) -> None:
    size = (tiny_model / WEIGHTS).stat().st_size
    part = size // 3 + 1
    hub.failures, hub.deliver = [503, 429], lambda body: iter([body[:part]])
    assert contents(user.fetch()) == contents(tiny_model)
    assert first_bytes(hub) == [0, part, 2 * part]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"RateLimit": '"api";r=0;t=6', "Retry-After": 30}, 7),
        ({"ratelimit": '"pages";r=9;t=200, "resolvers" ; r = 0 ; t = 299'}, 300),
        ({"RateLimit": '"api";r=41;t=200', "Retry-After": 90}, 91),
        ({"RateLimit": '"api";r=41;t=200'}, 1),
        ({"RateLimit": "soon"}, 1),
    ],
)
def test_a_rate_limit_is_waited_for_as_long_as_the_hub_says(
    user: User, hub: Hub, headers: dict[str, object], seconds: int
) -> None:
    """The times follow _http_backoff_base in huggingface_hub, which reads only the first quota of a list."""
    hub.failures, hub.failure_headers = [429], headers
    with user.start() as process:
        assert process.stderr
        warning = process.stderr.readline()
        process.kill()
    assert warning.endswith(f"trying again in {seconds} s\n") and "set HF_TOKEN" in warning


def test_a_download_goes_on_once_the_rate_limit_is_over(user: User, hub: Hub, tiny_model: Path) -> None:
    hub.failures, hub.failure_headers = [429], {"RateLimit": '"api";r=0;t=1'}
    began = time.monotonic()
    assert contents(user.fetch()) == contents(tiny_model)
    assert time.monotonic() - began >= 2
    hub.failures, user.env["HF_TOKEN"] = [429], TOKEN
    user.fetch()
    assert "The limit is that of the token in HF_TOKEN; using the cached commit" in user.log
    assert "trying again" not in user.log


@pytest.mark.skipif(not LONG, reason="waits for 5 s; LOCKSTEP_LONG=1 runs it")
def test_a_rate_limit_that_never_ends_fails_after_five_retries(user: User, hub: Hub) -> None:
    hub.failures, hub.failure_headers = [429] * 9, {"RateLimit": '"api";r=0;t=0'}
    assert "set HF_TOKEN" in user.refusal().splitlines()[-1]
    assert len(hub.requests) == 6


@pytest.mark.usefixtures("stall")
def test_stalled_download_goes_on_over_a_new_connection(user: User, hub: Hub, tiny_model: Path) -> None:
    user.env["HF_HUB_DOWNLOAD_TIMEOUT"] = "1"
    assert contents(user.fetch()) == contents(tiny_model)
    assert first_bytes(hub) == [0, FIRST_PART]


def test_silent_hub_times_out(user: User) -> None:
    folder = user.fetch()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        user.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_ETAG_TIMEOUT": "1"}
        started = time.monotonic()
        assert user.fetch() == folder
        assert time.monotonic() - started < 8


def test_wrong_bytes_never_enter_the_cache(user: User, hub: Hub, tiny_model: Path) -> None:
    whole, hub.deliver = hub.deliver, lambda body: iter([body[::-1]])
    assert "wrong SHA-256" in user.refusal()
    blob = user.repository / "blobs" / hashlib.sha256((tiny_model / WEIGHTS).read_bytes()).hexdigest()
    assert not blob.exists() and user.partial_bytes() == 0

    hub.deliver = whole
    blob.with_suffix(".incomplete").write_bytes(b"left by a crash")
    assert contents(user.fetch()) == contents(tiny_model)


def test_concurrent_downloads_fetch_once(user: User, hub: Hub, stall: threading.Event, tiny_model: Path) -> None:
    processes = [user.start()]
    wait_until(lambda: user.partial_bytes() == FIRST_PART, "the first part")
    processes += [user.start() for _ in range(3)]
    for process in processes[1:]:
        assert any("waiting for another download" in line for line in process.stderr)
    stall.set()
    (folder,) = {json.loads(user.finish(process))["folder"] for process in processes}
    assert contents(Path(folder)) == contents(tiny_model)
    assert first_bytes(hub) == [0]


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_progress_bar_on_a_terminal(disabled: str, user: User, hub: Hub) -> None:
    def slowly(body: bytes) -> Iterator[bytes]:
        for third in range(3):
            time.sleep(0.15)
            yield body[len(body) * third // 3 : len(body) * (third + 1) // 3]

    hub.deliver, user.env["HF_HUB_DISABLE_PROGRESS_BARS"] = slowly, disabled
    screen, terminal = pty.openpty()
    user.finish(user.start(stderr=terminal))
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while piece := file.read(4096):
            shown += piece
    percents = [int(found) for found in re.findall(rb"\[[= ]+\] (\d+)% of [\d.]+ .B, [\d.]+ .B/s, [\d:]+ left", shown)]
    assert b"downloading" in shown and percents == sorted(percents)
    assert bool(percents) == (disabled == "0")


# Without a network.


def test_full_cache_needs_no_hub(user: User, hub: Hub, dead_endpoint: str) -> None:
    folder = user.fetch()
    hub.failures = [500]
    assert user.fetch() == folder and "using the cached commit" in user.log
    hub.requests.clear()
    user.env["HF_HUB_OFFLINE"] = "True"
    assert user.fetch() == folder and not hub.requests
    user.env |= {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": dead_endpoint}
    assert user.fetch() == folder and "using the cached commit" in user.log


def test_lesser_cache_says_what_is_missing(user: User, hub: Hub, dead_endpoint: str) -> None:
    user.env["HF_HUB_OFFLINE"] = "1"
    assert "holds no copy" in user.refusal()
    user.env["HF_HUB_OFFLINE"] = "0"
    assert not json.loads(user.finish(user.start(mode="plan")))["has_weights"] and not hub.weight_requests()
    user.env["HF_HUB_OFFLINE"] = "1"
    assert "only an incomplete copy" in user.refusal()
    user.env |= {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": dead_endpoint}
    assert f"the connection to {dead_endpoint} failed" in user.refusal()


def test_failed_update_keeps_the_old_commit_and_never_mixes_two(user: User, hub: Hub, tmp_path: Path) -> None:
    old = user.fetch()
    hub.publish(write_checkpoint(tmp_path / "new", seed=1))
    hub.deliver = lambda body: iter([body[::-1]])
    assert f"cannot update the cached commit {old.name}" in user.refusal()
    user.fetch(mode="plan")
    user.env["HF_HUB_OFFLINE"] = "1"
    assert user.fetch() == old


def test_daemon_serves_a_hub_id_and_starts_again_without_the_hub(
    user: User, serve: Callable[..., Daemon], dead_endpoint: str
) -> None:
    env = user.env | {"HF_HUB_CACHE": str(user.cache), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    texts = set()
    for endpoint in (env["HF_ENDPOINT"], dead_endpoint):
        daemon = serve(REPOSITORY, env=env | {"HF_ENDPOINT": endpoint, "no_proxy": "*"})
        assert daemon.model_name == REPOSITORY
        texts.add(daemon.complete([5, 6, 7], max_tokens=4, temperature=0)["choices"][0]["text"])
    assert len(texts) == 1


# Tokens.


def test_gated_model_is_explained(user: User, hub: Hub) -> None:
    hub.token = TOKEN
    assert re.search(r"gated.*HTTP 401.*set HF_TOKEN", user.refusal())
    assert re.search(r"not a folder.*no such model, or it is private", user.refusal(name="owner/other"))
    user.env["HF_TOKEN"] = f"{TOKEN}Expired"
    assert "The token in HF_TOKEN is not valid" in user.refusal()
    user.env["HF_TOKEN"] = f"{TOKEN}\r\nX-Injected: 1"
    assert "one word of ASCII" in user.refusal()


@pytest.mark.parametrize("source", ["login", "HF_TOKEN_PATH", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
def test_token_goes_to_the_hub_and_not_to_its_file_server(source: str, user: User, hub: Hub) -> None:
    hub.token = TOKEN
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_text(f"{TOKEN}\n" if source == "login" else "overruled")
    (user.home / "saved").write_text(f"{TOKEN}\r\n", encoding="utf-8-sig")
    user.env[source] = "~/saved" if source == "HF_TOKEN_PATH" else TOKEN
    user.fetch()
    sent = {(request.on_file_server, request.authorization) for request in hub.requests}
    assert sent == {(False, f"Bearer {TOKEN}"), (True, None)}


def test_token_stays_home_when_a_redirect_only_starts_like_the_hub(user: User, hub: Hub) -> None:
    user.env["HF_TOKEN"] = TOKEN
    hub.link_headers = {"Location": f"{hub.url}@{hub.file_server.address}/{hub.refs['main']}/{WEIGHTS}"}
    user.fetch()
    (request,) = hub.weight_requests()
    assert TOKEN not in str(request.authorization)


def test_implicit_token_can_be_turned_off(user: User, hub: Hub) -> None:
    user.env |= {"HF_TOKEN": TOKEN, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    user.fetch()
    assert {request.authorization for request in hub.requests} == {None}


# Refusals before the weights are fetched.


@pytest.mark.parametrize(
    ("config", "renamed", "named"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, {}, '"hqq"'),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, {}, "bits is 3"),
        ({"model_type": "mamba"}, {}, '"mamba"'),
        ({"rope_scaling": {"type": "dynamic"}}, {}, '"dynamic"'),
        ({}, {WEIGHTS: "tiny.gguf", "config.json": "README.md"}, "tiny.gguf is a GGUF file"),
        ({}, {WEIGHTS: "pytorch_model.bin"}, "pytorch_model.bin is a PyTorch pickle"),
        ({}, {"tokenizer.json": "tokenizer.model"}, "has no tokenizer.json"),
        ({}, {"tokenizer.json": "tiktoken.model"}, "convert its tiktoken.model"),
    ],
)
def test_unsupported_model_costs_no_weights(
    config: dict[str, object], renamed: dict[str, str], named: str, user: User, hub: Hub, tmp_path: Path
) -> None:
    model = write_checkpoint(tmp_path / "model", overrides=config)
    for old, new in renamed.items():
        (model / old).rename(model / new)
    hub.publish(model)
    assert named in user.refusal()
    assert not hub.weight_requests()


def test_unsupported_tokenizer_costs_no_weights(user: User, hub: Hub) -> None:
    assert "the tokenizer was read and vetoed" in user.refusal(mode="veto")
    assert not hub.weight_requests()


def test_too_little_disk_counts_all_shards(user: User, hub: Hub, tmp_path: Path) -> None:
    hub.publish(write_checkpoint(tmp_path / "model", shards=3))
    hub.link_headers = {"X-Linked-Size": shutil.disk_usage(tmp_path).free * 2 // 3}
    assert re.search(r"too little disk: the download needs [\d.]+ .B, and .* has [\d.]+ .B free", user.refusal())
    assert not hub.weight_requests()


# Names that would leave the cache.


@pytest.mark.parametrize("place", ["shard", "absolute shard", "etag", "commit", "revision", "id", "redirect"])
def test_nothing_escapes_the_cache(place: str, user: User, hub: Hub, tmp_path: Path) -> None:
    model, escape, arguments = write_checkpoint(tmp_path / "model", shards=3), "../../../../../escaped", {}
    if place.endswith("shard"):
        escape = str(user.home / "escaped") if place == "absolute shard" else escape
        (model / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": escape}}))
    commit = hub.publish(model, extra={escape: b"escaped"})
    if place == "etag":
        hub.link_headers = {"X-Linked-Etag": escape}
    elif place == "commit":
        hub.refs["main"], hub.commits[escape] = escape, hub.commits[commit]
    elif place == "revision":
        hub.refs[escape], arguments = commit, {"revision": escape}
    elif place == "id":
        arguments = {"name": "owner/.."}
    elif place == "redirect":
        hub.link_headers = {"Location": (model / "config.json").as_uri()}
    causes = {"etag": "ETag", "commit": "does not answer like", "revision": "not a branch", "id": "No such file"}
    assert (causes | {"redirect": "not HTTP"}).get(place, "plain file name") in user.refusal(**arguments)
    assert not list(tmp_path.rglob("escaped*")) and not hub.weight_requests()


def test_real_download(user: User) -> None:
    user.env = {**os.environ, "HF_HUB_CACHE": str(user.cache)}
    folder = user.fetch(name=REAL_MODEL)
    weights = folder / WEIGHTS
    assert hashlib.sha256(weights.read_bytes()).hexdigest() == weights.resolve().name
    assert user.python(f"print(hf.hf_hub_download('{REAL_MODEL}', '{WEIGHTS}', local_files_only=True))") == str(weights)
    opened = subprocess.run([INSPECT, "open", folder], capture_output=True, check=True)
    assert json.loads(opened.stdout)["layers"] == 30


# Adapters.


def test_only_the_files_that_an_adapter_needs_are_fetched(user: User, hub: Hub, tmp_path: Path) -> None:
    versions = [write_adapter(tmp_path / str(seed), make_config(), seed=seed) for seed in range(2)]
    (versions[1] / "chat_template.jinja").write_text("{{ messages }}")
    hub.publish(versions[0], "v1")
    hub.publish(versions[1], extra=dict.fromkeys(["tokenizer.model", "optimizer.bin", WEIGHTS], b"unused"))
    for offline in "01":
        user.env["HF_HUB_OFFLINE"] = offline
        assert contents(user.fetch(mode="adapter")) == contents(versions[1])
        assert contents(user.fetch(name=f"{REPOSITORY}@v1", mode="adapter")) == contents(versions[0])
    assert [request.name for request in hub.weight_requests()] == [WEIGHTS_FILE] * 2


def test_what_is_no_adapter_is_refused_before_a_download(user: User, hub: Hub, tmp_path: Path) -> None:
    assert f"has no {CONFIG_FILE}" in user.refusal(mode="adapter")
    folder = write_adapter(tmp_path / "pickled", make_config())
    (folder / WEIGHTS_FILE).rename(folder / "adapter_model.bin")
    hub.publish(folder)
    assert "adapter_model.bin is a PyTorch pickle" in user.refusal(mode="adapter")
    assert "name the folder" in user.refusal(name=str(folder / CONFIG_FILE), mode="adapter")
    assert not hub.weight_requests()


def test_an_adapters_folder_wins_over_a_hub_id(user: User, hub: Hub) -> None:
    folder = write_adapter(user.home / f"{REPOSITORY}@v1", make_config())
    assert user.fetch(name=f"{REPOSITORY}@v1", mode="adapter") == folder.resolve()
    assert not hub.requests
