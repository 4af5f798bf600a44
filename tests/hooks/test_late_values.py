"""The host runs ahead of the device, which is imitated: a copy to the host arrives when the test says so."""

import threading
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from msgspec import structs

import rig
from rig.hooks import device_reads, host_copies
from rig.hooks.device_meter import DeviceMeter
from rig.hooks.observer import Observer
from rig.rank.script.journal_claim import JournalClaim
from rig.sparse.reads import Read
from rig.store.events import Crashed, InvalidSparse, Loss, Phase, Started, Updated
from tests.checks.stored import ending, judged
from tests.clusters.needs import wait_until
from tests.hooks.test_device_failures import ASSERT
from tests.toys import Net, roots


class Stream:
    def __init__(self):
        self.copies, self.done, self.waits, self.is_current, self.failed = [], 0, 0, False, False

    def run(self, until=None):
        for target, source in self.copies[self.done : until]:
            target.numpy()[:] = source.numpy()
            self.done += 1

    def record_event(self):
        stream, place = self, len(self.copies)

        class Event:
            def synchronize(self):
                stream.waits += 1
                if stream.failed:
                    raise torch.AcceleratorError(ASSERT)
                stream.run(place)

        return Event()


@pytest.fixture
def stream(monkeypatch):
    stream, copy = Stream(), torch.Tensor.copy_

    @contextmanager
    def on_stream(chosen):
        chosen.is_current = True
        yield
        chosen.is_current = False

    def later(target, source, non_blocking=False):
        if not stream.is_current:
            return copy(target, source)
        assert non_blocking
        return stream.copies.append((target, source))

    monkeypatch.setattr(host_copies, "stream_of", lambda device: stream)
    monkeypatch.setattr(host_copies, "on_stream", on_stream)
    monkeypatch.setattr(torch.Tensor, "copy_", later)
    return stream


class Training:
    def __init__(self, runs_ahead=True):
        self.events = []
        self.observer = Observer(self.events.append, DeviceMeter(), in_script=True)
        self.recorder = self.observer.recorder
        self.recorder.runs_ahead = runs_ahead
        self.recorder.tell(Started(torch="2.13.0", device=None, emulated=False))

    @contextmanager
    def started(self):
        with self.observer.installed():
            torch.manual_seed(0)
            self.net = Net(sparse=False)
            self.optimizer = torch.optim.SGD(self.net.parameters(), 0.01)
            yield self

    def step(self, in_forward=lambda: None, ids=(1, 2)):
        self.optimizer.zero_grad()
        loss = self.net(torch.tensor([ids])).sum()
        in_forward()
        loss.backward()
        self.optimizer.step()

    def finish(self):
        self.observer.journal_final()
        self.observer.journal_finish()

    def updated(self):
        return [each.step for each in self.events if isinstance(each, Updated)]


def test_the_journal_is_the_same_however_late_the_values_are(stream, tmp_path):
    def journal(runs_ahead, in_forward):
        with Training(runs_ahead).started() as training:
            stream.waits = 0
            for _ in range(5):
                training.step(in_forward)
            waits = stream.waits
            training.finish()
        steps = [each.step for each in training.events]
        assert steps == sorted(steps)
        kept = [each for each in training.events if not isinstance(each, Phase) or each.name == "backward"]
        return waits, sorted((each.step, repr(structs.replace(each, time=0))) for each in kept), training.events

    runs = [journal(*each) for each in ((False, stream.run), (True, stream.run), (True, lambda: None))]
    assert runs[0][1] == runs[1][1] == runs[2][1]
    assert [waits for waits, _, _ in runs] == [4, 0, 3]  # the last device works only when it is waited for
    assert judged(tmp_path, [runs[2][2]], [ending()]).verdict == "pass"


def test_a_steps_first_phase_follows_the_arrival_of_the_step_before(stream, monkeypatch):
    """The judge aligns the hosts' clocks on it, and on the true time of the backward pass."""
    now = [1.0]
    monkeypatch.setattr("time.time", lambda: now[0])
    with Training().started() as training:
        training.step(), training.step()
        now[0] = 2.0
        training.recorder.flush()
    phases = [each for each in training.events if isinstance(each, Phase) and each.step == 1]
    assert (phases[0].time, next(each.time for each in phases if each.name == "backward")) == (2.0, 1.0)


def test_another_thread_writes_what_arrives_while_the_training_hangs(stream, monkeypatch):
    def from_outside():
        (thread := threading.Thread(target=training.recorder.write_arrived)).start()
        thread.join()

    with Training().started() as training:
        training.step(lambda: torch.sparse_coo_tensor([[5]], [1.0], (3,), check_invariants=False))
        training.net(torch.tensor([[1]])).sum().backward()
        monkeypatch.setattr(torch.cuda, "is_initialized", pytest.fail)
        monkeypatch.setattr(torch, "aminmax", pytest.fail)
        from_outside()
        assert (training.updated(), training.events[-1].step) == ([], 0)  # that is where the device is
        stream.run()
        from_outside()
        last = [each for each in training.events if isinstance(each, Phase)][-1]
        assert (training.updated(), last.step, last.name, stream.waits) == ([0], 1, "backward", 0)
        assert [each.step for each in training.events if isinstance(each, InvalidSparse)] == [0]
        monkeypatch.undo()


def test_that_thread_does_not_block_while_the_training_hangs_in_an_upload(stream, monkeypatch):
    def hanging(*args, **kwargs):
        (thread := threading.Thread(target=training.recorder.write_arrived)).start()
        thread.join(20)
        blocked.append(thread.is_alive())

    blocked = []
    with Training().started() as training:
        training.step()
        training.recorder.send()
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "copy_", hanging)
            training.recorder.meter.transfers.upload(np.arange(3), torch.device("cpu"))
    assert blocked == [False]


def test_backward_passes_without_an_update_keep_no_earlier_readings(stream, monkeypatch):
    alive, build = weakref.WeakSet(), device_reads.Launched
    monkeypatch.setattr(device_reads, "Launched", lambda: alive.add(launched := build()) or launched)
    with Training().started() as training:
        training.step()
        counts = []
        for _ in range(12):
            training.net(torch.tensor([[1]])).sum().backward()
            training.recorder.flush()
            counts.append(len(alive))
    assert counts[-1] == counts[5]


@pytest.mark.slow
def test_a_watched_script_runs_ahead_and_its_watchdog_writes_what_arrives(stream, monkeypatch, tmp_path):
    updated, write = [], JournalClaim.write

    def noting(claim, event):
        updated.extend([event.step] * isinstance(event, Updated))
        write(claim, event)

    monkeypatch.setenv("RIG_METER", "device")
    monkeypatch.setattr(JournalClaim, "write", noting)
    with rig.watch(out=tmp_path) as watch:
        net = Net(sparse=False)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            net(torch.tensor([[1, 2]])).sum().backward()
            optimizer.step()
        assert updated == [0]
        stream.run()
        wait_until(lambda: updated == [0, 1, 2], pause=0.05)
    assert watch.report.verdict == "pass"


def test_a_crash_on_the_host_keeps_the_step_before(stream):
    with Training().started() as training:
        training.step(), training.step()
        with pytest.raises(ZeroDivisionError) as raised:
            training.step(lambda: 1 / 0)
        training.observer.journal_crash(raised.value)
    assert (training.updated(), type(training.events[-1]), training.events[-1].step) == ([0, 1], Crashed, 2)


@pytest.mark.parametrize("script_sees_it", [True, False])
def test_a_failure_of_the_device_belongs_to_the_step_that_the_device_was_in(stream, script_sees_it, tmp_path):
    with Training().started() as training:
        training.step(), training.step(stream.run)
        stream.failed = True
        training.step()
        if script_sees_it:
            training.observer.journal_crash(torch.AcceleratorError(ASSERT))
        else:
            training.step(), training.finish()
    report = judged(tmp_path, [training.events], [ending(int(script_sees_it))])
    assert (roots(report), report.findings[0].step) == ([("error", "run.crash", None)], 1), str(report)
    assert (training.updated(), max(each.step for each in training.events)) == ([0], 1)


def test_an_event_waits_for_a_value_that_joined_another_hooks_launch(stream):
    with Training().started() as training:
        recorder, meter = training.recorder, training.recorder.meter

        def reads():
            recorder.emit(Loss(value=meter.read(torch.tensor(2.0))))
            yield Read("peak", [torch.ones(2)])

        meter.measure(reads())
        recorder.flush()
    assert [each.value for each in training.events if isinstance(each, Loss)] == [2.0]


def test_a_buffer_is_used_again_only_after_its_transfer_has_arrived(stream):
    transfers, cpu = host_copies.Transfers(), torch.device("cpu")

    def round_trip(number):
        words = transfers.add(transfers.upload(np.full(3, number), cpu))
        transfers.send()
        return words

    first, second = round_trip(1), round_trip(2)
    assert len({id(buffer) for each in transfers._sent for buffer in each.buffers}) == 4
    stream.run(1)  # the words, but not yet the flag
    assert not transfers.has_ended(1)
    with pytest.raises(host_copies.TransferFailed):
        first.array()
    transfers.wait(2)
    third = round_trip(3)
    assert (transfers.has_ended(3), sum(map(len, transfers._free.values()))) == (False, 2)
    transfers.wait(3)
    assert [each.array().tolist() for each in (first, second, third)] == [[1] * 3, [2] * 3, [3] * 3]
