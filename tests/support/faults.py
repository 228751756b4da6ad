"""Streams that are read while their daemon's ranks are brought down, and compared afterwards."""

from __future__ import annotations

import contextlib
import operator
import os
import signal
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest

from tests.bench import mps
from tests.support.daemon import Daemon, Json, Stream, wait_until

# Enough for a request to be cleared of having caused the last fault.
PROOF_TOKENS = 4
RECOVERY_SECONDS = 120


def kill(daemon: Daemon, rank: int = 0) -> int:
    """Returns the number of the incarnation that is to follow, which /status calls `generation`."""
    if daemon.backend == "cuda" and mps.may_be_running():
        pytest.skip("NOT TESTED: no rank may be killed under MPS")
    now = daemon.status()
    os.kill(now["ranks"][rank]["pid"], signal.SIGKILL)
    return now["generation"] + 1


def wait_for_incarnation(daemon: Daemon, incarnation: int, state: str = "ready") -> Json:
    def reached() -> Json | None:
        now = daemon.status()
        return now if now["generation"] >= incarnation and now["state"] == state else None

    found = wait_until(reached, f"generation {incarnation} to be {state}", RECOVERY_SECONDS)
    assert found
    return found


def paused(daemon: Daemon) -> contextlib.ExitStack:
    """Stops the ranks until the result is closed. A GPU's go on, since to stop one under MPS can wedge it."""
    stack = contextlib.ExitStack()
    for rank in daemon.ranks() if daemon.backend == "cpu" else ():
        rank.suspend()
        stack.callback(rank.resume)
    return stack


@dataclass
class Choice:
    """All that a client learns of one choice. `logprobs` begin with those of an echoed prompt."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    alternatives: list[Json | None] = field(default_factory=list)
    text: str = ""
    finish: str | None = None

    def add(self, piece: Json) -> None:
        assert not self.finish, "an event after the last"
        if piece.get("logprobs"):
            self.logprobs += piece["logprobs"]["token_logprobs"]
            self.alternatives += piece["logprobs"]["top_logprobs"]
        self.tokens += piece.get("token_ids") or []
        self.text += piece["text"]
        self.finish = piece["finish_reason"]


class Listener:
    """One streamed completion. Making it sends the request."""

    def __init__(self, daemon: Daemon, request: Json) -> None:
        self.request = {"return_token_ids": True, "stream_options": {"include_usage": True}, **request}
        self.stream: Stream = daemon.stream("/v1/completions", **self.request)
        self.choices = [Choice() for _ in range(request.get("n", 1))]
        self.usage: Json | None = None
        self.error: Json | None = None
        self.fingerprints: set[str] = set()
        self.wanted = True

    def read(self) -> Listener:
        """To the end, or until it is no longer wanted."""
        with self.stream:
            for event in self.stream:
                self.error, self.usage = event.get("error"), event.get("usage")
                if not self.error:
                    self.fingerprints.add(event["system_fingerprint"])
                for piece in event.get("choices", []):
                    self.choices[piece["index"]].add(piece)
                if not self.wanted:
                    break
        return self

    def fewest_tokens(self) -> int:
        return min(len(choice.tokens) for choice in self.choices)


class Listeners:
    """Streams that stay open throughout a block, each read by a thread. Leaving it hangs up."""

    def __init__(self, daemon: Daemon, requests: Sequence[Json]) -> None:
        self.daemon = daemon
        self._made_before = daemon.status()["generated_tokens"]
        self.all = [Listener(daemon, request) for request in requests]
        self._pool = ThreadPoolExecutor(len(requests))
        self._readers = [self._pool.submit(listener.read) for listener in self.all]

    def __enter__(self) -> Listeners:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self.daemon.discard()
        for listener in self.all:
            listener.wanted = False
        self._pool.shutdown()
        assert failure or not any(reader.result().error for reader in self._readers)

    def expect_all_open(self) -> None:
        for listener, reader in zip(self.all, self._readers, strict=True):
            assert not reader.done(), f"a stream has ended: {reader.exception() or listener.error or 'too soon'}"

    def wait_for_tokens(self) -> None:
        """Until the clients have read as many tokens as were made so far, and every choice has then gone on."""
        choices = [choice for listener in self.all for choice in listener.choices]

        def counts() -> list[int]:
            self.expect_all_open()
            return [len(choice.tokens) for choice in choices]

        made = self.daemon.status()["generated_tokens"] - self._made_before
        wait_until(lambda: sum(counts()) >= made, "the clients to catch up", RECOVERY_SECONDS)
        targets = [count + PROOF_TOKENS for count in counts()]
        wait_until(lambda: all(map(operator.ge, counts(), targets)), "every stream to go on", RECOVERY_SECONDS)


def expect_undisturbed(judge: Daemon, listeners: Sequence[Listener]) -> None:
    """Each has got what `judge` answers without a fault: bit for bit, as only the CPU promises."""
    incarnation = judge.status()["generation"]

    def again(listener: Listener) -> Listener:
        length = max(len(choice.tokens) for choice in listener.choices)
        shorter = {} if listener.stream.done else {"max_tokens": length}
        return Listener(judge, listener.request | shorter | {"cache_salt": "undisturbed"}).read()

    with ThreadPoolExecutor(len(listeners)) as pool:
        repeats = list(pool.map(again, listeners))
    assert judge.status()["generation"] == incarnation
    for listener, repeat in zip(listeners, repeats, strict=True):
        assert not listener.error
        assert not listener.stream.done or listener.choices == repeat.choices
        for got, expected in zip(listener.choices, repeat.choices, strict=True):
            assert got.tokens and got.tokens == expected.tokens[: len(got.tokens)]
            assert len(got.logprobs) >= len(got.tokens)
            assert got.logprobs == expected.logprobs[: len(got.logprobs)]
            assert got.alternatives == expected.alternatives[: len(got.alternatives)]
