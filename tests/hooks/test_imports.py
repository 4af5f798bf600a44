"""A hook sees a function however it was imported, and is removed afterwards."""

import functools
import importlib
import inspect
import sys
import traceback
import types

import pytest
import torch
from torch import nn
from torch import sparse_coo_tensor as build_sparse
from torch.autograd import backward
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

from rig.hooks.observer import Observer
from rig.patching import Patches
from rig.store.events import InvalidSparse, Loss, StillScaled, Unchecked
from rig.virtual import virtual_gpus

CLIPS = {
    "submodule": lambda parameters: nn.utils.clip_grad.clip_grad_norm_(parameters, 1.0),
    "imported": lambda parameters: clip_grad_norm_(parameters, 1.0),
    "partial": functools.partial(clip_grad_norm_, max_norm=1.0),
    "value": functools.partial(clip_grad_value_, clip_value=1.0),
    "two calls": lambda parameters: clip_grads_with_norm_(parameters, 1, get_total_norm([p.grad for p in parameters])),
}


def seen(kind, action):
    events = []
    with Observer(events.append, in_script=True).installed():
        action()
    return [event for event in events if isinstance(event, kind)]


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("clip", CLIPS)
def test_clipping_of_scaled_gradients(clip, unscale):
    def step():
        model = nn.Linear(4, 1)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        backward([scaler.scale(model(torch.ones(2, 4)).mean())])
        if unscale:
            scaler.unscale_(optimizer)
        CLIPS[clip](list(model.parameters()))

    assert [event.how for event in seen(StillScaled, step)] == ([] if unscale else ["clipped"])


def test_backward_and_compile_held_in_local_variables():
    run, compile_it = torch.autograd.backward, torch.compile
    assert [event.value for event in seen(Loss, lambda: run(torch.tensor(3.0, requires_grad=True)))] == [3.0]
    assert "compiled" in seen(Unchecked, lambda: compile_it(backend="eager"))[0].what


def test_a_builtin_imported_under_another_name():
    builtin = build_sparse
    assert len(seen(InvalidSparse, lambda: build_sparse([[5]], [1.0], [2], check_invariants=False))) == 1
    assert build_sparse is builtin is torch.sparse_coo_tensor


def test_names_bound_under_the_hooks_outlive_them(monkeypatch):
    monkeypatch.setitem(sys.modules, "late", late := types.ModuleType("late"))
    events = []
    with Observer(events.append, in_script=True).installed():
        exec("from torch import sparse_coo_tensor as build", vars(late))
        build, run = torch.sparse_coo_tensor, torch.autograd.backward
    events.clear()

    def use():
        build([[5]], [1.0], [2], check_invariants=False)
        run(torch.tensor(3.0, requires_grad=True))

    use()
    assert (events, late.build) == ([], torch.sparse_coo_tensor)
    assert len(seen(Loss, use)) == 1


def test_a_replaced_function_keeps_its_signature_source_and_traceback():
    offset = 100

    def add(a, /, b=2, *rest, c, d=4, **others):
        return offset + a + b + sum(rest) + c + d + sum(others.values())

    owner, described = types.SimpleNamespace(add=add), (inspect.signature(add), inspect.getsource(add))
    with Patches() as patches:
        patches.wrap(owner, "add", lambda original, *args, **kwargs: -original(*args, **kwargs))
        assert (add(1, c=3), add(1, 1, 1, c=1, d=1, a=1)) == (-110, -106)
        assert (inspect.signature(add), inspect.getsource(add)) == described
        with pytest.raises(TypeError) as raised:
            add("1", c=3)
    assert [frame.name for frame in traceback.extract_tb(raised.tb)][1:] == ["<lambda>", "add"]
    assert add(1, c=3) == 110


def test_replacements_of_one_function_end_in_any_order():
    def word():
        return "a"

    owner, code, stacks = types.SimpleNamespace(word=word), word.__code__, {letter: Patches() for letter in "bcd"}
    for letter, stack in stacks.items():
        stack.wrap(owner, "word", lambda original, letter=letter: original() + letter)
    words = [word()]
    for letter in "cbd":
        stacks[letter].close()
        words.append(word())
    assert (words, word.__code__) == (["abcd", "abd", "ad", "a"], code)


def test_hooks_over_virtual_gpus_reach_the_same_function():
    compile_it, notes = torch.compile, {}
    with virtual_gpus(1, on_note=notes.__setitem__):
        assert "compiled" in seen(Unchecked, lambda: compile_it(nn.Identity()))[0].what
    assert "torch.compile" in notes


def test_the_hooks_patch_each_function_once(monkeypatch):
    decorate, targets = Patches.decorate, []

    def counting(patches, owner, name, decorator):
        targets.append((owner, name))
        decorate(patches, owner, name, decorator)

    monkeypatch.setattr(Patches, "decorate", counting)
    with Observer(lambda event: None).installed():
        assert (torch.autograd, "backward") in targets
    assert [each for each in targets if targets.count(each) > 1] == []


def test_a_module_is_patched_once_it_is_imported_and_only_while_the_patches_last(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    finders, patched = list(sys.meta_path), []
    for name in ("imported_inside", "imported_after"):
        (tmp_path / f"{name}.py").write_text("VALUE = __name__")
    with Patches() as patches:
        for name in ("imported_inside", "imported_after"):
            patches.after_import(name, lambda module: patched.append(module.VALUE))
        assert patched == []
        importlib.import_module("imported_inside")
        patches.after_import("imported_inside", lambda module: patched.append("at once"))
    importlib.import_module("imported_after")
    assert (patched, sys.meta_path) == (["imported_inside", "at once"], finders)
