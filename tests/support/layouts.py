"""Worlds of several pipeline stages."""

from __future__ import annotations

from typing import NamedTuple


class Layout(NamedTuple):
    tensor: int
    stages: int

    def __str__(self) -> str:
        return f"{self.tensor}x{self.stages}"

    @property
    def ranks(self) -> int:
        return self.tensor * self.stages

    @property
    def settings(self) -> dict[str, object]:
        """For a Daemon whose `world` is `ranks`."""
        return {"world.tensor_parallel": self.tensor, "world.pipeline_parallel": self.stages}
