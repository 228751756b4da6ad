"""Streams that are read while their daemon's ranks are brought down, and compared afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tests.support.daemon import Daemon, Json, Stream, wait_until

# Enough for a request to be cleared of having caused the last fault.
PROOF_TOKENS = 4
RECOVERY_SECONDS = 120


def wait_for_generation(daemon: Daemon, generation: int, state: str = "ready") -> Json:
    def reached() -> Json | None:
        now = daemon.status()
        return now if now["generation"] >= generation and now["state"] == state else None

    found = wait_until(reached, f"generation {generation} to be {state}", RECOVERY_SECONDS)
    assert found
    return found


@dataclass
class Choice:
    """All that a client learns of one choice. `logprobs` begin with those of an echoed prompt."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    alternatives: list[Json | None] = field(default_factory=list)
    finish: str | None = None

    def add(self, piece: Json) -> None:
        assert not self.finish, "an event after the last"
        if piece.get("logprobs"):
            self.logprobs += piece["logprobs"]["token_logprobs"]
            self.alternatives += piece["logprobs"]["top_logprobs"]
        self.tokens += piece.get("token_ids") or []
        self.finish = piece["finish_reason"]


class Listener:
    """One streamed completion. Making it sends the request."""

    def __init__(self, daemon: Daemon, request: Json) -> None:
        self.request = {"return_token_ids": True, "stream_options": {"include_usage": True}, **request}
        self.stream: Stream = daemon.stream("/v1/completions", **self.request)
        self.choices = [Choice() for _ in range(request.get("n", 1))]
        self.usage: Json | None = None
        self.error: Json | None = None
        self.wanted = True

    def read(self) -> Listener:
        """To the end, or until it is no longer wanted."""
        with self.stream:
            for event in self.stream:
                self.error, self.usage = event.get("error"), event.get("usage")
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
        self.all = [Listener(daemon, request) for request in requests]
        self._pool = ThreadPoolExecutor(len(requests))
        self._readers = [self._pool.submit(listener.read) for listener in self.all]

    def __enter__(self) -> Listeners:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self.daemon.discard()
        else:
            self.expect_all_open()
        for listener in self.all:
            listener.wanted = False
        self._pool.shutdown()

    def expect_all_open(self) -> None:
        for listener, reader in zip(self.all, self._readers, strict=True):
            assert not reader.done(), f"a stream has ended: {reader.exception() or listener.error or 'too soon'}"

    def wait_for_tokens(self) -> None:
        """Until every choice has gone on. Some of what it gets may have been on its way already, hence the margin."""
        targets = [listener.fewest_tokens() + 2 * PROOF_TOKENS for listener in self.all]

        def reached() -> bool:
            self.expect_all_open()
            return all(listener.fewest_tokens() >= target for listener, target in zip(self.all, targets, strict=True))

        wait_until(reached, "every stream to go on", RECOVERY_SECONDS)

    def expect_the_undisturbed_answers(self, daemon: Daemon | None = None) -> None:
        """Bit for bit, as only the CPU promises. `daemon` answers, or else the streams' own."""
        judge = daemon or self.daemon
        before = judge.status()["generation"]

        def again(listener: Listener) -> Listener:
            longest = max(len(choice.tokens) for choice in listener.choices)
            length = max(longest, listener.request.get("min_tokens", 0))
            return Listener(judge, listener.request | {"max_tokens": length, "cache_salt": "undisturbed"}).read()

        with ThreadPoolExecutor(len(self.all)) as pool:
            repeats = list(pool.map(again, self.all))
        assert judge.status()["generation"] == before
        for listener, repeat in zip(self.all, repeats, strict=True):
            for got, expected in zip(listener.choices, repeat.choices, strict=True):
                assert got.tokens and got.tokens == expected.tokens[: len(got.tokens)]
                assert len(got.logprobs) >= len(got.tokens)
                assert got.logprobs == expected.logprobs[: len(got.logprobs)]
                assert got.alternatives == expected.alternatives[: len(got.alternatives)]
