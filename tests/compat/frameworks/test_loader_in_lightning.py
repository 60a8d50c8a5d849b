"""DaskDataLoader under Lightning in this process, which plays one rank of several at a time."""

import itertools
import logging

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler

import dask_torch_data as dtd
from tests.support import run_python

lightning = pytest.importorskip("lightning")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

ROWS, BATCH, EPOCHS = 48, 2, 3
QUIET = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR, "lightning.pytorch")


class Recorder(lightning.LightningModule):
    """Notes what it is given. With a folder, it saves at every kind of moment in epoch 1."""

    def __init__(self, folder=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.folder, self.seen, self.validated = folder, {}, []

    def training_step(self, batch):
        rows = batch["ours"] if isinstance(batch, dict) else batch
        self.seen.setdefault(self.current_epoch, []).extend(rows[0].tolist())
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated.append(self.current_epoch)

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def save(self, name):
        if self.folder and self.current_epoch == 1:
            self.trainer.save_checkpoint(self.folder / name)

    def on_train_epoch_start(self):
        self.save("epoch start")

    def on_train_batch_end(self, output, batch, index):
        self.save(f"batch {index + 1}")

    def on_validation_end(self):
        self.save(f"validation {self.trainer.fit_loop.epoch_loop.batch_idx + 1}")

    def on_train_epoch_end(self):
        self.save("epoch end")


def trainer(**options):
    options = {"max_epochs": EPOCHS, "num_sanity_val_steps": 0, **options}
    return lightning.Trainer(accelerator="cpu", **dict.fromkeys(QUIET, False), **options)


def loader(ranks, rank=0, batch_size=BATCH, kind=dtd.DaskDistributedSampler, **options):
    dataset = dtd.DaskDataset(np.arange(ROWS))
    return dtd.DaskDataLoader(dataset, batch_size, sampler=kind(dataset, ranks, rank), **options)


def fit(train, folder=None, checkpoint=None, validate=False, **options):
    validation = dtd.DaskDataLoader(dtd.DaskDataset(np.arange(3)), 3) if validate else None
    trainer(**options).fit(model := Recorder(folder), train, validation, ckpt_path=checkpoint)
    return model


def order(epoch):
    sampler = DistributedSampler(range(ROWS), 1, 0)
    sampler.set_epoch(epoch)
    return list(sampler)


def rest(rows_done, ranks, rank):
    shares = {1: order(1)[rows_done:][rank::ranks], 2: order(2)[rank::ranks]}
    return {epoch: rows for epoch, rows in shares.items() if rows}


@pytest.mark.parametrize(
    "options",
    [{}, {"validate": True}, {"validate": True, "val_check_interval": 0.5}, {"max_steps": 999}],
    ids=str,
)
def test_every_checkpoint_resumes_on_any_number_of_ranks(tmp_path, options):
    saved = fit(loader(2), tmp_path, **options)
    assert saved.seen == {epoch: order(epoch)[::2] for epoch in range(EPOCHS)}
    moments = {"epoch start": 0, "batch 3": 12, "batch 9": 36, "batch 12": ROWS, "epoch end": ROWS}
    moments |= {path.name: int(path.name[-2:]) * 4 for path in tmp_path.glob("validation*")}
    for (moment, rows_done), ranks in itertools.product(moments.items(), [1, 2, 4]):
        model = fit(loader(ranks, ranks - 1), None, tmp_path / moment, **options)
        assert model.seen == rest(rows_done, ranks, ranks - 1), (moment, ranks)
        assert model.lr_schedulers().last_epoch == EPOCHS, (moment, ranks)
        if options == {"validate": True} and rows_done < ROWS:
            assert model.validated == [1, 2], (moment, ranks)


@pytest.mark.parametrize("options", [{"batch_size": 5}, {"batch_size": 1, "num_workers": 1}])
def test_the_batch_size_and_the_workers_may_change(tmp_path, options):
    fit(loader(2, num_workers=2), tmp_path)
    assert fit(loader(2, **options), None, tmp_path / "batch 9").seen == rest(36, 2, 0)


@pytest.mark.parametrize("moment", ["epoch end", "after fit"])
def test_an_epoch_that_max_steps_cut_short_is_taken_up_again(tmp_path, moment):
    fit(loader(2), tmp_path, max_steps=12 + 3).trainer.save_checkpoint(tmp_path / "after fit")
    for ranks in (1, 2):
        model = fit(loader(ranks), None, tmp_path / moment, max_steps=999)
        assert model.seen == rest(12, ranks, 0)
        assert model.lr_schedulers().last_epoch == EPOCHS


def test_a_resumed_run_is_resumed_again(tmp_path):
    fit(loader(1), tmp_path / "first")
    fit(loader(4), tmp_path / "second", tmp_path / "first/batch 8")
    assert fit(loader(2), None, tmp_path / "second/batch 3").seen == rest(24, 2, 0)


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_limit_on_batches_counts_steps(tmp_path, ranks):
    fit(loader(2), tmp_path, limit_train_batches=4)
    for done in (3, 4):
        seen = fit(loader(ranks), None, tmp_path / f"batch {done}", limit_train_batches=4).seen
        assert seen.get(1, []) == order(1)[4 * done :: ranks][: (4 - done) * BATCH]
        assert seen[2] == order(2)[::ranks][: 4 * BATCH]


def test_the_longest_of_several_loaders_decides(tmp_path):
    def loaders(ranks):
        return {"ours": loader(ranks), "short": loader(ranks, batch_size=3 * BATCH)}

    fit(loaders(2), tmp_path)
    assert fit(loaders(4), None, tmp_path / "batch 6").seen == rest(24, 4, 0)


def test_another_sampler_resumes_on_the_same_ranks(tmp_path):
    def foreign(ranks):
        return loader(ranks, kind=DistributedSampler)

    assert fit(foreign(2), tmp_path).seen == {e: order(e)[::2] for e in range(EPOCHS)}
    for moment, rows_done in {"batch 3": 12, "batch 12": ROWS, "epoch end": ROWS}.items():
        assert fit(foreign(2), None, tmp_path / moment).seen == rest(rows_done, 2, 0)
    with pytest.raises(ValueError, match="length"):
        fit(foreign(4), None, tmp_path / "batch 3")


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"sampler": range(5000)}, {"drop_last": True}], ids=str
)
def test_predict_rebuilds_the_loader_with_its_options(options):
    class Indices(lightning.pytorch.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            written.append((prediction.tolist(), [-index for index in indices]))

    dataset, written = dtd.DaskDataset(np.arange(5000)), []
    ours = dtd.DaskDataLoader(dataset, 300, after_collate=lambda batch: -batch[0], **options)
    predicting = trainer(callbacks=[Indices()])
    for _ in range(2):
        assert torch.cat(predicting.predict(Recorder(), ours)).tolist() == list(range(0, -5000, -1))
    assert len(written) == 34 and all(values == indices for values, indices in written)


FIRST_USED_IN_A_HOOK = """
import lightning, numpy as np, torch, dask_torch_data as dtd

class Model(lightning.LightningModule):
    def predict_dataloader(self):
        dataset = dtd.DaskDataset(np.arange(5))
        return dtd.DaskDataLoader(dataset, batch_size={}, after_collate=lambda batch: [-batch[0]])

    def predict_step(self, batch):
        return batch[0].reshape(-1)

trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
print(torch.cat(trainer.predict(Model())).tolist())
"""


@pytest.mark.parametrize("batch_size", [2, None])
def test_a_loader_that_is_first_imported_in_a_hook_is_rebuilt_with_its_options(batch_size):
    printed = run_python("-c", FIRST_USED_IN_A_HOOK.format(batch_size), timeout=120).stdout
    assert printed == "[0, -1, -2, -3, -4]\n"


def test_predict_keeps_a_token_budget():
    options = {"max_tokens": 40, "lengths": np.arange(50) % 9, "after_collate": lambda one: one[0]}
    ours = dtd.DaskDataLoader(dtd.DaskDataset(np.arange(50)), **options)
    predicted = [batch.tolist() for batch in trainer().predict(Recorder(), ours)]
    assert predicted == [batch.tolist() for batch in ours]


@pytest.mark.parametrize("kind", [dtd.DaskDistributedSampler, DistributedSampler])
def test_fabric_counts_on_from_a_loaded_position(kind):
    def rows_of(batches):
        return [row for (rows,) in batches for row in rows.tolist()]

    fabric, saved, resumed = (
        lightning.Fabric(accelerator="cpu"),
        loader(2, kind=kind),
        loader(2, kind=kind),
    )
    batches = fabric.setup_dataloaders(saved)
    assert rows_of(batches) == order(0)[::2]
    assert rows_of(itertools.islice(batches, 3)) == order(1)[:12:2]
    batches = fabric.setup_dataloaders(resumed)
    resumed.load_state_dict(saved.state_dict())
    assert {1: rows_of(batches), 2: rows_of(batches)} == rest(12, 2, 0)


def test_our_sampler_inside_a_batch_sampler_resumes_on_any_number_of_ranks(tmp_path):
    def batched(ranks):
        sampler = loader(ranks).sampler
        return dtd.DaskDataLoader(sampler.dataset, batch_sampler=BatchSampler(sampler, 2, False))

    fit(batched(2), tmp_path)
    assert fit(batched(4), None, tmp_path / "batch 6").seen == rest(24, 4, 0)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_a_resume_without_the_callback_is_refused(tmp_path, options):
    first, second, resumed = trainer(max_steps=2), trainer(max_steps=30), Recorder()
    first.callbacks = second.callbacks = []  # as when the entry point is not installed
    first.fit(Recorder(), loader(1, **options))
    first.save_checkpoint(tmp_path / "saved")
    with pytest.raises(RuntimeError, match="install dask-torch-data again"):
        second.fit(resumed, loader(1, **options), ckpt_path=tmp_path / "saved")
    assert resumed.seen == {}
    trainer(max_steps=30).fit(resumed, loader(1, **options), ckpt_path=tmp_path / "saved")
    assert resumed.seen[0] == list(DistributedSampler(range(ROWS), 1, 0))[2 * BATCH :]


def test_no_step_is_skipped_while_lightning_counts_them():
    def parse(row):
        if row[0] == 2:
            raise KeyError("bad")
        return row

    loader = dtd.DaskDataLoader(dtd.DaskDataset(np.arange(8), transform=parse), 1, max_errors=5)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **dict.fromkeys(QUIET, False))
    with pytest.raises(KeyError, match="as Lightning does"):
        trainer.fit(Recorder(), loader)
