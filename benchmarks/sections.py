"""The suite's sections: which trials each runs, which figures it shows, and its targets."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.contenders import CONTENDERS, RANKS_AND_WORKERS, WRAPPED
from benchmarks.stores import POOL_BYTES

# Gives a figure of a trial, which is named "workload/contender": a speed in one round, and anything
# else as its median. A target's value is the median of its values in the rounds.
Median = Callable[[str, str], float]

RATE = "rows_per_second"
SPEED = {
    "shuffle": "shuffle",
    RATE: "rows/s",
    "cold_first_ms": "first batch, cold, ms",
    "first_ms": "first batch, ms",
    "cpu_us_per_row": "CPU, µs/row",
    "memory_mb": "memory, MB",
    "bytes_moved": "bytes moved",
}


class Target(NamedTuple):
    label: str
    value: Callable[[Median], float]
    relation: str
    bound: float


@dataclasses.dataclass
class Section:
    trials: list[str]
    targets: list[Target]
    tables: tuple[dict[str, str], ...] = (SPEED,)
    # The columns that docs/performance.md leaves out.
    minor: tuple[str, ...] = ("cold_first_ms", "first_ms", "bytes_moved")


def _on(workload: str, contenders: str) -> list[str]:
    return [f"{workload}/{contender}" for contender in contenders.split()]


def _label(trial: str) -> str:
    return CONTENDERS[trial.partition("/")[2]].label


def _speed(trial: str, other: str, relation: str, bound: float) -> Target:
    """Compare a trial's speed with that of another trial, or a contender on the same workload."""
    workload = trial.partition("/")[0]
    other = other if "/" in other else f"{workload}/{other}"
    label = f"{workload}: {_label(trial)} ÷ {_label(other)}"
    return Target(label, lambda median: median(trial, RATE) / median(other, RATE), relation, bound)


def _slowdown(trial: str, other: str, bound: float) -> Target:
    """Compare a trial's time for a row with that of another."""
    names = [f"{one.partition('/')[0]}: {_label(one)}" for one in (trial, other)]
    return _speed(other, trial, "at most", bound)._replace(label=f"time of {' ÷ '.join(names)}")


def _figure(trial: str, figure: str, what: str, relation: str, bound: float) -> Target:
    label = f"{trial.partition('/')[0]}: {_label(trial)}: {what}"
    return Target(label, lambda median: median(trial, figure), relation, bound)


def _either_loader(workload: str, *targets: tuple[str, str, float], beside: str = "") -> Section:
    """A target is two contenders and the least ratio of their speeds.

    The * in a contender's name stands for each of the two loaders.
    """
    pairs = [
        (*_on(workload, f"{name} {other}".replace("*", loader)), bound)
        for name, other, bound in targets
        for loader in ("loader", "ours")
    ]
    ours, others = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return Section(
        list(dict.fromkeys(ours + others + _on(workload, beside))),
        [_speed(trial, other, "at least", bound) for trial, other, bound in pairs],
    )


def _store_memory(name: str) -> list[Target]:
    def peak(workload: str, median: Median) -> float:
        figures = ["memory_mb", "workers_mb"] if CONTENDERS[name].cluster else ["memory_mb"]
        return sum(median(f"{workload}/{name}", figure) for figure in figures)

    def growth(median: Median) -> float:
        return peak("store", median) / peak("store-tenth", median)

    label, bound = CONTENDERS[name].label, _POOLED_MB
    return [
        *(
            Target(f"{data}: {label}: memory growth, MB", partial(peak, data), "at most", bound)
            for data in ("store-tenth", "store")
        ),
        Target(f"{label}: memory growth at ten times the data ÷ at one", growth, "under", 1.1),
    ]


def _memory(workload: str) -> Target:
    trial = f"{workload}/ours-uncached"

    def growth(median: Median) -> float:
        return median(trial, "memory_mb") - 8e-6 * median(trial, "rows")

    return Target(f"{workload}: memory growth less 8 bytes an index, MB", growth, "under", 256)


def _first_batch(median: Median) -> float:
    epoch_ms = 1e3 * median("tabular/tensor", "rows") / median("tabular/tensor", RATE)
    return 100 * median("tabular/ours", "cold_first_ms") / epoch_ms


def _cost_growth(workload: str) -> Target:
    def growth(median: Median) -> float:
        return 100 * (
            median("tabular/ours-uncached", RATE) / median(f"{workload}/ours-uncached", RATE) - 1
        )

    return Target(f"{workload}: growth of the time per row, %", growth, "under", 30)


def _prefetching(trial: str) -> Target:
    def share(median: Median) -> float:
        return median(trial, "net_rows_per_second") / median("tabular/ours", RATE)

    return Target(f"{_label(trial)}, its own cost aside ÷ our sampler", share, "at least", 0.8)


def _traffic(trial: str) -> list[Target]:
    def growth(median: Median) -> float:
        return median(trial, "later_messages") / median(trial, "first_messages")

    def tasks(median: Median) -> float:
        return 1000 * median(trial, "later_tasks") / median(trial, "later_batches")

    return [
        _figure(trial, "bytes_moved", "bytes moved per byte", "under", 1.1),
        Target(f"{_label(trial)}: messages in four more epochs ÷ the first", growth, "at most", 1),
        Target(f"{_label(trial)}: Dask tasks per 1,000 batches", tasks, "under", 1),
    ]


def _out_of_core(kind: str) -> list[Target]:
    trial = f"store/ours-{kind}"

    def growth(median: Median) -> float:
        return 100 * (median(trial, "workers_late_mb") / median(trial, "workers_early_mb") - 1)

    return [
        _figure(trial, "store_to_memory", "size on disk ÷ workers' memory", "at least", 4),
        _figure(trial, "restarts", "workers restarted", "at most", 0),
        _figure(trial, "spilled_mb", "spilled, MB", "at most", 0),
        Target(
            f"{_label(trial)}: growth of the workers' memory in an epoch, %", growth, "under", 10
        ),
        _speed(trial, f"scan-{kind}", "at least", 0.8),
        _speed(trial, "litdata-store", "over", 1),
        _speed(trial, "litdata-store-workers", "over", 1),
    ]


def _jpeg_cpu(median: Median) -> float:
    return 100 * median("jpeg/map-rows", "cpu_us_per_row") / median("jpeg/files", "cpu_us_per_row")


def _writer_mb(median: Median) -> float:
    return median("10x-rows/writer-once", "writer_mb") / median("tabular/writer", "writer_mb")


def _accuracy_lost(median: Median) -> float:
    return median("sorted/order-exact", "accuracy") - median("sorted/order-block", "accuracy")


_POOLED_MB = (2 * POOL_BYTES + 2**27) / 1e6  # twice the pool, and the default read-ahead
_LOADER = "loader loader-first loader-uncached loader-sockets"
_OURS = f"{_LOADER} ours ours-uncached ours-sockets"
_PEERS = "by-hand tensor memmap huggingface litdata compute ray-buffer"
_LIMITS = "take loopback-1 loopback-2"
_WITH_WORKERS = (
    "ours-workers ours-workers-sockets tensor-workers huggingface-workers litdata-workers"
)
_PREFETCH = [f"tabular/prefetch-{around}" for around in WRAPPED]
_SUBSETS = _on("tabular", "ours-subset ours-own-subset")
_FILLING = ["tabular/loader-filling-2", "images/loader-filling-20"]
_TRANSFORMS = ["tabular/loader-step-2", "images/loader-step-20"]
_STEPS = _on("tabular", "ours-step ours-step-delay") + _on("images", "ours-step ours-step-delay")
_RANKS = [f"tabular/ranks-{ranks}-on-{workers}" for ranks, workers in RANKS_AND_WORKERS]
_HEALTH = {
    "workers_early_mb": "workers' peak memory, first half of an epoch, MB",
    "workers_late_mb": "second half, MB",
    "spilled_mb": "spilled, MB",
    "restarts": "restarts",
}
_CSR = _either_loader("cells", ("*-anndata", "annbatch-csr", 1))

# In the order in which they run, which is that of their importance.
SECTIONS = {
    "tabular": Section(
        _on("tabular", f"{_OURS} ours-relay ours-beside {_PEERS} ray-exact {_LIMITS}"),
        [
            _speed("tabular/loader", "by-hand", "at least", 2.5),
            _speed("tabular/loader", "take", "at least", 0.75),
            _speed("tabular/ours", "tensor", "at least", 15),
            _speed("tabular/ours-sockets", "tensor", "at least", 15),
            _speed("tabular/ours-beside", "tensor", "at least", 7),
            _speed("tabular/ours-relay", "ours-sockets", "at least", 1 / 3),
            _speed("tabular/ours", "ray-exact", "at least", 3),
            _speed("tabular/ours", "ray-buffer", "at least", 3),
            Target("cold first batch, % of a TensorDataset epoch", _first_batch, "at most", 5),
            _memory("tabular"),
        ],
        minor=("cold_first_ms",),
    ),
    "images": Section(
        _on("images", f"{_OURS} {_PEERS} {_LIMITS}"),
        [
            _speed("images/loader", "tensor", "at least", 1.1),
            *(
                _speed(trial, loopback, "at least", 0.7)
                for trial in _on("images", "ours ours-sockets")
                for loopback in ("loopback-1", "loopback-2")
            ),
            _speed("images/ours", "ray-buffer", "over", 1),
        ],
        minor=("cold_first_ms",),
    ),
    "disk-zarr": _either_loader(
        "store-fifth",
        ("*-local", "annbatch", 1.25),
        ("*-local", "decode", 0.62),
        ("*-zarr", "annbatch", 0.8),
        ("*-zarr", "decode", 0.45),
        beside="tensorstore",
    ),
    "disk-csr": Section(
        _CSR.trials,
        [
            *_CSR.targets,
            *(
                _figure(one, "memory_mb", "memory, MB", "at most", _POOLED_MB)
                for one in _CSR.trials[:2]
            ),
        ],
    ),
    "disk-forecast": _either_loader(
        "forecast",
        ("*-forecast", "insitubatch", 1.3),
        ("*-forecast-cached", "insitubatch-kept", 1),
        beside="tensorstore",
    ),
    "loop-batch-32": Section(
        _on(
            "batch-32", f"{_LOADER} by-hand in-order in-order-sockets no-sampler no-sampler-sockets"
        ),
        [
            _speed("batch-32/loader", "by-hand", "at least", 3.5),
            _speed("batch-32/no-sampler", "in-order", "at least", 0.6),
        ],
    ),
    "loop-many-chunks": Section(
        [*_on("many-chunks", f"{_LOADER} ours by-hand take"), "tabular/tensor"],
        [
            _speed("many-chunks/loader", "by-hand", "at least", 2.5),
            _speed("many-chunks/loader", "take", "at least", 0.75),
            _speed("many-chunks/ours", "tabular/tensor", "at least", 8),
        ],
    ),
    "loop-parts": Section(
        _on(
            "tabular",
            "loader loader-members loader-subset loader-uncached loader-members-uncached "
            "loader-sockets loader-subset-sockets",
        ),
        [
            _speed("tabular/loader-members", "loader", "at least", 0.5),
            _speed("tabular/loader-members-uncached", "loader-uncached", "at least", 0.5),
            _speed("tabular/loader-subset", "loader", "at least", 0.9),
        ],
    ),
    "loop-step": Section(
        [*_FILLING, *(one + path for one in _TRANSFORMS for path in ("", "-sockets")), *_STEPS],
        [
            *(
                _figure(trial, "in_loader", "% in the loader", "under", 2 if trial in _STEPS else 5)
                for trial in _FILLING + _TRANSFORMS + _STEPS
            ),
            *(_figure(trial, "blocked", "% blocked on rows", "under", 2) for trial in _STEPS),
        ],
        (
            {
                "step_ms": "step, ms",
                "in_loader": "in the loader, %",
                "blocked": "blocked on rows, %",
                "from_cache": "from the cache, %",
            },
        ),
    ),
    "text-packed": Section(
        [*_on("packed", "pack huggingface-packed grain-packed"), "packed-dense/loader"],
        [
            _speed("packed/pack", "packed-dense/loader", "at least", 0.7),
            _speed("packed/pack", "huggingface-packed", "over", 1),
            _speed("packed/pack", "grain-packed", "over", 1),
        ],
    ),
    "text-budget": Section(
        _on("documents", "max-tokens huggingface-budget grain-budget"),
        [
            _speed("documents/max-tokens", "huggingface-budget", "over", 1),
            _speed("documents/max-tokens", "grain-budget", "over", 1),
            _figure("documents/max-tokens", "padding", "padding, %", "under", 5),
        ],
        ({**SPEED, "padding": "padding, %"},),
    ),
    "jpeg-decoding": Section(
        _on("jpeg", "map-rows map-rows-sockets files files-workers ray-jpeg-exact ray-jpeg-blocks"),
        [
            Target("jpeg: the trainer's CPU, % of decoding locally", _jpeg_cpu, "under", 15),
            _speed("jpeg/map-rows", "files-workers", "at least", 0.9),
            _speed("jpeg/map-rows", "ray-jpeg-exact", "over", 1),
            _speed("jpeg/map-rows", "ray-jpeg-blocks", "over", 1),
        ],
        minor=("cold_first_ms", "bytes_moved"),
    ),
    "ranks-cached": Section(
        ["tabular/ranks-cached"],
        [
            _figure("tabular/ranks-cached", "moved_last", "bytes moved per byte", "under", 0.001),
            _figure("tabular/ranks-cached", "copies", "copies on the host", "under", 1.01),
        ],
        (
            {
                "moved_first": "bytes moved, first epoch",
                "moved_filling": "the next four together",
                "moved_last": "the sixth",
                "first_seconds": "first epoch, s",
                "last_seconds": "the sixth, s",
                "copies": "copies on the host",
            },
        ),
    ),
    "ranks": Section(
        _RANKS,
        [target for trial in _RANKS for target in _traffic(trial)],
        (
            {
                "bytes_moved": "bytes moved",
                "first_messages": "messages to open and read an epoch",
                "later_messages": "in four more epochs",
                "later_batches": "batches in those",
                "later_tasks": "Dask tasks in those",
            },
        ),
    ),
    "loader-workers": Section(
        _on("tabular", f"{_WITH_WORKERS} one-integer") + _on("images", _WITH_WORKERS),
        [
            _speed("tabular/ours-workers", "one-integer", "at least", 0.4),
            *(
                _speed(f"{data}/ours-workers{path}", "tensor-workers", "at least", 1)
                for data in ("tabular", "images")
                for path in ("", "-sockets")
            ),
            *(
                _figure(
                    f"{data}/ours-workers-sockets", "bytes_moved", "bytes moved", "at most", 1.1
                )
                for data in ("tabular", "images")
            ),
        ],
    ),
    "samplers": Section(
        ["tabular/ours", *_PREFETCH, *_SUBSETS],
        [
            *map(_prefetching, _PREFETCH),
            *(_speed(one, "ours", "at least", 0.8) for one in _SUBSETS),
        ],
        ({**SPEED, "net_rows_per_second": "net rows/s"},),
    ),
    "disk-parquet": _either_loader(
        "store-fifth", ("*-parquet", "litdata-store", 2), ("*-parquet", "litdata-store-workers", 2)
    ),
    "disk-http": _either_loader("store-tenth", ("*-http-delay", "*-http", 0.8)),
    "disk-memory": Section(
        _on("store-tenth", "memory-local memory-zarr") + _on("store", "memory-local memory-zarr"),
        [*_store_memory("memory-local"), *_store_memory("memory-zarr")],
        ({"memory_mb": "the reader's memory, MB", "workers_mb": "the workers', MB"},),
    ),
    "weather": Section(
        _on("weather", "ours slicing xbatcher xbatcher-workers"),
        [
            _speed("weather/ours", "slicing", "at least", 0.5),
            _speed("weather/ours", "xbatcher", "at least", 20),
            _speed("weather/ours", "xbatcher-workers", "at least", 20),
        ],
    ),
    "click-log": Section(
        _on("click-log", "ours dict-rows"), [_speed("click-log/ours", "dict-rows", "at least", 10)]
    ),
    "single-cell": Section(
        _on("single-cell", "ours csr-rows"), [_speed("single-cell/ours", "csr-rows", "at least", 5)]
    ),
    "text": Section(
        [
            *_on("text", "loader ours loader-padded ours-padded"),
            *_on("text", "huggingface-padded huggingface-padded-workers"),
            "text-arrays/loader",
            *_on("text-lists", "publish persist"),
            *_on("text-dense", "loader ours"),
        ],
        [
            *(_slowdown(f"text/{name}", f"text-dense/{name}", 2) for name in ("loader", "ours")),
            _slowdown("text-arrays/loader", "text-dense/loader", 2),
            _slowdown("text-lists/publish", "text-lists/persist", 5),
            *(
                _speed(f"text/{name}-padded", peer, "at least", 5)
                for name in ("loader", "ours")
                for peer in ("huggingface-padded", "huggingface-padded-workers")
            ),
        ],
    ),
    "write": Section(
        [
            *_on("tabular", "writer loader-uncached loader-sockets ours-uncached"),
            "10x-rows/writer-once",
        ],
        [
            _speed("tabular/writer", "loader-uncached", "at least", 0.5),
            _speed("tabular/writer", "loader-sockets", "at least", 0.5),
            _speed("tabular/writer", "ours-uncached", "at least", 0.5),
            Target("the writer's memory at ten times the rows ÷ at one", _writer_mb, "under", 1.1),
        ],
        ({RATE: "rows/s", "cpu_us_per_row": "CPU, µs/row", "writer_mb": "memory, MB"},),
    ),
    "quality": Section(
        _on("sorted", "order-exact order-block order-none"),
        [Target("points of accuracy lost to the block shuffle", _accuracy_lost, "at most", 1)],
        ({"accuracy": "final held-out accuracy, %"},),
    ),
    "scaling": Section(
        [f"{data}/ours-uncached" for data in ("tabular", "10x-rows", "10x-chunks")],
        [_cost_growth("10x-rows"), _cost_growth("10x-chunks"), _memory("10x-rows")],
    ),
    "zarr": Section(
        _on("store", "ours-zarr scan-zarr annbatch litdata-store litdata-store-workers"),
        [*_out_of_core("zarr"), _speed("store/ours-zarr", "annbatch", "over", 1)],
        (SPEED, _HEALTH),
    ),
    "parquet": Section(
        _on("store", "ours-parquet scan-parquet litdata-store litdata-store-workers"),
        _out_of_core("parquet"),
        (SPEED, _HEALTH),
    ),
    "small-batches": Section(
        _on("small-batches", "ours by-hand tensor compute take"),
        [_speed("small-batches/ours", "tensor", "at least", 6)],
    ),
    "jpeg-scaling": Section(
        _on("jpeg", "sleep-on-2 sleep-on-8"),
        [_speed("jpeg/sleep-on-8", "sleep-on-2", "at least", 3.6)],
        ({RATE: "rows/s", "busiest": "rows on the busiest worker ÷ an even share"},),
    ),
    # A section's contenders all hold their data at once, and this one would not fit in 24 GB.
    "images-ray-exact": Section(
        _on("images", "ours ray-exact"), [_speed("images/ours", "ray-exact", "over", 1)]
    ),
}
# Each is a module with a method of its own, which calls ``tables.program``.
PROGRAMS = ["readers", "saving", "forecast", "cost", "orders", "embedding", "stitch", "publishing"]
