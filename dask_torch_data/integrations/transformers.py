"""A ``transformers.Trainer`` that reads ahead, and writes its predictions back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader, Sampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from dask_torch_data._indexing import as_array
from dask_torch_data._samplers.distributed import DaskDistributedSampler
from dask_torch_data._samplers.prefetch import PrefetchSampler
from dask_torch_data._writer import Writer
from dask_torch_data._writer.layout import numbered_rows
from dask_torch_data._writer.values import Values

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """Takes the arguments of ``transformers.Trainer``, and reads rows ahead.

    ``train_sampling_strategy`` may be ``"random"``, ``"group_by_length"`` or ``"sequential"``.
    Evaluation is not grouped, so predictions come in the order of the rows.
    """

    _write: Callable[[Any], None] | None = None

    @functools.cached_property
    def lengths(self) -> list[int]:
        """The training rows' lengths, read once to group them. Assign a list, and none is read."""
        name = getattr(self.processing_class, "model_input_names", ["input_ids"])[0]
        dataset: Any = self.train_dataset
        batches = DataLoader(dataset, batch_size=1024, collate_fn=list)
        return [len(row[name]) for rows in batches for row in rows]

    def write_predictions(
        self, dataset: Any, writer: Writer, convert: Callable[[Any], Values] | None = None
    ) -> None:
        """Predict every row, and let each rank write its own. Unlike ``predict``, it keeps none.

        Parameters
        ----------
        dataset : DaskDataset, or a subset or concatenation of some
            The writer's ``like``, or a subset of it. It needs no ``with_index``.
        writer : Writer
            One whose block has been entered, on every rank.
        convert : callable, optional
            Gets a batch's logits, and returns what to write: a tensor or a dict of them.

        Examples
        --------
        >>> with Writer(like=reviews, store="labels.parquet") as writer:
        ...     trainer.write_predictions(writer.remaining, writer, lambda out: out.argmax(1))
        """
        rows, loader = as_array(numbered_rows(dataset)[1]), self.get_test_dataloader(dataset)
        if self.args.dataloader_drop_last or not getattr(loader, "in_order", True):
            raise ValueError(
                "write_predictions needs every batch in its turn, but the arguments have "
                "dataloader_drop_last=True or dataloader_in_order=False. Leave those out."
            )
        # Accelerate deals out these batches as it does those of the dataset.
        twin: DataLoader[int] = DataLoader(rows, self.args.eval_batch_size)  # type: ignore[arg-type]
        indices = iter(self.accelerator.prepare_data_loader(twin))
        self._write = lambda out: writer.write(next(indices), convert(out) if convert else out)
        try:
            self.evaluation_loop(loader, "Prediction", prediction_loss_only=False)
        finally:
            self._write = None
        next(indices, None)  # Accelerate takes a loader for running until it has run out
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, {})

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Do as the base class does, but give the logits to a writer if there is one."""
        result = super().prediction_step(*args, **kwargs)
        if self._write is None:
            return result
        self._write(result[1])
        return None, None, None

    # The base class deals batches to the ranks, so each sampler gives the whole order.

    def _get_train_sampler(self, train_dataset: Any = None) -> Sampler[int]:
        dataset: Any = self.train_dataset if train_dataset is None else train_dataset
        args, strategy = self.args, self.args.train_sampling_strategy
        seed = args.seed if args.data_seed is None else args.data_seed
        if strategy in ("random", "sequential"):
            return DaskDistributedSampler(dataset, 1, shuffle=strategy == "random", seed=seed)
        if strategy != "group_by_length":
            raise ValueError(
                f"This Trainer cannot read ahead with train_sampling_strategy={strategy!r}. "
                "Pass 'random', 'group_by_length' or 'sequential'."
            )
        if len(self.lengths) != len(dataset):  # an epoch has one row for each length
            raise ValueError(
                f"Grouping needs a length for each of the {len(dataset)} rows, but has "
                f"{len(self.lengths)}. Assign this dataset's lengths to trainer.lengths."
            )
        size = args.train_batch_size * args.gradient_accumulation_steps
        return PrefetchSampler(_ByLength(size, self.lengths, seed), dataset)

    def _get_eval_sampler(self, eval_dataset: Any) -> Sampler[int]:
        return DaskDistributedSampler(eval_dataset, 1, shuffle=False)


class _ByLength(LengthGroupedSampler):
    """Takes its order from the seed and the epoch, so that ranks and resumed runs agree on it."""

    def __init__(self, batch_size: int, lengths: list[int], seed: int) -> None:
        super().__init__(batch_size, lengths=lengths)
        self.seed = seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self.generator = torch.Generator().manual_seed(self.seed + epoch)
