"""The calling side of the rendezvous's handshake, written from docs/processes.md and proto/message.h."""

from __future__ import annotations

import hashlib
import hmac
import os
import re
import socket
import struct

from tests.support.daemon import ROOT, Daemon, wait_until

CHALLENGE, PROOF, HELLO, WELCOME, REFUSAL = range(5)
PROTOCOL_VERSION = int(re.findall(r"PROTOCOL_VERSION = (\d+)", (ROOT / "proto/message.h").read_text())[0])


def frame(kind: int, fields: bytes = b"") -> bytes:
    return struct.pack("<IB", 1 + len(fields), kind) + fields


def hello(
    version: int = PROTOCOL_VERSION,
    incarnation: int = 1,
    rank: int = 1,
    world: int = 2,
    cuda: bool = True,
    nccl: int = 22809,
    shared_config: bytes = b"",
) -> bytes:
    """A node's if it has shared_config, and otherwise a rank's. Its fingerprint is that of no checkpoint."""
    fields = struct.pack("<IIii?i", version, incarnation, rank, world, cuda, nccl) + b"\xab" * 32
    fields += struct.pack("<BI", bool(shared_config), len(shared_config)) + shared_config
    return frame(HELLO, fields + struct.pack("<I", 0))  # the first replica


class Caller:
    def __init__(self, daemon: Daemon) -> None:
        found = wait_until(
            lambda: re.search(r"(?:rendezvous is|node at) 127\.0\.0\.1:(\d+)", daemon.log()), "the rendezvous"
        )
        self.socket = socket.create_connection(("127.0.0.1", int(found[1])), 30)

    def receive(self) -> tuple[int, bytes]:
        (length,) = struct.unpack("<I", self.socket.recv(4, socket.MSG_WAITALL))
        body = b""
        while len(body) < length:
            piece = self.socket.recv(length - len(body))
            assert piece, "the connection closed inside a message"
            body += piece
        return body[0], body[1:]

    def prove(self, secret: str) -> None:
        kind, theirs = self.receive()
        assert kind == CHALLENGE
        self._key, self._nonces = hashlib.sha256(secret.encode()).digest(), theirs + os.urandom(32)
        self.socket.sendall(frame(PROOF, self._nonces[32:] + hmac.digest(self._key, b"C" + self._nonces, "sha256")))

    def expect_proof(self) -> None:
        assert self.receive() == (PROOF, self._nonces[:32] + hmac.digest(self._key, b"L" + self._nonces, "sha256"))

    def refusal(self) -> str:
        kind, fields = self.receive()
        assert kind == REFUSAL
        self.expect_to_be_dropped()
        return fields[4:].decode()

    def expect_to_be_dropped(self) -> None:
        with self.socket:
            try:
                while self.socket.recv(4096):
                    pass
            except ConnectionResetError:
                pass
