"""`lockstepd check`: each rank's shard and memory plan, and what it refuses."""

from __future__ import annotations

import json
import math
import os
import re
import resource
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.fixtures import vocabularies
from tests.fixtures.checkpoints import Config, make_config, tensor_shapes, write_checkpoint, write_safetensors
from tests.fixtures.full_size import CONFIGS
from tests.support.daemon import Daemon, Settings, run_lockstepd

MIB = 1 << 20
# The plan is then the same on a machine that has a GPU.
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
LLAMA_70B = CONFIGS["8B"] | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}


@dataclass(frozen=True)
class Report:
    text: str

    def line(self, label: str) -> str:
        (value,) = re.findall(rf"(?m)^{label}  +(.*)$", self.text)
        return value

    def column(self, table: str, name: str) -> list[str]:
        """One cell for each rank."""
        (block,) = [part for part in self.text.split("\n\n") if part.startswith(table)]
        heading, *rows = (re.split(r"  +", line.strip()) for line in block.splitlines()[1:])
        assert [row[0] for row in rows] == [str(rank) for rank in range(len(rows))]
        return [row[heading.index(name)] for row in rows]

    def ranges(self, name: str) -> list[range]:
        edges = [cell.split("-") for cell in self.column("Shards", name)]
        return [range(int(first), int(last) + 1) if first else range(0) for first, last in edges]

    def sizes(self, name: str) -> list[float]:
        return [float(cell.removesuffix(" bytes")) for cell in self.column("Memory", name)]


def arguments(model: Path | str, settings: Settings | None) -> list[object]:
    settings = {"world.backend": "cpu", **(settings or {})}
    return ["check", "--model", model, *(f"--set={key}={value}" for key, value in settings.items())]


def check(model: Path | str, settings: Settings | None = None, **env: str) -> Report:
    done = run_lockstepd(*arguments(model, settings), env=NO_GPU | env)
    assert done.returncode == 0, done.stderr
    return Report(done.stdout)


def refusal(model: Path, settings: Settings | None = None) -> str:
    done = run_lockstepd(*arguments(model, settings), env=NO_GPU)
    assert done.returncode == 1, done.stdout
    assert "Memory (MiB)" not in done.stdout
    return done.stderr.splitlines()[-1]


def write_hollow(folder: Path, config: Config) -> Path:
    """A checkpoint of any size whose tensors are a hole in a sparse file."""
    path = folder / "model.safetensors"
    tensor_bytes = write_safetensors(path, tensor_shapes(config), "bf16", lambda _: np.empty(0))
    os.truncate(path, path.stat().st_size + tensor_bytes)
    vocabularies.write_tokenizer(folder, vocabularies.byte_level())
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def test_it_describes_the_model(tiny_model: Path) -> None:
    report = check(tiny_model, {"model.name": "tiny"})
    assert report.line("model") == "tiny"
    assert report.line("shape").startswith("llama, 2 layers, hidden 128, MLP 200, 4 query and 2 KV heads of 64")
    assert report.line("weights") == "bf16, all tensors present"
    assert report.line("template") == "renders a chat"
    assert report.line("tool calls").startswith("no known syntax") and report.line("reasoning") == "none"
    assert report.line("backend") == "cpu, 1 rank"
    assert report.line("context") == "2048 tokens"


def test_it_plans_141_gb_for_absent_gpus_without_reading_them(tmp_path: Path) -> None:
    model = write_hollow(tmp_path, LLAMA_70B)
    before = children_cpu_seconds()
    report = check(model, {"world.backend": "cuda", "world.tensor_parallel": 4, "scheduler.kv_cache_mb": 20480})
    assert children_cpu_seconds() - before < 3
    share_mib = sum(2 * math.prod(shape) for shape in tensor_shapes(LLAMA_70B).values()) / 4 / MIB
    assert report.sizes("weights") == pytest.approx([share_mib] * 4, rel=0.001)
    token_bytes = 80 * 2 * 2 * 128 * 2  # layers, a rank's KV heads, keys and values, head size, bf16
    assert report.sizes("KV per token") == [token_bytes] * 4
    assert report.line("KV cache").startswith(f"{20480 * MIB // token_bytes} tokens")
    parts = np.sum([report.sizes(name) for name in ("weights", "buffers", "reserve", "KV cache")], axis=0)
    assert report.sizes("total") == pytest.approx(parts, abs=0.25)
    assert report.column("Memory", "device") == ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]
    assert report.column("Memory", "free") == ["?"] * 4
    assert "could not be compared with free memory" in report.text


def test_it_plans_every_replica(tiny_model: Path) -> None:
    report = check(tiny_model, {"world.backend": "cuda", "world.replicas": 2, "world.devices": "3,1,1,0"})
    assert report.line("backend") == "cuda, 4 ranks"
    assert report.line("replicas").startswith("2 of 2 ranks")
    assert report.column("Memory", "device") == ["cuda:3", "cuda:1", "cuda:1", "cuda:0"]
    assert report.column("Shards", "query heads") == ["0-1", "2-3"] * 2


def test_replicas_divide_the_share_of_the_memory(tiny_model: Path) -> None:
    (whole,) = check(tiny_model, {"world.memory_share": 0.02}).sizes("free")
    assert whole <= 0.02 * psutil.virtual_memory().total / MIB + 0.1
    halves = check(tiny_model, {"world.memory_share": 0.02, "world.replicas": 2}).sizes("free")
    assert halves == pytest.approx([whole / 2] * 2, abs=0.1)
    assert "raise world.memory_share, " in refusal(tiny_model, {"world.memory_share": "0.000001"})


def test_a_missing_update_directory_is_named(tiny_model: Path, tmp_path: Path) -> None:
    assert "model.update_directory is" in refusal(tiny_model, {"model.update_directory": tmp_path / "absent"})


def test_an_uneven_split_copies_the_kv_heads_at_its_borders(tmp_path: Path) -> None:
    report = check(write_hollow(tmp_path, CONFIGS["8B"]), {"world.backend": "cuda", "world.devices": "1,0,1"})
    assert report.column("Shards", "device") == ["cuda:1", "cuda:0", "cuda:1"]
    assert report.column("Shards", "query heads") == ["0-10", "11-21", "22-31"]
    assert report.column("Shards", "KV heads") == ["0-2", "2-5", "5-7"]
    assert report.sizes("KV per token") == [32 * heads * 2 * 128 * 2 for heads in (3, 4, 3)]
    assert report.column("Memory", "KV cache") == ["?"] * 3


@pytest.mark.parametrize("world", [1, 2, 3, 5, 8, 28])
def test_shards_cover_the_model_once(world: int, tmp_path: Path) -> None:
    config = make_config("qwen2", {"num_attention_heads": 28, "num_key_value_heads": 4, "intermediate_size": 1000})
    report = check(write_hollow(tmp_path, config), {"world.tensor_parallel": world, "scheduler.kv_cache_mb": 1})
    for name, total in {"query heads": 28, "MLP rows": 1000, "vocabulary rows": config["vocab_size"]}.items():
        assert [index for part in report.ranges(name) for index in part] == list(range(total))
    queries = report.ranges("query heads")
    assert {len(part) for part in queries} <= {28 // world, 28 // world + 1}
    assert [set(part) for part in report.ranges("KV heads")] == [{head // 7 for head in part} for part in queries]
    assert report.ranges("layers") == [range(2)] * world


def test_the_daemon_gets_the_planned_context(serve: Callable[..., Daemon], tmp_path: Path) -> None:
    """The middle rank has both KV heads, so it holds 512 tokens in 1 MiB, and the others must follow it."""
    model = write_checkpoint(tmp_path, overrides={"num_attention_heads": 6})
    report = check(model, {"world.tensor_parallel": 3, "scheduler.kv_cache_mb": 1})
    assert report.line("context") == "512 tokens, lowered from the model's 2048 to what the KV cache holds"
    daemon = serve(model, {"scheduler.kv_cache_mb": 1}, world=3)
    assert daemon.get("/v1/models").ok()["data"][0]["max_model_len"] == 512


def test_rope_scaling_extends_the_context(tiny_model: Path) -> None:
    yarn = json.dumps({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 2048})
    assert check(tiny_model, {"model.rope_scaling": yarn, "model.max_context": 8192}).line("context") == "8192 tokens"


def test_stop_tokens_are_gathered_from_every_file(tmp_path: Path) -> None:
    model = write_checkpoint(tmp_path, overrides={"eos_token_id": 70})
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [71, 70, 72]}))
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "z"}))
    letter = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]["z"]
    stops = check(model).line("tokenizer").split("a reply stops at ")[1]
    assert sorted(map(int, stops.split(", "))) == sorted([70, 71, 72, letter])


def test_it_reports_on_the_template(tmp_path: Path) -> None:
    model = write_checkpoint(tmp_path / "model", chat_template=None)
    assert check(model).line("template").startswith("none, so chat requests will be refused")
    template = tmp_path / "strict.jinja"
    template.write_text("{% if not tone %}{{ raise_exception('no tone') }}{% endif %}{{ messages[0].content }}")
    settings = {"model.chat_template": template}
    assert check(model, settings).line("template") == "loads, but refuses a lone user message"
    assert check(model, settings | {"model.template_kwargs": '{"tone": 1}'}).line("template") == "renders a chat"
    template.write_text("{% include 'other' %}")
    assert "include" in refusal(model, settings)


def test_it_fetches_no_weights_for_a_hub_id(tmp_path: Path) -> None:
    report = check("HuggingFaceTB/SmolLM2-135M-Instruct", HF_HUB_CACHE=str(tmp_path))
    assert report.line("weights") == "bf16, not downloaded yet, so not checked"
    assert report.column("Shards", "query heads") == ["0-8"]
    assert report.sizes("weights") == pytest.approx([134.5e6 * 2 / MIB], rel=0.01)
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("*/blobs/*")) < 10 * MIB


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"world.tensor_parallel": 5}, "world.tensor_parallel is 5, but the model has only 4 query heads"),
        ({"model.max_context": 2049}, "model.max_context is 2049, but the model supports 2048 tokens"),
        ({"model.max_context": 513, "scheduler.kv_cache_mb": 1}, "the KV cache holds 512 tokens"),
        ({"scheduler.kv_cache_mb": 100_000_000}, "rank 0: too little memory"),
        ({"model.rope_scaling": '{"rope_type": "spiral"}'}, "spiral"),
        ({"model.chat_template": "missing.jinja"}, "missing.jinja"),
        ({"world.secret_file": "missing.secret"}, "missing.secret"),
    ],
)
def test_settings_that_cannot_serve_are_refused(settings: Settings, message: str, tiny_model: Path) -> None:
    assert message in refusal(tiny_model, settings)


def test_capped_scores_that_no_gpu_kernel_serves_are_refused(tmp_path: Path) -> None:
    model = write_hollow(tmp_path, make_config("gemma2", {"head_dim": 64}))
    assert "attn_logit_softcapping with head size 64" in refusal(model, {"world.backend": "cuda"})
    assert check(model, {"world.backend": "cpu"}).column("Shards", "layers")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(name: str, tmp_path: Path) -> None:
    path = write_checkpoint(tmp_path) / name
    os.truncate(path, path.stat().st_size - 10)
    assert name in refusal(tmp_path)
    path.unlink()
    assert name in refusal(tmp_path)
