"""Scenarios for test_accelerate.py, run by torchrun."""

import itertools
from functools import partial
from unittest import mock

import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

import dask_torch_data as dtd
from tests.compat.frameworks import ranks
from tests.compat.frameworks.ranks import BATCH, ROWS

accelerator = Accelerator(cpu=True)
unsplit = partial(dtd.DaskDistributedSampler, num_replicas=1)


def rows_of(loader):
    return [row for (rows,) in loader for row in rows.tolist()]


def make(sampler=unsplit, **options):
    dataset = dtd.DaskDataset("rows", cache=False)  # whose filling would count as traffic
    return DataLoader(dataset, BATCH, sampler=sampler(dataset), **options)


def around(inner):
    return lambda dataset: dtd.PrefetchSampler(inner(dataset), dataset)


def two_epochs(sampler, folder, prepare=accelerator.prepare, **options):
    loader = prepare(make(sampler, **options))
    return {"seen": [rows_of(loader), rows_of(loader)], **vars(loader.dataset.stats())}


def not_prepared(folder):
    return rows_of(make(dtd.DaskDistributedSampler))


def in_a_batch_sampler(folder):
    dataset = dtd.DaskDataset("rows")
    batches = BatchSampler(dtd.DaskDistributedSampler(dataset), BATCH, drop_last=False)
    return rows_of(accelerator.prepare(DataLoader(dataset, batch_sampler=batches)))


def chosen_epochs(sampler, folder, **options):
    loader = accelerator.prepare(plain := make(sampler, **options))
    plain.sampler.set_epoch(5)
    seen = [rows_of(loader), rows_of(loader)]
    loader.set_epoch(2)
    return [*seen, rows_of(loader)]


def loaded_position(folder):
    loader = accelerator.prepare(plain := make())
    plain.sampler.load_state_dict({**plain.sampler.state_dict(), "epoch": 3, "position": 80})
    return [rows_of(loader), rows_of(loader)]


def skipped_batches(folder):
    loader = skip_first_batches(accelerator.prepare(make()), 10)
    loader.set_epoch(4)
    return rows_of(loader)


def dask_loader(**options):
    return dtd.DaskDataLoader(dtd.DaskDataset("rows"), BATCH, shuffle=True, **options)


def dask_loader_checkpointed(folder):
    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(loader := dask_loader(device=accelerator.device))
    seen = [rows_of(loader), rows_of(itertools.islice(loader, 10))]
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(loader := dask_loader(device=accelerator.device))
    accelerator.load_state(folder)
    return [seen[0], seen[1] + rows_of(loader), rows_of(loader)]


def example(folder):
    with mock.patch.object(Accelerator, "end_training"):  # this script ends the group itself
        run = partial(ranks.example, "accelerate_ddp.py", folder)
        return [run("--stop-at=70"), run()]


def seeded(dataset):
    return RandomSampler(range(ROWS), generator=torch.Generator().manual_seed(0))


dispatch = partial(
    prepare_data_loader, device=accelerator.device, put_on_device=True, dispatch_batches=True
)
ranks.run(
    {
        "prepared": partial(two_epochs, unsplit),
        "prepared with a worker": partial(two_epochs, unsplit, num_workers=1),
        "not prepared": not_prepared,
        "split twice": partial(two_epochs, dtd.DaskDistributedSampler),
        "split twice with a worker": partial(two_epochs, dtd.DaskDistributedSampler, num_workers=1),
        "split twice in a batch sampler": in_a_batch_sampler,
        "split twice by split_batches": partial(
            two_epochs,
            dtd.DaskDistributedSampler,
            prepare=partial(prepare_data_loader, split_batches=True),
        ),
        "split twice by dispatch": partial(
            two_epochs, dtd.DaskDistributedSampler, prepare=dispatch
        ),
        "split twice by torch's sampler": partial(two_epochs, around(DistributedSampler)),
        "dispatched": partial(two_epochs, unsplit, prepare=dispatch),
        "random": partial(two_epochs, around(RandomSampler)),
        "seeded": partial(two_epochs, around(seeded)),
        "chosen": partial(chosen_epochs, unsplit),
        "chosen with a worker": partial(chosen_epochs, unsplit, num_workers=1),
        "chosen around": partial(
            chosen_epochs, around(partial(DistributedSampler, num_replicas=1, rank=0))
        ),
        "loaded": loaded_position,
        "skipped": skipped_batches,
        "dask loader prepared": lambda _: accelerator.prepare(dask_loader()),
        "dask loader alone": lambda _: prepare_data_loader(dask_loader(), num_processes=1),
        "dask loader dispatched": lambda _: dispatch(dask_loader()),
        "dask loader skipped": lambda _: skip_first_batches(dask_loader(), 3),
        "dask loader checkpointed": dask_loader_checkpointed,
        "accelerate example": example,
    }
)
accelerator.end_training()
