"""Turns scalar Python functions into CPU and GPU code, and keeps that on disk."""
