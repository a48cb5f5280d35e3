"""Random arrays whose values depend only on the seed, the stream position and the global index."""

from ..kernels.random.in_kernel import (
    normal32_at,
    normal32x4_at,
    normal_at,
    uniform32_at,
    uniform32x4_at,
    uniform_at,
    words_at,
)
from ..kernels.random.philox import Key
from .generator import Generator

__all__ = [
    "Generator",
    "Key",
    "normal32_at",
    "normal32x4_at",
    "normal_at",
    "uniform32_at",
    "uniform32x4_at",
    "uniform_at",
    "words_at",
]
