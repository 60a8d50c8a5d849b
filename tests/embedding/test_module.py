"""`ShardedEmbedding`. Each ``check_*`` function runs on two real ranks."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data.embedding import ShardedEmbedding, ShardedTable
from tests.support.companions import checks_of, outcomes_on_ranks, run_checks, weights

pytestmark = pytest.mark.slow


def assert_close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), expected.detach(), atol=1e-5, rtol=0)


def like(table, **options):
    return nn.Embedding.from_pretrained(torch.tensor(weights(table)), freeze=False, **options)


def shared_table(name, *args, **options):
    if dist.get_rank() == 0:
        ShardedTable.create(name, *args, **options)
    dist.barrier()
    return ShardedTable.open(name)


def check_concurrent_pushes_lose_no_update(rank, ranks):
    table = shared_table("counts", 1000, 4, init="zeros", lr=1)
    dist.barrier()
    for _ in range(40):
        table.push(torch.arange(1000), torch.full((1000, 4), -1.0 - rank))
    dist.barrier()
    assert (weights(table) == 40 * (1 + 2)).all()


def check_beside_ddp_it_trains_like_one_process(rank, ranks):
    table = shared_table("ddp", 12, 3, lr=0.2)
    torch.manual_seed(0)
    head = nn.Linear(3, 1)
    central = nn.Sequential(like(table), copy.deepcopy(head))
    embedding = ShardedEmbedding(table, gradient_scale=1 / ranks)
    model = DistributedDataParallel(nn.Sequential(embedding, head))
    optimizer = torch.optim.SGD([*model.parameters(), *central.parameters()], lr=0.2)
    for ids, targets in zip(torch.randint(12, (6, 8)), torch.randn(6, 8, 1), strict=True):
        optimizer.zero_grad()
        nn.functional.mse_loss(central(ids), targets).backward()
        loss = nn.functional.mse_loss(model(ids[rank::ranks]), targets[rank::ranks])
        dist.barrier()  # all have pulled
        loss.backward()
        dist.barrier()  # all have pushed
        optimizer.step()
    assert_close(weights(table), central[0].weight)
    assert_close(head.weight, central[1].weight)


def check_the_ranks_fake_batches_together_make_the_one_rank_batch(rank, ranks):
    def batches(batch_size, chunk_rows, **options):
        with dtd.DaskDataset(*dtd.testing.fake_data(24, 3, chunk_rows=chunk_rows)) as dataset:
            sampler = dtd.DaskDistributedSampler(dataset, **options)
            return list(DataLoader(dataset, batch_size, sampler=sampler))

    everyones = [None] * ranks
    dist.all_gather_object(everyones, batches(4, chunk_rows=5 + rank))
    alone = batches(4 * ranks, chunk_rows=24, num_replicas=1, rank=0)
    assert len(alone) == 3
    for whole, *shares in zip(alone, *everyones, strict=True):
        for expected, *parts in zip(whole, *shares, strict=True):
            assert torch.equal(torch.stack(parts, dim=1).flatten(0, 1), expected)


@pytest.fixture(scope="module")
def outcomes(bare_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return outcomes_on_ranks(__file__, folder, ranks=2, scheduler=bare_cluster.scheduler_address)


@pytest.mark.parametrize("check", checks_of(globals()))
def test_on_two_ranks(outcomes, client, check):
    for outcome in outcomes(check):
        assert outcome == "passed", outcome


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad])
def test_it_trains_like_nn_embedding(client, optimizer, sparse):
    table = ShardedTable.create("t", 20, 4, optimizer=optimizer.__name__.lower(), lr=0.1)
    torch.manual_seed(0)
    head = nn.Linear(4, 1)
    models = [(ShardedEmbedding(table), head), (like(table, sparse=sparse), copy.deepcopy(head))]
    stepper = optimizer([p for model in models for part in model for p in part.parameters()], 0.1)
    before = weights(table)
    for left, right in torch.randint(20, (15, 2, 6, 3)):
        stepper.zero_grad()
        for embedding, head in models:  # two lookups, which make one step
            (head(embedding(left) * embedding(right).tanh()) - 1).square().mean().backward()
        stepper.step()
    assert abs(weights(table) - before).max() > 0.01
    assert_close(weights(table), models[1][0].weight)
    assert_close(models[0][1].weight, models[1][1].weight)


def test_only_backward_pushes_and_only_unless_frozen(client):
    table = ShardedTable.create("t", 3, 1, init="zeros", lr=1)
    embedding, ids = ShardedEmbedding(table), torch.tensor([1, 1])
    assert not embedding.state_dict()
    assert not copy.deepcopy(embedding).requires_grad_(False)(ids).requires_grad
    with torch.no_grad():
        assert not embedding(ids).requires_grad
    embedding(ids[:0]).sum().backward()
    rows = embedding(ids)
    assert not weights(table).any()

    ids[:] = 2  # a reused buffer does not redirect the gradients
    rows.mul_(3).sum().backward()
    pickle.loads(pickle.dumps(embedding))(torch.tensor(0)).sum().backward()
    assert weights(table).ravel().tolist() == [-1, -6, 0]


def test_a_refused_backward_does_not_spoil_the_next(client):
    table = ShardedTable.create("t", 2, 1, init="zeros", lr=1)
    embedding = ShardedEmbedding(table)
    with pytest.raises(ValueError, match="finite"):
        embedding(torch.tensor([0, 1])).backward(torch.tensor([[1], [torch.inf]]))
    embedding(torch.tensor([1])).sum().backward()
    assert weights(table).ravel().tolist() == [0, -1]


def test_it_needs_a_table():
    with pytest.raises(TypeError, match=r"ShardedTable\.create"):
        ShardedEmbedding("items")


if __name__ == "__main__":
    run_checks(globals())
