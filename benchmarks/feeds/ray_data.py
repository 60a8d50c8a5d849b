"""Ray Data over blocks held in its object store, in the two shuffles that its guide offers."""

import atexit
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray
import ray.data
import torch  # noqa: F401  Ray would import it during the first epoch.

from benchmarks.photos import photo_files, random_crop
from benchmarks.timing import Feed, Setting

BUFFER_BYTES = 2**26


def exact(setting: Setting) -> Feed:
    """This is fastest with few blocks, so they are as large as Ray advises."""
    return _feed(setting, lambda dataset, seed: dataset.random_shuffle(seed=seed), 2**27)


def buffered(setting: Setting) -> Feed:
    rows = max(BUFFER_BYTES // setting.work.row_bytes, setting.work.batch)
    return _feed(
        setting,
        lambda dataset, seed: dataset.randomize_block_order(seed=seed),
        2**24,
        local_shuffle_buffer_size=rows,
    )


def photos(setting: Setting, exact: bool) -> Feed:
    """Shuffle compressed bytes, and then decode them, which is faster than the reverse."""
    paths = photo_files(setting)
    _start()
    blocks = 8 * (os.cpu_count() or 1)
    files = ray.data.read_binary_files(paths, include_paths=True, override_num_blocks=blocks)
    dataset = files.materialize()

    def decode(block: dict[str, Any]) -> dict[str, Any]:
        rng = np.random.default_rng()
        crops, corners = zip(*(random_crop(one, rng) for one in block["bytes"]), strict=True)
        labels = np.array([int(Path(path).stem) for path in block["path"]])
        return {"crop": np.stack(crops), "corner": np.stack(corners), "labels": labels}

    def epoch(number: int) -> Iterator[Any]:
        shuffle = dataset.random_shuffle if exact else dataset.randomize_block_order
        size = setting.work.batch
        decoded = shuffle(seed=number).map_batches(decode, batch_size=size)
        for batch in decoded.iter_torch_batches(batch_size=size, prefetch_batches=4, device="cpu"):
            yield (batch["crop"], batch["corner"]), batch["labels"]

    return Feed(epoch)


def _feed(
    setting: Setting, shuffle: Callable[[Any, int], Any], block_bytes: int, **options: Any
) -> Feed:
    work = setting.work
    _start()

    def fill(block: dict[str, Any]) -> dict[str, Any]:
        return {"data": work.features(block["id"]), "labels": block["id"]}

    blocks = max(math.ceil(work.rows * work.row_bytes / block_bytes), os.cpu_count() or 1)
    prefetch = 4 if work.batch * work.row_bytes > 2**20 else 0  # it slows small batches down
    ids = ray.data.range(work.rows, override_num_blocks=blocks)
    dataset = ids.map_batches(fill, batch_size=None).materialize()

    def epoch(number: int) -> Iterator[Any]:
        for batch in shuffle(dataset, number).iter_torch_batches(
            batch_size=work.batch, prefetch_batches=prefetch, device="cpu", **options
        ):
            yield batch["data"], batch["labels"]

    return Feed(epoch)


def _start() -> None:
    """Start Ray with what ``isolation.QUIET_PEERS`` cannot switch off switched off too."""
    home = tempfile.TemporaryDirectory(prefix="ray-")
    atexit.register(home.cleanup)
    # Without this file, Ray asks three clouds' metadata servers, even with usage statistics off.
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = home.name
    ray.init(
        address="local",
        include_dashboard=False,
        resources={"TPU": 0},  # a TPU's type would be asked of a metadata server
        _node_ip_address="127.0.0.1",
        _temp_dir=home.name,
    )
    atexit.register(ray.shutdown)
    ray.data.DataContext.get_current().enable_progress_bars = False
