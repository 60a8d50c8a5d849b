"""Keyed hashes and permutations that give the same result on every platform and release."""

from __future__ import annotations

import hashlib

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST = np.uint64(0xBF58476D1CE4E5B9)  # the multipliers of SplitMix64
_SECOND = np.uint64(0x94D049BB133111EB)
_HALF = np.uint64(32)
_ROUND_PAIRS = 4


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
    """Return 64 random bits for each value. Distinct values get distinct results."""
    bits = values.astype(np.uint64) * _GOLDEN + key
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return bits ^ (bits >> np.uint64(31))


def below(bits: np.ndarray, bound: int) -> np.ndarray:
    """Scale random bits to ``range(bound)``: the high half of their 128-bit product."""
    mask = np.uint64(0xFFFFFFFF)
    high, low = bits >> _HALF, bits & mask
    bound_high, bound_low = np.uint64(bound >> 32), np.uint64(bound) & mask
    cross = high * bound_low + (low * bound_low >> _HALF)
    carry = (low * bound_high + (cross & mask)) >> _HALF
    return (high * bound_high + (cross >> _HALF) + carry).view(np.int64)


def shuffled(size: int, key: np.uint64) -> np.ndarray:
    """Return a whole permutation of ``range(size)``, each one equally likely."""
    return np.argsort(hash64(np.arange(size), key)).astype(np.int64, copy=False)


def permute(values: np.ndarray, size: int | np.ndarray, key: np.uint64 | np.ndarray) -> np.ndarray:
    """Look values up in a keyed permutation of ``range(size)``, without building it.

    ``size`` and ``key`` are either shared or given for each value.
    """
    sizes, keys = np.asarray(size, dtype=np.uint64), np.asarray(key, dtype=np.uint64)
    result = _feistel(values.astype(np.uint64), sizes, keys)
    # The network's domain is a little larger than the size: follow each stray's cycle back in.
    strays = np.flatnonzero(result >= sizes)
    while strays.size:
        their_sizes, their_keys = (a[strays] if a.ndim else a for a in (sizes, keys))
        result[strays] = moved = _feistel(result[strays], their_sizes, their_keys)
        strays = strays[moved >= their_sizes]
    return result.view(np.int64)


def _feistel(values: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Permute a roughly square grid of ``height`` by ``2**width`` that just holds the size."""
    one = np.uint64(1)
    width = (np.frexp(sizes)[1] // 2).astype(np.uint64)
    mask = (one << width) - one
    height = (sizes + mask) >> width
    high, low = values >> width, values & mask
    keys = keys.copy()
    for _ in range(_ROUND_PAIRS):
        keys += _GOLDEN
        high += _round(low, keys) * height >> _HALF
        np.minimum(high, high - height, out=high)  # modulo height, since the difference wraps
        keys += _GOLDEN
        low ^= _round(high, keys) & mask
    return high << width | low


def _round(half: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return 32 random bits for each value."""
    bits = half ^ keys
    bits *= _FIRST
    bits ^= bits >> _HALF
    bits *= _SECOND
    bits >>= _HALF
    return bits
