"""A run that is resumed from any checkpoint does what the whole run did from there on."""

import itertools
import logging
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

import dask_torch_data as dtd
from tests.support import run_python

lightning = pytest.importorskip("lightning")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

ROWS = 10
QUIET = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR, "lightning.pytorch")
    caplog.set_level(logging.ERROR, "lightning.fabric")


class Steps:
    """Notes each step, and saves at every kind of moment if it has a folder."""

    waits_for_a_plateau = False

    def __init__(self, folder, counts_steps):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.folder, self.counts_steps, self.steps, self.saved = folder, counts_steps, [], {}

    def training_step(self, batch, index):
        rows = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, batch)
        rate = self.optimizers().param_groups[0]["lr"]
        self.steps.append((self.current_epoch, index, self.global_step, rate, rows))
        return self.weight.sum()

    def validation_step(self, batch):
        self.log("loss", 1.0)

    def configure_optimizers(self):
        if self.counts_steps:
            assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=1)
        schedules = [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma) for gamma in (0.5, 0.9)]
        if self.waits_for_a_plateau:
            schedules[0] = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        by_epoch = {"scheduler": schedules[0], "monitor": "loss"}
        return [optimizer], [by_epoch, {"scheduler": schedules[1], "interval": "step"}]

    def save(self, moment):
        if self.folder:
            path = self.folder / f"{moment} {self.global_step}"
            self.trainer.save_checkpoint(path)
            self.saved[path] = len(self.steps)

    def on_train_epoch_start(self):
        self.save("epoch start")

    def on_train_batch_end(self, *_):
        self.save("step")

    def on_validation_end(self):
        self.save("validation")

    def on_train_epoch_end(self):
        self.save("epoch end")


def fit(loaders, folder=None, checkpoint=None, counts_steps=False, package=lightning, **options):
    options = {"max_epochs": 3, "num_sanity_val_steps": 0, "limit_val_batches": 0, **options}
    trainer = package.Trainer(accelerator="cpu", **dict.fromkeys(QUIET, False), **options)
    model = type("Model", (Steps, package.LightningModule), {})(folder, counts_steps)
    trainer.fit(model, loaders, DataLoader([0]), ckpt_path=checkpoint)
    model.save("after fit")
    return model


def assert_every_checkpoint_resumes(loaders, folder, **options):
    whole = fit(loaders(), folder, **options)
    assert len(whole.saved) > len(whole.steps) > 0
    for path, done in whole.saved.items():
        assert fit(loaders(), None, path, **options).steps == whole.steps[done:], path.name


def dataset(rows=ROWS):
    """Each row comes with a random number, which a resumed run must repeat."""
    return dtd.DaskDataset(np.arange(rows), transform=lambda row, rng: (*row, rng.integers(999)))


def plain(rows=ROWS):
    return dtd.DaskDataLoader(dataset(rows), 3, shuffle=True)


def budgeted():
    lengths = np.arange(ROWS) % 5 + 1
    return dtd.DaskDataLoader(dataset(), shuffle=True, max_tokens=10, lengths=lengths)


def seeded_order(rows=ROWS):
    return RandomSampler(range(rows), generator=torch.Generator().manual_seed(5))


def seeded(rows=ROWS):
    return dtd.DaskDataLoader(dataset(rows), 3, sampler=seeded_order(rows))


class Unsized:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return iter(self.sampler)


def unsized_batches():
    return dtd.DaskDataLoader(
        dataset(), batch_sampler=Unsized(BatchSampler(seeded_order(), 3, False))
    )


def unsized_indices():
    order = Unsized(DistributedSampler(range(ROWS), 1, 0))
    order.set_epoch = order.sampler.set_epoch
    return dtd.DaskDataLoader(dataset(), 3, sampler=order)


def endless():
    return dtd.DaskDataLoader(dataset(), 3, sampler=(n * n % 7 for n in itertools.count()))


def two():
    return {"long": plain(), "short": plain(4)}


def two_seeded():
    return [seeded(4), seeded()]


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    rows = dtd.DaskDataset(np.arange(ROWS))
    return StatefulDataLoader(rows, 3, sampler=dtd.DaskDistributedSampler(rows))


@pytest.mark.parametrize(
    "loaders", [plain, seeded, unsized_batches, unsized_indices, two, two_seeded, stateful]
)
@pytest.mark.parametrize(
    "options",
    [{}, {"counts_steps": True, "max_steps": 11, "limit_val_batches": 1}],
    ids=["epochs", "counted steps"],
)
def test_every_checkpoint(tmp_path, loaders, options):
    assert_every_checkpoint_resumes(loaders, tmp_path, **options)


def test_a_token_budget(tmp_path):
    assert_every_checkpoint_resumes(budgeted, tmp_path, max_epochs=2, limit_val_batches=1)


@pytest.mark.parametrize("loaders", [plain, seeded, endless])
def test_epochs_that_a_limit_ends(tmp_path, loaders):
    assert_every_checkpoint_resumes(loaders, tmp_path, limit_train_batches=2, limit_val_batches=1)


def test_an_endless_sampler(tmp_path):
    assert_every_checkpoint_resumes(endless, tmp_path, max_steps=5, counts_steps=True)


@pytest.mark.parametrize("loaders", [plain, unsized_batches])
@pytest.mark.parametrize("stop", [5, 6, 8])
def test_a_run_that_max_steps_ended_goes_on_without_it(tmp_path, loaders, stop):
    whole = fit(loaders()).steps
    fit(loaders(), tmp_path, max_steps=stop)
    for moment in ("epoch end", "after fit"):
        assert fit(loaders(), None, tmp_path / f"{moment} {stop}").steps == whole[stop:], moment


@pytest.mark.parametrize("moment", ["step 4", "epoch start 4", "step 5"])
def test_the_checkpoints_of_a_resumed_run(tmp_path, moment):
    fit(seeded(), tmp_path / "first")
    second = fit(seeded(), tmp_path / "second", tmp_path / "first" / moment)
    for path, done in second.saved.items():
        assert fit(seeded(), None, path).steps == second.steps[done:], path.name


def test_a_schedule_that_waits_for_a_plateau_sees_the_resumed_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr(Steps, "waits_for_a_plateau", True)
    whole = fit(plain(), tmp_path, limit_val_batches=1).steps
    assert fit(plain(), None, tmp_path / "step 5", limit_val_batches=1).steps == whole[5:]


def test_a_stock_loaders_workers_start_in_the_right_epoch(tmp_path):
    def stock():
        rows = dtd.DaskDataset(np.arange(ROWS))
        return DataLoader(rows, 3, sampler=dtd.DaskDistributedSampler(rows), num_workers=1)

    whole = fit(stock(), tmp_path, max_epochs=2).steps
    resumed = fit(stock(), None, tmp_path / "epoch end 4", counts_steps=True, max_epochs=2)
    assert resumed.steps == whole[4:]


def test_other_data_may_follow_a_whole_epoch_but_not_a_part(tmp_path):
    fit(seeded(), tmp_path)
    for other in (plain(6), seeded(6), [plain(6), plain(6)]):
        assert len(fit(other, None, tmp_path / "epoch end 4").steps) == 4
        with pytest.raises(ValueError, match="resumes only"):
            fit(other, None, tmp_path / "step 5")


def test_the_other_package_and_a_list_of_callbacks_that_is_used_twice(tmp_path):
    package = pytest.importorskip("pytorch_lightning")
    options = {"package": package, "counts_steps": True, "callbacks": [package.Callback()]}
    whole = fit(unsized_batches(), tmp_path, **options)
    assert fit(unsized_batches(), None, tmp_path / "step 6", **options).steps == whole.steps[6:]
    callbacks = package.Trainer().callbacks
    assert list(map(type, pickle.loads(pickle.dumps(callbacks)))) == list(map(type, callbacks))


@pytest.mark.parametrize("loaders", [plain, seeded])
@pytest.mark.parametrize(("moment", "done"), [("step 6", 6), ("step 8", 8), ("epoch end 8", 8)])
def test_checkpoints_of_the_first_release(loaders, moment, done):
    path = Path(__file__).with_name("checkpoints_v1") / f"{loaders.__name__} {moment}.ckpt"
    resumed = fit(loaders(), None, path.with_name(path.name.replace(" ", "-")), counts_steps=True)
    assert resumed.steps == fit(loaders()).steps[done:]


def test_other_jobs_load_little_and_save_what_they_would_have(tmp_path):
    code = """if True:
        import sys, lightning, torch
        class Model(lightning.LightningModule):
            training_step = configure_optimizers = lambda self, *batch: None
        def fit(epochs, checkpoint, with_ours):
            trainer = lightning.Trainer(max_epochs=epochs, barebones=True, accelerator="cpu")
            (callback,) = trainer.callbacks
            trainer.callbacks = [callback] * with_ours
            trainer.fit(Model(), torch.utils.data.DataLoader(range(3)), ckpt_path=checkpoint)
            trainer.save_checkpoint("saved")
            return torch.load("saved")
        assert len({str([fit(1, None, ours), fit(2, "saved", ours)]) for ours in (0, 1)}) == 1
        assert not {"dask", "dask_torch_data._samplers"} & sys.modules.keys()
    """
    run_python("-c", code, cwd=tmp_path)


def mixed(shares, **options):
    members = {"a": np.arange(40), "b": np.arange(40, 70), "c": np.arange(70, 90)}
    rows = dtd.concat({name: dtd.DaskDataset(members[name]) for name in shares})
    return dtd.DaskDataLoader(rows, shuffle=True, proportions=shares, epoch_size=8, **options)


def test_epochs_with_unequal_numbers_of_batches_are_whole_validated_and_resumed(tmp_path):
    def loader():
        lengths = np.arange(70) % 3 * 4 + 1
        return mixed({"a": 2, "b": 1}, max_tokens=10, lengths=lengths, seed=3)

    alone = loader()
    epochs = [[batch.tolist() for (batch,) in alone] for _ in range(3)]
    assert len(epochs[1]) < len(epochs[0]) < len(epochs[2])
    whole = fit(loader(), tmp_path, limit_val_batches=1)
    assert [step[-1][0] for step in whole.steps] == list(itertools.chain(*epochs))
    ends = [done for path, done in whole.saved.items() if "validation" in path.name]
    assert ends == list(itertools.accumulate(map(len, epochs)))
    assert_every_checkpoint_resumes(loader, tmp_path, limit_val_batches=1)
    beside = fit([loader(), Unsized(range(99))], limit_train_batches=2, max_epochs=2)
    assert len(beside.steps) == 4


def test_a_mixture_that_changes_at_any_checkpoint_keeps_its_members_places(tmp_path):
    first = fit(mixed({"a": 3, "b": 1}, batch_size=4), tmp_path, max_epochs=2)
    for path, done in first.saved.items():
        second = fit(mixed({"a": 1, "b": 2, "c": 1}, batch_size=4), None, path, max_epochs=4)
        rows = [row for step in first.steps[:done] + second.steps for row in step[-1][0]]
        assert len(set(rows)) == len(rows) == 32, path.name
