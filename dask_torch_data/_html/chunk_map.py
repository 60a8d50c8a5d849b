"""Draws where chunks live: a strip for each source, with a colour for each worker."""

from __future__ import annotations

from collections import Counter

import numpy as np
from dask.utils import format_bytes

from dask_torch_data._html.markup import Markup, muted, tag
from dask_torch_data._html.preview import HERE, NOWHERE, ON_DEMAND, Preview

_WIDTH, _HEIGHT = 216, 16
_MOST_CELLS = 108
_OTHERS = "other workers"
_PALETTE = ("#2f86d6", "#e69f00", "#12a37f", "#cc79a7", "#74c3ee", "#d55e00", "#8f76d9", "#b5bd2f")
_NEUTRAL = {HERE: "#7d97ad", _OTHERS: "#8c8c8c", ON_DEMAND: "#8c8c8c55", NOWHERE: "#e0303066"}


def colours(previews: list[Preview]) -> dict[str, str]:
    """Give colours to the workers that hold the most."""
    held = _bytes_by_place(previews)
    workers = [place for place, _ in held.most_common() if place not in _NEUTRAL]
    return dict(zip(sorted(workers[: len(_PALETTE)]), _PALETTE, strict=False)) | _NEUTRAL


def strip(preview: Preview, colours: dict[str, str]) -> Markup:
    """Draw the chunks in order, as wide as they are large. Of very many, draw an even sample."""
    count, nbytes = len(preview.places), nbytes_of(preview)
    shown = np.linspace(0, count - 1, min(count, _MOST_CELLS)).round().astype(int)
    weights = nbytes[shown] + max(nbytes.mean() / 20, 1) if count <= _MOST_CELLS else shown * 0 + 1
    widths = weights * _WIDTH / weights.sum()
    boxes = [
        tag(
            "rect",
            tag("title", f"chunk {chunk}: {format_bytes(nbytes[chunk])}, {preview.places[chunk]}"),
            x=f"{stop - width:.1f}",
            width=f"{width - 1 if width > 4 else width:.1f}",
            height=_HEIGHT,
            fill=colours.get(preview.places[chunk], colours[_OTHERS]),
        )
        for chunk, width, stop in zip(shown.tolist(), widths, widths.cumsum(), strict=True)
    ]
    return tag("svg", *boxes, width=_WIDTH, height=_HEIGHT, role="img", style="display:block")


def legend(previews: list[Preview], colours: dict[str, str]) -> Markup:
    held: Counter[str] = Counter()
    for place, nbytes in _bytes_by_place(previews).items():
        held[place if place in colours else _OTHERS] += nbytes
    swatch = "display:inline-block;width:10px;height:10px;margin-right:5px;background:"
    entries = [
        tag(
            "span",
            tag("span", style=swatch + colour),
            f"{place} ",
            muted(format_bytes(held[place])),
            style="display:inline-block;margin-right:16px;white-space:nowrap",
        )
        for place, colour in colours.items()
        if place in held
    ]
    return tag("div", muted("Size of chunks: "), *entries, style="font-size:90%")


def nbytes_of(preview: Preview) -> np.ndarray:
    chunks = preview.source.chunks
    return preview.source.backend.nbytes[chunks.start : chunks.stop]


def _bytes_by_place(previews: list[Preview]) -> Counter[str]:
    held: Counter[str] = Counter()
    distinct = {
        (one.source.backend, one.source.chunks): one for one in previews
    }  # windows share them
    for one in distinct.values():
        for place, nbytes in zip(one.places, nbytes_of(one).tolist(), strict=True):
            held[place] += nbytes
    return held
