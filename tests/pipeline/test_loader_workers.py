import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import torch
from distributed import Client
from torch.utils.data import DataLoader, default_collate, get_worker_info

import dask_torch_data as dtd
from tests.support import local_cluster, run_python
from tests.support.pairs import X, Y, rows_of

ROW_BYTES = X[0].nbytes + 8


def with_stats(rows):
    info = get_worker_info()
    members = getattr(info.dataset, "datasets", [info.dataset])
    return default_collate(rows), info.id, [member.stats() for member in members]


def epoch_of(loader):
    """Return the rows' numbers, and what the loader workers have requested and fetched so far."""
    batches, latest = [], {}
    for batch, worker, stats in loader:
        latest[worker] = stats
        batches.append(batch)
    stats = [one for each in latest.values() for one in each]
    return rows_of(batches), sum(s.requests for s in stats), sum(s.bytes_fetched for s in stats)


@pytest.mark.parametrize(
    ("method", "workers", "persistent"),
    [
        ("fork", 1, False),
        ("fork", 1, True),
        ("fork", 3, False),
        ("fork", 2, True),
        pytest.param("spawn", 1, False, marks=pytest.mark.slow),
        pytest.param("spawn", 2, True, marks=pytest.mark.slow),
        pytest.param("forkserver", 2, False, marks=pytest.mark.slow),
        ("forkserver", 1, True),
    ],
)
def test_loader_workers_read_ahead_and_nothing_is_fetched_twice(
    dataset, method, workers, persistent
):
    assert rows_of([dataset[:3]])  # so the parent has open connections
    before = dataset.stats()
    sampler = dtd.DaskDistributedSampler(dataset)
    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    loader = DataLoader(
        dataset, 12, sampler=sampler, num_workers=workers, collate_fn=with_stats, **options
    )
    for epoch in range(2):
        sampler.set_epoch(epoch)
        rows, requests, fetched = epoch_of(loader)
        epochs = epoch + 1 if persistent else 1
        assert rows == sampler.generate_indices().tolist()
        assert requests < epochs * len(loader) / 4
        assert fetched < 1.1 * epochs * len(rows) * ROW_BYTES
    assert dataset.stats() == before
    assert rows_of([dataset[:3]]) == [0, 1, 2]


def test_workers_of_a_concatenation_fetch_nothing_twice(dataset):
    whole = dataset.subset(slice(1000)) + dataset.subset(slice(1000, None))
    sampler = dtd.DaskDistributedSampler(whole)
    loader = DataLoader(whole, 200, sampler=sampler, num_workers=2, collate_fn=with_stats)
    rows, _, fetched = epoch_of(loader)
    assert rows == sampler.generate_indices().tolist()
    assert fetched < 1.1 * len(rows) * ROW_BYTES


def test_batches_in_any_order(dataset):
    sampler = dtd.DaskDistributedSampler(dataset)
    rows = rows_of(DataLoader(dataset, 50, sampler=sampler, num_workers=2, in_order=False))
    assert sorted(rows) == Y.tolist()


def test_a_short_last_batch_is_dropped(dataset):
    sampler = dtd.DaskDistributedSampler(dataset)
    rows = rows_of(DataLoader(dataset, 300, sampler=sampler, num_workers=2, drop_last=True))
    assert rows == sampler.generate_indices()[:3900].tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_every_tensor_of_a_batch_is_pinned(dataset, monkeypatch, workers):
    """Torch pins nothing unless there is an accelerator, so this one is made up."""

    def pin_memory(tensor, *device):
        pinned.append(tensor.clone())
        return pinned[-1]

    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    sampler = dtd.DaskDistributedSampler(dataset)
    batches = list(DataLoader(dataset, 50, sampler=sampler, num_workers=workers, pin_memory=True))
    assert rows_of(batches) == sampler.generate_indices().tolist()
    assert {id(tensor) for batch in batches for tensor in batch} == set(map(id, pinned))


def test_persistent_workers_after_an_epoch_left_early(dataset):
    sampler = dtd.DaskDistributedSampler(dataset)
    loader = DataLoader(dataset, 20, sampler=sampler, num_workers=2, persistent_workers=True)
    for step, _ in enumerate(loader):
        if step == 30:
            break
    sampler.set_epoch(1)
    assert rows_of(loader) == sampler.generate_indices().tolist()


@pytest.mark.parametrize("is_even", [True, False])
def test_workers_that_cannot_tell_their_turns_warn(is_even):
    code = f"""
import numpy as np, dask_torch_data as dtd
from torch.utils.data import DataLoader
dataset = dtd.DaskDataset(np.arange(4000))
cuts = np.arange(40, 4000, 40) + {not is_even} * np.random.default_rng(0).integers(0, 30, 99)
batches = [one.tolist() for one in np.split(np.arange(4000)[::-1], cuts)]
sampler = dtd.PrefetchSampler(batches, dataset)
list(DataLoader(dataset, batch_sampler=sampler, num_workers=2, multiprocessing_context="fork"))
"""
    assert run_python("-c", code).stderr.count("batches of varying size") == (not is_even)


def test_workers_forked_while_the_parent_is_reading(dataset):
    with dask.config.set({"torch-data.read-ahead": 500 * ROW_BYTES}):
        sampler = dtd.DaskDistributedSampler(dataset)
        mine = iter(DataLoader(dataset, 10, sampler=sampler))
        first = rows_of([next(mine)])
        assert rows_of(DataLoader(dataset, 500, num_workers=2)) == Y.tolist()
        assert first + rows_of(mine) == sampler.generate_indices().tolist()


def test_large_batches_reach_a_forked_worker(client):
    x = da.arange(48, dtype="uint8", chunks=24)[:, None] + da.zeros(2**20, dtype="uint8")
    dataset = dtd.DaskDataset(x)
    assert dataset[:][0].shape == (48, 2**20)
    firsts = [batch[:, -1].tolist() for (batch,) in DataLoader(dataset, 24, num_workers=1)]
    assert firsts == [list(range(24)), list(range(24, 48))]


def test_a_dataset_with_no_cluster_has_loader_workers_too():
    dataset = dtd.DaskDataset(da.from_array(X, 300), Y)
    sampler = dtd.DaskDistributedSampler(dataset)
    loader = DataLoader(dataset, 64, sampler=sampler, num_workers=2)
    assert rows_of(loader) == sampler.generate_indices().tolist()


def test_a_cluster_in_this_process_refuses_loader_workers_at_once():
    with local_cluster(processes=False) as cluster, Client(cluster):
        dataset = dtd.DaskDataset(da.from_array(X, 500), da.from_array(Y, 500))
        sampler = dtd.DaskDistributedSampler(dataset)
        for x, _ in DataLoader(dataset, 64, sampler=sampler):
            x.zero_()
        assert rows_of([dataset[:]]) == Y.tolist()
        with pytest.raises(dtd.DataUnavailableError, match=r"num_workers=0.*processes=True"):
            next(iter(DataLoader(dataset, 64, num_workers=1)))


@pytest.mark.slow
def test_a_dataset_pickles_small_and_works_elsewhere(client, tmp_path):
    x = np.arange(2_000_000).reshape(-1, 100)
    dataset = dtd.DaskDataset(da.from_array(x, (2000, 100))).subset(slice(5, None))
    dtd.DaskDistributedSampler(dataset)
    dataset.prefetch(range(1000))
    (tmp_path / "dataset").write_bytes(pickled := pickle.dumps(dataset))
    assert len(pickled) < 5000

    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[2][0][0])"
    done = run_python("-c", code, tmp_path / "dataset")
    assert (done.stdout, done.stderr) == ("700\n", "")

    def total(dataset):
        return sum(int(batch.sum()) for (batch,) in torch.utils.data.DataLoader(dataset, 5000))

    assert client.submit(total, dataset).result(60) == x[5:].sum()


def test_tensors_of_any_kind_reach_the_parent_as_they_left_the_loader_worker():
    def kinds(batch):
        x = torch.from_numpy(batch[0])
        return {
            "small": (x, x.bool(), x.to(torch.int8)[:, :3], x[:, :0], x.to(torch.complex64)),
            "foreign": (x.bfloat16(), x.to_sparse(), x.T.contiguous().T),
            "large": x.repeat(1, 2000),
            "text": ["row"] * len(x),
        }

    dataset = dtd.DaskDataset(X[:101], batch_transform=kinds)
    loaders = [DataLoader(dataset, 50, num_workers=count) for count in (0, 1)]
    for here, there in zip(*loaders, strict=True):
        assert here.pop("text") == there.pop("text")
        torch.testing.assert_close(there, here, rtol=0, atol=0)
        assert all(one.numpy().flags.writeable for one in there["small"])
