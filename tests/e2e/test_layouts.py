"""Tensor x pipeline layouts against transformers and PEFT."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import pytest

from tests.fixtures.adapters import PROJECTIONS, save_with_peft
from tests.fixtures.checkpoints import Config, write_checkpoint
from tests.fixtures.fp8 import vary_rows
from tests.support.adapters import Served, check_all, judge
from tests.support.daemon import Daemon
from tests.support.fp8 import Fp8Oracle
from tests.support.layouts import Layout
from tests.support.oracle import Oracle, ask, ask_at_once, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

Serve = Callable[..., Daemon]

VOCAB_SIZE = 777
# Three stages take the layers unevenly, and three ranks the heads. The head is tied to an embedding on another stage.
SHAPE: Config = {"num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": VOCAB_SIZE}
TIED: Config = {"tie_word_embeddings": True}
LAYOUTS = [Layout(4, 1), Layout(1, 4), Layout(2, 2), Layout(1, 3), Layout(3, 2), Layout(8, 1)]
# A step takes its stage's share of the tokens. Without scores to return, these prompts each run as one.
STEP_TOKENS = 320
UNSCORED_PROMPTS = (301, 77)
LOGGED_METHODS = {"nccl": "small collectives use NCCL", "peer": "small collectives use peer memory"}

CASES = [
    pytest.param(layout, method, id=f"{layout}-{method}", marks=[pytest.mark.gpu_only] * (method == "peer"))
    for layout in LAYOUTS
    for method in (["nccl", "peer"] if layout.tensor > 1 else ["auto"])
]


def start(serve: Serve, model: Path, layout: Layout, more: dict[str, object]) -> Daemon:
    small = {"scheduler.max_sequences": 4, "scheduler.kv_cache_mb": 32, "lora.memory_mb": 8}
    settings = layout.settings | small | {"scheduler.max_batch_tokens": STEP_TOKENS * layout.stages} | more
    return serve(model, settings, world=layout.ranks)


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("layouts"), "llama", SHAPE | TIED | {"attention_bias": True})


@pytest.fixture(scope="module")
def adapters(model: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("adapters")
    save_with_peft(folder / "a", model, {"target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"]})
    return folder


@pytest.fixture(scope="module")
def oracle(model: Path) -> Oracle:
    return Oracle(model)


def ask_in_steps_of_each_size(daemon: Daemon, name: str | None) -> list[Served]:
    """Ranks reduce in one way up to 256 rows, and in another above."""
    long_prompts = random_prompts(UNSCORED_PROMPTS, VOCAB_SIZE)
    with daemon.turn():
        before = daemon.status()["steps"]
        answers = [ask(daemon, prompt, 3, False, name) for prompt in long_prompts]
        assert daemon.status()["steps"] - before == 3 * len(long_prompts)
    short_prompts = random_prompts((2, 9, 31), VOCAB_SIZE, seed=1)
    answers += ask_at_once(daemon, [(prompt, 6, True, name) for prompt in short_prompts])
    return [(name, answer) for answer in answers]


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "method"), CASES)
def test_layout_matches_transformers_and_peft(
    layout: Layout, method: str, model: Path, adapters: Path, oracle: Oracle, serve: Serve, backend: str
) -> None:
    daemon = start(serve, model, layout, {"world.collectives": method, "adapter.a.path": adapters / "a"})
    groups = {name or "base": ask_in_steps_of_each_size(daemon, name) for name in (None, "a")}
    daemon.stop()
    if backend == "cuda" and layout.tensor > 1:
        assert LOGGED_METHODS[method] in daemon.log()
    check_all(judge(oracle, adapters, groups), backend)


@pytest.mark.gpu
def test_fp8_on_two_stages_of_two_ranks(serve: Serve, backend: str, tmp_path: Path) -> None:
    """Every prompt has the rows from which a GPU rounds inputs, and there is no decode, in which it would not."""
    model = write_checkpoint(tmp_path, "llama", SHAPE, edit=vary_rows)
    daemon = start(serve, model, Layout(2, 2), {"model.quantization": "fp8", "model.kv_dtype": "fp8"})
    with daemon.turn():
        answers = [ask(daemon, prompt, 0) for prompt in random_prompts((17, 18, 20, 33, 40), VOCAB_SIZE)]
        answers += [ask(daemon, prompt, 1, False) for prompt in random_prompts(range(257, 273), VOCAB_SIZE, seed=1)]
    daemon.stop()
    comparison = Fp8Oracle(model, weights=True, kv=True, world=2).compare(answers)
    print(comparison)
    assert not comparison.faults(float32=False)
