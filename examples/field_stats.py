"""Statistics of an elevation grid, with the same bits on any number of ranks.

spmd run -n 4 examples/field_stats.py [field.npy]
"""

import argparse

import numpy as np
from mpi4py import MPI

import spmd

MEMBERS = 64


def load(path):
    """The field as (latitude, longitude), and its latitudes in degrees."""
    if path is None:
        from matplotlib import cbook

        sample = cbook.get_sample_data("topobathy.npz")
        return sample["topo"], sample["latitude"]
    field = np.lib.format.open_memmap(path, mode="r")
    if field.ndim != 2 or field.size == 0 or field.dtype.kind not in "iuf":
        raise ValueError(f"it must be a 2-D grid of real numbers, not {field.dtype} {field.shape}")
    # A user's grid is taken to be global, with equally spaced rows.
    return field, (np.arange(len(field)) + 0.5) * 180 / len(field) - 90


def plain_sum(x):
    """What a program without spmd does: each rank rounds its own sum, and MPI adds those."""
    total = np.zeros(1, x.dtype)
    block = x.local.get() if x.device == "cuda" else x.local
    MPI.COMM_WORLD.Allreduce(block.sum(keepdims=True).ravel(), total)
    return total[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("field", nargs="?", help="a 2-D .npy file; by default matplotlib's topobathy sample")
    parser.add_argument("--beside-numpy", action="store_true", help="also print a sum that changes with the ranks")
    options = parser.parse_args()
    path = options.field
    try:
        field, latitude = load(path)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {path} as a .npy field: {error}")

    mesh = spmd.Mesh()
    height = spmd.distribute(field, mesh).astype(np.result_type(field.dtype, np.float32))
    # Rounding to float32 hides the last bit of np.cos, which depends on the machine.
    weight = np.cos(np.radians(latitude, dtype=np.float64)).astype(np.float32)[:, None]
    area = spmd.full(fill_value=weight, dtype=height.dtype, like=height)

    mean = (height * area).sum() / area.sum()
    zonal = height.mean(axis=1)
    lowest, highest, any_land, all_finite = spmd.resolve(
        height.min(), height.max(), np.any(height > 0), np.all(np.isfinite(height))
    )

    rng = spmd.random.Generator(2027)
    placements = [spmd.Shard(1), spmd.Shard(2)][: mesh.ndim]
    noise = rng.uniform(-25, 25, (MEMBERS, *height.shape), np.float32, mesh=mesh, placements=placements)
    ensemble = height + noise
    land_share = (ensemble > 0).mean(axis=(1, 2))
    anomaly = (ensemble - mean) * area
    total = anomaly.sum()

    spmd.print(f"grid: {height.shape[0]} x {height.shape[1]} on mesh {mesh.shape}, {mesh.device}")
    spmd.print("area-weighted mean:", mean)
    spmd.print("zonal means: from", zonal.min(), "to", zonal.max())
    spmd.print("lowest and highest:", lowest, highest)
    spmd.print("any land, all finite:", any_land, all_finite)
    spmd.print(f"share of land in {MEMBERS} perturbed members: from", land_share.min(), "to", land_share.max())
    spmd.print(f"summed anomaly, spmd: {total:.17g}")
    if options.beside_numpy:
        spmd.print(f"summed anomaly, NumPy + Allreduce: {plain_sum(anomaly):.17g}")
    results = [mean, zonal, lowest, highest, any_land, all_finite, ensemble, land_share, total]
    spmd.print("fingerprint:", spmd.fingerprint([int(spmd.fingerprint(each), 16) >> 1 for each in results]))


if __name__ == "__main__":
    main()
