"""The benchmark on tiny models and the CPU: its method, and not its figures."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.bench import mixed
from tests.bench.__main__ import choose_rows
from tests.bench.measure import Bench, one_stream_limit
from tests.bench.report import Report
from tests.bench.rows import ROWS, Row
from tests.fixtures import full_size
from tests.fixtures.checkpoints import TINY, Config, Shape, strong_distribution
from tests.fixtures.full_size import CONFIGS, shallow, write_dequantized, write_full_size
from tests.fixtures.full_size_layouts import tensor_shapes
from tests.support.daemon import LONG, Daemon, Json
from tests.support.load import Load, Timeline
from tests.support.oracle import Oracle, ask, random_prompts

ROW = {row.name: row for row in ROWS}
SHORT_READ_BYTES = 1024
NEWER_MODELS = [ROW[f"H{number}-1"].model for number in range(1, 5)]
NEWER_CONFIGS = [CONFIGS[name] for name in NEWER_MODELS]
NEWER_SIZES = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 16, "n_routed_experts": 8}
NEWER_SIZES |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_global_key_value_heads": 1}


def shrunk(config: Config, layers: int = 1) -> Config:
    sizes = {key: TINY[key] for key in TINY if "rope" not in key and key != "num_hidden_layers"}
    if config in NEWER_CONFIGS:  # they need a layer of each kind, and keep the sizes of their heads
        sizes = {
            key: sizes[key] for key in ("hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings")
        }
        sizes |= {key: size for key, size in NEWER_SIZES.items() if key in config}
        layers = max(layers, 2)
    if "quantization_config" in config:
        sizes["intermediate_size"] = 128  # whole groups
    return (
        shallow(config, layers) | sizes | ({"moe_intermediate_size": 128} if "moe_intermediate_size" in config else {})
    )


def small(name: str, **changes: object) -> Row:
    work = ROW[name].work
    work = replace(
        work,
        prompt_tokens=work.prompt_tokens * 3 // 16,
        output_tokens=work.output_tokens if work.concurrency == 1 else 32,
        requests=min(work.requests, 64),
        concurrency=min(work.concurrency, 64),
    )
    return replace(ROW[name], work=work, backend="cpu", floor=None, **changes)


def run(folder: Path, rows: list[Row], **overrides: object) -> Json:
    report = Report("CPU", {"scheduler.kv_cache_mb": 64}, 1, folder / "figures.json", folder / "chart.svg")
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Bench(folder, report)) as bench:
        # A tiny model may end a stream before the client looks, and one that is read in one piece has no rate.
        patch.setattr("tests.support.load.RECEIVE_BYTES", SHORT_READ_BYTES)
        for name, config in CONFIGS.items():
            patch.setitem(CONFIGS, name, shrunk(config) | overrides)
        bench.prepare(rows)
        bench.run(rows)
    return json.loads((folder / "figures.json").read_text())


def test_rows_of_each_method(tmp_path: Path) -> None:
    names = ["F1", "S1", "G1", "G2", "P1", "CURVE", "S6-1", "S6-4", "L1", "L2", "L3", "Q1", "Q2", "B1", "T2-2"]
    stale = tmp_path / "cache/lockstep/products"
    stale.parent.mkdir(parents=True)
    stale.touch()
    earlier = len(Daemon.recent)
    figures = run(tmp_path, list(map(small, names)))
    rows = figures["rows"]
    assert not figures["failures"]
    assert list(rows) == names

    # F1's two, of which the second goes on to CURVE, and one each for S6, the adapters, Q1 and Q2.
    has_fp8 = ["model.kv_dtype=fp8" in daemon.command for daemon in Daemon.recent[earlier:]]
    assert has_fp8 == [False, False, True, False, False, False]
    assert rows["F1"]["first"] > 0 and len(rows["F1"]["runs"]) == 1 and not stale.exists()
    assert len(rows["T2-2"]["runs"]) == 5 and rows["T2-2"]["value"] > 0
    s1_share = 100 * rows["S1"]["value"] / (3243e9 / 2 / 252_288)  # the weights of one tiny layer, and the head
    assert rows["Q1"]["floor"] == pytest.approx(s1_share - 5)
    assert [point["streams"] for point in rows["CURVE"]["points"]] == [1, 4, 16, 64]
    assert len(ElementTree.parse(tmp_path / "chart.svg").findall("{*}circle")) == 4


def test_rows_of_experts_and_formats_keep_one_large_model_at_a_time(tmp_path: Path) -> None:
    names = ["W1-1", "E2-64", "E3-0", "E3-64", "E1-1", "E1-mps"]
    figures = run(tmp_path, list(map(small, names)))
    assert not figures["failures"] and list(figures["rows"]) == names
    assert "experts in a step" in figures["rows"]["E3-64"]["notes"][-1]
    assert {path.parent.name for path in tmp_path.glob("*/config.json")} == {"8B-int4"}


def test_rows_of_recurrent_mixed_and_latent_attention(tmp_path: Path) -> None:
    names = ["H1-64", "H1-2nd", "H2-8k", "H3-64", "H4-1"] if LONG else ["H1-64", "H1-2nd"]
    figures = run(tmp_path, list(map(small, names)))
    assert not figures["failures"] and list(figures["rows"]) == names
    assert not list(tmp_path.glob("*/config.json"))
    first = {"prompt": list(range(1000)), "max_tokens": 1}
    second = ROW["H1-2nd"].again(first)["prompt"]
    assert second[:996] == first["prompt"][:996] and second[996] != 996 and len(second) == 996 + 320


@pytest.mark.skipif(not LONG, reason="the GPU's tests compare these layouts too")
@pytest.mark.parametrize("name", NEWER_MODELS)
def test_newer_layouts_are_the_same_model_to_transformers(
    name: str, serve: Callable[..., Daemon], backend: str, tmp_path: Path
) -> None:
    config = {key: value for key, value in shrunk(CONFIGS[name]).items() if key != "quantization_config"}
    folder = write_full_size(tmp_path / "model", config, strong_distribution)
    answer = ask(serve(folder), random_prompts([40], config["vocab_size"])[0], 8)
    Oracle(write_dequantized(tmp_path / "text", folder)[0]).compare([answer]).check(backend)


def test_embeddings_are_measured_against_prefill(tmp_path: Path) -> None:
    figures = run(tmp_path, [small("V1"), small("V2")])
    assert not figures["failures"] and [row["value"] > 0 for row in figures["rows"].values()] == [True, True]


def test_a_crowd_whose_rows_choose_alike_fails(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def alike(name: str, shape: Shape) -> tuple[float, float]:
        return (1.0, 0.0) if "embed_tokens" in name else full_size.trained_distribution(name, shape)

    monkeypatch.setattr("tests.bench.models.spread_distribution", alike)
    (failure,) = run(tmp_path, [small("E1-64")])["failures"]
    assert "routing is not spread: a layer touched 8.0 experts" in failure


def test_drafts_miss_and_hit_as_their_rows_say(tmp_path: Path) -> None:
    names = ["D1-off", "D2-off", "D3-off", "D1", "D2", "D3"]
    whole = [replace(ROW[name], backend="cpu", floor=None) for name in names]
    figures = run(tmp_path, [small(row.name) if row.work.concurrency > 1 else row for row in whole])
    rows = figures["rows"]
    assert not figures["failures"] and list(rows) == names
    assert rows["D1"]["drafted"] > 20 and rows["D1"]["accepted"] == 0
    assert rows["D3"]["accepted"] > 64


def test_rows_of_drafters_and_of_the_default(tmp_path: Path) -> None:
    names = ["S1", "D1-off", "K3-off", "A1", "K1", "K3", "K4-1"]
    longer = replace(small("K3").work, output_tokens=64, requests=3, concurrency=3)
    rows = [replace(small(name), work=longer) if name.startswith("K3") else small(name) for name in names]
    earlier = len(Daemon.recent)
    figures = run(tmp_path, rows, num_hidden_layers=6)
    assert not figures["failures"] and list(figures["rows"]) == names
    modes = [[word for word in daemon.command if "speculation=" in word] for daemon in Daemon.recent[earlier:]]
    assert modes == [["scheduler.speculation=off"], [], ["scheduler.speculation=drafter"], []]
    drafted = {name: figures["rows"][name]["drafted"] for name in ("A1", "K1", "K4-1")}
    assert drafted["A1"] == 0 and drafted["K4-1"] < 100 and drafted["K1"] > 700

    figures = run(tmp_path, [small("H2-1"), small("K2")])
    assert not figures["failures"] and figures["rows"]["K2"]["drafted"] > 700
    assert [row.name for row in choose_rows(["K2", "A4"], True, False)] == ["S4", "A4", "H2-1", "K2"]
    assert (ROW["K1"].verdict(1.29), ROW["K1"].verdict(1.31)) == ("met", "missed")


def test_mixed_rows_share_their_runs_and_keep_their_times(tmp_path: Path) -> None:
    runs = []

    def traffic(run: int) -> list[mixed.Arrival]:
        runs.append(run)
        return [mixed.Arrival(0, 20, 64), mixed.Arrival(0.5, 100, 64)]

    names = ["M2-gap", "M2-p50", "M2-p99", "M2-tok"]
    figures = run(tmp_path, [small(name, traffic=traffic) for name in names])
    assert not figures["failures"] and list(figures["rows"]) == names and runs == [0]
    assert figures["rows"]["M2-gap"]["seconds"] > 0.5


def test_mixed_figures_and_traffic() -> None:
    def stream(started: float, *arrivals: tuple[float, int]) -> Timeline:
        return Timeline(started, list(arrivals), [0] * sum(count for _, count in arrivals), [], 0)

    load = Load([stream(0, (1, 1), (2, 1), (6, 2), (9, 1)), stream(1.5, (8, 1)), stream(2, (4, 1))], 9, 0)
    assert [ROW[name].figure(load) for name in ("M1-gap", "M1-64", "M1-32k", "M2-p50")] == [4000, 2000, 6500, 2000]
    assert mixed.token_ms(replace(load, streams=load.streams[:1])) == 2000
    arrivals = [arrival for run in range(20) for arrival in mixed.poisson(run)]
    lengths = sorted(arrival.prompt_tokens for arrival in arrivals)
    assert len(arrivals) == pytest.approx(20 * 150, rel=0.05) and (lengths[0], lengths[-1]) == (64, 16000)
    assert lengths[len(lengths) // 2] == pytest.approx(math.exp(7), rel=0.1)


def test_each_run_of_a_recovery_kills_a_rank(tmp_path: Path) -> None:
    figures = run(tmp_path, [replace(ROW["F2"], backend="cpu")], max_position_embeddings=32_768)
    assert not figures["failures"] and len(figures["rows"]["F2"]["kv_pages"]) == 2
    assert Daemon.recent[-1].log().count("recovered: generation") == len(figures["rows"]["F2"]["runs"]) == 1


def test_rows_of_a_failover_an_update_and_a_sleep(tmp_path: Path) -> None:
    names = ["N1", "N2-new", "N2-up", "N2-mem"]
    failover = replace(ROW["N1"], backend="cpu", settings={"world.replicas": 2})
    figures = run(tmp_path, [failover, *map(small, names[1:])], max_position_embeddings=32_768)
    assert not figures["failures"] and list(figures["rows"]) == names
    replicated, updated = (daemon.log() for daemon in Daemon.recent[-2:])
    assert replicated.count("recovered: ") == updated.count("the weights are now ") == 1
    assert 0 < figures["rows"]["N2-mem"]["value"] < 100 and ROW["N2-mem"].verdict(6) == "missed"
    assert [row.name for row in choose_rows(["N1", "N2"], True, False)] == names


def test_a_failing_row_costs_only_itself(tmp_path: Path) -> None:
    too_long = replace(small("S5-8k"), work=ROW["S5-8k"].work)
    no_start = small("S6-1", settings={"model.quantization": "int3"})
    figures = run(tmp_path, [too_long, replace(small("S1"), floor=1e9), no_start, small("S7")])
    assert list(figures["rows"]) == ["S1", "S7"]
    assert [failure.partition(":")[0] for failure in figures["failures"]] == ["S5-8k", "S1", "S6-1"]


def test_shapes_have_the_published_sizes() -> None:
    sizes = {name: sum(map(math.prod, tensor_shapes(config).values())) for name, config in CONFIGS.items()}
    dense = {"8B": 8_030_261_248, "1B": 1_235_814_400, "Qwen2.5-7B": 7_615_616_512, "Qwen3-14B": 14_768_307_200}
    sparse = {"Qwen3-30B-A3B": 30_532_122_624, "gpt-oss-20b": 20_914_757_184, "gpt-oss-120b": 116_829_156_672}
    # As transformers counts the text models, with their buffers.
    newer = dict(zip(NEWER_MODELS, (34_660_610_688, 26_895_998_464, 29_943_393_920, 25_233_141_790), strict=True))
    assert sizes == dense | sparse | newer | {"8B-int4": dense["8B"], "Qwen3-30B-A3B-FP8": sparse["Qwen3-30B-A3B"]}
    assert one_stream_limit("8B") == pytest.approx(ROW["S1"].limit, abs=0.5)


def test_tensors_from_one_pool_keep_their_scale_and_differ(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    from safetensors.torch import load_file

    monkeypatch.setattr(full_size, "POOL_VALUES", 10_007)
    write_full_size(tmp_path, shrunk(CONFIGS["8B"], 2), strong_distribution)
    tensors = {name: values for path in tmp_path.glob("*.safetensors") for name, values in load_file(path).items()}
    for name, values in tensors.items():
        mean, deviation = strong_distribution(name, values.shape)
        error = 4 * deviation / math.sqrt(min(values.numel(), full_size.POOL_VALUES))
        assert (values.float().mean(), values.float().std()) == pytest.approx((mean, deviation), abs=error), name
        assert values.ndim == 1 or len(values.unique(dim=0)) == len(values), name
    assert len({tuple(values.flatten()[:8].tolist()) for values in tensors.values()}) == len(tensors)


def test_baseline_computes_what_transformers_does(tmp_path: Path) -> None:
    import torch
    import transformers

    from tests.bench.torch_llama import Llama

    folder = write_full_size(tmp_path, shrunk(CONFIGS["8B"], 2), strong_distribution)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = Llama(folder, "cpu", torch.float32, 160)
    # The second finds the first one's keys in the cache.
    for prompt in random_prompts([128, 40], TINY["vocab_size"]):
        tokens, _ = model.generate(prompt, 32)
        with torch.no_grad():
            expected = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :]
        assert tokens == expected[:-1].argmax(-1).tolist() and len(set(tokens)) > 16
        last = model.logits(torch.tensor(tokens[-1:]), torch.tensor([len(prompt) + 31]))
        torch.testing.assert_close(last, expected[-1:], atol=1e-3, rtol=0)
