"""What the CUDA code of `cupyx.jit` takes for granted.

CuPy's own headers for it take NVRTC over a second for every kernel, which is several times the kernel's own time.
"""

from __future__ import annotations

_HALF_HEADER = '#include "cupy/float16.cuh"\n'

_COMMON = """#include <cupy/math_constants.h>
#define M_PI 3.1415926535897932384626433832795

template <int size> struct Record { long long at[size]; };

namespace STD {
template <class... Items> struct tuple {};
template <class First, class... Others> struct tuple<First, Others...> {
  First first;
  tuple<Others...> others;
  tuple() = default;
  __forceinline__ tuple(First first, Others... others) : first(first), others{others...} {}
  template <class... Items>
  __forceinline__ tuple(const tuple<Items...>& given) : first(given.first), others(given.others) {}
};
template <class First, class Second> using pair = tuple<First, Second>;
template <class... Items> __forceinline__ tuple<Items...> make_tuple(Items... items) { return {items...}; }
template <class A, class B> __forceinline__ pair<A, B> make_pair(A a, B b) { return {a, b}; }
template <int index, class Tuple> __forceinline__ auto get(const Tuple& items) {
  if constexpr (index == 0) return items.first; else return get<index - 1>(items.others);
}
}

template <class Integer> Integer floor_divide_integers(Integer x, Integer y) {
  if (y == 0) return 0;
  Integer quotient = x / y;
  return quotient - (((x < 0) != (y < 0)) && quotient * y != x);
}
"""
_COMMON += "".join(
    f"{integer} _floor_divide({integer} x, {integer} y) {{ return floor_divide_integers(x, y); }}\n"
    for integer in ("int", "long long", "unsigned", "unsigned long long")
)


def with_preamble(code: str) -> str:
    """Transpiled `code` as a whole program. No kernel works on float16, so that header goes."""
    complex_header = "#include <cupy/complex.cuh>\n" if "complex" in code else ""
    return complex_header + _COMMON + code.replace(_HALF_HEADER, "")
