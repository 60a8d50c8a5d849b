"""Each test here runs on the CPU with the suite, and on a GPU under `make gpu`."""

import os

import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        assert not os.environ.get("TESTS_WITH_GPUS"), "torch sees no GPU"
        pytest.skip("only `make gpu` uses a GPU")
    return torch.device(request.param)
