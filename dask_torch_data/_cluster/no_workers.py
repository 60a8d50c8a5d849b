"""Says why nothing happens while a cluster has no workers.

It is no error, since workers may be on their way from a batch queue or an adaptive cluster.
"""

from __future__ import annotations

import logging
import math
import time

from dask_torch_data import _config
from dask_torch_data._errors import redacted

logger = logging.getLogger(__name__)

_SAME_WAIT = 2.0  # seconds between two reports, up to which they belong to one wait

_last_report: dict[str, float] = {}


def report(address: str) -> None:
    """Call this in each round of a wait. It logs once, however many threads wait together."""
    now = time.monotonic()
    last, _last_report[address] = _last_report.get(address, -math.inf), now
    if now - last > _SAME_WAIT:
        logger.warning(
            "The Dask cluster at %s has no workers. Waiting up to %g s (torch-data.timeout) for "
            "one to join. If none is on its way, start workers or scale the cluster up.",
            redacted(address),
            _config.seconds("timeout"),
        )
