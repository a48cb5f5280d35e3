"""k-means on points that are spread over the ranks. No point changes its cluster with the rank count.

spmd run -n 4 examples/kmeans.py
"""

import numpy as np

import spmd

POINTS, DIMENSIONS, CLUSTERS = 5000, 8, 6

rng = spmd.random.Generator(3)
sources = rng.normal(0, 2, (CLUSTERS, DIMENSIONS), placements=[])
points = sources[rng.integers(CLUSTERS, size=POINTS)] + rng.normal(size=(POINTS, DIMENSIONS))

centres = points[:CLUSTERS].redistribute([])
for rounds in range(1, 100):  # noqa: B007
    distances = (centres**2).sum(axis=1) - 2 * (points @ centres.T)
    labels = distances.argmin(axis=1)
    sums = np.zeros_like(centres)
    np.add.at(sums, labels, points)
    counts = np.bincount(labels, minlength=CLUSTERS)[:, None]
    previous, centres = centres, np.where(counts > 0, sums / np.maximum(counts, 1), centres)
    if np.array_equal(centres, previous):
        break

spmd.print(f"{rounds} rounds, cluster sizes", counts[:, 0], "inertia", ((points - centres[labels]) ** 2).sum())
spmd.print("fingerprint:", spmd.fingerprint(centres))
