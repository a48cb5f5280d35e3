"""The Philox stream, and the distributions that are drawn from it."""
