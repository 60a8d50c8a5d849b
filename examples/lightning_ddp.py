"""Lightning with checkpoints that resume in the middle of an epoch, on any number of ranks.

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

import dask_torch_data as dtd


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 4)
        self.rows = []

    def training_step(self, batch):
        self.rows.append(batch["row"])
        return torch.nn.functional.cross_entropy(self.layer(batch["x"]), batch["y"])

    def on_train_epoch_end(self):
        if self.rows:
            rows = self.all_gather(torch.cat(self.rows)).flatten()
            counts = f"{len(rows)} rows, {len(rows.unique())} distinct"
            self.print(f"epoch {self.current_epoch}: {counts}, first {rows[:3].tolist()}")
        self.rows = []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoints", type=Path, help="a folder, resumed from if it has one")
    parser.add_argument("--stop-at", type=int, default=-1, metavar="STEP")
    options = parser.parse_args()

    x = da.random.default_rng(0).standard_normal((3200, 8), chunks=(400, 8), dtype="float32")
    dataset = dtd.DaskDataset({"x": x, "y": x[:, :4].argmax(axis=1), "row": da.arange(3200)})
    loader = dtd.DaskDataLoader(dataset, 32, shuffle=True)  # whose state goes in the checkpoints

    saving = ModelCheckpoint(
        options.checkpoints, "latest", every_n_train_steps=10, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_epochs=3,
        max_steps=options.stop_at,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    latest = options.checkpoints / "latest.ckpt"
    trainer.fit(Classifier(), loader, ckpt_path=latest if latest.exists() else None)
    stats = dataset.stats()
    trainer.print(f"rank 0 read {stats.rows // 32} batches in {stats.requests} requests")


if __name__ == "__main__":
    main()
