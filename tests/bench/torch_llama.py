"""The baseline: one greedy stream of a Llama on PyTorch's ordinary operators, with a static KV cache.

On a GPU a decode step is one CUDA graph, and the host never waits between steps. Nothing is compiled.
"""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

STEPS_BEFORE_CAPTURE = 3
WARM_UP_TOKENS = 16
# Matrices that share an input make one GEMM.
JOINED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
    "attention_norm": ("input_layernorm",),
    "mlp_norm": ("post_attention_layernorm",),
}


def load_weights(folder: Path, device: str, dtype: torch.dtype) -> dict[str, Tensor]:
    def load(path: Path) -> dict[str, Tensor]:
        return {name: values.to(device, dtype) for name, values in load_file(path).items()}

    with ThreadPoolExecutor() as pool:
        return {name: values for part in pool.map(load, folder.glob("*.safetensors")) for name, values in part.items()}


def rope_frequencies(config: dict[str, Any]) -> Tensor:
    """With Llama 3's scaling, which slows the long waves."""
    size, scaling = config["head_dim"], config["rope_scaling"]
    plain = config["rope_theta"] ** (-torch.arange(0, size, 2) / size)
    turns = scaling["original_max_position_embeddings"] * plain / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.lerp(plain / scaling["factor"], plain, ((turns - low) / (high - low)).clamp(0, 1))


class Llama:
    def __init__(self, folder: Path, device: str, dtype: torch.dtype, context: int) -> None:
        config = json.loads((folder / "config.json").read_text())
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_dim, self.epsilon = config["head_dim"], config["rms_norm_eps"]
        self.tokens = torch.zeros(context, dtype=torch.long, device=device)
        self.position = torch.zeros(1, dtype=torch.long, device=device)  # of the newest token

        weights = load_weights(folder, device, dtype)
        self.embedding, self.final_norm = weights["model.embed_tokens.weight"], weights["model.norm.weight"]
        self.head = weights.get("lm_head.weight", self.embedding)
        self.layers = []
        for index in range(config["num_hidden_layers"]):
            layer = {
                name: torch.cat([weights.pop(f"model.layers.{index}.{part}.weight") for part in parts])
                for name, parts in JOINED.items()
            }
            for name in ("keys", "values"):
                layer[name] = self.embedding.new_zeros(1, self.kv_heads, context, self.head_dim)
            self.layers.append(layer)

        # Each has a row for every position.
        angles = torch.outer(torch.arange(context), rope_frequencies(config))
        self.cos = torch.cat([angles.cos(), angles.cos()], 1).to(device, dtype)
        self.sin = torch.cat([-angles.sin(), angles.sin()], 1).to(device, dtype)
        self.mask = torch.full((context, context), -math.inf).triu(1).to(device, dtype)

        self.step = self._captured_step() if device == "cuda" else self._step

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight.shape, weight, self.epsilon)

    def logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Those after the last of `tokens`, which all enter the KV cache."""
        count, rotated = len(tokens), self.heads + self.kv_heads
        cos, sin = self.cos.index_select(0, positions), self.sin.index_select(0, positions)
        # The query heads of one KV head attend as further rows, so that its keys are not copied for each.
        mask = self.mask.index_select(0, positions).repeat(1, 1, self.heads // self.kv_heads, 1)
        x = self.embedding.index_select(0, tokens)
        for layer in self.layers:
            qkv = linear(self._norm(x, layer["attention_norm"]), layer["qkv"])
            qkv = qkv.view(count, -1, self.head_dim).transpose(0, 1)  # [head, token, head_dim]
            qk = torch.addcmul(qkv[:rotated] * cos, qkv[:rotated].roll(self.head_dim // 2, -1), sin)
            layer["keys"].index_copy_(2, positions, qk[None, self.heads :])
            layer["values"].index_copy_(2, positions, qkv[None, rotated:])
            queries = qk[: self.heads].reshape(1, self.kv_heads, -1, self.head_dim)
            attended = scaled_dot_product_attention(queries, layer["keys"], layer["values"], mask)
            x = x + linear(attended.reshape(self.heads, count, -1).transpose(0, 1).flatten(1), layer["out"])
            gate, up = linear(self._norm(x, layer["mlp_norm"]), layer["gate_up"]).chunk(2, -1)
            x = x + linear(silu(gate) * up, layer["down"])
        return linear(self._norm(x[-1:], self.final_norm), self.head)

    def _append(self, logits: Tensor) -> None:
        self.position.add_(1)
        self.tokens.index_copy_(0, self.position, logits.argmax(-1))

    def _step(self) -> None:
        self._append(self.logits(self.tokens.index_select(0, self.position), self.position))

    def _captured_step(self) -> Callable[[], None]:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(STEPS_BEFORE_CAPTURE):
                self._step()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self._step()
        return graph.replay

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], float]:
        """The tokens, and how many came a second after the first."""
        device = self.tokens.device
        self.position.fill_(len(prompt) - 1)
        self._append(self.logits(torch.tensor(prompt, device=device), torch.arange(len(prompt), device=device)))
        # Reading the position waits for the device.
        first, started = int(self.position), time.perf_counter()
        for _ in range(count - 1):
            self.step()
        last, ended = int(self.position), time.perf_counter()
        assert last - first == count - 1, "a step was lost"
        return self.tokens[first : last + 1].tolist(), (count - 1) / (ended - started)


def decode_rates(folder: str, device: str, prompts: list[list[int]], output_tokens: int) -> list[float]:
    model = Llama(Path(folder), device, torch.bfloat16, len(prompts[0]) + output_tokens)
    model.generate(prompts[0], min(output_tokens, WARM_UP_TOKENS))
    return [model.generate(prompt, output_tokens)[1] for prompt in prompts]


if __name__ == "__main__":
    print("imported", flush=True)
    print(json.dumps(decode_rates(**json.load(sys.stdin))))
