"""Arrays from and to the ranks' own data, files and checkpoints."""
