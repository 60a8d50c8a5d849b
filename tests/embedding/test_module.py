"""`ShardedEmbedding`. Each ``check_*`` function runs on two real ranks."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import dask_torch_data as dtd
from dask_torch_data.embedding import ShardedEmbedding, ShardedTable
from dask_torch_data.embedding._actors import Actors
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


@pytest.mark.parametrize("half", [False, True])
def test_under_a_scaler_it_trains_like_nn_embedding(client, half):
    table = ShardedTable.create("t", 20, 4, lr=0.1)
    torch.manual_seed(0)
    head, batches = nn.Linear(4, 1), torch.randint(20, (16, 6))
    expected = nn.Sequential(like(table), copy.deepcopy(head))
    before, scales = weights(table), []
    for model in expected, nn.Sequential(ShardedEmbedding(table), head):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=100)
        for ids in batches:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=half):
                loss = (model(ids).float() - 1).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert scales[0] == scales[1] and (scales[0] < 2**22) == half  # float16 overflows at first
    assert abs(weights(table) - before).max() > 0.01
    # The table also steps where only the dense gradients overflow, so the two may drift apart.
    assert abs(weights(table) - expected[0].weight.detach().numpy()).max() < (0.1 if half else 1e-5)


def test_an_overflow_in_the_table_alone_skips_the_step_and_lowers_the_scale(client):
    table = ShardedTable.create("t", 2, 1, init="zeros", lr=1)
    embedding, scaler = ShardedEmbedding(table), torch.amp.GradScaler("cpu", init_scale=2.0**17)
    optimizer = torch.optim.SGD(embedding.parameters(), lr=1)
    for expected in 0, 0, -1:  # float16 ends just below 2**16
        optimizer.zero_grad()
        scaler.scale(embedding(torch.tensor([1])).half().float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weights(table).ravel().tolist() == [0, expected]
    assert scaler.get_scale() == 2**15


@pytest.mark.parametrize("kind", [torch.amp.GradScaler, ShardedGradScaler])
def test_only_the_passes_that_were_scaled_are_unscaled(client, kind):
    table = ShardedTable.create("t", 6, 1, init="zeros", lr=1)
    embedding, scaler = ShardedEmbedding(table), kind("cpu")

    def loss(row):
        return embedding(torch.tensor([row])).sum()

    scaled, plain = scaler.scale(loss(0)), loss(1)
    plain.backward()
    scaled.backward()
    torch.autograd.backward(scaler.scale([loss(2)]))
    one = torch.ones((), requires_grad=True)
    scaler.scale(checkpoint(lambda x: x * loss(3), one, use_reentrant=True)).backward()
    kind("cpu", enabled=False).scale(loss(4)).backward()

    failing = loss(5)
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        scaler.scale(failing).backward()
    loss(5).backward()
    assert weights(table).ravel().tolist() == [-1] * 6


def test_a_parent_freezes_and_thaws_it(client):
    table = ShardedTable.create("t", 1, 1, init="zeros", lr=1)
    model = nn.Sequential(nn.Sequential(ShardedEmbedding(table)))

    def step(model):
        (model(torch.tensor([0])) + torch.ones(1, requires_grad=True)).sum().backward()
        return weights(table).item()

    assert step(model.requires_grad_(False)) == 0
    assert step(pickle.loads(pickle.dumps(model))) == 0
    assert step(model.requires_grad_()) == -1
    for parameter in model.parameters():
        parameter.requires_grad = False
    assert step(model) == -1


def model_on(table):
    return nn.Sequential(ShardedEmbedding(table), nn.Linear(2, 1))


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def test_a_state_loads_only_beside_the_rows_that_it_was_made_with(client, tmp_path):
    table = ShardedTable.create("t", 6, 2, shards=2)
    model = model_on(table)
    model(torch.arange(6)).sum().backward()
    state = through_a_file(model.state_dict())
    table.save(tmp_path)
    model.load_state_dict(state)

    model(torch.tensor([5])).sum().backward()
    for other in model, model_on(ShardedTable.create("new", 6, 2)):
        for strict in True, False:
            with pytest.raises(RuntimeError, match=r"other rows.*ShardedTable\.load"):
                other.load_state_dict(state, strict=strict)

    restored = model_on(ShardedTable.load(tmp_path, "restored", shards=3))
    restored.load_state_dict(state)
    assert torch.equal(restored[1].weight, state["1.weight"])

    del state["0._extra_state"]
    assert model.load_state_dict(state, strict=False).missing_keys == ["0._extra_state"]


def test_a_save_that_met_a_push_matches_no_state(client, tmp_path, monkeypatch):
    table = ShardedTable.create("t", 6, 2)
    states, run_jobs = [model_on(table).state_dict()], Actors.run_jobs

    def after_a_push(actors, jobs):
        table.push([0], [[1, 1]])
        return run_jobs(actors, jobs)

    with monkeypatch.context() as patch:
        patch.setattr(Actors, "run_jobs", after_a_push)
        table.save(tmp_path)
    states.append(model_on(table).state_dict())
    restored = model_on(ShardedTable.load(tmp_path, "restored"))
    for state in states:
        with pytest.raises(RuntimeError, match="other rows"):
            restored.load_state_dict(state)


def test_the_state_of_a_new_table_suits_only_an_equal_one(client):
    state = model_on(ShardedTable.create("t", 6, 2, seed=1)).state_dict()
    model_on(ShardedTable.create("same", 6, 2, seed=1, shards=3)).load_state_dict(state)
    with pytest.raises(RuntimeError, match="other rows"):
        model_on(ShardedTable.create("other", 6, 2, seed=2)).load_state_dict(state)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_is_checked_too(client, tmp_path):
    model = model_on(ShardedTable.create("t", 6, 2))
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path)

    def load():
        dcp.load(state := get_model_state_dict(model), checkpoint_id=tmp_path)
        set_model_state_dict(model, state)

    load()
    model(torch.tensor([0])).sum().backward()
    with pytest.raises(RuntimeError, match="other rows"):
        load()


def test_the_dense_weights_can_be_saved_when_the_table_is_gone(client):
    model = model_on(ShardedTable.create("t", 6, 2))
    model[0].table.drop()
    state = model.state_dict()
    assert torch.equal(state["1.weight"], model[1].weight)
    with pytest.raises(RuntimeError, match="other rows"):
        model_on(ShardedTable.create("t", 6, 2)).load_state_dict(state)


def test_it_needs_a_table():
    with pytest.raises(TypeError, match=r"ShardedTable\.create"):
        ShardedEmbedding("items")


if __name__ == "__main__":
    run_checks(globals())
