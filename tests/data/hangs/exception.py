"""Rank 1 raises an exception, and the others wait for it."""

import os

from mpi4py import MPI


def step(world):
    if world.rank == 1:
        raise ValueError("a bad sample")
    world.Barrier()  # /* barrier */


os.write(1, f"ready {MPI.COMM_WORLD.rank} {os.getpid()}\n".encode())
step(MPI.COMM_WORLD)
