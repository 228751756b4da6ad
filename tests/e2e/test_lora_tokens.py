"""Adapters with a trained embedding or head, trained tokens, or a resized vocabulary, against PEFT."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from tests.fixtures.adapters import Options, save_with_peft, save_with_tokens
from tests.fixtures.checkpoints import write_checkpoint
from tests.fixtures.quantized import SCHEMES, write_quantized
from tests.fixtures.vocabularies import TOKENS, byte_level, write_tokenizer
from tests.support.adapters import MARGIN, Serve, Served, check_all, judge, times_the_tolerance
from tests.support.daemon import LONG, Daemon, run_lockstepd
from tests.support.faults import paused
from tests.support.load import run_streams
from tests.support.oracle import Oracle, ask, ask_at_once, random_prompts
from tests.support.pack import pack, refusal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ROWS = 631  # of the base, whose tokenizer leaves the last ones as padding
GROWN = ROWS + 40
ENDS = ["embed_tokens", "lm_head"]
NEW = list(range(ROWS, GROWN))
SOME = [ROWS - 1, 7, 383, 384, TOKENS]


@dataclass(frozen=True)
class Kind:
    options: Options
    size: int | None = None
    saving: dict[str, Any] = field(default_factory=dict)


KINDS = {
    "both": Kind({"modules_to_save": ENDS}, saving={"dtype": "bf16"}),
    "both-grown": Kind({"modules_to_save": ENDS, "target_modules": ["v_proj", *ENDS]}, GROWN),
    "embedding-grown": Kind({"modules_to_save": ["embed_tokens"]}, GROWN),
    "head-shrunk": Kind({"modules_to_save": ["lm_head"]}, TOKENS),
    "tokens-in-padding": Kind({"trainable_token_indices": SOME}),
    "tokens-grown": Kind({"trainable_token_indices": {"embed_tokens": NEW, "lm_head": [*NEW[:3], 9]}}, GROWN),
    "tokens-unsaved": Kind({"trainable_token_indices": NEW[1:]}, GROWN, {"save_embedding_layers": False}),
    "shrunk": Kind({}, 380),
    "lora-grown": Kind({"target_modules": ["q_proj", *ENDS]}, GROWN),
    "dora-grown": Kind({"target_modules": ["q_proj", *ENDS], "use_dora": True}, GROWN),
}
MORE_KINDS = {
    "head": Kind({"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]}),
    "embedding": Kind({"modules_to_save": ["embed_tokens"], "target_modules": ["lm_head"]}, saving={"dtype": "f16"}),
    "embedding-unsaved": Kind({"modules_to_save": ["embed_tokens"]}, GROWN, {"save_embedding_layers": False}),
    "tokens-alone": Kind({"token_indices": [*NEW, 7]}, GROWN),
    "tokens-of-head": Kind({"trainable_token_indices": {"lm_head": SOME}}, saving={"save_embedding_layers": True}),
    "tokens-in-both": Kind({"trainable_token_indices": {"embed_tokens": NEW, "lm_head": NEW}}, GROWN),
    "tokens-under-lora": Kind({"trainable_token_indices": SOME, "target_modules": ["lm_head"]}),
    "grown": Kind({}, GROWN),
    "lora-shrunk": Kind({"target_modules": ENDS}, TOKENS),
    "dora-shrunk": Kind({"target_modules": ENDS, "use_dora": True}, TOKENS),
}
TIE = {"ensure_weight_tying": True}
TIED_KINDS = {
    "tied-both": Kind({"modules_to_save": ENDS} | TIE, GROWN),
    "tied-head": Kind({"modules_to_save": ["lm_head"]} | TIE),
    "tied-lora": Kind({"target_modules": ["embed_tokens"]} | TIE, GROWN),
}
# What TRL's clone_chat_template leads to.
TRL = Kind({"modules_to_save": ["lm_head"], "trainable_token_indices": {"embed_tokens": NEW}}, GROWN)


def some(*names: str) -> dict[str, Kind]:
    return KINDS | MORE_KINDS if LONG else {name: (KINDS | MORE_KINDS)[name] for name in names}


def write_gpt(folder: Path, family: str) -> Path:
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"n_embd": 128, "n_head": 2, "n_layer": 1, "rotary_dim": 16, "bos_token_id": 1, "eos_token_id": 2}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, vocab_size=ROWS, initializer_range=0.2, **sizes)
    )
    if model.lm_head.bias is not None:
        model.lm_head.bias.data.normal_()
    model.to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder, byte_level())
    return folder


def write_tiny(family: str, **overrides: object) -> Callable[[Path], Path]:
    return lambda folder: write_checkpoint(folder, family, {"vocab_size": ROWS, "num_hidden_layers": 2} | overrides)


BASES: dict[str, tuple[Callable[[Path], Path], dict[str, Kind]]] = {
    "untied": (write_tiny("llama"), KINDS | some("head", "tokens-alone") | {"trl": TRL}),
    # It also scales its embedding, and caps its logits. A GPU caps no scores of heads this small.
    "tied": (
        write_tiny(
            "gemma2", tie_word_embeddings=True, hidden_act=..., final_logit_softcapping=8.0, attn_logit_softcapping=None
        ),
        some("both", "embedding-grown", "tokens-in-padding", "tokens-unsaved", "tokens-under-lora") | TIED_KINDS,
    ),
    # PEFT's trained tokens drop the head's bias.
    "biased": (
        lambda folder: write_gpt(folder, "gptj"),
        {
            "biased-both": Kind({"modules_to_save": ["wte", "lm_head"]}, GROWN),
            "biased-tokens": Kind({"trainable_token_indices": {"lm_head": SOME}}),
            "biased-unsaved": Kind({"trainable_token_indices": NEW}, GROWN, {"save_embedding_layers": False}),
        },
    ),
    "positions": (
        lambda folder: write_gpt(folder, "gpt2"),
        {"gpt2": Kind({"target_modules": ["c_attn"], "fan_in_fan_out": True, "trainable_token_indices": NEW}, GROWN)},
    ),
}


class ResizingOracle(Oracle):
    """Unloading such an adapter does not restore the base, so each gets copies."""

    def __init__(self, model: Path, kinds: dict[str, Kind]) -> None:
        super().__init__(model)
        self.kinds = kinds

    @contextlib.contextmanager
    def _adapted(self, adapter: Path) -> Iterator[None]:
        import peft

        kept = self.float32, self.bfloat16
        models = [copy.deepcopy(model) for model in kept]
        for model in models:
            model.resize_token_embeddings(self.kinds.get(adapter.name, Kind({})).size)
        # transformers draws new rows from very near the mean of the old ones. That noise is taken out again.
        for module in ("get_input_embeddings", "get_output_embeddings"):
            for exact, rough in zip(*(getattr(model, module)().parameters() for model in models), strict=True):
                if len(exact) == GROWN:
                    assert (exact[ROWS:] - exact[:ROWS].mean(0)).abs().max() < 1e-3
                    exact.data[ROWS:] = rough.data[ROWS:] = exact[:ROWS].mean(0)
        self.float32, self.bfloat16 = (
            peft.PeftModel.from_pretrained(model, adapter, autocast_adapter_dtype=False).requires_grad_(False)
            for model in models
        )
        try:
            yield
        finally:
            self.float32, self.bfloat16 = kept


@dataclass(frozen=True)
class Suite:
    model: Path
    adapters: Path
    oracle: ResizingOracle


def write_suite(folder: Path, model: Path, kinds: dict[str, Kind]) -> Suite:
    for seed, (name, kind) in enumerate(kinds.items()):
        save_with_tokens(folder / name, model, kind.options, kind.size, seed=seed, **kind.saving)
    return Suite(model, folder, ResizingOracle(model, kinds))


@pytest.fixture(scope="module")
def suites(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Suite]:
    @functools.cache
    def write(name: str) -> Suite:
        folder, (write_model, kinds) = tmp_path_factory.mktemp(name), BASES[name]
        return write_suite(folder / "adapters", write_model(folder / "model"), kinds)

    return write


def examine(daemon: Daemon, suite: Suite) -> dict[str, list[Served]]:
    """All at once with the base. The prompts have each adapter's trained tokens and its last ones."""
    requests = []
    for name in (None, *suite.oracle.kinds):
        size = (name and suite.oracle.kinds[name].size) or ROWS
        (prompt,) = random_prompts([12], size)
        requests.append(([*prompt, *(token for token in (*SOME, *NEW[:3]) if token < size), size - 1], 5, True, name))
    answers = ask_at_once(daemon, requests)
    return {name or "base": [(name, answer)] for (*_, name), answer in zip(requests, answers, strict=True)}


WORLDS = [("untied", 1, 1), ("untied", 3, 1), ("tied", 2, 1), ("tied", 1, 2), ("biased", 2, 1), ("positions", 2, 1)]


@pytest.mark.gpu
@pytest.mark.parametrize(("base", "world", "stages"), WORLDS + LONG * [("untied", 2, 2), ("tied", 1, 1)])
def test_adapters_match_peft(
    base: str, world: int, stages: int, suites: Callable[[str], Suite], serve: Serve, backend: str
) -> None:
    suite = suites(base)
    settings: dict[str, object] = {"lora.directory": suite.adapters, "world.pipeline_parallel": stages}
    if backend == "cuda":
        settings |= {"world.devices": ",".join("0" * world * stages), "lora.memory_mb": 64}
    daemon = serve(suite.model, settings, world=world)
    groups = examine(daemon, suite)
    daemon.stop()
    check_all(judge(suite.oracle, suite.adapters, groups), backend)


def test_the_trained_rows_matter(suites: Callable[[str], Suite], serve: Serve, tmp_path: Path) -> None:
    """Without them, the same LoRA factors are far from PEFT's result."""
    suite = suites("untied")
    seed = list(suite.oracle.kinds).index("tokens-in-padding")
    daemon = serve(suite.model, {"adapter.a.path": save_with_peft(tmp_path / "a", suite.model, seed=seed)})
    answer = ask(daemon, [5, *SOME], 5, model="a")
    assert times_the_tolerance(suite.oracle.compare([answer], suite.adapters / "tokens-in-padding")) >= MARGIN


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["gptq-desc-act", *LONG * ["awq", "ct-fp8-blocks-weight-only"]])
def test_on_a_quantized_base(scheme: str, serve: Serve, backend: str, tmp_path: Path) -> None:
    source = write_tiny("llama", hidden_size=256, intermediate_size=384, num_hidden_layers=1)(tmp_path / "source")
    written = write_quantized(tmp_path, source, SCHEMES[scheme])
    suite = write_suite(tmp_path / "adapters", written.dequantized, some("both-grown", "tokens-grown"))
    daemon = serve(written.model, {"lora.directory": suite.adapters, "lora.memory_mb": 64})
    check_all(judge(suite.oracle, suite.adapters, examine(daemon, suite)), backend)


@pytest.mark.gpu
def test_each_request_samples_only_its_own_tokens(suites: Callable[[str], Suite], serve: Serve, backend: str) -> None:
    """At this temperature every token is about as likely as any other. The penalty brings in the slots' histories."""
    suite = suites("untied")
    sizes = {None: ROWS, "both-grown": GROWN, "shrunk": 380, "tokens-in-padding": ROWS}
    fields = {"prompt": [5], "max_tokens": 150, "temperature": 100, "seed": 1, "presence_penalty": 1, "logprobs": 0}
    paths = {f"adapter.{name}.path": suite.adapters / name for name in sizes if name}
    daemon = serve(suite.model, paths | {"lora.memory_mb": 16}, world=2)
    bodies = [{"model": name or daemon.model_name, **fields} for name in sizes]
    with paused(daemon) as pause:
        streams = run_streams(daemon, bodies, len(bodies), pause.close).streams
    for (name, size), stream in zip(sizes.items(), streams, strict=True):
        assert size - 40 <= max(stream.tokens) < size, name
        error = daemon.post("/v1/completions", {"model": name or daemon.model_name, "prompt": [size]}).error(400)
        assert f"ids are from 0 to {size - 1}" in error["message"]
    if backend == "cpu":
        plain = serve(suite.model, world=2)
        (alone,) = run_streams(plain, bodies[:1], 1).streams
        assert (alone.tokens, alone.logprobs) == (streams[0].tokens, streams[0].logprobs)


@pytest.mark.parametrize(
    ("base", "name", "size", "rows", "shared"),
    [
        ("untied", "tokens-in-padding", ROWS, [len(SOME), 0], False),
        ("untied", "shrunk", 380, [0, 0], False),
        ("untied", "embedding-grown", GROWN, [GROWN, len(NEW)], False),
        ("untied", "lora-grown", GROWN, [len(NEW), len(NEW)], False),
        ("tied", "tokens-in-padding", ROWS, [len(SOME), len(SOME)], True),
        ("tied", "tied-both", GROWN, [GROWN, GROWN], True),
    ],
)
def test_only_changed_rows_are_kept(
    base: str, name: str, size: int, rows: list[int], shared: bool, suites: Callable[[str], Suite]
) -> None:
    suite = suites(base)
    packed = pack(suite.model, suite.adapters / name)
    assert (packed["vocab_size"], packed["own_rows"], packed["shares_rows"]) == (size, rows, shared)
    assert pack(suite.model, suite.adapters / name, weights="no")["size"] == packed["size"]


def test_what_peft_cannot_run_is_refused(suites: Callable[[str], Suite]) -> None:
    message = refusal(suites("tied").model, suites("untied").adapters / "trl")
    assert "both modules_to_save and trainable_token_indices apply to lm_head of this tied model" in message


def test_the_limit_on_added_tokens(suites: Callable[[str], Suite]) -> None:
    suite = suites("untied")
    command = ["check", "--model", suite.model, "--set", f"adapter.a.path={suite.adapters / 'both-grown'}", "--set"]
    assert run_lockstepd(*command, "lora.max_added_tokens=40").returncode == 0
    refused = run_lockstepd(*command, "lora.max_added_tokens=39")
    assert "671 tokens, which is 40 more than the model's, but lora.max_added_tokens is 39" in refused.stderr


def test_a_large_vocabulary_gets_no_more_than_512_rows_by_default(tmp_path: Path) -> None:
    model = write_tiny("llama", vocab_size=40_000, hidden_size=32, num_hidden_layers=1)(tmp_path / "model")
    save_with_tokens(tmp_path / "a", model, {}, 40_513)
    refused = run_lockstepd("check", "--model", model, "--set", f"adapter.a.path={tmp_path / 'a'}")
    assert "513 more than the model's, but lora.max_added_tokens is 512" in refused.stderr


def test_the_default_pool_holds_a_trained_embedding_and_head(serve: Serve, tmp_path: Path) -> None:
    if not LONG:
        pytest.skip("writes half a gigabyte; set LOCKSTEP_LONG")
    model = write_checkpoint(tmp_path / "model", overrides={"vocab_size": 300_000, "num_hidden_layers": 1})
    kinds = {"large": Kind({"modules_to_save": ENDS}, saving={"dtype": "bf16"})}
    suite = write_suite(tmp_path / "adapters", model, kinds)
    daemon = serve(model, {"lora.directory": suite.adapters})
    answer = ask(daemon, [5, 299_999, 150_000], 3, model="large")
    assert daemon.status()["adapters"][0]["pool_bytes"] > 256 << 20
    suite.oracle.compare([answer], suite.adapters / "large").check("cpu")
