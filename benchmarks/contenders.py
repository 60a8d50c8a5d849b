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
    timed: bool = True  # if not, it reads only the checked epoch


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
_BY_LENGTH = "exact, then grouped by length"


def _ours(
    detail: str, function: str, cluster: Cluster | None = _USUAL, **options: Any
) -> Contender:
    label = f"{OURS}, {detail}"
    return Contender(label, f"feeds.ours.{function}", options, cluster=cluster)


def _on_demand(
    detail: str, function: str, cluster: Cluster | None = None, **options: Any
) -> Contender:
    return Contender(f"{OURS}, {detail}", f"feeds.out_of_core.{function}", options, _POOL, cluster)


def _on_workers(kind: str) -> Contender:
    cluster = Cluster(memory_limit=WORKER_MEMORY[kind])
    return _on_demand(f"{kind.title()} on two workers", "on_cluster", cluster, kind=kind)


def _varied(contender: Contender, detail: str, **options: Any) -> Contender:
    label, options = f"{contender.label}, {detail}", contender.options | options
    return dataclasses.replace(contender, label=label, options=options)


# Each of these is read by DaskDataLoader as "loader-NAME", and by the stock loader as "ours-NAME".
_ON_DEMAND = {
    "local": _on_demand("Zarr with no cluster", "local"),
    "zarr": _on_workers("zarr"),
    "parquet": _on_workers("parquet"),
    "anndata": dataclasses.replace(_on_demand("AnnData with no cluster", "sparse"), peer="anndata"),
    "forecast": _on_demand("Zarr with no cluster", "forecast"),
    "forecast-cached": _on_demand("Zarr with no cluster, cache=True", "forecast", cache=True),
    "http": _on_demand("HTTP", "served", delay=0),
    "http-delay": _on_demand("HTTP with 30 ms for each request", "served", delay=0.03),
}

CONTENDERS = {
    "ours": _ours("stock loader", "direct"),
    "loader": _ours("DaskDataLoader", "dask_loader"),
    "loader-subset": _ours("DaskDataLoader, a Subset from random_split", "dask_loader", split=True),
    "ours-uncached": _ours("stock loader, cache=False", "direct", cache=False),
    "loader-uncached": _ours("DaskDataLoader, cache=False", "dask_loader", cache=False),
    "loader-first": _ours("DaskDataLoader, first epoch", "first_epochs"),
    "loader-members": _ours("DaskDataLoader, 300 members", "members", count=300),
    "loader-members-uncached": _ours(
        "DaskDataLoader, 300 members, cache=False", "members", count=300, cache=False
    ),
    "loader-filling-2": _ours("filling the cache, 2 ms step", "filling", step_seconds=0.002),
    "loader-filling-20": _ours("filling the cache, 20 ms step", "filling", step_seconds=0.02),
    "loader-step-2": _ours("a transform, 2 ms step", "with_transform", step_seconds=0.002),
    "loader-step-20": _ours("a transform, 20 ms step", "with_transform", step_seconds=0.02),
    **{
        name: dataclasses.replace(_ours(detail, "in_order", sampler=sampler), shuffle="none")
        for name, detail, sampler in [
            ("in-order", "stock loader, in order with our sampler", True),
            ("no-sampler", "stock loader, in order with no sampler", False),
        ]
    },
    **{f"loader-{name}": _varied(one, "DaskDataLoader") for name, one in _ON_DEMAND.items()},
    **{
        f"ours-{name}": _varied(one, "stock loader", stock=True) for name, one in _ON_DEMAND.items()
    },
    **{
        f"memory-{name}": dataclasses.replace(_ON_DEMAND[name], timed=False)
        for name in ("local", "zarr")
    },
    "loader-padded": _ours("DaskDataLoader, padded", "padded"),
    "ours-padded": _ours("stock loader, padded", "padded", stock=True),
    "pack": Contender(f"{OURS}, pack", "feeds.language.packed", cluster=_USUAL),
    "max-tokens": Contender(
        f"{OURS}, max_tokens", "feeds.language.budgeted", shuffle=_BY_LENGTH, cluster=_USUAL
    ),
    "publish": Contender(f"{OURS}, publish", "publishing.speed", {"ours": True}, "", _USUAL),
    "persist": Contender("Dask's persist", "publishing.speed", {"ours": False}, "", _USUAL),
    "ours-relay": _ours("stock loader, through the scheduler, cache=False", "relayed"),
    "ours-beside": _ours("stock loader, beside a LocalCluster", "beside_local_cluster", None),
    "ours-subset": _ours("a Subset from random_split", "subset"),
    "ours-own-subset": _ours("the same rows by ds.subset", "subset", own=True),
    "ours-step": _ours("stock loader, a step as slow as the load", "with_training_step"),
    "ours-step-delay": _ours(
        "stock loader, such a step, sockets only, 10 ms each way",
        "with_training_step",
        Cluster(delay=0.01),
        shared=False,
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
    "ranks-cached": Contender(
        "4 ranks on one host, 1 Gbit/s",
        "ranks.with_a_cache",
        {"ranks": 4},
        cluster=Cluster(rate=125e6),
    ),
    **{
        f"scan-{kind}": Contender(
            f"Dask scan, {kind.title()}",
            "feeds.out_of_core.scan",
            {"kind": kind},
            "none",
            Cluster(memory_limit=WORKER_MEMORY[kind]),
            cap=3,
        )
        for kind in ("zarr", "parquet")
    },
    **{
        name: Contender(
            f"{OURS}, Writer",
            "feeds.writing.shuffled",
            cluster=Cluster(memory_limit=2**32),
            timed=name == "writer",
        )
        for name in ("writer", "writer-once")
    },
    "order-exact": Contender("exact shuffle", "quality.train", {"shuffle": True}),
    "order-block": Contender(
        "block shuffle, pool of a tenth", "quality.train", {"shuffle": "block"}
    ),
    "order-none": Contender("no shuffle", "quality.train", {"shuffle": False}),
    "map-rows": Contender(f"{OURS}, map_rows", "feeds.jpeg.mapped", cluster=_USUAL),
    **{
        f"sleep-on-{workers}": Contender(
            f"map_rows on {workers} workers",
            "feeds.jpeg.sleeping",
            {"seconds": 0.004},
            cluster=Cluster(workers),
        )
        for workers in (2, 8)
    },
    # Baselines
    "files": Contender("stock loader over local files", "feeds.jpeg.from_files", cap=1.5),
    "files-workers": Contender(
        "stock loader over local files, 2 loader workers",
        "feeds.jpeg.from_files",
        {"num_workers": 2},
    ),
    "tensor": Contender("TensorDataset in RAM", "feeds.local.tensor_dataset", cap=1.5),
    "by-hand": Contender("by hand, in RAM", "feeds.local.by_hand"),
    "memmap": Contender("NumPy memmap", "feeds.local.memmap", cap=1.5),
    "dict-rows": Contender("a dict per row from NumPy columns", "feeds.local.dict_rows", cap=2),
    "csr-rows": Contender("CSR rows sliced and stacked", "feeds.local.csr_rows", cap=2),
    "slicing": Contender("NumPy slicing in RAM", "feeds.local.patches"),
    "compute": Contender("x[indices].compute()", "feeds.plain_dask.compute", cluster=_USUAL, cap=1),
    # Limits
    "take": Contender("limit: NumPy take in RAM, no DataLoader", "feeds.local.take"),
    "one-integer": Contender(
        "limit: 2 loader workers that return one integer", "feeds.local.one_integer"
    ),
    "decode": Contender(
        "limit: 2 threads decode and shuffle", "feeds.decoding.limit", shuffle=_POOL
    ),
    "loopback-1": Contender("limit: loopback, 1 stream", "loopback.bandwidth", {"streams": 1}, ""),
    "loopback-2": Contender("limit: loopback, 2 streams", "loopback.bandwidth", {"streams": 2}, ""),
    # Peers
    "huggingface": Contender(
        "Hugging Face datasets", "feeds.huggingface.arrow", peer="datasets", cap=1.5
    ),
    "huggingface-padded": Contender(
        "Hugging Face datasets, padding collator", "feeds.text.padded", peer="datasets", cap=1
    ),
    "huggingface-packed": Contender(
        "Hugging Face datasets, packed beforehand",
        "feeds.language.huggingface_packed",
        peer="datasets",
        cap=1.5,
    ),
    "huggingface-budget": Contender(
        "Hugging Face datasets",
        "feeds.language.huggingface_budgeted",
        shuffle=_BY_LENGTH,
        peer="datasets",
        cap=1.5,
    ),
    "grain-packed": Contender(
        "Grain, in RAM", "feeds.language.grain_packed", shuffle="none", peer="grain", cap=1.5
    ),
    "grain-budget": Contender(
        "Grain, in RAM", "feeds.language.grain_budgeted", shuffle=_BY_LENGTH, peer="grain", cap=1.5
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
    "ray-jpeg-exact": Contender(
        "Ray Data, random_shuffle", "feeds.ray_data.photos", {"exact": True}, peer="ray"
    ),
    "ray-jpeg-blocks": Contender(
        "Ray Data, blocks in random order",
        "feeds.ray_data.photos",
        {"exact": False},
        shuffle="blocks only",
        peer="ray",
    ),
    "xbatcher": Contender(
        "xbatcher", "feeds.xarray_batches.patches", cluster=_USUAL, peer="xbatcher", cap=2
    ),
    "tensorstore": Contender(
        "TensorStore", "feeds.tensor_store.pooled", shuffle=_POOL, peer="tensorstore"
    ),
    "annbatch": Contender("annbatch", "feeds.ann.dense", shuffle=_POOL, peer="annbatch", cap=3),
    "annbatch-csr": Contender("annbatch", "feeds.ann.sparse", shuffle=_POOL, peer="annbatch"),
    "insitubatch": Contender(
        "insitubatch", "feeds.insitu.forecast", shuffle=_POOL, peer="insitubatch"
    ),
}
CONTENDERS["insitubatch-kept"] = _varied(
    CONTENDERS["insitubatch"], "whole store kept in RAM", keep=True
)
CONTENDERS |= {
    f"{name}-workers": _varied(CONTENDERS[name], "2 loader workers", num_workers=2)
    for name in (
        "ours",
        "tensor",
        "huggingface",
        "huggingface-padded",
        "litdata",
        "litdata-store",
        "xbatcher",
    )
}
CONTENDERS |= {
    f"{name}-sockets": _varied(CONTENDERS[name], "sockets only, cache=False", shared=False)
    for name in (
        "ours",
        "ours-workers",
        "loader",
        "loader-subset",
        "loader-step-2",
        "loader-step-20",
        "in-order",
        "no-sampler",
        "map-rows",
    )
}
