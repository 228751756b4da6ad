"""Each published scheme of quantization against transformers, which is given the dequantized weights.

Where the daemon quantizes a GEMM's input too, so does the simulation. LOCKSTEP_LONG=1 runs every scheme on every world.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from tests.e2e.test_check import check
from tests.e2e.test_fp8 import SMALL_BATCHES, VOCAB_SIZE, WEIGHTS, ask_in_large_steps
from tests.fixtures.architectures import write_architecture
from tests.fixtures.checkpoints import TINY, Config, write_checkpoint
from tests.fixtures.fp8 import Matrices, rewrite, vary_rows
from tests.fixtures.quantized import PROJECTION, SCHEMES, Quantized, Scheme, write_quantized
from tests.support.daemon import LONG, Daemon
from tests.support.fp8 import Fp8Oracle, fake_quantize_rows, faults, score_short_prompts
from tests.support.oracle import Answer, Oracle, ask, ask_at_once, random_prompts

Serve = Callable[..., Daemon]

# On two ranks and on four, the heads are cut inside a group of 128, and so are the MLP and the experts.
SIZES: Config = {"hidden_size": 256, "num_attention_heads": 6, "intermediate_size": 384, "vocab_size": VOCAB_SIZE}
FEW_EXPERTS: Config = {"moe_intermediate_size": 384, "num_experts": 5}
MODELS: dict[str, tuple[str, Config]] = {
    "dense": ("qwen2", SIZES),
    # Every matrix ends inside one of FP8's blocks, and k and v start inside one where they are stacked under q.
    "ragged": ("llama", SIZES | {"hidden_size": 320, "num_attention_heads": 5, "num_key_value_heads": 1}
               | {"intermediate_size": 432}),
    # One module holds q, k and v, and heads of 96 leave blocks of 32 as the largest that a rank's columns keep whole.
    "phi3": ("phi3", SIZES | {"hidden_size": 384, "num_attention_heads": 4, "head_dim": ...}),
    # The rows of q and k are reordered as they are read, and their scales must follow.
    "glm4": ("glm4", SIZES | {"pad_token_id": None}),
    "qwen3_moe": ("qwen3_moe", SIZES | FEW_EXPERTS),
    "mixtral": ("mixtral", SIZES | {"num_local_experts": 4}),
    "glm4_moe": ("glm4_moe", SIZES | {"moe_intermediate_size": 256, "num_hidden_layers": 2, "n_routed_experts": 9}),
    "minimax_m2": ("minimax_m2", SIZES | {"num_local_experts": 4, "intermediate_size": 320}),
    "granitemoe": ("granitemoe", SIZES | {"num_local_experts": 4}),
    # As in the real one, 128 divides neither size, and 64 does not divide the experts' width.
    "gpt_oss": ("gpt_oss", SIZES | {"hidden_size": 192, "intermediate_size": 288, "num_local_experts": 5}),
}  # fmt: skip


def _with(name: str, exceptions: dict[str, bool]) -> Scheme:
    """A scheme that also quantizes the modules that some patterns find, or leaves them out."""
    packer = SCHEMES[name].packers[PROJECTION]
    packers = {pattern: packer if is_quantized else None for pattern, is_quantized in exceptions.items()}
    return replace(SCHEMES[name], packers=packers | {PROJECTION: packer})


ALL_SCHEMES = SCHEMES | {
    "experts-only": _with("ct-int4-32", {r"self_attn|shared_experts|mlp\.\w+_proj": False}),
    "with-head": _with("gptq", {"^lm_head$": True}),
    # No tool writes this. Such matrices cannot be stacked as they are, but must still be right.
    "unshared-orders": replace(SCHEMES["gptq-desc-act"], orders="by matrix"),
    "with-router": _with("ct-int8", {r"mlp\.gate$": True}),
}
# Is no scheme: the daemon quantizes the plain checkpoint as it loads it.
AT_LOAD = "fp8-at-load"


class Case(NamedTuple):
    scheme: str
    model: str
    world: int
    dealt: int | None = None  # world.expert_parallel
    stages: int = 1

    def __str__(self) -> str:
        layout = (f"-dealt{self.dealt}" if self.dealt else "") + (f"-stages{self.stages}" if self.stages > 1 else "")
        return f"{self.scheme}-{self.model}-{self.world}{layout}"

    @property
    def settings(self) -> Config:
        layout = {"world.tensor_parallel": self.world // self.stages, "world.pipeline_parallel": self.stages}
        dealing = {"world.expert_parallel": self.dealt} if self.dealt else {}
        return layout | dealing | (WEIGHTS if self.scheme == AT_LOAD else {})


# Between them, these hold each resident format, dense and as experts.
ALWAYS = [
    Case("fp8-blocks-bf16", "ragged", 2),
    Case("fp8-blocks", "qwen3_moe", 4, dealt=2),
    Case("mxfp4", "gpt_oss", 3, dealt=1),
    Case("awq", "dense", 4),
    Case("gptq-desc-act", "qwen3_moe", 2, dealt=1),
    Case("gptq-sym-mislabelled", "dense", 1),
    Case("gptq-zeros-borrow", "dense", 1),
    Case("gptq-zeros-wrap", "dense", 1),
    Case("fp8-scales-divide", "dense", 1),
    Case("ct-int8-zeros", "dense", 2),
    Case("ct-nvfp4", "mixtral", 3, dealt=3),
    Case("modelopt-mixed", "dense", 1),
    Case(AT_LOAD, "glm4_moe", 2, dealt=1),
]
# A GPU has kernels for each format, which the CPU's one path for all of them does not prove.
ALSO_ON_A_GPU = [
    Case("fp8-blocks-ue8m0", "dense", 1),
    Case("fp8-blocks", "minimax_m2", 1),
    Case("ct-fp8-blocks-weight-only", "qwen3_moe", 1),
    Case("mxfp4", "gpt_oss", 1),
    Case("awq", "qwen3_moe", 1),
    Case("gptq-old", "dense", 1),
    Case("gptq-channel", "dense", 1),
    Case("experts-only", "glm4_moe", 1),
    Case("ct-int8", "mixtral", 1),
    Case("ct-mxfp4", "dense", 1),
    Case("ct-fp8", "qwen3_moe", 1),
]
PORTABLE = [Case("fp8-blocks", "glm4_moe", 1), Case("awq", "dense", 1), Case("mxfp4", "gpt_oss", 1)]
DENSE_SCHEMES = [name for name in SCHEMES if name != "mxfp4"]
BLOCK_SCHEMES = [name for name in SCHEMES if "blocks" in name]
ONE_OF_EACH = ["fp8-blocks", "awq", "gptq-desc-act", "ct-int8-zeros", "modelopt-nvfp4"]
LAYOUTS_OF_EXPERTS = [(1, 1), (2, 1), (3, 3), (4, 1), (4, 2)]
MATRIX = [
    *(Case(name, "dense", world) for name in [*DENSE_SCHEMES, "with-head"] for world in (1, 2, 3, 4)),
    *(Case(name, "ragged", world) for name in BLOCK_SCHEMES for world in (1, 2, 3, 4)),
    *(Case(name, "qwen3_moe", *layout) for name in [*DENSE_SCHEMES, AT_LOAD] for layout in LAYOUTS_OF_EXPERTS),
    *(Case(name, "gpt_oss", *layout) for name in ("mxfp4", AT_LOAD) for layout in LAYOUTS_OF_EXPERTS),
    *(Case(name, model, 3) for name in ONE_OF_EACH for model in ("phi3", "glm4", "mixtral")),
    *(Case(name, "glm4_moe", 4, 2) for name in [*ONE_OF_EACH, "ct-fp8", "experts-only"]),
    *(Case(name, "glm4_moe", 4, 1, stages=2) for name in ONE_OF_EACH),
    *(Case("fp8-blocks", "minimax_m2", *layout) for layout in LAYOUTS_OF_EXPERTS),
    # Its experts share a tensor, which is transposed, as those of Qwen3-VL do.
    Case("fp8-blocks", "gpt_oss", 2, 1),
    *(Case(AT_LOAD, model, 2) for model in ("mixtral", "granitemoe", "minimax_m2")),
    *(Case(name, "qwen3_moe", 2) for name in ("with-router", "unshared-orders")),
]


def cases() -> Iterable[Any]:
    for case in dict.fromkeys(ALWAYS + ALSO_ON_A_GPU + (MATRIX if LONG else [])):
        is_only_for_gpus = case in ALSO_ON_A_GPU and not LONG
        yield pytest.param(case, id=str(case), marks=[pytest.mark.gpu_only] if is_only_for_gpus else [])


def few(names: Iterable[str], *always: str) -> list[str]:
    """All of the names with LOCKSTEP_LONG=1."""
    return list(names if LONG else always)


class Checkpoints:
    """Writes each on first use."""

    def __init__(self, folders: pytest.TempPathFactory) -> None:
        self.folders = folders
        self.source, self.quantized = functools.cache(self._source), functools.cache(self._quantized)

    def _source(self, model: str) -> Path:
        family, overrides = MODELS[model]
        folder = self.folders.mktemp(model)
        if family == "glm4":
            return write_architecture(folder, TINY | overrides | {"model_type": family})
        return write_checkpoint(folder, family, overrides, edit=vary_rows)

    def _quantized(self, scheme: str, model: str) -> Quantized:
        return write_quantized(self.folders.mktemp(scheme), self.source(model), ALL_SCHEMES[scheme])


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory: pytest.TempPathFactory) -> Checkpoints:
    return Checkpoints(tmp_path_factory)


@functools.lru_cache(1)
def plain_oracle(model: Path) -> Oracle:
    """It remembers its results, which the next world's answers need again."""
    return Oracle(model)


def oracle_for(case: Case, checkpoints: Checkpoints, quantizes_inputs: bool = True) -> Oracle:
    if case.scheme == AT_LOAD:
        source = checkpoints.source(case.model)
        shares = check(source, case.settings).ranges
        return Fp8Oracle(source, weights=True, shares=shares, quantizes_inputs=quantizes_inputs)
    written, inputs = checkpoints.quantized(case.scheme, case.model), ALL_SCHEMES[case.scheme].inputs
    if not inputs or not quantizes_inputs:
        return plain_oracle(written.dequantized)
    stored = [module for module, codes in written.modules.items() if codes == "float8_e4m3fn"]
    shares = check(written.model, case.settings).ranges
    return Fp8Oracle(written.dequantized, stored=stored, in_blocks=inputs == "blocks", shares=shares)


def ask_a_few(daemon: Daemon) -> list[Answer]:
    first, *others = random_prompts((5, 1, 17, 40), VOCAB_SIZE)
    return [ask(daemon, first, 4), *ask_at_once(daemon, [(prompt, 4) for prompt in others])]


def check_on_the_cpu(daemon: Daemon, oracle: Oracle) -> None:
    if isinstance(oracle, Fp8Oracle):
        assert not faults(oracle.compare(score_short_prompts(daemon, VOCAB_SIZE)), "cpu")
    else:
        oracle.compare(ask_a_few(daemon)).check("cpu")


def check_on_a_gpu(daemon: Daemon, plain: Oracle, asked_for: Oracle) -> None:
    """Steps of one row, of a few, of tens and of hundreds take different kernels.

    A GPU quantizes inputs only where that pays, which the smallest steps never do. An input that it spares is about as
    far from the simulation as that is from itself in bfloat16, so the other steps are held to what was asked for.
    """
    tiny = [ask(daemon, prompt, 12, echo=False) for prompt in random_prompts((1, 2, 2, 2), VOCAB_SIZE)]
    larger = [ask(daemon, prompt, 8) for prompt in random_prompts((7, 16, 40, 100, 230), VOCAB_SIZE)]
    # Several ranks on one GPU take turns, so a long run of steps would be slow.
    if daemon.world == 1:
        larger += [answer for _, answer in ask_in_large_steps(daemon, [None])]
    daemon.stop()
    found = {"tiny": faults(plain.compare(tiny), "cuda"), "larger": faults(asked_for.compare(larger), "cuda")}
    assert not any(found.values()), found


def start(case: Case, checkpoints: Checkpoints, serve: Serve, **options: object) -> Daemon:
    is_plain = case.scheme == AT_LOAD
    model = checkpoints.source(case.model) if is_plain else checkpoints.quantized(case.scheme, case.model).model
    return serve(model, SMALL_BATCHES | case.settings, world=case.world, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("case", list(cases()))
def test_matches_transformers(case: Case, checkpoints: Checkpoints, serve: Serve, backend: str) -> None:
    daemon, oracle = start(case, checkpoints, serve), oracle_for(case, checkpoints)
    if backend == "cpu":
        check_on_the_cpu(daemon, oracle)
    else:
        check_on_a_gpu(daemon, oracle_for(case, checkpoints, quantizes_inputs=False), oracle)


@pytest.mark.gpu
@pytest.mark.gpu_only
@pytest.mark.parametrize("case", PORTABLE, ids=str)
def test_matches_on_portable_kernels(case: Case, checkpoints: Checkpoints, serve: Serve) -> None:
    """What a GPU other than Hopper runs, which quantizes no input."""
    oracle = oracle_for(case, checkpoints, quantizes_inputs=False)
    check_on_a_gpu(start(case, checkpoints, serve, env={"LOCKSTEP_PORTABLE_KERNELS": "1"}), oracle, oracle)


@pytest.mark.gpu
def test_fp8_at_load_takes_what_four_bits_left_wide(
    checkpoints: Checkpoints, serve: Serve, backend: str, tmp_path: Path
) -> None:
    """gpt-oss's attention, beside its experts in MXFP4."""
    written, attention = checkpoints.quantized("mxfp4", "gpt_oss"), []

    def round_attention(tensors: Matrices) -> None:
        attention.extend(name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight"))
        for module in attention:
            tensors[f"{module}.weight"] = fake_quantize_rows(tensors[f"{module}.weight"].float())

    rounded = rewrite(tmp_path / "rounded", written.dequantized, round_attention)
    assert "MXFP4 and the other projections quantized to fp8" in check(written.model, WEIGHTS).line("weights")
    daemon, oracle = serve(written.model, SMALL_BATCHES | WEIGHTS), Fp8Oracle(rounded, stored=attention)
    if backend == "cpu":
        check_on_the_cpu(daemon, oracle)
    else:
        check_on_a_gpu(daemon, Oracle(rounded), oracle)


def swap_nibbles(codes: Any) -> Any:
    import torch

    halves = codes.view(torch.uint8)
    return (halves << 4 | halves >> 4).view(codes.dtype)


def flip_lowest_bits(zeros: Any) -> Any:
    """Each zero of four bits is then off by one."""
    return zeros ^ 0x11111111


def from_the_next_block(scales: Any) -> Any:
    import torch

    return scales.view(torch.uint8).roll(scales.element_size(), -1).view(scales.dtype)


V, EXPERT = "model.layers.0.self_attn.v_proj", "model.layers.0.mlp.experts"
# The scheme, the model, the one tensor that is wrong, and how.
PLANTS: dict[str, tuple[str, str, str, Callable[[Any], Any]]] = {
    "awq nibbles": ("awq", "dense", f"{V}.qweight", swap_nibbles),
    "awq zeros": ("awq", "dense", f"{V}.qzeros", flip_lowest_bits),
    "awq scales": ("awq", "dense", f"{V}.scales", lambda scales: scales.roll(1, 0)),
    "gptq nibbles": ("gptq", "dense", f"{V}.qweight", swap_nibbles),
    "gptq zeros of the other version": ("gptq", "dense", f"{V}.qzeros", lambda zeros: zeros + 0x11111111),
    "gptq groups in order": ("gptq-desc-act", "dense", f"{V}.g_idx", lambda groups: groups.sort().values),
    "ct nibbles": ("ct-int4-zeros", "dense", f"{V}.weight_packed", swap_nibbles),
    "ct zeros": ("ct-int4-zeros", "dense", f"{V}.weight_zero_point", flip_lowest_bits),
    "fp8 block scales": ("fp8-blocks-bf16", "ragged", f"{V}.weight_scale_inv", from_the_next_block),
    "fp8 block scales of an expert": (
        "fp8-blocks",
        "qwen3_moe",
        f"{EXPERT}.1.down_proj.weight_scale_inv",
        from_the_next_block,
    ),
    "mxfp4 nibbles": ("mxfp4", "gpt_oss", f"{EXPERT}.down_proj_blocks", swap_nibbles),
    "mxfp4 scales": ("mxfp4", "gpt_oss", f"{EXPERT}.gate_up_proj_scales", from_the_next_block),
    "nvfp4 nibbles": ("modelopt-nvfp4", "dense", f"{V}.weight", swap_nibbles),
    "nvfp4 scales": ("modelopt-nvfp4", "dense", f"{V}.weight_scale", from_the_next_block),
    "nvfp4 factor": ("ct-nvfp4", "dense", f"{V}.weight_global_scale", lambda factor: factor * 1.5),
}


@pytest.mark.parametrize("plant", few(PLANTS, "awq nibbles", "awq zeros", "fp8 block scales"))
def test_planted_mistake_is_caught(plant: str, checkpoints: Checkpoints, serve: Serve, tmp_path: Path) -> None:
    """Even by the bounds of a GPU."""
    scheme, model, name, how = PLANTS[plant]

    def edit(tensors: Matrices) -> None:
        tensors[name] = how(tensors[name]).contiguous()

    daemon = serve(rewrite(tmp_path / "wrong", checkpoints.quantized(scheme, model).model, edit))
    assert faults(oracle_for(Case(scheme, model, 1), checkpoints).compare(ask_a_few(daemon)), "cuda")


def test_zeros_of_the_other_release_are_caught(checkpoints: Checkpoints, serve: Serve, tmp_path: Path) -> None:
    """Few zero points differ, so this shows that the fixtures have enough of them."""
    written, other = checkpoints.quantized("gptq-zeros-borrow", "dense"), SCHEMES["gptq-zeros-wrap"].settings
    daemon = serve(rewrite(tmp_path / "wrong", written.model, len, quantization_config=other))
    assert plain_oracle(written.dequantized).compare(ask_a_few(daemon)).faults(float32=True)


@pytest.mark.parametrize("name", few(["fp8-blocks", "awq", "ct-fp8", "modelopt-nvfp4"], "fp8-blocks"))
def test_bits_do_not_depend_on_the_batch(name: str, checkpoints: Checkpoints, serve: Serve) -> None:
    model = checkpoints.quantized(name, "qwen3_moe").model
    requests = [(prompt, 4) for prompt in random_prompts([1, 3, 17, 40], VOCAB_SIZE)]
    crowded, roomy = serve(model, {"scheduler.max_batch_tokens": 13}), serve(model)
    assert ask_at_once(crowded, requests) == [ask(roomy, *request) for request in requests]
