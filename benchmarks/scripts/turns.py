"""What the scripts of benchmarks/watching.py share: they train a few steps when it asks, and answer with the times."""

import argparse
import faulthandler
import hashlib
import os
import resource
import time
from multiprocessing.connection import Client

import torch
import torch.distributed as dist


def start(*sizes):
    """Returns the options. With several ranks, it makes the process group."""
    faulthandler.enable()
    parser = argparse.ArgumentParser()
    for name in sizes:
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("kind", "device", "driver"):
        parser.add_argument(f"--{name}", required=True)
    options = parser.parse_args()
    if int(os.environ["WORLD_SIZE"]) > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    return options


def hash_weights(model):
    """Like Megatron-LM's `check_param_hashes_across_dp_replicas`: SHA-1 of each parameter as float32, on the CPU."""
    shards = (each.to_local() if hasattr(each, "to_local") else each for each in model.parameters())
    digests = b"".join(hashlib.sha1(each.detach().cpu().float().contiguous().numpy()).digest() for each in shards)
    if dist.is_initialized():
        dist.all_gather_object([None] * dist.get_world_size(), digests)


def serve(options, model, batches, train):
    """`train` makes one step and returns the loss. A step's time includes taking its batch."""

    def step(hashing):
        began = time.perf_counter()
        train(next(batches)).item()
        if hashing:
            hash_weights(model)
        return time.perf_counter() - began

    torch.manual_seed(int(os.environ["RANK"]))
    with Client(options.driver) as driver:
        driver.send(os.getpid())
        while request := driver.recv():
            times = [step(hashing=request[1]) for _ in range(request[0])]
            driver.send((times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
