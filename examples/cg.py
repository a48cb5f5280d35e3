"""Conjugate gradients for Poisson's equation: the same iteration count and bits on any number of ranks.

spmd run -n 4 examples/cg.py
"""

import argparse

import numpy as np

import spmd


def laplacian(u):
    """For a block that comes with a border of one cell."""
    return 4 * u[1:-1, 1:-1] - u[:-2, 1:-1] - u[2:, 1:-1] - u[1:-1, :-2] - u[1:-1, 2:]


def iterations(b):
    """Yields each estimate and its squared residual."""
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    squared = np.vdot(residual, residual)
    while True:
        image = spmd.local_map(laplacian, direction, halo=1, mode="constant", guarantee="device")
        length = squared / np.vdot(direction, image)
        x += length * direction
        residual -= length * image
        previous, squared = squared, np.vdot(residual, residual)
        direction *= squared / previous
        direction += residual
        yield x, squared


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=64)
    size = parser.parse_args().size

    b = spmd.random.Generator(7).normal(size=(size, size))
    for count, (x, squared) in enumerate(iterations(b), 1):
        if float(squared) < 1e-20:
            spmd.print(f"converged in {count} iterations, residual", np.sqrt(squared))
            spmd.print("fingerprint:", spmd.fingerprint(x))
            break


if __name__ == "__main__":
    main()
