"""`rig record` and `rig diff`. Most tests edit the traces of a stored recording, in place of its script."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from rig.parity import diff
from rig.parity.routes import PERTURBATIONS
from rig.store.recording import RecordingFolder

SAMPLE = Path(__file__).parents[1] / "samples/recording-format-1"
RUNS, SETUP = "parity.runs-differ", "parity.setup-differs"


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def changed(*edits, apart=False):
    """The report on A against a copy, whose ranks' traces each edit has changed."""
    a, b = (RecordingFolder(Path("A")).load(PERTURBATIONS) for _ in range(2))
    index = replace(b.index, id="b", origin="b" if apart else a.index.id)
    for trace in b.run:
        for edit in edits:
            edit(trace)
    return diff.report(a, type(b)("B", index, b.run, b.perturbed), Path("out"))


def scale(step, part, name, factor=1.01):
    def edit(trace):
        sketches = getattr(trace.steps[step], part)
        sketches[name] = sketches[name] * factor

    return edit


def setting(step, **values):
    return lambda trace: trace.steps[step].settings["inner.weight"].update(values)


def other_output(trace):
    outputs = trace.steps[1].micro_batches[0].outputs
    outputs["norm", 1, 0] = outputs["norm", 1, 0] + 0.1


def other_inputs(trace):
    inputs = trace.steps[0].micro_batches[0].inputs
    inputs["0"] = inputs["0"] + 7


def not_checked(report):
    return "\n".join(f"{each.what}: {each.reason}" for each in report.checks["parity"].skipped)


@pytest.mark.parametrize("count", [1, None])
def test_a_reduction_that_was_lost_does_not_pass_by_the_updates_that_the_replay_supplied(count):
    def unreduced(trace):
        for step in trace.steps:
            step.gradients |= {name: each * (1 + trace.rank) for name, each in [*step.gradients.items()][:count]}

    report = changed(unreduced)
    assert (report.verdict, "differs by rank only in B" in not_checked(report)) == ("incomplete", True)
    assert "update was compared" not in not_checked(report)


def test_the_stored_recordings_keep_their_verdict_and_nothing_is_unpickled(command, monkeypatch):
    monkeypatch.delattr(pickle, "loads")
    done = command("diff", "A", "B", "--to", "out")
    assert done.code == 1
    assert "The first module that differs is norm: its output differs" in done.out
    report = json.loads(Path("out/report.json").read_text())
    assert [(each["code"], each["step"]) for each in report["findings"]] == [(RUNS, 0)]
    assert [each["name"] for each in report["modules"] if each["first_wrong"]] == ["norm"]
    assert "Modules in forward order" in Path("out/report.html").read_text()
    assert command("diff", "A", "A").code == 0


@pytest.mark.parametrize("apart", [False, True])
def test_an_unchanged_run_is_the_same(apart):
    assert changed(apart=apart).verdict == "pass"


@pytest.mark.parametrize(
    ("edit", "code", "step", "words"),
    [
        (scale(1, "gradients", "head.weight"), RUNS, 1, "gradient of head.weight differs"),
        (scale(1, "gradients", "head.weight", np.nan), RUNS, 1, "Only in B, the gradient of head.weight is not finite"),
        (scale(1, "weights", "head.weight"), RUNS, 0, "the optimizer changes head.weight otherwise"),
        (other_output, RUNS, 1, "differs is norm: its output differs"),
        (scale(0, "weights", "head.bias"), SETUP, 0, "initial values or shapes of head.bias"),
        (scale(0, "untrained", "mask"), SETUP, 0, "initial values or shapes of mask"),
        (scale(1, "untrained", "mask"), SETUP, 1, "mask, which no optimizer trains"),
        (setting(1, lr=0.02), SETUP, 1, "lr is 0.01 in A, and 0.02 in B"),
        (setting(0, weight_decay=0.1), SETUP, 0, "weight_decay is not set in A, and 0.1 in B"),
        (lambda trace: trace.steps[0].weights.update(gate=np.ones(5)), SETUP, 0, "Only B trains gate"),
        (lambda trace: trace.steps[0].settings.update({"head.bias": {}}), SETUP, 0, "other parameter groups"),
        (lambda trace: trace.precisions.update({"bfloat16 autocast": 2**-7}), SETUP, 0, "with bfloat16 autocast in B"),
        (lambda trace: trace.switched_off.append("dropout"), SETUP, 0, "Only B uses dropout"),
        (lambda trace: trace.batch_sizes.update(dict.fromkeys(trace.batch_sizes, 8)), SETUP, 0, "and B for 16"),
    ],
)
def test_a_change_is_named(edit, code, step, words):
    report = changed(edit)
    assert [(each.code, each.step) for each in report.findings if words in each.message] == [(code, step)], str(report)
    assert report.exit_code == 1


def test_smaller_batches_from_random_draws_are_a_difference():
    def drawn(trace):
        trace.batch_sizes, trace.oversize = {}, True

    assert "B asks for smaller batches" in changed(drawn).findings[0].message


def test_a_division_by_a_batch_size_that_the_replay_did_not_give_is_no_alarm():
    def halved(trace):
        trace.batch_sizes = dict.fromkeys(trace.batch_sizes, 4)
        trace.steps[0].gradients = {name: each / 2 for name, each in trace.steps[0].gradients.items()}

    report = changed(halved)
    assert RUNS not in [each.code for each in report.findings]
    assert "Make both runs ask for 4 samples" in not_checked(report)


def test_rounding_and_a_schedulers_own_keys_are_no_difference():
    assert changed(scale(1, "gradients", "head.weight", 1 + 1e-6), setting(0, initial_lr=0.01)).verdict == "pass"


def test_a_lower_precision_does_not_excuse_its_own_error():
    def to_bfloat16(trace):
        trace.epsilons = dict.fromkeys(trace.epsilons, 2**-7)

    report = changed(to_bfloat16, scale(0, "gradients", "head.weight"))
    assert [each.code for each in report.findings] == [RUNS, SETUP]


def test_what_only_one_run_switched_off_is_never_the_same():
    report = changed(lambda trace: trace.switched_off.append("torch.compile"))
    assert report.exit_code == 3
    assert "torch.compile: only B uses it" in not_checked(report)


def test_runs_recorded_apart_on_other_samples_get_the_command_to_use():
    report = changed(other_inputs, scale(0, "gradients", "head.weight"), apart=True)
    assert report.exit_code == 3
    assert "python -m rig record --like A --nproc-per-node=2 --max-steps=2 train.py 1e-5" in not_checked(report)


def test_a_replay_that_got_other_inputs_has_no_verdict():
    report = changed(other_inputs, scale(0, "gradients", "head.weight"))
    assert report.exit_code == 3
    assert "so do the model's inputs" in not_checked(report)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("steps/rank-1.trace", lambda content: content[:-9] + b"\1" + content[-8:], "is damaged"),
        ("rounding+16/rank-0.trace", None, "is missing"),
        ("recording.json", lambda content: content[:50], "is not a recording"),
        (
            "recording.json",
            lambda content: content.replace(b'"format": 1', b'"format": 2'),
            "is a recording of format 2",
        ),
    ],
)
def test_a_bad_file_is_refused_by_name(command, name, damage, words):
    path = Path("A", name)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    done = command("diff", "A", "B")
    assert (done.code, f"{path} {words}" in done.err) == (2, True), done.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["diff", "A"], "takes two folders"),
        (["diff", "A", "nowhere"], "is not a recording"),
        (["diff", "A", SAMPLE.parent / "run-format-1-watched"], "python -m rig record --out A"),
        (["record", "--like", "B", "train.py"], "is a replay itself"),
        (["record", "--strict", "train.py"], "unknown flag"),
        (["watch", "--like", "A", "train.py"], "unknown flag"),
    ],
)
def test_wrong_usage(command, arguments, words):
    done = command(*arguments)
    assert (done.code, words in done.err) == (2, True), done.err


def test_a_replay_refuses_a_recording_that_lost_its_weights(command):
    Path("A/steps/step-1-weights.pt").unlink()
    assert "step-1-weights.pt is missing" in command("record", "--like", "A", "train.py").err


def edit_script(old, new):
    script = Path("train.py")
    assert old in script.read_text()
    script.write_text(script.read_text().replace(old, new))


@pytest.mark.slow
def test_one_rank_replays_the_stored_recording_through_an_edited_loop(command):
    edit_script("for batch in loader:", "for _, batch in enumerate(loader):")
    edit_script("DistributedSampler(data)", "DistributedSampler(data, seed=1)")
    assert command("record", "--like", "A", "--out", "C", "--nproc-per-node", 1, "train.py", "1e-5").code == 0
    done = command("diff", "A", "C")
    assert (done.code, "the edit of `for _, batch in enumerate(loader):`" in done.out) == (0, True), done.out
    assert not Path("written").exists()


@pytest.mark.slow
def test_autocast_and_a_changed_mask_show_in_a_new_recording(command):
    edit_script("model(batch[:, :2])", "torch.autocast('cpu')(model)(batch[:, :2])")
    edit_script("triu(1)", "triu(2)")
    assert command("record", "--like", "A", "--out", "C", "--nproc-per-node", 1, "train.py", "1e-5").code == 0
    out = command("diff", "A", "C", "--to", "out").out
    assert "differs is inner: its output differs" in out
    assert "with bfloat16 autocast in C" in out
    assert "initial values or shapes of mask" in out


@pytest.mark.slow
def test_a_recording_overwrites_nothing_and_a_failed_one_leaves_nothing(command):
    done = command("record", "--out", "A", "train.py")
    assert (done.code, "is not empty" in done.err, Path("A/steps").exists()) == (2, True, True)
    Path("train.py").write_text("raise ValueError('no data')")
    done = command("record", "--out", "new/C", "train.py")
    assert (done.code, "no data" in done.err, Path("new").exists()) == (3, True, False)
