"""The sharded array and the mesh. Only this package touches their private state."""
