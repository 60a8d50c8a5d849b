"""Hugging Face Accelerate on two processes.

    torchrun --nproc-per-node=2 examples/accelerate_ddp.py

With DASK_SCHEDULER_ADDRESS set, the data lives on that cluster. Otherwise each rank computes it.
"""

import dask.array as da
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import dask_torch_data as dtd


def main():
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    x = da.random.default_rng(0).standard_normal((6400, 8), chunks=(800, 8), dtype="float32")
    dataset = dtd.DaskDataset(x, x[:, :4].argmax(axis=1), da.arange(6400))
    # A prepared loader splits the rows and sets the epoch, so the sampler must not split them.
    sampler = dtd.DaskDistributedSampler(dataset, num_replicas=1)
    model = torch.nn.Linear(8, 4)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.1), DataLoader(dataset, 32, sampler=sampler)
    )

    for epoch in range(3):
        seen = []
        for batch, labels, rows in loader:
            optimizer.zero_grad()
            accelerator.backward(torch.nn.functional.cross_entropy(model(batch), labels))
            optimizer.step()
            seen.append(rows)
        rows = accelerator.gather(torch.cat(seen))
        counts = f"{len(rows)} rows, {len(rows.unique())} distinct"
        accelerator.print(f"epoch {epoch}: {counts}, first {rows[:3].tolist()}")
    stats = dataset.stats()
    accelerator.print(f"rank 0 read {stats.rows // 32} batches in {stats.requests} requests")
    accelerator.end_training()


if __name__ == "__main__":
    main()
