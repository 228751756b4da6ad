"""Mixed requests from twice as many clients as the daemon admits, a fifth of them bad or abandoned, while an operator
reloads it and replaces its adapters. On the CPU an answer has the same bits in any batch, so each must equal the one
that the same request got alone. Then one greedy client that takes all it can, beside a polite one."""

from __future__ import annotations

import contextlib
import http.client
import itertools
import json
import random
import signal
import socket
import struct
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.fixtures.adapters import CONFIG_FILE, WEIGHTS_FILE, write_adapter
from tests.fixtures.checkpoints import Tensors, make_config, write_checkpoint
from tests.support.access import GuardedDaemon, bearer
from tests.support.daemon import LONG, REQUEST_SECONDS, Json, Reply, is_sanitized, wait_until
from tests.support.greedy import (
    GREEDY_KEY,
    MIB,
    POLITE_KEY,
    SCORED,
    Sender,
    answered,
    key_settings,
    peak_bytes,
    slow_to_refuse,
    status_of,
    steps_to_first_token,
    with_schema,
)

REQUESTS = 100_000 if LONG else 2000
DISTINCT_REQUESTS = 400 if LONG else 80
RUNNING, QUEUED = 16, 16
CLIENTS = 2 * (RUNNING + QUEUED)
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.05, 0.4
HEALTH_SECONDS = 10
FLAT_BYTES = 4 << 20
PAGE_TOKENS = 32

KEY = "sk-soak-0123456789abcdef"
MODEL = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 48}
ADAPTERS = ["configured", "replaced", "unloaded"]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
WORDS = ["the", "sky", "is", "blue", "because", "é", "\u4e00", "\n", "<|im_start|>", "12345"]
# A longer body is read by a worker thread.
INLINE_BODY_BYTES = 4096

Choices = dict[int, tuple[str, list[int], str]]  # text, tokens and finish reason


@dataclass(frozen=True)
class Case:
    path: str
    fields: Json
    answer: Choices


def random_request(rng: random.Random) -> tuple[str, Json]:
    text = " ".join(rng.choices(WORDS, k=rng.choice([1, 4, 12, 40])))
    fields = {"max_tokens": rng.choice([1, 3, 8, 40]), "n": rng.choice([1, 1, 1, 2, 3]), "seed": rng.randrange(1000)}
    fields |= {"model": rng.choice([None, None, *ADAPTERS]), "return_token_ids": True}
    fields |= rng.choice([{"temperature": 0}, {"top_p": 0.9}, {"top_k": 5, "presence_penalty": 1}, {"stop": ["e"]}])
    if rng.random() < 0.5:
        fields |= rng.choice([{}, {"logprobs": True, "top_logprobs": 3}])
        return CHAT, fields | {"messages": [{"role": "user", "content": text}]}
    fields |= rng.choice([{}, {"logprobs": 2}, {"logprobs": 0, "echo": True}])
    return COMPLETIONS, fields | {"prompt": rng.choice([text, [text, "Hi"], list(range(5, 5 + len(text)))])}


def choices_of(reply: Reply) -> Choices:
    """The same for a stream as for a whole reply."""
    assert reply.status == 200, reply.body
    if reply.headers.get_content_type() == "text/event-stream":
        *events, last = (line[len(b"data: ") :] for line in reply.body.split(b"\n") if line.startswith(b"data: "))
        assert last == b"[DONE]", last
    else:
        events = [reply.body]
    joined: Choices = defaultdict(lambda: ("", [], ""))
    for event in map(json.loads, events):
        assert "error" not in event, event
        for choice in event["choices"]:
            text, tokens, _ = joined[choice["index"]]
            text += choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
            joined[choice["index"]] = text, tokens + (choice.get("token_ids") or []), choice["finish_reason"]
    return dict(joined)


class Client:
    """Keeps its connection between requests, and tries again after a 429."""

    def __init__(self, daemon: GuardedDaemon, cases: list[Case]) -> None:
        self.daemon, self.cases = daemon, cases
        self.connection = http.client.HTTPConnection(daemon.host, daemon.port, timeout=REQUEST_SECONDS)
        self.counts: Counter[str] = Counter()

    def begin(self, path: str, body: bytes, key: str = KEY) -> http.client.HTTPResponse:
        pause = FIRST_RETRY_SECONDS
        while True:
            self.connection.request("POST", path, body, bearer(key))
            response = self.connection.getresponse()
            if response.status != 429:
                return response
            assert json.load(response)["error"]["code"] == "queue_full"
            self.counts["retries"] += 1
            time.sleep(pause)
            pause = min(2 * pause, LAST_RETRY_SECONDS)

    def post(self, path: str, body: bytes, key: str = KEY) -> Reply:
        response = self.begin(path, body, key)
        return Reply(response.status, response.headers, response.read())

    def ask_badly(self, rng: random.Random, case: Case, fields: Json) -> None:
        def changed(**changes: object) -> bytes:
            return json.dumps(fields | changes).encode()

        status, request = rng.choice(
            [
                (400, lambda: self.post(case.path, changed()[:-3])),
                (400, lambda: self.post(case.path, b"[" * 5000)),
                (400, lambda: self.post(case.path, changed(top_p=7))),
                (400, lambda: self.post(case.path, changed(max_tokens=1 << 20))),
                (400, lambda: self.post(case.path, changed(messages=[{"role": 5}], prompt=[1 << 30]))),
                (400, lambda: self.post(case.path, changed(model="damaged"))),
                (401, lambda: self.post(case.path, changed(), key="wrong")),
                (404, lambda: self.post(case.path, changed(model=f"missing-{rng.random()}"))),
                (404, lambda: self.post("/v1/%ff", changed())),
            ]
        )
        assert request().error(status)["message"]

    def abandon(self, rng: random.Random, case: Case, fields: Json) -> None:
        """Hangs up within the body, at its end, or after the first event, by a close or a reset."""
        moment = rng.choice(["upload", "sent", "streaming"])
        fields = fields | {"max_tokens": 200, "ignore_eos": True, "stop": None}
        body = json.dumps(fields | ({"stream": True} if moment == "streaming" else {})).encode()
        if moment == "streaming":
            response = self.begin(case.path, body)
            assert response.status == 200, response.read()
            assert any(line.startswith(b"data: ") for line in response)
        else:
            sent = body[: len(body) // 2] if moment == "upload" else body
            self.connection.request("POST", case.path, sent, bearer(KEY) | {"Content-Length": str(len(body))})
        self.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", rng.randrange(2), 0))
        self.connection.close()

    def run(self, numbers: Iterator[int]) -> Counter[str]:
        with contextlib.closing(self.connection):
            for number in numbers:
                rng = random.Random(number)
                case = rng.choice(self.cases)
                fields = case.fields | {"stream": rng.random() < 0.5, "cache_salt": rng.choice([None, str(number)])}
                fields["user"] = "x" * rng.choice([1, 1, INLINE_BODY_BYTES])
                kind = {0: "bad", 5: "abandoned"}.get(number % 10, "good")
                if kind == "good":
                    assert choices_of(self.post(case.path, json.dumps(fields).encode())) == case.answer, fields
                else:
                    (self.ask_badly if kind == "bad" else self.abandon)(rng, case, fields)
                self.counts[kind] += 1
        return self.counts


def watch_health(daemon: GuardedDaemon, over: threading.Event) -> list[float]:
    seconds: list[float] = []
    while not (seconds and over.wait(0.05)):
        began = time.monotonic()
        daemon.get("/health").ok()
        seconds.append(time.monotonic() - began)
    return seconds


def operate(daemon: GuardedDaemon, over: threading.Event) -> None:
    """None of this changes an answer: the files stay the same, and an unloaded adapter comes back on its next use."""
    replacement = {"lora_name": "replaced", "lora_path": "replaced", "load_inplace": True}
    while not over.wait(0.2):
        daemon.process.send_signal(signal.SIGHUP)
        assert daemon.post("/v1/load_lora_adapter", replacement).status == 200
        assert daemon.post("/v1/unload_lora_adapter", {"lora_name": "unloaded"}).status in (200, 404)
        assert daemon.get("/metrics").status == 200


def outgrow_the_cache(daemon: GuardedDaemon) -> None:
    """The other requests run out of pages only by chance, a few times in a thousand."""
    body = {
        "prompt": [5],
        "n": 4,
        "max_tokens": daemon.status()["kv_pages_total"] * PAGE_TOKENS // 3,
        "ignore_eos": True,
    }
    client = Client(daemon, [])
    with contextlib.closing(client.connection):
        usage = client.post(COMPLETIONS, json.dumps(body).encode()).ok()["usage"]
    assert usage["completion_tokens"] == body["n"] * body["max_tokens"]


def soak(daemon: GuardedDaemon, cases: list[Case], numbers: range) -> tuple[Counter[str], list[float]]:
    """Gives what the clients counted, and how long each /health took."""
    over, unsent = threading.Event(), iter(numbers)
    with ThreadPoolExecutor(CLIENTS + 3) as pool:
        health, operator = pool.submit(watch_health, daemon, over), pool.submit(operate, daemon, over)
        glutton = pool.submit(outgrow_the_cache, daemon)
        try:
            counts = sum(pool.map(lambda _: Client(daemon, cases).run(unsent), range(CLIENTS)), Counter())
        finally:
            over.set()
        operator.result()
        glutton.result()
        return counts, health.result()


def write_dora(folder: Path) -> None:
    """Loading such an adapter starts threads of its own."""

    def add_magnitudes(tensors: Tensors) -> None:
        for name in [name for name in tensors if name.endswith("lora_B.weight")]:
            tensors[name.replace("lora_B.weight", "lora_magnitude_vector")] = np.ones(len(tensors[name]), np.float32)

    config = write_adapter(folder, make_config("llama", MODEL), seed=len(ADAPTERS), edit=add_magnitudes) / CONFIG_FILE
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))


@pytest.fixture
def crowded(tmp_path: Path) -> Iterator[GuardedDaemon]:
    """Its KV cache is too small for all that may run at once."""
    model = write_checkpoint(tmp_path / "model", "llama", MODEL | {"max_position_embeddings": 100_000})
    folder = tmp_path / "adapters"
    for seed, name in enumerate([*ADAPTERS, "damaged"]):
        write_adapter(folder / name, make_config("llama", MODEL), seed=seed)
    write_dora(folder / "replaced")
    (folder / "damaged" / WEIGHTS_FILE).write_bytes(b"cut short")
    (tmp_path / "keys").write_text(KEY)
    settings = {"scheduler.max_sequences": RUNNING, "server.max_queue": QUEUED, "scheduler.kv_cache_mb": 1}
    settings |= {"lora.directory": folder, "adapter.configured.path": folder / "configured"}
    settings |= {"server.api_key_file": tmp_path / "keys", "log.directory": tmp_path / "logs"}
    settings |= {"server.admin_key_file": tmp_path / "keys"}
    with GuardedDaemon(model, settings, key=KEY) as daemon:
        yield daemon


def is_idle(status: Json) -> bool:
    held = [status[name] for name in ("running", "waiting", "kv_pages_used", "adapter_reads_pending")]
    return not any(itertools.chain(held, (adapter["requests"] for adapter in status["adapters"])))


@pytest.mark.timeout(3600 if LONG else 300)
def test_mixed_requests_at_twice_the_capacity(crowded: GuardedDaemon) -> None:
    rng = random.Random(0)
    requests = [random_request(rng) for _ in range(DISTINCT_REQUESTS)]
    cases = [Case(path, fields, choices_of(crowded.post(path, fields))) for path, fields in requests]
    processes = [psutil.Process(crowded.pid), *crowded.ranks()]
    descriptors = processes[0].num_fds()

    def resident_when_idle() -> list[int]:
        wait_until(lambda: is_idle(crowded.status()), "every request, page and adapter to be released")
        wait_until(lambda: processes[0].num_fds() <= descriptors, "every connection to close")
        # This needs every page of the cache at once.
        whole_cache = crowded.get("/v1/models").ok()["data"][0]["max_model_len"]
        assert crowded.complete([7] * (whole_cache - 1), max_tokens=1)["usage"]["total_tokens"] == whole_cache
        return [process.memory_info().rss for process in processes]

    began = time.monotonic()
    counts, health = soak(crowded, cases, range(REQUESTS // 10))
    early = resident_when_idle()
    later_counts, later_health = soak(crowded, cases, range(REQUESTS // 10, REQUESTS))
    growth = [after - before for before, after in zip(early, resident_when_idle(), strict=True)]
    counts, health, status = counts + later_counts, sorted(health + later_health), crowded.status()
    print(f"{dict(counts)} in {time.monotonic() - began:.0f} s, with {status['preemptions']} preemptions")
    print(f"{len(health)} times /health: median {health[len(health) // 2]:.3f} s, worst {health[-1]:.3f} s")
    print(f"after the first tenth, the front and the rank grew by {growth} bytes")

    assert (counts["good"], counts["bad"], counts["abandoned"]) == (0.8 * REQUESTS, 0.1 * REQUESTS, 0.1 * REQUESTS)
    assert counts["retries"] > 0, "the queue was never full"
    assert status["preemptions"] > 0, "the cache was never full"
    assert status["generation"] == 1
    assert health[-1] < HEALTH_SECONDS
    # The sanitizers hold freed memory back, and look for leaks themselves at the exit.
    assert is_sanitized() or max(growth) < FLAT_BYTES
    # The log also knows what became of the abandoned ones.
    crowded.stop()
    posts = [line for line in crowded.log().splitlines() if "route=/v1/" in line]
    assert len(posts) > counts["good"]
    assert not [line for line in posts if "outcome=failed" in line]


POLITE_REQUESTS = 600 if LONG else 15
# From before a polite request is sent until after its first token is read: the median, and the worst.
USUAL_STEPS, MOST_STEPS = 12, 128
# What the front may grow by: open requests, bodies, and 96 MiB for these 200 connections and for parsing.
# Generated tokens have a limit of their own, which these few do not approach.
FRONT_BYTES = (256 + 128 + 96) * MIB
CONFIGURED_ADAPTERS = 1000 if LONG else 50


class Glutton(Sender):
    """Holds on to everything that it is given, and asks again for whatever it has lost."""

    def __init__(self, daemon: GuardedDaemon) -> None:
        super().__init__(daemon, GREEDY_KEY)
        self.replies: list[socket.socket] = []
        self.uploads: list[socket.socket] = []
        self.schemas: list[socket.socket] = []
        self.counts: Counter[str] = Counter()

    def generate(self, kind: str, body: Json) -> bool:
        connection = self.send(body | {"stream": True, "priority": -(2**63)})
        status = status_of(connection)
        assert status in (200, 429)
        self.counts[kind if status == 200 else f"{kind} refused"] += 1
        self.replies.append(connection) if status == 200 else connection.close()
        return status == 200

    def read_slowly(self) -> None:
        for connection in answered(self.replies):
            with contextlib.suppress(ConnectionError):
                connection.recv(1024)

    def take_all(self) -> None:
        for upload in self.uploads:
            upload.close()
        for _ in range(5):
            self.generate("scored", SCORED)
        endless = {"max_tokens": 2000, "ignore_eos": True}
        self.generate("long", {"prompt": [6] * (20_000 if LONG else 4000), "max_tokens": 1})
        self.generate("prompts", endless | {"prompt": [[5 + i % 500] for i in range(1500)]})
        while self.generate("queued", endless | {"prompt": [5], "n": 128}):
            pass
        for refused in answered(self.schemas):
            self.counts["schemas refused"] += 1
            self.schemas.remove(refused)
            refused.close()
        self.schemas += [self.send(slow_to_refuse(number)) for number in range(100 - len(self.schemas))]
        self.uploads = []
        for _ in range(4):
            # The polite client's body may hold the last room, and a refused upload is cut off.
            with contextlib.suppress(ConnectionError):
                self.uploads.append(self.stall_upload(32 * MIB))
        self.daemon.process.send_signal(signal.SIGHUP)

    def run(self, has_all: threading.Event, over: threading.Event) -> None:
        try:
            while not over.is_set():
                self.take_all()
                has_all.set()
                for _ in range(30):
                    self.read_slowly()
                    over.wait(0.1)
        finally:
            has_all.set()


@pytest.mark.timeout(3600 if LONG else 300)
def test_a_polite_client_beside_a_greedy_one(tmp_path: Path) -> None:
    shape = MODEL | {"max_position_embeddings": 32_768}
    model = write_checkpoint(tmp_path / "model", "llama", shape)
    adapter = write_adapter(tmp_path / "adapter", make_config("llama", shape))
    settings = key_settings(tmp_path) | {"scheduler.max_sequences": 32, "server.max_queue": 8192}
    settings |= {"scheduler.max_batch_tokens": 256}
    settings |= {f"adapter.a{number}.path": adapter for number in range(CONFIGURED_ADAPTERS)}
    short = {"prompt": [5, 6, 7], "max_tokens": 4, "seed": 1, "logprobs": 1}
    kinds = [short, short | {"model": "a0"}, short | {"n": 4}, with_schema({"type": "integer"}) | {"seed": 1}]
    kinds += [short | {"user": "x" * 50_000}]
    has_all, over = threading.Event(), threading.Event()
    with GuardedDaemon(model, settings, key=POLITE_KEY) as daemon:
        polite = Sender(daemon, POLITE_KEY)
        alone = [polite.ask(body).ok()["choices"] for body in kinds]
        idle_bytes = psutil.Process(daemon.pid).memory_info().rss
        with Glutton(daemon) as greedy, ThreadPoolExecutor(1) as pool:
            gluttony, waits = pool.submit(greedy.run, has_all, over), []
            try:
                has_all.wait()
                for body, answer in itertools.islice(itertools.cycle(zip(kinds, alone, strict=True)), POLITE_REQUESTS):
                    waits.append(steps_to_first_token(polite, body))
                    assert polite.ask(body | {"user": "x" * (len(waits) % 3 * 4 * MIB)}).ok()["choices"] == answer
            finally:
                over.set()
            gluttony.result()
        growth = peak_bytes(daemon.pid) - idle_bytes
        waits.sort()
        print(f"the greedy client: {dict(greedy.counts)}")
        print(f"the front grew by at most {growth // MIB} MiB")
        print(f"steps to the polite one's first token: median {waits[len(waits) // 2]}, worst {waits[-1]}")
        assert greedy.counts["scored refused"] and greedy.counts["queued refused"], "the limits were never reached"
        assert waits[len(waits) // 2] <= USUAL_STEPS and waits[-1] <= MOST_STEPS
        assert is_sanitized() or growth < FRONT_BYTES
        wait_until(lambda: is_idle(daemon.status()), "every request, page and adapter to be released")
