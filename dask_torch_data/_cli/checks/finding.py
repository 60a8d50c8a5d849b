"""The result of one check."""

from __future__ import annotations

import dataclasses
from typing import Literal

from dask_torch_data._cli.shell import printable


@dataclasses.dataclass
class Finding:
    status: Literal["ok", "warn", "fail", "skip"]
    check: str
    message: str
    advice: str = ""
    figures: dict[str, float] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        head = f"{self.status:<6}{self.check:<10}"
        advice = f"\n{'':<{len(head)}}{printable(self.advice)}" if self.advice else ""
        return f"{head}{printable(self.message)}{advice}"
