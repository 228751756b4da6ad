"""transformers, and PEFT for adapters, as the judge of what the daemon computes.

Every token that the daemon scored or sampled is fed back through transformers, in float32 for the truth and in bfloat16
for the error that is to be expected. So one early difference does not spoil the tokens after it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tests.fixtures.checkpoints import auto_class
from tests.fixtures.vocabularies import SPECIAL_TOKENS
from tests.support.daemon import Daemon

# Times transformers' own error in bfloat16.
BF16_ALLOWANCE = 2.0
# The CPU backend computes in float32, so only the order of its sums differs.
FLOAT32_MEAN_ERROR = 1e-4
FLOAT32_WORST_ERROR = 1e-3


@dataclass(frozen=True)
class Answer:
    """A greedy completion. `logprobs` are those of the last tokens: the generated ones, and before them any scored."""

    prompt: tuple[int, ...]
    generated: tuple[int, ...]
    logprobs: tuple[float, ...]


def random_prompts(lengths: Sequence[int], vocab_size: int, seed: int = 0) -> list[list[int]]:
    generator = np.random.default_rng(seed)
    return [generator.integers(len(SPECIAL_TOKENS), vocab_size, length).tolist() for length in lengths]


def ask(daemon: Daemon, prompt: Sequence[int], max_tokens: int, echo: bool = True, model: str | None = None) -> Answer:
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
    fields["model"] = model or daemon.model_name
    (choice,) = daemon.complete(list(prompt), max_tokens=max_tokens, echo=echo, **fields)["choices"]
    logprobs = choice["logprobs"]["token_logprobs"]
    if echo:
        assert logprobs.pop(0) is None, "nothing predicts the first token"
    assert len(choice["token_ids"]) == max_tokens
    assert len(logprobs) == max_tokens + (len(prompt) - 1 if echo else 0)
    return Answer(tuple(prompt), tuple(choice["token_ids"]), tuple(logprobs))


def ask_at_once(daemon: Daemon, requests: Sequence[tuple[Any, ...]]) -> list[Answer]:
    """Each request is `ask`'s arguments."""
    with daemon.turn(), ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: ask(daemon, *request), requests))


@dataclass(frozen=True)
class Comparison:
    """One entry for each token with a logprob. Errors are distances from transformers in float32."""

    is_generated: np.ndarray
    error: np.ndarray
    bf16_error: np.ndarray
    bf16_worst: np.ndarray  # over the whole vocabulary at that position
    shortfall: np.ndarray  # how much less likely the token is than the best one

    @staticmethod
    def joined(comparisons: Sequence[Comparison]) -> Comparison:
        return Comparison(*map(np.concatenate, zip(*map(astuple, comparisons), strict=True)))

    def _parts(self) -> dict[str, np.ndarray]:
        parts = {"prompt": ~self.is_generated, "generated": self.is_generated}
        return {name: part for name, part in parts.items() if part.any()}

    def __str__(self) -> str:
        return "; ".join(
            f"{part.sum()} {name} tokens: mean error {self.error[part].mean():.2g}, worst {self.error[part].max():.2g}"
            f" (transformers in bf16: {self.bf16_error[part].mean():.2g}, {self.bf16_error[part].max():.2g})"
            for name, part in self._parts().items()
        )

    def faults(self, float32: bool) -> list[str]:
        """The bounds that were broken. A NaN breaks them all."""
        greedy = self.is_generated
        bounds = {
            f"the mean error of {name} tokens": (self.error[part].mean(), BF16_ALLOWANCE * self.bf16_error[part].mean())
            for name, part in self._parts().items()
        }
        # A mean would hide a fault at one position, such as a page's border.
        bounds["the worst error"] = (self.error.max(), BF16_ALLOWANCE * self.bf16_worst.max())
        bounds["a greedy token's shortfall"] = (self.shortfall[greedy], BF16_ALLOWANCE * self.bf16_worst[greedy])
        if float32:
            bounds["the mean error in float32"] = (self.error.mean(), FLOAT32_MEAN_ERROR)
            bounds["the worst error in float32"] = (self.error.max(), FLOAT32_WORST_ERROR)
            bounds["a greedy token's shortfall in float32"] = (self.shortfall[greedy], FLOAT32_WORST_ERROR)
        return [f"{name} is too large" for name, (value, bound) in bounds.items() if not np.all(value <= bound)]

    def check(self, backend: str) -> None:
        print(self)
        faults = self.faults(float32=backend == "cpu")
        assert not faults, f"{', '.join(faults)}: {self}"


class Oracle:
    """A checkpoint in transformers, loaded on first use. torch is imported only then, since that takes seconds."""

    def __init__(self, model: Path | str, device: str = "cpu") -> None:
        self.model, self.device = model, device
        self._references: dict[tuple[Path | None, tuple[int, ...], int], np.ndarray] = {}

    def _load(self, dtype: str) -> Any:
        import torch
        import transformers

        # More threads gain little at these sizes, and their spinning starves the daemon's ranks.
        torch.set_num_threads(1)
        transformers.logging.disable_progress_bar()
        model, loading = auto_class(self.model).from_pretrained(
            self.model, dtype=getattr(torch, dtype), output_loading_info=True
        )
        assert not any(loading.values()), f"transformers does not take the checkpoint as it is: {loading}"
        if getattr(model.config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # the default leaves the cap out
        return model.to(self.device).requires_grad_(False)

    @functools.cached_property
    def float32(self) -> Any:
        return self._load("float32")

    @functools.cached_property
    def bfloat16(self) -> Any:
        return self._load("bfloat16")

    @contextlib.contextmanager
    def _adapted(self, adapter: Path) -> Iterator[None]:
        """PEFT changes both models in place, and computes in the type of each. It leaves an adapted parameter last
        among its module's, and takes their order to say which stack of experts a tensor is for, so that is restored."""
        import peft

        models = (self.float32, self.bfloat16)
        orders = [(module._parameters, list(module._parameters)) for model in models for module in model.modules()]
        wrappers = [
            peft.PeftModel.from_pretrained(model, adapter, autocast_adapter_dtype=False, torch_device=self.device)
            for model in models
        ]
        try:
            yield
        finally:
            for wrapper in wrappers:
                wrapper.unload()
            for parameters, names in orders:
                parameters.update({name: parameters.pop(name) for name in names})

    def _reference(self, adapter: Path | None, tokens: tuple[int, ...], count: int) -> np.ndarray:
        """[4, count], for the last `count` tokens: the true logprob, then Comparison's last three fields."""
        if (adapter, tokens, count) not in self._references:
            import torch

            ids = torch.tensor([tokens], device=self.device)
            exact, rough = (
                model(ids[:, :-1], logits_to_keep=count, use_cache=False).logits[0].float().log_softmax(-1)
                for model in (self.float32, self.bfloat16)
            )
            chosen = torch.arange(count, device=self.device), ids[0, -count:]
            distance = (rough - exact).abs()
            rows = [exact[chosen], distance[chosen], distance.amax(-1), exact.amax(-1) - exact[chosen]]
            self._references[adapter, tokens, count] = torch.stack(rows).cpu().numpy()
        return self._references[adapter, tokens, count]

    def compare(self, answers: Sequence[Answer], adapter: Path | None = None) -> Comparison:
        keys = [(adapter, answer.prompt + answer.generated, len(answer.logprobs)) for answer in answers]
        is_known = all(key in self._references for key in keys)
        with self._adapted(adapter) if adapter and not is_known else contextlib.nullcontext():
            references = [self._reference(*key) for key in keys]
        exact, *rest = np.concatenate(references, axis=1)
        is_generated = [np.arange(len(answer.logprobs))[::-1] < len(answer.generated) for answer in answers]
        logprobs = np.concatenate([answer.logprobs for answer in answers])
        return Comparison(np.concatenate(is_generated), np.abs(logprobs - exact), *rest)
