"""Two exact forms of a sum of floats: cascades, and the wide accumulator."""
