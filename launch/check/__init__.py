"""`spmd check`: traces runs of a script, and finds where they part."""
