"""The guarantee that a program insists on."""

from __future__ import annotations

from contextvars import ContextVar
from typing import get_args

from ..collectives.entry import Guarantee as Guarantee
from ..kernels.backend import config
from ..kernels.backend.float_modes import GuaranteeError

_LEVELS = {name: level for level, name in enumerate(get_args(Guarantee))}
_MEANINGS = {"run": "only from run to run", "layout": "on any layout, but not on every device"}


def _checked(guarantee: str, source: str) -> str:
    if guarantee not in _LEVELS:
        raise ValueError(f'{source} must be "run", "layout" or "device", not {guarantee!r}')
    return guarantee


_required: ContextVar[str | None] = ContextVar("required", default=None)


class require:
    """From now on, or within a `with` block, an operation that declares less than `guarantee` raises.

    The default is `SPMD_REQUIRE`, or else `"layout"`. Only an explicit requirement refuses `per_rank` streams.

    Parameters
    ----------
    guarantee
        `"run"` for the same bits from run to run, `"layout"` for also on any ranks and layout, or `"device"` for also
        on any CPU or GPU.

    Examples
    --------
    >>> x = spmd.distribute([0.0, 0.5])
    >>> with spmd.require("device"):
    ...     spmd.print(np.exp(x))
    [1.         1.64872127]
    """

    def __init__(self, guarantee: Guarantee) -> None:
        self._token = _required.set(_checked(guarantee, "a guarantee"))

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        _required.reset(self._token)


def check_guarantee(name: str, declared: str, by_default: str = "layout") -> None:
    if declared == "device":
        return
    required = _required.get() or _checked(config.REQUIRED_GUARANTEE or by_default, "SPMD_REQUIRE")
    if _LEVELS[_checked(declared, "a guarantee")] < _LEVELS[required]:
        raise GuaranteeError(
            f'{name} gives the same bits {_MEANINGS[declared]}, and this program requires "{required}": '
            f'avoid it, or put it under `with spmd.require("{declared}"):`'
        )
