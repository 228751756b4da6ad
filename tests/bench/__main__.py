"""Measures lockstepd over HTTP, and prints each figure beside its target and limit. Fails if one is below its floor."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path

from tests.bench import mps
from tests.bench.measure import Bench
from tests.bench.report import Report
from tests.bench.rows import REFERENCES, ROWS, Row
from tests.support.daemon import BUILD
from tests.support.gpu import gpu_name
from tests.support.load import allow_many_connections


def setting(text: str) -> tuple[str, str]:
    key, value = text.split("=", 1)
    return key, value


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tests.bench", description=__doc__)
    names = " ".join(row.name for row in ROWS)
    parser.add_argument(
        "rows",
        nargs="*",
        help=f"of {names}; what comes before a dash names all its parts (default: all that apply)",
    )
    parser.add_argument("--models", type=Path, default=BUILD / "bench-models", help="where the checkpoints are kept")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each row, after its warm-up (default: 3)")
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="KEY=VALUE", help="for the daemon")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--chart", type=Path, default=BUILD / "throughput.svg", metavar="FILE", help="CURVE's drawing")
    parser.add_argument("--row-seconds", type=int, default=0, metavar="N", help="fail a row that takes longer")
    parser.add_argument(
        "--mps",
        action=argparse.BooleanOptionalAction,
        default=shutil.which(mps.CONTROL) is not None,
        help="start NVIDIA's MPS for the rows with several ranks, and quit it afterwards (default: if it is installed)",
    )
    return parser


def choose_rows(names: list[str], has_gpu: bool, has_mps: bool) -> list[Row]:
    if not names:
        backend = "cuda" if has_gpu else "cpu"
        rows = [row for row in ROWS if not (row.kills_rank and mps.may_be_running())]
        return [row for row in rows if row.backend == backend and (has_mps or row.world == 1)]
    chosen = set()
    for name in ",".join(names).upper().split(","):
        parts = [row for row in ROWS if name in (row.name.upper(), row.name.partition("-")[0])]
        if not parts:
            raise ValueError(f"there is no row {name}")
        if parts[0].backend == "cuda" and not has_gpu:
            raise ValueError(f"{name} needs a GPU")
        if parts[0].world > 1 and not has_mps:
            raise ValueError(f"{name} needs MPS")
        parts = [row for row in parts if has_mps or row.world == 1]
        chosen |= {row.name for row in parts} | {REFERENCES[row.unit] for row in parts if row.unit in REFERENCES}
        chosen |= {row.plain for row in parts if row.plain}
    return [row for row in ROWS if row.name in chosen]


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    gpu = gpu_name()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    try:
        rows = choose_rows(options.rows, gpu is not None, options.mps or mps.is_running())
    except ValueError as error:
        parser.error(str(error))
    # Unwinding stops the daemon and quits MPS.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    allow_many_connections()

    device = ", ".join(filter(None, [gpu, f"{len(os.sched_getaffinity(0))} CPU cores"]))
    report = Report(device, dict(options.set), options.repeats, options.json, options.chart)
    with contextlib.closing(Bench(options.models, report, options.row_seconds)) as bench:
        bench.prepare(rows)
        report.print_heading()
        bench.run([row for row in rows if row.world == 1])
        if shared := [row for row in rows if row.world > 1]:
            with contextlib.nullcontext() if mps.is_running() else mps.private_service():
                bench.run(shared)
        elif gpu and not options.rows:
            print("T1, T2 and E1-mps were not measured: they need MPS")
        if gpu and not options.rows and not any(row.kills_rank for row in rows):
            print("F2 and N1 were not measured: no rank may be killed while MPS is running")
    report.print_ending()
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
