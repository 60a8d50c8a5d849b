"""Lightning with a schedule, exact validation, and checkpoints that resume on any number of ranks.

    torchrun --nproc-per-node=2 examples/lightning_ddp.py checkpoints --stop-at 70
    torchrun --nproc-per-node=4 examples/lightning_ddp.py checkpoints

With DASK_SCHEDULER_ADDRESS set, the data lives on that cluster. Otherwise each rank computes it.
"""

import argparse
import os
from pathlib import Path

import dask.array as da
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric, SumMetric

import dask_torch_data as dtd

EPOCHS = 3


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 4)
        # These add up over rows and ranks. log(..., sync_dist=True) is wrong for unequal batches.
        self.loss, self.right, self.rows = MeanMetric(), SumMetric(), SumMetric()

    def training_step(self, batch):
        return cross_entropy(self.layer(batch["x"]), batch["y"])

    def validation_step(self, batch):
        scores, labels = self.layer(batch["x"]), batch["y"]
        self.loss.update(cross_entropy(scores, labels, reduction="none"))
        self.right.update(scores.argmax(1) == labels)
        self.rows.update(len(labels))
        self.log_dict({"loss": self.loss, "right": self.right, "rows": self.rows})

    def on_train_epoch_end(self):
        if self.trainer.is_last_batch:
            (rate,) = self.lr_schedulers().get_last_lr()
            scores = "loss {loss:.5f}, {right:.0f} of {rows:.0f} right"
            scores = scores.format(**self.trainer.callback_metrics)
            self.print(f"epoch {self.current_epoch}: rate {rate:.5f}, {scores}")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class StopAt(lightning.Callback):
    """Stands in for the end of a job's time. max_steps would shorten the schedule too."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoints", type=Path, help="a folder, resumed from if it has one")
    parser.add_argument("--stop-at", type=int, metavar="STEP")
    options = parser.parse_args()
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    x = da.random.default_rng(0).standard_normal((3521, 8), chunks=(400, 8), dtype="float32")
    dataset = dtd.DaskDataset({"x": x, "y": x[:, :4].argmax(axis=1)})
    train, valid = dataset.subset(slice(3200)), dataset.subset(slice(3200, None))
    training = dtd.DaskDataLoader(train, 64 // devices, shuffle=True)  # saved in the checkpoints
    validation = dtd.DaskDataLoader(valid, 32)  # each row once, in equally many steps on all ranks

    saving = ModelCheckpoint(
        options.checkpoints, "latest", every_n_train_steps=10, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=devices,
        max_epochs=EPOCHS,
        callbacks=[saving, StopAt(options.stop_at)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    latest = options.checkpoints / "latest.ckpt"
    torch.manual_seed(0)
    trainer.fit(Classifier(), training, validation, ckpt_path=latest if latest.exists() else None)
    stats = train.stats()
    batches = stats.rows // training.batch_size
    trainer.print(f"rank 0 read {batches} batches in {stats.requests} requests")


if __name__ == "__main__":
    main()
