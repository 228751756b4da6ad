"""FP8 weights and KV against transformers and PEFT with the same rounding simulated."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import pytest

from tests.fixtures.adapters import PROJECTIONS, save_with_peft, write_adapter
from tests.fixtures.checkpoints import Config, make_config, write_checkpoint
from tests.fixtures.fp8 import Matrices, rewrite, save_with_torch, vary_rows, write_widened
from tests.support.adapters import Served, ask_together, judge
from tests.support.daemon import Daemon
from tests.support.fp8 import Fp8Oracle, faults, score_short_prompts
from tests.support.oracle import Oracle, ask, ask_at_once, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

Serve = Callable[..., Daemon]

VOCAB_SIZE = 777
# Heads split unevenly on two ranks and on three. The MLP is padded, and a third rank has little of it.
HEADS: Config = {"hidden_size": 160, "num_attention_heads": 5, "num_key_value_heads": 1}
SHAPE: Config = HEADS | {"intermediate_size": 150, "vocab_size": VOCAB_SIZE}
BIASES: Config = {"attention_bias": True, "mlp_bias": True}
WEIGHTS, KV = {"model.quantization": "fp8"}, {"model.kv_dtype": "fp8"}
MODES = {"weights": WEIGHTS, "kv": KV, "both": WEIGHTS | KV}
SMALL_BATCHES = {"scheduler.max_sequences": 24, "scheduler.max_batch_tokens": 256, "lora.memory_mb": 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("fp8"), "llama", SHAPE | BIASES, edit=vary_rows)


def oracle_for(model: Path, mode: str, world: int, quantizes_inputs: bool = True) -> Fp8Oracle:
    return Fp8Oracle(model, weights=mode != "kv", kv=mode != "weights", world=world, quantizes_inputs=quantizes_inputs)


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("mode", MODES)
def test_matches_the_simulation(mode: str, world: int, model: Path, serve: Serve, backend: str) -> None:
    answers = score_short_prompts(serve(model, MODES[mode], world=world), VOCAB_SIZE)
    assert not faults(oracle_for(model, mode, world).compare(answers), backend)


def test_head_norms_a_window_and_a_tied_head(serve: Serve, backend: str, tmp_path: Path) -> None:
    """Here the third rank has no part of the MLP."""
    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    shape = {"head_dim": 128, "intermediate_size": 77, "tie_word_embeddings": True, "vocab_size": VOCAB_SIZE}
    model = write_checkpoint(tmp_path, "qwen3", shape | window, edit=vary_rows)
    answers = score_short_prompts(serve(model, MODES["both"], world=3), VOCAB_SIZE)
    assert not faults(oracle_for(model, "both", 3).compare(answers), backend)


@pytest.fixture(scope="module")
def dora(model: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    options = {"use_dora": True, "target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"]}
    return save_with_peft(tmp_path_factory.mktemp("dora"), model, options)


@pytest.mark.parametrize(("mode", "world"), [("weights", 1), ("kv", 2), ("both", 1), ("both", 2), ("both", 3)])
def test_adapters_match_peft(mode: str, world: int, model: Path, dora: Path, serve: Serve, backend: str) -> None:
    answers = score_short_prompts(serve(model, MODES[mode] | {"adapter.a.path": dora}, world=world), VOCAB_SIZE, "a")
    oracle = oracle_for(model, mode, world)
    assert not faults(oracle.compare(answers, dora), backend)
    assert oracle.compare(answers).faults(float32=False), "the base must not pass for the adapter"


def ask_in_small_steps(daemon: Daemon, streams: int, names: list[str | None]) -> list[Served]:
    """No step has more than 12 rows."""
    served = []
    for turn in range(4):
        prompts = random_prompts([12 // streams] * streams, VOCAB_SIZE, seed=turn)
        asked = [names[(turn + index) % len(names)] for index in range(streams)]
        answers = ask_at_once(daemon, [(prompt, 10, True, name) for prompt, name in zip(prompts, asked, strict=True)])
        served += zip(asked, answers, strict=True)
    return served


def ask_in_large_steps(daemon: Daemon, names: list[str | None]) -> list[Served]:
    """Prompts of more than 16 rows, and then as many streams. A step without adapters takes other kernels."""
    served = []
    tokens = 12 if daemon.backend == "cpu" else 160  # a GPU needs long outputs for the streams to overlap
    for some in [[None], names][: len(names)]:
        served += [(some[-1], ask(daemon, *random_prompts([n], VOCAB_SIZE), 2, True, some[-1])) for n in (17, 35)]
        prompts = random_prompts([2] * 20, VOCAB_SIZE, seed=len(some))
        served += ask_together(daemon, [(some[index % len(some)], prompts[index]) for index in range(20)], tokens)
    return served


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "world", "adapted"), [("weights", 1, True), ("both", 1, False), ("both", 2, False)])
def test_one_stream_a_few_and_many(
    mode: str, world: int, adapted: bool, model: Path, serve: Serve, backend: str, tmp_path: Path
) -> None:
    """A GPU leaves the inputs of small steps unrounded. Where a few such steps fall among large ones, that is as far
    from the truth as the simulation in bfloat16 is, whose flips leave little of the truth's rounding."""
    names: list[str | None] = [None, "a"] if adapted else [None]
    adapter = {"adapter.a.path": write_adapter(tmp_path / "a", make_config("llama", SHAPE))} if adapted else {}
    daemon = serve(model, MODES[mode] | SMALL_BATCHES | adapter, world=world)
    small = {"one": ask_in_small_steps(daemon, 1, names), "a few": ask_in_small_steps(daemon, 3, names)}
    large = {"many": ask_in_large_steps(daemon, names)}
    daemon.stop()
    comparisons = judge(oracle_for(model, mode, world, quantizes_inputs=backend == "cpu"), tmp_path, small)
    comparisons |= judge(oracle_for(model, mode, world), tmp_path, large)
    found = {title: faults(comparison, backend) for title, comparison in comparisons.items()}
    assert not any(found.values()), found


@pytest.mark.gpu
def test_stored_weights_with_an_ignored_matrix(model: Path, serve: Serve, backend: str, tmp_path: Path) -> None:
    """The gated GEMM of the first layer then feeds one that is not in FP8."""
    matrices = save_with_torch(tmp_path / "fp8", model, by_rows=False, ignored=["model.layers.0.mlp.down_proj"])
    daemon = serve(tmp_path / "fp8", SMALL_BATCHES)
    served = ask_in_large_steps(daemon, [None])
    daemon.stop()
    oracle = Fp8Oracle(write_widened(tmp_path / "wide", model, matrices), stored=matrices)
    assert not faults(oracle.compare([answer for _, answer in served]), backend)


def test_answers_do_not_depend_on_batch_chunks_or_cache(model: Path, serve: Serve) -> None:
    requests = [(prompt, 6, False) for prompt in random_prompts([3, 31, 33, 70, 130], VOCAB_SIZE)]
    crowded = serve(model, MODES["both"] | {"scheduler.max_batch_tokens": 13}, world=2)
    roomy = serve(model, MODES["both"], world=2)
    alone = [ask(roomy, *request) for request in requests]
    assert ask_at_once(crowded, requests) == alone
    assert ask_at_once(crowded, requests) == alone
    assert roomy.complete(requests[-1][0], max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] == 128


@pytest.mark.parametrize("world", [1, 3])
def test_loading_rounds_to_the_bits_of_torch(world: int, serve: Serve, tmp_path: Path) -> None:
    """With matrices that are read in several pieces, and cut by rows and by columns."""
    wide = {"intermediate_size": 70001, "num_hidden_layers": 1} if world == 1 else {"intermediate_size": 5001}
    source = write_checkpoint(tmp_path / "source", overrides=wide, dtype="f16", edit=vary_rows)
    save_with_torch(tmp_path / "fp8", source)
    rounded, stored = serve(source, WEIGHTS, world=world), serve(tmp_path / "fp8", world=world)
    assert ask(rounded, range(5, 15), 3) == ask(stored, range(5, 15), 3)


# A change to one matrix's scales, and whether even a GPU's bounds must catch it.
PLANTS = {
    "from the next row": (lambda scales: scales.roll(1), True),
    "halved": (lambda scales: scales / 2, True),
    "1% too large": (lambda scales: scales * 1.01, False),
}


@pytest.mark.parametrize("plant", PLANTS)
def test_wrong_scale_is_caught(plant: str, model: Path, serve: Serve, tmp_path: Path) -> None:
    how, is_gross = PLANTS[plant]

    def edit(tensors: Matrices) -> None:
        name = "model.layers.0.self_attn.v_proj.weight_scale"
        tensors[name] = how(tensors[name])

    save_with_torch(tmp_path / "right", model)
    daemon = serve(rewrite(tmp_path / "wrong", tmp_path / "right", edit))
    comparison = oracle_for(model, "weights", 1).compare(score_short_prompts(daemon, VOCAB_SIZE))
    assert faults(comparison, "cuda" if is_gross else "cpu")


@pytest.mark.parametrize("mode", ["weights", "kv"])
def test_setting_takes_effect(mode: str, model: Path, serve: Serve) -> None:
    assert Oracle(model).compare(score_short_prompts(serve(model, MODES[mode]), VOCAB_SIZE)).faults(float32=False)
