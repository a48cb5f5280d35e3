"""Collectives with exact results, over MPI, NCCL or threads."""

from .communicator import Communicator
from .errors import CollectiveError
from .simulation import simulate

__all__ = ["CollectiveError", "Communicator", "simulate"]
