"""The suite's sections: which trials each runs, which figures it shows, and its targets."""

import dataclasses
import operator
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
    "first_ms": "first batch, later epochs, ms",
    "cpu_us_per_row": "reader CPU, µs/row",
    "memory_mb": "peak reader memory growth, MB",
    "bytes_moved": "bytes moved per byte",
}
RELATIONS = {
    "at least": operator.ge,
    "over": operator.gt,
    "at most": operator.le,
    "under": operator.lt,
}


class Target(NamedTuple):
    label: str
    value: Callable[[Median], float]
    relation: str | None = None  # None for a figure that is only reported
    bound: float = 0
    over_sockets: Callable[[Median], float] | None = None


@dataclasses.dataclass
class Section:
    trials: list[str]
    targets: list[Target]
    tables: tuple[dict[str, str], ...] = (SPEED,)
    note: str = ""


def _on(workload: str, contenders: str) -> list[str]:
    return [f"{workload}/{contender}" for contender in contenders.split()]


def _label(trial: str) -> str:
    return CONTENDERS[trial.partition("/")[2]].label


def _speed(trial: str, other: str, relation: str | None = "at least", bound: float = 0) -> Target:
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


def _with_sockets(target: Target) -> Target:
    """Add the same measure with each of our contenders reading over sockets only."""

    def twin(trial: str) -> str:
        return f"{trial}-sockets" if f"{trial.partition('/')[2]}-sockets" in CONTENDERS else trial

    def value(median: Median) -> float:
        return target.value(lambda trial, figure: median(twin(trial), figure))

    return target._replace(over_sockets=value)


def _loop(workload: str, others: str, *targets: tuple[str, str, float]) -> Section:
    """Compare speeds, with and without shared memory.

    A target is two contenders and the least ratio of their speeds, or 0 if it is only reported.
    """
    ours = dict.fromkeys(
        name for target in targets for name in target[:2] if name not in others.split()
    )
    return Section(
        _on(workload, " ".join([others, *(f"{name} {name}-sockets" for name in ours)])),
        [
            _with_sockets(_speed(f"{workload}/{name}", other, "at least" if bound else None, bound))
            for name, other, bound in targets
        ],
    )


def _cached(workload: str, *targets: tuple[str, float]) -> Section:
    """Compare later epochs, the first, and those with no cache, with each of some baselines."""
    ours = _on(workload, "loader loader-first loader-uncached loader-sockets")
    return Section(
        ours + [f"{workload}/{other}" for other, _ in targets],
        [
            _speed(trial, other, "at least" if bound and trial == ours[0] else None, bound)
            for other, bound in targets
            for trial in ours
        ],
    )


def _either_loader(workload: str, *targets: tuple[str, str, float], note: str = "") -> Section:
    """As ``_loop``, for stores. The * in a contender's name stands for each of the two loaders."""
    pairs = [
        (
            f"{workload}/{name}".replace("*", loader),
            f"{workload}/{other}".replace("*", loader),
            bound,
        )
        for name, other, bound in targets
        for loader in ("loader", "ours")
    ]
    return Section(
        list(dict.fromkeys(trial for pair in pairs for trial in pair[:2])),
        [
            _speed(trial, other, "at least" if bound else None, bound)
            for trial, other, bound in pairs
        ],
        note=note,
    )


def _store_memory(name: str) -> list[Target]:
    def peak(workload: str, median: Median) -> float:
        figures = ["memory_mb", "workers_mb"] if CONTENDERS[name].cluster else ["memory_mb"]
        return sum(median(f"{workload}/{name}", figure) for figure in figures)

    def growth(median: Median) -> float:
        return peak("store", median) / peak("store-tenth", median)

    label, bound = CONTENDERS[name].label, (2 * POOL_BYTES + _READ_AHEAD_BYTES) / 1e6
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
            "growth of the workers' peak memory between the epoch's halves, %", growth, "under", 10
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


_READ_AHEAD_BYTES = 2**27  # the package's default
_OURS = "loader loader-uncached loader-sockets ours ours-uncached ours-sockets"
_PEERS = (
    "by-hand tensor tensor-workers compute memmap huggingface huggingface-workers litdata "
    "litdata-workers ray-buffer take loopback-1 loopback-2"
)
_TRANSFORMS = ["tabular/loader-step-2", "images/loader-step-20"]
_FILLING = ["tabular/loader-filling-2", "images/loader-filling-20"]
_WITH_WORKERS = (
    "ours-workers ours-workers-sockets tensor-workers huggingface-workers litdata-workers"
)
_PREFETCH = [f"tabular/prefetch-{around}" for around in WRAPPED]
_SUBSETS = _on("tabular", "ours-subset ours-own-subset")
_STEPS = _on("tabular", "ours-step ours-step-delay") + _on("images", "ours-step ours-step-delay")
_RANKS = [f"tabular/ranks-{ranks}-on-{workers}" for ranks, workers in RANKS_AND_WORKERS]
_HEALTH = {
    "workers_early_mb": "workers' peak memory, first half of the epoch, MB",
    "workers_late_mb": "second half, MB",
}

SECTIONS = {
    "loop-tabular": _cached("tabular", ("by-hand", 2.5), ("take", 0.75)),
    "loop-batch-32": _cached("batch-32", ("by-hand", 3.5)),
    "loop-many-chunks": _cached("many-chunks", ("by-hand", 2.5), ("take", 0.75)),
    "loop-images": _cached("images", ("tensor", 1.1), ("by-hand", 0)),
    "loop-members": Section(
        _on("tabular", "loader loader-members loader-uncached loader-members-uncached"),
        [
            _speed(f"tabular/loader-members{kind}", f"loader{kind}", "at least", 0.5)
            for kind in ("", "-uncached")
        ],
    ),
    "loop-filling": Section(
        _FILLING,
        [_figure(trial, "in_loader", "% in the loader", "under", 5) for trial in _FILLING],
        (
            {
                "step_ms": "step, ms",
                "in_loader": "in the loader, %",
                "from_cache": "from the cache, %",
            },
        ),
    ),
    "loop-stock": _loop(
        "tabular",
        "tensor one-integer",
        ("ours", "tensor", 15),
        ("ours-workers", "one-integer", 0.4),
        ("loader-subset", "loader", 0.9),
    ),
    "loop-no-sampler": _loop("batch-32", "", ("no-sampler", "in-order", 0.6)),
    "loop-step": Section(
        [trial + path for trial in _TRANSFORMS for path in ("", "-sockets")],
        [
            _with_sockets(_figure(trial, "in_loader", "% in the loader", "under", 5))
            for trial in _TRANSFORMS
        ],
        ({"step_ms": "step, ms", "in_loader": "in the loader, %"},),
        "The step sleeps, and a `batch_transform` spends half as long in NumPy. Time in the loader "
        "is all that is not the step, so it includes the start of each epoch.",
    ),
    "disk-zarr": _either_loader(
        "store-fifth",
        ("*-local", "annbatch", 1.25),
        ("*-local", "tensorstore", 0),
        ("*-local", "decode", 0.62),
        ("*-zarr", "annbatch", 0.8),
        ("*-zarr", "decode", 0.45),
    ),
    "disk-csr": _either_loader("cells", ("*-anndata", "annbatch-csr", 1)),
    "disk-forecast": _either_loader(
        "forecast",
        ("*-forecast", "insitubatch", 1.3),
        ("*-forecast", "tensorstore", 0),
        ("*-forecast-cached", "insitubatch-kept", 1),
        note="A row is the fields at two times as input, and at the next as target.",
    ),
    "disk-http": _either_loader("store-tenth", ("*-http-delay", "*-http", 0.8)),
    "disk-parquet": _either_loader(
        "store-fifth",
        ("*-parquet", "litdata-store", 2),
        ("*-parquet", "litdata-store-workers", 2),
        ("*-parquet-1gb", "litdata-store", 0),
        note="Workers have 600 MB unless it says otherwise.",
    ),
    "disk-memory": Section(
        _on("store-tenth", "memory-local memory-zarr") + _on("store", "memory-local memory-zarr"),
        [*_store_memory("memory-local"), *_store_memory("memory-zarr")],
        ({"memory_mb": "peak reader memory growth, MB", "workers_mb": "the workers', MB"},),
        "One epoch through `DaskDataLoader`. The bound is twice the pool plus the read-ahead. "
        "Peaks are added up over the processes, so memory that two of them share counts twice.",
    ),
    "jpeg-cpu": Section(
        _on("jpeg", "map-rows map-rows-sockets files"),
        [_with_sockets(Target("trainer's CPU, % of decoding locally", _jpeg_cpu, "under", 15))],
    ),
    "jpeg-speed": Section(
        _on("jpeg", "map-rows files-workers"),
        [_speed("jpeg/map-rows", "files-workers", "at least", 0.9)],
        note="The stock loader's CPU includes its workers'. Files come from the page cache.",
    ),
    **{
        f"jpeg-ray-{kind}": Section(
            _on("jpeg", f"map-rows ray-jpeg-{kind}"),
            [_speed("jpeg/map-rows", f"ray-jpeg-{kind}", "over", 1)],
            note="Ray holds the JPEGs in its object store, and decodes them in `map_batches`.",
        )
        for kind in ("exact", "blocks")
    },
    "jpeg-scaling": Section(
        _on("jpeg", "sleep-on-2 sleep-on-8"),
        [_speed("jpeg/sleep-on-8", "sleep-on-2", "at least", 3.6)],
        ({RATE: "rows/s", "busiest": "rows on the busiest worker ÷ an even share"},),
        "The function sleeps for 4 ms in place of decoding. Exact proportion would be 4.",
    ),
    "tabular": Section(
        _on("tabular", f"{_OURS} {_PEERS} ray-exact"),
        [
            _speed("tabular/ours", "tensor", "at least", 15),
            _speed("tabular/ours-sockets", "tensor", "at least", 15),
            _speed("tabular/ours", "ray-exact", "at least", 3),
            _speed("tabular/ours", "ray-buffer", "at least", 3),
            Target("cold first batch, % of a TensorDataset epoch", _first_batch, "at most", 5),
            _memory("tabular"),
        ],
    ),
    "small-batches": Section(
        _on("small-batches", "ours by-hand tensor compute take"),
        [_speed("small-batches/ours", "tensor", "at least", 6)],
    ),
    "many-chunks": Section(
        ["many-chunks/ours", "tabular/tensor"],
        [_speed("many-chunks/ours", "tabular/tensor", "at least", 8)],
    ),
    "images": Section(
        _on("images", f"{_OURS} {_PEERS}"),
        [
            _speed("images/ours", "tensor", None),
            *(
                _speed(trial, loopback, "at least", 0.7)
                for trial in _on("images", "ours ours-sockets")
                for loopback in ("loopback-1", "loopback-2")
            ),
            _speed("images/ours", "ray-buffer", "over", 1),
        ],
    ),
    # A section's contenders all hold their data at once, and this one would not fit in 24 GB.
    "images-ray-exact": Section(
        _on("images", "ours ray-exact"), [_speed("images/ours", "ray-exact", "over", 1)]
    ),
    "loader-workers": Section(
        _on("tabular", _WITH_WORKERS) + _on("images", _WITH_WORKERS),
        [
            target
            for data in ("tabular", "images")
            for target in (
                _speed(f"{data}/ours-workers", "tensor-workers", "at least", 1),
                _speed(f"{data}/ours-workers-sockets", "tensor-workers", "at least", 1),
                _figure(
                    f"{data}/ours-workers-sockets",
                    "bytes_moved",
                    "bytes moved per byte",
                    "at most",
                    1.1,
                ),
            )
        ],
        note="Loader workers are forked and persistent. Their CPU and private memory are counted.",
    ),
    "local-cluster": Section(
        _on("tabular", "ours-beside tensor"),
        [_speed("tabular/ours-beside", "tensor", "at least", 7)],
        note="The reader's process also runs the scheduler, whose CPU and memory are counted.",
    ),
    "relay": Section(
        _on("tabular", "ours-sockets ours-relay"),
        [_speed("tabular/ours-relay", "ours-sockets", "at least", 1 / 3)],
    ),
    "samplers": Section(
        ["tabular/ours", *_PREFETCH, *_SUBSETS],
        [
            *map(_prefetching, _PREFETCH),
            *(_speed(one, "ours", "at least", 0.8) for one in _SUBSETS),
        ],
        ({**SPEED, "net_rows_per_second": "rows/s, the wrapped sampler's time aside"},),
    ),
    "waiting": Section(
        _STEPS,
        [
            _figure(trial, figure, what, "under", 2)
            for trial in _STEPS
            for figure, what in [("blocked", "% blocked on rows"), ("in_loader", "% in the loader")]
        ],
        (
            {
                RATE: "rows/s with no step",
                "step_ms": "step, ms",
                "blocked": "blocked on rows, %",
                "in_loader": "in the loader, %",
            },
        ),
        "The step sleeps for as long as a batch took to load on the same link. Time blocked on "
        "rows is `stats().wait_seconds`. Time in the loader is all that is not the step, so it "
        "includes `DataLoader`'s own work and the start of each epoch.",
    ),
    "scaling": Section(
        [f"{data}/ours-uncached" for data in ("tabular", "10x-rows", "10x-chunks")],
        [_cost_growth("10x-rows"), _cost_growth("10x-chunks"), _memory("10x-rows")],
    ),
    "ranks": Section(
        _RANKS,
        [target for trial in _RANKS for target in _traffic(trial)],
        (
            {
                "bytes_moved": "bytes moved per byte",
                "first_messages": "scheduler messages to open and read an epoch",
                "later_messages": "messages in four more epochs",
                "later_batches": "batches in them",
                "later_tasks": "Dask tasks in them",
            },
        ),
        "Messages are all that the scheduler receives, except Dask's own heartbeats.",
    ),
    "ranks-cached": Section(
        ["tabular/ranks-cached"],
        [
            _figure("tabular/ranks-cached", "moved_last", "bytes moved per byte", "under", 0.001),
            _figure("tabular/ranks-cached", "copies", "copies on the host", "under", 1.01),
        ],
        (
            {
                "moved_first": "bytes moved per byte, first epoch",
                "moved_filling": "the next four together",
                "moved_last": "the sixth",
                "first_seconds": "first epoch, s",
                "last_seconds": "the sixth, s",
                "copies": "copies on the host",
            },
        ),
        "Every row is checked in every epoch. Dask's heartbeats cross the link too.",
    ),
    "click-log": Section(
        _on("click-log", "ours dict-rows"), [_speed("click-log/ours", "dict-rows", "at least", 10)]
    ),
    "single-cell": Section(
        _on("single-cell", "ours csr-rows"), [_speed("single-cell/ours", "csr-rows", "at least", 5)]
    ),
    "weather": Section(
        _on("weather", "ours slicing xbatcher xbatcher-workers"),
        [
            _speed("weather/ours", "slicing", "at least", 0.5),
            _speed("weather/ours", "xbatcher", "at least", 20),
            _speed("weather/ours", "xbatcher-workers", "at least", 20),
        ],
    ),
    "text": Section(
        _on("text", "loader ours") + _on("text-dense", "loader ours"),
        [_slowdown(f"text/{name}", f"text-dense/{name}", 2) for name in ("loader", "ours")],
        note="A batch of lists has one tensor for each row.",
    ),
    "text-padded": Section(
        _on("text", "loader-padded ours-padded huggingface-padded huggingface-padded-workers"),
        [
            _speed(f"text/{name}-padded", peer, "at least", 5)
            for name in ("loader", "ours")
            for peer in ("huggingface-padded", "huggingface-padded-workers")
        ],
        note="The collator gives int64, and `padding` keeps int32.",
    ),
    "text-packed": Section(
        [*_on("packed", "pack huggingface-packed grain-packed"), "packed-dense/loader"],
        [
            _speed("packed/pack", "packed-dense/loader", "at least", 0.7),
            _speed("packed/pack", "huggingface-packed", "over", 1),
            _speed("packed/pack", "grain-packed", "over", 1),
        ],
        note="A row is int64 tokens and positions, and the dense rows are as large. `datasets` "
        "reads a second copy that was packed beforehand. Grain uses `ConcatThenSplitIterDataset`.",
    ),
    "text-budget": Section(
        _on("documents", "max-tokens huggingface-budget grain-budget"),
        [
            _speed("documents/max-tokens", "huggingface-budget", "over", 1),
            _speed("documents/max-tokens", "grain-budget", "over", 1),
            _figure("documents/max-tokens", "padding", "padding, %", "under", 5),
        ],
        ({**SPEED, "padding": "padding, %"},),
        "A batch has up to 16,384 tokens. Neither peer has such batches, so theirs are cut from "
        "each 4,096 rows and padded in NumPy.",
    ),
    "text-objects": Section(
        ["text-arrays/loader", "text-dense/loader", *_on("text-lists", "publish persist")],
        [
            _slowdown("text-arrays/loader", "text-dense/loader", 2),
            _slowdown("text-lists/publish", "text-lists/persist", 5),
        ],
        note="Both `publish` and `persist` make the lists, from arrays with `tolist`.",
    ),
    "zarr": Section(
        _on("store", "ours-zarr scan-zarr annbatch litdata-store litdata-store-workers"),
        [*_out_of_core("zarr"), _speed("store/ours-zarr", "annbatch", "over", 1)],
        (SPEED, _HEALTH),
        "The Zarr store is compressed with Zstandard, and LitData's files are not compressed. "
        "Files are read from the page cache where they fit. annbatch delivers NumPy arrays.",
    ),
    "parquet": Section(
        _on("store", "ours-parquet scan-parquet litdata-store litdata-store-workers"),
        _out_of_core("parquet"),
        (SPEED, _HEALTH),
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
        ({RATE: "rows/s", "cpu_us_per_row": "CPU, µs/row", "writer_mb": "memory growth, MB"},),
        "A write is timed until its result is whole. CPU and memory are those of the process that "
        "writes or reads.",
    ),
    "quality": Section(
        _on("sorted", "order-exact order-block order-none"),
        [Target("points of accuracy lost to the block shuffle", _accuracy_lost, "at most", 1)],
        ({"accuracy": "final held-out accuracy, %"},),
        "A two-layer network is trained for three epochs, once for each seed.",
    ),
}
