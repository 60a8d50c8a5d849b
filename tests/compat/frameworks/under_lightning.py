"""Scenarios for test_lightning.py, run by torchrun."""

import os
from functools import partial

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import dask_torch_data as dtd
from tests.compat.frameworks import ranks
from tests.compat.frameworks.ranks import BATCH, ROWS, STEPS

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = {}

    def training_step(self, batch):
        self.seen.setdefault(self.current_epoch, []).extend(batch[0].reshape(-1).tolist())
        return self.weight.sum()

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(loader, checkpoint=None, epochs=3, **options):
    options = {"enable_checkpointing": "callbacks" in options, **QUIET, **options}
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=2, max_epochs=epochs, **options
    )
    trainer.fit(model := Recorder(), loader, ckpt_path=checkpoint)
    return model.seen


def our_loader(kind=StatefulDataLoader, **options):
    dataset = dtd.DaskDataset("rows")
    return kind(dataset, BATCH, sampler=dtd.DaskDistributedSampler(dataset), **options)


def whole(folder):
    every = {"dirpath": folder, "save_top_k": -1}
    saving = [
        ModelCheckpoint(filename="{step}", every_n_train_steps=STEPS // 3, **every),
        ModelCheckpoint(filename="{epoch}", **every),
    ]
    return fit(our_loader(), callbacks=saving)


def with_a_worker(folder):
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=STEPS // 3, save_top_k=-1)
    return fit(our_loader(num_workers=1), epochs=2, callbacks=[saving])


def resumed(source, file, folder, **options):
    return fit(our_loader(**options), folder.parent / source / f"{file}.ckpt")


def prefetched(inner, folder, **options):
    dataset = dtd.DaskDataset("rows", cache=False)  # whose filling would count as requests
    sampler = dtd.PrefetchSampler(inner(dataset), dataset)
    seen = fit(DataLoader(dataset, BATCH, sampler=sampler), epochs=2, **options)
    return {"seen": seen, "requests": dataset.stats().requests}


def in_a_batch_sampler(folder, **options):
    dataset = dtd.DaskDataset("rows")
    batches = BatchSampler(dtd.DaskDistributedSampler(dataset), BATCH, drop_last=False)
    return fit(DataLoader(dataset, batch_sampler=batches), epochs=2, **options)


def fabric(folder):
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    loader = our_loader(DataLoader)
    loader.sampler.set_epoch(5)
    loader = fabric.setup_dataloaders(loader)
    return [torch.cat([rows for (rows,) in loader]).tolist() for _ in range(2)]


def dask_loader(**options):
    return dtd.DaskDataLoader(dtd.DaskDataset("rows"), BATCH, **options)


def dask_loader_resumed(saved_on, folder, **options):
    """Save as a job of ``saved_on`` ranks would after 160 rows of epoch 1, and resume on two."""
    sampler = dtd.DaskDistributedSampler(range(ROWS), saved_on, 0)
    step = (ROWS + 160) // BATCH // saved_on
    saving = ModelCheckpoint(folder, "saved", every_n_train_steps=step)
    fit(dask_loader(sampler=sampler), max_steps=step, callbacks=[saving])
    return fit(dask_loader(shuffle=True, **options), folder / "saved.ckpt")


def dask_loader_rebuilt(folder):
    loader = dask_loader(sampler=range(ROWS), after_collate=lambda batch: [-batch[0]])
    return {"seen": fit(loader, epochs=2), "requests": loader.dataset.stats().requests}


def dask_loader_predicts(folder):
    dataset = dtd.DaskDataset("rows").subset(slice(7))
    exact = dtd.DaskDistributedSampler(dataset, shuffle=False, pad=False)
    loader = dtd.DaskDataLoader(dataset, 3, sampler=exact, after_collate=lambda batch: -batch[0])
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, **QUIET)
    return torch.cat(trainer.predict(Recorder(), loader)).tolist()


def default_loader_predicts(folder):
    class WithALoader(Recorder):
        def predict_dataloader(self):
            return dtd.DaskDataLoader(dtd.DaskDataset("rows").subset(slice(7)), batch_size=3)

    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, **QUIET)
    loaders = (None, WithALoader().predict_dataloader())
    return [[rows.tolist() for (rows,) in trainer.predict(WithALoader(), one)] for one in loaders]


def dask_loader_in_fabric(folder):
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    loader = fabric.setup_dataloaders(dask_loader(shuffle=True))
    return [torch.cat([rows for (rows,) in loader]).tolist() for _ in range(2)]


def seeded(seed, folder, **options):
    def loader():
        generator = torch.Generator().manual_seed(seed)
        rows = ROWS // 2 if options else ROWS
        return dask_loader(sampler=WeightedRandomSampler([1] * ROWS, rows, generator=generator))

    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=STEPS + 20, save_top_k=-1)
    whole = fit(loader(), callbacks=[saving], **options)
    return {"whole": whole, "resumed": fit(loader(), folder / f"step={STEPS + 20}.ckpt", **options)}


def example(folder):
    run = partial(ranks.example, "lightning_ddp.py", folder)
    return [run("--stop-at=70"), run()]


MID_EPOCH, LAST_BATCH = f"step={STEPS + STEPS // 3}", f"step={2 * STEPS}"

ranks.run(
    {
        "whole": whole,  # first, so that its sampler is made before the process group
        "with a worker": with_a_worker,
        "mid-epoch": partial(resumed, "whole", MID_EPOCH),
        "mid-epoch with a worker": partial(resumed, "with a worker", MID_EPOCH, num_workers=1),
        "last batch": partial(resumed, "whole", LAST_BATCH),
        "last batch with a worker": partial(resumed, "with a worker", LAST_BATCH, num_workers=1),
        "epoch end": partial(resumed, "whole", "epoch=1"),
        "epoch end with a stock loader": partial(
            resumed, "whole", "epoch=1", kind=DataLoader, num_workers=1
        ),
        "wrapped split": partial(prefetched, DistributedSampler),
        "wrapped random": partial(prefetched, RandomSampler),
        "wrapped sequence": partial(prefetched, lambda _: range(ROWS)),
        "not wrapped": partial(prefetched, DistributedSampler, use_distributed_sampler=False),
        "replaced": in_a_batch_sampler,
        "not replaced": partial(in_a_batch_sampler, use_distributed_sampler=False),
        "fabric": fabric,
        "dask loader": lambda folder: fit(dask_loader(shuffle=True)),
        "dask loader from 1 rank": partial(dask_loader_resumed, 1),
        "dask loader from 4 ranks": partial(dask_loader_resumed, 4, num_workers=1),
        "dask loader rebuilt": dask_loader_rebuilt,
        "dask loader predicts": dask_loader_predicts,
        "default loader predicts": default_loader_predicts,
        "dask loader in fabric": dask_loader_in_fabric,
        "own seeds": partial(seeded, int(os.environ["RANK"]), use_distributed_sampler=False),
        "wrapped seeds": partial(seeded, 0),
        "example": example,
    }
)
