"""Every way of reading that is measured."""

import dataclasses
from typing import Any

from benchmarks.cluster import Cluster
from benchmarks.stores import POOL_BYTES, WORKER_MEMORY


@dataclasses.dataclass(frozen=True)
class Contender:
    """``function`` is under ``benchmarks``. In ``feeds`` it opens a feed, else it measures."""

    label: str
    function: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    shuffle: str = "exact"
    cluster: Cluster | None = None
    peer: str | None = None  # the package that it needs
    cap: float | None = None  # seconds after its first batch at which an epoch is cut short


OURS = "dask-torch-data"
RANKS_AND_WORKERS = [(1, 2), (8, 2), (1, 8), (8, 8)]
WRAPPED = {
    "random": "RandomSampler",
    "weighted": "WeightedRandomSampler",
    "subset": "SubsetRandomSampler",
    "batch": "BatchSampler",
    "endless": "an endless generator",
}

_USUAL = Cluster()
_POOL = "chunks, then rows in 128 MiB"


def _ours(
    detail: str, function: str, cluster: Cluster | None = _USUAL, **options: Any
) -> Contender:
    label = f"{OURS}, {detail}" if detail else OURS
    return Contender(label, f"feeds.ours.{function}", options, cluster=cluster)


def _with_loader_workers(contender: Contender) -> Contender:
    label, options = f"{contender.label}, 2 loader workers", {**contender.options, "num_workers": 2}
    return dataclasses.replace(contender, label=label, options=options)


CONTENDERS = {
    "ours": _ours("", "direct"),
    "ours-sockets": _ours("sockets only", "over_sockets"),
    "ours-relay": _ours("through the scheduler", "relayed"),
    "ours-beside": _ours("beside a LocalCluster", "beside_local_cluster", None),
    "ours-subset": _ours("a Subset from random_split", "subset"),
    "ours-own-subset": _ours("the same rows by ds.subset", "subset", own=True),
    "ours-step": _ours("", "with_training_step"),
    "ours-step-delay": _ours(
        "sockets only, 10 ms each way", "with_training_step", Cluster(delay=0.01), shared=False
    ),
    **{
        f"prefetch-{around}": Contender(
            f"PrefetchSampler around {name}",
            "feeds.ours.prefetched",
            {"around": around},
            "with replacement" if around == "weighted" else "exact",
            _USUAL,
        )
        for around, name in WRAPPED.items()
    },
    **{
        f"ranks-{ranks}-on-{workers}": Contender(
            f"{ranks} rank{'s' * (ranks > 1)} on {workers} workers",
            "ranks.traffic",
            {"ranks": ranks},
            cluster=Cluster(workers),
        )
        for ranks, workers in RANKS_AND_WORKERS
    },
    **{
        f"{who}-{kind}": Contender(
            f"{label}, {kind.title()}",
            f"feeds.out_of_core.{function}",
            {"kind": kind},
            shuffle,
            Cluster(memory_limit=WORKER_MEMORY[kind]),
            cap=cap,
        )
        for kind in ("zarr", "parquet")
        for who, label, function, shuffle, cap in [
            ("ours", OURS, "block_shuffle", _POOL, None),
            ("scan", "Dask scan", "scan", "none", 3),
        ]
    },
    "order-exact": Contender("exact shuffle", "quality.train", {"shuffle": True}),
    "order-block": Contender(
        "block shuffle, pool of a tenth", "quality.train", {"shuffle": "block"}
    ),
    "order-none": Contender("no shuffle", "quality.train", {"shuffle": False}),
    # Baselines
    "tensor": Contender("TensorDataset in RAM", "feeds.local.tensor_dataset"),
    "memmap": Contender("NumPy memmap", "feeds.local.memmap", cap=1.5),
    "dict-rows": Contender("a dict per row from NumPy columns", "feeds.local.dict_rows", cap=2),
    "csr-rows": Contender("CSR rows sliced and stacked", "feeds.local.csr_rows", cap=2),
    "slicing": Contender("NumPy slicing in RAM", "feeds.local.patches"),
    "compute": Contender("x[indices].compute()", "feeds.plain_dask.compute", cluster=_USUAL, cap=1),
    # Limits
    "take": Contender("limit: NumPy take in RAM, no DataLoader", "feeds.local.take"),
    "loopback-1": Contender("limit: loopback, 1 stream", "loopback.bandwidth", {"streams": 1}, ""),
    "loopback-2": Contender("limit: loopback, 2 streams", "loopback.bandwidth", {"streams": 2}, ""),
    # Peers
    "huggingface": Contender(
        "Hugging Face datasets", "feeds.huggingface.arrow", peer="datasets", cap=1.5
    ),
    "litdata": Contender(
        "LitData",
        "feeds.lit.streaming",
        {"chunk_bytes": 2**26},
        shuffle="chunks, then rows in 64 MiB",
        peer="litdata",
        cap=1.5,
    ),
    "litdata-store": Contender(
        "LitData, its own format",
        "feeds.lit.streaming",
        {"chunk_bytes": POOL_BYTES},
        shuffle=_POOL,
        peer="litdata",
        cap=3,
    ),
    "ray-exact": Contender("Ray Data, random_shuffle", "feeds.ray_data.exact", peer="ray", cap=1.5),
    "ray-buffer": Contender(
        "Ray Data, local shuffle buffer",
        "feeds.ray_data.buffered",
        shuffle="blocks, then rows in 64 MiB",
        peer="ray",
        cap=2,
    ),
    "xbatcher": Contender(
        "xbatcher", "feeds.xarray_batches.patches", cluster=_USUAL, peer="xbatcher", cap=2
    ),
    "annbatch": Contender(
        "annbatch, Zarr", "feeds.ann.loader", shuffle=_POOL, peer="annbatch", cap=3
    ),
}
CONTENDERS |= {
    f"{name}-workers": _with_loader_workers(CONTENDERS[name])
    for name in (
        "ours",
        "ours-sockets",
        "tensor",
        "huggingface",
        "litdata",
        "litdata-store",
        "xbatcher",
    )
}
