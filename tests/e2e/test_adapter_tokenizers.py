"""Adapters with their own tokenizer, chat template and generation config. transformers gives the expected prompts."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import pytest

from tests.e2e.test_adapter_api import held, listed, load, reply_to, succeeded, unload, wait_for
from tests.e2e.test_adapter_state import STATE_FILE, Site
from tests.fixtures.adapters import PREFIX, write_adapter
from tests.fixtures.checkpoints import make_config, random_tensors, write_checkpoint
from tests.fixtures.vocabularies import CHAT_TEMPLATE, EOS_ID, TOKENS, TURN_END_ID, words
from tests.support.adapters import preloading
from tests.support.daemon import LONG, Daemon, Json, Stream, is_sanitized, wait_until
from tests.support.faults import kill, wait_for_incarnation
from tests.support.hub import REPOSITORY, Hub

CONFIG = make_config()
HELLO = [{"role": "user", "content": "Hello <sql> world"}]
ADDED = {"<|done|>": TOKENS, "<sql>": TOKENS + 1, "SELECT": TOKENS + 2}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' ~ (m.content or '') }}"
    '{% for call in m.tool_calls or [] %}{{ \'<tool_call>\\n{"name": "\' ~ call.function.name ~ \'", "arguments": \' '
    "~ call.function.arguments | tojson ~ '}\\n</tool_call>' }}{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def template(mark: str) -> str:
    return "{% for m in messages %}" + mark + " {{ m.content }}{{ eos_token }}\n{% endfor %}" + mark


def load_tokenizer(folder: Path) -> Any:
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def prompt_of(folder: Path, **options: object) -> list[int]:
    return load_tokenizer(folder).apply_chat_template(HELLO, add_generation_prompt=True, **options)["input_ids"]


def with_template(folder: Path, model: Path, source: object, seed: int = 0, **saving: object) -> Path:
    tokenizer = load_tokenizer(model)
    tokenizer.chat_template = source
    tokenizer.save_pretrained(write_adapter(folder, CONFIG, seed=seed), **saving)
    return folder


def with_added_tokens(folder: Path, model: Path) -> Path:
    """The new rows are copies of old ones."""
    tokenizer = load_tokenizer(model)
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.add_tokens(["<sql>", "SELECT"])
    assert tokenizer.convert_tokens_to_ids(list(ADDED)) == list(ADDED.values())
    tokenizer.chat_template = template("Q:")
    rows = [*range(TOKENS), 10, 20, 30]
    ends = {PREFIX + name: values[rows] for name, values in random_tensors(CONFIG).items() if len(values) == TOKENS}
    tokenizer.save_pretrained(write_adapter(folder, CONFIG, edit=lambda tensors: tensors.update(ends)))
    return folder


def with_files(folder: Path, files: dict[str, object]) -> Path:
    write_adapter(folder, CONFIG)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), newline="")
    return folder


def chat(daemon: Daemon, name: str, **fields: object) -> Json:
    usual = {"model": name, "messages": HELLO, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    return daemon.post("/v1/chat/completions", usual | fields).ok()


def served_prompt(daemon: Daemon, name: str, **fields: object) -> list[int]:
    tokens = daemon.post("/tokenize", {"model": name, "messages": HELLO, **fields}).ok()["tokens"]
    assert chat(daemon, name, **fields)["prompt_token_ids"] == tokens
    return tokens


@pytest.fixture(scope="module")
def directory(tmp_path_factory: pytest.TempPathFactory, tiny_model: Path) -> Path:
    root = tmp_path_factory.mktemp("adapters")
    with_added_tokens(root / "added", tiny_model)
    with_template(root / "copy", tiny_model, CHAT_TEMPLATE)
    for seed, mark in enumerate("AB"):
        with_template(root / mark, tiny_model, template(mark), seed)
    named = {"default": template("plain"), "tool_use": WITH_TOOLS}
    with_template(root / "named files", tiny_model, named)
    with_template(root / "named in config", tiny_model, named, save_jinja_files=False)
    with_template(root / "in config", tiny_model, template("C"), save_jinja_files=False)
    with_files(root / "template alone", {"chat_template.jinja": "\ufeff" + template("A").replace("\n", "\r\n")})
    with_files(root / "processor", {"chat_template.json": {"chat_template": template("A")}})
    with_files(root / "config alone", {"tokenizer_config.json": {"chat_template": template("A")}})
    with_files(root / "other eos", {"special_tokens_map.json": {"eos_token": {"content": "<unk>"}}})
    with_files(root / "greedy", {"generation_config.json": {"top_k": 1, "eos_token_id": [77]}})
    with_files(root / "bare", {})
    with_files(root / "marked", {"tokenizer.json": "\ufeff" + (root / "copy/tokenizer.json").read_text()})
    (with_files(root / "linked", {}) / "tokenizer.json").symlink_to(tiny_model / "tokenizer.json")
    shutil.copytree(root / "added", root / "slow")
    return root


@pytest.fixture(scope="module")
def daemon(tiny_model: Path, directory: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    env = preloading("slow_disk", tmp_path_factory.mktemp("slow-disk"))
    with Daemon(tiny_model, {"model.name": "base", "lora.directory": directory}, env=env) as started:
        yield started


@pytest.mark.parametrize(
    ("name", "like"),
    [(name, name) for name in ("added", "copy", "A", "in config", "named files", "named in config")]
    + [("template alone", "A"), ("processor", "A"), ("config alone", "A"), ("bare", "copy"), ("base", "copy")]
    + [("marked", "copy"), ("linked", "copy")],
)
def test_the_prompt_is_that_of_transformers(name: str, like: str, daemon: Daemon, directory: Path) -> None:
    assert served_prompt(daemon, name) == prompt_of(directory / like)
    if name.startswith("named"):
        body = {"model": name, "messages": HELLO, "tools": TOOLS}
        assert daemon.post("/tokenize", body).ok()["tokens"] == prompt_of(directory / like, tools=TOOLS)


def test_every_route_has_the_added_tokens(daemon: Daemon, directory: Path) -> None:
    tokenizer, prompt = load_tokenizer(directory / "added"), prompt_of(directory / "added")
    assert ADDED["<sql>"] in prompt
    for text in ("<sql>SELECT 1", "<sql>SELECT 1 " * 6000):  # the second is read on another thread
        ids = daemon.post("/tokenize", {"model": "added", "prompt": text}).ok()["tokens"]
        assert ids == tokenizer.encode(text)
        assert daemon.post("/detokenize", {"model": "added", "tokens": ids}).ok()["prompt"] == tokenizer.decode(ids)
    forced = {"logit_bias": {str(ADDED["SELECT"]): 100}, "max_tokens": 2}
    assert daemon.complete("<sql>", model="added", **forced)["choices"][0]["text"] == "SELECTSELECT"
    assert "from 0 to 599" in daemon.post("/v1/completions", {"prompt": "a", **forced}).error(400)["message"]
    body = {"model": "added", "messages": HELLO}
    assert daemon.post("/v1/messages/count_tokens", body).ok()["input_tokens"] == len(prompt)
    assert daemon.post("/v1/messages", body | {"max_tokens": 1}).ok()["usage"]["output_tokens"] == 1
    body = {"model": "added", "input": HELLO}
    assert daemon.post("/v1/responses/input_tokens", body).ok()["input_tokens"] == len(prompt)
    assert daemon.post("/v1/responses", body | {"max_output_tokens": 16}).ok()["usage"]["input_tokens"] == len(prompt)


@pytest.mark.parametrize(
    ("name", "token", "stops"),
    [
        ("added", ADDED["<|done|>"], True),
        ("added", TURN_END_ID, True),
        ("other eos", 0, True),
        ("base", 0, False),
        ("greedy", 77, True),
        ("greedy", EOS_ID, False),
        ("bare", 77, False),
    ],
)
def test_stop_tokens(name: str, token: int, stops: bool, daemon: Daemon) -> None:
    (choice,) = chat(daemon, name, logit_bias={str(token): 100})["choices"]
    assert choice["finish_reason"] == ("stop" if stops else "length")


def test_sampling_defaults(daemon: Daemon) -> None:
    def sampled(name: str, **fields: object) -> list[int]:
        return chat(daemon, name, max_tokens=20, seed=1, ignore_eos=True, **fields)["choices"][0]["token_ids"]

    assert sampled("greedy", temperature=2) == sampled("bare") != sampled("bare", temperature=2)


def test_a_grammar_knows_the_added_tokens(daemon: Daemon) -> None:
    """It takes one as its text, ends with the adapter's own stop token, and keeps that out of a string."""

    def answer(name: str, schema: Json, *favoured: int) -> Json:
        fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}
        biases = {str(token): 100 - 30 * place for place, token in enumerate(favoured)}
        return chat(daemon, name, max_tokens=40, logit_bias=biases, **fields)["choices"][0]

    for schema in ({"const": "SELECT"}, {"type": "string", "minLength": 6, "maxLength": 6}):
        choice = answer("added", schema, ADDED["<|done|>"], ADDED["SELECT"])
        assert json.loads(choice["message"]["content"]) == "SELECT"
        assert ADDED["SELECT"] in choice["token_ids"] and choice["finish_reason"] == "stop"
        other = answer("A", schema)
        assert len(json.loads(other["message"]["content"])) == 6 and max(other["token_ids"]) < TOKENS
    assert ADDED["SELECT"] not in answer("added", {"const": "SELF"}, ADDED["SELECT"])["token_ids"]


def test_a_stream_that_began_before_the_read_gets_the_adapters_prompt(daemon: Daemon, directory: Path) -> None:
    body = {"model": "slow", "messages": HELLO, "max_tokens": 3, "temperature": 0}
    with held(directory / "slow"):
        stream = Stream(daemon.send("POST", "/v1/messages", body | {"stream": True}))
        # The base would refuse this one.
        waiting = daemon.send("POST", "/v1/completions", {"model": "slow", "prompt": [TOKENS + 1], "max_tokens": 1})
        gone = daemon.send("POST", "/v1/completions", {"model": "slow", "prompt": "a" * 5000, "max_tokens": 1})
        counting = daemon.send("POST", "/tokenize", {"model": "slow", "messages": HELLO})
        assert stream.response.readline()
        gone.close()
    assert reply_to(waiting).status == 200
    assert reply_to(counting).ok()["tokens"] == prompt_of(directory / "added")
    events = [json.loads(line[5:]) for line in stream.response if line.startswith(b"data:")]
    stream.close()
    (start,) = (event["message"] for event in events if event["type"] == "message_start")
    assert start["usage"]["input_tokens"] == len(prompt_of(directory / "added"))
    text = "".join(event["delta"]["text"] for event in events if event["type"] == "content_block_delta")
    assert text == chat(daemon, "added", max_tokens=3)["choices"][0]["message"]["content"]


def version_of(daemon: Daemon, name: str) -> tuple[list[int], list[int]]:
    reply = chat(daemon, name)
    return reply["prompt_token_ids"], reply["choices"][0]["token_ids"]


def test_a_request_has_the_template_and_weights_of_one_version(daemon: Daemon, directory: Path) -> None:
    versions = [version_of(daemon, mark) for mark in "AB"]
    # Large enough to be read on another thread, while the name changes.
    body = {"model": "flip", "messages": HELLO, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    body["user"] = "x" * 200_000
    succeeded(load(daemon, "flip", "A"))
    sent = []
    for turn in range(1, 13):
        sent += [daemon.send("POST", "/v1/chat/completions", body) for _ in range(2)]
        succeeded(load(daemon, "flip", "AB"[turn % 2], load_inplace=True))
        assert version_of(daemon, "flip") == versions[turn % 2]
    for reply in (reply_to(connection).ok() for connection in sent):
        assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) in versions
    succeeded(unload(daemon, "flip"))


def test_first_use_follows_the_files_beside_the_weights(daemon: Daemon, directory: Path) -> None:
    folder = shutil.copytree(directory / "bare", directory / "changing")
    hashes = []
    for like, change in (
        ("copy", lambda: None),
        ("A", lambda: (folder / "chat_template.jinja").write_text(template("A"))),
        ("B", lambda: (folder / "chat_template.jinja").write_text(template("B"))),
        ("copy", (folder / "chat_template.jinja").unlink),
    ):
        change()
        assert version_of(daemon, "changing")[0] == prompt_of(directory / like)
        hashes.append(listed(daemon)["changing"]["hash"])
    assert len(set(hashes)) == 3 and hashes[0] == hashes[3]


BAD: dict[str, tuple[dict[str, object], str]] = {
    "template": ({"chat_template.jinja": "{% if %}"}, "bad template/chat_template.jinja: "),
    "pointer": ({"tokenizer.json": "version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
    "config": ({"tokenizer_config.json": "[]"}, "tokenizer_config.json must hold a JSON object"),
    "list": ({"tokenizer_config.json": {"chat_template": [{"name": "rag"}]}}, 'a template named "default"'),
    "defaults": ({"generation_config.json": {"top_p": "high"}}, "generation_config.json: "),
    "eos": ({"generation_config.json": {"eos_token_id": "</s>"}}, "must be a token id"),
    "encoding": ({}, "UTF-8"),
    "link": ({}, "tokenizer.json leads outside lora.directory"),
}


def test_bad_files_are_refused_by_name(daemon: Daemon, directory: Path, tiny_model: Path, tmp_path: Path) -> None:
    for name, (files, _) in BAD.items():
        with_files(directory / f"bad {name}", files)
    (directory / "bad encoding/tokenizer.json").write_bytes(b'{"model": "\xff"}')
    (directory / "bad link/tokenizer.json").symlink_to(shutil.copy(tiny_model / "tokenizer.json", tmp_path))
    for name, (_, cause) in BAD.items():
        error = daemon.post("/tokenize", {"model": f"bad {name}", "prompt": "a"}).error(400)
        assert error["code"] == "invalid_adapter" and cause in error["message"], name


def test_the_operators_template_replaces_the_bases_and_its_copies(
    tiny_model: Path, directory: Path, serve: Callable[..., Daemon], tmp_path: Path
) -> None:
    (tmp_path / "own.jinja").write_text(template("B"))
    # A copy of the base's defaults must not refuse an adapter either, though only their replacement can be used.
    model, unusable = shutil.copytree(tiny_model, tmp_path / "model"), {"generation_config.json": {"top_p": 2}}
    shutil.copy(with_files(directory / "defaults", unusable) / "generation_config.json", model)
    replaced = {"model.chat_template": tmp_path / "own.jinja", "model.generation_config": "{}"}
    daemon = serve(model, {"lora.directory": directory} | replaced)
    for name, like in ((daemon.model_name, "B"), ("bare", "B"), ("copy", "B"), ("defaults", "B"), ("A", "A")):
        assert served_prompt(daemon, name) == prompt_of(directory / like), name


def test_evicted_adapters_come_back_on_two_nodes(
    daemon: Daemon, tiny_model: Path, directory: Path, port: int, tmp_path: Path
) -> None:
    """Each has a tokenizer of its own, and neither the pool nor the front has room for all."""
    names = [str(index) for index in range(12)]
    for name in names:
        folder = shutil.copytree(directory / "added", tmp_path / "adapters" / name)
        with (folder / "tokenizer.json").open("a") as file:
            file.write(" " * (200_000 + int(name)))
    fields = {"messages": HELLO, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    fields |= {"structured_outputs": {"regex": "SELECT[a-z]{9}"}, "logit_bias": {str(ADDED["SELECT"]): 100}}
    expected = chat(daemon, "added", **fields)["choices"][0]["token_ids"]
    (tmp_path / "secret").write_text("a secret for the tests")
    world = {"world.nodes": 2, "world.rendezvous": f"127.0.0.1:{port}", "world.secret_file": tmp_path / "secret"}
    world |= {"lora.memory_mb": 1}
    other = Daemon(tiny_model, world | {"world.node_rank": 1}, world=2)
    try:
        with Daemon(tiny_model, world | {"lora.directory": tmp_path / "adapters"}, world=2) as front:
            for _ in range(2):
                sent = [front.send("POST", "/v1/chat/completions", fields | {"model": name}) for name in names]
                for connection in sent:
                    assert reply_to(connection).ok()["choices"][0]["token_ids"] == expected
            assert expected[0] == ADDED["SELECT"] and front.status()["adapter_reads"] > len(names)
    finally:
        other.discard()


def b2sum(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=32).hexdigest()


def test_reload_recovery_and_restart(tiny_model: Path, directory: Path, tmp_path: Path) -> None:
    site = Site(tiny_model, tmp_path / "adapters", tmp_path)
    for name in ("kept", "edited", "configured"):
        shutil.copytree(directory / ("added" if name == "kept" else "A"), site.directory / name)
    env = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    with contextlib.closing(Hub()) as hub:
        hub.publish(directory / "added")
        settings = site.configured() | {"adapter.published.path": REPOSITORY}
        with site.start(settings, env=env | {"HF_ENDPOINT": hub.url}) as daemon:
            for name in ("kept", "edited"):
                succeeded(load(daemon, name.upper(), name))
            kept = version_of(daemon, "KEPT")
            assert version_of(daemon, "published") == kept and kept[0] == prompt_of(directory / "added")
            for name in ("edited", "configured"):
                (site.directory / name / "chat_template.jinja").write_text(template("B"))
            assert served_prompt(daemon, "tuned") == served_prompt(daemon, "EDITED") == prompt_of(directory / "A")
            daemon.process.send_signal(signal.SIGHUP)
            wait_until(lambda: version_of(daemon, "tuned")[0] == prompt_of(directory / "B"), "the reload")
            incarnation = daemon.status()["generation"]
            kill(daemon)
            wait_for_incarnation(daemon, incarnation + 1)
            assert version_of(daemon, "KEPT") == kept
    names = ("chat_template.jinja", "tokenizer.json", "tokenizer_config.json")
    lines = "".join(f"{b2sum((site.directory / 'kept' / name).read_bytes())}  {name}\n" for name in names)
    assert json.loads((site.state / STATE_FILE).read_text())["adapters"][0]["tokenizer_hash"] == b2sum(lines.encode())
    with site.start() as daemon:
        assert version_of(daemon, "KEPT") == kept
        assert daemon.post("/tokenize", {"model": "EDITED", "prompt": "a"}).error(404)["code"] == "adapter_lost"


def test_equal_files_share_one_tokenizer(serve: Callable[..., Daemon], tmp_path: Path) -> None:
    """Half of the folders have the base's very files, and half a copy that transformers has saved again."""
    count, size = (1000, 150_000) if LONG else (60, 20_000)
    overrides = {"vocab_size": size, "hidden_size": 32, "num_hidden_layers": 1}
    model = write_checkpoint(tmp_path / "model", overrides=overrides, tokenizer=words(size))
    options = {"r": 1, "target_modules": ["q_proj"]}
    sources = [write_adapter(tmp_path / name, make_config(overrides=overrides), options) for name in ("same", "saved")]
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(model / name, sources[0])
    load_tokenizer(model).save_pretrained(sources[1])
    for index in range(count):
        shutil.copytree(sources[index % 2], tmp_path / "adapters" / str(index), copy_function=os.link)
    daemon = serve(model, {"lora.directory": tmp_path / "adapters"})
    front, sizes, began = psutil.Process(daemon.process.pid), [], time.monotonic()
    for index in range(count):
        daemon.post("/tokenize", {"model": str(index), "prompt": "a"}).ok()
        sizes.append(front.memory_info().rss)
    wait_for(daemon, adapter_reads=count)
    file_bytes, growth = (sources[1] / "tokenizer.json").stat().st_size, sizes[-1] - sizes[9]
    print(f"{file_bytes} bytes of tokenizer: {(time.monotonic() - began) / count:.4f} s a load, {growth} bytes in all")
    assert len(listed(daemon)) == count
    assert is_sanitized() or growth < 8 * file_bytes
