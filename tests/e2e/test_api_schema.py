"""proto/openapi.yaml against the daemon: real replies fit it, and it states the real bounds of each field."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config
from tests.fixtures.embedders import write_like_e5
from tests.support.daemon import ROOT, Daemon, Json

SPEC = yaml.safe_load((ROOT / "proto/openapi.yaml").read_text(encoding="utf-8"))
SCHEMAS = SPEC["components"]["schemas"]
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
COMPLETION = {"prompt": "Hi", "max_tokens": 3}
EXTRAS = {"n": 2, "return_token_ids": True, "stream_options": {"include_usage": True}, "seed": 1}
EXCHANGES = [
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", CHAT | EXTRAS | {"logprobs": True, "top_logprobs": 2}),
    ("/v1/completions", COMPLETION | {"stop_token_ids": [9], "logit_bias": {"9": 100}}),
    ("/v1/completions", COMPLETION | EXTRAS | {"prompt": ["Hi", [5]], "logprobs": 2, "echo": True}),
    ("/v1/chat/completions", CHAT | {"prompt_logprobs": 0, "structured_outputs": {"choice": ["a"]}}),
    ("/v1/completions", COMPLETION | {"prompt_logprobs": 0, "bad_words": ["a"], "truncate_prompt_tokens": 2}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}),
    ("/v1/responses/input_tokens", {"input": "Hi"}),
    ("/v1/messages", CHAT),
    ("/v1/messages/count_tokens", {"messages": CHAT["messages"]}),
    ("/tokenize", {"prompt": "Hi", "return_token_strs": True}),
    ("/tokenize", {"messages": CHAT["messages"]}),
    ("/detokenize", {"tokens": [5, 6]}),
    *((path, None) for path in ("/v1/models", "/v1/models/{model}", "/tokenizer_info", "/health", "/live", "/status")),
    *((path, None) for path in ("/is_sleeping", "/version")),
]
STORED = "/v1/responses/{id}"
ORDERS = {
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "folder", "load_inplace": True},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
}

UPDATE = "/update_weights_from_disk"
WITHOUT_BODY = ("/reset_prefix_cache", "/sleep", "/wake_up")


def check(value: object, described: Json, media_type: str = "application/json") -> None:
    if "$ref" in described:
        described = SPEC["components"]["responses"][described["$ref"].rpartition("/")[2]]
    schema = described["content"][media_type]["schema"] | {"components": SPEC["components"]}
    Draft202012Validator(schema).validate(value)


def test_every_route_is_described_and_tried() -> None:
    table = (ROOT / "daemon/front/routes.c").read_text(encoding="utf-8")
    routes = set(re.findall(r'"(/[\w/]+)"', table))
    assert routes == {re.sub(r"\{\w+\}$", "", path) for path in SPEC["paths"]} - {"/"}
    tried = {*dict(EXCHANGES), *ORDERS, *WITHOUT_BODY, STORED, UPDATE, "/v1/embeddings", "/metrics", "/"}
    assert set(SPEC["paths"]) == tried
    for schema in SCHEMAS.values():
        Draft202012Validator.check_schema(schema)


@pytest.mark.parametrize(("path", "body"), EXCHANGES)
def test_replies_fit(daemon: Daemon, path: str, body: Json | None) -> None:
    ((method, operation),) = SPEC["paths"][path].items()
    success = operation["responses"]["200"]
    check(daemon.request(method.upper(), path.format(model=daemon.model_name), body).ok(), success)
    if body:
        check(body, operation["requestBody"])
        refusal = daemon.post(path, {})
        assert refusal.status == 400
        check(refusal.json(), operation["responses"]["default"])
    if "text/event-stream" in success.get("content", {}):
        chunks = list(daemon.stream(path, **body))
        assert chunks
        for chunk in chunks:
            check(chunk, success, "text/event-stream")


def test_replies_about_a_stored_response_fit(daemon: Daemon) -> None:
    made = daemon.post("/v1/responses", {"input": "Hi", "max_output_tokens": 16}).ok()
    for method, operation in SPEC["paths"][STORED].items():
        check(daemon.request(method.upper(), STORED.format(id=made["id"])).ok(), operation["responses"]["200"])


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_embeddings_fit(serve: Callable[..., Daemon], tmp_path: Path, encoding: str) -> None:
    operation, body = SPEC["paths"]["/v1/embeddings"]["post"], {"input": ["Hi", "Ho"], "encoding_format": encoding}
    check(body, operation["requestBody"])
    check(serve(write_like_e5(tmp_path)).post("/v1/embeddings", body).ok(), operation["responses"]["200"])


def test_replies_about_adapters_fit(serve: Callable[..., Daemon], tiny_model: Path, tmp_path: Path) -> None:
    write_adapter(tmp_path / "folder", make_config())
    daemon = serve(tiny_model, {"lora.directory": tmp_path})
    for path, body in ORDERS.items():
        operation = SPEC["paths"][path]["post"]
        check(body, operation["requestBody"])
        check(daemon.post(path, body).body.decode(), operation["responses"]["200"], "text/plain")
        check({"error": daemon.post(path, {}).error(400)}, operation["responses"]["default"])
        for page in ("/v1/models", "/status"):
            check(daemon.get(page).ok(), SPEC["paths"][page]["get"]["responses"]["200"])


def test_replies_about_weights_and_sleep_fit(serve: Callable[..., Daemon], tiny_model: Path) -> None:
    daemon = serve(tiny_model, {"model.update_directory": tiny_model})
    operation, body = SPEC["paths"][UPDATE]["post"], {"model_path": "."}
    check(body, operation["requestBody"])
    check(daemon.post(UPDATE, body).ok(), operation["responses"]["200"])
    check(daemon.post(UPDATE, {}).json(), operation["responses"]["default"])
    for path in WITHOUT_BODY:
        reply = daemon.post(path, None)
        assert (reply.status, reply.body) == (200, b"")
        check(daemon.get("/status").ok(), SPEC["paths"]["/status"]["get"]["responses"]["200"])


@pytest.mark.parametrize(
    ("path", "name", "body"),
    [
        ("/v1/chat/completions", "ChatRequest", CHAT | {"logprobs": True}),
        ("/v1/completions", "CompletionRequest", COMPLETION),
    ],
)
def test_each_field_has_its_stated_type_and_bounds(daemon: Daemon, path: str, name: str, body: Json) -> None:
    for field, schema in (SCHEMAS["GenerationFields"]["properties"] | SCHEMAS[name]["properties"]).items():
        types = (
            SCHEMAS[schema["$ref"].rpartition("/")[2]].get("type", "") if "$ref" in schema else schema.get("type", "")
        )
        wrong = ["text" if "boolean" in types else True]
        for bound, step in (("minimum", -1), ("maximum", 1)):
            if bound in schema:
                daemon.post(path, body | {field: schema[bound]}).ok()
                wrong.append(schema[bound] + step * (1 if schema["type"] == "integer" else 0.001))
        for value in wrong:
            assert daemon.post(path, body | {field: value}).error(400)["param"] == field
        if field not in SCHEMAS[name]["required"] and field != "max_tokens":
            daemon.post(path, body | {field: None}).ok()
