"""Prints kernels/coefficients.py. Each polynomial is a Chebyshev fit, which is close to the best one."""

import mpmath as mp

mp.mp.prec = 1400
LIMB_BITS, LIMBS = 28, 43


def series(term):
    """A power series, which has no cancellation near zero."""
    return lambda x: mp.fsum(term(n) * x**n for n in range(90))


def fit(function, interval, count):
    with mp.workprec(200):
        return tuple(float(each) for each in reversed(mp.chebyfit(function, interval, count)))


def split(value, parts, first_bits=53):
    with mp.workprec(first_bits):
        pieces = [float(+value)]
    while len(pieces) < parts:
        pieces.append(float(value - mp.fsum(pieces)))
    return tuple(pieces)


# Each interval is a little wider than the reduced argument's range.
EXP = series(lambda n: 1 / mp.factorial(n + 3)), [-0.3467, 0.3467]
ATANH = series(lambda n: mp.mpf(2) / (2 * n + 3)), [0, 0.02944]
ATANH_TAIL = series(lambda n: mp.mpf(2) / (2 * n + 7)), [0, 0.02944]
LOG1P = series(lambda n: mp.mpf(-1) ** (n + 1) / (n + 2)), [-0.2930, 0.4143]
SIN = series(lambda n: (-1) ** (n + 1) / mp.factorial(2 * n + 3)), [0, 0.6169]
COS = series(lambda n: (-1) ** n / mp.factorial(2 * n + 4)), [0, 0.6169]

TABLE = [
    ("(exp(r) - 1 - r - r^2 / 2) / r^3", {"EXP": fit(*EXP, 10), "EXP_SHORT": fit(*EXP, 5)}),
    ("(2 atanh(s) - 2 s) / s^3, in z = s^2", {"ATANH": fit(*ATANH, 7), "ATANH_SHORT": fit(*ATANH, 4)}),
    ("The same without its terms 2/3 and 2 z / 5, over z^2", {"ATANH_TAIL": fit(*ATANH_TAIL, 9)}),
    ("(log(1 + f) - f) / f^2", {"LOG1P_SHORT": fit(*LOG1P, 10)}),
    ("(sin(r) - r) / r^3, in z = r^2", {"SIN": fit(*SIN, 7), "SIN_SHORT": fit(*SIN, 4)}),
    ("(cos(r) - 1 + z / 2) / z^2", {"COS": fit(*COS, 6), "COS_SHORT": fit(*COS, 3)}),
    (
        "Sums of doubles",
        {
            "LN2": split(mp.ln2, 2),
            "HALF_PI": split(mp.pi / 2, 3),
            "TWO_THIRDS": split(mp.mpf(2) / 3, 2),
            "TWO_FIFTHS": split(mp.mpf(2) / 5, 2),
        },
    ),
    ("Its first part times any exponent is exact", {"LN2_FOR_EXPONENTS": split(mp.ln2, 2, 42)}),
    (
        f"The digits of 2 / pi in base 2^{LIMB_BITS}",
        {"TWO_OVER_PI": tuple(int(mp.ldexp(2 / mp.pi, LIMB_BITS * i)) % (1 << LIMB_BITS) for i in range(LIMBS))},
    ),
]

print('"""Made by tools/derive_coefficients.py. Polynomials start with their constant term."""\n\n# fmt: off')
for meaning, constants in TABLE:
    print(f"# {meaning}")
    for name, numbers in constants.items():
        step = 8 if isinstance(numbers[0], int) else 4
        rows = (", ".join(map(repr, numbers[start : start + step])) for start in range(0, len(numbers), step))
        print(f"{name} = (", *(f"    {row}," for row in rows), ")", sep="\n")
