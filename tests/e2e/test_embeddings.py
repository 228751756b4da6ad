"""/v1/embeddings against transformers' hidden states. tests/clients compares with sentence-transformers itself."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.fixtures.adapters import adapt_with_peft
from tests.fixtures.checkpoints import Tensors, write_checkpoint
from tests.fixtures.embedders import (
    E5_MAX_TOKENS,
    FLAGS,
    MODES,
    POOLING_FILE,
    SETTINGS_FILE,
    TRANSFORMER_FILE,
    add_sentence_files,
    make_bare,
    modules,
    update_json,
    write_like_e5,
    write_like_qwen3,
)
from tests.fixtures.vocabularies import BOS_ID, CORPUS, EOS_ID, TOKENS
from tests.support.daemon import LONG, Daemon, context_of, run_lockstepd, wait_until
from tests.support.embeddings import ROUTE, Judge, embed, errors, unit, vectors_of
from tests.support.faults import kill, paused, wait_for_incarnation
from tests.support.hub import REPOSITORY, Hub
from tests.support.layouts import Layout
from tests.support.metrics import Scrape
from tests.support.oracle import Oracle, ask, random_prompts
from tests.support.simulated import Machine

Serve = Callable[..., Daemon]

WIDTH, CONTEXT = 128, 512
CHUNKED = {"scheduler.max_batch_tokens": 48, "scheduler.max_sequences": 8}
# Around the ends of pages and of chunks.
INPUTS = random_prompts([1, 2, 31, 32, 33, 48, 49, 97, 200], TOKENS)
TEXTS = [*CORPUS[:3], CORPUS[-1], " spaces around ", "", "a <|im_start|> b"]
POISONED_ID = TOKENS - 1
# Far above any tolerance: the distance between vectors that are meant to differ.
DIFFERENT = 0.2


def ids_of(model: Path, text: str, specials: bool = True) -> list[int]:
    return Tokenizer.from_file(str(model / "tokenizer.json")).encode(text, add_special_tokens=specials).ids


def wait_for_open_choices(daemon: Daemon, count: int) -> None:
    wait_until(lambda: Scrape(daemon)("num_requests_waiting") == count, f"{count} open choices")


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_like_qwen3(
        tmp_path_factory.mktemp("embedder") / "qwen3", overrides={"max_position_embeddings": CONTEXT}
    )


@pytest.fixture(scope="module")
def judge(model: Path, backend: str) -> Judge:
    return Judge(model, backend)


@pytest.fixture(scope="module")
def adapter(model: Path) -> Path:
    """Trained on the bare model, as sentence-transformers does."""
    import transformers

    bare = transformers.AutoModel.from_pretrained(model, dtype="float32")
    adapt_with_peft(bare, {"task_type": "FEATURE_EXTRACTION"}).save_pretrained(model.parent / "tuned")
    return model.parent / "tuned"


@pytest.fixture(scope="module")
def embedder(model: Path, adapter: Path, backend: str) -> Iterator[Daemon]:
    with Daemon(model, {**CHUNKED, "adapter.tuned.path": adapter, "lora.memory_mb": 8}, backend=backend) as started:
        yield started


# The vectors.


@pytest.mark.gpu
def test_vectors_match_alone_and_in_batches(embedder: Daemon, model: Path, judge: Judge) -> None:
    inputs = [*INPUTS, *random_prompts([CONTEXT], TOKENS, seed=1)]
    batch = embed(embedder, inputs, cache_salt="batch")
    alone = np.concatenate([embed(embedder, each, cache_salt="alone") for each in inputs])
    judge.check(np.concatenate([batch, alone]), 2 * inputs)
    assert embedder.backend == "cuda" or (batch == alone).all()

    ids = [ids_of(model, text) for text in TEXTS]
    assert all(each[-1] == EOS_ID for each in ids)
    judge.check(embed(embedder, TEXTS), ids)
    judge.check(embed(embedder, TEXTS[0], add_special_tokens=False), [ids[0][:-1]])


@pytest.mark.gpu
def test_an_adapter_of_the_bare_model_matches_peft_beside_the_base(
    embedder: Daemon, model: Path, adapter: Path, judge: Judge
) -> None:
    with ThreadPoolExecutor() as pool:
        base, tuned = pool.map(lambda name: embed(embedder, INPUTS, model=name), [embedder.model_name, "tuned"])
    judge.check(base, INPUTS)
    Judge(model, embedder.backend, adapter).check(tuned, INPUTS)
    assert errors(tuned, base).min() > DIFFERENT


@pytest.mark.gpu
def test_an_adapter_may_bring_its_own_rows_of_the_embedding(model: Path, serve: Serve, tmp_path: Path) -> None:
    import torch
    import transformers

    bare = transformers.AutoModel.from_pretrained(model, dtype="float32")
    adapted = adapt_with_peft(bare, {"task_type": "FEATURE_EXTRACTION", "modules_to_save": ["embed_tokens"]})
    with torch.no_grad():
        adapted.base_model.model.embed_tokens.modules_to_save["default"].weight.neg_()
    adapted.save_pretrained(tmp_path)
    daemon = serve(model, {"adapter.own.path": tmp_path, "lora.memory_mb": 8})
    Judge(model, daemon.backend, tmp_path).check(embed(daemon, INPUTS, model="own"), INPUTS)


@pytest.mark.gpu
def test_the_last_token_takes_a_hit_in_the_prefix_cache(embedder: Daemon, judge: Judge) -> None:
    first = INPUTS[-1]
    for salt, ids, cached in [("one", first, 0), ("one", first, 192), ("one", first[:96], 64), ("two", first, 0)]:
        reply = embedder.post(ROUTE, {"input": ids, "cache_salt": salt}).ok()
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        judge.check(vectors_of(reply), [ids])


WORLDS = [Layout(3, 1), Layout(2, 2), Layout(1, 1), Layout(1, 2), Layout(2, 1)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "layout"),
    [(mode, layout) for mode in MODES for layout in WORLDS] if LONG else list(zip(MODES, WORLDS, strict=True)),
    ids=str,
)
def test_each_mode_matches_in_chunks_on_any_world(mode: str, layout: Layout, serve: Serve, tmp_path: Path) -> None:
    """Without a Normalize module, which would hide a wrong divisor."""
    folder = add_sentence_files(write_like_e5(tmp_path), mode, normalizes=False)
    daemon = serve(folder, CHUNKED | layout.settings, world=layout.ranks)
    with daemon.turn():
        first, again = (daemon.post(ROUTE, {"input": INPUTS}).ok() for _ in range(2))
    Judge(folder, daemon.backend).check(np.concatenate([vectors_of(first), vectors_of(again)]), 2 * INPUTS, mode, False)
    assert (again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0) == (mode == "lasttoken")
    assert daemon.backend == "cuda" or (embed(daemon, INPUTS[-1]) == vectors_of(first)[-1]).all()


@pytest.mark.gpu
def test_a_text_gets_its_prompt_and_the_eos_that_the_tokenizer_config_asks_for(serve: Serve, tmp_path: Path) -> None:
    folder = write_like_e5(tmp_path)
    update_json(folder / SETTINGS_FILE, {"prompts": {"task": "Count: "}, "default_prompt_name": "task"})
    daemon = serve(folder)
    judge = Judge(folder, daemon.backend)
    ids = [*ids_of(folder, "Count: " + CORPUS[0]), EOS_ID]
    assert ids[0] == BOS_ID
    judge.check(embed(daemon, CORPUS[0]), [ids])
    judge.check(embed(daemon, CORPUS[0], truncate_prompt_tokens=9), [[*ids[:8], EOS_ID]])
    judge.check(embed(daemon, ids, truncate_prompt_tokens=9), [ids[:9]])
    judge.check(embed(daemon, CORPUS[0], truncate_prompt_tokens=9, truncation_side="left"), [[BOS_ID, *ids[-8:]]])

    long = " ".join(CORPUS)
    assert context_of(daemon) == E5_MAX_TOKENS
    assert daemon.post(ROUTE, {"input": long}).error(400)["code"] == "context_length_exceeded"
    kept = [*ids_of(folder, "Count: " + long)[: E5_MAX_TOKENS - 1], EOS_ID]
    judge.check(embed(daemon, 20 * long, truncate_prompt_tokens=-1), [kept])
    assert "no room" in daemon.post(ROUTE, {"input": "a", "truncate_prompt_tokens": 2}).error(400)["message"]


def test_an_adapter_with_added_tokens_embeds_with_its_own_tokenizer(serve: Serve, tmp_path: Path) -> None:
    import torch
    import transformers

    base, merged, folder = write_like_e5(tmp_path / "base"), tmp_path / "merged", tmp_path / "adapters/own"
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.add_special_tokens(["<query>", "<pool>"])
    torch.manual_seed(0)
    bare = transformers.AutoModel.from_pretrained(base, dtype="float32")
    bare.resize_token_embeddings(tokenizer.get_vocab_size(), mean_resizing=False)
    adapted = adapt_with_peft(bare, {"task_type": "FEATURE_EXTRACTION", "modules_to_save": ["embed_tokens"]})
    adapted.save_pretrained(folder)
    adapted.merge_and_unload().save_pretrained(merged)
    tokenizer.save(str(folder / "tokenizer.json"))
    update_json(Path(shutil.copy(base / "tokenizer_config.json", folder)), {"eos_token": "<pool>"})
    daemon = serve(base, {"lora.directory": folder.parent})

    text = "<query>" + CORPUS[0]
    ids = [*tokenizer.encode(text).ids, tokenizer.token_to_id("<pool>")]
    assert ids[1] >= TOKENS and ids[-1] >= TOKENS
    for each in text, ids:  # the first is read before the adapter is, and then again
        Judge(merged, daemon.backend).check(embed(daemon, each, model="own"), [ids])
    Judge(base, daemon.backend).check(embed(daemon, text), [[*ids_of(base, text), EOS_ID]])
    assert daemon.post(ROUTE, {"input": ids}).error(400)["param"] == "input"


@pytest.mark.gpu
def test_a_model_with_a_head_embeds_and_generates_at_once(serve: Serve, tmp_path: Path) -> None:
    """With longrope, whose border lies among the inputs' lengths."""
    factors = {"short_factor": [1.0] * 32, "long_factor": [1 + index / 4 for index in range(32)]}
    shape = {"original_max_position_embeddings": 48, "rope_scaling": {"type": "longrope", **factors}}
    folder = add_sentence_files(write_checkpoint(tmp_path, "phi3", shape | {"hidden_size": 256}), "mean")
    daemon = serve(folder, CHUNKED)
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(ask, daemon, prompt, 40) for prompt in random_prompts([60, 70], TOKENS, seed=2)]
        batches = list(pool.map(lambda _: embed(daemon, INPUTS), range(3)))
    Judge(folder, daemon.backend).check(np.concatenate(batches), 3 * INPUTS, "mean")
    Oracle(folder).compare([answer.result() for answer in answers]).check(daemon.backend)


def test_preemption_changes_no_bit_of_a_mean(serve: Serve, tmp_path: Path) -> None:
    """The cache has 16 pages. The input takes 13, and a reply outgrows the rest before the input is computed."""
    tight = {"scheduler.kv_cache_mb": 1, "scheduler.max_sequences": 4, "scheduler.max_batch_tokens": 4}
    daemon = serve(add_sentence_files(write_checkpoint(tmp_path), "mean"), tight)
    (ids,) = random_prompts([416], TOKENS)
    with ThreadPoolExecutor() as pool:

        def is_preempted() -> bool:
            with paused(daemon):
                answer = pool.submit(ask, daemon, [5], 300, False)
                wait_for_open_choices(daemon, 1)
                pending = pool.submit(embed, daemon, ids)
                wait_for_open_choices(daemon, 2)
            answer.result()
            disturbed.append(pending.result())
            return daemon.status()["preemptions"] > 0

        disturbed: list[np.ndarray] = []
        wait_until(is_preempted, "a preemption")
    assert (disturbed[-1] == embed(daemon, ids)).all()


@pytest.mark.gpu
@pytest.mark.skipif("CUDA_MPS_PIPE_DIRECTORY" in os.environ, reason="no rank may be killed under MPS")
def test_a_request_survives_the_death_of_a_rank_and_nan_fails_only_its_own(serve: Serve, tmp_path: Path) -> None:
    def poison(tensors: Tensors) -> None:
        make_bare(tensors)
        tensors["embed_tokens.weight"][POISONED_ID] = np.nan

    folder = write_like_qwen3(tmp_path, "max", edit=poison)
    daemon = serve(folder, CHUNKED, world=2)
    inputs = random_prompts([150] * 4, POISONED_ID)
    with ThreadPoolExecutor() as pool:

        def embed_through_a_death() -> list[np.ndarray]:
            """Nothing if the request was too quick for the kill."""
            before = daemon.status()["prompt_tokens"]
            pending = pool.submit(embed, daemon, 16 * inputs)
            wait_until(lambda: daemon.status()["prompt_tokens"] > before, "the first vector")
            incarnation, was_open = kill(daemon, 1), not pending.done()
            wait_for_incarnation(daemon, incarnation)
            return [pending.result()][:was_open]

        (vectors,) = wait_until(embed_through_a_death, "a request that is interrupted")
        spoilt = pool.submit(daemon.post, ROUTE, {"input": [5, POISONED_ID, *inputs[0]]})
        again = embed(daemon, inputs)
    assert spoilt.result().error(500)["code"] == "logits_not_finite"
    Judge(folder, daemon.backend).check(np.concatenate([vectors, again]), 17 * inputs, "max")


@pytest.mark.gpu
def test_the_last_stage_may_lie_on_another_node(
    model: Path, judge: Judge, backend: str, port: int, tmp_path: Path
) -> None:
    (tmp_path / "secret").write_text("a secret for the tests")
    world = {"world.nodes": 2, "world.rendezvous": f"127.0.0.1:{port}", "world.secret_file": tmp_path / "secret"}
    settings = CHUNKED | world | {"world.pipeline_parallel": 2}
    other = Daemon(model, settings | {"world.node_rank": 1}, backend=backend)
    try:
        with Daemon(model, settings, backend=backend) as front:
            judge.check(embed(front, INPUTS), INPUTS)
        assert other.wait() == 0
    finally:
        other.discard()


def test_the_cuda_backend_queues_and_collects_pooled_steps(model: Path, tmp_path: Path) -> None:
    """Its real C code, over libraries that compute nothing."""
    machine = Machine(model, tmp_path)
    with machine.start(CHUNKED | {"scheduler.kv_cache_mb": 16, "world.collectives": "nccl"}) as daemon:
        assert embed(daemon, INPUTS).shape == (len(INPUTS), WIDTH)


# The API.


def test_the_openai_client_gets_the_same_vectors_in_each_form(embedder: Daemon, model: Path) -> None:
    import openai

    ids = [ids_of(model, text) for text in TEXTS]
    expected = embed(embedder, ids)
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        for options in ({}, {"encoding_format": "float", "user": "someone"}):
            reply = client.embeddings.create(model=embedder.model_name, input=TEXTS, **options)
            openai.types.CreateEmbeddingResponse.model_validate(reply.model_dump())
            assert (vectors_of(reply.model_dump()) == expected).all() and reply.model == embedder.model_name
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
        reply = client.embeddings.create(model="tuned", input=TEXTS[0], dimensions=24)
    assert reply.model == "tuned"
    whole = embed(embedder, TEXTS[0], model="tuned")
    assert errors(vectors_of(reply.model_dump()), unit(whole[:, :24])).max() < 1e-6


def test_the_largest_batch_comes_in_slices_and_is_counted(embedder: Daemon) -> None:
    inputs = [[5 + index % 500] for index in range(2048)]
    before = Scrape(embedder)
    reply = embedder.post(ROUTE, {"input": inputs})
    after = Scrape(embedder)
    assert reply.headers["Transfer-Encoding"] == "chunked"
    assert (vectors_of(reply.ok()) == embed(embedder, inputs[:500])[np.arange(2048) % 500]).all()
    assert after("prompt_tokens_total") - before("prompt_tokens_total") == 2048
    assert after("generation_tokens_total") == 0 and after("num_requests_running") == 0
    stopped = {"finished_reason": "stop"}
    assert after("request_success_total", **stopped) - before("request_success_total", **stopped) == 2048


def test_vectors_count_against_the_memory_of_open_requests(serve: Serve, tmp_path: Path) -> None:
    shape = {"hidden_size": 32768, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8, "head_dim": 8}
    daemon = serve(write_like_qwen3(tmp_path, overrides=shape), CHUNKED)
    assert daemon.post(ROUTE, {"input": [[5]] * 2048}).error(400)["code"] == "reply_too_large"
    assert "this model's ids end at 7" in daemon.post(ROUTE, {"input": "a"}).error(400)["message"]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({}, "input", "required"),
        ({"input": 5}, "input", "not an integer"),
        ({"input": []}, "input", "empty"),
        ({"input": ["a", []]}, "input", "Input 1 is empty"),
        ({"input": "", "add_special_tokens": False}, "input", "empty"),
        ({"input": ["a", 5]}, "input", "must be a string or an array"),
        ({"input": [5, "a"]}, "input", "where a token id belongs"),
        ({"input": [TOKENS]}, "input", f"from 0 to {TOKENS - 1}"),
        ({"input": ["a"] * 2049}, "input", "at most 2048"),
        ({"input": [[5], [5] * (CONTEXT + 1)]}, "input", f"{CONTEXT + 1} tokens in input 1"),
        ({"input": "§" * 100_000}, "input", f"more than {2 * CONTEXT} tokens"),
        ({"input": "a", "dimensions": 0}, "dimensions", f"from 1 to {WIDTH}"),
        ({"input": "a", "dimensions": WIDTH + 1}, "dimensions", f"from 1 to {WIDTH}"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format", "float or base64"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1, or from 1"),
        ({"input": "a", "truncate_prompt_tokens": CONTEXT + 1}, "truncate_prompt_tokens", f"to {CONTEXT}"),
        ({"input": "a", "truncation_side": "both"}, "truncation_side", "left or right"),
        ({"input": "a", "priority": "high"}, "priority", "integer"),
        ({"input": "a", "normalize": False}, "normalize", "not supported"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ({"messages": [{"role": "user", "content": "a"}]}, "messages", "not supported"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_body_is_refused_by_name(embedder: Daemon, body: object, param: str, words: str) -> None:
    error = embedder.post(ROUTE, body).error(400)
    assert error["param"] == param and words in error["message"]


def test_each_kind_of_model_refuses_the_other_kind_of_request(embedder: Daemon, daemon: Daemon) -> None:
    assert "gives no embeddings" in daemon.post(ROUTE, {"input": "a"}).error(400)["message"]
    chat = {"messages": [{"role": "user", "content": "a"}]}
    for path, body in [("/v1/completions", {"prompt": "a"}), ("/v1/chat/completions", chat)]:
        assert "cannot generate" in embedder.post(path, body).error(400)["message"]
    assert embedder.post("/tokenize", {"prompt": "a"}).ok()["count"] == 2


# The files.


def check(folder: Path, *arguments: str) -> tuple[int, str]:
    done = run_lockstepd("check", "--model", folder, "--set", "world.backend=cpu", *arguments)
    return done.returncode, done.stdout + done.stderr


def write(folder: Path, name: str, content: object) -> None:
    """An object is merged into the file, None deletes it, and anything else replaces it."""
    if isinstance(content, dict):
        update_json(folder / name, content)
    elif content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("modules.json", modules("Transformer", "Pooling"), "128 dimensions, pooled by lasttoken, not normalised\n"),
        (POOLING_FILE, {"pooling_mode": "weightedmean"}, "pooled by weightedmean, normalised"),
        (POOLING_FILE, '\ufeff{\r\n"pooling_mode": ["max"]\r\n}', "pooled by max"),
        (POOLING_FILE, dict.fromkeys(FLAGS.values(), False), "pooled by mean,"),
        (SETTINGS_FILE, {"truncate_dim": 32, "default_prompt_name": "query"}, "32 dimensions"),
        ("tokenizer_config.json", {"model_max_length": 77}, "of at most 77 tokens"),
        ("tokenizer_config.json", {"model_max_length": 10**30}, "normalised\n"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_check_shows_what_the_files_say(model: Path, tmp_path: Path, name: str, content: object, words: str) -> None:
    write(shutil.copytree(model, tmp_path / "model"), name, content)
    code, output = check(tmp_path / "model")
    assert code == 0 and words in output and "generation  none" in output, output


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("modules.json", modules("Transformer", "Pooling", "Dense", "Normalize"), "models.Dense"),
        ("modules.json", modules("Transformer", "Normalize", "Pooling"), "module 1"),
        ("modules.json", modules("Transformer"), "no Pooling"),
        ("modules.json", [{"type": "custom_st.Transformer", "path": ""}], "custom_st"),
        ("modules.json", [*modules("Transformer"), modules("A", "Pooling")[1] | {"path": "../x"}], "within the model"),
        ("modules.json", "[", "modules.json"),
        (POOLING_FILE, None, f"cannot open {POOLING_FILE}"),
        (POOLING_FILE, {"pooling_mode": "cls"}, "bidirectional"),
        (POOLING_FILE, {"pooling_mode": ["mean", "max"]}, "only one of"),
        (POOLING_FILE, {FLAGS["mean"]: True}, "both true"),
        ("config.json", {"is_causal": False}, "is_causal"),
        ("config.json", {"use_bidirectional_attention": True}, "bidirectional"),
        ("config.json", {"auto_map": {"AutoModel": "modeling.Own"}}, "auto_map"),
        (TRANSFORMER_FILE, {"do_lower_case": True}, "do_lower_case"),
        (TRANSFORMER_FILE, {"config_args": {"is_causal": False}}, "config_args sets is_causal"),
        (TRANSFORMER_FILE, {"modality_config": {"message": {}}}, "chat template"),
        (SETTINGS_FILE, {"default_prompt_name": "absent"}, "default_prompt_name"),
        (SETTINGS_FILE, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("adapter_config.json", {}, "merge that adapter"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_built_is_refused_by_name(
    model: Path, tmp_path: Path, name: str, content: object, words: str
) -> None:
    write(shutil.copytree(model, tmp_path / "model"), name, content)
    code, output = check(tmp_path / "model")
    assert code != 0 and words in output, output


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (POOLING_FILE, {"pooling_mode": "lasttoken"}, None),
        (POOLING_FILE, {"pooling_mode": "mean"}, "it pools by mean, but the model pools by lasttoken"),
        ("modules.json", modules("Transformer", "Pooling"), "Normalize"),
        ("modules.json", modules("Transformer", "Pooling", "Dense"), "models.Dense"),
        (SETTINGS_FILE, {"prompts": {"a": "b"}, "default_prompt_name": "a"}, "default prompt"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_adapter_must_pool_as_the_model_does(
    model: Path, adapter: Path, tmp_path: Path, name: str, content: object, words: str | None
) -> None:
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    shutil.copy(model / "modules.json", folder)
    shutil.copytree(model / "1_Pooling", folder / "1_Pooling")
    write(folder, name, content)
    code, output = check(model, "--set", f"adapter.own.path={folder}")
    assert (code != 0 and words in output) if words else code == 0, output


def test_a_bare_model_needs_its_modules(tmp_path: Path) -> None:
    (write_like_e5(tmp_path) / "modules.json").unlink()
    code, output = check(tmp_path)
    assert code != 0 and "unless a modules.json" in output


def test_a_model_with_a_head_still_generates_if_its_modules_are_not_supported(serve: Serve, tmp_path: Path) -> None:
    write(write_checkpoint(tmp_path), "modules.json", modules("Transformer", "Pooling", "Dense"))
    daemon = serve(tmp_path, {"model.name": "tiny"})
    assert daemon.complete([5], max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
    message = daemon.post(ROUTE, {"input": "a"}).error(400)["message"]
    assert "models.Dense" in message and str(tmp_path) not in message


def test_a_download_brings_the_files_and_refuses_before_the_weights(serve: Serve, tmp_path: Path) -> None:
    folder = write_like_e5(tmp_path / "model", "mean")
    nested = {POOLING_FILE: (folder / POOLING_FILE).read_bytes()}
    flat = shutil.copytree(folder, tmp_path / "flat", ignore=shutil.ignore_patterns("1_Pooling"))
    hub = Hub()
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
    try:
        dense = json.dumps(modules("Transformer", "Pooling", "Dense")).encode()
        hub.publish(flat, extra=nested | {"modules.json": dense})
        assert "models.Dense" in Daemon(REPOSITORY, env=env).refusal() and not hub.weight_requests()
        hub.publish(flat, extra=nested)
        daemon = serve(REPOSITORY, env=env)
    finally:
        hub.close()
    assert context_of(daemon) == E5_MAX_TOKENS
    Judge(folder, "cpu").check(embed(daemon, "Hello"), [[*ids_of(folder, "Hello"), EOS_ID]], "mean")
