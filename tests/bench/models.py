"""The checkpoints, adapters and draft heads that rows need, kept in one folder from run to run."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bench.rows import ADAPTER_NAMES, ADAPTER_OPTIONS, WITH_MTP, Row
from tests.fixtures.adapters import CONFIG_FILE, write_large_adapters
from tests.fixtures.checkpoints import Config
from tests.fixtures.full_size import (
    CONFIGS,
    eagle3_config,
    is_written,
    spread_distribution,
    trained_distribution,
    write_eagle3,
    write_full_size,
)
from tests.fixtures.full_size_layouts import has_experts

READ_BYTES = 1 << 22


def adapter_directory(models: Path, name: str) -> Path:
    return models.absolute() / f"{name}-adapters"


def head_folder(models: Path, name: str) -> Path:
    return models.absolute() / f"{name}-eagle3"


def config_of(name: str) -> Config:
    return CONFIGS[name] | ({"mtp_num_hidden_layers": 1} if name == WITH_MTP else {})


def expert_layers(model: str) -> int:
    config = CONFIGS[model]
    return sum(has_experts(config, layer) for layer in range(config["num_hidden_layers"]))


def write_model(models: Path, name: str) -> None:
    write_full_size(
        models / name, config_of(name), spread_distribution if expert_layers(name) else trained_distribution
    )


def write_missing(models: Path, rows: Sequence[Row]) -> set[str]:
    """All side by side. Returns the names of the checkpoints that were missing."""
    names = {row.model for row in rows if not is_written(models / row.model, config_of(row.model))}
    with ThreadPoolExecutor() as pool:
        writes = [pool.submit(write_model, models, name) for name in names]
        for name in {row.model for row in rows if row.has_adapters}:
            folders = [adapter_directory(models, name) / adapter for adapter in ADAPTER_NAMES]
            if missing := [folder for folder in folders if not (folder / CONFIG_FILE).exists()]:
                writes.append(pool.submit(write_large_adapters, missing, CONFIGS[name], ADAPTER_OPTIONS))
        for name in {row.model for row in rows if row.has_head}:
            if not is_written(head_folder(models, name), eagle3_config(CONFIGS[name])):
                writes.append(pool.submit(write_eagle3, head_folder(models, name), CONFIGS[name]))
        for write in writes:
            write.result()
    return names


def read_into_page_cache(folder: Path) -> None:
    def read(path: Path) -> None:
        buffer = bytearray(READ_BYTES)
        with path.open("rb") as file:
            while file.readinto(buffer):
                pass

    with ThreadPoolExecutor() as pool:
        list(pool.map(read, folder.glob("*.safetensors")))
