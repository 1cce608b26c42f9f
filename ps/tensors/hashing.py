"""Vectorised hashes. Stored fingerprints, tables' first values and the order of rows use them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]


def mix(x: Hashes) -> Hashes:
    """SplitMix64's output function."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def unmix(x: Hashes) -> Hashes:
    """Reverses `mix`."""
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        x = x ^ (x >> np.uint64(shift)) ^ (x >> np.uint64(2 * shift))
        x = x * np.uint64(pow(factor, -1, 1 << 64))
    return x - np.uint64(0x9E3779B97F4A7C15)


def factors(places: NDArray[Any]) -> Hashes:
    """What the word at each place of a row is multiplied by, before a row's words are summed."""
    return mix(places.astype(np.uint64) + np.uint64(1)) | np.uint64(1)


def hash_rows(words: NDArray[Any]) -> Hashes:
    """Hashes each row of a matrix of unsigned integers."""
    hashes: Hashes = np.einsum("ij,j->i", words, factors(np.arange(words.shape[1])))
    return hashes


def sum_rows(terms: Hashes, offsets: NDArray[Any]) -> Hashes:
    """Sums `terms[offsets[i] : offsets[i + 1]]` for each row, modulo 2**64."""
    sums: Hashes = np.diff(np.concatenate([np.zeros(1, np.uint64), terms.cumsum()])[offsets])
    return sums


def shuffled(count: int, seed: int) -> NDArray[np.int64]:
    """A permutation that, unlike NumPy's, is the same in every release."""
    return np.argsort(mix(np.arange(count, dtype=np.uint64) + np.uint64(seed)))
