"""How long a GPU is idle under each loader. `make gpu` runs this after the tests.

python -m benchmarks.gpu [--device cpu --scale 0.01]

Idle is the share of an epoch beyond what the same steps take on a batch that is on the device
already. So it also counts a loader's threads holding up the thread that starts the kernels.
"""

import argparse
import dataclasses
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dask_torch_data as dtd
from benchmarks.cluster import Cluster, running
from benchmarks.workloads import WORKLOADS, Dense, WrongRows

SCALES = {"tabular": 0.25, "images": 0.5}
LOADER_WORKERS = 4


def model_for(work: Dense) -> nn.Module:
    if len(work.shape) == 1:
        pairs = itertools.pairwise([*work.shape, 1024, 1024, 1024])
        layers = [one for pair in pairs for one in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers, nn.Linear(1024, 10))
    pairs = itertools.pairwise([work.shape[0], 64, 128, 256, 512])
    layers = [one for pair in pairs for one in (nn.Conv2d(*pair, 3, stride=2), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def loaders(work: Dense, dataset: dtd.DaskDataset, device: torch.device) -> dict[str, Any]:
    tensors = TensorDataset(torch.from_numpy(work.in_memory()), torch.arange(work.rows))
    stock = {"batch_size": work.batch, "pin_memory": device.type == "cuda"}
    workers = {"num_workers": LOADER_WORKERS, "persistent_workers": True}
    return {
        "stock loader, tensors in local RAM": DataLoader(tensors, shuffle=True, **stock),
        f"the same with {LOADER_WORKERS} loader workers": DataLoader(
            tensors, shuffle=True, **stock, **workers
        ),
        "stock loader, DaskDataset": DataLoader(
            dataset, sampler=dtd.DaskDistributedSampler(dataset), **stock
        ),
        "DaskDataLoader(device=)": dtd.DaskDataLoader(dataset, work.batch, True, device=device),
    }


def compare(work: Dense, address: str, device: torch.device, rounds: int) -> Iterator[str]:
    """Yield a line for each loader. They take turns, and the first round is not counted."""
    model = model_for(work).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def epoch(batches: Iterable[Any]) -> tuple[float, torch.Tensor]:
        seen, began = [], time.perf_counter()
        for batch in batches:
            features, labels = (one.to(device, non_blocking=True) for one in batch)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features.float()), labels % 10).backward()
            optimizer.step()
            seen.append(labels.clone())
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - began, torch.cat(seen).cpu()

    with dtd.DaskDataset("data", "labels", client=address) as dataset:
        batch = [torch.from_numpy(one).to(device) for one in dataset[: work.batch]]
        starts = range(0, work.rows, work.batch)
        resident = [[one[: work.rows - start] for one in batch] for start in starts]
        contenders = loaders(work, dataset, device)
        idle: dict[str, list[float]] = {title: [] for title in contenders}
        for _ in range(1 + rounds):
            busy, _ = epoch(resident)
            for title, loader in contenders.items():
                seconds, rows = epoch(loader)
                if not torch.equal(rows.sort().values, torch.arange(work.rows)):
                    raise WrongRows(f"{title} did not give every row once.")
                idle[title].append(1 - busy / seconds)
    for title, (_, *shares) in idle.items():
        spread = f"{min(shares):.0%} to {max(shares):.0%}"
        yield f"| {work.title} | {title} | {statistics.median(shares):.0%} | {spread} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(SCALES))
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--check", action="store_true", help="only check that there is a GPU")
    options = parser.parse_args()
    is_gpu = options.device.type == "cuda"
    if is_gpu and not torch.cuda.is_available():
        cause = "sees none" if torch.backends.cuda.is_built() else "was built without CUDA"
        sys.exit(
            f"This needs a GPU, but torch {torch.__version__} under {sys.executable} {cause}. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or run: make gpu GPU_PYTHON=<a Python "
            "whose torch has CUDA>"
        )
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if is_gpu else 'the CPU'}")
    if options.check:
        return
    print(f"| data | loader | idle | in {options.rounds} rounds |\n{'|---' * 4}|")
    for name in options.workloads:
        work = WORKLOADS[name].scaled(SCALES[name] * options.scale)
        work = dataclasses.replace(work, title=f"{work.rows:,} x {list(work.shape)} {work.dtype}")
        with (
            tempfile.TemporaryDirectory() as scratch,
            running(Cluster(), work, Path(scratch)) as at,
        ):
            print(*compare(work, at, options.device, options.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
