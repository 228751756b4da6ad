"""Adapters on experts and routers against PEFT: on each way of sharing out experts, in one batch with the base."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from tests.fixtures.adapters import Options, adapt_with_peft
from tests.fixtures.checkpoints import write_checkpoint
from tests.fixtures.expert_adapters import ROUTERS, STACKS, keep_routes, with_expert_modules, with_literal_targets
from tests.fixtures.vocabularies import TOKENS
from tests.support.adapters import (
    MARGIN,
    Serve,
    Suite,
    Suites,
    ask_each,
    ask_together,
    check_all,
    judge,
    load_adapter,
    times_the_tolerance,
)
from tests.support.daemon import LONG
from tests.support.faults import kill, wait_for_incarnation
from tests.support.layouts import Layout
from tests.support.oracle import Oracle, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EVERY_PARAMETER: Options = {"target_modules": ["q_proj"], "target_parameters": [*STACKS["target_parameters"], *ROUTERS]}
ATTENTION: Options = {"target_modules": ["q_proj", "v_proj"]}
# It changes the choice of experts, so it has ties that only float32 breaks as PEFT does.
STRONG_ROUTER = "router"


@dataclass(frozen=True)
class Base:
    family: str
    kinds: dict[str, Options] = field(default_factory=lambda: {"all": EVERY_PARAMETER | {"r": 5}})
    rebuild: Callable[[Any], Any] = lambda model: model  # what transformers' model becomes before PEFT sees it
    down_gain: float = 1


BASES = {
    "qwen3_moe": Base(
        "qwen3_moe",
        {
            "all-linear": {"r": 12, "target_modules": "all-linear"},
            "gate-up": {"r": 3, "target_modules": [], "target_parameters": ["gate_up_proj"], "use_rslora": True},
            "down": {"r": 24, "target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"]},
            "attention": ATTENTION,
            STRONG_ROUTER: {"target_modules": ["gate"]},
        },
    ),
    # Its shared expert and dense layer are modules, beside the parameters. It has 12 experts, in groups.
    "glm4_moe": Base(
        "glm4_moe",
        {
            "all": EVERY_PARAMETER | {"target_modules": ["gate_proj", "up_proj", "o_proj"]},
            "shared": {"target_modules": r".*\.shared_experts\..*_proj"},
        },
        rebuild=with_literal_targets,
    ),
    # Gate and up alternate, and the experts and the router have biases.
    "gpt_oss": Base("gpt_oss", down_gain=0.12),
    **{family: Base(family) for family in ("mixtral", "granitemoe", "minimax_m2")},
    "qwen3_moe-modules": Base(
        "qwen3_moe",
        {
            "all-linear": {"r": 4, "target_modules": "all-linear"},
            "some-experts": {
                "target_modules": r".*\.experts\.([0-2]\.up_proj|[2-6]\.down_proj|[27]\.gate_proj)",
                "rank_pattern": {r"2\.up_proj": 17, r"5\.down_proj": 1},
                "alpha_pattern": {r"2\.gate_proj": 40},
            },
            "dora": {"use_dora": True, "target_modules": ["gate_proj", "up_proj", "down_proj"]},
        },
        rebuild=with_expert_modules,
    ),
    "mixtral-modules": Base(
        "mixtral", {"all": {"target_modules": ["w1", "w2", "w3", "gate"]}}, rebuild=with_expert_modules
    ),
}

# Ranks in each stage, among how many the experts are dealt, and stages.
WORLDS = {
    "1": (1, 1, 1),
    "2-by-width": (2, 1, 1),
    "2-dealt": (2, 2, 1),
    "3-by-width": (3, 1, 1),
    "3-dealt": (3, 3, 1),
    "4-by-width": (4, 1, 1),
    "4-both": (4, 2, 1),
    "4-dealt": (4, 4, 1),
    "pipeline": (2, 2, 2),
}
OFTEN = [
    ("qwen3_moe", "4-both"),
    ("qwen3_moe", "pipeline"),
    ("gpt_oss", "2-by-width"),
    ("qwen3_moe-modules", "3-dealt"),
    ("glm4_moe", "3-by-width"),
]
ON_GPU = [*OFTEN, ("qwen3_moe", "1")]
SETTINGS = {"scheduler.max_sequences": 48, "scheduler.max_batch_tokens": 256, "lora.memory_mb": 32}


def cases() -> list[Any]:
    """The CPU runs the same code for the others, so they are left to a GPU and to the long run."""
    marks = {
        case: [pytest.mark.gpu] if LONG or case in OFTEN else [pytest.mark.gpu, pytest.mark.gpu_only] for case in ON_GPU
    }
    chosen = itertools.product(BASES, WORLDS) if LONG else ON_GPU
    return [pytest.param(*case, marks=marks.get(case, [])) for case in chosen]


class RebuiltOracle(Oracle):
    def __init__(self, model: Path, base: Base) -> None:
        super().__init__(model)
        self.base = base

    def _load(self, dtype: str) -> Any:
        return self.base.rebuild(super()._load(dtype))


@pytest.fixture(scope="module")
def suites(tmp_path_factory: pytest.TempPathFactory) -> Suites:
    @functools.cache
    def write(name: str) -> Suite:
        base, folder = BASES[name], tmp_path_factory.mktemp(name)
        model = write_checkpoint(folder / "model", base.family)
        for seed, (kind, options) in enumerate(base.kinds.items()):
            dtype = ("bf16", "f32", "f16")[seed % 3]
            adapt_with_peft(RebuiltOracle(model, base).float32, options, dtype=dtype, seed=seed).save_pretrained(
                folder / kind
            )
            if kind != STRONG_ROUTER:
                keep_routes(folder / kind, base.down_gain)
        paths = {f"adapter.{kind}.path": folder / kind for kind in base.kinds}
        return Suite(RebuiltOracle(model, base), folder, SETTINGS | paths)

    return write


def kinds_of(base: str, backend: str) -> list[str]:
    return [kind for kind in BASES[base].kinds if backend == "cpu" or kind != STRONG_ROUTER]


@pytest.mark.parametrize(("base", "world"), cases())
def test_each_kind_matches_peft(base: str, world: str, suites: Suites, serve: Serve, backend: str) -> None:
    suite, (ranks, dealt, stages), kinds = suites(base), WORLDS[world], kinds_of(base, backend)
    layout = Layout(ranks, stages).settings | {"world.expert_parallel": dealt}
    daemon = serve(suite.oracle.model, suite.settings | layout, world=ranks * stages)
    assert len(daemon.ranks()) == ranks * stages
    groups = ask_each(daemon, [None, *kinds], random_prompts((45, 6), TOKENS), 8)
    daemon.stop()
    check_all(judge(suite.oracle, suite.directory, groups), backend)

    moved = {kind: times_the_tolerance(suite.oracle.compare([answer for _, answer in groups[kind]])) for kind in kinds}
    print(f"distances from the base, in tolerances: {moved}")
    assert min(moved.values()) >= MARGIN


@pytest.mark.gpu
def test_mixed_batch_gives_each_what_it_gets_alone(suites: Suites, serve: Serve, backend: str) -> None:
    """Steps are short, so that chunks of prompts share them with decodes. A GPU needs long outputs to overlap."""
    suite, names = suites("qwen3_moe"), [*kinds_of("qwen3_moe", backend), None]
    daemon = serve(suite.oracle.model, suite.settings | {"scheduler.max_batch_tokens": 64})
    requests = list(zip(itertools.cycle(names), random_prompts([1 + index * 7 % 31 for index in range(20)], TOKENS)))
    tokens = 24 if backend == "cpu" else 160
    alone = [ask_together(daemon, [request], 24)[0] for request in requests[: 20 if backend == "cpu" else len(names)]]
    batches = {f"{count} at once": ask_together(daemon, requests[:count], tokens) for count in (len(names), 20)}
    daemon.stop()
    if backend == "cpu":
        for title, batch in batches.items():
            assert batch == alone[: len(batch)], title
    else:
        check_all(judge(suite.oracle, suite.directory, {"alone": alone, **batches}), backend)


def test_adapters_loaded_later_on_unevenly_dealt_experts(suites: Suites, serve: Serve) -> None:
    """Three ranks hold 3, 3 and 2 experts, and get the adapters again after a recovery."""
    suite, kinds, prompts = suites("qwen3_moe"), kinds_of("qwen3_moe", "cpu"), random_prompts((45, 6), TOKENS)
    settings = SETTINGS | {"lora.directory": suite.directory, "lora.memory_mb": 1, "world.expert_parallel": 3}
    daemon = serve(suite.oracle.model, settings, world=3)
    for kind in kinds:
        load_adapter(daemon, kind, kind, in_place=True)
    groups = ask_each(daemon, kinds, prompts, 8)
    wait_for_incarnation(daemon, kill(daemon, 2))
    assert ask_each(daemon, kinds, prompts, 8) == groups
    daemon.stop()
    check_all(judge(suite.oracle, suite.directory, groups), "cpu")
