"""FP8 simulated in transformers, with torch's own float8_e4m3fn, as the judge of the daemon's.

Where two computations differ in their last bits, a value near a border rounds the other way, and later roundings
magnify that. So the simulation runs in float32 for the truth, and in bfloat16 for the error to expect, flips included.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tests.fixtures.adapters import FUSED_PROJECTIONS, PROJECTIONS
from tests.support.daemon import Daemon
from tests.support.oracle import FLOAT32_MEAN_ERROR, Answer, Comparison, Oracle, ask_at_once, random_prompts

LARGEST = 448.0
BLOCK_COLUMNS = 128
MLP_CUT_ROWS = 64
# The modules whose inputs the ranks share out, by how their names end, with the heading of those shares in a report.
CUT_INPUTS = {
    "o_proj": "query heads",
    "shared_experts.down_proj": "shared rows",
    "down_proj": "MLP rows",
    "experts": "expert rows",
}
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
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    attend = eager_attention_forward if hasattr(module, "sinks") else sdpa_attention_forward
    return attend(module, query, fake_quantize_heads(key), fake_quantize_heads(value), *rest, **options)


def fake_quantize_inputs(cuts: Sequence[int], in_blocks: bool, values: Any) -> Any:
    """Each rank quantizes its own part of an input, and its blocks count from the start of that part."""
    import torch

    parts = [part for part in values.tensor_split(list(cuts), -1) if part.shape[-1]]
    blocks = [block for part in parts for block in part.split(BLOCK_COLUMNS, -1)] if in_blocks else parts
    return torch.cat([fake_quantize_rows(block) for block in blocks], -1)


def multiply(linear: Any, weight: Any, cuts: list[int] | None, inputs: Any, in_blocks: bool = False) -> Any:
    """`cuts` of None leave the input as it is."""
    values = inputs.to(weight.dtype)
    if cuts is not None:
        values = fake_quantize_inputs(cuts, in_blocks, values)
    return (values @ weight.T + (0 if linear.bias is None else linear.bias)).to(inputs.dtype)


def quantize_inputs_of_experts(experts: Any, cuts: Sequence[int]) -> None:
    """Always in blocks. transformers' grouped GEMM passes the input of `down` through `_apply_gate`."""

    def quantized(cuts: Sequence[int], values: Any) -> Any:
        return fake_quantize_inputs(cuts, True, values.float()).to(values.dtype)

    assert experts.config._experts_implementation == "grouped_mm"
    gate = experts._apply_gate
    experts.register_forward_pre_hook(lambda _, arguments: (quantized([], arguments[0]), *arguments[1:]))
    experts._apply_gate = lambda values: quantized(cuts, gate(values))


class Fp8Oracle(Oracle):
    """`weights` rounds every projection and expert. `stored` names modules whose weights the checkpoint holds rounded
    already. With `in_blocks`, their inputs get a scale for each 128 columns.

    `shares` says where each rank's part starts, by the headings of `lockstepd check`. Without it, a dense model is cut
    evenly over `world` ranks.
    """

    def __init__(
        self,
        model: Path | str,
        *,
        weights: bool = False,
        stored: Collection[str] = (),
        in_blocks: bool = False,
        kv: bool = False,
        world: int = 1,
        shares: Callable[[str], list[range]] | None = None,
        quantizes_inputs: bool = True,
        device: str = "cpu",
    ) -> None:
        super().__init__(model, device)
        self.weights, self.stored, self.in_blocks, self.kv = weights, stored, in_blocks, kv
        self.world, self.shares, self.quantizes_inputs = world, shares, quantizes_inputs

    def _cuts(self, name: str, columns: int, config: Any) -> list[int]:
        """Of the inputs of a module, or of the experts' `down`."""
        heading = next((heading for ending, heading in CUT_INPUTS.items() if name.endswith(ending)), None)
        if not heading:
            return []
        head_dim = columns // config.num_attention_heads
        if self.shares:
            unit = head_dim if heading == "query heads" else 1
            return sorted({share.start * unit for share in self.shares(heading)})
        shares = np.array_split(range(0, columns, head_dim if heading == "query heads" else MLP_CUT_ROWS), self.world)
        return [int(share[0]) for share in shares[1:] if len(share)]

    def _round_experts(self, experts: Any) -> None:
        for weight in (experts.gate_up_proj, experts.down_proj):
            rows = weight.mT if experts.is_transposed else weight
            rows.copy_(fake_quantize_rows(rows.float()))

    def _load(self, dtype: str) -> Any:
        import transformers
        from transformers.masking_utils import eager_mask, sdpa_mask

        model = super()._load(dtype)
        exact, config = model if dtype == "float32" else self.float32, model.config.get_text_config()
        for name, module in model.named_modules():
            kind = name.rpartition(".")[2]
            if kind == "experts" and (self.weights or any(".experts." in stored for stored in self.stored)):
                if self.weights:
                    self._round_experts(module)
                if self.quantizes_inputs:
                    width = module.down_proj.shape[1 if module.is_transposed else 2]
                    quantize_inputs_of_experts(module, self._cuts(name, width, config))
            elif name in self.stored or (self.weights and kind in PROJECTIONS + FUSED_PROJECTIONS):
                weight = exact.get_submodule(name).weight
                cuts = self._cuts(name, module.in_features, config) if self.quantizes_inputs else None
                rounded = weight if name in self.stored else fake_quantize_rows(weight)
                module.forward = functools.partial(multiply, module, rounded, cuts, in_blocks=self.in_blocks)
        if self.kv:
            transformers.AttentionInterface.register("fp8_kv", attend_to_quantized)
            transformers.AttentionMaskInterface.register(
                "fp8_kv", eager_mask if config.model_type == "gpt_oss" else sdpa_mask
            )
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
