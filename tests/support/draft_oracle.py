"""Each kind of drafter in PyTorch, after the description and the code that its authors publish.

A wrong tap, norm or position in a drafter changes no answer, so only its logits can show one. These versions keep no
KV cache: every draft is computed from the whole text, so nothing of a rejected draft can be left in them.

    reference = load_reference(target, drafter)
    logits = reference.logits(text, drafts)

Importing this imports torch, which takes seconds.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from tests.fixtures.checkpoints import Config
from tests.fixtures.drafters import WEIGHTS_FILE, text_config_of
from tests.fixtures.fp8 import rewrite
from tests.support.oracle import Oracle

Weights = dict[str, Tensor]
# The residual that enters each of the target's layers, and last its state after the final norm. Each is [rows, hidden].
States = Sequence[Tensor]


def rms_norm(x: Tensor, gains: Tensor, epsilon: float) -> Tensor:
    return (x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon) * gains).to(x.dtype)


def _rotate(heads: Tensor, theta: float, first: int) -> Tensor:
    """Half-split rope on [heads, rows, size], whose rows begin at position `first`."""
    rows, size = heads.shape[1:]
    angles = torch.arange(first, first + rows)[:, None] * theta ** -(torch.arange(0, size, 2) / size)
    low, high = heads.chunk(2, -1)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


@dataclass
class Reference:
    target: Any  # transformers' model
    config: Config
    weights: Weights
    round_input: Callable[[str, Tensor], Tensor] = field(default=lambda _, x: x, kw_only=True)  # of a module, by name

    def next_logits(self, states: States, text: list[int], drafts: list[int]) -> Tensor:
        """Of the draft that follows `drafts`, by the drafter's own ids. `states` are of all the text but its last
        token, which the target has only just sampled."""
        raise NotImplementedError

    def states(self, tokens: Sequence[int]) -> States:
        output = self.target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False, logits_to_keep=1)
        return [state[0] for state in output.hidden_states]

    def likeliest(self, logits: Tensor) -> int:
        """By the target's ids."""
        own = int(logits.argmax())
        if "token_map" in self.weights:
            return int(self.weights["token_map"][own])
        return own + (int(self.weights["d2t"][own]) if "d2t" in self.weights else 0)

    def logits(self, text: list[int], drafts: list[int]) -> Tensor:
        """[drafts, the drafter's vocabulary]: what each of `drafts` was to be picked from, given those before it."""
        states = self.states(text[:-1])
        return torch.stack([self.next_logits(states, text, drafts[:n]) for n in range(len(drafts))]).float()

    def accepted_by_step(self, prompt: list[int], reply: list[int], length: int) -> list[int]:
        """How many of `length` greedy drafts each step would keep, on the way through a greedy reply."""
        text, counts = prompt + reply, []
        states, known = self.states(text), len(prompt) + 1
        while known < len(text):
            drafts: list[int] = []
            for wanted in text[known : known + length]:
                logits = self.next_logits([state[: known - 1] for state in states], text[:known], drafts)
                if self.likeliest(logits) != wanted:
                    break
                drafts.append(wanted)
            counts.append(len(drafts))
            known += len(drafts) + 1
        return counts

    # The parts of a Llama or Qwen3 layer, by the names of their weights.

    @property
    def layer_config(self) -> Config:
        return self.config.get("transformer_layer_config", self.config)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.weights.get("embed_tokens.weight", self.target.get_input_embeddings().weight)[list(tokens)]

    def head(self, x: Tensor) -> Tensor:
        return linear(x, self.weights.get("lm_head.weight", self.target.lm_head.weight))

    def linear(self, name: str, x: Tensor) -> Tensor:
        return linear(self.round_input(name, x), self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name: str, x: Tensor) -> Tensor:
        return rms_norm(x, self.weights[f"{name}.weight"], self.layer_config["rms_norm_eps"])

    def attention(self, layer: str, x: Tensor, seen: Tensor, *, is_causal: bool, window: int = 0) -> Tensor:
        """`seen` gives the keys and values from position 0 on, and `x` the queries of its last rows."""
        name, size, theta = f"{layer}.self_attn", self.layer_config["head_dim"], self.layer_config["rope_theta"]
        q, k, v = (
            self.linear(f"{name}.{letter}_proj", rows).unflatten(-1, (-1, size)).transpose(0, 1)
            for letter, rows in zip("qkv", (x, seen, seen), strict=True)
        )
        if self.layer_config["model_type"] == "qwen3":
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        q, k = _rotate(q, theta, len(seen) - len(x)), _rotate(k, theta, 0)
        back = torch.arange(len(seen) - len(x), len(seen))[:, None] - torch.arange(len(seen))
        is_visible = back >= 0 if is_causal else torch.ones_like(back, dtype=torch.bool)
        if window:
            # A causal layer has the usual one. An open block sees so many rows before its first, as speculators trains.
            is_visible &= back < window if is_causal else back[0] <= window
        mixed = scaled_dot_product_attention(q, k, v, is_visible, enable_gqa=True)
        return self.linear(f"{name}.o_proj", mixed.transpose(0, 1).flatten(1))

    def mlp(self, layer: str, residual: Tensor) -> Tensor:
        x = self.norm(f"{layer}.post_attention_layernorm", residual)
        inner = silu(self.linear(f"{layer}.mlp.gate_proj", x)) * self.linear(f"{layer}.mlp.up_proj", x)
        return self.linear(f"{layer}.mlp.down_proj", inner)

    def residual_head(self, name: str, blocks: int, x: Tensor) -> Tensor:
        for block in range(blocks):
            x = x + silu(self.linear(f"{name}.{block}.linear", x))
        return self.linear(f"{name}.{blocks}", x)


class Eagle3(Reference):
    def taps(self) -> list[int]:
        key, depth = "eagle_aux_hidden_state_layer_ids", self.target.config.get_text_config().num_hidden_layers
        if outputs := self.config.get("eagle_config", {}).get(key):  # as SpecForge trains
            return [layer + 1 for layer in outputs]
        return self.config.get(key) or [2, depth // 2, depth - 3]

    def features(self, tapped: States) -> Tensor:
        if self.config.get("fc_norm"):
            tapped = [self.norm(f"fc_norm.{index}", state) for index, state in enumerate(tapped)]
        joined = torch.cat(list(tapped), -1)
        return self.linear("fc", self.norm("input_norm", joined) if self.config.get("norm_before_fc") else joined)

    def layer(self, features: Tensor, next_tokens: Sequence[int]) -> Tensor:
        name = "layers.0" if "transformer_layer_config" in self.config else "midlayer"
        normed = self.norm(f"{name}.hidden_norm", features)
        x = torch.cat([self.norm(f"{name}.input_layernorm", self.embed(next_tokens)), normed], -1)
        residual = normed if self.config.get("norm_before_residual") else features
        residual = residual + self.attention(name, x, x, is_causal=True)
        residual = residual + self.mlp(name, residual)
        for name in (f"layers.{index}" for index in range(1, self.layer_config["num_hidden_layers"])):
            x = self.norm(f"{name}.input_layernorm", residual)
            residual = residual + self.attention(name, x, x, is_causal=True)
            residual = residual + self.mlp(name, residual)
        return residual

    def next_logits(self, states: States, text: list[int], drafts: list[int]) -> Tensor:
        features = self.features([states[tap] for tap in self.taps()])
        for count in range(len(drafts) + 1):
            output = self.layer(features, text[1:] + drafts[:count])[-1:]
            normed = self.norm("norm", output)
            features = torch.cat([features, normed if self.config.get("norm_output") else output])
        return self.head(normed[0])


class DFlash(Reference):
    def next_logits(self, states: States, text: list[int], drafts: list[int]) -> Tensor:
        own = self.config.get("dflash_config", self.config)
        taps = own.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in own["target_layer_ids"]]
        context = self.norm("hidden_norm", self.linear("fc", torch.cat([states[tap] for tap in taps], -1)))
        tokens = text[-1:] + [own["mask_token_id"]] * (self.config["block_size"] - 1)
        # z-lab calls the target's module, which in Gemma also scales.
        block = self.embed(tokens) if own is self.config else self.target.get_input_embeddings()(torch.tensor(tokens))
        for index, kind in enumerate(self.layer_config["layer_types"]):
            name, window = f"layers.{index}", self.layer_config["sliding_window"] if kind == "sliding_attention" else 0
            is_causal = window > 0 and not self.config.get("sliding_window_non_causal")
            x = self.norm(f"{name}.input_layernorm", block)
            block = block + self.attention(name, x, torch.cat([context, x]), is_causal=is_causal, window=window)
            block = block + self.mlp(name, block)
        return self.head(self.norm("norm", block[len(drafts) + (not self.config.get("sample_from_anchor"))]))


class Medusa(Reference):
    def next_logits(self, states: States, text: list[int], drafts: list[int]) -> Tensor:
        head, x = len(drafts), states[-1][-1]
        if "medusa_num_layers" in self.config:
            return self.residual_head(str(head), self.config["medusa_num_layers"], x)
        for block in range(self.config["num_hidden_layers"]):
            x = x + silu(self.linear(f"blocks.{head}.layers.{block}", x))
        return self.linear("lm_head" if self.config.get("original_lm_head") else f"lm_heads.{head}", x)


class ReDrafter(Reference):
    def next_logits(self, states: States, text: list[int], drafts: list[int]) -> Tensor:
        context = states[-1][-1]
        state = torch.zeros_like(context)
        for token in self.embed(text[-1:] + drafts):
            state = (
                silu(self.linear("rnn_w", token) + self.linear("rnn_u", state)) if self.config["rnn"] else token + state
            )
        x = torch.cat([context, state])
        x = self.linear("input_proj", x) if "input_proj.weight" in self.weights else x
        return self.residual_head("lm_head", self.config["num_draft_layers"], x)


@dataclass
class SmallModel(Reference):
    model: Any

    def next_logits(self, states: States, text: list[int], drafts: list[int]) -> Tensor:
        return self.model(torch.tensor([text + drafts]), use_cache=False).logits[0, -1]


@dataclass
class Mtp(Reference):
    """The decoder layer is transformers' own: that of a copy of the target, in which it replaces layer `index`.
    `weights` has the rest, under DeepSeek's names and with plain gains."""

    copy: Any
    index: int

    def layer(self, x: Tensor) -> Tensor:
        decoder, outputs = self.copy.get_decoder(), []
        layer = decoder.layers[self.index]
        with (
            layer.register_forward_pre_hook(lambda _, arguments: (x[None], *arguments[1:])),
            layer.register_forward_hook(lambda _, __, output: outputs.append(output)),
        ):
            decoder(inputs_embeds=x[None], use_cache=False)
        return outputs[0][0]

    def next_logits(self, states: States, text: list[int], drafts: list[int]) -> Tensor:
        hidden = states[-1]
        for count in range(len(drafts) + 1):
            joined = torch.cat(
                [self.norm("enorm", self.embed(text[1:] + drafts[:count])), self.norm("hnorm", hidden)], -1
            )
            output = self.norm("shared_head.norm", self.layer(self.linear("eh_proj", joined))[-1:])
            hidden = torch.cat([hidden, output])
        return self.head(output[0])


def _load_mtp(model: Path, dtype: str) -> Mtp:
    config, stored = text_config_of(model), load_file(model / WEIGHTS_FILE)
    is_qwen = "mtp.fc.weight" in stored
    prefix = "mtp." if is_qwen else f"model.layers.{config['num_hidden_layers']}."
    own = {name.removeprefix(prefix): stored.pop(name) for name in list(stored) if name.startswith(prefix)}
    weights = {name: values.to(getattr(torch, dtype)) for name, values in own.items()}
    if is_qwen:
        norms = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head.norm": "norm"}
        weights |= {f"{name}.weight": 1 + weights[f"{qwen}.weight"].float() for name, qwen in norms.items()}
        weights["eh_proj.weight"] = weights["fc.weight"]
    layers = {found[1] for name in stored if (found := re.match(r"(.*layers\.\d+\.)self_attn", name))}
    last = max(layers, key=lambda name: int(name.split(".")[-2]))
    inner = "layers.0." if is_qwen else ""
    replaced = {name: own[inner + name.removeprefix(last)] for name in stored if name.startswith(last)}

    def load(tensors: Weights) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            copy = rewrite(Path(folder, "copy"), model, lambda old: (old.clear(), old.update(tensors)))
            return getattr(Oracle(copy), dtype)

    target = load(stored)
    config = {"rms_norm_eps": target.config.get_text_config().rms_norm_eps}
    return Mtp(target, config, weights, load(stored | replaced), int(last.split(".")[-2]))


def load_reference(model: Path | str, drafter: Path | None = None, dtype: str = "float32") -> Reference:
    """Without a drafter, it is the model's own MTP layer."""
    if drafter is None:
        return _load_mtp(Path(model), dtype)
    target, config = getattr(Oracle(model), dtype), json.loads((drafter / "config.json").read_text())
    stored = load_file(drafter / WEIGHTS_FILE)
    weights = {
        name: values.to(target.dtype) if values.is_floating_point() else values for name, values in stored.items()
    }
    if "fc.weight" in weights:
        return (DFlash if "block_size" in config else Eagle3)(target, config, weights)
    if "medusa_num_heads" in config or config["model_type"] == "medusa":
        return Medusa(target, config, weights)
    if "exit_dim" in config:
        return ReDrafter(target, config, weights)
    return SmallModel(target, config, {}, getattr(Oracle(drafter), dtype))
