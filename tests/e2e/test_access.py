"""Keys, TLS, other origins, and clients that take their time."""

from __future__ import annotations

import base64
import contextlib
import json
import re
import resource
import select
import socket
import ssl
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import openai
import psutil
import pytest

from tests.e2e.test_api_http import CONTEXT, ENDLESS, LIGHT, SHORT, encoded, head, read_reply, wait_for
from tests.e2e.test_api_schema import SPEC
from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.access import GuardedDaemon, bearer, write_certificate
from tests.support.daemon import Daemon, run_lockstepd
from tests.support.faults import wait_for_incarnation
from tests.support.load import allow_many_connections

KEY, ADMIN_KEY = "sk-user-0123456789abcdef", "sk-admin-0123456789abcdef"
# As Notepad saves it, after several people have been at it.
KEY_FILE = f"\ufeff{KEY}\r\n\r\n# retired-key-0123456789\r\n  'quoted-key-0123456789'\t# Ann\rc2VjcmV0#+/Key012345=="
ENCODINGS = (base64.b64encode, base64.urlsafe_b64encode, base64.b32encode)
LOAD = {"lora_name": "a", "lora_path": "folder"}
TIMEOUT = 1

Serve = Callable[..., Daemon]


def written(path: Path, text: str) -> Path:
    path.write_bytes(text.encode())
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("long"), "llama", LIGHT | {"max_position_embeddings": CONTEXT})


@pytest.fixture(scope="module")
def files(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("access")
    for name, issuer in (("root", None), ("middle", "root"), ("leaf", "middle")):
        write_certificate(folder, name, issuer)
    chain = (folder / "leaf.pem").read_text() + (folder / "middle.pem").read_text()
    written(folder / "chain.pem", "\ufeff" + chain.replace("\n", "\r\n"))
    written(folder / "keys", KEY_FILE)
    written(folder / "admins", ADMIN_KEY + "\n")
    write_adapter(folder / "folder", make_config("llama", LIGHT))
    return folder


@pytest.fixture(scope="module")
def locked(model: Path, files: Path) -> Iterator[GuardedDaemon]:
    """Keys, admin keys and TLS. No key may reach its log."""
    names = {"api_key_file": "keys", "admin_key_file": "admins", "tls_cert": "chain.pem", "tls_key": "leaf.key"}
    settings = {f"server.{key}": files / name for key, name in names.items()}
    settings |= {"lora.directory": files, "log.level": "debug"}
    with GuardedDaemon(model, settings, key=KEY, authority=files / "root.pem") as daemon:
        yield daemon
    assert "0123456789" not in daemon.log()


@pytest.fixture(scope="module")
def keyless(model: Path) -> Iterator[Daemon]:
    with Daemon(model, {"server.client_timeout_seconds": TIMEOUT}) as daemon:
        yield daemon


def secure_socket(daemon: GuardedDaemon) -> ssl.SSLSocket:
    return daemon.tls.wrap_socket(daemon.connect(), server_hostname=daemon.host)


# Keys.


def test_every_route_needs_a_key_but_the_public_ones(locked: GuardedDaemon) -> None:
    public = set()
    for path, operations in (SPEC["paths"] | {"/nowhere": {"get": {}}, "/page/../status": {"get": {}}}).items():
        for method, operation in operations.items():
            reply = locked.request(method.upper(), path, {} if method == "post" else None, headers={})
            if operation.get("security") == []:
                assert reply.status == 200
                public.add(path)
                continue
            field, value = ("type", "authentication_error") if "/messages" in path else ("code", "missing_api_key")
            assert (reply.error(401)[field], reply.headers["WWW-Authenticate"]) == (value, "Bearer")
    assert public == {"/", "/health", "/live"}


def test_only_a_whole_key_opens(locked: GuardedDaemon) -> None:
    def status(header: str) -> int:
        return locked.request("GET", "/status", headers={"Authorization": header}).status

    for key in (KEY, ADMIN_KEY, "quoted-key-0123456789", "c2VjcmV0#+/Key012345=="):
        assert status(f"Bearer {key}") == status(f"bearer  {key} ") == 200
    for key in ("", KEY[:-1], KEY + "0", KEY.upper(), "retired-key-0123456789", "# retired-key-0123456789", "Ann"):
        assert status(f"Bearer {key}") == 401
    assert status(KEY) == status(f"Basic {KEY}") == 401


def test_adapters_need_an_admin_key(locked: GuardedDaemon) -> None:
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        assert locked.post(path, LOAD).error(403)["code"] == "admin_key_required"
        assert locked.request("POST", path, LOAD, bearer(ADMIN_KEY)).status == 200


@pytest.mark.parametrize(("setting", "status_without_key"), [("api_key_file", 401), ("admin_key_file", 200)])
def test_one_key_file_alone(serve: Serve, model: Path, files: Path, setting: str, status_without_key: int) -> None:
    daemon = serve(model, {f"server.{setting}": files / "keys", "lora.directory": files})
    assert daemon.post("/v1/completions", SHORT).status == status_without_key
    assert daemon.post("/v1/load_lora_adapter", LOAD).status == 401
    assert daemon.request("POST", "/v1/load_lora_adapter", LOAD, bearer(KEY)).status == 200


def test_a_key_is_checked_before_the_body_is_read(locked: GuardedDaemon) -> None:
    for path in ("/v1/completions", "/health"):
        for headers in (["Content-Length: 1000"], ["Transfer-Encoding: chunked", "Expect: 100-continue"]):
            with secure_socket(locked) as connection:
                connection.sendall(head(path, *headers))
                assert connection.recv(12) == b"HTTP/1.1 401"
    # A client that sends all before it reads still learns why.
    assert locked.request("POST", "/tokenize", b" " * (16 << 20), bearer("wrong")).error(401)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no key"),
        ("\ufeff \r\n# SECRET\n''\n", "holds no key"),
        ("first-key\r\nBearer SECRET", "keys:2: the key has a space"),
        ("SECRET,SECRET", "keys:1: the key has a quote, a comma"),
        ("API_KEY=SECRET", "an = before its end"),
        ("SECRET\u200b", "an invisible character"),
        ("S\0E\0C\0R\0E\0T\0", "an invisible character"),
    ],
)
def test_a_bad_key_file_stops_the_start_unquoted(model: Path, tmp_path: Path, text: str, cause: str) -> None:
    log = Daemon(model, {"server.api_key_file": written(tmp_path / "keys", text)}).refusal()
    assert cause in log
    assert "server.api_key_file" in log
    assert "SECRET" not in log


def check_keys(model: Path, folder: Path, *lines: str) -> subprocess.CompletedProcess[str]:
    keys = written(folder / "keys", "\n".join(lines))
    return run_lockstepd("check", "--model", model, "--set", f"server.api_key_file={keys}")


def test_a_heading_is_no_key(model: Path, tmp_path: Path) -> None:
    titles = ["api_key", "Token", "OPENAI_API_KEY", "production-keys", "[production-api-keys]", "<yours>", "staging:"]
    for line in [*titles, "-" * 20, "====", "---staging---", "API_KEY=", "TEAM_2=", "adminKey=", "PASSWORD="]:
        result = check_keys(model, tmp_path, KEY, line)
        assert result.returncode and "keys:2 looks like" in result.stderr, line
        assert line not in result.stderr.split("keys:2")[1] and KEY not in result.stderr


def test_padded_keys_are_taken_and_each_short_one_is_warned_of(model: Path, tmp_path: Path) -> None:
    padded = [encode(bytes(range(200, 200 + size))).decode() for size in range(16, 34) for encode in ENCODINGS]
    result = check_keys(model, tmp_path, "c2hvcnQ=", "token-abc123", *padded, *(f"sk-{key}" for key in padded))
    assert result.returncode == 0, result.stderr
    assert re.findall(r"keys:(\d+) is taken as a key, and is short", result.stderr) == ["1", "2"]


def test_beyond_loopback_needs_api_keys(model: Path, files: Path) -> None:
    def check(setting: str) -> subprocess.CompletedProcess[str]:
        return run_lockstepd("check", "--model", model, "--set", "server.listen=0.0.0.0:80", "--set", setting)

    assert check(f"server.api_key_file={files / 'keys'}").returncode == 0
    assert "set server.api_key_file" in check(f"server.admin_key_file={files / 'keys'}").stderr
    assert "cannot open" in check(f"server.api_key_file={files / 'missing'}").stderr


# TLS.


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_client_streams_over_tls(locked: GuardedDaemon) -> None:
    def client(key: str) -> openai.OpenAI:
        transport = openai.DefaultHttpxClient(verify=locked.tls, trust_env=False)
        return openai.OpenAI(base_url=f"{locked.url}/v1", api_key=key, http_client=transport)

    fields = {"model": locked.model_name, "prompt": "Hi", "max_tokens": 300, "seed": 1}
    with client(KEY) as good, client("wrong-0123456789") as bad:
        whole = good.completions.create(**fields, extra_body={"ignore_eos": True})
        chunks = good.completions.create(**fields, extra_body={"ignore_eos": True}, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text != ""
        with pytest.raises(openai.AuthenticationError, match="The API key is not valid"):
            bad.completions.create(**fields)
    assert locked.post("/detokenize", b'{"tokens": []}'.ljust(4 << 20)).ok() == {"prompt": ""}


def test_a_hang_up_over_tls_cancels(locked: GuardedDaemon) -> None:
    with contextlib.closing(locked.send("POST", "/v1/completions", ENDLESS)):
        wait_for(locked, running=1)
    wait_for(locked, running=0, kv_pages_used=0)


def test_the_port_speaks_only_current_tls(locked: GuardedDaemon) -> None:
    with locked.connect() as connection, contextlib.suppress(ConnectionResetError):
        connection.sendall(b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert not connection.recv(100).startswith(b"HTTP")
    for version, works in (("-tls1_1", False), ("-tls1_2", True), ("-tls1_3", True)):
        command = ["openssl", "s_client", version, "-cipher", "ALL:@SECLEVEL=0", f"{locked.host}:{locked.port}"]
        assert (subprocess.run(command, input=b"", capture_output=True, check=False).returncode == 0) == works


def test_an_unfinished_handshake_costs_no_processor_time(locked: GuardedDaemon) -> None:
    front = psutil.Process(locked.pid)
    with locked.connect() as silent, locked.connect() as halting:
        halting.sendall(b"\x16\x03\x01\x02\x00\x01")
        before = sum(front.cpu_times()[:2])
        time.sleep(0.5)
        assert sum(front.cpu_times()[:2]) - before < 0.05
        assert not select.select([silent, halting], [], [], 0)[0]


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        ("leaf.pem", "root.key", "does not belong to the first certificate"),
        ("leaf.key", "leaf.pem", "must hold certificates"),
        ("leaf.pem", "missing.key", "cannot open"),
        ("leaf.pem", None, "needs both"),
    ],
)
def test_a_bad_pair_stops_the_start(model: Path, files: Path, certificate: str, key: str | None, cause: str) -> None:
    settings = {"server.tls_cert": files / certificate, "server.tls_key": key and files / key}
    assert cause in Daemon(model, settings).refusal()


# Other origins. test_page.py has them in a browser.


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Content-Type": "application/x-www-form-urlencoded"}, None),
        ({"Host": "LOCALHOST:9000", "Origin": "http://localhost:9000"}, None),
        ({"Host": "[::1]:8000"}, None),
        ({"Host": "host.docker.internal:8000"}, None),
        ({"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}, None),
        ({"Origin": "https://other.test"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, "origin_not_allowed"),
        ({"Sec-Fetch-Site": "same-site"}, "origin_not_allowed"),
        ({"Referer": "https://other.test/", "Content-Type": "text/plain; application/json"}, "origin_not_allowed"),
        ({"Host": "rebound.test:8000", "Origin": "http://rebound.test:8000"}, "host_not_allowed"),
        ({"Host": "localhost.rebound.test"}, "host_not_allowed"),
        ({"Host": "127.0.0.1.rebound.test"}, "host_not_allowed"),
    ],
)
def test_origins(keyless: Daemon, locked: GuardedDaemon, headers: dict[str, str], code: str | None) -> None:
    reply = keyless.request("POST", "/v1/completions", SHORT, headers)
    assert (reply.status, reply.json().get("error", {}).get("code")) == (403 if code else 200, code)
    assert keyless.request("GET", "/health", headers=headers).status == 200
    assert locked.request("POST", "/v1/completions", SHORT, headers | bearer(KEY)).status == 200


def test_allow_anonymous_takes_any_name_but_no_other_origin(serve: Serve, model: Path) -> None:
    daemon = serve(model, {"server.allow_anonymous": "true"})
    assert daemon.request("POST", "/v1/completions", SHORT, {"Host": "gpu.test"}).status == 200
    assert daemon.request("POST", "/v1/completions", SHORT, {"Origin": "http://other.test"}).status == 403


PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


def shared_with(daemon: Daemon, origin: str, method: str = "POST") -> tuple[int, str | None]:
    body, headers = (SHORT, {}) if method == "POST" else (None, PREFLIGHT)
    reply = daemon.request(method, "/v1/completions", body, headers | {"Origin": origin})
    return reply.status, reply.headers.get("Access-Control-Allow-Origin")


def test_no_origin_is_allowed_by_default(keyless: Daemon, locked: GuardedDaemon) -> None:
    assert shared_with(keyless, "https://app.test", "OPTIONS") == (403, None)
    assert shared_with(locked, "https://app.test", "OPTIONS")[1] is None
    assert shared_with(locked, "https://app.test")[1] is None


def test_allowed_origins(serve: Serve, model: Path) -> None:
    daemon = serve(model, {"server.allowed_origins": '["HTTPS://App.test:443/", http://localhost:5173]'})
    for method in ("OPTIONS", "POST"):
        for origin in ("https://app.test", "http://localhost:5173"):
            assert shared_with(daemon, origin, method) == (200, origin)
        for origin in ("http://app.test", "https://app.test:444", "https://app.test.other.test", "null", "*"):
            assert shared_with(daemon, origin, method) == (403, None)
    listed = {"Origin": "https://app.test"}
    assert daemon.request("POST", "/v1/completions", SHORT, listed | {"Host": "rebound.test"}).status == 403
    refused = daemon.request("POST", "/v1/completions", {"top_p": 7}, listed)
    assert (refused.status, refused.headers["Access-Control-Allow-Origin"]) == (400, "https://app.test")
    assert daemon.request("GET", "/v1/models").headers["Vary"] == "Origin"


def test_every_origin_still_needs_a_key(model: Path, tmp_path: Path) -> None:
    settings = {"server.allowed_origins": "*"}
    assert "every web site" in Daemon(model, settings).refusal()
    with GuardedDaemon(model, settings | {"server.api_key_file": written(tmp_path / "keys", KEY)}, key=KEY) as daemon:
        wrong = {"Origin": "https://any.test"} | bearer("wrong")
        asked = daemon.request("OPTIONS", "/v1/completions", headers=wrong | PREFLIGHT)
        assert (asked.status, asked.body) == (200, b"")
        assert asked.headers["Access-Control-Allow-Headers"] == PREFLIGHT["Access-Control-Request-Headers"]
        refused = daemon.request("POST", "/v1/completions", SHORT, wrong | PREFLIGHT)
        assert (refused.status, refused.headers["Access-Control-Allow-Origin"]) == (401, "*")


@pytest.mark.parametrize("origin", ["app.test", "https://app.test/chat", "https://*.app.test", "null", "https://"])
def test_a_mistaken_origin_is_named(model: Path, origin: str) -> None:
    assert f'"{origin}" is no origin' in Daemon(model, {"server.allowed_origins": origin}).refusal()


def test_a_key_may_come_as_anthropic_sends_it(locked: GuardedDaemon) -> None:
    def status(headers: dict[str, str]) -> int:
        return locked.request("POST", "/v1/completions", SHORT, {"Authorization": ""} | headers).status

    assert status({"x-api-key": KEY}) == status({"X-Api-Key": KEY} | bearer("unused")) == 200
    assert status({"x-api-key": "unused"} | bearer(KEY)) == 200
    assert status({"x-api-key": "wrong"}) == status({}) == 401


# Time and room.


def test_idle_and_trickling_clients_are_dropped(keyless: Daemon) -> None:
    starts = {
        "silent": b"",
        "answered": encoded("/detokenize", {"tokens": []}),
        "headers": b"POST /tokenize HTTP/1.1\r\nX-Slow: ",
        "body": head("/tokenize", "Content-Length: 100000"),
    }
    began, seconds = time.monotonic(), {}
    with contextlib.ExitStack() as stack:
        clients = {name: stack.enter_context(keyless.connect()) for name in starts}
        for name, start in starts.items():
            clients[name].sendall(start)
        assert read_reply(clients["answered"]).status == 200
        while len(seconds) < len(starts) and time.monotonic() - began < 10 * TIMEOUT:
            for name in starts.keys() - seconds.keys():
                if select.select([clients[name]], [], [], TIMEOUT / 50)[0]:
                    seconds[name] = time.monotonic() - began
                elif name in ("headers", "body"):
                    clients[name].sendall(b"x")
    assert seconds.keys() == starts.keys()
    assert min(seconds.values()) > 0.9 * TIMEOUT


def test_a_steady_upload_and_a_wait_for_the_model_outlast_the_timeout(keyless: Daemon) -> None:
    piece, pieces = 256 << 10, 8
    body = json.dumps(SHORT).encode().ljust(piece * pieces)
    (rank,) = keyless.ranks()
    rank.suspend()
    try:
        with contextlib.closing(keyless.send("POST", "/v1/completions", SHORT)) as waiting, keyless.connect() as upload:
            upload.sendall(head("/v1/completions", f"Content-Length: {len(body)}"))
            for start in range(0, len(body), piece):
                time.sleep(1.5 * TIMEOUT / pieces)
                upload.sendall(body[start : start + piece])
            rank.resume()
            assert read_reply(upload).status == waiting.getresponse().status == 200
    finally:
        rank.resume()


def test_a_client_that_stops_reading_is_dropped_and_its_request_cancelled(keyless: Daemon) -> None:
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect((keyless.host, keyless.port))
        deaf.sendall(
            encoded("/v1/completions", ENDLESS | {"stream": True, "n": 16, "logprobs": 20, "max_tokens": 40_000})
        )
        wait_for(keyless, running=16)
        wait_for(keyless, running=0, kv_pages_used=0)
        assert keyless.status()["steps"] < 40_000


def test_a_slow_but_steady_reader_keeps_its_stream(serve: Serve, model: Path) -> None:
    """In one timeout it reads far less than a send buffer of the kernel's own choosing would hold."""
    daemon = serve(model, {"server.client_timeout_seconds": 3})
    with socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        slow.connect((daemon.host, daemon.port))
        body = json.dumps(ENDLESS | {"stream": True, "n": 16, "logprobs": 20, "max_tokens": 40_000}).encode()
        slow.sendall(head("/v1/completions", f"Content-Length: {len(body)}", "X-Request-Id: steady") + body)
        for _ in range(80):
            assert slow.recv(16384)
            time.sleep(0.06)
        assert "id=steady" not in daemon.log()
    daemon.wait_for_log("id=steady")


def test_a_full_server_with_nothing_to_do_accepts_again(serve: Serve, model: Path) -> None:
    """All that it holds close at one moment, and no other event follows."""
    daemon = serve(model, launcher=["prlimit", "--nofile=64"])
    front = psutil.Process(daemon.pid)
    daemon.wait_for_log("leaves room for 32 connections")
    with contextlib.ExitStack() as stack:
        front.suspend()
        stack.callback(front.resume)
        for _ in range(40):
            stack.enter_context(daemon.connect())
        late = stack.enter_context(daemon.connect())
        late.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        late.settimeout(30)
        front.resume()
        assert read_reply(late).status == 200


@pytest.mark.parametrize("hard_limit", [None, 1024])
def test_idle_connections_shut_nobody_out(model: Path, hard_limit: int | None) -> None:
    """The soft limit is 1,024. Where that can be raised all are kept, and otherwise the oldest make room."""
    count = 1500 if hard_limit else 10_000
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    try:
        daemon = Daemon(model, launcher=["prlimit", f"--nofile={hard_limit}"] if hard_limit else [])
    finally:
        allow_many_connections()
    with daemon, daemon.stream("/v1/completions", **ENDLESS) as stream, contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(daemon.connect())
        began = time.monotonic()
        assert daemon.get("/health").status == 200
        front = psutil.Process(daemon.pid)
        print(f"/health took {time.monotonic() - began:.3f} s; the front holds {front.memory_info().rss >> 20} MiB")
        assert daemon.complete(**SHORT)["choices"]
        wait_for(daemon, running=1)
        assert next(stream)["choices"]
        # What is left over is for ranks and files.
        assert front.num_fds() < hard_limit - 128 if hard_limit else front.num_fds() > count
        daemon.ranks()[0].kill()
        wait_for_incarnation(daemon, 2)
        assert daemon.complete(**SHORT)["choices"]
        (rank,) = daemon.ranks()
        assert rank.num_fds() < 64, "the new rank inherited connections"
