"""Accelerate with a schedule, exact validation, and checkpoints that resume on any number of ranks.

    torchrun --nproc-per-node=2 examples/accelerate_ddp.py checkpoint --stop-at 70
    torchrun --nproc-per-node=4 examples/accelerate_ddp.py checkpoint

With DASK_SCHEDULER_ADDRESS set, the data lives on that cluster. Otherwise each rank computes it.
"""

import argparse
from pathlib import Path

import dask.array as da
import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy

import dask_torch_data as dtd

EPOCHS = 3


@torch.no_grad()
def validate(accelerator, model, loader):
    """Each row comes once, so sums over the ranks are exact."""
    sums = torch.zeros(3, device=accelerator.device)
    for batch, labels in loader:
        scores = model(batch)
        sums[0] += cross_entropy(scores, labels, reduction="sum")
        sums[1] += (scores.argmax(1) == labels).sum()
        sums[2] += len(labels)
    loss, right, rows = accelerator.reduce(sums, "sum").tolist()
    return f"loss {loss / rows:.5f}, {right:.0f} of {rows:.0f} right"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="a folder, resumed from if it exists")
    parser.add_argument("--stop-at", type=int, metavar="STEP")
    options = parser.parse_args()
    accelerator = Accelerator(cpu=not torch.cuda.is_available())

    x = da.random.default_rng(0).standard_normal((3521, 8), chunks=(400, 8), dtype="float32")
    dataset = dtd.DaskDataset(x, x[:, :4].argmax(axis=1))
    train, valid = dataset.subset(slice(3200)), dataset.subset(slice(3200, None))
    size = 64 // accelerator.num_processes
    training = dtd.DaskDataLoader(train, size, shuffle=True, device=accelerator.device)
    validation = dtd.DaskDataLoader(valid, 32, device=accelerator.device)

    torch.manual_seed(0)
    model = torch.nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    steps = EPOCHS * len(training)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=steps)
    # Prepare neither the loaders nor the schedule, which would then step once for each rank.
    model, optimizer = accelerator.prepare(model, optimizer)
    accelerator.register_for_checkpointing(training, schedule)
    if options.checkpoint.exists():
        accelerator.load_state(options.checkpoint)

    for epoch in range(training.sampler.epoch, EPOCHS):
        for batch, labels in training:
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(batch), labels))
            optimizer.step()
            schedule.step()
            if schedule.last_epoch == options.stop_at:
                accelerator.save_state(options.checkpoint)
                accelerator.wait_for_everyone()
                return accelerator.end_training()
        scores = validate(accelerator, model, validation)
        accelerator.print(f"epoch {epoch}: rate {schedule.get_last_lr()[0]:.5f}, {scores}")
    stats = train.stats()
    accelerator.print(f"rank 0 read {stats.rows // size} batches in {stats.requests} requests")
    accelerator.end_training()


if __name__ == "__main__":
    main()
