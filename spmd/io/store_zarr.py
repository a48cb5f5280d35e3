"""A Zarr array as a target of `store`."""

from __future__ import annotations

import secrets
from typing import Any

import numpy as np

from ..collectives.group import Group
from .store_conversion import converted, converted_packed, holds_every
from .store_targets import ONE_WRITER, Target, Variable


class ZarrTarget(Target):
    def __init__(self, variable: Variable) -> None:
        super().__init__(variable)
        if variable.read_only:
            raise PermissionError('the Zarr array is read-only: open it with mode="r+"')
        self._filters = [self._settings(each) for each in variable.filters or ()]

    @staticmethod
    def _settings(codec: object) -> dict[str, Any]:
        """Of a filter of format 2 or 3."""
        return codec.get_config() if hasattr(codec, "get_config") else getattr(codec, "codec_config", {})

    def name(self) -> str:
        return f"the Zarr array /{self._variable.path} of {self._dtype}"

    def _takes_marks(self) -> bool:
        return self._variable.store.supports_deletes

    def _set_mark(self, key: str, is_set: bool) -> None:
        from zarr.core.buffer import default_buffer_prototype
        from zarr.core.sync import sync

        place = self._variable.store_path / key
        sync(place.set(default_buffer_prototype().buffer.from_bytes(b"spmd")) if is_set else place.delete())

    def _sees_mark(self, key: str) -> bool:
        from zarr.core.sync import sync

        return sync((self._variable.store_path / key).exists())

    def _is_shared(self, writers: Group) -> bool:
        """Equal paths can name each host's own disk, so all ranks look for a mark that rank 0 leaves for a moment."""
        if not all(writers.share("store", self._takes_marks())):
            return False
        key, leads = writers.share("store", f".spmd-{secrets.token_hex(8)}")[0], writers.rank == 0
        writers.share_outcome("store", lambda: self._set_mark(key, True) if leads else None)
        try:
            return all(writers.share_outcome("store", lambda: self._sees_mark(key)))
        finally:
            writers.share_outcome("store", lambda: self._set_mark(key, False) if leads else None)

    def admit(self, writers: Group) -> None:
        if writers.size > 1 and not self._is_shared(writers):
            raise ValueError(
                "the ranks' Zarr arrays are not in one store that all can write to, but in memory, in a zip file or "
                f"in different folders: use one folder or URL, or {ONE_WRITER}"
            )

    def _chunks(self) -> tuple[int, ...] | None:
        return getattr(self._variable, "shards", None) or self._variable.chunks

    def holds_every(self, dtype: np.dtype) -> bool:
        return not self._filters and super().holds_every(dtype)

    def encode(self, values: np.ndarray) -> np.ndarray:
        filtered = encoded = super().encode(values)
        # These filters of numcodecs cast without a check.
        for settings in self._filters:
            dtype = np.dtype(settings.get("astype") or settings.get("encode_dtype") or filtered.dtype)
            if settings.get("id") == "fixedscaleoffset":
                filtered = converted_packed(
                    np.around((filtered - settings["offset"]) * settings["scale"]), dtype, values
                )
            elif settings.get("id") == "delta" and (dtype.kind == "f" or not holds_every(dtype, filtered.dtype)):
                raise ValueError(
                    "a Delta filter on floats, or to a narrower type, loses values: use an array without it"
                )
            else:
                filtered = converted(filtered, dtype)
        return encoded


class Zarr2Target(ZarrTarget):
    """Before version 3 of the library, a store is a mapping."""

    def _takes_marks(self) -> bool:
        return self._variable.chunk_store.is_erasable()

    def _set_mark(self, key: str, is_set: bool) -> None:
        if is_set:
            self._variable.chunk_store[key] = b"spmd"
        else:
            del self._variable.chunk_store[key]

    def _sees_mark(self, key: str) -> bool:
        return key in self._variable.chunk_store
