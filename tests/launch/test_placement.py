import os
import socket
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_torch_data import LaunchError
from dask_torch_data._launch.placement import GPU, Worker, place
from dask_torch_data._shipped.launch.task import _find_uuids, identify_gpus


def worker(host, port, gpus="", threads=1, has_torch=True, job=""):
    """Workers with different ``job`` names have different GPUs, whatever they call them."""
    address = f"tcp://{host}:{port}"
    gpus = tuple(GPU(name, f"{host}-{job}-{name}") for name in gpus.split())
    return Worker(address, address, host, threads, "python", has_torch, gpus)


def gpu_of(slot):
    """The GPU that ``cuda:LOCAL_RANK`` means in this rank."""
    return slot.environment["CUDA_VISIBLE_DEVICES"].split(",")[int(slot.environment["LOCAL_RANK"])]


def values(slots, variable):
    return [slot.environment[variable] for slot in slots]


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=7), st.none() | st.integers(1, 20))
def test_ranks_are_numbered_as_torchrun_does_and_spread_evenly(hosts, world_size):
    workers = [worker(host, port) for port, host in enumerate(hosts)]
    slots = place(workers, world_size, None)
    assert len(slots) == (world_size or len(workers))
    used = [slot.worker.host for slot in slots]
    assert used == sorted(used)
    for rank, slot in enumerate(slots):
        expected = {
            "RANK": rank,
            "WORLD_SIZE": len(slots),
            "LOCAL_RANK": rank - used.index(slot.worker.host),
            "LOCAL_WORLD_SIZE": used.count(slot.worker.host),
            "GROUP_RANK": sorted(set(used)).index(slot.worker.host),
            "GROUP_WORLD_SIZE": len(set(used)),
        }
        assert {name: int(slot.environment[name]) for name in expected} == expected
        assert slot.backend == "gloo" and "CUDA_VISIBLE_DEVICES" not in slot.environment
    loads = [sum(slot.worker == each for slot in slots) for each in workers]
    assert max(loads) - min(loads) <= 1


def test_dask_cuda_workers_keep_their_own_gpus():
    rotations = ["2 0 1", "0 1 2", "1 2 0"]
    workers = [worker(host, port, gpus) for host in "ab" for port, gpus in enumerate(rotations)]
    slots = place(workers, None, None)
    assert [(slot.worker.host, gpu_of(slot)) for slot in slots] == [
        (host, gpu) for host in "ab" for gpu in "012"
    ]
    assert all(
        gpu_of(slot) == slot.worker.gpus[0].name and slot.backend == "nccl" for slot in slots
    )


@pytest.mark.parametrize(
    ("visible", "world_size", "expected"),
    [
        (["0 1 2 3"], 3, ["0", "1", "2"]),
        (["0 1", "0 1"], None, ["0", "1"]),
        (["10", "2"], None, ["2", "10"]),
        (["GPU-b", "GPU-a"], None, ["GPU-a", "GPU-b"]),
        (["", "5", ""], None, ["5"]),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own_worker(visible, world_size, expected):
    workers = [worker("a", port, gpus, has_torch=bool(gpus)) for port, gpus in enumerate(visible)]
    slots = place(workers, world_size, None)
    assert [gpu_of(slot) for slot in slots] == expected
    assert all(gpu_of(slot) in dict(slot.worker.gpus) for slot in slots)


def test_slurm_jobs_that_each_call_their_gpu_0_are_nodes_of_their_own():
    slots = place([worker("a", port, "0", job=port) for port in range(4)], None, None)
    assert values(slots, "GROUP_RANK") == values(slots, "RANK") == list("0123")
    assert values(slots, "CUDA_VISIBLE_DEVICES") == values(slots, "LOCAL_RANK") == list("0000")


def test_workers_that_share_a_hosts_numbers_stay_one_node():
    slots = place([worker("a", 1, "1"), worker("a", 2, "0")], None, None)
    assert values(slots, "CUDA_VISIBLE_DEVICES") == ["0,1", "0,1"]


def test_one_gpu_under_two_names_gets_one_rank():
    pair = worker("a", 1, "0"), replace(worker("b", 2), gpus=(GPU("3", "a--0"),))
    assert len(place(pair, None, None)) == 1


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 3), st.integers(1, 4)), min_size=1))
def test_by_default_every_rank_opens_a_gpu_of_its_own_job(jobs):
    workers = [
        worker(host, 10 * job + port, " ".join("012"[:gpus]), job=job)
        for job, (host, gpus, count) in enumerate(jobs)
        for port in range(count)
    ]
    slots = place(workers, None, None)
    assert len(slots) == min(len(workers), sum(gpus for _, gpus, _ in jobs))
    assert len({dict(slot.worker.gpus)[gpu_of(slot)] for slot in slots}) == len(slots)
    for slot in slots:
        visible = slot.environment["CUDA_VISIBLE_DEVICES"].split(",")
        assert len(set(visible) & dict(slot.worker.gpus).keys()) == len(visible)
    assert values(slots, "GROUP_RANK") == sorted(values(slots, "GROUP_RANK"), key=int)


def test_nccl_never_shares_a_gpu_but_gloo_may():
    workers = [worker("a", port, "0") for port in range(2)]
    with pytest.raises(LaunchError, match=r"2 ranks .* 1 GPUs. Pass world_size=1 or backend="):
        place(workers, 2, None)
    assert [len(place(workers, None, backend)) for backend in (None, "gloo")] == [1, 2]
    assert ["CUDA_VISIBLE_DEVICES" in s.environment for s in place(workers, 2, "gloo")] == [0, 0]
    assert gpu_of(place(workers, 1, "gloo")[0]) == "0"
    with pytest.raises(LaunchError, match=r"0 GPUs. Pass backend='gloo'"):
        place([worker("a", 1)], None, "cpu:gloo,cuda:nccl")


def test_ranks_share_their_workers_threads():
    assert [slot.threads for slot in place([worker("a", 1, threads=8)], 3, None)] == [2, 2, 2]
    assert [slot.threads for slot in place([worker("a", 1, threads=1)], 2, None)] == [1, 1]


@pytest.mark.parametrize(
    ("count", "visible", "names"),
    [(2, None, ("0", "1")), (2, "3, 1", ("3", "1")), (1, "2,-1,0", ("2",)), (0, "", ())],
)
def test_gpus_are_named_as_the_worker_sees_them(count, visible, names):
    uuids = ["a", "b"][:count]
    assert identify_gpus(uuids, visible) == list(zip(names, uuids, strict=True))


@pytest.mark.parametrize(
    ("uuids", "visible"), [(["00-00"], "1"), (["a", "a"], "0,1"), (["a"], "MIG-b")]
)
def test_a_gpu_with_no_uuid_of_its_own_is_known_by_host_and_name(uuids, visible):
    expected = [(name, f"{socket.gethostname()}/{name}") for name in visible.split(",")]
    assert identify_gpus(uuids, visible) == expected


def test_gpus_are_found_by_the_workers_torch_in_another_process(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.fspath(tmp_path))
    fake = tmp_path / "torch.py"
    fake.write_text(
        "from types import SimpleNamespace as Has\nprint('a banner')\n"
        "cuda = Has(device_count=lambda: 3, get_device_properties=lambda i: Has(uuid='abc'[i]))"
    )
    assert _find_uuids() == ["a", "b", "c"]
    fake.write_text("raise OSError('no libcuda')")
    with pytest.raises(RuntimeError, match=r"(?s)cannot count the GPUs.*no libcuda"):
        _find_uuids()
