"""The specs of operations, and the five primitives that run them: map, reduce, scan, move and route."""
