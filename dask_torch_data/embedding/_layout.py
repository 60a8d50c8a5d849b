"""What a table is and where its rows are, as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

PLANES = {"sgd": 1, "adagrad": 2}  # arrays that each optimiser keeps, the weights included
PIECE_BYTES = 32 << 20


@dataclass(frozen=True)
class Settings:
    """What a save records about a table, besides its rows."""

    rows: int
    dim: int
    optimizer: str
    lr: float

    @property
    def row_bytes(self) -> int:
        return 4 * self.dim * PLANES[self.optimizer]

    def bounds(self, shards: int) -> list[int]:
        """Shard ``i`` holds rows ``bounds[i]`` up to ``bounds[i + 1]``."""
        return [self.rows * i // shards for i in range(shards + 1)]

    def pieces(self, shards: int) -> Iterator[tuple[int, int, int]]:
        """Cut the rows into ``(shard, start, stop)``, each quick to handle in one request."""
        bounds, step = self.bounds(shards), max(1, PIECE_BYTES // self.row_bytes)
        for shard in range(shards):
            for start in range(bounds[shard], bounds[shard + 1], step):
                yield shard, start, min(start + step, bounds[shard + 1])
