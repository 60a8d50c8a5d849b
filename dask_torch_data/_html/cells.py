"""Shows values: briefly as text, or as thumbnails where they look like images."""

from __future__ import annotations

import base64
import reprlib
import struct
import zlib
from typing import Any

import numpy as np

from dask_torch_data._errors import redacted
from dask_torch_data._html.markup import Content, tag
from dask_torch_data._shipped import batching

_LONGEST = 60
_THUMBNAIL = 64  # pixels
_SMALLEST_SIDE, _MOST_OBLONG = 8, 4
_CHANNELS = (1, 3, 4)


def brief(value: Any) -> str:
    text = redacted(value)
    return text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…"


def column(values: Any) -> list[Content]:
    if batching.is_sparse(values):
        return [f"{count:,} nonzero" for count in np.diff(values.indptr)]
    if (images := _as_images(values)) is not None:
        return list(map(_thumbnail, images))
    return [brief(_text(value)) for value in values]


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        some = value.flat[:5]
        return f"[{', '.join(map(_text, some))}{', …' * (value.size > len(some))}]"
    if isinstance(value, float | np.floating):
        return f"{value:.4g}"
    return str(value) if isinstance(value, str | np.generic) else reprlib.repr(value)


def _as_images(values: np.ndarray) -> np.ndarray | None:
    """Return small RGB images of bytes, if the rows are images."""
    if values.dtype.kind not in "biuf" or values.ndim not in (3, 4):
        return None
    if values.ndim == 3:
        values = values[..., None]
    elif values.shape[3] not in _CHANNELS:
        values = np.moveaxis(values, 1, 3)
    short, long = sorted(values.shape[1:3])
    if values.shape[3] not in _CHANNELS or short < _SMALLEST_SIDE or long > _MOST_OBLONG * short:
        return None
    step = -(-long // (2 * _THUMBNAIL))
    values = values[:, ::step, ::step, :3]
    if values.dtype != np.uint8 or values.shape[3] == 1:
        values = _stretched(values)
    return np.broadcast_to(values, (*values.shape[:3], 3))


def _stretched(values: np.ndarray) -> np.ndarray:
    halves = values.astype(float) / 2  # so that no difference overflows
    finite = halves[np.isfinite(halves)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    levels = np.nan_to_num((halves.clip(low, high) - low) / (high - low or 1))
    return (255 * levels).round().astype(np.uint8)


def _thumbnail(image: np.ndarray) -> Content:
    height, width = (round(side * _THUMBNAIL / max(image.shape[:2])) for side in image.shape[:2])
    source = "data:image/png;base64," + base64.b64encode(_png(image)).decode()
    style = "image-rendering:pixelated;display:block;margin:0;max-width:none"
    return tag("img", src=source, alt="image", width=width, height=height, style=style)


def _png(image: np.ndarray) -> bytes:
    """Encode RGB bytes, which is too little work to depend on an imaging library for."""
    height, width, _ = image.shape
    sections = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + line.tobytes() for line in image)),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one))
        for one in sections
    )
