"""FP8 simulated in transformers, with torch's own float8_e4m3fn, as the judge of the daemon's.

Where two computations differ in their last bits, a value near a border rounds the other way, and later roundings
magnify that. So the simulation runs in float32 for the truth, and in bfloat16 for the error to expect, flips included.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from tests.fixtures.adapters import FUSED_PROJECTIONS, PROJECTIONS
from tests.support.daemon import Daemon
from tests.support.oracle import FLOAT32_MEAN_ERROR, Answer, Comparison, Oracle, ask_at_once, random_prompts

LARGEST = 448.0
MLP_CUT_ROWS = 64
# On the CPU, this share of tokens comes before any flip in its sequence, and so agrees as closely as float32 does.
EXACT_SHARE = 0.25


def quantize_rows(values: Any) -> tuple[Any, Any]:
    """The codes, and each row's scale."""
    import torch

    scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-20) / LARGEST
    return (values * (1 / scales)).to(torch.float8_e4m3fn), scales


def fake_quantize_rows(values: Any) -> Any:
    codes, scales = quantize_rows(values)
    return codes.to(values.dtype) * scales


def fake_quantize_heads(heads: Any) -> Any:
    """Through bfloat16, under the least power of two that fits."""
    import torch

    values = heads.bfloat16().double()
    scales = (values.abs().amax(-1, keepdim=True) / LARGEST).log2().ceil().clamp(min=-40).exp2()
    return ((values / scales).float().to(torch.float8_e4m3fn).double() * scales).to(heads.dtype)


def attend_to_quantized(module: Any, query: Any, key: Any, value: Any, *rest: Any, **options: Any) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sdpa_attention_forward(module, query, fake_quantize_heads(key), fake_quantize_heads(value), *rest, **options)


def multiply(linear: Any, weight: Any, cuts: list[int] | None, inputs: Any) -> Any:
    """Each rank quantizes its own part of an input. None leaves the input as it is."""
    import torch

    values = inputs.to(weight.dtype)
    if cuts is not None:
        values = torch.cat([fake_quantize_rows(part) for part in values.tensor_split(cuts, -1) if part.numel()], -1)
    return (values @ weight.T + (0 if linear.bias is None else linear.bias)).to(inputs.dtype)


class Fp8Oracle(Oracle):
    """`weights` rounds every projection. `stored` names modules whose weights the checkpoint holds rounded already."""

    def __init__(
        self,
        model: Path | str,
        *,
        weights: bool = False,
        stored: Collection[str] = (),
        kv: bool = False,
        world: int = 1,
        quantizes_inputs: bool = True,
    ) -> None:
        super().__init__(model)
        self.weights, self.stored, self.kv, self.world, self.quantizes_inputs = (
            weights,
            stored,
            kv,
            world,
            quantizes_inputs,
        )

    def _cuts(self, kind: str, columns: int, config: Any) -> list[int]:
        unit = {"o_proj": columns // config.num_attention_heads, "down_proj": MLP_CUT_ROWS}.get(kind, columns)
        shares = np.array_split(range(0, columns, unit), self.world)
        return [int(share[0]) for share in shares[1:] if len(share)]

    def _load(self, dtype: str) -> Any:
        import transformers
        from transformers.masking_utils import sdpa_mask

        model = super()._load(dtype)
        exact = model if dtype == "float32" else self.float32
        for name, module in model.named_modules():
            kind = name.rpartition(".")[2]
            if name in self.stored or (self.weights and kind in PROJECTIONS + FUSED_PROJECTIONS):
                weight = exact.get_submodule(name).weight
                cuts = (
                    self._cuts(kind, module.in_features, model.config.get_text_config())
                    if self.quantizes_inputs
                    else None
                )
                rounded = weight if name in self.stored else fake_quantize_rows(weight)
                module.forward = functools.partial(multiply, module, rounded, cuts)
        if self.kv:
            transformers.AttentionInterface.register("fp8_kv", attend_to_quantized)
            transformers.AttentionMaskInterface.register("fp8_kv", sdpa_mask)
            model.set_attn_implementation("fp8_kv")
        return model


def exact_shares(comparison: Comparison) -> dict[str, float]:
    parts = {"prompt": ~comparison.is_generated, "generated": comparison.is_generated}
    is_exact = comparison.error <= FLOAT32_MEAN_ERROR
    return {name: float(is_exact[part].mean()) for name, part in parts.items() if part.any()}


def faults(comparison: Comparison, backend: str) -> list[str]:
    shares = exact_shares(comparison) if backend == "cpu" else {}
    print(comparison, *(f"; {share:.0%} of {name} tokens exact" for name, share in shares.items()), sep="")
    inexact = [f"too few {name} tokens are exact" for name, share in shares.items() if share < EXACT_SHARE]
    return comparison.faults(float32=False) + inexact


def score_short_prompts(daemon: Daemon, vocab_size: int, adapter: str | None = None) -> list[Answer]:
    """Most are short, since a flip spoils the rest of its sequence. One crosses a page's border."""
    prompts = random_prompts((1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 12, 16, 31), vocab_size)
    return ask_at_once(daemon, [(prompt, 6, True, adapter) for prompt in prompts])
