"""What the CUDA code of `cupyx.jit` takes for granted.

CuPy's own headers for it take NVRTC over a second for every kernel, which is several times the kernel's own time.
"""

from __future__ import annotations

_HALF_HEADER = '#include "cupy/float16.cuh"\n'

# Tuples are laid out and assigned as the standard library's are. Simpler ones cost some kernels more registers.
_COMMON = """#include <cupy/math_constants.h>
#define M_PI 3.1415926535897932384626433832795

template <int size> struct Record { long long at[size]; };

namespace STD {
template <class A, class B> struct pair {
  A first;
  B second;
  pair() = default;
  __forceinline__ pair(const A& a, const B& b) : first(a), second(b) {}
  template <class C, class D> __forceinline__ pair(const pair<C, D>& own) : first(own.first), second(own.second) {}
};
template <class A, class B> __forceinline__ pair<A, B> make_pair(A a, B b) { return {a, b}; }
template <int index, class A, class B> __forceinline__ const auto& get(const pair<A, B>& both) {
  if constexpr (index == 0) return both.first; else return both.second;
}

template <int... all> struct indices {};
template <int count, int... all> struct counted : counted<count - 1, count - 1, all...> {};
template <int... all> struct counted<0, all...> { using type = indices<all...>; };

template <int index, class Item> struct leaf { Item item; };
template <int index, class Item> __forceinline__ const Item& get(const leaf<index, Item>& own) { return own.item; }

template <class Indices, class... Items> struct leaves;
template <int... index, class... Items> struct leaves<indices<index...>, Items...> : leaf<index, Items>... {
  leaves() = default;
  leaves(const leaves&) = default;
  __forceinline__ leaves(const Items&... items) : leaf<index, Items>{items}... {}
  template <class... Others> __forceinline__ leaves(const leaves<indices<index...>, Others...>& others)
      : leaf<index, Items>{(Items)get<index>(others)}... {}
  leaves& operator=(const leaves& others) {
    ((static_cast<leaf<index, Items>&>(*this).item = get<index>(others)), ...);
    return *this;
  }
};
template <class... Items> using tuple = leaves<typename counted<sizeof...(Items)>::type, Items...>;
template <class... Items> __forceinline__ tuple<Items...> make_tuple(Items... items) { return {items...}; }
}

template <class Signed> __forceinline__ Signed floor_divide_signed(Signed x, Signed y) {
  if (y == 0) return 0;
  Signed quotient = x / y;
  return quotient - (((x < 0) != (y < 0)) && quotient * y != x);
}
template <class Unsigned> __forceinline__ Unsigned floor_divide_unsigned(Unsigned x, Unsigned y) {
  if (y == 0) return 0;
  return x / y;
}
int _floor_divide(int x, int y) { return floor_divide_signed(x, y); }
long long _floor_divide(long long x, long long y) { return floor_divide_signed(x, y); }
unsigned _floor_divide(unsigned x, unsigned y) { return floor_divide_unsigned(x, y); }
unsigned long long _floor_divide(unsigned long long x, unsigned long long y) { return floor_divide_unsigned(x, y); }
"""


def with_preamble(code: str) -> str:
    """Transpiled `code` as a whole program. No kernel works on float16, so that header goes."""
    complex_header = "#include <cupy/complex.cuh>\n" if "complex" in code else ""
    return complex_header + _COMMON + code.replace(_HALF_HEADER, "")
