"""Scenarios for test_meshes.py, run by torchrun on four ranks."""

import itertools
from functools import partial

import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, ParallelismConfig
from accelerate.data_loader import prepare_data_loader
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

import dask_torch_data as dtd
from tests.compat.frameworks import ranks
from tests.compat.frameworks.ranks import ROWS

BATCH, EPOCHS, STOP = 96, 2, 7  # rows in a step over all ranks; the step that is saved
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}

accelerator = Accelerator(cpu=True)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))


def split(model, data, tensors):
    if tensors.size() > 1:
        parallelize_module(model, tensors, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=data)


def loss_of(model, rows):
    x = torch.sin(rows[:, None] * torch.arange(1.0, 5))
    return (model(x) - x.flip(1)).square().mean()


def mean_of_ranks(loss):
    dist.all_reduce(total := loss.detach().clone())
    return total.item() / dist.get_world_size()


def train(model, batches, backward=torch.Tensor.backward):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for (rows,) in batches:
        optimizer.zero_grad()
        backward(loss := loss_of(model, rows))
        optimizer.step()
        losses.append(mean_of_ranks(loss))
    return losses


def steps(loader, count=EPOCHS * ROWS // BATCH):
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), count)


def loader_of(shares, **options):
    return dtd.DaskDataLoader(dtd.DaskDataset("rows"), BATCH // shares, shuffle=True, **options)


def unsplit(folder):
    sampler, batches = DistributedSampler(range(ROWS), 1, 0), []
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        batches += [[rows] for rows in torch.tensor(list(sampler)).split(BATCH)]
    return train(network(), batches)


def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))


def by_hand(folder):
    mesh = mesh_of(2, 2)
    model, loader = split(network(), mesh["dp"], mesh["tp"]), loader_of(2, mesh=mesh["dp"])
    losses = train(model, steps(loader, STOP))
    dcp.save({"model": model, "loader": loader}, checkpoint_id=folder)
    mesh = mesh_of(4, 1)
    model, loader = split(network(), mesh["dp"], mesh["tp"]), loader_of(4, mesh=mesh["dp"])
    dcp.load({"model": model, "loader": loader}, checkpoint_id=folder)
    return losses + train(model, loader)


def batches(choose, folder):
    dataset = dtd.DaskDataset("rows", transform=lambda row, rng: (*row, rng.integers(2**40)))
    loader = dtd.DaskDataLoader(dataset, 8, shuffle=True, mesh=choose(mesh_of(2, 2)))
    return [torch.cat(column).tolist() for column in zip(*loader, strict=True)]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.losses, self.validated = network(), [], []

    def configure_model(self):
        split(self.network, self.device_mesh["data_parallel"], self.device_mesh["tensor_parallel"])

    def training_step(self, batch):
        self.losses.append(mean_of_ranks(loss := loss_of(self.network, batch[0])))
        return loss

    def validation_step(self, batch):
        self.validated += batch[0].tolist()

    def configure_optimizers(self):
        self.estimated = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.5)


def in_lightning(folder):
    def fit(shape, checkpoint):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=4,
            strategy=ModelParallelStrategy(*shape),
            max_epochs=EPOCHS,
            num_sanity_val_steps=0,
            callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=STOP, save_top_k=-1)],
            **QUIET,
        )
        validation = dtd.DaskDataLoader(dtd.DaskDataset("rows").subset(slice(9)), 4)
        trainer.fit(module := Module(), loader_of(shape[0]), validation, ckpt_path=checkpoint)
        return {key: getattr(module, key) for key in ("losses", "validated", "estimated")}

    return [fit((2, 2), None), fit((4, 1), folder / f"step={STOP}.ckpt")]


def in_fabric(folder):
    strategy = lightning.fabric.strategies.ModelParallelStrategy(
        lambda model, mesh: split(model, mesh["data_parallel"], mesh["tensor_parallel"]), 2, 2
    )
    fabric = lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy)
    fabric.launch()
    loader = fabric.setup_dataloaders(loader_of(2, mesh=strategy.device_mesh["data_parallel"]))
    return train(fabric.setup(network()), steps(loader), fabric.backward)


def in_accelerate(prepared, folder):
    """An Accelerator takes no ParallelismConfig on CPUs, so the model is split by hand."""
    mesh = ParallelismConfig(dp_shard_size=2, tp_size=2).build_device_mesh("cpu")
    loader = loader_of(2, mesh=mesh["dp"], device=accelerator.device)
    if prepared:
        sampler = dtd.DaskDistributedSampler(loader.dataset, num_replicas=1)
        stock = DataLoader(loader.dataset, BATCH // 2, sampler=sampler)
        loader = prepare_data_loader(stock, torch_device_mesh=mesh)
    model = split(network(), mesh["dp_shard"], mesh["tp"])
    return train(model, steps(loader), accelerator.backward)


def language_model(folder, *jobs):
    return [ranks.example_in_the_group("text_finetune.py", folder, *job.split()) for job in jobs]


FOUR_CORPORA = "--steps=20 --tp=1 --mix prose=1 code=1 docstrings=0 tests=2"

ranks.run(
    {
        "unsplit": unsplit,
        "by hand": by_hand,
        "mesh": partial(batches, lambda mesh: mesh["dp"]),
        "group": partial(batches, lambda mesh: mesh.get_group("dp")),
        "whole mesh": partial(batches, lambda mesh: mesh),
        "text": lambda folder: language_model(folder, "--steps=10", FOUR_CORPORA),
        "text resumed": lambda folder: language_model(folder, "--steps=4 --tp=1", "--steps=10"),
        "lightning": in_lightning,
        "not told": partial(batches, lambda mesh: None),  # and no longer by Lightning either
        "fabric": in_fabric,
        "accelerate": partial(in_accelerate, False),
        "accelerate prepared": partial(in_accelerate, True),
    }
)
accelerator.end_training()
