"""From model.drafter to a loaded drafter: what is read from its files, what is refused, and that all ranks and nodes
keep the same one."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.e2e.test_check import MIB, Report, arguments, check, refusal
from tests.e2e.test_drafters_logits import run_tool
from tests.e2e.test_hybrids_quantized import on
from tests.e2e.test_identity import content_hash, last_words
from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import Config, Tensors, write_checkpoint
from tests.fixtures.drafters import DEEP, WEIGHTS_FILE, Edit, drafter_config, text_config_of, write_drafter
from tests.fixtures.quantized import write_quantized
from tests.support.daemon import LONG, Daemon, Settings, run_lockstepd
from tests.support.drafting import TARGETS, write_pair
from tests.support.faults import kill, wait_for_incarnation
from tests.support.fp8 import fake_quantize_inputs
from tests.support.hub import REPOSITORY, Hub
from tests.support.oracle import FLOAT32_WORST_ERROR
from tests.support.reloads import reload

TAPS = "eagle_aux_hidden_state_layer_ids"
HIDDEN, VOCABULARY = 128, vocabularies.TOKENS
HOT = {"prompt": [20, 21, 22], "max_tokens": 24, "temperature": 100, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def target(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("drafter-files") / "target", "llama", DEEP)


def reconfigure(folder: Path, changes: Config) -> Path:
    """Unlike write_drafter's changes, these leave the tensors as they are."""
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return folder


def renamed(old: str, new: str) -> Edit:
    def edit(tensors: Tensors) -> None:
        for name in list(tensors):
            tensors[re.sub(old, new, name)] = tensors.pop(name)

    return edit


def without(*names: str) -> Edit:
    return lambda tensors: [tensors.pop(name) for name in names]


def with_zeros(shapes: dict[str, tuple[int, ...]]) -> Edit:
    return lambda tensors: tensors.update({name: np.zeros(shape, np.float32) for name, shape in shapes.items()})


def with_entry(name: str, index: int, value: Callable[[np.ndarray], int]) -> Edit:
    return lambda tensors: tensors[name].__setitem__(index, value(tensors[name]))


def described(report: Report) -> str:
    (lines,) = re.findall(r"(?m)^drafter  +(.*\n.*)$", report.text)
    return lines


# What is read.

READ: dict[str, tuple[str, Config, Edit | None, str]] = {
    "usual taps": ("eagle3", {}, None, "EAGLE-3 .*layers 2, 4, 5; the model's embedding; its own head over 525"),
    "taps that enter": ("eagle3", {TAPS: [0, 3, 8]}, None, "layers 0, 3, 8;"),
    "taps that leave": ("eagle3", {"eagle_config": {TAPS: [1, 3, 7]}}, None, "layers 2, 4, 8;"),
    "nested taps that enter": ("eagle3", {"eagle_config": {TAPS: [5, 6, 8]}}, None, "layers 5, 6, 8;"),
    "a numbered layer": ("eagle3", {}, renamed("midlayer", "layers.0"), "EAGLE-3"),
    "a prefix": ("eagle3", {}, renamed("^(?=midlayer|fc|norm)", "model."), "EAGLE-3"),
    "an embedding": ("eagle3", {}, with_zeros({"embed_tokens.weight": (VOCABULARY, HIDDEN)}), "its own embedding"),
    "no head": ("eagle3.1", {}, without("lm_head.weight"), "its own embedding; the model's head"),
    "what training left": ("eagle3.1", {}, with_zeros({"verifier_norm.weight": (HIDDEN,)}), "EAGLE-3"),
    "z-lab": ("dflash", {"tie_word_embeddings": True}, None, "DFlash .*layers 1, 7; a block of 8; .*the model's head"),
    # Its build_target_layer_ids(8, 2) is [1, 5].
    "z-lab's usual taps": ("dflash", {"dflash_config": {"mask_token_id": 7}}, None, "layers 2, 6;"),
    "speculators' DFlash": ("dflash-speculators", {}, None, "layers 1, 4, 7; a block of 5; .*head over 525"),
    "more heads than counted": ("medusa", {"medusa_num_heads": 2}, None, "Medusa .* 2 heads of 1 residual block"),
    "Medusa's prefix": ("medusa", {}, renamed("^", "medusa_head."), "4 heads"),
    "one matrix for all heads": (
        "medusa-vllm",
        {"original_lm_head": True},
        renamed(r"lm_heads\.\d", "lm_head"),
        "3 heads of 2 residual blocks",
    ),
    "ReDrafter": ("redrafter", {}, None, "ReDrafter .* 2 residual blocks; the model's embedding"),
}


@pytest.mark.parametrize("case", READ)
def test_check_shows_what_was_read(case: str, target: Path, tmp_path: Path) -> None:
    layout, changes, edit, expected = READ[case]
    drafter = reconfigure(write_drafter(tmp_path, layout, target, edit=edit), changes)
    lines = described(check(target, {"model.drafter": drafter}))
    assert f"in {drafter}, all tensors present" in lines and re.search(expected, lines, re.DOTALL), lines


def test_a_small_model_may_pad_its_vocabulary_and_rename_special_tokens(target: Path, tmp_path: Path) -> None:
    drafter = write_drafter(tmp_path, "model", target, {"vocab_size": VOCABULARY + 40})
    (drafter / "tokenizer.json").write_text((target / "tokenizer.json").read_text().replace("<|im_start|>", "<|a|>"))
    assert "small model" in described(check(target, {"model.drafter": drafter}))


@pytest.mark.parametrize(
    ("layout", "file"), [("eagle3", "pytorch_model.bin")] + [("medusa", "medusa_lm_head.pt")] * LONG
)
def test_a_pickle_is_refused_with_a_remedy_that_works(layout: str, file: str, target: Path, tmp_path: Path) -> None:
    settings = {"model.drafter": write_drafter(tmp_path, layout, target, file=file)}
    cause, remedy = refusal(target, settings).split("there run: python ")
    assert f"{file} is a PyTorch pickle" in cause
    subprocess.run([sys.executable, *shlex.split(remedy)], cwd=tmp_path, check=True)
    assert "all tensors present" in described(check(target, settings))


def test_check_plans_a_drafter_on_the_last_stage(target: Path, tmp_path: Path) -> None:
    """The CPU holds bf16 matrices as they are. A last stage that lacks the model's embedding needs a copy."""
    settings = {"model.drafter": write_drafter(tmp_path, "eagle3", target)}
    stored = (tmp_path / WEIGHTS_FILE).stat().st_size / MIB
    plain, drafting = check(target), check(target, settings)
    assert drafting.sizes("weights") == plain.sizes("weights")
    assert drafting.sizes("drafter") == [pytest.approx(stored, abs=0.07)]
    layer = 2 * 3 * 64 * 4  # keys and values of 3 heads, in float32
    assert drafting.sizes("KV per token")[0] >= plain.sizes("KV per token")[0] + layer
    staged = check(target, settings | {"world.pipeline_parallel": 2}).sizes("drafter")
    assert staged == [0, pytest.approx(stored + 2 * HIDDEN * VOCABULARY / MIB, abs=0.07)]


FP8 = "ct-fp8-blocks-weight-only"  # quantized activations would round differently
QUANTIZED = [("mtp@deepseek_v3", FP8), ("mtp@qwen3_5_moe", "ct-int4-32"), ("eagle3.1", "awq-32")]
MORE_QUANTIZED = [("mtp@glm4_moe", FP8), ("mtp@qwen3_next", "modelopt-nvfp4"), ("dflash", "gptq-sym-mislabelled")]


@pytest.mark.parametrize(("name", "scheme"), QUANTIZED + MORE_QUANTIZED * LONG)
def test_a_quantized_drafter_drafts_as_its_dequantized_weights_do(name: str, scheme: str, tmp_path: Path) -> None:
    """The projection at its input is quantized too, which lies outside the layers. An MTP layer is quantized with its
    model."""
    pair = write_pair(tmp_path, name)
    form = write_quantized(tmp_path, pair.drafter or pair.served, on(scheme, r"(?<!_a)_proj$|(^|\.)fc$"))
    assert any(module.endswith(("fc", "eh_proj")) for module in form.modules)
    logits = []
    for folder in (form.model, form.dequantized):
        each = replace(pair, drafter=folder) if pair.drafter else replace(pair, served=folder)
        run_tool("cpu", each, ["p:3:20,21,22,23,24", "d:3:25,26"], tmp_path / "logits")
        logits.append(np.fromfile(tmp_path / "logits", "<f4"))
    assert len(logits[0]) == 6 * VOCABULARY and np.abs(logits[0] - logits[1]).max() <= FLOAT32_WORST_ERROR


ROUNDED = [("mtp@qwen3_5", "fp8-blocks"), ("eagle3.1", "ct-fp8"), ("dflash", "ct-fp8")]
MORE_ROUNDED = [("mtp@qwen3_5", "ct-fp8"), ("eagle3.1", "fp8-blocks"), ("dflash", "fp8-blocks")]


@pytest.mark.parametrize(("name", "scheme"), ROUNDED + MORE_ROUNDED * LONG)
def test_a_drafter_with_fp8_activations_matches_their_simulation(name: str, scheme: str, tmp_path: Path) -> None:
    """Only the drafter is quantized. A value near a border may round the other way, so not every draft is exact."""
    import torch

    from tests.support.draft_oracle import Mtp, load_reference

    pair = write_pair(tmp_path, name)
    # With a scale for each row, the projection before the layers would be widened, and its weights rounded again.
    in_blocks = "blocks" in scheme
    modules = ("" if pair.drafter else r"^mtp\..*") + ("(_proj|fc)$" if in_blocks else "_proj$")
    form = write_quantized(tmp_path, pair.drafter or pair.served, on(scheme, modules))
    ours, exact = (
        replace(pair, drafter=folder) if pair.drafter else replace(pair, served=folder)
        for folder in (form.model, form.dequantized)
    )
    text, proposals = [20, 21, 22], []
    for line in run_tool("cpu", ours, ["p:3:20,21,22", "d:3:25,26"], tmp_path / "logits"):
        text = text + line["tokens"]
        proposals.append((text, line["drafts"]))
    logits = torch.from_numpy(np.fromfile(tmp_path / "logits", "<f4")).view(-1, VOCABULARY)
    reference = load_reference(exact.served, exact.drafter)

    def errors() -> torch.Tensor:
        return (logits - torch.cat([reference.logits(*proposal) for proposal in proposals])).abs().amax(-1)

    unrounded = errors()
    rounded = functools.partial(fake_quantize_inputs, [], in_blocks)
    reference.round_input = lambda module, x: rounded(x) if in_blocks or module not in ("fc", "eh_proj") else x
    if isinstance(reference, Mtp):
        for module in reference.copy.get_decoder().layers[reference.index].modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda _, inputs: rounded(*inputs))
    simulated = errors()
    print(unrounded, simulated)
    assert (simulated <= FLOAT32_WORST_ERROR).sum() >= len(simulated) / 2 and simulated.max() < unrounded.max()
    assert unrounded.min() > FLOAT32_WORST_ERROR


# What is refused.

NESTED = drafter_config("eagle3.1", {"hidden_size": HIDDEN, "vocab_size": VOCABULARY} | DEEP)[
    "transformer_layer_config"
]
REFUSED: list[tuple[str, Config, Edit | None, str]] = [
    ("eagle3", {"hidden_size": 256}, None, "hidden_size is 256, but the model's hidden size is 128"),
    ("eagle3", {"target_hidden_size": 256}, None, "target_hidden_size is 256, but the model's hidden size is 128"),
    (
        "eagle3",
        {"hidden_size": 64, "target_hidden_size": 128},
        None,
        "has no embed_tokens, and cannot take the model's",
    ),
    ("eagle3", {"vocab_size": 601}, None, "vocab_size is 601, but the model's vocabulary size is 600"),
    ("eagle3", {"draft_vocab_size": 601}, None, "draft_vocab_size is 601, but the model's vocabulary size is only 600"),
    ("eagle3", {TAPS: [2, 4, 9]}, None, "the model has 8 layers, so each must be from 0 to 8"),
    ("eagle3", {"eagle_config": {TAPS: [1, 4, 8]}}, None, "the model has 8 layers, so each must be from 0 to 7"),
    ("eagle3", {TAPS: []}, None, "must list 1 to 16 layers"),
    ("eagle3", {TAPS: [2, 4]}, None, r"fc.weight has shape \[128, 384\].*\[128, 256\]"),
    ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, None, "use_aux_hidden_state is false"),
    ("eagle3", {"kv_lora_rank": 512}, None, "not with latent attention"),
    ("eagle3", {}, with_entry("d2t", 524, lambda _: 76), "entry 524 of d2t is 76, which leads outside the model's 600"),
    ("eagle3", {}, with_entry("d2t", 3, lambda _: -4), "entry 3 of d2t is -4, which leads outside"),
    ("eagle3", {}, with_entry("d2t", 3, lambda _: 1 << 32), "entry 3 of d2t is 4294967296"),
    ("eagle3", {}, with_entry("d2t", 9, lambda map: map[8] - 1), "entries 8 and 9 of d2t both lead to token"),
    ("eagle3", {}, with_zeros({"d2t": (525,)}), "d2t is stored as BF16"),
    ("eagle3", {}, without("d2t"), "lack the tensor d2t"),
    ("eagle3", {}, without("lm_head.weight"), "lack the tensor lm_head.weight"),
    ("eagle3", {}, without("midlayer.hidden_norm.weight"), "lack the tensor midlayer.hidden_norm.weight"),
    ("eagle3", {"draft_vocab_size": ...}, None, "small model, which must have the model's tokenizer"),
    ("eagle3", {"architectures": ["EagleLlamaForCausalLM"]}, None, "that is EAGLE-1 or EAGLE-2"),
    ("eagle3.1", {}, without("layers.0.hidden_norm.weight"), "lack the tensor layers.0.hidden_norm.weight"),
    ("eagle3.1", {"fc_norm": False}, None, "tensor fc_norm.0.weight is no part of the EAGLE-3 drafter"),
    ("eagle3.1", {"norm_before_fc": True}, None, "exclude each other"),
    ("eagle3.1", {"transformer_layer_config": NESTED | {"hidden_size": 64}}, None, "It was trained for tiny/target$"),
    ("eagle3.1", {"transformer_layer_config": NESTED | {"model_type": "gemma2"}}, None, "only llama and qwen3"),
    ("eagle3.1", {"transformer_layer_config": ...}, None, "transformer_layer_config is missing"),
    ("eagle3.1", {"speculators_model_type": "peagle"}, None, "that is P-EAGLE"),
    ("eagle3.1", {"speculators_model_type": "hydra"}, None, "only eagle3 and dflash are supported"),
    ("dflash", {"architectures": ["DFlash2DraftModel"]}, None, "that is DFlash 2. The supported drafters are"),
    ("dflash", {"dflash_config": {"mask_token_id": 7, "selector_rank": 256}}, None, "that makes it DFlash 2"),
    ("dflash", {"num_target_layers": 36}, None, "num_target_layers is 36, but the model's number of layers is 8"),
    ("dflash", {"dflash_config": {"mask_token_id": 600}}, None, "mask_token_id is 600"),
    ("dflash", {"dflash_config": {}}, None, "mask_token_id is missing"),
    ("dflash", {"block_size": 1}, None, "block_size is 1"),
    ("dflash-speculators", {"speculators_model_type": "dspark"}, None, "that is DSpark"),
    ("medusa", {"medusa_num_heads": 5}, None, "lack the tensor 4.0.linear.weight"),
    ("medusa", {}, with_zeros({"1.1.weight": (32000, HIDDEN)}), r"\[32000, 128\].*It was trained for tiny/target$"),
    ("medusa-vllm", {}, with_entry("token_map", 0, lambda _: 600), "entry 0 of token_map is 600"),
    ("redrafter", {"rnn": False}, None, "rnn_u.* is no part of the ReDrafter drafter"),
    ("redrafter", {"exit_dim": ...}, None, "exit_dim is missing"),
    ("model", {"vocab_size": 32000}, None, "its vocabulary has 32000 tokens, but the model's has 600"),
    (
        "model",
        {"model_type": "gpt2", "architectures": ..., "max_position_embeddings": ..., "n_positions": 64},
        None,
        "learned only 64 positions",
    ),
    ("model", {}, with_zeros({"fc.weight": (8, 8)}), "seems to be EAGLE-1 or EAGLE-2"),
    ("model", {"num_hidden_layers": 250}, None, "its 250 layers and the model's 8 are more than 256"),
]


@pytest.mark.parametrize(("layout", "changes", "edit", "cause"), REFUSED, ids=[row[3] for row in REFUSED])
def test_a_misfit_is_named(
    layout: str, changes: Config, edit: Edit | None, cause: str, target: Path, tmp_path: Path
) -> None:
    drafter = reconfigure(write_drafter(tmp_path, layout, target, edit=edit), changes)
    line = refusal(target, {"model.drafter": drafter})
    assert line.startswith("lockstepd: model.drafter: ") and re.search(cause, line), line


def test_a_small_model_with_another_tokenizer_stops_the_start(target: Path, tmp_path: Path) -> None:
    drafter = write_drafter(tmp_path, "model", target)
    tokenizer = json.loads((drafter / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["c"] = ids["c"], ids["a"]
    (drafter / "tokenizer.json").write_text(json.dumps(tokenizer))
    cause = f'its token {ids["c"]} is "c", but the model\'s is "a"'
    assert cause in Daemon(target, {"model.drafter": drafter}).refusal()


def test_each_rank_needs_a_head_of_the_drafter(target: Path, tmp_path: Path) -> None:
    drafter = write_drafter(tmp_path, "eagle3", target, {"num_attention_heads": 1, "num_key_value_heads": 1})
    line = refusal(target, {"model.drafter": drafter, "world.tensor_parallel": 2})
    assert "world.tensor_parallel is 2, but the drafter has only 1 query heads" in line


# Which drafter the settings choose.


@pytest.mark.parametrize("choice", ["off", "ngram"])
def test_without_a_use_for_it_the_drafter_is_not_even_looked_for(choice: str, target: Path, tmp_path: Path) -> None:
    done = run_lockstepd(*arguments(target, {"model.drafter": tmp_path / "absent", "scheduler.speculation": choice}))
    assert Report(done.stdout).line("drafter").startswith("none")
    assert f"model.drafter is not loaded, since scheduler.speculation is {choice}" in done.stderr


@pytest.mark.parametrize("family", ["llama", "glm4_moe"])
def test_only_auto_does_without_an_mtp_layer(family: str, tmp_path: Path) -> None:
    model = TARGETS[family](tmp_path, None)
    done = run_lockstepd(*arguments(model, None))
    assert (Report(done.stdout).line("drafter"), done.stderr) == ("none, so n-grams draft", "")
    assert re.search("but there is none: .* no MTP layer", refusal(model, {"scheduler.speculation": "drafter"}))


def test_auto_takes_the_mtp_layer_unless_it_is_damaged(tmp_path: Path) -> None:
    model = write_pair(tmp_path, "mtp@glm4_moe").served
    assert described(check(model)).startswith("MTP in the model's own files, all tensors present")
    weights = model / WEIGHTS_FILE
    weights.write_bytes(weights.read_bytes().replace(b".hnorm.", b".xnorm.", 1))
    cause = f"lack the tensor model.layers.{text_config_of(model)['num_hidden_layers']}.hnorm.weight"
    assert cause in refusal(model, {"scheduler.speculation": "drafter"})
    with Daemon(model) as daemon:
        assert re.search(f"only n-grams will draft.*{cause}", daemon.log())
        assert daemon.complete(**HOT)["usage"]["completion_tokens"] == HOT["max_tokens"]


def test_a_context_that_fits_only_without_the_mtp_layer_still_starts(tmp_path: Path) -> None:
    model = write_pair(tmp_path, "mtp@qwen3_5").served
    settings: dict[str, object] = {"scheduler.kv_cache_mb": 8, "world.tensor_parallel": 2}
    context = check(model, settings | {"scheduler.speculation": "ngram"}).line("context")
    settings["model.max_context"] = int(context.split()[0])
    assert "lowered" in context and "KV cache" in refusal(model, settings | {"scheduler.speculation": "drafter"})
    assert "left unused, so n-grams draft" in check(model, settings).text
    with Daemon(model, settings, world=2) as daemon:
        assert "MTP layer is left unused" in daemon.log()
        assert daemon.complete(**HOT)["usage"]["completion_tokens"] == HOT["max_tokens"]


def test_an_mtp_layer_that_nobody_asked_for_costs_no_context(tmp_path: Path) -> None:
    model = write_pair(tmp_path, "mtp@qwen3_5").served
    settings: dict[str, object] = {"scheduler.kv_cache_mb": 8, "world.tensor_parallel": 2}
    without, usual, asked = (
        int(check(model, settings | {"scheduler.speculation": choice}).line("context").split()[0])
        for choice in ("ngram", "auto", "drafter")
    )
    assert asked < usual == without
    with Daemon(model, settings, world=2) as daemon:
        assert f"MTP layer is left unused: it would lower the context to {asked} tokens" in daemon.log()
        assert daemon.get("/v1/models").json()["data"][0]["max_model_len"] == without
    assert "left unused" not in check(model, settings | {"model.max_context": asked}).text


def test_only_a_restart_changes_the_drafter(target: Path, tmp_path: Path) -> None:
    """Its folder starts at the file's, and a reload must not take it for a hub id once it is gone."""
    config, text = tmp_path / "lockstep.ini", "[model]\ndrafter = heads/eagle\n"
    drafter = write_drafter(tmp_path / "heads/eagle", "eagle3", target)
    config.write_text(text)
    with Daemon(target, arguments=["-c", config]) as daemon:
        shutil.rmtree(drafter)
        assert reload(daemon, config, text) == "reloaded the config"
        assert "a restart is needed to change model.drafter" in reload(daemon, config, "")


def test_a_drafter_from_the_hub(target: Path, tmp_path: Path) -> None:
    published = write_drafter(tmp_path / "published", "medusa", target, file="medusa_lm_head.safetensors")
    with contextlib.closing(Hub()) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        env |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "*"}
        fitting = hub.publish(published)
        assert "not downloaded yet" in described(check(target, {"model.drafter": REPOSITORY}, **env))
        hub.publish(reconfigure(published, {"hidden_size": 4096}))
        assert "hidden_size is 4096" in Daemon(target, {"model.drafter": REPOSITORY}, env=env).refusal()
        assert not any(request.on_file_server for request in hub.requests), "no weights have been fetched"
        pinned = {"model.drafter": f"{REPOSITORY}@{fitting}"}
        Daemon(target, pinned, env=env).ready().stop()
    lines = described(check(target, pinned, **env | {"HF_HUB_OFFLINE": "1"}))
    assert f"{fitting}, all tensors present" in lines


# Its identity.


def spoil_last_byte(folder: Path) -> Path:
    path = folder / WEIGHTS_FILE
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))
    return path


def accepted_by(daemon: Daemon) -> int:
    before = daemon.status()["accepted_tokens"]
    daemon.complete(**HOT)
    return daemon.status()["accepted_tokens"] - before


def test_new_ranks_get_the_drafter_that_the_daemon_started_with(target: Path, tmp_path: Path) -> None:
    drafter = write_drafter(tmp_path / "drafter", "eagle3", target)
    os.link(drafter / WEIGHTS_FILE, tmp_path / WEIGHTS_FILE)
    daemon = Daemon(target, {"model.drafter": drafter, "scheduler.speculation": "drafter"}, world=2).ready()
    assert daemon.status()["model"]["content_hash"] == content_hash(target)
    assert f"its drafter is {drafter}, of the kind EAGLE-3" in daemon.log()
    shutil.rmtree(drafter)
    wait_for_incarnation(daemon, kill(daemon))
    assert accepted_by(daemon) > 0
    spoil_last_byte(tmp_path)
    kill(daemon)
    assert f"{drafter / WEIGHTS_FILE} has been overwritten since the daemon started" in last_words(daemon)


def test_all_nodes_must_have_the_same_drafter(target: Path, port: int, tmp_path: Path) -> None:
    (tmp_path / "secret").write_text("a secret for the tests")
    shared: Settings = {"world.nodes": 2, "world.rendezvous": f"127.0.0.1:{port}", "world.pipeline_parallel": 2}
    shared = {**shared, "world.secret_file": tmp_path / "secret", "world.tensor_parallel": 1}

    def node(rank: int, drafter: Path | None) -> Daemon:
        return Daemon(target, {**shared, "world.node_rank": rank, "model.drafter": drafter}, world=2)

    drafter = write_drafter(tmp_path / "drafter", "eagle3", target)
    front, copy = node(0, drafter), shutil.copytree(drafter, tmp_path / "elsewhere")
    assert "its drafter is none, but node 0's is EAGLE-3" in last_words(node(1, None))
    assert "also the drafter's) is" in last_words(node(1, reconfigure(copy, {TAPS: [1, 2, 3]})))
    spoil_last_byte(reconfigure(copy, {TAPS: ...}))
    assert "its drafter's weights differ from node 0's" in last_words(node(1, copy))
    spoil_last_byte(copy)
    other = node(1, copy)
    assert front.ready().complete(**HOT)["usage"]["completion_tokens"] == HOT["max_tokens"]
    front.stop()
    assert other.wait() == 0
