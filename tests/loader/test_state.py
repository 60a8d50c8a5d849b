"""Epochs count by themselves, and a state is the position after the batches handed out."""

import json
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data
from torchdata.stateful_dataloader import sampler as torchdata

import dask_torch_data as dtd
from tests.loader.support import ROWS, X, Y, labels_of

DATASET = dtd.DaskDataset(X, Y)


def order(epoch, shuffle=True):
    sampler = dtd.DaskDistributedSampler(DATASET, shuffle=shuffle)
    sampler.set_epoch(epoch)
    return sampler.generate_indices().tolist()


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_epochs_count_from_the_last_that_was_set(options):
    loader = dtd.DaskDataLoader(DATASET, 100, True, **options)
    assert [labels_of(loader), labels_of(loader)] == [order(0), order(1)]
    loader.set_epoch(7)
    assert labels_of(islice(loader, 2)) == order(7)[:200]
    assert labels_of(loader) == order(8)
    for _ in range(2):
        batches = iter(loader)
        loader.sampler.set_epoch(8)  # after iter, as Lightning does
        assert labels_of(batches) == order(8)
    assert labels_of(loader) == order(9)


BUDGET = {"max_tokens": 10, "lengths": [2] * ROWS}


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"num_replicas": 2, "rank": 0}, "num_replicas was given beside"),
        ({}, {"weights": Y}, "weights was given beside"),
        ({"epoch_size": 9}, {"epoch_size": 5}, "epoch_size was given beside"),
        ({}, BUDGET, "a sampler was given too"),
        (BUDGET, {**BUDGET, "max_tokens": 20}, "a sampler was given too"),
        (BUDGET, {"batch_size": 3}, "batch_size=3 was given too"),
    ],
)
def test_options_beside_another_loaders_sampler_are_not_ignored(first, second, message):
    sampler = dtd.DaskDataLoader(DATASET, shuffle=True, **first).sampler
    dtd.DaskDataLoader(DATASET, sampler=sampler, **first)  # as Lightning builds a loader again
    with pytest.raises(ValueError, match=message):
        dtd.DaskDataLoader(DATASET, sampler=sampler, **second)


@pytest.mark.parametrize("kind", [data.DistributedSampler, dtd.DaskDistributedSampler])
def test_epochs_count_for_a_sampler_inside_another(kind):
    sampler = kind(DATASET, 1, 0)
    loader = dtd.DaskDataLoader(DATASET, 100, sampler=dtd.PrefetchSampler(sampler, DATASET))
    assert [labels_of(loader), labels_of(loader)] == [order(0), order(1)]
    sampler.set_epoch(5)
    assert [labels_of(loader), labels_of(loader)] == [order(5), order(6)]


@given(
    shuffle=st.sampled_from([False, True, "stateless", "block"]),
    before=st.sampled_from([1, 2, 3]),
    after=st.sampled_from([1, 2, 3, 6]),
    steps=st.integers(0, 9),
    size=st.integers(1, 50),
)
def test_a_state_resumes_on_any_ranks_and_batch_size(shuffle, before, after, steps, size):
    def loader(ranks, rank, size):
        sampler = dtd.DaskDistributedSampler(DATASET, ranks, rank, shuffle, pad=False)
        return dtd.DaskDataLoader(DATASET, size, sampler=sampler)

    first = loader(before, 0, 20)
    first.set_epoch(3)
    batches = iter(first)
    list(islice(batches, steps))
    rest = order(3, shuffle)[steps * 20 * before :]
    for rank in range(after):
        resumed = loader(after, rank, size)
        resumed.load_state_dict(saved(first))
        assert saved(resumed) == saved(first)
        assert labels_of(resumed) == rest[rank::after]
        assert labels_of(resumed) == order(4, shuffle)[rank::after]


def test_loader_workers_draw_ahead_without_moving_the_state():
    loader = dtd.DaskDataLoader(DATASET, 10, True, num_workers=2)
    assert labels_of(islice(loader, 3)) == order(0)[:30]
    assert loader.state_dict()["position"] == 30


def test_a_loaders_state_and_a_samplers_are_interchangeable():
    sampler, loader = dtd.DaskDistributedSampler(DATASET), dtd.DaskDataLoader(DATASET, 10, True)
    loader.load_state_dict(sampler.state_dict(consumed=45))
    assert labels_of(islice(loader, 2)) == order(0)[45:65]
    sampler.load_state_dict(saved(loader))
    assert list(sampler) == order(0)[65:]


@pytest.mark.parametrize("drop_last", [False, True])
def test_after_a_whole_epoch_the_next_follows_unless_it_is_set_again(drop_last):
    first, *resumed = (dtd.DaskDataLoader(DATASET, 70, True, drop_last=drop_last) for _ in range(3))
    rows = len(labels_of(first))
    for loader in resumed:
        loader.load_state_dict(saved(first))
    assert resumed[0].sampler.epoch == 1
    assert labels_of(resumed[0]) == labels_of(first) == order(1)[:rows]
    resumed[1].set_epoch(0)
    assert labels_of(resumed[1]) == []


def test_a_state_from_the_last_step_ends_its_epoch_first():
    first, resumed = (dtd.DaskDataLoader(DATASET, 100, True) for _ in range(2))
    for _ in first:
        state = saved(first)
    resumed.load_state_dict(state)
    assert [labels_of(resumed), labels_of(resumed)] == [[], order(1)]


@pytest.mark.parametrize("batched", [False, True])
def test_any_sampler_resumes(batched):
    class Uneven:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            indices = iter(self.sampler)
            return filter(None, (list(islice(indices, 1 + n % 9)) for n in range(ROWS)))

    def loader():
        dataset = DATASET.subset(slice(None), transform=lambda row, rng: (row[1], rng.random()))
        sampler = data.RandomSampler(dataset, generator=torch.Generator().manual_seed(1))
        options = (
            {"batch_sampler": Uneven(sampler)} if batched else {"sampler": sampler, "batch_size": 9}
        )
        return dtd.DaskDataLoader(dataset, **options)

    first, resumed = loader(), loader()
    list(iter(first))
    batches = iter(first)
    list(islice(batches, 11))
    resumed.load_state_dict(saved(first))
    for rest in (batches, iter(first)):
        torch.testing.assert_close([*iter(resumed)], [*rest], rtol=0, atol=0)


def test_loaders_that_share_a_sampler_stay_in_one_epoch():
    sampler = dtd.DaskDistributedSampler(DATASET)
    first, second = (dtd.DaskDataLoader(DATASET, 100, sampler=sampler) for _ in range(2))
    for epoch in (0, 1, 5):
        if epoch == 5:
            sampler.set_epoch(epoch)
        pairs = list(zip(first, second, strict=True))
        assert [labels_of(own) for own in zip(*pairs, strict=True)] == [order(epoch)] * 2


def test_listing_the_sampler_uses_up_no_epoch():
    loader = dtd.DaskDataLoader(DATASET, 100, True)
    assert list(loader.sampler) == labels_of(loader) == order(0)


def test_a_subclass_of_the_sampler_is_told_of_each_new_epoch():
    class Noting(dtd.DaskDistributedSampler):
        def set_epoch(self, epoch):
            told.append(epoch)
            super().set_epoch(epoch)

    told, loader = [], dtd.DaskDataLoader(DATASET, 100, sampler=Noting(DATASET))
    assert [labels_of(loader) for _ in range(3)] == [order(0), order(1), order(2)]
    assert told == [1, 2]


def test_going_back_to_a_last_step_repeats_no_row():
    loader = dtd.DaskDataLoader(DATASET, 100, True)
    for _ in loader:
        state = saved(loader)
    labels_of(loader)
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert labels_of(loader) == []


@pytest.mark.timeout(60)
@pytest.mark.filterwarnings("error:Epoch .* is starting again")
def test_a_peek_at_the_only_batch_is_repeated_without_a_warning():
    loader = dtd.DaskDataLoader(DATASET, ROWS, True)
    assert labels_of([next(iter(loader))]) == labels_of(loader) == order(0)


@pytest.mark.timeout(60)
@pytest.mark.filterwarnings("error:Epoch .* is starting again")
def test_going_back_to_a_state_repeats_an_epoch_without_a_warning():
    loader = dtd.DaskDataLoader(DATASET, 100, True)
    list(loader)
    state = saved(loader)
    for _ in range(2):
        assert labels_of(loader) == order(1)
        loader.load_state_dict(state)


def test_a_peek_is_repeated_for_a_sampler_that_draws_at_random():
    for generator in (None, torch.Generator().manual_seed(1)):
        loader = dtd.DaskDataLoader(DATASET, 10, sampler=data.RandomSampler(Y, generator=generator))
        peeked = labels_of([next(iter(loader))])
        assert labels_of(loader)[:10] == peeked != labels_of(loader)[:10]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"sampler": iter(range(ROWS))},
        lambda: {"num_workers": 1, "persistent_workers": True},
    ],
)
def test_a_second_iterator_does_not_shorten_the_first(options):
    loader = dtd.DaskDataLoader(DATASET, 10, **options())
    batches = iter(loader)
    seen = labels_of(islice(batches, 2))
    for count in (1, 3):
        labels_of(islice(loader, count))
    assert seen + labels_of(batches) == Y.tolist()


MAKERS = {
    "ours": lambda: {"shuffle": True},
    "seeded": lambda: {
        "sampler": data.RandomSampler(Y, generator=torch.Generator().manual_seed(1))
    },
    "unseeded": lambda: {"sampler": data.RandomSampler(Y)},
    "stateful": lambda: {"sampler": torchdata.StatefulDistributedSampler(Y, 1, 0)},
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("steps", [0, 2, None])
@pytest.mark.parametrize("kind", MAKERS)
def test_a_distributed_checkpoint_loads_into_a_new_loader(tmp_path, kind, steps):
    first, resumed = (dtd.DaskDataLoader(DATASET, 100, **MAKERS[kind]()) for _ in range(2))
    labels_of(first)
    batches = iter(first)
    seen = labels_of(islice(batches, steps))
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert resumed.state_dict().keys() == dtd.DaskDataLoader(DATASET).state_dict().keys()
    torch.manual_seed(0)
    rest = labels_of(resumed)
    torch.manual_seed(0)
    assert rest == labels_of(batches if steps else first) and len(rest) == ROWS - len(seen) % ROWS


class Pairs:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        indices = iter(self.sampler)
        return iter(lambda: list(islice(indices, 2)), [])


@pytest.mark.parametrize("kind", [data.DistributedSampler, dtd.DaskDistributedSampler])
def test_a_batch_sampler_around_a_split_resumes_on_any_rank_but_only_of_as_many(kind):
    def loader(ranks, rank):
        return dtd.DaskDataLoader(DATASET, batch_sampler=Pairs(kind(DATASET, ranks, rank)))

    first, resumed = loader(2, 0), loader(2, 1)
    labels_of(islice(first, 10))
    resumed.load_state_dict(saved(first))
    assert labels_of(resumed) == order(0)[41::2]
    with pytest.raises(ValueError, match="rank 0 of 2, and this is rank 0 of 4"):
        loader(4, 0).load_state_dict(saved(first))


@pytest.mark.parametrize("seeds", [(1, 1), (1, 2)])
def test_another_ranks_generator_is_loaded_only_if_it_had_the_same_seed(monkeypatch, seeds):
    def loader(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        sampler = data.RandomSampler(Y, generator=torch.Generator().manual_seed(seeds[rank]))
        return dtd.DaskDataLoader(DATASET, 100, sampler=sampler)

    labels_of(islice(first := loader(0), 2))
    state, resumed = saved(first), loader(1)
    if seeds[0] == seeds[1]:
        resumed.load_state_dict(state)
        assert labels_of(resumed) == labels_of(loader(1))[200:]
    else:
        with pytest.raises(ValueError, match="each rank's own state"):
            resumed.load_state_dict(state)


def test_a_batch_that_failed_is_still_to_come():
    def fail_at_20(batch):
        assert batch[1][0] != 20
        return batch

    loader = dtd.DaskDataLoader(DATASET, 10, after_collate=fail_at_20)
    with pytest.raises(AssertionError):
        list(loader)
    assert loader.state_dict()["position"] == 20


@pytest.mark.parametrize("state", [None, {}, {"rows_before": "many"}])
def test_a_damaged_state_is_refused(state):
    with pytest.raises((TypeError, ValueError), match="state_dict"):
        dtd.DaskDataLoader(DATASET).load_state_dict(state)


def test_set_epoch_on_another_packages_sampler_always_holds():
    sampler = data.DistributedSampler(DATASET, 1, 0)
    loader = dtd.DaskDataLoader(DATASET, 100, sampler=sampler)
    next(iter(loader))
    for epoch in (0, 1, 1, 5):
        sampler.set_epoch(epoch)
        assert labels_of(loader) == order(epoch)
    assert labels_of(loader) == order(6)


def test_a_sampler_that_does_not_show_its_epoch_keeps_the_users():
    class Hidden(data.Sampler):
        first = 0

        def set_epoch(self, epoch):
            self.first = epoch

        def __iter__(self):
            return iter([self.first])

    loader = dtd.DaskDataLoader(DATASET, sampler=Hidden())
    assert [*map(labels_of, [loader] * 3)] == [[0], [1], [2]]
    for epoch in (7, 8, 9):
        loader.sampler.set_epoch(epoch)
        assert labels_of(loader) == [epoch]


@pytest.mark.parametrize("kind", [data.DistributedSampler, dtd.DaskDistributedSampler])
def test_a_loader_that_has_run_on_goes_back_to_a_state(kind):
    loader = dtd.DaskDataLoader(DATASET, 100, sampler=kind(DATASET, 1, 0))
    list(islice(loader, 2))
    states = [saved(loader)]
    for _ in range(3):
        labels_of(loader)
        states.append(saved(loader))
    loader.load_state_dict(states[0])
    assert labels_of(loader) == order(0)[200:]
    loader.load_state_dict(states[3])
    loader.load_state_dict(states[1])
    assert labels_of(loader) == order(2)


def test_an_epoch_that_is_set_again_is_saved_from_its_start():
    loader = dtd.DaskDataLoader(DATASET, 10)
    next(iter(loader))
    loader.set_epoch(0)
    assert loader.state_dict()["position"] == 0


def test_the_batch_size_may_change_between_epochs():
    loader = dtd.DaskDataLoader(DATASET, 100)
    assert len(list(loader)) == 6
    loader.batch_sampler.batch_size = 300
    assert len(list(loader)) == len(loader) == 2
