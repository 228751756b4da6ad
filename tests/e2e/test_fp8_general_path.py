"""FP8 weights with activations that are not quantized: weight-only checkpoints, and GPUs without a GEMM in FP8."""

from __future__ import annotations

import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.e2e.test_check import MIB, Report
from tests.e2e.test_fp8 import BIASES, SHAPE, SMALL_BATCHES, VOCAB_SIZE, WEIGHTS, ask_in_large_steps
from tests.e2e.test_fp8_checkpoints import FORMATS, WEIGHTS_ONLY, group
from tests.fixtures import fp8
from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.adapters import judge
from tests.support.daemon import Daemon
from tests.support.fp8 import Fp8Oracle
from tests.support.oracle import Answer, Oracle, ask, ask_at_once, random_prompts
from tests.support.simulated import Machine

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Serve = Callable[..., Daemon]


@pytest.fixture(scope="module")
def source(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("source"), "llama", SHAPE | BIASES, edit=fp8.vary_rows)


@pytest.fixture
def portable(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("LOCKSTEP_PORTABLE_KERNELS", "1")


def save_weight_only(folder: Path, source: Path) -> fp8.Matrices:
    """With torch alone, since a GPU machine need not have compressed-tensors."""
    plain = folder.with_name("plain")
    matrices = fp8.save_with_torch(plain, source)
    fp8.rewrite(folder, plain, len, quantization_config=group() | {"format": "naive-quantized"})
    return matrices


# The writer, and the world.
CHECKPOINTS = {
    "by rows": (fp8.save_with_torch, 1),
    "weight-only": (save_weight_only, 2),
    "by transformers": FORMATS["fp8 by transformers"][:2],
    "with scalars and an ignored matrix": FORMATS["fp8 with scalars"][:2],
}


def ask_long_prompts(daemon: Daemon) -> list[Answer]:
    """Each has more than the 16 rows up to which a GPU never quantizes, and the last more than its tiles take."""
    first, *others, last = random_prompts((17, 35, 70, 130), VOCAB_SIZE)
    return [ask(daemon, first, 8), ask(daemon, last, 8), *ask_at_once(daemon, [(prompt, 8) for prompt in others])]


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2])
def test_weight_only_checkpoint_is_its_dequantized_weights(
    world: int, source: Path, serve: Serve, backend: str, tmp_path: Path
) -> None:
    matrices = (WEIGHTS_ONLY if backend == "cpu" else save_weight_only)(tmp_path / "fp8", source)
    answers = ask_long_prompts(serve(tmp_path / "fp8", SMALL_BATCHES, world=world))
    Oracle(fp8.write_widened(tmp_path / "wide", source, matrices)).compare(answers).check(backend)


@pytest.mark.gpu
@pytest.mark.gpu_only
@pytest.mark.usefixtures("portable")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_on_portable_kernels(name: str, source: Path, serve: Serve, backend: str, tmp_path: Path) -> None:
    save, world = CHECKPOINTS[name]
    matrices = save(tmp_path / "fp8", source)
    answers = ask_long_prompts(serve(tmp_path / "fp8", SMALL_BATCHES, world=world))
    Oracle(fp8.write_widened(tmp_path / "wide", source, matrices)).compare(answers).check(backend)


@pytest.mark.gpu
@pytest.mark.gpu_only
@pytest.mark.usefixtures("portable")
def test_quantizing_at_load_with_adapters_on_portable_kernels(
    source: Path, serve: Serve, backend: str, tmp_path: Path
) -> None:
    adapter = {"adapter.a.path": write_adapter(tmp_path / "a", make_config("llama", SHAPE))}
    daemon = serve(source, WEIGHTS | SMALL_BATCHES | adapter)
    served = ask_in_large_steps(daemon, [None, "a"])
    # Only a step of over 128 rows is dequantized.
    served += [("a", ask(daemon, *random_prompts([150], VOCAB_SIZE), 2, True, "a"))]
    daemon.stop()
    oracle = Fp8Oracle(source, weights=True, quantizes_inputs=False)
    for comparison in judge(oracle, tmp_path, {"many": served}).values():
        comparison.check(backend)


def test_only_gpus_without_the_fp8_gemm_dequantize_and_plan_for_it(tmp_path: Path) -> None:
    hidden, width = 512, 2048
    model = write_checkpoint(tmp_path / "model", overrides={"hidden_size": hidden, "intermediate_size": width})
    machine = Machine(model, tmp_path)
    gate_up_bytes = 2 * width * hidden * 2
    # The start runs a step of that many rows. A smaller one would take the tiled kernel, which reads FP8 itself.
    large_steps = {"scheduler.max_sequences": 160}
    planned = {}
    for major in (8, 9, 10):
        machine.describe({"gpus": 1, "major": major})
        with machine.start(WEIGHTS | SMALL_BATCHES | large_steps, world=1):
            dequantized = [size for what, size in machine.take_calls(0) if what == "dequantize"]
        assert max(dequantized, default=0) == (0 if major == 9 else gate_up_bytes)
        command = [machine.program, "check", "--model", model, "--set", "model.quantization=fp8"]
        command += ["--set", "scheduler.max_batch_tokens=32"]
        plan = subprocess.run(command, env=machine.env, capture_output=True, text=True, check=True).stdout
        (planned[major],) = Report(plan).sizes("buffers")
    assert planned[8] == planned[10] == pytest.approx(planned[9] + gate_up_bytes / MIB, abs=0.2)
