"""Training that survives being killed, and goes on with any number of ranks.

    torchrun --nproc-per-node=2 examples/resume.py run.pt --crash-at 27
    torchrun --nproc-per-node=3 examples/resume.py run.pt

The second job takes up the global order where the last checkpoint left it. The batch over all
ranks stays at 60 rows, so the model ends as if nothing had happened, up to rounding.

With DASK_SCHEDULER_ADDRESS set, the data lives on that cluster. Otherwise each rank computes it.
"""

import argparse
import os
import signal
from pathlib import Path

import dask.array as da
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import dask_torch_data as dtd

EPOCHS = 3
GLOBAL_BATCH = 60
SAVE_EVERY = 5


def make_data():
    x = da.random.default_rng(0).standard_normal((1200, 8), chunks=(100, 8), dtype="float32")
    return x, x[:, :4].argmax(axis=1)


def make_model():
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 4)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def save(checkpoint, path):
    """Replace the file in one step, so that a kill never leaves half a checkpoint."""
    partial = path.with_name(path.name + ".partial")
    torch.save(checkpoint, partial)
    partial.replace(path)


def train(dataset, path, crash_at):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sampler = dtd.DaskDistributedSampler(dataset)
    loader = DataLoader(dataset, GLOBAL_BATCH // ranks, sampler=sampler, num_workers=1)
    model, optimizer = make_model()

    step = 0
    if path.exists():
        checkpoint = torch.load(path)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        sampler.load_state_dict(checkpoint["sampler"])
        step = checkpoint["step"]
        if rank == 0:
            print(f"resuming after step {step}: {sampler}", flush=True)

    parallel = DistributedDataParallel(model)
    for epoch in range(sampler.epoch, EPOCHS):
        sampler.set_epoch(epoch)
        consumed = 0  # the loader's worker draws ahead, so count what was really trained on
        for x, y in loader:
            loss = torch.nn.functional.cross_entropy(parallel(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            consumed += len(y)

            if rank == 0 and step % SAVE_EVERY == 0:
                checkpoint = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "sampler": sampler.state_dict(consumed=consumed),
                    "step": step,
                }
                save(checkpoint, path)
                print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}, saved", flush=True)
            if step == crash_at:
                os.kill(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="resumed from if it exists")
    parser.add_argument("--crash-at", type=int, metavar="STEP", help="die after this step")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun")

    dist.init_process_group("gloo")
    with dtd.DaskDataset(*make_data()) as dataset:
        train(dataset, options.checkpoint, options.crash_at)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
