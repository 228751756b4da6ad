"""New base weights while the daemon serves. transformers judges each answer, on the version that the answer names."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.fixtures import vocabularies
from tests.fixtures.adapters import WEIGHTS_FILE, save_with_peft, save_with_tokens, write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.fixtures.drafters import add_mtp, write_drafter
from tests.support.access import GuardedDaemon, bearer
from tests.support.adapters import load_adapter
from tests.support.daemon import Daemon, wait_until
from tests.support.faults import kill, paused, wait_for_incarnation
from tests.support.hub import REPOSITORY, Hub
from tests.support.oracle import Answer, Oracle
from tests.support.reloads import reload
from tests.support.updates import (
    GREEDY,
    PROMPT,
    UPDATE,
    answers_of,
    begin,
    held_open,
    sample,
    served_fingerprint,
    update,
    wait_for_log_count,
)

Serve = Callable[..., Daemon]
WEIGHTS = "model.safetensors"
APPLIED = "reloaded the config"
ADMIN_KEY, API_KEY = "an-admin-key-of-some-length", "an-api-key-of-some-length"


@pytest.fixture(scope="module")
def directory(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Three versions of one model. The last is as a trainer saves it: in float32 and shards, without a tokenizer."""
    folder = tmp_path_factory.mktemp("versions")
    write_checkpoint(folder / "a")
    write_checkpoint(folder / "b", seed=1)
    for file in write_checkpoint(folder / "c", seed=2, dtype="f32", shards=2).iterdir():
        if file.name.startswith(("tokenizer", "chat_template")):
            file.unlink()
    return folder


@pytest.fixture(scope="module")
def oracles(directory: Path) -> dict[str, Oracle]:
    return {name: Oracle(directory / name) for name in "abc"}


@pytest.fixture
def updatable(serve: Serve, directory: Path) -> Daemon:
    return serve(directory / "a", {"model.update_directory": directory})


@pytest.fixture(scope="module")
def refusing(directory: Path) -> Iterator[Daemon]:
    with Daemon(directory / "a", {"model.update_directory": directory}) as daemon:
        yield daemon


def expect(daemon: Daemon, oracle: Oracle, fingerprint: str, adapter: Path | None = None) -> None:
    reply = sample(daemon, **({"model": adapter.name} if adapter else {}))
    assert reply["system_fingerprint"] == fingerprint
    oracle.compare(answers_of(reply), adapter).check(daemon.backend)


def wait_until_only_open(daemon: Daemon, folder: Path) -> None:
    def folders() -> set[Path]:
        files = psutil.Process(daemon.pid).open_files()
        return {Path(file.path).parent for file in files if ".safetensors" in file.path}

    wait_until(lambda: folders() == {folder}, "the old weights to be closed")


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2])
def test_each_version_answers_as_transformers_does(
    serve: Serve, directory: Path, oracles: dict[str, Oracle], world: int
) -> None:
    daemon = serve(directory / "a", {"model.update_directory": directory}, world=world)
    fingerprints = [served_fingerprint(daemon)]
    expect(daemon, oracles["a"], fingerprints[0])
    for name, path in (("b", "b"), ("c", directory / "c"), ("a", "b/../a/")):
        assert sample(daemon)["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
        fingerprints.append(update(daemon, path))
        assert sample(daemon)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        expect(daemon, oracles[name], fingerprints[-1])
        (listed,) = daemon.get("/v1/models").ok()["data"]
        assert (listed["id"], listed["root"]) == (str(directory / "a"), str(directory / name))
        assert served_fingerprint(daemon) == fingerprints[-1]
        wait_until_only_open(daemon, directory / name)
    assert len(set(fingerprints)) == 3 and fingerprints[0] == fingerprints[-1]


def test_every_chunk_names_the_weights(refusing: Daemon) -> None:
    options = {"max_tokens": 3, "n": 2, "stream_options": {"include_usage": True}}
    replies = [
        *refusing.stream("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], **options),
        *refusing.stream("/v1/completions", prompt="Hi", **options),
        # These ask nothing of the ranks.
        *refusing.stream("/v1/completions", prompt="Hi", max_tokens=0, echo=True),
        refusing.complete("Hi", max_tokens=0),
    ]
    assert {reply["system_fingerprint"] for reply in replies} == {served_fingerprint(refusing)}


def test_all_choices_of_a_request_end_on_its_weights(serve: Serve, directory: Path, oracles: dict[str, Oracle]) -> None:
    """With two places for four choices, two have not even been submitted when the update comes."""
    settings = {"model.update_directory": directory, "scheduler.max_sequences": 1, "server.max_queue": 1}
    daemon = serve(directory / "a", settings)
    old = served_fingerprint(daemon)
    with daemon.stream("/v1/completions", **GREEDY, n=4, max_tokens=1900) as stream:
        events = [next(stream)]
        with paused(daemon):
            assert daemon.status()["generated_tokens"] < 2 * 1900
            outcome = begin(daemon, UPDATE, {"model_path": "b"})
            wait_for_log_count(daemon, "with the content hash", 2)
            assert daemon.get("/health").status == 200
        events += stream
    assert {event["system_fingerprint"] for event in events} == {old}
    pieces = [[event["choices"][0] for event in events if event["choices"][0]["index"] == index] for index in range(4)]
    answers = [
        Answer(
            PROMPT,
            tuple(piece["token_ids"][0] for piece in choice),
            tuple(piece["logprobs"]["token_logprobs"][0] for piece in choice),
        )
        for choice in pieces
    ]
    assert [len(answer.generated) for answer in answers] == [1900] * 4
    oracles["a"].compare(answers).check("cpu")
    expect(daemon, oracles["b"], outcome().ok()["system_fingerprint"])


def test_an_update_may_abort_open_requests(updatable: Daemon, oracles: dict[str, Oracle]) -> None:
    with held_open(updatable) as events:
        outcome = begin(updatable, UPDATE, {"model_path": "b", "abort_all_requests": True})
        updatable.wait_for_log("code=request_aborted")
    assert events[-1]["error"]["code"] == "request_aborted"
    expect(updatable, oracles["b"], outcome().ok()["system_fingerprint"])


def test_updates_at_once_under_load(serve: Serve, directory: Path, oracles: dict[str, Oracle]) -> None:
    daemon = serve(directory / "a", {"model.update_directory": directory, "world.replicas": 2})
    with ThreadPoolExecutor(6) as pool:
        updates = [pool.submit(update, daemon, name) for name in "bcabca"]
        replies = []
        while not all(each.done() for each in updates):
            replies.append(sample(daemon, n=2))
    names = {each.result(): name for each, name in zip(updates, "bcabca", strict=True)}
    assert len(names) == 3
    for reply in replies:
        oracles[names[reply["system_fingerprint"]]].compare(answers_of(reply)).check("cpu")
    expect(daemon, oracles[names[served_fingerprint(daemon)]], served_fingerprint(daemon))


def test_an_update_outlives_its_client(updatable: Daemon) -> None:
    old = served_fingerprint(updatable)
    with held_open(updatable), contextlib.closing(updatable.send("POST", UPDATE, {"model_path": "b"})):
        updatable.wait_for_log("opening new weights")
    wait_until(lambda: served_fingerprint(updatable) != old, "the update")


def test_a_stop_ends_the_updates_that_wait(updatable: Daemon) -> None:
    with held_open(updatable):
        outcomes = [begin(updatable, UPDATE, {"model_path": name}) for name in "bc"]
        wait_for_log_count(updatable, "with the content hash", 2)
        updatable.process.send_signal(signal.SIGINT)
        assert [outcome().error(503)["code"] for outcome in outcomes] == ["shutting_down"] * 2
    assert updatable.wait() == 0


@pytest.mark.parametrize("replace", [shutil.copyfile, os.replace], ids=["in place", "by renaming"])
def test_a_trainer_may_save_into_the_served_folder(
    serve: Serve, directory: Path, oracles: dict[str, Oracle], tmp_path: Path, replace: Callable[[Path, Path], object]
) -> None:
    folder = shutil.copytree(directory / "a", tmp_path / "policy")
    daemon = serve(folder, {"model.update_directory": tmp_path})
    for name in "bab":
        replace(shutil.copyfile(directory / name / WEIGHTS, tmp_path / "saved"), folder / WEIGHTS)
        fingerprint = update(daemon, "policy")
        expect(daemon, oracles[name], fingerprint)
    wait_for_incarnation(daemon, kill(daemon))
    expect(daemon, oracles["b"], fingerprint)


def test_weights_that_break_after_their_check_are_rolled_back(
    serve: Serve, directory: Path, adapters: Path, oracles: dict[str, Oracle]
) -> None:
    folder = shutil.copytree(directory / "b", directory / "broken later")
    settings = {"model.update_directory": directory, "lora.directory": adapters, "world.replicas": 2}
    daemon = serve(directory / "a", settings)
    load_adapter(daemon, "loaded", "loaded")
    old = served_fingerprint(daemon)
    with paused(daemon):  # so that the first replica cannot stop yet
        outcome = begin(daemon, UPDATE, {"model_path": folder.name})
        wait_until(lambda: daemon.status()["change"] == "update", "the files to pass")
        truncate(folder)
    assert WEIGHTS in outcome().error(400)["message"]
    assert [replica["fingerprint"] for replica in daemon.status()["replicas"]] == [old, old]
    expect(daemon, oracles["a"], old, adapters / "loaded")
    wait_until_only_open(daemon, directory / "a")
    expect(daemon, oracles["b"], update(daemon, "b"), adapters / "loaded")


# Refusals.


def truncate(folder: Path) -> None:
    os.truncate(folder / WEIGHTS, (folder / WEIGHTS).stat().st_size // 2)


def rewrite(name: str, old: str, new: str) -> Callable[[Path], object]:
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new))


def drop_merges(folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"] |= {"merges": tokenizer["model"]["merges"][:50], "ignore_merges": False}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def link_outside(name: str) -> Callable[[Path], object]:
    def spoil(folder: Path) -> None:
        outside = folder.parent.with_name(f"{folder.parent.name}-{name}")
        (folder / name).rename(outside)
        (folder / name).symlink_to(outside)

    return spoil


def make_pipe(folder: Path) -> None:
    (folder / "config.json").unlink()
    os.mkfifo(folder / "config.json")


def write_defaults(**values: object) -> Callable[[Path], object]:
    return lambda folder: (folder / "generation_config.json").write_text(json.dumps(values))


def with_config(**changes: object) -> Callable[[Path], object]:
    return lambda folder: write_checkpoint(folder, "llama", changes)


SPOILT: dict[str, tuple[Callable[[Path], object], str]] = {
    "truncated": (truncate, WEIGHTS),
    "without weights": (lambda folder: (folder / WEIGHTS).unlink(), "there are no weights"),
    "a tensor short": (
        lambda folder: write_checkpoint(folder, edit=lambda t: t.pop("model.norm.weight")),
        "model.norm",
    ),
    "another family": (lambda folder: write_checkpoint(folder, "qwen2"), "its model_type is qwen2"),
    "deeper": (with_config(num_hidden_layers=3), "its number of layers is 3, but the served model's is 2"),
    "wider": (with_config(intermediate_size=256), "in the layers' heads, widths"),
    "another rope": (with_config(rope_theta=777.0), "in the rope settings"),
    "another token": (rewrite("tokenizer.json", "<unk>", "<pad>"), '"<pad>", but the served tokenizer\'s is "<unk>"'),
    "other merges": (drop_merges, "gives other tokens for the same text"),
    "another template": (
        lambda folder: vocabularies.write_tokenizer(folder, vocabularies.byte_level(), "{{ messages }}"),
        "its chat template differs",
    ),
    "another end": (rewrite("tokenizer_config.json", '"<|im_end|>"', '"<s>"'), 'its eos_token is "<s>"'),
    "another stop token": (write_defaults(eos_token_id=77), "token 77 ends a reply of the new model only"),
    "other defaults": (write_defaults(temperature=0.5), "its sampling defaults are (temperature 0.5)"),
    "weights outside": (link_outside(WEIGHTS), f"{WEIGHTS} leads outside model.update_directory"),
    "a config outside": (link_outside("config.json"), "config.json leads outside model.update_directory"),
    "a pipe": (make_pipe, "config.json is not a regular file"),
}


def expect_refusal(daemon: Daemon, body: object, words: str, status: int = 400) -> None:
    before, generation = sample(daemon), daemon.status()["generation"]
    reply = daemon.post(UPDATE, body)
    assert words in reply.error(status)["message"]
    assert reply.json()["success"] is False and words in reply.json()["message"]
    after = sample(daemon)
    assert (after["system_fingerprint"], after["choices"]) == (before["system_fingerprint"], before["choices"])
    assert daemon.status()["generation"] == generation


@pytest.mark.parametrize("case", SPOILT)
def test_unfit_weights_are_refused_by_name(refusing: Daemon, directory: Path, case: str) -> None:
    spoil, words = SPOILT[case]
    spoil(shutil.copytree(directory / "b", directory / case))
    expect_refusal(refusing, {"model_path": case}, words)


def test_a_path_outside_the_directory_is_refused(refusing: Daemon, directory: Path, tiny_model: Path) -> None:
    (directory / "link").symlink_to(tiny_model)
    beside = shutil.copytree(tiny_model, f"{directory}-beside")
    for path in (tiny_model, os.path.relpath(tiny_model, directory), "link", "link/.", beside, "absent", REPOSITORY):
        expect_refusal(refusing, {"model_path": str(path)}, f"{path} is not a folder within model.update_directory")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "JSON"),
        ({}, "model_path"),
        ({"model_path": 1}, "model_path"),
        ({"model_path": "b\0"}, "no NUL"),
        ({"model_path": "b", "load_format": "dummy"}, "load_format"),
        ({"model_path": "b", "keep_pause": True}, "keep_pause"),
        ({"model_path": "b" * 100_000}, "at most"),
    ],
)
def test_a_bad_body_is_refused(refusing: Daemon, body: object, words: str) -> None:
    expect_refusal(refusing, body, words)


def test_the_route_is_off_without_a_directory(daemon: Daemon, tiny_model: Path) -> None:
    expect_refusal(daemon, {"model_path": str(tiny_model)}, "model.update_directory", 403)


def test_files_that_are_only_spelt_differently_pass(updatable: Daemon, directory: Path) -> None:
    import transformers

    folder = shutil.copytree(directory / "b", directory / "saved again")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    assert (folder / "tokenizer_config.json").read_bytes() != (directory / "b/tokenizer_config.json").read_bytes()
    (folder / WEIGHTS).unlink()
    (folder / WEIGHTS).symlink_to(directory / "b" / WEIGHTS)
    assert update(updatable, folder) == update(updatable, "b")


@pytest.mark.parametrize("has_admin_keys", [True, False])
def test_only_an_admin_key_changes_what_everyone_gets(directory: Path, tmp_path: Path, has_admin_keys: bool) -> None:
    (tmp_path / "api").write_text(API_KEY)
    (tmp_path / "admin").write_text(ADMIN_KEY)
    settings = {"model.update_directory": directory, "server.api_key_file": tmp_path / "api"}
    settings |= {"server.admin_key_file": tmp_path / "admin"} if has_admin_keys else {}
    with GuardedDaemon(directory / "a", settings, key=API_KEY) as daemon:
        old = served_fingerprint(daemon)
        for path in (UPDATE, "/sleep", "/wake_up", "/reset_prefix_cache"):
            assert daemon.post(path, {"model_path": "b"}).error(403)["code"] == "admin_key_required"
            assert daemon.request("POST", path, {"model_path": "b"}, {}).status == 401
        assert sample(daemon)["system_fingerprint"] == old
        reply = daemon.request("POST", UPDATE, {"model_path": "b"}, bearer(ADMIN_KEY))
        assert reply.status == (200 if has_admin_keys else 401)
        assert (served_fingerprint(daemon) != old) == has_admin_keys
        assert str(directory).encode() not in daemon.get("/v1/models").body + daemon.get("/status").body


def test_a_page_of_another_origin_changes_nothing(refusing: Daemon) -> None:
    for path in (UPDATE, "/sleep", "/wake_up", "/reset_prefix_cache"):
        reply = refusing.request("POST", path, {"model_path": "b"}, {"Origin": "https://elsewhere.example"})
        assert reply.error(403)["code"] == "origin_not_allowed"


# SIGHUP.


def test_a_reload_follows_model_path(serve: Serve, directory: Path, oracles: dict[str, Oracle], tmp_path: Path) -> None:
    config, section = tmp_path / "lockstep.ini", f"[model]\nupdate_directory = {directory}\npath = "
    adapter = f"[adapter.plain]\npath = {write_adapter(tmp_path / 'plain', make_config())}\n"
    rest = f"\n[lora]\ndirectory = {directory}\n"  # which gives the ranks a pool
    config.write_text(f"{section}{directory}/a{rest}")
    daemon = serve(None, arguments=["-c", config])

    truncate(shutil.copytree(directory / "b", tmp_path / "cut"))
    old = served_fingerprint(daemon)
    assert WEIGHTS in reload(daemon, config, f"{section}{tmp_path}/cut{rest}{adapter}")
    assert served_fingerprint(daemon) == old and daemon.get("/v1/models/plain").status == 404

    assert reload(daemon, config, f"{section}{directory}/b{rest}{adapter}") == APPLIED
    expect(daemon, oracles["b"], served_fingerprint(daemon), tmp_path / "plain")

    # A reload for another reason does not undo what the API has done.
    fingerprint = update(daemon, "c")
    assert reload(daemon, config, f"{section}{directory}/b{rest}") == APPLIED
    expect(daemon, oracles["c"], fingerprint)


def test_a_reload_follows_model_revision(
    serve: Serve, directory: Path, oracles: dict[str, Oracle], tmp_path: Path
) -> None:
    config, section = tmp_path / "lockstep.ini", f"[model]\npath = {REPOSITORY}\n"
    config.write_text(section)
    with contextlib.closing(Hub()) as hub:
        hub.publish(directory / "a")
        commit = hub.publish(directory / "b", "tuned")
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        daemon = serve(None, arguments=["-c", config], env=env)
        assert "absent" in reload(daemon, config, f"{section}revision = absent\n")
        assert reload(daemon, config, f"{section}revision = tuned\n") == APPLIED
    assert daemon.get("/v1/models").ok()["data"][0]["commit"] == commit
    expect(daemon, oracles["b"], served_fingerprint(daemon))


# Adapters and drafters.


@pytest.fixture(scope="module")
def adapters(directory: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("adapters")
    write_adapter(folder / "plain", make_config())
    for seed, name in enumerate(("configured", "loaded", "cached")):
        save_with_peft(folder / name, directory / "a", {"use_dora": True}, seed=seed)
    # It holds the first version's embedding and head whole, so its rows differ from the base's only after an update.
    save_with_tokens(folder / "rows", directory / "a", {}, save_embedding_layers=True)
    return folder


def test_adapters_follow_the_base(serve: Serve, directory: Path, adapters: Path) -> None:
    settings = {"model.update_directory": directory, "lora.directory": adapters}
    daemon = serve(directory / "a", settings | {"adapter.configured.path": adapters / "configured"})
    for name in ("plain", "loaded", "rows"):
        load_adapter(daemon, name, name)
    sample(daemon, model="cached")
    for version in "bc":
        fingerprint = update(daemon, version)
        for adapter in adapters.iterdir():
            # PEFT would leave an adapter's saved embedding in a shared model.
            expect(daemon, Oracle(directory / version), fingerprint, adapter)


def test_dora_has_the_norms_of_the_version_that_answers(
    serve: Serve, directory: Path, adapters: Path, oracles: dict[str, Oracle]
) -> None:
    """It is loaded again and again while two replicas change, so loads begin and end in every step of an update."""
    daemon = serve(
        directory / "a", {"model.update_directory": directory, "lora.directory": adapters, "world.replicas": 2}
    )
    with ThreadPoolExecutor(1) as pool:
        updates = pool.submit(lambda: {update(daemon, name): name for name in "bcabca"})
        replies = []
        while not updates.done():
            load_adapter(daemon, "loaded", "loaded", in_place=True)
            replies += [(name, sample(daemon, model=name)) for name in ("loaded", "cached")]
    for name, reply in replies:
        oracles[updates.result()[reply["system_fingerprint"]]].compare(answers_of(reply), adapters / name).check("cpu")


def test_dora_whose_files_have_changed_holds_up_the_update(
    serve: Serve, directory: Path, adapters: Path, oracles: dict[str, Oracle], tmp_path: Path
) -> None:
    own = shutil.copytree(adapters / "loaded", tmp_path / "own")
    daemon = serve(directory / "a", {"model.update_directory": directory, "lora.directory": tmp_path})
    load_adapter(daemon, "own", "own")
    before = sample(daemon, model="own")["choices"]
    shutil.copyfile(adapters / "cached" / WEIGHTS_FILE, own / WEIGHTS_FILE)
    expect_refusal(daemon, {"model_path": "b"}, 'adapter "own": the files in own are not those that were loaded')
    assert sample(daemon, model="own")["choices"] == before
    load_adapter(daemon, "own", "own", in_place=True)
    expect(daemon, oracles["b"], update(daemon, "b"), own)


def expect_drafts(daemon: Daemon, oracle: Oracle, fingerprint: str) -> None:
    before = daemon.status()["drafted_tokens"]
    expect(daemon, oracle, fingerprint)
    assert daemon.status()["drafted_tokens"] > before


@pytest.mark.parametrize("kind", ["medusa", "model"])
def test_a_drafter_goes_on_drafting(
    serve: Serve, directory: Path, oracles: dict[str, Oracle], tmp_path: Path, kind: str
) -> None:
    drafter = write_drafter(tmp_path / "drafter", kind, directory / "a")
    settings = {"model.update_directory": directory, "model.drafter": drafter, "scheduler.speculation": "drafter"}
    daemon = serve(directory / "a", settings | {"world.replicas": 2})
    for name in "bc":
        expect_drafts(daemon, oracles[name], update(daemon, name))


@pytest.mark.parametrize("speculation", ["drafter", "auto"])
def test_an_mtp_layer_comes_with_the_weights(serve: Serve, tmp_path: Path, speculation: str) -> None:
    """transformers leaves the layer out when it saves a model, which only `auto` can do without."""
    for seed, name in enumerate(("first", "tuned")):
        add_mtp(shutil.copytree(write_checkpoint(tmp_path / f"{name} bare", "glm4_moe", seed=seed), tmp_path / name))
    settings = {"model.update_directory": tmp_path, "scheduler.speculation": speculation, "world.replicas": 2}
    daemon, oracle = serve(tmp_path / "first", settings), Oracle(tmp_path / "tuned bare")
    if speculation == "auto":
        expect(daemon, oracle, update(daemon, "tuned bare"))
        expect(daemon, oracle, update(daemon, "tuned"))
    else:
        expect_refusal(daemon, {"model_path": "tuned bare"}, "scheduler.speculation is drafter, but there is none")
        expect_drafts(daemon, oracle, update(daemon, "tuned"))
