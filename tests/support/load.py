"""Many streams at once, from one thread. While they run it only notes what arrived and when; parsing waits until the
end, so that the client is not what gets measured."""

from __future__ import annotations

import bisect
import itertools
import json
import resource
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tests.support.daemon import REQUEST_SECONDS, Daemon, Json

RECEIVE_BYTES = 1 << 16
WHOLE_REPLY_BYTES = 1 << 18


@dataclass
class RawReply:
    """One reply as it came off the socket."""

    started: float
    times: list[float] = field(default_factory=list)
    pieces: list[bytes] = field(default_factory=list)


@dataclass(frozen=True)
class Timeline:
    """One finished stream. Tokens that were read together share an arrival."""

    started: float
    arrivals: list[tuple[float, int]]  # when, and how many tokens
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int

    @property
    def first(self) -> float:
        return self.arrivals[0][0]

    @property
    def last(self) -> float:
        return self.arrivals[-1][0]


@dataclass(frozen=True)
class Load:
    streams: list[Timeline]
    seconds: float
    client_share: float  # of one core


def allow_many_connections() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def encode_request(daemon: Daemon, fields: Json) -> bytes:
    """A streamed completion that runs to its max_tokens and says which tokens each event holds."""
    always = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True, "ignore_eos": True}
    body = json.dumps({"model": daemon.model_name, **always, **fields}, separators=(",", ":")).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: {daemon.host}:{daemon.port}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def record_replies(
    daemon: Daemon,
    requests: Sequence[bytes],
    concurrency: int,
    once_sent: Callable[[], object] = lambda: None,
    delays: Sequence[float] = (),
) -> list[RawReply]:
    """As run_streams, for requests that are encoded already, and without parsing the replies."""
    started = time.perf_counter()
    due = [started + delay for delay in delays or [0] * len(requests)]
    replies: list[RawReply] = []
    open_streams: dict[int, tuple[socket.socket, RawReply]] = {}
    poller = select.epoll()

    def until_next() -> float | None:
        """None if the next request waits for a stream to end, or there is none."""
        may_send = len(open_streams) < concurrency and len(replies) < len(requests)
        return max(due[len(replies)] - time.perf_counter(), 0) if may_send else None

    try:
        while open_streams or len(replies) < len(requests):
            while (pause := until_next()) == 0:
                replies.append(RawReply(time.perf_counter()))
                connection = daemon.connect()
                open_streams[connection.fileno()] = connection, replies[-1]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(requests[len(replies) - 1])
                connection.setblocking(False)
                poller.register(connection, select.EPOLLIN)
                if len(replies) == len(requests):
                    once_sent()
            readable = poller.poll(pause or REQUEST_SECONDS)
            assert readable or pause, f"{len(open_streams)} streams were silent for {REQUEST_SECONDS:g} s"
            for descriptor, _ in readable:
                connection, reply = open_streams[descriptor]
                if piece := connection.recv(RECEIVE_BYTES):
                    reply.times.append(time.perf_counter())
                    reply.pieces.append(piece)
                else:
                    poller.unregister(connection)
                    open_streams.pop(descriptor)[0].close()
    finally:
        poller.close()
        for connection, _ in open_streams.values():
            connection.close()
    return replies


def _body_spans(raw: bytes) -> Iterator[tuple[int, int]]:
    """Where the body lies in an HTTP reply, without the framing of its chunks."""
    assert raw.startswith(b"HTTP/1.1 200"), f"the request failed: {raw[:2000]!r}"
    at = raw.index(b"\r\n\r\n") + 4
    if b"transfer-encoding: chunked" not in raw[:at].lower():
        yield at, len(raw)
        return
    while at < len(raw):
        start = raw.index(b"\r\n", at) + 2
        end = start + int(raw[at:start], 16)
        yield start, end
        at = end + 2


def _events(reply: RawReply) -> Iterator[tuple[float, bytes]]:
    """Each event's data, with the time at which its last byte was read."""
    raw = b"".join(reply.pieces)
    piece_ends = list(itertools.accumulate(map(len, reply.pieces)))
    pending = b""
    for start, end in _body_spans(raw):
        at = start - len(pending)
        *lines, pending = (pending + raw[start:end]).split(b"\n")
        for line in lines:
            at += len(line) + 1
            if line.startswith(b"data:"):
                yield reply.times[bisect.bisect_left(piece_ends, at)], line.removeprefix(b"data:").strip()


def _timeline(reply: RawReply, fields: Json) -> Timeline:
    """Fails unless the stream ended well and held as many tokens as were asked for."""
    events = list(_events(reply))
    assert events and events[-1][1] == b"[DONE]", f"the stream broke off: {events[-2:]}"
    arrivals: dict[float, int] = {}
    tokens, logprobs, usage = [], [], {}
    for when, data in events[:-1]:
        event = json.loads(data)
        assert "error" not in event, event
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            if new_tokens := choice.get("token_ids"):
                arrivals[when] = arrivals.get(when, 0) + len(new_tokens)
                tokens += new_tokens
            if choice.get("logprobs"):
                logprobs += choice["logprobs"]["token_logprobs"]
    counted = (usage.get("prompt_tokens"), usage.get("completion_tokens"), len(tokens))
    asked = (len(fields["prompt"]), fields["max_tokens"], fields["max_tokens"])
    assert counted == asked, f"prompt, completion and streamed tokens were {counted}, not {asked}"
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Timeline(reply.started, list(arrivals.items()), tokens, logprobs, cached_tokens)


def read_at_once(daemon: Daemon, fields: Json) -> bytes:
    """One streamed reply, unparsed. The kernel gathers it, so that many threads can do this without fighting for
    Python's lock at every token."""
    with daemon.connect() as connection:
        connection.sendall(encode_request(daemon, fields))
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(REQUEST_SECONDS), 0))
        return b"".join(iter(lambda: connection.recv(WHOLE_REPLY_BYTES, socket.MSG_WAITALL), b""))


def parse_events(raw: bytes) -> list[Json]:
    """Of a whole reply. Fails unless it ended well."""
    *events, last = (data for _, data in _events(RawReply(0, [0], [raw])))
    parsed = json.loads(b"[%s]" % b",".join(events))
    assert last == b"[DONE]" and not any("error" in event for event in parsed), f"the stream failed: {raw[-2000:]!r}"
    return parsed


def run_streams(
    daemon: Daemon,
    requests: Sequence[Json],
    concurrency: int,
    once_sent: Callable[[], object] = lambda: None,
    delays: Sequence[float] = (),
) -> Load:
    """Keeps up to `concurrency` requests open. Each has a `prompt` of token ids and `max_tokens`, and is
    sent no sooner than its seconds of `delays` after the start."""
    encoded = [encode_request(daemon, fields) for fields in requests]
    started, started_cpu = time.perf_counter(), time.thread_time()
    replies = record_replies(daemon, encoded, concurrency, once_sent, delays)
    seconds, cpu_seconds = time.perf_counter() - started, time.thread_time() - started_cpu
    streams = [_timeline(reply, fields) for reply, fields in zip(replies, requests, strict=True)]
    return Load(streams, seconds, cpu_seconds / seconds)
