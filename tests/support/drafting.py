"""Targets with their drafters, by name, and what the tests of drafts ask of a daemon."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.fixtures import latent
from tests.fixtures.checkpoints import Config, write_checkpoint
from tests.fixtures.drafters import DEEP, LAYOUTS, Edit, add_mtp, drafter_config, text_config_of, write_drafter
from tests.fixtures.hybrids import write_hybrid
from tests.support.daemon import Daemon, Json
from tests.support.oracle import Answer

OFF = {"scheduler.speculation": "off"}
EXACT = {"ignore_eos": True, "return_token_ids": True, "logprobs": 2, "seed": 1}

_LONG: Config = {"max_position_embeddings": 32768}
_WINDOWS: Config = {"sliding_window": 40, "sliding_window_pattern": 4, "query_pre_attn_scalar": 64}
TARGETS: dict[str, Callable[[Path, Edit | None], Path]] = {
    "llama": lambda folder, edit: write_checkpoint(folder, "llama", DEEP | _LONG, edit=edit),
    "windows": lambda folder, edit: write_checkpoint(folder, "gemma3_text", DEEP | _WINDOWS, edit=edit),
    "glm4_moe": lambda folder, edit: write_checkpoint(folder, "glm4_moe", edit=edit),
    "deepseek_v3": lambda folder, edit: latent.write_latent(folder, latent.CONFIGS["v3"], edit),
    "glm4_moe_lite": lambda folder, edit: latent.write_latent(folder, latent.CONFIGS["glm"], edit),
    "qwen3_5": lambda folder, edit: write_hybrid(folder, "qwen3_5", _LONG, edit),
    "qwen3_5_moe": lambda folder, edit: write_hybrid(folder, "qwen3_5_moe", edit=edit),
    "qwen3_next": lambda folder, edit: write_hybrid(folder, "qwen3_next", edit=edit),
}
MTP = tuple(f"mtp@{target}" for target in TARGETS if target not in ("llama", "windows"))
# One of each kind, and of MTP one with recurrent layers and one with latent attention and experts. A small model with
# recurrent layers counts as a kind.
KINDS = ("eagle3", "dflash", "medusa", "redrafter", "model", "recurrent", "mtp@qwen3_5", "mtp@glm4_moe_lite")


def _with_window(config: Config) -> Config:
    window = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
    return {"transformer_layer_config": config["transformer_layer_config"] | window}


# What a layout's keys allow beyond its usual form: the layout, and the changes to its config.
VARIANTS: dict[str, tuple[str, Callable[[Config], Config]]] = {
    "eagle3-two-layers": (
        "eagle3-speculators",
        lambda config: {"transformer_layer_config": config["transformer_layer_config"] | {"num_hidden_layers": 2}},
    ),
    "eagle3-wide": ("eagle3", lambda config: {"hidden_size": 192, "target_hidden_size": config["hidden_size"]}),
    "eagle3-biases": ("eagle3-specforge", lambda _: {"attention_bias": True, "mlp_bias": True}),
    "dflash-window": ("dflash-speculators", _with_window),
    "dflash-open-window": (
        "dflash-speculators",
        lambda config: _with_window(config) | {"sliding_window_non_causal": True},
    ),
    "medusa-one-head": ("medusa-vllm", lambda _: {"original_lm_head": True}),
    "dflash-16": ("dflash", lambda _: {"block_size": 16}),
    "dflash-anchor": ("dflash-speculators", lambda _: {"sample_from_anchor": True}),
    "medusa-two-blocks": ("medusa", lambda _: {"medusa_num_layers": 2}),
    "recurrent-narrow": ("recurrent", lambda _: {"linear_key_head_dim": 48, "linear_conv_kernel_dim": 3}),
    "redrafter-sum": ("redrafter", lambda _: {"rnn": False, "exit_dim": 192}),
}
EVERY_DRAFTER = (*LAYOUTS, *VARIANTS, *MTP, "eagle3@windows", "dflash@windows", "eagle3-specforge@qwen3_5_moe")
EVERY_DRAFTER += ("recurrent@qwen3_5", "recurrent@windows", "recurrent-narrow@qwen3_5")


@dataclass(frozen=True)
class Pair:
    target: Path  # without any MTP layer, as transformers takes it
    served: Path
    drafter: Path | None

    @property
    def settings(self) -> dict[str, object]:
        return {"model.drafter": self.drafter, "scheduler.speculation": "drafter"}


def write_pair(folder: Path, name: str, edit: Edit | None = None) -> Pair:
    """`name` is one of LAYOUTS or VARIANTS, or "mtp". After an @ may come one of TARGETS. `edit` is for both models."""
    layout, _, family = name.partition("@")
    target = TARGETS[family or "llama"](folder / "target", edit)
    if layout == "mtp":
        return Pair(target, add_mtp(shutil.copytree(target, folder / "with-mtp")), None)
    changes = None
    if layout in VARIANTS:
        layout, change = VARIANTS[layout]
        changes = change({} if layout == "recurrent" else drafter_config(layout, text_config_of(target)))
    return Pair(target, target, write_drafter(folder / "drafter", layout, target, changes, edit=edit))


@contextlib.contextmanager
def counted(daemon: Daemon) -> Iterator[dict[str, int]]:
    """Afterwards it holds how far the daemon's counts rose."""
    before, rise = daemon.status(), {}
    yield rise
    after = daemon.status()
    keys = ("steps", "drafted_tokens", "accepted_tokens", "prefix_cache_hits", "preemptions")
    rise |= {key: after[key] - before[key] for key in keys}


def answers_of(prompts: list[list[int]], reply: Json) -> list[Answer]:
    return [
        Answer(tuple(prompt), tuple(choice["token_ids"]), tuple(choice["logprobs"]["token_logprobs"]))
        for prompt, choice in zip(prompts, reply["choices"], strict=True)
    ]


def same_choices(drafting: Daemon, plain: Daemon, prompt: object, **fields: object) -> list[Json]:
    ours, expected = (daemon.complete(prompt, **EXACT | fields) for daemon in (drafting, plain))
    assert ours["choices"] == expected["choices"]
    assert ours["usage"]["completion_tokens"] == expected["usage"]["completion_tokens"]
    return ours["choices"]


def check_ends_inside_drafts(drafting: Daemon, plain: Daemon, prompt: list[int], places: range, **hot: object) -> None:
    """Ends a reply at each of `places` by a limit, a stop token and a stop string. With `hot` its drafts must hit."""
    with counted(drafting) as rise:
        (whole,) = same_choices(drafting, plain, prompt, max_tokens=24, **hot)
    assert rise["steps"] < 12
    stopped_by_text = 0
    for index in places:
        stop = {"stop_token_ids": [whole["token_ids"][index]], "max_tokens": 40}
        for fields in ({"max_tokens": index + 1}, stop, stop | {"min_tokens": index}):
            (choice,) = same_choices(drafting, plain, prompt, **hot, **fields)
            assert choice["token_ids"] == whole["token_ids"][: index + 1]
        (choice,) = same_choices(drafting, plain, prompt, **hot, **stop, min_tokens=index + 1)
        assert choice["token_ids"][index] != whole["token_ids"][index]

        start = whole["logprobs"]["text_offset"][index] - whole["logprobs"]["text_offset"][0]
        fields = hot | {"stop": whole["text"][start - 2 : start + 2], "max_tokens": 40}
        (choice,) = same_choices(drafting, plain, prompt, **fields)
        stopped_by_text += choice["finish_reason"] == "stop" and len(choice["token_ids"]) > places.start
        chunks = drafting.stream("/v1/completions", prompt=prompt, **EXACT, **fields)
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    assert 3 * stopped_by_text > 2 * len(places)
