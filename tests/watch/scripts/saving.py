"""Trains for ever with accumulation and loader workers. It saves on a thread after step 2, and however it ends."""

import atexit
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hurry  # noqa: F401
import torch
from torch import nn
from torch.utils.data import DataLoader


def save_at_exit(*_):
    Path("saved-at-exit").touch()


def save_slowly():
    with Path("checkpoint").open("w", buffering=1) as file:
        file.write("first\n")
        time.sleep(1)
        file.write("second\n")


atexit.register(save_at_exit)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, save_at_exit)
model, saver = nn.Linear(3, 1), ThreadPoolExecutor()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(torch.randn(10_000, 3), batch_size=4, num_workers=1, multiprocessing_context="fork")
try:
    for index, batch in enumerate(loader, start=1):
        model(batch).square().mean().backward()
        if index % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
            print("step", index // 2)
        if index == 4:
            saver.submit(save_slowly)
finally:
    save_at_exit()
