"""The docs' examples run as written, and what the docs name exists."""

from __future__ import annotations

import json
import re
import runpy
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.e2e.test_check import write_hollow
from tests.fixtures.checkpoints import write_checkpoint
from tests.fixtures.embedders import write_like_qwen3
from tests.fixtures.full_size import CONFIGS
from tests.support.daemon import ROOT, Daemon
from tests.support.examples import DEFAULT_MODEL, FENCE, Example, Reader, examples_of, fetch_default_model
from tests.support.templates import real_template

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
MANUAL = "docs/lockstepd.8"

# What this file does not run: the page, the language and the start of the example, as patterns, and the reason.
NOT_RUN = [
    (".*", "text|c", "", "a message, a formula or an excerpt"),
    (".*", "sh", "make ", "installs packages, and builds in the checkout. test_install.py runs `run` and `deb`"),
    (".*", "sh", r"(LOCKSTEP_\w+=\w+ )?\.venv/bin/pytest ", "runs these tests"),
    (".*", "sh", r"\.venv/bin/python -m tests\.bench", "takes minutes or a GPU. test_bench.py runs the benchmark"),
    ("docs/adapters.md", ".*", "", "trains an adapter, so test_lora_trained.py follows this page"),
    ("docs/api.md", "json", "", "a reply, which test_the_sample_error_is_real compares"),
    ("docs/containers.md", "sh", "podman|kubectl", "needs a container engine. test_image.py builds the image"),
    ("docs/from-vllm.md", "sh", "vllm ", "another program"),
    ("docs/monitoring.md", "yaml", "", "test_cluster_files.py gives it to Prometheus"),
    ("docs/operating.md", "sh", "sudo", "needs root and systemd. test_units.py does the same in a container"),
    ("docs/operating.md", "haproxy", "", "test_balancer.py runs it"),
    ("docs/operating.md", "logrotate", "", "needs root and logrotate"),
    ("docs/responses.md", "python", "from (agents|pydantic_ai) ", "needs a client that only tests/clients installs"),
    ("docs/state.md", "json", "", "test_adapter_state.py starts a daemon from it"),
    ("docs/testing.md", "sh", "build/tests/collectives/", "needs a GPU"),
    ("docs/testing.md", "sh", "build/fuzz/", "needs clang's build, and a finding"),
    ("docs/weights.md", "python", "", "test_sleep.py trains with it"),
]


def excuses(rule: tuple[str, ...], example: Example) -> bool:
    page, language, start, _ = rule
    is_of_kind = re.fullmatch(page, example.page) and re.fullmatch(language, example.language)
    return bool(is_of_kind and re.match(start, example.text))


def runnable(page: str) -> list[Example]:
    return [example for example in examples_of(page) if not any(excuses(rule, example) for rule in NOT_RUN)]


def text_of(page: str) -> str:
    return (ROOT / page).read_text(encoding="utf-8")


def prose_of(page: str) -> str:
    return FENCE.sub("", text_of(page))


def code_of(page: str) -> list[str]:
    """What stands in backticks, and the commands."""
    commands = [example.text for example in examples_of(page) if example.language == "sh"]
    return re.findall(r"`([^`]+)`", prose_of(page)) + commands


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    """Stand-ins for the hub's models that the examples name."""
    trained = fetch_default_model()
    with_tools = tmp_path_factory.mktemp("tools")
    for file in trained.iterdir():
        (with_tools / file.name).symlink_to(file.resolve())
    (with_tools / "chat_template.jinja").write_text(real_template("qwen2_5"), encoding="utf-8")
    shape = {"max_position_embeddings": 32768, "num_attention_heads": 8}
    tiny = write_checkpoint(tmp_path_factory.mktemp("tiny"), overrides=shape)
    return {
        DEFAULT_MODEL: trained,
        "HuggingFaceTB/SmolLM2-1.7B-Instruct": trained,
        "Qwen/Qwen2.5-7B-Instruct": with_tools,
        "Qwen/Qwen2.5-32B-Instruct": tiny,
        "Qwen/Qwen3-8B": tiny,
        "Qwen/Qwen3-Embedding-0.6B": write_like_qwen3(tmp_path_factory.mktemp("embedder")),
        "meta-llama/Llama-3.1-8B-Instruct": write_hollow(tmp_path_factory.mktemp("8B"), CONFIGS["8B"]),
    }


@pytest.mark.parametrize("page", [page for page in [*PAGES, MANUAL] if runnable(page)])
def test_the_examples_run(page: str, models: dict[str, Path], serve: Callable[..., Daemon], tmp_path: Path) -> None:
    with Reader(tmp_path, models) as reader:
        for example in runnable(page):
            reader.follow(example)
    for saved in tmp_path.glob("test_*.py"):
        (test,) = [value for name, value in runpy.run_path(str(saved)).items() if name.startswith("test_")]
        test(serve, tmp_path / "model")


def test_every_excuse_is_still_needed() -> None:
    examples = [example for page in PAGES for example in examples_of(page)]
    assert [rule for rule in NOT_RUN if not any(excuses(rule, example) for example in examples)] == []


@pytest.mark.parametrize(
    ("language", "text", "failure"),
    [
        ("sh", "curl localhost:8000/v1/no-such-route", "404"),
        ("sh", "curl localhost:8001/health", "no daemon at"),
        ("sh", "lockstepd check --model MODEL", "MODEL"),
        ("sh", "openssl version && touch a-file", "harmless"),
        ("ini", "[model]\npth = x\n", "pth"),
        ("output", "never printed", "never printed"),
        ("", "lockstepd doctor", "nothing runs"),
    ],
)
def test_a_wrong_example_fails(language: str, text: str, failure: str, tiny_model: Path, tmp_path: Path) -> None:
    with Reader(tmp_path, {DEFAULT_MODEL: tiny_model}) as reader, pytest.raises(AssertionError, match=failure):
        reader.follow(Example("a page", language, text))


def test_the_sample_error_is_real(daemon: Daemon) -> None:
    (sample,) = [example.text for example in examples_of("docs/api.md") if example.language == "json"]
    assert daemon.post("/v1/completions", {"prompt": "a", "top_p": 7}).json() == json.loads(sample)


def test_no_example_hides_outside_a_fence() -> None:
    assert [page for page in PAGES if re.search(r"\n\n {4}|```", prose_of(page))] == []


def anchors_of(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere() -> None:
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = (ROOT / page).parent / file if file else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page}: {file}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page() -> None:
    assert [page for page in PAGES[1:] if f"]({page})" not in text_of("README.md")] == []


def test_the_sources_that_are_named_exist() -> None:
    """A path with a word in capitals, such as fuzz_NAME.c, is a pattern for the reader."""
    path = r"(?<![\w/.-])((?:daemon|lib|proto|tests|config|systemd|docs|\.tools|\.ci)/[\w./*@-]*)"
    missing = []
    for page in PAGES:
        code = " ".join(code_of(page))
        paths = [name for name in re.findall(path, code) if not re.search("[A-Z]{3}", name)]
        tests = [f"tests/**/{name}" for name in re.findall(r"(?<![\w/])test_[\w*]+\.(?:py|c)\b", code)]
        missing += [f"{page}: {name}" for name in paths + tests if not any(ROOT.glob(name.rstrip("/")))]
    assert missing == []


def test_the_pages_that_the_sources_name_exist() -> None:
    folders = ["daemon", "lib", "proto", "config", "systemd", "tests", ".tools"]
    named = subprocess.check_output(["grep", "-rIohE", r"docs/[a-z0-9-]+\.md", *folders], cwd=ROOT, text=True)
    assert set(named.split()) <= set(PAGES)


def test_the_settings_and_targets_that_are_named_exist() -> None:
    """test_config.py holds the table in configuration.md to the daemon's own."""
    rows = " ".join(re.findall(r"(?m)^\| (.*?) \|", text_of("docs/configuration.md")))
    settings = set(re.findall(r"`(\w+\.\w+)`", rows))
    setting = rf"(?<![\w/.-])((?:{'|'.join({name.partition('.')[0] for name in settings})})\.\w\w+)(?![\w.(])"
    targets = set(re.findall(r"(?m)^([\w-]+):", text_of("Makefile") + text_of("tests/fuzz/fuzz.mk")))
    unknown = []
    for page in PAGES:
        for code in code_of(page):
            names = set(re.findall(setting, code)) - settings - {"model.safetensors"}
            names |= set(re.findall(r"^make ([a-z-]+)(?![\w/])", code)) - targets
            unknown += [f"{page}: {name}" for name in names]
    assert unknown == []
