"""Drafters over HTTP: whether their drafts hit, miss or do both, no answer changes.

On the CPU each answer must have the bits that it has without drafts. On a GPU the rows of a step change the rounding,
so there transformers judges the logprobs. Where noise decides the tokens, those must still be the CPU's.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.e2e.test_families import longrope
from tests.e2e.test_structured_output_gpu import HELD, SCHEMA
from tests.fixtures.adapters import save_with_tokens, write_adapter
from tests.fixtures.checkpoints import Tensors, write_checkpoint
from tests.fixtures.drafters import DEEP, TEMPERATURES, text_config_of, two_tokens, write_drafter
from tests.fixtures.embedders import add_sentence_files
from tests.fixtures.schemas import of
from tests.fixtures.vocabularies import TOKENS, UNKNOWN_ID
from tests.support.daemon import LONG, Daemon, Json, Settings, daemons, wait_until
from tests.support.drafting import (
    EVERY_DRAFTER,
    EXACT,
    KINDS,
    OFF,
    Pair,
    answers_of,
    check_ends_inside_drafts,
    counted,
    same_choices,
    write_pair,
)
from tests.support.embeddings import embed
from tests.support.faults import Listeners, expect_undisturbed, kill, wait_for_incarnation
from tests.support.layouts import Layout
from tests.support.oracle import Oracle, random_prompts
from tests.support.simulated import Machine

CHUNKED = {"scheduler.max_sequences": 8, "scheduler.max_batch_tokens": 72, "scheduler.kv_cache_mb": 64}
HOT, WARM = ({"temperature": TEMPERATURES[outcome]} for outcome in ("hit", "both"))
# The least and the most of the drafted tokens that may be accepted. A reduced vocabulary lacks an eighth of the tokens.
SHARES = {"miss": (0, 0.1), "both": (0.05, 0.8), "hit": (0.55, 1)}
ONE_RANK = Layout(1, 1)
MOST_LAZY_GRAPHS = 96
gpu = pytest.mark.gpu


def prompts_of(*lengths: int, seed: int = 0) -> list[list[int]]:
    return random_prompts(lengths, TOKENS, seed)


@dataclass
class Rig:
    """A daemon that drafts, and one on the CPU that does not."""

    pair: Pair
    drafting: Daemon
    plain: Daemon
    oracle: Oracle

    def check(self, prompts: list[list[int]], adapter: Path | None = None, **fields: object) -> Json:
        """Gives the rise of the counts, with the choices."""
        fields = EXACT | {"model": adapter.name if adapter else self.drafting.model_name} | fields
        with self.drafting.turn(), counted(self.drafting) as rise:
            reply = self.drafting.complete(prompts, **fields)
        print(fields, rise)
        if self.drafting.backend == "cpu":
            assert reply["choices"] == self.plain.complete(prompts, **fields)["choices"]
            return rise | reply
        answers = answers_of(prompts, reply)
        if fields["temperature"] == HOT["temperature"] and "regex" not in fields:
            # Rounding changes a token in some thousands, and that changes a few in a hundred after it.
            expected = answers_of(prompts, self.plain.complete(prompts, **fields))
            assert np.equal(*([answer.generated for answer in each] for each in (answers, expected))).mean() > 0.9
        comparison = self.oracle.compare(answers, adapter)
        if fields["temperature"] or fields.keys() - {*EXACT, "model", "temperature", "max_tokens"}:
            comparison = dataclasses.replace(comparison, is_generated=np.zeros_like(comparison.is_generated))
        comparison.check("cuda")
        return rise | reply


Start = Callable[..., Rig]


@pytest.fixture
def start(backend: str, tmp_path: Path) -> Iterator[Start]:
    def both(pair: Pair | str, layout: Layout = ONE_RANK, settings: Settings | None = None) -> Rig:
        pair = write_pair(tmp_path, pair) if isinstance(pair, str) else pair
        shared = CHUNKED | {"model.name": "tiny"} | dict(settings or {})
        drafting = serve(pair.served, pair.settings | shared | layout.settings, world=layout.ranks)
        # The order of a sum over ranks is part of the bits.
        ranks = layout.tensor if backend == "cpu" else 1
        plain = serve(pair.target, shared | OFF | {"model.drafter": None}, world=ranks, backend="cpu", env=one_thread)
        return Rig(pair, drafting, plain, Oracle(pair.target))

    one_thread = {"OMP_NUM_THREADS": "1"}
    with daemons(backend) as serve:
        yield both


def cases(usual: list[tuple[str, Layout]], on_gpu: int, more: list[tuple[str, Layout]]) -> list[object]:
    """The first so many also run on a GPU. `more` are for the long run."""
    every = dict.fromkeys(usual + more * LONG)
    return [pytest.param(*case, marks=[gpu] * (index < on_gpu)) for index, case in enumerate(every)]


def alone(*names: str) -> list[tuple[str, Layout]]:
    return [(name, ONE_RANK) for name in names]


ON_GPU = alone(*KINDS, "eagle3@windows", "mtp@qwen3_5_moe", "recurrent@qwen3_5")
ON_GPU += [("eagle3", Layout(2, 1)), ("mtp@qwen3_5", Layout(2, 1)), ("model", Layout(3, 1)), ("dflash", Layout(1, 2))]
ON_GPU += [("recurrent@qwen3_5", Layout(2, 1)), ("recurrent@windows", Layout(1, 2))]
ON_CPU = [(name, Layout(3, 1)) for name in KINDS] + [("medusa", Layout(2, 1)), ("eagle3.1", Layout(2, 2))]
ON_CPU += [("mtp@qwen3_next", Layout(1, 2)), ("model@windows", Layout(1, 2)), ("dflash@qwen3_5", ONE_RANK)]
EVERY_WORLD = [(name, layout) for name in KINDS for layout in (Layout(2, 1), Layout(1, 2), Layout(2, 2))]


@pytest.mark.parametrize(
    ("name", "layout"), cases(ON_GPU + ON_CPU, len(ON_GPU), alone(*EVERY_DRAFTER) + EVERY_WORLD), ids=str
)
def test_drafts_that_hit_miss_and_do_both(name: str, layout: Layout, start: Start) -> None:
    """The longest prompt is still in chunks while the others decode. Then a reply's next turn comes alone, and takes
    from the prefix cache rows that were drafts."""
    rig = start(name, layout)
    for seed, (outcome, (least, most)) in enumerate(SHARES.items()):
        prompts = prompts_of(1, 30, 85, seed=seed)
        rise = rig.check(prompts, max_tokens=24, temperature=TEMPERATURES[outcome])
        assert rise["drafted_tokens"] > 20 and least <= rise["accepted_tokens"] / rise["drafted_tokens"] <= most
    turn = prompts[2] + rise["choices"][2]["token_ids"] + [5, 6]
    rise = rig.check([turn], max_tokens=24, **WARM)
    assert rise["prefix_cache_hits"] >= 64 and rise["accepted_tokens"] > 0
    assert rig.drafting.status()["kv_pages_used"] == 0 == rig.plain.status()["drafted_tokens"]


@pytest.mark.parametrize(("name", "layout"), cases(alone("eagle3", "mtp@qwen3_5"), 2, alone(*KINDS)), ids=str)
def test_greedy_drafts_with_penalties(name: str, layout: Layout, start: Start, tmp_path: Path) -> None:
    """Both models have two tokens to choose from. A drafter knows nothing of penalties, so each row needs its own."""
    rig = start(write_pair(tmp_path, name, two_tokens), layout)
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.05, "presence_penalty": 0.2}
    for fields in ({}, penalties, {"logit_bias": {"301": 1.5}}):
        rise = rig.check(prompts_of(20, 45), max_tokens=40, temperature=0, **fields)
        assert 0 < rise["accepted_tokens"] < rise["drafted_tokens"]


@pytest.mark.parametrize(
    ("name", "layout"),
    cases([*alone(*KINDS), ("eagle3", Layout(3, 1)), ("model", Layout(1, 2))], 0, EVERY_WORLD),
    ids=str,
)
def test_a_reply_ends_inside_a_draft_as_it_does_without(name: str, layout: Layout, start: Start) -> None:
    rig = start(name, layout, {"model.max_context": 64})
    check_ends_inside_drafts(rig.drafting, rig.plain, *prompts_of(9), range(5, 13 if LONG else 9), **HOT)
    for tokens in range(52, 56):
        (choice,) = same_choices(rig.drafting, rig.plain, *prompts_of(tokens), max_tokens=64 - tokens, **HOT)
        assert choice["finish_reason"] == "length"
    same_choices(rig.drafting, rig.plain, *prompts_of(9), max_tokens=20, n=3, echo=True, top_k=300, top_p=0.9, **WARM)
    assert rig.drafting.status()["kv_pages_used"] == 0


@pytest.mark.parametrize("rows", [TOKENS - 40, TOKENS + 400])
@gpu
def test_a_small_model_may_pad_its_vocabulary_otherwise(rows: int, start: Start, tmp_path: Path) -> None:
    """Each model meets tokens for which it has no row."""
    target = write_pair(tmp_path, "model").target
    rig = start(Pair(target, target, write_drafter(tmp_path / "padded", "model", target, {"vocab_size": rows})))
    rise = rig.check([list(range(TOKENS - 50, TOKENS))], max_tokens=60, **HOT)
    assert 10 < rise["accepted_tokens"] <= rise["drafted_tokens"]


def test_a_drafter_samples_as_the_request_does(start: Start, tmp_path: Path) -> None:
    """A model that drafts for itself is always right, but only with the request's temperature, filters and noise."""
    target = write_pair(tmp_path, "model").target
    rig = start(Pair(target, target, target))
    for fields in (
        {"temperature": 0},
        {"temperature": 0.7},
        {"temperature": 1.5, "top_k": 5, "top_p": 0.8, "min_p": 0.1},
    ):
        rise = rig.check(prompts_of(3, 40), max_tokens=41, **fields)
        assert rise["accepted_tokens"] == rise["drafted_tokens"] >= 54


@gpu
def test_a_recurrent_drafter_keeps_its_state(start: Start, tmp_path: Path, backend: str) -> None:
    """A model that drafts for itself misses only if its second state goes wrong. The prompts of 71 and 72 tokens leave
    room for a new sample's row, and leave none. The next turns start from snapshots, which steps with drafts took."""
    target = write_pair(tmp_path, "recurrent@qwen3_5").target
    rig = start(Pair(target, target, target), settings={"scheduler.kv_cache_mb": 128})

    def check(prompts: list[list[int]], max_tokens: int) -> Json:
        rise = rig.check(prompts, max_tokens=max_tokens, temperature=1)
        # On a GPU the two round differently, since their batches differ.
        assert rise["accepted_tokens"] >= (1 if backend == "cpu" else 0.8) * rise["drafted_tokens"] > 0
        return rise

    for prompts in (prompts_of(71), prompts_of(72, seed=1), prompts_of(1, 16, 150, seed=2)):
        choices = check(prompts, 70)["choices"]
        turns = [prompt + choice["token_ids"] + [5] for prompt, choice in zip(prompts, choices, strict=True)]
        assert check(turns, 30)["prefix_cache_hits"] >= 128


@pytest.mark.parametrize(("name", "layout"), cases([("eagle3", ONE_RANK), ("model", Layout(2, 1))], 1, []), ids=str)
def test_an_adapter(name: str, layout: Layout, start: Start, tmp_path: Path) -> None:
    pair = write_pair(tmp_path, name)
    adapter = write_adapter(tmp_path / "tuned", text_config_of(pair.target))
    rig = start(pair, layout, {"adapter.tuned.path": adapter})
    tuned, base = (rig.check(prompts_of(10, 50), folder, max_tokens=30, **WARM) for folder in (adapter, None))
    assert 0 < tuned["accepted_tokens"] < tuned["drafted_tokens"] and tuned["choices"] != base["choices"]


@pytest.mark.parametrize(
    ("name", "layout"), cases(alone("eagle3", "mtp@glm4_moe_lite", "recurrent"), 3, alone(*KINDS)), ids=str
)
def test_a_crowd_and_a_long_context(name: str, layout: Layout, start: Start, backend: str) -> None:
    """As the crowd thins, a GPU passes through its graphs' sizes. It splits a long context among thread blocks."""
    rig = start(name, layout, {"scheduler.max_sequences": 40, "scheduler.max_batch_tokens": 512})
    rise = rig.check(prompts_of(*[4] * 45), max_tokens=10, **WARM)
    assert 0 < rise["accepted_tokens"] < rise["drafted_tokens"]
    rise = rig.check(prompts_of(1010 if backend == "cuda" or LONG else 250), max_tokens=24, **WARM)
    assert 0 < rise["accepted_tokens"] < rise["drafted_tokens"]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ["eagle3.1", "dflash", "model", "redrafter", "eagle3"][: 5 if LONG else 2])
def test_an_adapter_with_other_tokens(name: str, start: Start, tmp_path: Path) -> None:
    """The drafter has no row for a token that one adds, and drafts tokens that the other has dropped."""
    pair, ends = write_pair(tmp_path, name), {"modules_to_save": ["embed_tokens", "lm_head"]}
    sizes = {"grown": TOKENS + 60, "shrunk": 380}
    adapters = [save_with_tokens(tmp_path / key, pair.target, ends, size) for key, size in sizes.items()]
    rig = start(pair, settings={f"adapter.{path.name}.path": path for path in adapters} | {"lora.memory_mb": 16})
    for adapter, size in zip(adapters, sizes.values(), strict=True):
        rise = rig.check([[5, size - 1, 6]], adapter, max_tokens=80, presence_penalty=1, **HOT)
        assert size - 40 < max(rise["choices"][0]["token_ids"]) < size and rise["accepted_tokens"] > 20


@pytest.mark.parametrize("name", ["eagle3", "model"])
def test_a_reply_crosses_the_switch_of_longrope(name: str, start: Start, tmp_path: Path) -> None:
    """There all its rows are computed again, with other frequencies."""
    target = write_checkpoint(tmp_path / "target", "phi3", DEEP | {"head_dim": 96} | longrope(40))
    rig = start(Pair(target, target, write_drafter(tmp_path / "drafter", name, target)))
    assert rig.check(prompts_of(27, 28, 29, 30), max_tokens=40, **HOT)["accepted_tokens"] > 70


@pytest.mark.parametrize("name", ["eagle3", "recurrent"])
def test_embeddings_beside_drafts(name: str, start: Start, tmp_path: Path) -> None:
    """The drafter does not follow an input that is embedded, so a reply may not take that input's pages."""
    pair = write_pair(tmp_path, name)
    add_sentence_files(pair.target)
    rig, prompts = start(pair), prompts_of(70)
    assert (embed(rig.drafting, prompts) == embed(rig.plain, prompts)).all()
    after, fresh = (rig.check(prompts, max_tokens=60, cache_salt=salt, **WARM) for salt in (None, "fresh"))
    assert after["accepted_tokens"] == fresh["accepted_tokens"] > 0


GRAMMARS = [*alone("eagle3", "mtp@qwen3_5", "recurrent"), ("dflash", Layout(2, 1)), ("model", Layout(1, 2))]


@pytest.mark.parametrize(("name", "layout"), cases(GRAMMARS, 4, alone(*KINDS) + EVERY_WORLD), ids=str)
def test_under_a_grammar(name: str, layout: Layout, start: Start) -> None:
    """A drafter has no masks. It hits inside a string, where most tokens are allowed, and misses elsewhere."""
    rig = start(name, layout)
    rise = rig.check(prompts_of(5, 40), regex='("[^"]{40}",[0-9]{2};){2}', max_tokens=120, ignore_eos=False, **HOT)
    # In a pipeline the leader knows the drafts beforehand, and leaves out those that the grammar forbids.
    assert rise["accepted_tokens"] > 20 and (rise["accepted_tokens"] < rise["drafted_tokens"] or layout.stages > 1)
    rise = rig.check(prompts_of(3, 33), max_tokens=450, ignore_eos=False, frequency_penalty=0.3, **HELD, **WARM)
    assert rise["drafted_tokens"] > 0
    for choice in rise["choices"]:
        assert choice["finish_reason"] == "stop" and list(json.loads(choice["text"])) == list(SCHEMA["properties"])
    rise = rig.check(
        prompts_of(7), max_tokens=40, allowed_token_ids=list(range(100, 500)), bad_words=["e", "th"], **HOT
    )
    assert rise["accepted_tokens"] > 10


@pytest.mark.parametrize(
    ("name", "layout"), cases(alone("mtp@qwen3_5", "model", "recurrent"), 1, alone(*KINDS)), ids=str
)
def test_masks_that_come_too_late(name: str, layout: Layout, start: Start) -> None:
    """So wide a schema is followed on other threads, and a step whose mask is not ready is taken back."""
    wide = of("object", properties={f"{n:04}": of("string") for n in range(4000)})
    held = {"response_format": {"type": "json_schema", "json_schema": {"name": "wide", "schema": wide}}}
    rig = start(name, layout)
    assert rig.check(prompts_of(2, 9), max_tokens=60, ignore_eos=False, **held, **WARM)["accepted_tokens"] > 0


@pytest.mark.parametrize(
    ("name", "layout"), cases(alone("eagle3", "model", "mtp@qwen3_5", "recurrent"), 1, alone(*KINDS)), ids=str
)
def test_preemption(name: str, layout: Layout, start: Start, backend: str) -> None:
    megabytes = (4 if backend == "cpu" else 2) + ("qwen" in name or name == "recurrent")
    rig = start(name, layout, {"scheduler.kv_cache_mb": megabytes, "model.max_context": 256})
    rise = rig.check(prompts_of(*[30] * 6), max_tokens=130, **WARM)
    assert rise["preemptions"] > 0 and 0 < rise["accepted_tokens"] < rise["drafted_tokens"]
    assert rig.drafting.status()["kv_pages_used"] == 0


@pytest.mark.parametrize(
    ("name", "layout"), cases(alone("eagle3", "model", "dflash", "recurrent"), 1, alone(*KINDS)), ids=str
)
def test_a_request_that_is_not_finite_spoils_no_other(name: str, layout: Layout, start: Start, tmp_path: Path) -> None:
    """Its pages, in both caches, go to the requests after it."""

    def poison(tensors: Tensors) -> None:
        for key in tensors.keys() & {"model.embed_tokens.weight", "embed_tokens.weight"}:
            tensors[key][UNKNOWN_ID] = np.nan

    rig = start(write_pair(tmp_path, name, poison), layout, {"scheduler.prefix_cache": "false"})
    healthy = HOT | {"max_tokens": 30, "logit_bias": {str(UNKNOWN_ID): -100}, "temperature": 10}
    before = rig.check(prompts_of(3, 20), **healthy)
    for daemon in (rig.drafting, rig.plain):
        spoilt = {"prompt": [[UNKNOWN_ID] * 60] * 3, "max_tokens": 9}
        assert "finite" in daemon.post("/v1/completions", spoilt).error(500)["message"]
    after = rig.check(prompts_of(3, 20), **healthy)
    assert after["accepted_tokens"] > 0.8 * before["accepted_tokens"] > 0


@pytest.mark.parametrize("name", ["model", "mtp@qwen3_5", "recurrent", "eagle3"][: 3 + LONG])
def test_auto_drafts_only_while_it_pays(name: str, start: Start) -> None:
    """The checkpoint's own MTP layer needs no setting at all."""
    rig = start(name, settings={"scheduler.speculation": None, "model.max_context": 1024})
    assert rig.check(prompts_of(20), max_tokens=150, **HOT)["steps"] < 80
    assert rig.check(prompts_of(20, seed=1), max_tokens=200, temperature=0)["accepted_tokens"] < 5
    assert rig.check(prompts_of(20, seed=2), max_tokens=100, temperature=0)["drafted_tokens"] < 15
    # A probe finds that they hit again.
    for seed in range(30):
        with counted(rig.drafting) as rise:
            rig.drafting.complete([5], max_tokens=200, ignore_eos=True, seed=seed, **HOT)
        if rise["steps"] < 150:
            break
    print(f"after {seed} more replies")
    assert rig.check(prompts_of(20, seed=3), max_tokens=150, **HOT)["steps"] < 80


@pytest.mark.parametrize(
    ("name", "layout"),
    cases([*alone("eagle3", "model", "mtp@qwen3_5", "recurrent"), ("dflash", Layout(1, 2))], 4, alone(*KINDS)),
    ids=str,
)
def test_auto_takes_ngrams_for_a_reply_that_repeats(name: str, layout: Layout, start: Start) -> None:
    """The drafter does not see biases, so only n-grams can hit. The later replies have masks, and often leave their
    loop."""
    rig = start(name, layout, {"scheduler.speculation": None, "model.max_context": 1024})
    assert rig.check(prompts_of(20), max_tokens=150, temperature=0, logit_bias={"40": 100})["steps"] < 40
    mostly = {"allowed_token_ids": [40, 41], "logit_bias": {"40": 100, "41": 70}}
    rise = rig.check(prompts_of(20, 5, 40), max_tokens=100, temperature=10, **mostly)
    assert rise["drafted_tokens"] > rise["accepted_tokens"] > 50


def test_graphs_for_drafts_are_bounded(tmp_path: Path) -> None:
    """The simulated GPUs compute nothing, so each request fails, but only after its first steps have been queued.
    Nor do their collectives wait, so a leader could outrun a second rank: there is only one."""
    pair = write_pair(tmp_path, "recurrent")
    machine = Machine(pair.served, tmp_path)
    settings = {"scheduler.max_sequences": 512, "scheduler.max_batch_tokens": 4096, "model.max_context": 64}
    with machine.start(pair.settings | settings, world=1) as daemon:
        before, generation = machine.graph_counts(0), daemon.status()["generation"]
        crowds = (1, 2, 3, 5, 9, 17, 25, 33, 49, *range(65, 512, 32))
        for penalty, choices, tokens in itertools.product((0, 1), crowds, range(1, 9)):
            # The prompts' length varies the first step's shapes, and the limit the drafts of the second.
            request = {"prompt": [[5] * tokens] * choices, "max_tokens": 1 + tokens, "presence_penalty": penalty}
            assert "finite" in daemon.post("/v1/completions", request).error(500)["message"]
        assert daemon.status()["generation"] == generation
        counts = machine.graph_counts(0)[len(before) :]
    assert max(counts) == before[-1] + MOST_LAZY_GRAPHS and counts.count(max(counts)) > 10


def test_a_client_that_hangs_up_leaves_nothing(start: Start) -> None:
    rig = start("mtp@qwen3_5")
    with rig.drafting.stream("/v1/completions", prompt=[5], max_tokens=20_000, **EXACT, **HOT) as stream:
        for _ in range(5):
            next(stream)
    wait_until(lambda: rig.drafting.status()["kv_pages_used"] == 0, "its pages")
    assert rig.check([[5]], max_tokens=40, **WARM)["accepted_tokens"] > 0


@pytest.mark.parametrize(
    ("name", "layout"),
    cases([("eagle3", Layout(2, 1)), ("mtp@qwen3_5", ONE_RANK), ("recurrent", ONE_RANK)], 0, [("model", Layout(1, 2))]),
    ids=str,
)
def test_streams_go_on_after_a_rank_is_killed(name: str, layout: Layout, start: Start) -> None:
    rig = start(name, layout, {"scheduler.kv_cache_mb": 400})
    endless = {"prompt": [5, 6, 7], "max_tokens": 30_000} | EXACT
    with Listeners(rig.drafting, [endless | HOT, endless | WARM | {"frequency_penalty": 0.3}]) as streams:
        streams.wait_for_tokens()
        restarted = wait_for_incarnation(rig.drafting, kill(rig.drafting, -1))
        streams.wait_for_tokens()
    assert rig.drafting.status()["accepted_tokens"] > restarted["accepted_tokens"]
    expect_undisturbed(rig.plain, streams.all)
