"""Certificates, and a daemon whose client side speaks TLS and carries a key."""

from __future__ import annotations

import http.client
import json
import ssl
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tests.support.daemon import REQUEST_SECONDS, Daemon, Settings


def write_certificate(folder: Path, name: str, issuer: str | None = None) -> dict[str, Path]:
    """Writes NAME.pem and NAME.key for 127.0.0.1, and gives the settings that serve them."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    command: list[Any] = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    command += ["-addext", "keyUsage=digitalSignature,keyCertSign"]
    if issuer:
        command += ["-CA", folder / f"{issuer}.pem", "-CAkey", folder / f"{issuer}.key"]
    subprocess.run(command, check=True, capture_output=True)
    return {"server.tls_cert": certificate, "server.tls_key": key}


def bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


class GuardedDaemon(Daemon):
    """`key` goes with each request that has no headers of its own. With `authority`, requests use TLS and trust it."""

    def __init__(
        self, model: Path, settings: Settings, *, key: str = "", authority: Path | None = None, **options: Any
    ) -> None:
        super().__init__(model, settings, **options)
        self.key = key
        self.tls = ssl.create_default_context(cafile=authority) if authority else None

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.host}:{self.port}"

    def send(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> http.client.HTTPConnection:
        headers = bearer(self.key) if headers is None else headers
        if not self.tls:
            return super().send(method, path, body, headers)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPSConnection(self.host, self.port, timeout=REQUEST_SECONDS, context=self.tls)
        connection.request(method, path, data, {"Content-Type": "application/json", **headers})
        return connection
