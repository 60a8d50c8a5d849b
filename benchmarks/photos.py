"""The JPEG workload's files, and the function that every contender decodes them with."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.stores import stored
from benchmarks.timing import Setting
from benchmarks.workloads import Dense

CROP = 224


def photo_files(setting: Setting) -> list[str]:
    """Return the files in the order of the rows. Each is named by its row's number."""
    return sorted(map(str, Path(stored(setting, "jpeg", _write)).iterdir()))


def random_crop(content: bytes, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    image = Image.open(io.BytesIO(content))
    corner = rng.integers((image.height - CROP + 1, image.width - CROP + 1))
    top, left = corner.tolist()
    return np.array(image.crop((left, top, left + CROP, top + CROP))), corner


def _write(work: Dense, folder: Path) -> None:
    for number in range(work.rows):
        (folder / f"{number:07}.jpg").write_bytes(work.features(np.array([number]))[0])
