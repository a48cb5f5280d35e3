"""The few operations that each target implements for itself.

Everything else in a kernel is plain Python, in the subset that both targets accept: no chained comparisons, default
arguments or `abs`, one type for a variable or a result, and no mixing of int64 with uint64.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol, SupportsIndex


class Number(Protocol):
    """A scalar whose exact type is fixed when the kernel is compiled."""

    def __add__(self, other: object, /) -> Number: ...
    def __radd__(self, other: object, /) -> Number: ...
    def __sub__(self, other: object, /) -> Number: ...
    def __rsub__(self, other: object, /) -> Number: ...
    def __mul__(self, other: object, /) -> Number: ...
    def __rmul__(self, other: object, /) -> Number: ...
    def __truediv__(self, other: object, /) -> Number: ...
    def __rtruediv__(self, other: object, /) -> Number: ...
    def __floordiv__(self, other: object, /) -> Number: ...
    def __rfloordiv__(self, other: object, /) -> Number: ...
    def __mod__(self, other: object, /) -> Number: ...
    def __rmod__(self, other: object, /) -> Number: ...
    def __lshift__(self, other: object, /) -> Number: ...
    def __rlshift__(self, other: object, /) -> Number: ...
    def __rshift__(self, other: object, /) -> Number: ...
    def __rrshift__(self, other: object, /) -> Number: ...
    def __and__(self, other: object, /) -> Number: ...
    def __rand__(self, other: object, /) -> Number: ...
    def __or__(self, other: object, /) -> Number: ...
    def __ror__(self, other: object, /) -> Number: ...
    def __xor__(self, other: object, /) -> Number: ...
    def __rxor__(self, other: object, /) -> Number: ...
    def __lt__(self, other: object, /) -> bool: ...
    def __le__(self, other: object, /) -> bool: ...
    def __gt__(self, other: object, /) -> bool: ...
    def __ge__(self, other: object, /) -> bool: ...
    def __neg__(self) -> Number: ...
    def __float__(self) -> float: ...
    def __index__(self) -> int: ...


class Pointer(Protocol):
    """The address of a typed element: `pointer[i]` reads or writes, and `pointer + i` moves on."""

    def __getitem__(self, index: SupportsIndex, /) -> Number: ...
    def __setitem__(self, index: SupportsIndex, value: Number | float, /) -> None: ...
    def __add__(self, offset: SupportsIndex, /) -> Pointer: ...


@dataclass(frozen=True)
class Intrinsic:
    name: str

    def __call__(self, *arguments: object) -> Any:
        raise TypeError(f"{self.name} can be called only inside a compiled kernel")


#: The bit pattern of a float as a signed integer of the same width, and the inverse.
bits_of = Intrinsic("bits_of")
float_from = Intrinsic("float_from")
fabs = Intrinsic("fabs")
copysign = Intrinsic("copysign")
sqrt = Intrinsic("sqrt")
floor = Intrinsic("floor")
rint = Intrinsic("rint")
fmod = Intrinsic("fmod")
fma = Intrinsic("fma")
#: `a - b` for doubles, on the CPU's multiply-add units, which would otherwise idle during a sum.
difference = Intrinsic("difference")
#: Of a non-negative int64.
bit_length = Intrinsic("bit_length")
#: The 64-bit product of the low halves of two uint64.
wide_product = Intrinsic("wide_product")
real_part = Intrinsic("real_part")
imag_part = Intrinsic("imag_part")
make_complex = Intrinsic("make_complex")

#: `scratch(dtype, size)`: memory that lasts for the call. On the GPU the threads of a block share it.
scratch = Intrinsic("scratch")
#: Like `scratch`, for one thread alone.
private = Intrinsic("private")
#: `accumulate(pointer, value)` adds to a 64-bit integer, and `raise_to` takes the maximum. Atomic on the GPU.
accumulate = Intrinsic("accumulate")
raise_to = Intrinsic("raise_to")
#: `fetch_add(pointer, value)` adds to a double and gives what was there before. Atomic on the GPU.
fetch_add = Intrinsic("fetch_add")
#: `store_vector(pointer, values)` stores a tuple of 16 bytes, at once where the address allows.
store_vector = Intrinsic("store_vector")
#: Lets the calling kernel use the CPU's widest vectors.
wide_vectors = Intrinsic("wide_vectors")
#: Tells a CPU that an address will soon be written.
prefetch = Intrinsic("prefetch")

#: A launch has `teams()` teams of `lanes()` threads: warps on the GPU, and one team of one on the CPU.
team = Intrinsic("team")
teams = Intrinsic("teams")
lane = Intrinsic("lane")
lanes = Intrinsic("lanes")
sync_team = Intrinsic("sync_team")
#: `ballot(flag)`: one bit for each lane of the team that passed True.
ballot = Intrinsic("ballot")

#: For loops that run only on the GPU, whose blocks have `BLOCK` threads.
block = Intrinsic("block")
thread = Intrinsic("thread")
sync_block = Intrinsic("sync_block")
#: A tuple of the 16 bytes at an aligned address, which nothing writes during the kernel.
load_vector = Intrinsic("load_vector")
BLOCK = 256
WARP = 32
