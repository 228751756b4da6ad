"""An adapter's folder: reading stays inside the allowed one, never hangs, and never mixes two versions."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.fixtures.adapters import CONFIG_FILE, WEIGHTS_FILE, write_adapter
from tests.fixtures.checkpoints import make_config
from tests.support.daemon import LONG
from tests.support.pack import pack, refusal, run_pack

FILES = (CONFIG_FILE, WEIGHTS_FILE)
SETTLE_SECONDS = 0.2
OUTSIDE = "leads outside lora.directory"


@pytest.fixture(scope="module")
def root(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Its folder `allowed` holds a good adapter, and `allowed-not` beside it another."""
    top = tmp_path_factory.mktemp("folders").resolve()
    good = write_adapter(top / "allowed/team/good", make_config())
    other = write_adapter(top / "allowed-not", make_config(), {"lora_alpha": 3}, seed=1)
    links: dict[str, Path | str] = {
        "alias": "allowed",
        "allowed/relative": "team/./good/",
        "allowed/absolute": good,
        "allowed/team/sibling": "../relative",
        "allowed/out": "../allowed-not",
        "allowed/out-absolute": other,
        "allowed/dangling": top / "nothing",
        "allowed/loop": "loop",
    }
    for name, rest in (FILES, FILES[::-1]):
        links[f"allowed/linked-files/{name}"] = f"../team/good/{name}"
        links[f"allowed/out-{name}/{name}"] = f"../../allowed-not/{name}"
        for kind in ("out", "pipe", "folder"):
            links[f"allowed/{kind}-{name}/{rest}"] = good / rest
    for name, target in links.items():
        (top / name).parent.mkdir(exist_ok=True)
        (top / name).symlink_to(target)
    for name in FILES:
        os.mkfifo(top / f"allowed/pipe-{name}" / name)
        (top / f"allowed/folder-{name}" / name).mkdir()
    return top


@pytest.mark.parametrize("within", ["allowed", "allowed/", "alias"])
def test_any_path_that_stays_inside_is_followed(tiny_model: Path, root: Path, within: str) -> None:
    good = pack(tiny_model, root / "allowed/team/good")
    relative = ["team/good", "./team//good/", "team/../team/good", "relative", "absolute", "team/sibling"]
    for path in [*relative, "linked-files", "relative/../good", root / within / "team/good", root / "allowed/absolute"]:
        assert pack(tiny_model, path, within=f"{root}/{within}") == good, path
    assert pack(tiny_model, root / "allowed/team/good", within=os.path.relpath(root / within)) == good


def test_no_path_leads_outside(tiny_model: Path, root: Path) -> None:
    """What exists there and what does not get the same answer."""
    paths = ["..", "../allowed-not", "../nothing", "team/../../allowed/team/good", "out", "out-absolute", "dangling"]
    absolute = [root / "allowed-not", root / "nothing", f"{root}/allowed/../allowed-not"]
    for path in [*paths, *absolute, *(f"out-{name}" for name in FILES)]:
        assert OUTSIDE in refusal(tiny_model, path, within=root / "allowed"), path
    assert pack(tiny_model, root / "allowed/out") == pack(tiny_model, root / "allowed-not")


@pytest.mark.parametrize("confined", [True, False])
def test_what_is_no_adapter_is_named(tiny_model: Path, root: Path, confined: bool) -> None:
    def message(path: str) -> str:
        return refusal(tiny_model, root / "allowed" / path, **({"within": root / "allowed"} if confined else {}))

    for path in ["", "nothing", "team", f"team/good/{WEIGHTS_FILE}", f"pipe-{CONFIG_FILE}/{CONFIG_FILE}", "x" * 9000]:
        assert message(path).startswith("not found: "), path
    for kind, name in itertools.product(["pipe", "folder"], FILES):
        assert f"{name} is not a regular file" in message(f"{kind}-{name}")
    assert "symbolic links" in message("loop")


@contextlib.contextmanager
def repeating(action: Callable[[int], object]) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        for turn in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            action(turn)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
            running.result()


def outcomes(model: Path, path: Path | str, count: int, **options: object) -> set[str]:
    with ThreadPoolExecutor(8) as pool:
        runs = pool.map(lambda _: run_pack(model, path, **options), range(count))
        return {done.stdout or done.stderr for done in runs}


def test_a_link_that_flips_never_leads_outside(tiny_model: Path, root: Path) -> None:
    link, spare = root / "allowed/flipping", root / "allowed/spare"
    link.symlink_to("team/good")
    good = run_pack(tiny_model, link).stdout

    def flip(turn: int) -> None:
        spare.symlink_to(["../allowed-not", "team/good"][turn % 2])
        spare.replace(link)

    with repeating(flip):
        seen = outcomes(tiny_model, "flipping", 2000 if LONG else 60, within=root / "allowed")
    assert all(outcome == good or OUTSIDE in outcome or "changed while" in outcome for outcome in seen), seen


@pytest.mark.parametrize("how", ["truncating", "in place", "renaming"])
def test_a_folder_that_is_overwritten_gives_a_whole_version_or_an_error(
    tiny_model: Path, root: Path, tmp_path: Path, how: str
) -> None:
    """The versions have the same shapes, so a mix of their files or of their bytes would pass every other check."""
    versions = [root / "allowed/team/good", root / "allowed-not"]
    whole = {run_pack(tiny_model, version).stdout for version in versions}
    folder = shutil.copytree(versions[1], tmp_path / "changing")
    changed = f"refused: {folder} changed while it was being read; load it again once it is saved\n"
    # The kernel empties a file before it stamps it, so a reader may find it empty and seemingly at rest.
    emptied: set[str] = set()
    for name in FILES if how == "truncating" else ():
        (folder / name).write_bytes(b"")
        emptied |= outcomes(tiny_model, folder, 1)
        shutil.copy(versions[1] / name, folder)
    assert all(outcome.startswith("refused: ") for outcome in emptied)
    durations: list[float] = []

    def save(turn: int) -> None:
        start = time.monotonic()
        for name in FILES[::-1]:
            data = (versions[turn % 2] / name).read_bytes().ljust(1000)
            path = folder / ("new" if how == "renaming" else name)
            with path.open("r+b" if how == "in place" else "wb", buffering=0) as file:
                file.write(data[: len(data) // 2])
                time.sleep(0.01)
                file.write(data[len(data) // 2 :])
            path.replace(folder / name)
        durations.append(time.monotonic() - start)
        time.sleep(1.5 * SETTLE_SECONDS if turn % 3 == 2 else 0)

    seen: set[str] = set()
    rounds = 0
    while changed not in seen or rounds < (20 if LONG else 1):
        rounds += 1
        durations.clear()
        with repeating(save):
            results = outcomes(tiny_model, folder, 32)
        # A writer that a busy machine holds up for longer looks finished, so such a round is run again.
        seen = results if max(durations) < 0.9 * SETTLE_SECONDS else set()
        assert seen <= {*whole, changed, *emptied}
    assert run_pack(tiny_model, folder).stdout in whole
