"""Ways to look at values, layouts and messages."""
