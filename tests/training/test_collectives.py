"""`reduce_dict` and `average_parameters`. Each ``check_*`` function runs on three real ranks."""

import contextlib
import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode

from dask_torch_data.training import average_parameters, partition, reduce_dict
from tests.support.companions import checks_of, outcomes_on_ranks, run_checks


def check_mean_and_sum_in_any_key_order(rank, ranks):
    items = [("a", rank), ("b", torch.tensor([1.0, rank])), (3, np.float32(10 * rank))]
    values = dict(items[rank:] + items[:rank])
    mean, total = reduce_dict(values), reduce_dict(values, average=False)
    assert list(mean) == list(values)
    assert (mean["a"], mean["b"].tolist(), mean[3]) == (1.0, [1.0, 1.0], 10.0)
    assert (total["a"], total["b"].tolist(), total[3]) == (3, [3.0, 3.0], 30.0)
    assert (type(total["a"]), total["b"].dtype, type(total[3])) == (int, torch.float32, np.float32)
    assert reduce_dict({}) == {}


def check_weighted_mean(rank, ranks):
    loss, weight = [(2.0, 1), (6.0, 3), (float("nan"), 0)][rank]
    assert reduce_dict({"loss": loss}, weight=weight) == {"loss": 5.0}
    assert reduce_dict({"hits": torch.tensor(rank == 0)})["hits"].item() == pytest.approx(1 / 3)
    with pytest.raises(ValueError, match="all weights are 0"):
        reduce_dict({"loss": 1.0}, weight=0)


def check_values_share_one_collective(rank, ranks):
    values = {"a": 1, "b": 0.5, "c": torch.ones(3, dtype=torch.bfloat16), "d": np.ones((2, 2), int)}
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        total = reduce_dict(values, average=False)
    assert all_reduce.call_count == 1
    assert (total["c"].tolist(), total["d"].tolist()) == ([3, 3, 3], [[3, 3], [3, 3]])


def check_large_integers_stay_exact(rank, ranks):
    big = 2**61 + 1
    values = {"int": 2**63 - 1, "tensor": torch.tensor([big + rank, -big]), "float": 0.5}
    total = reduce_dict({**values, "byte": torch.tensor(200, dtype=torch.uint8)}, average=False)
    assert total["int"] == 3 * (2**63 - 1)
    assert total["tensor"].tolist() == [3 * big + 3, -3 * big]
    assert (total["float"], total["byte"].item()) == (1.5, 600)


def check_an_int_on_one_rank_adds_to_floats_on_others(rank, ranks):
    assert reduce_dict({"loss": 0.25 if rank else 1}, average=False) == {"loss": 1.5}


def check_only_the_destination_gets_the_result(rank, ranks):
    assert reduce_dict({"a": rank}, dst=2) == ({"a": 1.0} if rank == 2 else None)
    with pytest.raises(ValueError, match="dst must be one of"):
        reduce_dict({"a": rank}, dst=3)


def check_inputs_and_their_graph_are_left_alone(rank, ranks):
    leaf = torch.tensor(float(rank), dtype=torch.float64, requires_grad=True)
    loss = leaf.exp()  # its backward needs its own value
    mean = reduce_dict({"loss": loss}, weight=2)["loss"]
    assert not mean.requires_grad
    loss.backward()
    assert loss.item() == leaf.grad.item() == pytest.approx(np.exp(rank))


def check_every_rank_raises_if_one_differs(rank, ranks):
    odd = rank == 1
    with pytest.raises(ValueError, match="'lost'"):
        reduce_dict({"lost" if odd else "loss": 1.0})
    with pytest.raises(ValueError, match="'loss'"):
        reduce_dict({} if odd else {"loss": 1.0})
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        reduce_dict({"loss": torch.ones(2 if odd else 1)})
    with pytest.raises(ValueError, match="average=True"):
        reduce_dict({"loss": 1.0}, average=odd)
    with pytest.raises(TypeError if odd else ValueError, match="'loss' is 'high'"):
        reduce_dict({"loss": "high" if odd else 1.0})
    with pytest.raises(ValueError, match="weight is out of range"):
        reduce_dict({"loss": 1.0}, weight=-1 if odd else 1)
    assert reduce_dict({"loss": rank}) == {"loss": 1.0}


def check_a_subgroup(rank, ranks):
    group, layer = dist.new_group([1, 2]), filled(nn.Linear(1, 1), rank)
    if rank == 0:
        with pytest.raises(ValueError, match="not one of them"):
            reduce_dict({"a": rank}, group=group)
        return
    assert reduce_dict({"a": rank}, group=group, dst=2) == ({"a": 1.5} if rank == 2 else None)
    average_parameters(layer, group=group)
    assert layer.weight.item() == 1.5


def filled(module, value):
    for tensor in module.state_dict().values():
        tensor.fill_(value)
    return module


def check_parameters_and_buffers_get_the_weighted_mean(rank, ranks):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2, dtype=torch.cfloat))
    filled(model, [2, 6, 99][rank])
    if rank == 2:
        model[0].bias.data.fill_(torch.nan)
    model.register_buffer("constant", torch.tensor(2**62 + 1), persistent=False)
    weight = model[0].weight
    average_parameters(model, weight=[1, 3, 0][rank])
    assert all((tensor == 5).all() for tensor in model.state_dict().values())
    assert model.constant.item() == 2**62 + 1
    assert model[0].weight is weight


def check_a_model_larger_than_a_bucket(rank, ranks):
    model = filled(nn.Sequential(*(nn.Linear(3, 3) for _ in range(4))), rank)
    with mock.patch("dask_torch_data.training._collectives._BUCKET_VALUES", 20):
        average_parameters(model)
    assert all((tensor == 1).all() for tensor in model.parameters())


def check_different_models_are_refused_unchanged(rank, ranks):
    layer = filled(nn.Linear(*((2, 3) if rank else (3, 2)), bias=False), rank)
    with pytest.raises(ValueError, match=r"'weight': torch.float32 \(2, 3\)"):
        average_parameters(layer)
    assert (layer.weight == rank).all()


def check_local_steps_and_an_average_equal_one_central_step(rank, ranks):
    def step(model, rows):
        nn.functional.cross_entropy(model(data[rows]), labels[rows]).backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()

    torch.manual_seed(0)
    data, labels = torch.randn(90, 5), torch.randint(4, (90,))
    local = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4))
    central = copy.deepcopy(local)
    parts = partition(labels, ranks, scheme="dirichlet")
    assert len({len(part) for part in parts}) > 1

    step(central, slice(None))
    step(local, parts[rank])
    assert not torch.allclose(local[2].bias, central[2].bias, atol=1e-3)
    average_parameters(local, weight=len(parts[rank]))
    torch.testing.assert_close(local.state_dict(), central.state_dict(), atol=1e-6, rtol=0)


class PretendGPU(TorchFunctionMode):
    """Has ``tensors`` claim to be on ``device``. Notes each GPU asked for, and uses the CPU."""

    def __init__(self, device, tensors):
        super().__init__()
        self.device, self.ids, self.asked = device, set(map(id, tensors)), set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.device.__get__ and id(args[0]) in self.ids:
            return self.device
        kwargs = {name: self.on_cpu(value) for name, value in (kwargs or {}).items()}
        return function(*map(self.on_cpu, args), **kwargs)

    def on_cpu(self, value):
        if isinstance(value, torch.device) and value.type == "cuda":
            self.asked.add(value)
            return torch.device("cpu")
        return value


@contextlib.contextmanager
def with_nccl_only_on(device, *tensors):
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(dist, "all_gather_object", side_effect=AssertionError("uses GPU 0")),
        PretendGPU(device, tensors) as mode,
    ):
        yield
    assert mode.asked == {device}


def check_nccl_uses_the_gpu_of_the_values(rank, ranks):
    own, loss = torch.device("cuda", rank), torch.tensor(float(rank))
    with with_nccl_only_on(own, loss):
        assert reduce_dict({"a": torch.ones(1), "b": 2, "loss": loss})["loss"] == 1
    with with_nccl_only_on(own, loss), pytest.raises(ValueError, match="'lost'"):
        reduce_dict({"loss" if rank else "lost": loss})
    with with_nccl_only_on(own, loss), pytest.raises(ValueError, match="weight"):
        reduce_dict({"loss": loss}, weight=rank - 1)
    with with_nccl_only_on(torch.device("cuda")):  # the current one
        assert reduce_dict({"loss": rank}) == {"loss": 1}


def check_nccl_uses_the_gpu_that_the_group_is_bound_to(rank, ranks):
    own = torch.device("cuda", rank)
    with mock.patch.object(dist.ProcessGroup, "bound_device_id", own), with_nccl_only_on(own):
        assert reduce_dict({"loss": rank}) == {"loss": 1}


def check_nccl_uses_the_gpu_of_the_module(rank, ranks):
    layer = filled(nn.BatchNorm1d(2), rank)
    with with_nccl_only_on(torch.device("cuda", rank), *layer.parameters(), *layer.buffers()):
        average_parameters(layer)
    assert layer.weight.tolist() == pytest.approx([1, 1])


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return outcomes_on_ranks(__file__, tmp_path_factory.mktemp("ranks"), ranks=3)


@pytest.mark.slow
@pytest.mark.parametrize("check", checks_of(globals()))
def test_on_three_ranks(outcomes, check):
    for outcome in outcomes(check):
        assert outcome == "passed", outcome


def test_without_a_process_group_the_values_come_back():
    values = {"loss": torch.tensor(2.0, requires_grad=True), "count": 2**62 + 1}
    result = reduce_dict(values, weight=3, dst=0)
    assert result == values
    result["loss"] += 1
    assert values["loss"].item() == 2


def test_without_a_process_group_a_module_keeps_its_values():
    layer = filled(nn.Linear(1, 1), 3)
    average_parameters(layer, weight=7)
    assert layer.weight.item() == 3


def test_wrong_types_are_refused():
    with pytest.raises(TypeError, match="mapping"):
        reduce_dict([1.0])
    with pytest.raises(TypeError, match="'z'"):
        reduce_dict({"z": torch.tensor(1j)})
    with pytest.raises(TypeError, match="model itself"):
        average_parameters(nn.Linear(1, 1).state_dict())


if __name__ == "__main__":
    run_checks(globals())
