"""Data-parallel training of a two-layer network: the same weights on any number of ranks.

spmd run -n 4 examples/train.py
"""

import numpy as np

import spmd

SAMPLES, FEATURES, HIDDEN, CLASSES = 512, 32, 64, 10
STEPS, RATE, LARGEST_NORM = 40, 0.5, 1.0

rng = spmd.random.Generator(0)


def replicated_weights(rows, columns):
    return rng.normal(0, 1 / np.sqrt(rows), (rows, columns), np.float32, placements=[])


def loss_and_gradients(w1, w2, x, y):
    hidden = rng.dropout(np.maximum(x @ w1, 0), 0.2)
    logits = hidden @ w2
    logits -= logits.max(axis=1, keepdims=True)
    logp = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    loss = -logp[np.arange(len(y)), y].mean()

    of_logits = (np.exp(logp) - (y[:, None] == np.arange(CLASSES))) / len(y)
    of_hidden = (of_logits @ w2.T) * (hidden > 0) / 0.8
    # These two products sum over the sharded samples. They replace the usual allreduce of gradients.
    return loss, [x.T @ of_hidden, hidden.T @ of_logits]


x = rng.normal(size=(SAMPLES, FEATURES), dtype=np.float32)
y = (x @ replicated_weights(FEATURES, CLASSES)).argmax(axis=1)
weights = [replicated_weights(FEATURES, HIDDEN), replicated_weights(HIDDEN, CLASSES)]

for step in range(STEPS):
    loss, gradients = loss_and_gradients(*weights, x, y)
    norm = np.sqrt(sum(np.vdot(gradient, gradient) for gradient in gradients))
    for weight, gradient in zip(weights, gradients):
        weight -= RATE * np.minimum(1, LARGEST_NORM / norm) * gradient
    if step % 10 == 0 or step == STEPS - 1:
        spmd.print(f"step {step}: loss {loss:.9f}")

spmd.print("fingerprint:", spmd.fingerprint(np.concatenate(weights, axis=None)))
