"""Runs a scenario against libraries in which private names have been changed.

Usage: ``python -m tests.compat.renamed SCENARIO PACKAGE:OLD:NEW ...``. The text is replaced in each
module's source as it is imported. The result and the package's warnings are printed as JSON.
"""

import json
import re
import sys
import warnings
from importlib.machinery import SourceFileLoader


def rename(changes):
    get_code = SourceFileLoader.get_code

    def get_renamed_code(loader, name):
        own = [change for change in changes if f"{name}.".startswith(f"{change[0]}.")]
        original = source = loader.get_source(name) if own else ""
        for _, old, new in own:
            source = re.sub(rf"\b{old}\b", new, source)
        if source == original:
            return get_code(loader, name)
        return compile(source, loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_renamed_code


def load():
    import numpy as np
    from torch.utils.data import DataLoader

    import dask_torch_data as dtd

    dataset = dtd.DaskDataset({"x": np.arange(40)})
    sampler = dtd.DaskDistributedSampler(dataset, shuffle=False)
    options = [{}, {"num_workers": 1, "multiprocessing_context": "fork"}]
    loaders = [DataLoader(dataset, 4, sampler=sampler, **more) for more in options]
    return [[batch["x"].tolist() for batch in loader] for loader in loaders]


def use_frameworks():
    import accelerate
    import lightning
    from torch.utils.data import DataLoader

    import dask_torch_data as dtd

    rows = []
    for prepare in (accelerate.Accelerator().prepare, lightning.Fabric().setup_dataloaders):
        sampler = dtd.DaskDistributedSampler(range(4), shuffle=False)
        loader = prepare(DataLoader(range(4), 4, sampler=sampler))
        rows += [batch.tolist() for _ in range(2) for batch in loader]

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            rows.append(batch.tolist())

        def configure_optimizers(self):
            return None

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    loader = DataLoader(range(4), 4, sampler=sampler, num_workers=1, multiprocessing_context="fork")
    lightning.Trainer(max_epochs=2, **quiet).fit(Model(), loader)
    return rows


def everything():
    return [load(), use_frameworks()]


if __name__ == "__main__":
    rename([change.split(":", 2) for change in sys.argv[2:]])
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = globals()[sys.argv[1]]()
    ours = [str(one.message) for one in caught if "dask-torch-data" in str(one.message)]
    print(json.dumps([result, ours]))
