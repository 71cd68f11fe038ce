"""Rank 1 waits on an empty queue, and the others wait for it."""

import os
import queue

import torch
import torch.distributed as dist


def step(batches):
    if dist.get_rank() == 1:
        batches.get()  # /* get */
    dist.all_reduce(torch.ones(4))  # /* reduce */


dist.init_process_group("gloo")
dist.barrier()
os.write(1, f"ready {dist.get_rank()} {os.getpid()}\n".encode())
step(queue.Queue())
