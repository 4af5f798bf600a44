"""A workload that does at step 2 what a test tells it to, and leaves notes."""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path

import psutil

from tests.toys import Toy, my_rank

TARGET = "workload._target_=tests.clusters.workloads.Scripted"


def torchrun():
    names = ("torchrun", "torch.distributed.run")
    above = psutil.Process().parents()[:3]  # the fork server, the supervisor, and what started that
    return next((each for each in above if any(Path(word).name in names for word in each.cmdline()[:4])), None)


class Scripted(Toy):
    def __init__(self, act="pass", notes=".", text=""):
        self.act, self.notes, self.text = act, Path(notes), text

    def after_backward(self):
        if self.step != 2:
            return
        last = my_rank() == int(os.environ["WORLD_SIZE"]) - 1
        again = (self.notes / f"{self.act}-{my_rank()}.host").exists()
        (self.notes / f"{self.act}-{my_rank()}.host").write_text(socket.gethostname())
        (self.notes / f"{self.act}-{my_rank()}.text").write_text(f"{self.text}|{os.environ.get('FROM_SETUP')}")
        if self.act == "hang" or (self.act == "hang_once" and not again):
            time.sleep(600)
        elif self.act == "overlap":
            while not (self.notes / "hang-0.host").exists():
                time.sleep(0.05)
        elif self.act in ("listen", "orphaned") and last:
            top = torchrun() or psutil.Process().parent().parent()  # the launcher, above the fork server
            sockets = []
            for process in (top, *top.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    sockets += process.net_connections()
            addresses = {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}
            (self.notes / "listening").write_text(" ".join(sorted(addresses)))
        if last and self.act == "orphaned":
            torchrun().send_signal(signal.SIGUSR1)
            time.sleep(600)
        elif last and self.act in ("drift", "overlap"):
            self.net.head.bias.grad.add_(1)
        elif last and self.act == "crash_once" and not again:
            raise OSError("the disk hiccuped")
        elif last and self.act == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
