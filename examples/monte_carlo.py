"""Prices an Asian option with one fused kernel. Each path draws its own numbers, and no array holds a path.

spmd run -n 4 examples/monte_carlo.py
"""

import math

import spmd
from spmd.random import normal_at

PATHS, DAYS = 200_000, 32
STRIKE, RATE, VOLATILITY = 100.0, 0.03, 0.2


@spmd.kernel
def payoff(spot, key):
    path = spmd.global_index()
    drift = (RATE - VOLATILITY**2 / 2) / DAYS
    price, total = spot, 0.0
    for day in range(DAYS):
        price *= math.exp(drift + VOLATILITY / math.sqrt(DAYS) * normal_at(key, path, day))
        total += price
    return max(total / DAYS - STRIKE, 0.0) * math.exp(-RATE)


rng = spmd.random.Generator(11)
spots = spmd.full(PATHS, 100.0)
value = payoff.sum(spots, rng.key(PATHS)) / PATHS

spmd.print("value:", value)
spmd.print("fingerprint:", spmd.fingerprint(value))
