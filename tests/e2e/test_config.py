"""The configuration and the command line. tests/tools/daemon/settings.c shows the values that were read."""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.fixtures.checkpoints import write_checkpoint
from tests.support.daemon import BUILD, ROOT, Daemon, Json, run_lockstepd

DRIVER = BUILD / "tests/tools/daemon/settings"
EXAMPLES = sorted((ROOT / "config").glob("*.ini"))

# Each key's default, a value as it is written, and what that is read as.
KEYS: dict[str, tuple[object, str, object]] = {
    "model.path": ("/model", "owner/name", "owner/name"),
    "model.revision": (None, "refs/pr/3", "refs/pr/3"),
    "model.drafter": (None, "owner/head@refs/pr/1", "owner/head@refs/pr/1"),
    "model.update_directory": (None, "/weights", "/weights"),
    "model.name": (["/model"], "main, Größe 2", ["main", "Größe 2"]),
    "model.max_context": (0, "4096", 4096),
    "model.rope_scaling": (None, '{"factor": 2}', '{"factor": 2}'),
    "model.template_kwargs": (None, r'{"a": "\" # ;"}', r'{"a": "\" # ;"}'),
    "model.generation_config": (None, '{"top_k": 2}', '{"top_k": 2}'),
    "model.chat_template": (None, "/my files/Bob's#1.jinja", "/my files/Bob's#1.jinja"),
    "model.tool_syntax": (None, "hermes", "hermes"),
    "model.quantization": (False, "fp8", True),
    "model.kv_dtype": (False, "fp8", True),
    "server.listen": (["127.0.0.1", 8000], "[::1]:81", ["::1", 81]),
    "server.api_key_file": (None, "/keys", "/keys"),
    "server.admin_key_file": (None, "/admins", "/admins"),
    "server.metrics_key_file": (None, "/scrapers", "/scrapers"),
    "server.allow_anonymous": (False, "true", True),
    "server.allowed_origins": ([], "HTTP://a.test:80/, http://[::1]:81", ["http://a.test", "http://[::1]:81"]),
    "server.tls_cert": (None, "/cert.pem", "/cert.pem"),
    "server.tls_key": (None, "/key.pem", "/key.pem"),
    "server.client_timeout_seconds": (75, "6", 6),
    "server.max_body_mb": (32, "5", 5),
    "server.max_queue": (4096, "0", 0),
    "server.drain_seconds": (30, "0", 0),
    "server.drain_notice_seconds": (7, "3", 3),
    "server.state_directory": (None, "/state", "/state"),
    "server.metric_prefix": ("lockstep:", "vllm:", "vllm:"),
    "world.backend": ("auto", "cuda", "cuda"),
    "world.tensor_parallel": (0, "3", 3),
    "world.devices": ([], "2,0,2,1,1,3", [2, 0, 2, 1, 1, 3]),
    "world.replicas": (1, "2", 2),
    "world.memory_share": (0, "0.25", 0.25),
    "world.rendezvous": (["127.0.0.1", 0], "localhost:29500", ["localhost", 29500]),
    "world.secret_file": (None, "/secret", "/secret"),
    "world.join_timeout_seconds": (120, "7", 7),
    "world.step_timeout_seconds": (60, "8", 8),
    "world.max_restarts": (10, "0", 0),
    "world.pipeline_parallel": (1, "2", 2),
    "world.expert_parallel": (0, "3", 3),
    "world.collectives": ("auto", "peer", "peer"),
    "world.nodes": (1, "2", 2),
    "world.node_rank": (0, "1", 1),
    "scheduler.max_sequences": (0, "9", 9),
    "scheduler.max_batch_tokens": (0, "10", 10),
    "scheduler.kv_cache_mb": (0, "11", 11),
    "scheduler.prefix_cache": (True, "false", False),
    "scheduler.speculation": ("auto", "ngram", "ngram"),
    "lora.directory": (None, "/adapters", "/adapters"),
    "lora.max_rank": (64, "128", 128),
    "lora.max_added_tokens": (0, "5000", 5000),
    "lora.memory_mb": (0, "12", 12),
    "lora.host_memory_mb": (0, "13", 13),
    "log.level": ("info", "warning", "warning"),
    "log.directory": (None, "/logs", "/logs"),
    "log.file_level": ("info", "debug", "debug"),
    "log.format": ("text", "json", "json"),
}
DEFAULTS = {key: default for key, (default, _, _) in KEYS.items()}
CHANGED = {key: read for key, (_, _, read) in KEYS.items()}


def read(file: Path | str = "", model: str = "", *settings: str) -> Json:
    done = subprocess.run([DRIVER, file, model, *settings], capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*arguments: object) -> str:
    """The one line that `lockstepd check` fails with."""
    done = run_lockstepd("check", *arguments)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("lockstepd: ")
    return line.removeprefix("lockstepd: ")


def written(folder: Path, text: str, encoding: str = "utf-8") -> Path:
    path = folder / "test.ini"
    path.write_bytes(text.encode(encoding))
    return path


def every_key(
    entry: Callable[[str, str], str] = "{} = {}".format, heading: Callable[[str], str] = "[{}]".format
) -> str:
    lines = []
    for key, (_, text, _) in KEYS.items():
        section, name = key.split(".")
        lines += [heading(section), entry(name, text)]
    return "\n".join(lines)


def test_defaults() -> None:
    assert read("", "/model") == DEFAULTS


def test_set_changes_every_key_and_an_empty_value_restores_it(tmp_path: Path) -> None:
    assert read("", "", *(f"{key}={text}" for key, (_, text, _) in KEYS.items())) == CHANGED
    assert read(written(tmp_path, every_key()), "", *(f"{key}=" for key in KEYS), "model.path=/model") == DEFAULTS


SPELLINGS = {
    "plain": every_key(),
    "Windows": "\ufeff" + every_key().replace("\n", "\r\n") + "\r\n",
    "carriage returns": every_key().replace("\n", "\r"),
    "indented": every_key("\t  {}\t=  {}  \n".format, "  [ {} ]".format),
    "no-break spaces": every_key().replace(" ", "\xa0"),
    "no spaces": every_key("{}={}".format),
    "colons": every_key("{}: {}".format),
    "comments": every_key("# a = b\n; [c]\n{} = {}  # it's ; so".format, "[{}] ; why".format),
    "quotes": every_key('{} = "{}"'.format),
    "capitals and hyphens": every_key(
        lambda name, text: f"{name.upper().replace('_', '-')} = {text}", lambda section: f"[{section.title()}]"
    ),
    "repeated": every_key() + "\n" + every_key(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_sets_every_key(spelling: str, tmp_path: Path) -> None:
    assert read(written(tmp_path, SPELLINGS[spelling])) == CHANGED


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("model.name", "\"a\", 'b c'", ["a", "b c"]),
        ("model.name", '["a", "b"]', ["a", "b"]),
        ("model.name", '"a # b" # c', ["a # b"]),
        ("world.devices", "[0, 1]", [0, 1]),
        ("world.backend", "CPU", "cpu"),
        ("server.allow_anonymous", "Yes", True),
        ("server.allow_anonymous", "off", False),
        ("server.max_queue", "010", 10),
        ("server.max_queue", "# none", 4096),
    ],
)
def test_spellings_of_a_value(key: str, text: str, value: object, tmp_path: Path) -> None:
    section, name = key.split(".")
    assert read(written(tmp_path, f"[{section}]\n{name} = {text}\n"), "/model")[key] == value


def test_a_long_line_is_read_whole_or_refused(tmp_path: Path) -> None:
    """By default inih cuts a line at 200 bytes."""
    text = json.dumps({"system": "x" * 60_000})
    assert read(written(tmp_path, f"[model]\ntemplate_kwargs = {text}"), "/model")["model.template_kwargs"] == text
    file = written(tmp_path, f"[model]\nname = {'x' * 70_000}\n")
    assert refusal("-c", file) == f"{file}:2: the line is longer than the limit of 65536 bytes"


def test_set_beats_model_which_beats_the_file(tmp_path: Path) -> None:
    file = written(tmp_path, "[model]\npath = /file\nmax_context = 1\n[log]\nlevel = error\n")
    assert read(file)["model.path"] == "/file"
    assert read(file, "/option")["model.path"] == "/option"
    settings = read(file, "/option", "model.path=/set", "model.max_context=2", "model.max_context=3")
    changed = {"model.path": "/set", "model.name": ["/set"], "model.max_context": 3, "log.level": "error"}
    assert settings == DEFAULTS | changed


def test_a_relative_path_starts_where_it_was_written(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", "/home/user")
    file = written(tmp_path, "[model]\npath = models/a\nchat_template = chat.jinja\n[world]\nsecret_file = ~/secret\n")
    assert read(file)["model.path"] == "models/a", "without such a folder it is a hub id"
    (tmp_path / "models/a").mkdir(parents=True)
    assert read(file) == DEFAULTS | {
        "model.path": f"{tmp_path}/models/a",
        "model.name": ["models/a"],
        "model.chat_template": f"{tmp_path}/chat.jinja",
        "world.secret_file": "/home/user/secret",
    }
    assert read(file, "", "model.chat_template=chat.jinja")["model.chat_template"] == "chat.jinja"


def test_devices_give_the_number_of_ranks() -> None:
    assert read("", "/model", "world.devices=1,1,0")["world.tensor_parallel"] == 3
    assert read("", "/model", "world.devices=0,1,2,3", "world.pipeline_parallel=2")["world.tensor_parallel"] == 2
    nodes = ("world.nodes=2", "world.secret_file=/secret", "world.rendezvous=head:1")
    assert read("", "/model", "world.devices=0,1", *nodes)["world.tensor_parallel"] == 4
    assert read("", "/model", "world.devices=0,1,2", "world.replicas=2", *nodes)["world.tensor_parallel"] == 3


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (("tensor_parallel=3", "nodes=2"), "make 3 ranks: they do not divide evenly among world.nodes = 2"),
        (("tensor_parallel=16", "pipeline_parallel=5"), "make 80 ranks: a world has at most 64"),
        (("tensor_parallel=16", "replicas=5"), "5 world.replicas of them are 80, but a daemon has at most 64"),
        (("tensor_parallel=2", "replicas=3", "nodes=2"), "3 world.replicas of them do not fit world.nodes = 2"),
        (("tensor_parallel=3", "replicas=2", "nodes=4"), "2 world.replicas of them do not fit world.nodes = 4"),
        (("devices=0,1,2", "replicas=2"), "replicas are of equal size, with world.replicas = 2"),
    ],
)
def test_a_shape_that_no_world_has_is_refused(shape: tuple[str, ...], message: str) -> None:
    settings = (*shape, "secret_file=/secret", "rendezvous=head:1")
    assert message in refusal("--model", "/model", *(f"--set=world.{setting}" for setting in settings))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[world]\ntensor_paralel = 2", 'key "tensor_paralel" in [world]; the nearest is world.tensor_parallel'),
        ("[world]\ntensor_parallel_size = 2", "the nearest is world.tensor_parallel"),
        ("[world]\ndata-parallel-size = 2", "the nearest is world.replicas"),
        ("[world]\ngpu_memory_utilization = 0.5", "the nearest is world.memory_share"),
        *((f"[world]\nmemory_share = {n}", "a fraction above 0") for n in ("0", "90", "90%", "nan", "0,5", ".", "-1")),
        ("[server]\nmax_context = 2", "the nearest is model.max_context"),
        ("[shceduler]", "unknown section [shceduler]; the nearest is [scheduler]"),
        ("listen = localhost:1", '"listen" has no section; the nearest key is server.listen'),
        ("[model", "lacks its closing ]"),
        ("[log] level = info", "a [section] needs a line to itself"),
        ("[model]\nname = a,\n  b", "expected KEY = VALUE"),
        ("[log]\nlevel = info\nlevel = debug", "log.level already has another value, on line 4"),
        ("[log]\nlevel = warn", "log.level = warn: expected debug, info, warning or error; the nearest is warning"),
        ("[server]\nallow_anonymous = maybe", "expected true or false"),
        ("[server]\nmax_body_mb = 0", "expected a whole number from 1 to 1024"),
        *((f"[model]\nmax_context = {n}", "a whole number") for n in ("8k", "4,096", "-1", "1.5", "0x10", 2**64 + 1)),
        ("[server]\nlisten = 8000", "expected HOST:PORT"),
        ("[server]\nlisten = http://localhost:8000", "expected HOST:PORT"),
        ("[server]\nlisten = localhost:65536", "expected a port from 0 to 65535"),
        ("[server]\nlisten = 0.0.0.0:8000", "set server.allow_anonymous = true"),
        ("[server]\nlisten = [::]:8000", "set server.allow_anonymous = true"),
        ("[world]\ndevices = 0 1", "with commas between"),
        ("[world]\ndevices = 0,,1", "item 2 of the list is empty"),
        ("[world]\ndevices = " + "0," * 65, "at most 64 items"),
        ("[world]\ntensor_parallel = 3\ndevices = 0,1", "world.tensor_parallel is 3"),
        ("[world]\npipeline_parallel = 2\ndevices = 0,1,2", "stages are of equal size"),
        ("[world]\nnode_rank = 1", "nodes count from 0, and world.nodes is 1"),
        ("[world]\nnodes = 2", "several nodes need world.secret_file"),
        ("[world]\nsecret_file = s\nnodes = 2", "several nodes need world.rendezvous"),
        ("[world]\nsecret_file = s\nrendezvous = 0.0.0.0:1\nnodes = 2", "one address of node 0"),
        ("[world]\nbackend = cpu\ndevices = 0", "world.backend is cpu"),
        ("[lora]\nmax_rank = 513", "expected a whole number from 1 to 512"),
        ("[adapter]", "unknown section [adapter]; the nearest is [adapter.NAME]"),
        ("[adapters.support]", "the nearest is [adapter.NAME]"),
        ("[adapter.a]", "[adapter.a] needs a path"),
        ("[adapter.a]\npth = b", 'unknown key "pth" in [adapter.a]; the nearest is adapter.NAME.path'),
        ("[adapter.a]\npath = b\n[adapter.a]\npath = c", "adapter.a.path already has another value, on line 4"),
        ("[adapter.“a”]", "the adapter's name: stray “"),
        (f"[adapter.{'a' * 256}]", "at most 255 bytes"),
        ("[model]\nname = a, b, a", "items 1 and 3 are the same"),
        ("[model]\nname = “a”", "stray “"),
        ('[model]\nrevision = "main', 'stray "'),
        ("[model]\nrope_scaling = {'factor': 2}", "expected a JSON object on one line"),
        ("[model]\ntemplate_kwargs = [1]", "expected a JSON object, not an array"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_line(text: str, message: str, tmp_path: Path) -> None:
    """Each is on the last line."""
    lines = ["# A comment", "", *text.split("\n")]
    file = written(tmp_path, "\r\n".join([*lines, "", "# The end"]))
    error = refusal("-c", file, "--model", tmp_path)
    assert error.startswith(f"{file}:{len(lines)}: ")
    assert message in error


def test_allow_anonymous_opens_other_addresses() -> None:
    settings = read("", "/model", "server.listen=0.0.0.0:80", "server.allow_anonymous=true")
    assert settings["server.listen"] == ["0.0.0.0", 80]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_another_encoding_is_named(encoding: str, tmp_path: Path) -> None:
    file = written(tmp_path, "[model]\nname = " + ("é" if encoding == "latin-1" else "e"), encoding)
    assert re.match(rf"{re.escape(str(file))} .*save it as UTF-8", refusal("-c", file))


def test_adapters_keep_their_names_and_order(tmp_path: Path) -> None:
    """By default inih cuts a section's name at 49 bytes."""
    (tmp_path / "near").mkdir()
    long = "x" * 254
    sections = [
        ("adapter.support", "near", "support", f"{tmp_path}/near"),
        ("Adapter.Support", "owner/name@refs/pr/3", "Support", "owner/name@refs/pr/3"),
        (' adapter."v1.2 Größe" ', "./far", "v1.2 Größe", f"{tmp_path}/./far"),
        (f"adapter.{long}1", "/1", f"{long}1", "/1"),
        (f"adapter.{long}2", "/2", f"{long}2", "/2"),
    ]
    file = written(tmp_path, "".join(f"[{heading}]\r\nPath = {path}\r\n" for heading, path, _, _ in sections))
    adapters = [(key, path) for key, path in read(file, "/model").items() if key not in DEFAULTS]
    assert adapters == [(f"adapter.{name}.path", path) for _, _, name, path in sections]


def test_set_adds_changes_and_removes_adapters(tmp_path: Path) -> None:
    file = written(tmp_path, "[adapter.a]\npath = /a\n[adapter.b]\npath = /b\n")
    settings = read(file, "/model", "adapter.a.path=", "adapter.b.path=/new", "adapter.c.1.path=/c")
    assert settings == DEFAULTS | {"adapter.b.path": "/new", "adapter.c.1.path": "/c"}


def test_an_adapter_may_not_hide_the_model(tmp_path: Path) -> None:
    file = written(tmp_path, "[model]\npath = /model\nname = a, b\n[adapter.b]\npath = /b\n")
    assert refusal("-c", file).startswith(f'{file}:4: adapter "b" has a name of the model itself')


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "model.path is not set"),
        (["-c", "missing.ini"], "cannot open missing.ini: No such file"),
        (["--modle", "a"], 'unknown argument "--modle"; the nearest is --model'),
        (["--port=80"], 'unknown argument "--port"; the nearest is --set server.listen='),
        (["owner/name"], 'unknown argument "owner/name"; the nearest is --model'),
        (["--model"], "--model needs a value"),
        (["--model", "--set", "log.level=info"], "--model needs a value"),
        (["--model=a", "--model=b"], "--model is given twice"),
        (["--set", "log.level"], "--set: expected SECTION.KEY=VALUE"),
        (["--set", "log.levl=info"], '--set: unknown key "levl" in [log]; the nearest is log.level'),
        (["--set=level=info"], '--set: "level" has no section; the nearest key is log.level'),
        (["--set", "log.level=\x1b[2J\n."], "--set: log.level =  [2J .: expected"),
        (["docter"], 'unknown argument "docter"; the nearest is doctor'),
    ],
)
def test_a_bad_command_line(arguments: list[str], message: str) -> None:
    assert refusal(*arguments).startswith(message)


@pytest.mark.parametrize(
    ("setting", "ours"),
    [
        ("model.max_model_len", "the nearest is model.max_context"),
        ("server.api_key", "the nearest is server.api_key_file"),
        ("engine.max-num-seqs", "the nearest is scheduler.max_sequences"),
        ("SSL_KEYFILE", "the nearest is server.tls_key"),
        ("server.port", "the nearest is server.listen"),
        ("lora.max_loras", "the nearest is lora.memory_mb"),
        ("model.download_dir", "has no setting here: set HF_HOME"),
        ("server.enable_log_outputs", "docs/configuration.md lists the keys"),
    ],
)
def test_vllms_names_lead_to_ours(setting: str, ours: str) -> None:
    assert ours in refusal("--set", f"{setting}=1")


def test_each_of_vllms_options_in_the_docs_gets_the_docs_answer() -> None:
    page = (ROOT / "docs/from-vllm.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*) \| (.*) \|$", page.partition("## Flags")[2].partition("\n## ")[0], re.MULTILINE)
    assert len(rows) > 20
    for theirs, ours in rows:
        for option in re.findall(r"`(--[\w-]+|VLLM_\w+)", theirs):
            for arguments in ([option], ["--set", f"log.{option.lstrip('-')}=1"]):
                message = refusal(*arguments)
                if key := re.search(r"the nearest is (?:--set )?(\w+\.[\w.]+)", message):
                    assert f"`{key[1]}" in ours, message
                else:
                    assert "has no setting here" in message and not re.match(r"`\w+\.\w+", ours), message


def test_help_and_version() -> None:
    usage, version = run_lockstepd("--help"), run_lockstepd("--version")
    assert usage.returncode == version.returncode == 0
    assert all(word in usage.stdout for word in ("check", "-c FILE", "--model", "--set"))
    assert re.fullmatch(r"lockstepd \d+\.\d+\.\d+\n", version.stdout)


def test_the_daemon_serves_what_a_file_says(serve: Callable[..., Daemon], tiny_model: Path, tmp_path: Path) -> None:
    (tmp_path / "weights").symlink_to(tiny_model)
    file = written(tmp_path, "[model]\npath = weights\nname = first, second\nmax_context = 64\n")
    daemon = serve(None, {"model.max_context": 96}, arguments=["-c", file])
    listed = daemon.get("/v1/models").ok()["data"]
    assert (listed[0]["id"], listed[0]["max_model_len"]) == ("first", 96)
    assert daemon.complete([5, 6], model="second", max_tokens=2, ignore_eos=True)["usage"]["total_tokens"] == 4


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_passes_check(example: Path, tmp_path: Path) -> None:
    model = write_checkpoint(tmp_path, overrides={"max_position_embeddings": 32768, "num_attention_heads": 8})
    # On a machine with one GPU, a plan for two is rightly refused.
    secret = f"--set=world.secret_file={written(tmp_path, 'a secret')}"
    on_gpus = "--set=world.backend=cuda"  # `auto` refuses a GPU that is hidden
    done = run_lockstepd("check", "-c", example, "--model", model, secret, on_gpus, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr


def test_the_full_example_shows_every_key_with_its_default(tmp_path: Path) -> None:
    text = re.sub(r"(?m)^#(?=\w)", "", (ROOT / "config/lockstep.ini").read_text())
    assert re.findall(r"(?m)^(\w+) =", text) == [key.split(".")[1] for key in KEYS]
    assert read(written(tmp_path, text), "/model") == DEFAULTS | {"model.revision": "main"}


def test_the_docs_and_these_tests_know_every_key() -> None:
    table = (ROOT / "daemon/config/keys.c").read_text().replace("{ADAPTER_SECTION", '{"adapter.NAME"')
    keys = {f"{section}.{name}" for section, name in re.findall(r'(?m)^    \{"([\w.]+)", "(\w+)"', table)}
    assert keys == {*KEYS, "adapter.NAME.path"}
    rows = re.findall(r"(?m)^\| (.*?) \|", (ROOT / "docs/configuration.md").read_text())
    assert set(re.findall(r"`(\w+\.[\w.]+)`", " ".join(rows))) == keys
