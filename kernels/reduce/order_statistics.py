"""Order statistics, by way of integer keys that sort as the values do on any device."""

from __future__ import annotations

import numpy as np

from ..backend.devices import Array, backend_of, to_host
from ..backend.formats import format_of, loaded_as
from ..loops.casts import contiguous
from ..loops.mapping import run_map
from ..loops.states import Combine
from .extremes import ordering

_BITS_A_ROUND = 8


class SortedRows:
    """Each row's elements, sorted on each of the ranks that `combine` joins. NaN comes last and -0 before +0."""

    def __init__(self, rows: Array, combine: Combine | None) -> None:
        self._backend, self._combine, self._dtype = backend_of(rows), combine, rows.dtype.newbyteorder("=")
        self._loaded = loaded_as(self._dtype)
        if self._dtype.kind == "f":
            self._keys = self._backend.xp.empty(rows.shape, format_of(self._dtype).key_dtype)
            run_map(ordering(self._loaded, True)[0], [self._keys], [contiguous(rows, self._loaded)])
        else:
            self._keys = rows.astype(self._loaded, order="C")
        if self._keys.size:
            self._keys.sort(axis=1)

    def _summed(self, counts: Array) -> np.ndarray:
        if self._combine:
            counts = self._combine(counts.reshape(-1), lambda parts: parts.sum(axis=0)).reshape(counts.shape)
        return to_host(counts)

    def nan_counts(self) -> np.ndarray:
        """A column."""
        if self._dtype.kind != "f":
            return np.zeros((len(self._keys), 1), np.int64)
        return self._summed((self._keys == np.iinfo(self._keys.dtype).max).sum(axis=1, keepdims=True))

    def _bisected(self, places: np.ndarray) -> Array:
        """Finds each key from its highest bits down, by how many elements lie below each candidate."""
        dtype = self._keys.dtype
        unsigned = np.dtype(f"u{dtype.itemsize}")
        found = np.full(places.shape, np.iinfo(dtype).min, dtype).view(unsigned)
        for shift in reversed(range(0, 8 * dtype.itemsize, _BITS_A_ROUND)):
            steps = np.arange(1, 1 << _BITS_A_ROUND).astype(unsigned) << shift
            candidates = self._backend.adopt((found[..., None] + steps).view(dtype))
            below = self._backend.xp.zeros(candidates.shape, np.int64)
            for row, own, counts in zip(self._keys, candidates, below):
                counts[...] = self._backend.xp.searchsorted(row, own)
            found += (self._summed(below) <= places[..., None]).sum(axis=-1).astype(unsigned) << shift
        return self._backend.adopt(found.view(dtype))

    def at(self, places: np.ndarray) -> np.ndarray:
        """For each row, the elements at its own `places` of the whole sorted row."""
        if self._combine:
            keys = to_host(self._bisected(places))
        else:
            keys = to_host(self._backend.xp.take_along_axis(self._keys, self._backend.adopt(places), 1))
        if self._dtype.kind != "f":
            return keys.view(self._dtype)
        values = np.empty(keys.shape, self._loaded)
        run_map(ordering(self._loaded, True)[1], [values], [keys])
        return values.astype(self._dtype, copy=False)
