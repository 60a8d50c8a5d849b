"""Keyed hashes and permutations that give the same result on every platform and release."""

from __future__ import annotations

import hashlib

import numpy as np

_HALF = np.uint64(32)
_FIRST = np.zeros(1, dtype=np.intp)


def derive_key(purpose: str, seed: int, epoch: int) -> np.uint64:
    """Hash seed and epoch together, so that no two pairs of them share an order."""
    text = f"{purpose} {seed} {epoch}".encode()
    return np.uint64(int.from_bytes(hashlib.sha256(text).digest()[:8], "little"))


def digest(*arrays: np.ndarray) -> str:
    """Return a short fingerprint of some integer vectors."""
    total = hashlib.sha256()
    for array in arrays:
        total.update(len(array).to_bytes(8, "little"))
        total.update(np.ascontiguousarray(array, dtype="<i8").data)
    return total.hexdigest()[:16]


def hash64(values: np.ndarray, key: np.uint64) -> np.ndarray:
    """Return 64 random bits for each value, by SplitMix64. Distinct values get distinct bits."""
    bits = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + key
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def below(bits: np.ndarray, bound: int | np.ndarray) -> np.ndarray:
    """Scale random bits to ``range(bound)``: the high half of their 128-bit product."""
    mask = np.uint64(0xFFFFFFFF)
    high, low = bits >> _HALF, bits & mask
    bound = np.asarray(bound).astype(np.uint64)
    bound_high, bound_low = bound >> _HALF, bound & mask
    cross = high * bound_low + (low * bound_low >> _HALF)
    carry = (low * bound_high + (cross & mask)) >> _HALF
    return (high * bound_high + (cross >> _HALF) + carry).view(np.int64)


def shuffled(size: int, key: np.uint64) -> np.ndarray:
    """Return a whole permutation of ``range(size)``, each one equally likely."""
    return np.argsort(hash64(np.arange(size), key)).astype(np.int64, copy=False)


class Permutations:
    """Keyed permutations of ``range(size)``, one for each size, that are never built.

    Each is a Feistel network over a roughly square grid of ``height`` by ``2**width`` that just
    holds the size. Its halves have 32 bits, which NumPy multiplies several times faster than 64.
    """

    def __init__(self, sizes: np.ndarray, keys: np.ndarray, rounds: int) -> None:
        self._rounds = rounds
        self._sizes = sizes.astype(np.uint64)
        width = np.maximum(np.frexp(sizes)[1] >> 1, 1)
        height = -(-sizes >> width)
        self._grids = np.stack([a.astype(np.uint32) for a in (width, height, keys, keys >> _HALF)])

    def look_up(self, values: np.ndarray, which: np.ndarray = _FIRST) -> np.ndarray:
        """Return where each value goes. ``which`` picks one permutation, or one for each value."""
        sizes = self._sizes.take(which)
        result = self._feistel(values.astype(np.uint64), which)
        # The grid is a little larger than the size: follow each stray's cycle back in.
        strays = np.flatnonzero(result >= sizes)
        while strays.size:
            theirs = which[strays] if len(which) > 1 else which
            result[strays] = moved = self._feistel(result[strays], theirs)
            strays = strays[moved >= self._sizes.take(theirs)]
        return result.view(np.int64)

    def _feistel(self, values: np.ndarray, which: np.ndarray) -> np.ndarray:
        width, height, key, step = self._grids.take(which, axis=1)
        wide_width, wide_height = width.astype(np.uint64), height.astype(np.uint64)
        spare_bits = 32 - width
        step |= 1
        high = (values >> wide_width).astype(np.uint32)
        low = values.astype(np.uint32) << spare_bits >> spare_bits
        for _ in range(self._rounds // 2):
            key += step
            shift = _round(low, key).astype(np.uint64)
            shift *= wide_height
            shift >>= _HALF
            high += shift.astype(np.uint32)
            np.minimum(high, high - height, out=high)  # the remainder: a negative difference wraps
            key += step
            low ^= _round(high, key) >> spare_bits
        result = high.astype(np.uint64)
        result <<= wide_width
        result |= low
        return result


def _round(half: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Return 32 bits for each value, of which the highest are the most random."""
    bits = half ^ key
    bits *= np.uint32(0x85EBCA6B)  # the multipliers of MurmurHash3's finaliser
    bits ^= bits >> np.uint32(15)
    bits *= np.uint32(0xC2B2AE35)
    return bits
