"""Each test here runs twice with one body: on virtual GPUs, and, marked `gpu`, on real ones."""

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a real GPU")  # before any rank is started


@pytest.fixture(params=["virtual", pytest.param("cuda", marks=pytest.mark.gpu)])
def kind(request):
    return request.param


@pytest.fixture
def need(kind, virtual_gpus):
    """`need(n)` gives the test n GPUs, or skips it."""

    def need(count):
        if kind == "virtual":
            virtual_gpus(count)
        elif torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} real GPU(s)")

    return need


@pytest.fixture
def one_gpu(need):
    need(1)


@pytest.fixture
def two_gpus(need):
    need(2)
