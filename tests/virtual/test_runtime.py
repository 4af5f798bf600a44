import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import attention
from torch.utils.data import DataLoader

from rig.virtual import device_of, virtual_gpus


def mix():
    return torch.ones(2, device=0) + torch.ones(2, device=1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_autocast_casts_only_on_its_own_device_and_says_so(gpus):
    def dtypes():
        return [(torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).dtype for device in ("cuda", "cpu")]

    with torch.autocast("cpu"):
        assert dtypes() == [torch.float32, torch.bfloat16]
    assert not gpus
    with torch.cuda.amp.autocast():
        assert dtypes() == [torch.float16, torch.float32]
        assert (torch.is_autocast_enabled(), torch.is_autocast_enabled("cpu")) == (True, False)
        with torch.autocast("cuda", enabled=False):
            assert dtypes() == [torch.float32, torch.float32]
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            nn.BCELoss()(torch.ones(1).cuda(), torch.ones(1).cuda())
    with torch.autocast("cuda", torch.bfloat16):
        assert dtypes() == [torch.bfloat16, torch.float32]
    assert list(gpus) == ['autocast("cuda")']


def test_a_thread_subclass_is_checked_and_has_its_own_current_device(gpus):
    class Worker(threading.Thread):
        def run(self):
            self.device = torch.cuda.current_device()
            try:
                mix()
            except RuntimeError as error:
                self.error = str(error)

    worker = Worker()
    with torch.cuda.device(2):
        worker.start()
        worker.join()
        assert torch.cuda.current_device() == 2
    assert (worker.device, torch.cuda.current_device()) == (0, 0)
    assert "same device" in worker.error


@pytest.mark.parametrize("started_before", [False, True])
def test_a_pool_is_checked_while_the_emulation_lasts(started_before):
    with ThreadPoolExecutor(1) as pool:
        if started_before:
            pool.submit(int).result()
        with virtual_gpus(2):
            tensor = torch.ones(1).cuda()
            assert "same device" in str(pool.submit(mix).exception())
        assert pool.submit(lambda: tensor.is_cpu).result()


def test_an_older_thread_is_noted():
    done, notes = threading.Event(), {}
    thread = threading.Thread(target=done.wait, name="loader")
    thread.start()
    with virtual_gpus(1, on_note=notes.__setitem__):
        done.set()
    thread.join()
    assert "thread loader" in notes


def test_each_gpu_has_its_own_random_numbers(gpus):
    torch.manual_seed(1)
    on_cpu, first = torch.get_rng_state(), torch.rand(4, device=0).tolist()
    assert torch.rand(4, device=1).tolist() == first
    with torch.random.fork_rng(devices=[0]):
        second = torch.rand(4, device=0).tolist()
    assert torch.empty(4, device=0).uniform_().tolist() == second != first
    torch.cuda.manual_seed(1)
    assert (torch.rand(4, device=0).tolist(), torch.cuda.initial_seed()) == (first, 1)
    assert torch.equal(on_cpu, torch.get_rng_state())


def test_generators_belong_to_a_device_type(gpus):
    generator = torch.Generator(device="cuda").manual_seed(3)
    twin = copy.deepcopy(generator)
    assert torch.equal(torch.rand(2, device=0, generator=generator), torch.rand(2, device=0, generator=twin))
    assert isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator but found 'cuda'"):
        torch.randperm(2, generator=generator)
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator but found 'cpu'"):
        torch.ones(2, device=0).normal_(generator=torch.Generator())


def test_common_queries(gpus):
    assert (torch.cuda.is_available(), torch.accelerator.device_count()) == (True, 4)
    assert (torch.cuda.get_device_name(3), torch.cuda.get_device_capability()) == ("Virtual GPU", (8, 0))
    assert torch.cuda.is_bf16_supported()
    torch.cuda.synchronize("cuda:1")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
    with torch.cuda.nvtx.range("step"), torch.cuda.device_of(torch.ones(1, device=2)):
        assert torch.accelerator.current_device_index() == 2
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(4)


def test_streams_and_events(gpus):
    stream, start = torch.cuda.Stream(1), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.stream(stream):
        tensor = torch.ones(1).cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    tensor.record_stream(stream)
    assert (device_of(tensor), torch.cuda.current_device()) == ("cuda:1", 0)
    assert start.elapsed_time(stream.record_event()) >= 0
    assert "CUDA streams" in gpus


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_pinning_loader(gpus, workers):
    torch.ones(1).cuda()
    batches = list(DataLoader(torch.arange(4), 2, num_workers=workers, pin_memory=True))
    assert [(batch.tolist(), batch.is_pinned(), batch.is_cpu) for batch in batches] == [
        ([0, 1], True, True),
        ([2, 3], True, True),
    ]


@pytest.mark.slow
def test_a_forked_worker_cannot_use_a_gpu(gpus):
    torch.ones(1).cuda()
    loader = DataLoader([1], num_workers=1, collate_fn=lambda x: torch.tensor(x).cuda(), multiprocessing_context="fork")
    batches = iter(loader)
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        next(batches)
    batches._shutdown_workers()


def test_compiled_code_runs_eagerly_and_is_still_checked(gpus):
    model = torch.compile(nn.Linear(2, 2).cuda(1), mode="reduce-overhead", fullgraph=True)
    assert device_of(model(torch.ones(2, device=1))) == "cuda:1"
    assert "_orig_mod.weight" in model.state_dict()
    with pytest.raises(RuntimeError, match="same device"):
        model(torch.ones(2))
    assert "torch.compile" in gpus


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_lstm_trains_under_autocast(gpus, dtype):
    lstm = nn.LSTM(2, 2).cuda(1)
    with torch.autocast("cuda", dtype):
        lstm(torch.ones(3, 1, 2, device=1))[0].sum().backward()
    assert device_of(lstm.weight_hh_l0.grad) == "cuda:1"
    assert torch.backends.mkldnn.enabled


def test_attention_runs_whichever_kernel_is_asked_for(gpus):
    with attention.sdpa_kernel(attention.SDPBackend.EFFICIENT_ATTENTION):
        assert nn.functional.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 2).cuda()] * 3).sum() == 4
    assert "the choice of attention kernels" in gpus


def test_profilers_record_the_cpu_alone(gpus, capfd):
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx():
        torch.cuda.memory._record_memory_history()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        torch.ones(2).cuda().cos()
    assert "aten::cos" in profile.key_averages().table(sort_by="cuda_time_total", row_limit=-1)
    assert "Failed to record" not in capfd.readouterr().err
    assert "profiling" in gpus


def test_a_generators_state_is_a_seed_and_an_offset(gpus):
    generator = torch.Generator("cuda").manual_seed(5)
    first, state = torch.rand(3, device="cuda", generator=generator), generator.get_state()
    second = torch.rand(3, device="cuda", generator=generator)
    assert state.view(torch.int64).tolist() == [5, 4]
    assert not torch.equal(first, second)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(3, device="cuda"), second)
    assert torch.equal(torch.rand(3, device="cuda", generator=generator.set_offset(0)), first)
    assert not torch.equal(torch.rand(3, device="cuda", generator=generator.manual_seed(6)), first)
    with pytest.raises(RuntimeError, match="RNG state is wrong size"):
        torch.cuda.set_rng_state(torch.get_rng_state())
