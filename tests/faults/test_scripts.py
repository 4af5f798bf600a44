"""A script's fault gets its finding and the remedy mends it. Healthy scripts that resemble one get none."""

import itertools
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from msgspec import structs
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, WeightedRandomSampler, random_split

import rig
from rig.launch import verdicts
from rig.launch.watch.backend import WatchBackend
from rig.report.codes import CODES
from rig.store.folder import RunFolder
from tests.checks.pairs import skipped
from tests.faults.cases import SCRIPTS
from tests.faults.scripts.gradients import Attach
from tests.faults.scripts.randomness import drop_by_hand, evaluate_with
from tests.faults.scripts.tables import train_the_last_rows
from tests.faults.scripts.training import (
    Denoiser,
    batches,
    by_hand,
    dealt_out,
    features,
    gathered,
    seeded,
    sharded,
    step,
    train,
    train_on_batches,
    train_stages,
    wrapped,
)
from tests.toys import roots

pytestmark = pytest.mark.distributed(device="cpu")


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """With the probes that `rig check` adds."""
    spec, numbers = WatchBackend.spec, itertools.count()
    monkeypatch.setattr(WatchBackend, "spec", lambda *given: structs.replace(spec(*given), probes=True))

    monkeypatch.chdir(tmp_path)

    def watched(function, *arguments, raises=()):
        with suppress(raises), rig.watch(out=(out := tmp_path / str(next(numbers)))):
            function(*arguments)
        return verdicts.stored(RunFolder(out))

    return watched


@pytest.mark.parametrize("case", SCRIPTS, ids=lambda case: case.id)
def test_fault_is_named_and_its_fix_works(case, watched):
    faulty, fixed = watched(case.workload, False, raises=case.raises), watched(case.workload, True)
    assert roots(faulty)[:1] == [(case.severity, case.code, case.tensor)], str(faulty)
    assert case.says in faulty.findings[0].message
    assert faulty.findings[0].fix == CODES[case.code].fix_for(case.tensor, case.remedy)
    assert (fixed.verdict, roots(fixed)) == ("pass", []), str(fixed)


HEALTHY = []
healthy = HEALTHY.append


@healthy
def each_stage_has_its_own_loss_scale_and_converts_what_it_sends():
    train_stages(lambda stage, number: 128 if number > 2 and not stage else 256, converts=True)


@healthy
def activations_are_gathered_for_a_metric_as_negatives_and_as_targets():
    class Towers(nn.Linear):
        def forward(self, x):
            keys = super().forward(x)
            gathered(keys.softmax(1)).mean()
            negatives, targets = gathered(keys.clone()), gathered(keys.tanh().detach())
            return keys @ negatives.T + keys @ targets.T

    train_on_batches(lambda: Towers(4, 8))


@healthy
def a_padded_last_batch_and_an_evaluation_on_the_training_set():
    data = TensorDataset(features(37))
    train(sharded(data), held_out=DataLoader(Subset(data, range(9)), 4))


@healthy
def whole_batches_are_dealt_out():
    train(dealt_out(DataLoader(TensorDataset(features()))))


@healthy
def the_last_batch_is_dropped():
    data = TensorDataset(features(31))
    train(DataLoader(data, 8, sampler=DistributedSampler(data, drop_last=True), drop_last=True), epochs=3)


@healthy
def sampling_with_replacement():
    sampler = WeightedRandomSampler([1.0] * 32, 16, generator=seeded(dist.get_rank()))
    train(DataLoader(TensorDataset(features(32)), 4, sampler=sampler))


@healthy
def each_rank_slices_the_global_batch():
    model, optimizer = wrapped()
    for (x,) in DataLoader(TensorDataset(features()), 8, shuffle=True, generator=seeded(0)):
        step(model, optimizer, x[dist.get_rank() :: 2])


@healthy
def cross_validation():
    data = TensorDataset(features(48))
    for fold in range(3):
        parts = random_split(data, [16] * 3, seeded(0))
        held_out = parts.pop(fold)
        train(sharded(Subset(data, parts[0].indices + parts[1].indices)), 1, held_out=DataLoader(held_out, 8))


@healthy
def noise_for_the_global_batch_is_sliced():
    model, optimizer = wrapped(lambda: Denoiser(4, 4))
    for x in batches():
        step(model, optimizer, x, torch.randn(8, 4)[dist.get_rank() :: 2])


@healthy
def adversarial_inputs():
    model, optimizer = wrapped()
    for x in batches():
        model(own := x.clone().requires_grad_()).square().mean().backward()
        step(model, optimizer, x + 0.1 * own.grad.sign())


@healthy
def gradients_are_taken_out_and_combined():
    model, optimizer = wrapped()
    for x in batches():
        kept = []
        for part in x.split(2):
            optimizer.zero_grad()
            model(part).square().mean().backward()
            kept.append([each.grad.clone() for each in model.parameters()])
        for each, first, second in zip(model.parameters(), *kept, strict=True):
            each.grad.copy_((first + second) / 2)
        optimizer.step()


@healthy
def a_gradient_keeps_its_largest_entries():
    model, optimizer = wrapped(optimizer=torch.optim.AdamW)
    for x in batches(8):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        for each in model.parameters():
            each.grad.mul_(each.grad.abs() >= each.grad.abs().median())
        optimizer.step()


@healthy
def the_first_steps_overflow():
    model, optimizer = wrapped(lambda: nn.Embedding(40, 4), torch.optim.AdamW)
    scaler = torch.amp.GradScaler("cpu")
    for number in range(8):
        optimizer.zero_grad(set_to_none=number % 2)
        loss = model(torch.tensor([4 * number + dist.get_rank()])).square().mean()
        scaler.scale(loss * (1e38 if number < 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


@healthy
def one_rank_looks_at_a_batch_first():
    if dist.get_rank() == 0:
        next(iter(sharded(TensorDataset(features(24, 1)))))
    train(sharded(TensorDataset(features())))


@healthy
def a_dataset_has_no_length_and_a_model_lists_its_parameters():
    class Endless(TensorDataset):
        def __len__(self):
            raise NotImplementedError

    class Listing(nn.Linear):
        def parameters(self):
            return [self.weight, self.bias]

    train(DataLoader(Endless(features()), 4, sampler=range(dist.get_rank(), 32, 2)), net=lambda: Listing(4, 1))


@healthy
def an_evaluation_samples_as_a_vae_does():
    evaluate_with(lambda _, x: (x + torch.randn_like(x)).relu())


@healthy
def an_evaluation_masks_its_input():
    evaluate_with(lambda _, x: x * (torch.rand_like(x) < 0.8))


@healthy
def dropout_is_told_to_stay_on():
    evaluate_with(lambda _, x: nn.functional.dropout(x, 0.2, training=True))


@healthy
def monte_carlo_dropout_by_hand():
    evaluate_with(drop_by_hand, repeats=5)


@healthy
def some_new_tokens_are_rare():
    train_the_last_rows(lambda number: [9] + [10] * (number == 1))


@healthy
def a_term_is_attached_and_a_table_is_read_under_checkpointing():
    class Gate(nn.Linear):
        def block(self, x):
            scores = super().forward(x) + nn.functional.embedding(x.argmax(1), self.weight, 0)
            return Attach.apply(scores, scores.square().mean()).tanh()

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=False) + nn.functional.embedding(x.argmax(1), self.weight)

    train_on_batches(lambda: Gate(4, 4))


@pytest.mark.parametrize("function", HEALTHY, ids=lambda function: function.__name__)
def test_a_healthy_script_passes(function, watched):
    report = watched(function)
    assert (report.verdict, roots(report)) == ("pass", []), str(report)


def test_updates_by_hand_are_steps(watched):
    def run():
        torch.manual_seed(0)
        table = nn.EmbeddingBag(40_000, 8, sparse=True)
        for number in range(5):
            table(torch.tensor([[number, 9 + dist.get_rank()]])).sum().backward()
            dist.all_reduce(table.weight.grad)
            table.weight.grad /= 2
            by_hand(table.parameters())
            table.weight.grad = None
        run.kept = table

    report = watched(run)
    assert (report.verdict, roots(report), report.run.steps, report.checks["step"].compared) == ("pass", [], 5, 10)


def test_a_table_outside_autograd_is_listed_as_not_checked(watched):
    def run():
        model, optimizer = wrapped(lambda: nn.Sequential(nn.Embedding(4, 4).requires_grad_(False), nn.Linear(4, 1)))
        for x in batches():
            step(model, optimizer, x.argmax(1))
            model.module[0].weight[0] -= 0.1

    assert "0.weight has requires_grad=False" in skipped(watched(run), "step")


def test_data_passes_only_where_samples_were_told_apart(watched):
    def run():
        model, optimizer = wrapped()
        for _ in range(3):
            step(model, optimizer, features(4))

    report = watched(run)
    assert (report.verdict, report.checks["data"].status) == ("pass", "not_checked")
    assert "no DataLoader" in skipped(report, "data")
