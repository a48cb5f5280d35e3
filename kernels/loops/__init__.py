"""The loops that run a scalar function, or a fold, over blocks of any strides."""
