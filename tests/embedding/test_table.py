import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from distributed import Client, Security
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

import dask_torch_data as dtd
from dask_torch_data.embedding import ShardedTable, _layout
from tests.support import local_cluster, run_python, wait_until
from tests.support.companions import weights


def shards_alive(client):
    return sum(client.run(lambda dask_worker: len(dask_worker.state.actors)).values())


def test_the_test_cluster_has_neither_torch_nor_the_package(client):
    for run in (client.run, client.run_on_scheduler):
        for module in ("torch", "dask_torch_data"):
            with pytest.raises(ModuleNotFoundError):
                run(exec, f"import {module}")


def test_a_table_needs_no_torch():
    code = (
        "import sys, dask_torch_data as d; d.embedding.ShardedTable; print('torch' in sys.modules)"
    )
    assert run_python("-c", code).stdout == "False\n"


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_ids_of_any_shape_are_pulled_and_pushed_as_in_torch(client, optimizer):
    table = ShardedTable.create("t", 11, 2, shards=3, optimizer=optimizer, lr=0.1)
    reference = torch.tensor(weights(table), requires_grad=True)
    stepper = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}[optimizer]([reference], 0.1)
    shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)

    @settings(max_examples=30, phases=[Phase.generate])  # each example changes the table
    @given(ids=arrays.arrays(np.int64, shapes, elements=st.integers(0, 10)), seed=st.integers(0, 9))
    def step(ids, seed):
        rows = reference[torch.from_numpy(ids)]
        assert_allclose(table.pull(ids), rows.detach().numpy(), atol=1e-5, strict=True)
        gradients = np.random.default_rng(seed).standard_normal(rows.shape, np.float32)
        table.push(ids, gradients)
        stepper.zero_grad()
        rows.backward(torch.from_numpy(gradients))
        stepper.step()
        assert_allclose(weights(table), reference.detach(), atol=1e-5)

    step()


def test_tensors_lists_and_ownership(client):
    table = ShardedTable.create("t", 4, 1, init="zeros", lr=1)
    gradients = torch.tensor([[1.0], [2.0], [4.0]], dtype=torch.bfloat16, requires_grad=True)
    table.push(torch.tensor([3, 0, 3]), gradients)
    table.push([], [])
    assert gradients.tolist() == [[1], [2], [4]]
    torch.testing.assert_close(table.pull(torch.tensor([3, 0])), torch.tensor([[-5.0], [-2.0]]))
    table.pull([3])[:] = 9
    assert table.pull(3).tolist() == [-5]
    assert table.pull([]).shape == (0, 1)


def test_bad_input_changes_no_shard(client):
    table = ShardedTable.create("t", 10, 2, optimizer="adagrad")
    before, good = weights(table), [1.0, 1.0]
    for ids, gradients, error, message in [
        ([0, 10], [good, good], IndexError, "between 0 and 9, but one is 10"),
        ([-1, 9], [good, good], IndexError, "one is -1"),
        ([0.0, 9.0], [good, good], TypeError, "integers"),
        ([True, False], [good, good], TypeError, "integers"),
        ([0, 9], [good], ValueError, r"\(2, 2\)"),
        ([0, 9], good * 2, ValueError, r"\(2, 2\)"),
        ([0, 9], [good, [1j, 1]], TypeError, "real"),
        ([0, 9], [good, [1, np.nan]], ValueError, "id 9 has nan"),
        ([0, 9], [good, [1, 1e300]], ValueError, "id 9 has inf"),
        ([0, 9, 9], [good, [3e38, 0], [3e38, 0]], ValueError, "id 9 has inf"),
    ]:
        with pytest.raises(error, match=message):
            table.push(ids, gradients)
    with pytest.raises(IndexError):
        table.pull([10])
    assert_array_equal(weights(table), before)


def test_initial_values_depend_on_the_seed_and_not_on_the_shards(client, monkeypatch):
    first = weights(ShardedTable.create("one", 50_000, 3, shards=1, seed=2**70))
    monkeypatch.setattr(_layout, "PIECE_BYTES", 100_000)
    assert_array_equal(weights(ShardedTable.create("many", 50_000, 3, shards=3, seed=2**70)), first)
    assert (weights(ShardedTable.create("other", 50_000, 3)) != first).mean() > 0.99
    assert (first.mean(), first.std()) == pytest.approx((0, 1), abs=0.02)
    assert len(np.unique(first, axis=0)) == len(first)


def test_threads_lose_no_update(client):
    table = ShardedTable.create("t", 50, 2, init="zeros", lr=1)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: table.push(np.arange(50), -np.ones((50, 2))), range(40)))
    assert (weights(table) == 40).all()


@pytest.mark.parametrize(("rows", "shards"), [(25, 2), (2, 3)])
def test_to_dask_array_reads_the_weights_when_computed(client, monkeypatch, rows, shards):
    monkeypatch.setattr(_layout, "PIECE_BYTES", 100)
    table = ShardedTable.create("t", rows, 3, shards=shards, optimizer="adagrad")
    array = table.to_dask_array()
    assert_array_equal(array.compute(), weights(table), strict=True)
    table.push([1], [[1, 2, 3]])
    assert_array_equal(array.compute(scheduler="sync"), weights(table))


def test_shards_spread_over_the_workers(client):
    table = ShardedTable.create("t", 10, 2)
    assert (table.name, table.shape, table.shards) == ("t", (10, 2), 2)
    assert len(set(table._entry.workers)) == 2


def test_a_table_outlives_its_client_and_its_handle_pickles(client):
    with Client(client.scheduler.address, set_as_default=False) as other:
        table = ShardedTable.create("t", 4, 1, init="zeros", lr=1, client=other)
        table.push([2], [[-1]])
    for handle in (table, ShardedTable.open("t"), pickle.loads(pickle.dumps(table))):
        assert handle.pull([2]).item() == 1


def test_a_forked_loader_worker_can_pull(client):
    table = ShardedTable.create("t", 4, 2)
    expected = weights(table)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    [rows] = torch.utils.data.DataLoader(range(4), 4, collate_fn=table.pull, **options)
    assert_array_equal(rows, expected)
    assert_array_equal(weights(table), expected)


@pytest.mark.slow
def test_a_handle_in_a_task_uses_its_workers_certificate():
    def step(table):
        table.push([1], [[-1]])
        return table.pull([0, 1]).tolist()

    with (
        local_cluster(1, security=Security.temporary(), protocol="tls") as cluster,
        Client(cluster) as client,
    ):
        table = ShardedTable.create("t", 2, 1, init="zeros", lr=1)
        assert client.submit(step, table).result(60) == [[0], [1]]


def test_a_client_need_not_be_the_default(bare_cluster):
    with Client(bare_cluster.scheduler_address, set_as_default=False) as client:
        table = ShardedTable.create("t", 4, 1, init="zeros", client=client)
        assert table.pull([1]).item() == 0
        table.drop()


def test_names_are_unique(client):
    with pytest.raises(dtd.NameNotFoundError, match="no tables"):
        ShardedTable.open("items")
    ShardedTable.create("items", 4, 1)
    with pytest.raises(dtd.NameExistsError, match="overwrite=True"):
        ShardedTable.create("items", 4, 1)
    with pytest.raises(dtd.NameNotFoundError, match=r"\['items'\]"):
        ShardedTable.open("item")


def test_of_racing_creators_exactly_one_wins(client):
    with ThreadPoolExecutor(3) as threads:
        attempts = [threads.submit(ShardedTable.create, "t", 4, 1, seed=seed) for seed in range(3)]
    [winner] = [a.result() for a in attempts if not isinstance(a.exception(), dtd.NameExistsError)]
    assert_array_equal(weights(ShardedTable.open("t")), weights(winner))
    wait_until(lambda: shards_alive(client) == 2)


def test_tables_and_published_data_have_separate_names(client):
    table = ShardedTable.create("t", 4, 1, init="zeros")
    assert dtd.list_published() == []
    dtd.publish("t", np.arange(3))
    assert dtd.list_published() == ["t"]
    dtd.unpublish("t")
    assert table.pull([0]).item() == 0


def test_an_old_handle_cannot_fork_a_replaced_table(client):
    old = ShardedTable.create("t", 4, 1)
    new = ShardedTable.create("t", 4, 1, init="zeros", overwrite=True)
    with pytest.raises(dtd.NameNotFoundError, match="replaced"):
        old.push([0], [[1]])
    old.drop()
    assert not weights(new).any()


def test_drop_frees_the_shards_and_the_name(client):
    table = ShardedTable.create("t", 4, 1)
    other = ShardedTable.open("t")
    table.drop()
    table.drop()
    with pytest.raises(dtd.NameNotFoundError, match="dropped"):
        other.pull([0])
    wait_until(lambda: shards_alive(client) == 0)
    with pytest.raises(dtd.NameNotFoundError, match="dropped"):
        other.push([0], [[1]])
    assert ShardedTable.create("t", 5, 1).shape == (5, 1)


def test_calls_can_go_through_the_scheduler(client, tmp_path):
    with Client(client.scheduler.address, direct_to_workers=False) as distant:
        table = ShardedTable.create("t", 4, 1, init="zeros", lr=1, client=distant)
        table.push([0, 3], [[1], [2]])
        table.save(tmp_path)
        assert weights(table).ravel().tolist() == [-1, 0, 0, -2]
        assert not table._actors.link.endpoint.reachability.reached
        table.drop()
        with pytest.raises(dtd.NameNotFoundError):
            table.pull([0])


def test_a_cluster_of_threads_and_a_table_made_in_its_only_task_thread(monkeypatch):
    def make():
        ShardedTable.create("t", 4, 1, init="zeros", lr=1).push([1], [[-1]])

    monkeypatch.setattr("distributed.comm.inproc.get_ip", lambda: "127.0.0.1")
    options = {"processes": False, "host": None, "worker_dashboard_address": "127.0.0.1:0"}
    with local_cluster(1, **options) as cluster, Client(cluster) as client:
        client.submit(make).result()
        table = ShardedTable.open("t")
        table.pull([1])[:] = 9
        assert table.to_dask_array().compute().ravel().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"name": ""}, ValueError, "name"),
        ({"name": 3}, TypeError, "name"),
        ({"rows": 0}, ValueError, "rows"),
        ({"dim": 1.5}, TypeError, "dim"),
        ({"shards": 0}, ValueError, "shards"),
        ({"optimizer": "adam"}, ValueError, "adagrad"),
        ({"lr": float("nan")}, ValueError, "lr"),
        ({"init": "ones"}, ValueError, "zeros"),
        ({"rows": 10**11}, ValueError, "must fit in the workers' memory"),
    ],
)
def test_bad_arguments_leave_nothing_behind(client, options, error, message):
    with pytest.raises(error, match=message):
        ShardedTable.create(**{"name": "t", "rows": 4, "dim": 1, **options})
    assert not client.list_datasets()
    wait_until(lambda: shards_alive(client) == 0)


def test_a_table_needs_a_cluster():
    with pytest.raises(dtd.DataUnavailableError, match="DASK_SCHEDULER_ADDRESS"):
        ShardedTable.create("t", 4, 1)
