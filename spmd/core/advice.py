"""What to do in place of a missing operation. No advice here makes a result depend on the layout."""

from __future__ import annotations

import numpy as np

GATHER = "call it on `x.gather()`, on all ranks, and `spmd.distribute` the result if it is large"


def _along_last_axis(call: str, rule: str = "...i->...i whole(i)") -> str:
    return f'along the last axis, use `spmd.local_map(lambda block: {call}, x, rule="{rule}")`; or {GATHER}'


def _on_a_cpu(call: str, rule: str = "...i->...i whole(i)") -> str:
    """For what a GPU's library may round differently with the number of rows."""
    return f"on a CPU and {_along_last_axis(call, rule)}"


_NEW_LENGTH = "...i->...k whole(i)"
_PRODUCTS = "write it with `@`, `np.tensordot`, `np.vecdot`, or `*` and `.sum(axis)`, whose sums are exact"

#: By the name after `numpy.`, which is that of the method too.
ADVICE = {
    "sort": _along_last_axis("np.sort(block)"),
    "argsort": _along_last_axis('np.argsort(block, kind="stable")'),
    "cumprod": _on_a_cpu("np.cumprod(block, -1)"),
    "multiply.accumulate": _on_a_cpu("np.cumprod(block, -1)"),
    "fft.fft": _on_a_cpu("np.fft.fft(block)"),
    "fft.ifft": _on_a_cpu("np.fft.ifft(block)"),
    "fft.rfft": _on_a_cpu("np.fft.rfft(block)", _NEW_LENGTH),
    "fft.irfft": _on_a_cpu("np.fft.irfft(block)", _NEW_LENGTH),
    "unique": "for small integers from 0 up, use `np.flatnonzero(np.bincount(x.ravel()))`; or " + GATHER,
    "einsum": _PRODUCTS,
    "linalg.multi_dot": _PRODUCTS,
    "matvec": "use `(x @ v[..., None])[..., 0]`",
    "vecmat": "use `(v.conj()[..., None, :] @ x)[..., 0, :]`",
    "repeat": "take the repeated positions, as in `np.take(x, np.arange(len(x)).repeat(2), axis=0)`",
    "tile": "join copies, as in `np.concatenate([x] * 2, axis=-1)`",
    "append": "use `np.concatenate([x, x], axis=0)` with your two arrays",
    "diagonal": "for a square matrix, use `x[np.arange(len(x)), np.arange(len(x))]`",
    "trace": "for a square matrix, use `x[np.arange(len(x)), np.arange(len(x))].sum()`",
    "argwhere": "use `np.stack(np.nonzero(x), axis=1)`",
    "searchsorted": "for a plain table, use `spmd.local_map(lambda t, block: np.searchsorted(t, block), table, x, "
    'rule="k,...->... whole(k)")`; or ' + GATHER,
    "add.outer": "broadcast, as in `v[:, None] + v`",
    "subtract.outer": "broadcast, as in `v[:, None] - v`",
    "multiply.outer": "broadcast, as in `v[:, None] * v`",
    "shares_memory": "ask it of NumPy arrays that were made in the same way, since views are the same as theirs",
    "tolist": "use `x.gather().tolist()`, on all ranks",
    "tofile": "use `spmd.save`",
    "save": "use `spmd.save`",
    "savez": "use `spmd.save_checkpoint`",
}


def unsupported(what: str, advice: str = "") -> TypeError:
    advice = advice or ADVICE.get(what.removeprefix("numpy.").removeprefix("ndarray."), GATHER)
    return TypeError(f"{what} is not supported on sharded arrays: {advice}")


def not_converted(dtype: np.dtype) -> TypeError:
    """NumPy does not say why it wants an array, so the dtype has to hint at the use."""
    message = (
        "a sharded array does not turn into a NumPy array unasked: call `.gather()` on all ranks, "
        "or join a list of sharded arrays with `np.stack`"
    )
    if dtype.kind in "iu":
        message += ". For `table[idx]` with a plain table, use `spmd.take(table, idx, axis=0)`"
    if dtype.kind == "b":
        message += ". For `table[mask]` with a plain table, use `spmd.distribute(table, mask.mesh)[mask]`"
    return TypeError(message)
