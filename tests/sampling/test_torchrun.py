import json
import runpy
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dask_torch_data as dtd
from tests.sampling import two_ranks
from tests.support import ROOT, torchrun

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "resume.py"


def uninterrupted():
    """The example's training in one process, with nothing of this package."""
    example = runpy.run_path(str(EXAMPLE))
    dataset = TensorDataset(*map(torch.from_numpy, da.compute(*example["make_data"]())))
    model, optimizer = example["make_model"]()
    sampler = DistributedSampler(dataset, 1, 0)
    for epoch in range(example["EPOCHS"]):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(dataset, example["GLOBAL_BATCH"], sampler=sampler):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model.state_dict()


@pytest.mark.timeout(330)  # two jobs, each with a limit of its own
def test_a_job_killed_on_two_ranks_ends_on_three_as_if_it_never_was(cluster, tmp_path):
    path, scheduler = tmp_path / "run.pt", cluster.scheduler_address
    killed = torchrun(EXAMPLE, path, "--crash-at=27", ranks=2, scheduler=scheduler, check=False)
    assert "SIGKILL" in killed.stderr, killed.stderr
    state = torch.load(path)["sampler"]
    assert (state["epoch"], state["position"]) == (1, 5 * 60)

    resumed = torchrun(EXAMPLE, path, ranks=3, scheduler=scheduler)
    assert "resuming after step 25" in resumed.stdout
    checkpoint = torch.load(path)
    assert checkpoint["step"] == 60
    torch.testing.assert_close(checkpoint["model"], uninterrupted(), rtol=0, atol=1e-5)


def test_two_ranks_evaluate_exactly_and_share_weighted_draws(client, tmp_path):
    random = np.random.default_rng(0)
    data, labels = random.normal(size=(41, 4)).astype("float32"), random.integers(3, size=41)
    arrays = {"data": data, "labels": labels, "ids": np.arange(41), "weights": random.random(41)}
    for name, array in arrays.items():
        dtd.publish(name, da.from_array(array, chunks=9))

    torchrun(Path(two_ranks.__file__), tmp_path, scheduler=client.scheduler.address)
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    right = two_ranks.make_model().eval()(torch.from_numpy(data)).argmax(1).numpy() == labels
    assert [rank["all"] for rank in seen] == [
        {"totals": [right.sum(), 41], "steps": steps} for steps in (3, 2)
    ]
    assert [rank["one row"] for rank in seen] == [
        {"totals": [right[0], 1], "steps": steps} for steps in (1, 0)
    ]
    draws = list(dtd.DaskDistributedSampler(data, weights=arrays["weights"], epoch_size=50))
    assert [rank["weighted"] for rank in seen] == [draws[::2], draws[1::2]]
