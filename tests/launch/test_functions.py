import pytest

import dask_torch_data as dtd
from tests.launch.support import supervisors, write
from tests.support import run_python

NOTEBOOK = """
    import collections, io, sys
    import dask_torch_data as dtd

    Pair = collections.namedtuple("Pair", "index value")
    OFFSET = 0

    def set_offset(worker):
        global OFFSET
        OFFSET = 100

    class Squares:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return Pair(index, index**2 + OFFSET)

    def train():
        import torch

        torch.save(Squares(), io.BytesIO())
        batches = {}
        for method in ("fork", "spawn", "forkserver"):
            (batches[method],) = torch.utils.data.DataLoader(
                Squares(), 3, num_workers=1, multiprocessing_context=method,
                worker_init_fn=set_offset,
            )
        return Squares(), {m: (type(b) is Pair, b.value.tolist()) for m, b in batches.items()}

    method = Squares.__getitem__
    [(dataset, batches)] = dtd.launch(train, world_size=1, client=sys.argv[1])
    assert type(dataset) is Squares and Squares.__getitem__ is method
    assert "torch" not in sys.modules
    print(list(batches.values()))
"""


@pytest.mark.slow
def test_two_launches_train_at_once(client, threads, tmp_path, capsys):
    def train(name, *, folder):
        import os
        import time

        import distributed
        import psutil
        import torch
        import torch.distributed as dist

        rank = dist.get_rank()
        (folder / f"{name}{rank}").touch()
        while len(list(folder.iterdir())) < 3:  # the other launch is running too
            time.sleep(0.05)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([[rank + 1.0]])).backward()
        print("hello from", name)
        with distributed.Client() as own:  # the ranks hold none of the workers' threads
            answer = own.submit(abs, -rank).result()
        supervisors = psutil.Process().parent().parent().children()
        sockets = [s for supervisor in supervisors for s in supervisor.net_connections()]
        sockets += psutil.Process().net_connections()
        return {
            "rank": (rank, int(os.environ["RANK"]), answer),
            "gradient": model.module.weight.grad.item(),
            "backend": dist.get_backend(),
            "port": os.environ["MASTER_PORT"],
            "listening": {s.laddr.ip for s in sockets if s.status == "LISTEN"},
            "large": bytes(30_000_000),
        }

    options = {"kwargs": {"folder": tmp_path}, "client": client, "timeout": 150}
    other = threads.submit(dtd.launch, train, args=["b"], world_size=1, **options)
    pair = dtd.launch(train, args=["a"], **options)
    [single] = other.result()
    assert [result["rank"] for result in pair] == [(0, 0, 0), (1, 1, 1)]
    assert [result["gradient"] for result in [*pair, single]] == [1.5, 1.5, 1.0]
    assert pair[0]["port"] == pair[1]["port"] != single["port"]
    for result in [*pair, single]:
        assert result["backend"] == "gloo"
        assert result["listening"] == {"127.0.0.1"}
        assert len(result["large"]) == 30_000_000
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "[rank 0] hello from a",
        "[rank 0] hello from b",
        "[rank 1] hello from a",
    ]
    assert supervisors(client) == []
    assert [topic for topic in client.get_events() if "launch" in topic] == []


@pytest.mark.slow
def test_definitions_with_no_file_reach_loader_workers_and_come_back(cluster, tmp_path):
    source = write(tmp_path / "cell", NOTEBOOK).read_text()
    done = run_python("-c", source, cluster.scheduler_address, cwd=tmp_path)
    assert done.stdout.splitlines()[-1] == str([(True, [100, 101, 104])] * 3)


@pytest.mark.slow
def test_the_real_traceback_wins_over_an_earlier_connection_error(client, tmp_path):
    def train():
        import time

        import psutil
        import torch.distributed as dist

        peers = [None, None]
        dist.all_gather_object(peers, psutil.Process().pid)
        if dist.get_rank() == 0:
            dist.barrier()
        dist.destroy_process_group()
        while psutil.pid_exists(peers[0]):  # until rank 0 has reported the broken connection
            time.sleep(0.02)
        raise KeyError("the real cause")

    with pytest.raises(dtd.LaunchError, match=r"Rank 1 .* KeyError: 'the real cause'") as caught:
        dtd.launch(train)
    assert caught.value.rank == 1
    assert 'raise KeyError("the real cause")' in caught.value.traceback
    assert caught.value.traceback.count("File ") == 1
    assert caught.value.traceback.strip() in str(caught.value)


@pytest.mark.slow
def test_a_result_that_cannot_be_pickled_is_an_error_and_no_reason_to_restart(client, capsys):
    with pytest.raises(dtd.LaunchError, match="returned a value that cannot be pickled") as caught:
        dtd.launch(lambda: (x for x in "ab"), world_size=1, max_restarts=1)
    assert caught.value.rank == 0
    assert "Restart" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_package_that_the_worker_lacks_is_named(client):
    class Foreign:
        def __reduce__(self):
            return __import__, ("only_on_the_caller",)

    with pytest.raises(dtd.LaunchError, match=r"could not load .*only_on_the_caller.* Install"):
        dtd.launch(print, args=[Foreign()])
