"""Each architecture of MODELS against transformers, and its adapters against PEFT. Llama and its nearest kin are in
test_parity.py, and Phi and Gemma in test_families.py."""

from __future__ import annotations

import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from safetensors.numpy import load_file, save_file

from tests.e2e.test_check import refusal
from tests.e2e.test_checkpoint import edit_json, inspect, write_config
from tests.e2e.test_families import VOCAB_SIZE, examine_together, rename
from tests.e2e.test_peft import load_with_peft
from tests.fixtures.adapters import CONFIG_FILE, WEIGHTS_FILE, Options, save_with_peft
from tests.fixtures.architectures import write_architecture
from tests.fixtures.checkpoints import Config
from tests.fixtures.fp8 import Matrices, rewrite, save_with_torch, write_widened
from tests.support.adapters import MARGIN, Suite, Suites, check_all, judge, times_the_tolerance
from tests.support.daemon import LONG, Daemon, context_of
from tests.support.fp8 import Fp8Oracle, fake_quantize_rows, faults, multiply, quantize_rows
from tests.support.layouts import Layout
from tests.support.oracle import Answer, Oracle, ask, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

Serve = Callable[..., Daemon]

SETTINGS = {"scheduler.max_sequences": 32, "scheduler.max_batch_tokens": 256, "lora.memory_mb": 16}
TOKENS: Config = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
# Four heads split unevenly on three ranks, which also share KV heads.
LLAMA_SIZES: Config = TOKENS | {
    "hidden_size": 128,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
GPT_SIZES: Config = TOKENS | {"n_embd": 256, "n_inner": 200, "n_layer": 2, "n_head": 4, "n_positions": 512}

QWEN_VISION: Config = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
MROPE: Config = {"rope_type": "default", "mrope_section": [12, 10, 10], "mrope_interleaved": True}
PIXTRAL: Config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PIXTRAL |= {"head_dim": 8, "image_size": 8, "patch_size": 4}
# The original context is shorter than the prompts, so that the scale of queries takes several steps in them.
QUERY_SCALE: Config = {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 16}
MINISTRAL_ROPE: Config = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL: Config = LLAMA_SIZES | {"model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE | QUERY_SCALE}

MODELS: dict[str, Config] = {
    "gpt2": GPT_SIZES | {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "gptj": GPT_SIZES | {"model_type": "gptj", "rotary_dim": 16},
    "glm": LLAMA_SIZES | {"model_type": "glm", "head_dim": 128},
    "glm4": LLAMA_SIZES | {"model_type": "glm4"},
    # The epsilon is large enough to show whether it is scaled with the residual.
    "granite": LLAMA_SIZES
    | {"model_type": "granite", "tie_word_embeddings": True, "rms_norm_eps": 0.05, "logits_scaling": 1.5}
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.08},
    "qwen3_vl": {
        "model_type": "qwen3_vl",
        "text_config": LLAMA_SIZES | {"rope_scaling": MROPE},
        "vision_config": QWEN_VISION,
    },
    "mistral3": {
        "model_type": "mistral3",
        "text_config": LLAMA_SIZES | {"model_type": "mistral", "rope_theta": 1e9, "sliding_window": None},
        "vision_config": PIXTRAL,
        "tie_word_embeddings": False,
    },
    "mistral3-ministral3": {"model_type": "mistral3", "text_config": MINISTRAL, "vision_config": PIXTRAL},
    "ministral3": MINISTRAL,
    "smollm3": LLAMA_SIZES | {"model_type": "smollm3", "num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]},
}

ENDS = r"(.*\.)?(embed_tokens|wte|lm_head)"
ADAPTERS: dict[str, Options] = {
    "linear": {"r": 5, "target_modules": "all-linear"},
    "ends": {"target_modules": ENDS},
    "dora": {"use_dora": True, "target_modules": rf"{ENDS}|.*\.(h|layers)\.\d+\..*(_proj|c_attn|c_fc|fc_in|fc_out)"},
}
# The CPU runs the same code for these as for cases that it does run, so they are left to a GPU and to the long run.
SELDOM = [] if LONG else [pytest.mark.gpu_only]
LAYOUTS = [*(pytest.param(Layout(ranks, 1), marks=SELDOM) for ranks in (1, 2)), Layout(3, 1), Layout(1, 2)]
(PROMPT,) = random_prompts([70], VOCAB_SIZE)


@pytest.fixture(scope="module")
def suites(tmp_path_factory: pytest.TempPathFactory) -> Suites:
    @functools.cache
    def write(name: str) -> Suite:
        folder = tmp_path_factory.mktemp(name)
        model = write_architecture(folder / "model", MODELS[name])
        paths = {f"adapter.{kind}.path": save_with_peft(folder / kind, model, ADAPTERS[kind]) for kind in ADAPTERS}
        return Suite(Oracle(model), folder, SETTINGS | paths)

    return write


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_base_and_adapters_match(name: str, layout: Layout, suites: Suites, serve: Serve, backend: str) -> None:
    suite = suites(name)
    daemon = serve(suite.oracle.model, suite.settings | layout.settings, world=layout.ranks)
    assert len(daemon.ranks()) == layout.ranks
    groups = examine_together(daemon, [None, *ADAPTERS])
    daemon.stop()
    check_all(judge(suite.oracle, suite.directory, groups), backend)
    for kind in ADAPTERS:
        assert times_the_tolerance(suite.oracle.compare([answer for _, answer in groups[kind]])) >= MARGIN, kind


@pytest.mark.gpu
@pytest.mark.parametrize("name", [pytest.param(name, marks=SELDOM) for name in MODELS])
def test_long_prompt_in_chunks(name: str, suites: Suites, serve: Serve, backend: str) -> None:
    """On a GPU, ranks share out the rows of so large a step when they sum them."""
    oracle = suites(name).oracle
    daemon = serve(oracle.model, SETTINGS | {"scheduler.max_batch_tokens": 301}, world=2)
    answers = [ask(daemon, *random_prompts([330], VOCAB_SIZE), 8)]
    daemon.stop()
    oracle.compare(answers).check(backend)


@pytest.mark.parametrize("model_type", dict.fromkeys(config["model_type"] for config in MODELS.values()))
def test_omitted_keys_have_transformers_defaults(model_type: str, tmp_path: Path) -> None:
    import transformers

    config = {"model_type": model_type} | ({"text_config": {}} if "text_config" in MODELS[model_type] else {})
    found = inspect("config", write_config(tmp_path, config))
    transformers.AutoConfig.from_pretrained(tmp_path).to_json_file(tmp_path / "config.json", use_diff=False)
    assert inspect("config", tmp_path) == found


def changed(name: str, changes: Config) -> Config:
    """One of MODELS, with changes to the keys of its text model. A value of `...` leaves its key out."""
    config = MODELS[name]
    text = {key: value for key, value in (config.get("text_config", config) | changes).items() if value is not ...}
    return config | {"text_config": text} if "text_config" in config else text


BIASES: Config = {"attention_bias": True, "mlp_bias": True}
WINDOW: Config = {"use_sliding_window": True, "sliding_window": 12}
YARN: Config = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}

# Other values of the keys that a family reads, and keys of other families that transformers ignores in this one.
VARIANTS: dict[str, Config] = {
    "gpt2-usual": changed("gpt2", {"n_inner": None, "scale_attn_by_inverse_layer_idx": ..., "n_ctx": 64}),
    "gpt2-unscaled-untied": changed(
        "gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1}
    ),
    "gpt2-aliases": changed(
        "gpt2", {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 80}
    ),
    **{f"gpt2-{name}": changed("gpt2", {"activation_function": name}) for name in ("gelu", "gelu_fast", "relu")},
    "gpt2-foreign-keys": changed("gpt2", WINDOW | {"head_dim": 32, "num_key_value_heads": 1, "intermediate_size": 8}),
    "gptj-256": changed("gptj", {"n_embd": 512, "n_head": 2, "rotary_dim": ...}),
    "gptj-tied-whole-rope": changed("gptj", {"tie_word_embeddings": True, "rotary_dim": 64, "rope_theta": 100.0}),
    "glm-whole-rope": changed("glm", {"attention_bias": False, "partial_rotary_factor": 1.0, "mlp_bias": True}),
    "glm4-yarn": changed("glm4", WINDOW | {"rope_parameters": YARN | {"partial_rotary_factor": 0.25}}),
    "granite-biases": changed("granite", BIASES | WINDOW | {"tie_word_embeddings": ..., "rope_scaling": YARN}),
    "granite-gelu": changed("granite", {"hidden_act": "gelu"}),
    "qwen3_vl-tied": changed("qwen3_vl", BIASES | WINDOW | {"rope_scaling": MROPE | YARN, "max_window_layers": 0})
    | {"tie_word_embeddings": True},
    "mistral3-window": changed("mistral3", WINDOW | {"model_type": ...}),
    "ministral3-window": changed("ministral3", BIASES | WINDOW | {"rope_parameters": ...}),
    "ministral3-unscaled-rope": changed("ministral3", {"rope_parameters": {"rope_type": "default"} | QUERY_SCALE}),
    "smollm3-interval": changed("smollm3", BIASES | WINDOW | {"no_rope_layers": ..., "no_rope_layer_interval": 3}),
    "smollm3-layer-types": changed(
        "smollm3", WINDOW | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    ),
    "smollm3-yarn": changed("smollm3", {"rope_scaling": YARN, "sliding_window": 12}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] if name.endswith("-256") else []) for name in VARIANTS]
)
def test_keys_mean_what_they_do_in_transformers(name: str, serve: Serve, backend: str, tmp_path: Path) -> None:
    model = write_architecture(tmp_path, VARIANTS[name])
    Oracle(model).compare([ask(serve(model, SETTINGS), PROMPT, 8)]).check(backend)


REFUSED: list[tuple[str, Config]] = [
    ("gpt2", {"add_cross_attention": True}),
    ("gpt2", {"activation_function": "mish"}),
    ("gpt2", {"n_head": 3}),
    ("gpt2", {"n_inner": "200"}),
    ("gptj", {"rotary_dim": 15}),
    ("gptj", {"rotary_dim": 66}),
    ("gptj", {"rotary_dim": None}),
    ("glm4", {"partial_rotary_factor": 0.3}),
    ("granite", {"residual_multiplier": 0}),
    ("granite", {"residual_multiplier": 1e-30}),
    ("granite", {"attention_multiplier": 1e300}),
    ("granite", {"logits_scaling": "8"}),
    ("granite", {"is_causal": False}),
    ("qwen3_vl", {"hidden_act": "mish"}),
    ("mistral3", {"model_type": "mistral4"}),
    ("mistral3", {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}),
    ("smollm3", {"no_rope_layers": [1, 0]}),
    ("smollm3", {"no_rope_layers": [1, "0", 1]}),
    ("smollm3", {"no_rope_layer_interval": 0}),
]


@pytest.mark.parametrize(("name", "change"), REFUSED, ids=str)
def test_key_is_refused_by_name(name: str, change: Config, tmp_path: Path) -> None:
    (tmp_path / "model.safetensors").touch()
    message = refusal(write_config(tmp_path, changed(name, change)))
    assert "config.json" in message and all(key in message for key in change)


def test_wrapper_that_is_not_causal_is_refused(tmp_path: Path) -> None:
    (tmp_path / "model.safetensors").touch()
    assert "is_causal" in refusal(write_config(tmp_path, MODELS["mistral3"] | {"is_causal": False}))


def test_yarn_may_be_set_with_the_keys_for_images(suites: Suites, serve: Serve, backend: str, tmp_path: Path) -> None:
    daemon = serve(suites("qwen3_vl").oracle.model, SETTINGS | {"model.rope_scaling": json.dumps(MROPE | YARN)})
    oracle = Oracle(write_architecture(tmp_path, changed("qwen3_vl", {"rope_scaling": MROPE | YARN})))
    oracle.compare([ask(daemon, PROMPT, 8)]).check(backend)


def test_text_config_names_the_type_before_weights_are_downloaded(tmp_path: Path) -> None:
    assert (
        inspect("config", write_config(tmp_path, changed("qwen3_vl", {"dtype": "bfloat16"})))["weight_type"] == "bf16"
    )


def test_text_config_names_the_end_of_a_turn(suites: Suites, serve: Serve) -> None:
    daemon = serve(suites("qwen3_vl").oracle.model)
    reply = daemon.complete([5, 6], max_tokens=3, temperature=0, logit_bias={TOKENS["eos_token_id"]: 100})
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_scale_of_queries_outlasts_another_rope(suites: Suites, serve: Serve, backend: str, tmp_path: Path) -> None:
    linear = {"rope_type": "linear", "factor": 2.0}
    daemon = serve(suites("ministral3").oracle.model, SETTINGS | {"model.rope_scaling": json.dumps(linear)})
    config = changed("ministral3", {"rope_parameters": linear | QUERY_SCALE | {"rope_theta": 1e4}})
    Oracle(write_architecture(tmp_path, config)).compare([ask(daemon, PROMPT, 8)]).check(backend)


def test_mistral3_under_its_other_names(suites: Suites, serve: Serve, backend: str, tmp_path: Path) -> None:
    """transformers saves weights under their names from before its version 4.52, but PEFT saves adapters under the
    later ones. This is the reverse."""

    def use_later_names(tensors: Matrices) -> None:
        rename(tensors, "language_model.model.", "model.language_model.")
        rename(tensors, "language_model.lm_head.", "lm_head.")
        rename(tensors, "vision_tower.", "model.vision_tower.")
        rename(tensors, "multi_modal_projector.", "model.multi_modal_projector.")

    suite = suites("mistral3")
    model = rewrite(tmp_path / "model", Path(suite.oracle.model), use_later_names)
    tensors = load_file(suite.directory / "linear" / WEIGHTS_FILE)
    rename(tensors, ".model.language_model.", ".language_model.model.")
    rename(tensors, ".model.vision_tower.", ".vision_tower.")
    rename(tensors, ".model.multi_modal_projector.", ".multi_modal_projector.")
    save_file(tensors, shutil.copytree(suite.directory / "linear", tmp_path / "linear") / WEIGHTS_FILE)
    groups = examine_together(serve(model, SETTINGS | {"adapter.linear.path": tmp_path / "linear"}), [None, "linear"])
    check_all(judge(suite.oracle, suite.directory, groups), backend)


def score_prompts(daemon: Daemon) -> list[Answer]:
    """Each is one step, with rows enough that a GPU quantizes its inputs too."""
    return [ask(daemon, prompt, 1) for prompt in random_prompts([18, 19, 20, 22, 25, 28] * 2, VOCAB_SIZE)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["glm4", "mistral3-ministral3"])
def test_saved_in_fp8(name: str, suites: Suites, serve: Serve, backend: str, tmp_path: Path) -> None:
    """Quantizing at load gives the same bits. With GLM's interleaved rope, scales must follow their rows to the new
    order. Ministral 3 is published in FP8, under the names of its wrapper."""
    source = Path(suites(name).oracle.model)
    save_with_torch(tmp_path / "fp8", source)
    answers = score_prompts(serve(source, SETTINGS | {"model.quantization": "fp8"}))
    assert not faults(Fp8Oracle(source, weights=True).compare(answers), backend)
    assert score_prompts(serve(tmp_path / "fp8", SETTINGS)) == answers


def test_text_config_may_hold_the_quantization(suites: Suites, serve: Serve, tmp_path: Path) -> None:
    model = tmp_path / "fp8"
    save_with_torch(model, Path(suites("mistral3").oracle.model))
    expected = ask(serve(model, SETTINGS), PROMPT, 2)
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    assert ask(serve(write_config(model, config), SETTINGS), PROMPT, 2) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("block", ["attn", "mlp"])
def test_one_block_of_a_parallel_layer_in_fp8(
    block: str, suites: Suites, serve: Serve, backend: str, tmp_path: Path
) -> None:
    """Both blocks read the same input, but only one of them takes its codes."""
    matrices: Matrices = {}

    def quantize(tensors: Matrices) -> None:
        for name in [name for name in tensors if f".{block}." in name and name.endswith(".weight")]:
            codes, scales = quantize_rows(tensors[name].float())
            matrices[name.removesuffix(".weight")] = codes.float() * scales
            tensors.update({name: codes, f"{name}_scale": scales})

    source = Path(suites("gptj").oracle.model)
    model = rewrite(tmp_path / "fp8", source, quantize, quantization_config={"quant_method": "fp8"})
    oracle = Fp8Oracle(write_widened(tmp_path / "widened", source, matrices), stored=matrices)
    assert not faults(oracle.compare(score_prompts(serve(model, SETTINGS))), backend)


class TransposedFp8Oracle(Oracle):
    """Each output of a Conv1D has a scale, and it is a column of the stored matrix."""

    def _load(self, dtype: str) -> Any:
        from transformers.pytorch_utils import Conv1D

        model = super()._load(dtype)
        for module in model.modules():
            if isinstance(module, Conv1D):
                module.forward = functools.partial(multiply, module, fake_quantize_rows(module.weight.float().T), [])
        return model


@pytest.mark.gpu
def test_transposed_matrices_in_fp8(suites: Suites, serve: Serve, backend: str) -> None:
    model = suites("gpt2").oracle.model
    answers = score_prompts(serve(model, SETTINGS | {"model.quantization": "fp8"}))
    assert not faults(TransposedFp8Oracle(model).compare(answers), backend)


def add_masks(tensors: Matrices) -> None:
    """Buffers that older versions of transformers saved."""
    import torch

    for layer in range(GPT_SIZES["n_layer"]):
        tensors[f"transformer.h.{layer}.attn.bias"] = torch.ones(1, 1, 512, 512, dtype=torch.bool).tril()
        tensors[f"transformer.h.{layer}.attn.masked_bias"] = torch.tensor(-1e9)


def test_gpt2_as_first_published(suites: Suites, serve: Serve, backend: str, tmp_path: Path) -> None:
    """Its tensors lack the prefix that its adapters have."""

    def edit(tensors: Matrices) -> None:
        add_masks(tensors)
        rename(tensors, "transformer.", "")

    suite = suites("gpt2")
    daemon = serve(rewrite(tmp_path / "model", Path(suite.oracle.model), edit), suite.settings)
    check_all(judge(suite.oracle, suite.directory, examine_together(daemon, [None, "dora"])), backend)


@pytest.mark.gpu
def test_context_ends_with_the_learned_positions(suites: Suites, serve: Serve, backend: str) -> None:
    oracle, context = suites("gpt2").oracle, GPT_SIZES["n_positions"]
    daemon = serve(oracle.model, SETTINGS | {"scheduler.speculation": "ngram"})
    assert context_of(daemon) == context
    oracle.compare([ask(daemon, (PROMPT * 8)[: context - 8], 8, False)]).check(backend)
    too_long = daemon.post("/v1/completions", {"prompt": [5] * context, "max_tokens": 1})
    assert str(context) in too_long.error(400)["message"]


@pytest.mark.parametrize(
    ("settings", "cause"), [({"model.max_context": 513}, "512"), ({"model.rope_scaling": json.dumps(YARN)}, "rope")]
)
def test_learned_positions_cannot_be_extended(settings: Config, cause: str, suites: Suites) -> None:
    assert cause in refusal(Path(suites("gpt2").oracle.model), settings)


def test_adapter_with_pefts_default_targets(suites: Suites, serve: Serve, backend: str, tmp_path: Path) -> None:
    """It is saved without target_modules, and with the fan_in_fan_out that PEFT corrects as it loads."""
    oracle = suites("gpt2").oracle
    adapter = save_with_peft(tmp_path, Path(oracle.model), {"target_modules": None})
    edit_json(adapter / CONFIG_FILE, target_modules=None, fan_in_fan_out=False)
    daemon = serve(oracle.model, SETTINGS | {"adapter.default.path": adapter})
    oracle.compare([ask(daemon, PROMPT, 8, True, "default")], adapter).check(backend)


@pytest.mark.parametrize("targets", [["wte", "c_attn"], r".*\.wte"], ids=str)
def test_wte_alone_is_not_tied(targets: object, suites: Suites, serve: Serve, backend: str, tmp_path: Path) -> None:
    """PEFT ties only by the names embed_tokens and lm_head, so it trains and saves no factors for the head here."""
    oracle = suites("gpt2").oracle
    adapter = save_with_peft(tmp_path, Path(oracle.model), {"target_modules": targets, "ensure_weight_tying": True})
    daemon = serve(oracle.model, SETTINGS | {"adapter.wte.path": adapter})
    oracle.compare([ask(daemon, PROMPT, 8, True, "wte")], adapter).check(backend)


def test_head_tied_to_wte(suites: Suites, serve: Serve, backend: str, tmp_path: Path) -> None:
    """PEFT saves target_modules without lm_head, and must be told it again to load the adapter as it was trained."""
    oracle, options = suites("gpt2").oracle, {"target_modules": ["lm_head"], "ensure_weight_tying": True}
    adapter = save_with_peft(tmp_path, Path(oracle.model), options)
    edit_json(adapter / CONFIG_FILE, **options)
    load_with_peft(Path(oracle.model), adapter).save_pretrained(adapter)
    assert json.loads((adapter / CONFIG_FILE).read_text())["target_modules"] == ["transformer.wte"]
    answer = ask(serve(oracle.model, SETTINGS | {"adapter.tied.path": adapter}), PROMPT, 8, True, "tied")
    edit_json(adapter / CONFIG_FILE, **options)
    oracle.compare([answer], adapter).check(backend)


def test_adapter_on_the_positions_is_refused(suites: Suites, tmp_path: Path) -> None:
    model = Path(suites("gpt2").oracle.model)
    adapter = save_with_peft(tmp_path, model, {"target_modules": ["wpe", "c_attn"]})
    assert "wpe" in Daemon(model, {"adapter.positions.path": adapter}).refusal()


def test_gptj_as_first_published(suites: Suites, serve: Serve, backend: str, tmp_path: Path) -> None:
    oracle = suites("gptj").oracle
    daemon = serve(rewrite(tmp_path / "model", Path(oracle.model), add_masks), SETTINGS)
    oracle.compare([ask(daemon, PROMPT, 8)]).check(backend)
