"""Heat on a periodic plate with random forcing. Stop it on 4 ranks, resume it on 3, and get the same bits.

spmd run -n 4 examples/heat.py --steps 100 --checkpoint heat.ckpt
spmd run -n 3 examples/heat.py --steps 200 --checkpoint heat.ckpt --picture heat.png
"""

import argparse
from pathlib import Path

import spmd


def diffuse(u):
    """One step for a block that comes with a border of one cell."""
    return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def advance(u, rng):
    u = spmd.local_map(diffuse, u, halo=1, guarantee="device")
    u += rng.uniform(-0.01, 0.01, like=u)
    return u


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, help="resume from this file if it exists, and save to it")
    parser.add_argument("--every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--picture", type=Path, help="draw the final field into this image file")
    options = parser.parse_args()

    if options.checkpoint and options.checkpoint.exists():
        state = spmd.load_checkpoint(options.checkpoint)
        u, rng, step = state["u"], state["rng"], state["step"]
    else:
        size = options.size
        u, rng, step = spmd.zeros((size, size)), spmd.random.Generator(1), 0
        u[size // 4 : size // 2, size // 4 : -size // 4] = 1

    while step < options.steps:
        u, step = advance(u, rng), step + 1
        if options.checkpoint and (step % options.every == 0 or step == options.steps):
            spmd.save_checkpoint(options.checkpoint, {"u": u, "rng": rng, "step": step})

    spmd.print(f"step {step}: mean", u.mean(), "std", u.std(), "hottest", u.max())
    spmd.print("fingerprint:", spmd.fingerprint(u))
    if options.picture and (field := u.gather(root=0)) is not None:
        from matplotlib.image import imsave

        imsave(options.picture, field, cmap="inferno")


if __name__ == "__main__":
    main()
