"""Run by torchrun: a stretch of a run with a token budget, a mixture and bad rows."""

import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dask_torch_data as dtd

MEMBERS = {"web": range(400), "code": range(1000, 1200), "books": range(2000, 2100)}
BAD = range(5, 400, 40)


def checked(row):
    if row[0] in BAD:
        raise ValueError("corrupt")
    return row


def main(folder, shares, steps):
    dist.init_process_group("gloo")
    members = {name: dtd.DaskDataset(np.array(MEMBERS[name]), transform=checked) for name in shares}
    lengths = np.concatenate([MEMBERS[name] for name in shares]) ** 2 % 97
    options = {"max_tokens": 400, "lengths": lengths, "max_errors": len(BAD), "epoch_size": 600}
    loader = dtd.DaskDataLoader(dtd.concat(members), shuffle=True, proportions=shares, **options)
    if (folder / "checkpoint").exists():
        dcp.load({"loader": loader}, checkpoint_id=folder / "checkpoint")
    batches = []
    for (batch,) in islice(loader, steps):
        dist.all_reduce(torch.ones(1))  # which would wait for ever for a rank with fewer steps
        batches.append(batch.tolist())
    if steps:
        dcp.save({"loader": loader}, checkpoint_id=folder / "checkpoint")
    seen = {"batches": batches, "errors": [error.row for error in loader.errors]}
    (folder / f"{dist.get_world_size()}-{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3]) or None)
