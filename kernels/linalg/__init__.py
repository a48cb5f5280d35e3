"""Correctly rounded matrix products."""
