"""Giving a daemon new weights, and holding a request open meanwhile."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from tests.support.daemon import Daemon, Json, Reply, wait_until
from tests.support.faults import paused
from tests.support.oracle import Answer

UPDATE = "/update_weights_from_disk"
PROMPT = tuple(range(10, 80))  # two whole pages of the prefix cache
GREEDY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}


def update(daemon: Daemon, folder: object, **fields: object) -> str:
    """Gives the new fingerprint."""
    reply = daemon.post(UPDATE, {"model_path": str(folder), **fields}).ok()
    assert reply["success"] is True
    return reply["system_fingerprint"]


def served_fingerprint(daemon: Daemon) -> str:
    return "fp_" + daemon.get("/v1/models").ok()["data"][0]["content_hash"][:12]


def answers_of(reply: Json) -> list[Answer]:
    """Of a completion that was asked for with GREEDY."""
    return [
        Answer(PROMPT, tuple(choice["token_ids"]), tuple(choice["logprobs"]["token_logprobs"]))
        for choice in reply["choices"]
    ]


def sample(daemon: Daemon, **fields: object) -> Json:
    return daemon.post("/v1/completions", {"max_tokens": 8, **GREEDY, **fields}).ok()


def begin(daemon: Daemon, path: str, body: object = None) -> Callable[[], Reply]:
    """Posts now, and gives a function that waits for the reply."""
    connection = daemon.send("POST", path, body)

    def finish() -> Reply:
        with contextlib.closing(connection):
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    return finish


@contextlib.contextmanager
def held_open(daemon: Daemon) -> Iterator[list[Json]]:
    """A stream of 8 tokens, whose ranks stand still during the block. Afterwards the list has its events."""
    events: list[Json] = []
    with paused(daemon) as pause, daemon.stream("/v1/completions", max_tokens=8, **GREEDY) as stream:
        yield events
        pause.close()
        events += stream


def wait_for_log_count(daemon: Daemon, text: str, count: int) -> None:
    wait_until(lambda: daemon.log().count(text) >= count, f"the log to say {text!r} {count} times")
