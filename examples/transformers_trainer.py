"""transformers.Trainer on two processes, with a tiny BERT that is built here and not downloaded.

    torchrun --nproc-per-node=2 examples/transformers_trainer.py checkpoints

With DASK_SCHEDULER_ADDRESS set, the data lives on that cluster. Otherwise each rank computes it.
"""

import argparse

import dask.array as da
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import dask_torch_data as dtd


class DaskTrainer(Trainer):
    def _get_train_sampler(self, train_dataset=None):
        dataset = self.train_dataset if train_dataset is None else train_dataset
        # Trainer prepares its loader with Accelerate, which splits the rows.
        return dtd.DaskDistributedSampler(dataset, num_replicas=1, seed=self.args.seed)


def make_trainer(tokens, labels, output, **options):
    # The keys are the model's arguments. Trainer drops any other.
    dataset = dtd.DaskDataset({"input_ids": tokens, "labels": labels})
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = BertConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    arguments = TrainingArguments(
        output,
        per_device_train_batch_size=16,
        learning_rate=1e-2,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        report_to="none",
        **options,
    )
    return DaskTrainer(BertForSequenceClassification(config), arguments, train_dataset=dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", help="a folder for checkpoints")
    tokens = da.random.default_rng(0).integers(1, 64, (1600, 4), chunks=(200, 4))
    trainer = make_trainer(tokens, tokens[:, 0] % 2, parser.parse_args().output, num_train_epochs=2)
    loss = trainer.train().training_loss
    stats = trainer.train_dataset.stats()
    trainer.accelerator.print(f"mean loss {loss:.3f}")
    trainer.accelerator.print(
        f"rank 0 read {stats.rows // 16} batches in {stats.requests} requests"
    )
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
