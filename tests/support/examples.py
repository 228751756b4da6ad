"""Finds the examples in the docs, and runs a page's in order, as a reader would.

They run in a temporary folder that looks like a checkout, offline, with a hub cache of their own. Only the addresses
change: each daemon takes a free port of loopback, and an example may call no address but those.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tests.support.daemon import BUILD, LOCKSTEPD, READY, ROOT, START_SECONDS, Daemon, wait_until

FENCE = re.compile(r"(?ms)^( *)```(\w*)\n(.*?)^\1```$")
FILE_NAME = re.compile(r"# (\w+\.py)\n")
SERVES = re.compile(r"(build/)?lockstepd -")
ADDRESS = re.compile(r"(?:(?<=://)|(?<=\bcurl ))(?!-)([\w.-]+)(?::(\d+))?")
# Other programs might change the machine, so a command that names one fails without being run.
HARMLESS = {"curl", "openssl", "umask", "python", "lockstepd", "build/lockstepd"}
DEFAULT_PORT = "8000"
# The model of `make run`, which answers the examples of a page that starts no daemon.
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Example:
    """A fenced block, or one command of a block of shell."""

    page: str
    language: str
    text: str


def shell_commands(block: str) -> Iterator[str]:
    """A command ends with the first line that leaves no quote open and is not continued."""
    command = ""
    for line in block.splitlines(keepends=True):
        command += line
        with contextlib.suppress(ValueError):
            if shlex.split(command, comments=True) and not command.endswith("\\\n"):
                yield command.strip()
                command = ""
    assert not command.strip(), f"an unfinished command: {command}"


def examples_of(page: str) -> list[Example]:
    text = (ROOT / page).read_text(encoding="utf-8")
    if page.endswith(".8"):
        blocks = [("sh", block.replace("\\-", "-")) for block in re.findall(r"(?ms)^\.nf\n(.*?)^\.fi$", text)]
    else:
        blocks = [(language, block) for _, language, block in FENCE.findall(text)]
    return [
        Example(page, language, part)
        for language, block in blocks
        for part in (shell_commands(block) if language == "sh" else [block])
    ]


def fetch_default_model() -> Path:
    """The daemon downloads it into the user's hub cache, where the other tests find it too."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(DEFAULT_MODEL, "model.safetensors"), str):
        Daemon(DEFAULT_MODEL).ready().stop()
    return Path(str(try_to_load_from_cache(DEFAULT_MODEL, "model.safetensors"))).parent


class Reader:
    """Follows one page. `models` gives the folder behind each hub id. Leaving it stops and checks its daemon."""

    def __init__(self, folder: Path, models: Mapping[str, Path]) -> None:
        self.folder = folder
        self.output = ""  # of the last command
        self._daemon: Daemon | None = None
        self._documented_port = DEFAULT_PORT
        shutil.copytree(ROOT / "config", folder / "config")
        (folder / "build").symlink_to(BUILD)
        (folder / ".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")
        for name, model in models.items():
            repository, commit = folder / "hub" / f"models--{name.replace('/', '--')}", "0" * 40
            for part in ("refs", "snapshots"):
                (repository / part).mkdir(parents=True)
            (repository / "refs/main").write_text(commit)
            (repository / "snapshots" / commit).symlink_to(model)
        self._env = {
            "PATH": f"{BUILD}{os.pathsep}{os.environ['PATH']}",
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_HUB_OFFLINE": "1",
            "CURL_HOME": str(folder),
            "no_proxy": "*",
            "CUDA_VISIBLE_DEVICES": "",
        }

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *failure: object) -> None:
        if self._daemon:
            self._daemon.__exit__(*failure)

    @property
    def daemon(self) -> Daemon:
        """The one that the page started last, or else that of `make run`."""
        return self._daemon or self._serve(["--model", DEFAULT_MODEL])

    def follow(self, example: Example) -> None:
        text = example.text
        if example.language == "output":
            missing = [line for line in text.splitlines() if line not in self.output]
            assert not missing, f"{example.page} shows {missing}, but the output is:\n{self.output}"
        elif example.language == "ini":
            (self.folder / "example.ini").write_text(text, encoding="utf-8")
            self._run(LOCKSTEPD, "check", "-c", "example.ini", "--set", "world.backend=cpu")
        elif example.language == "keys":
            (self.folder / "example.keys").write_text(text, encoding="utf-8")
            self._shell(f"lockstepd check --model {DEFAULT_MODEL} --set server.api_key_file=example.keys")
        elif example.language == "python" and (name := FILE_NAME.match(text)):
            (self.folder / name[1]).write_text(text, encoding="utf-8")
        elif example.language == "python":
            self._run(sys.executable, "-c", self._readdress(text))
        else:
            assert example.language == "sh", f"{example.page}: nothing runs a block of {example.language!r}"
            self._shell(text)

    def _shell(self, command: str) -> None:
        words = shlex.split(command.replace("\\\n", ""), comments=True)
        programs = re.findall(r"(?:^|[;&|])[\s(]*([^\s;&|]+)", re.sub(r"(?s)'.*?'|\".*?\"|\s#[^\n]*", "", command))
        assert set(programs) <= HARMLESS, f"run it only if it is harmless, or list it in test_docs.py: {command}"
        if SERVES.match(command):
            self._serve(words[1:])
        elif words[0] == "python":
            self._run(sys.executable, *words[1:])
        elif words[0].endswith("lockstepd") and "-c" not in words:
            # `auto` refuses a GPU that is hidden. The example's own settings come later, and so override this one.
            self._run(*words[:2], "--set", "world.backend=cpu", *words[2:])
        else:
            self._run("bash", "-euo", "pipefail", "-c", self._readdress(command))

    def _serve(self, arguments: list[str]) -> Daemon:
        if self._daemon:
            self._daemon.stop()
        port = re.search(r"server\.listen=\S+:(\d+)", " ".join(arguments))
        self._documented_port = port[1] if port else DEFAULT_PORT
        launcher = ["env", f"--chdir={self.folder}"]
        started = Daemon(None, {"world.tensor_parallel": None}, arguments=arguments, env=self._env, launcher=launcher)
        self._daemon = started.listening()
        # Daemon.ready would ask /health, which it cannot do over TLS.
        wait_until(lambda: READY in started.log() or started.process.poll() is not None, "the start", START_SECONDS)
        return started.wait_for_log(READY)

    def _readdress(self, text: str) -> str:
        def replace(address: re.Match[str]) -> str:
            host, port = address.groups()
            if host in ("http", "https"):
                return address[0]
            assert host in ("localhost", "127.0.0.1") and port == self._documented_port, f"no daemon at {address[0]}"
            return f"{host}:{self.daemon.port}"

        assert "curl" not in text or ADDRESS.search(text), f"cannot tell what this calls: {text}"
        return ADDRESS.sub(replace, text)

    def _run(self, *command: object) -> None:
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=os.environ | self._env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
        )
        self.output = done.stdout
        print(f"$ {shlex.join(map(str, command))}\n{done.stdout}")
        assert done.returncode == 0, done.stderr
