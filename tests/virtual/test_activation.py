import importlib
import inspect
import sys
import threading
import types

import pytest
import torch
from torch.cuda import FloatTensor as EarlyFloatTensor
from torch.cuda import device_count as early_device_count

from rig import devices
from rig.patching import Patches
from rig.virtual import NotEmulated, UnsupportedTorch, device_of, is_active, probes, self_test, suspended, virtual_gpus


def snapshot():
    """Every function and class that torch and the threading modules name, with the code behind it."""
    owners = [
        module
        for name, module in sys.modules.items()
        if name.startswith(("torch", "threading", "concurrent", "multiprocessing")) and type(module) is types.ModuleType
    ]
    owners += {id(v): v for module in owners for v in vars(module).values() if issubclass(type(v), type)}.values()
    state = {
        (id(owner), name): (id(value), id(value.__code__), value.__kwdefaults__, "__wrapped__" in vars(value))
        if type(value) is types.FunctionType
        else id(value)
        for owner in owners
        for name, value in vars(owner).items()
        if callable(value)
    }
    return state | {
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "serialization": list(torch.serialization._package_registry),
        "default device": torch.get_default_device(),
        "generators": torch.cuda.default_generators,
        "stance": torch._dynamo.eval_frame._stance,
        "threads": threading.enumerate(),
    }


def work_then_fail():
    with virtual_gpus(3):
        torch.cuda.set_device(2)
        torch.set_default_device("cuda")
        torch.nn.DataParallel(torch.nn.Linear(2, 2).cuda(0))(torch.ones(3, 2)).sum().backward()
        raise KeyError


def test_an_exception_leaves_torch_as_it_was():
    with pytest.raises(KeyError):
        work_then_fail()  # lets torch import what it imports late
    before = snapshot()
    with pytest.raises(KeyError):
        work_then_fail()
    assert snapshot() == before
    assert not is_active()


def test_a_second_entry_starts_afresh():
    with virtual_gpus(4):
        torch.cuda.set_device(3)
        old = torch.ones(2).cuda()
    assert device_of(old) == "cpu"
    with virtual_gpus(2):
        assert (is_active(), torch.cuda.device_count(), torch.cuda.current_device()) == (True, 2, 0)
        assert old.is_cpu
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            old.cuda(2)


def test_nesting_is_refused_and_harms_nothing(gpus):
    with pytest.raises(RuntimeError, match="cannot be nested"), virtual_gpus(2):
        pass
    assert torch.ones(1, device=3).device.index == 3


@pytest.mark.parametrize("count", [0, -1, 128, 2.0, "2", True, None])
def test_a_bad_count_is_refused(count):
    with pytest.raises((TypeError, ValueError), match="number of virtual GPUs"), virtual_gpus(count):
        pass


def test_names_imported_before_and_during_follow_the_emulation():
    real = early_device_count()
    with virtual_gpus(5):
        from torch.cuda import device_count

        assert early_device_count() == 5
        assert EarlyFloatTensor([1]).is_cuda
        assert list(inspect.signature(torch.cuda.set_device).parameters) == ["device"]
    assert device_count() == real
    assert EarlyFloatTensor is torch.cuda.FloatTensor


def test_a_note_is_given_once_and_is_a_warning_by_default():
    notes = []
    with virtual_gpus(1, on_note=lambda what, reason: notes.append(what)):
        assert torch.cuda.memory_allocated() == torch.cuda.max_memory_allocated() == 0
    assert notes == ["GPU memory"]
    with virtual_gpus(1), pytest.warns(UserWarning, match="GPU memory"):
        torch.cuda.memory_allocated()


def test_they_can_start_from_a_hook_at_the_end_of_torch_s_import(monkeypatch):
    self_test.cache_clear()
    monkeypatch.setattr(torch.__spec__, "_initializing", True, raising=False)
    with importlib._bootstrap._ModuleLockManager("torch"), virtual_gpus(2):
        assert device_of(torch.ones(1, device=1)) == "cuda:1"


def test_the_self_test_draws_no_random_number():
    self_test.cache_clear()
    before = torch.get_rng_state()
    self_test()
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("sabotage", "named"),
    [
        (lambda patch: patch.delattr(torch.cuda, "_exchange_device"), "_exchange_device"),
        (lambda patch: patch.setitem(probes.PROBES, "pigs fly", lambda: False), "pigs fly"),
    ],
)
def test_an_unsupported_torch_is_named(monkeypatch, sabotage, named):
    self_test.cache_clear()
    sabotage(monkeypatch)
    with pytest.raises(UnsupportedTorch, match=named) as caught, virtual_gpus(2):
        pass
    assert torch.__version__ in str(caught.value)
    assert not is_active()


def test_suspended_reads_plain_tensors_and_changes_no_tag(gpus):
    tensor = torch.arange(4.0, device="cuda:2")
    with torch.device("cuda:1"), suspended():
        with suspended():
            assert tensor.index_select(0, torch.tensor([1])).numpy() == [1]
        assert (tensor.device.type, device_of(tensor)) == ("cpu", "cuda:2")
        assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
    assert str(tensor.device) == "cuda:2"
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(4)


def test_suspended_is_local_to_its_thread(gpus):
    seen = []
    with suspended():
        thread = threading.Thread(target=lambda: seen.append(torch.ones(1).cuda(1).device.index))
        thread.start()
        thread.join()
    assert seen == [1]


def test_suspended_and_device_of_work_when_inactive():
    with suspended():
        assert device_of(torch.ones(1, device="meta")) == "meta"


def test_the_current_devices_follow_the_emulation():
    with virtual_gpus(2):
        tensor = torch.ones(2, device="cuda:1")
        with devices.current.suspended():
            copy = devices.current.place_like(tensor.clone(), tensor)
            assert (devices.current.emulated, devices.current.device_of(copy)) == (True, "cuda:1")
    assert (devices.current.emulated, devices.current.device_of(copy)) == (False, "cpu")


def test_a_property_laid_over_data_runs_once(gpus, monkeypatch):
    descriptor, writes = vars(torch._C.TensorBase)["data"], []

    def write(tensor, value):
        writes.append(device_of(value))
        descriptor.__set__(tensor, value)

    monkeypatch.setattr(torch.Tensor, "data", property(descriptor.__get__, write), raising=False)
    layer = torch.nn.Linear(2, 2, bias=False).cuda(1)
    assert writes == ["cuda:1"]
    assert str(layer.weight.data.device) == "cuda:1"


def test_what_needs_the_driver_is_not_emulated(gpus):
    for call in (
        torch.cuda.CUDAGraph,
        torch.cuda.cudart,
        lambda: torch.set_default_tensor_type(torch.cuda.FloatTensor),
    ):
        with pytest.raises(NotEmulated):
            call()


def test_every_replacement_accepts_the_parameters_of_torch_s_function(monkeypatch):
    replace, checked = Patches.replace, []

    def checking(patches, owner, name, function):
        if inspect.isfunction(original := getattr(owner, name)):
            parameters = inspect.signature(original, follow_wrapped=False).parameters.values()
            positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
            keywords = {each.name: None for each in parameters if each.kind == each.KEYWORD_ONLY}
            inspect.signature(function).bind(*positional, **keywords)
            checked.append(name)
        replace(patches, owner, name, function)

    monkeypatch.setattr(Patches, "replace", checking)
    with virtual_gpus(1):
        assert "current_stream" in checked
