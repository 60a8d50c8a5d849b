import base64
import io
import signal
import sys
import threading
from html.parser import HTMLParser

import dask.array as da
import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse
import xarray as xr
from PIL import Image

import dask_torch_data as dtd
from dask_torch_data import _html
from dask_torch_data._stats import Stats
from tests.support import local_cluster, wait_until

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 12, 10, 3), dtype="uint8")


class View(HTMLParser):
    def __init__(self, dataset):
        super().__init__()
        self.html, self.elements, self.texts = dataset._repr_html_(), [], []
        self.feed(self.html)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, tag, attribute):
        return [attributes[attribute] for name, attributes in self.elements if name == tag]

    def images(self):
        encoded = (source.partition(",")[2] for source in self.all("img", "src"))
        return [np.asarray(Image.open(io.BytesIO(base64.b64decode(one)))) for one in encoded]


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(_html, "TIMEOUT_SECONDS", 30)  # a busy machine must not fail these tests


def test_sources_places_and_first_rows_are_shown(client):
    x = dtd.publish("x", da.arange(800, chunks=100, dtype="int32"))
    dtd.publish("t", pd.DataFrame({"word": [f"w{n}" for n in range(800)]}))
    with dtd.DaskDataset({"number": "x", "table": "t", "local": np.zeros((800, 7))}) as dataset:
        view = View(subset := dataset.subset(slice(300, None, 2)))
        assert subset.stats() == dataset.stats() == Stats()
    assert "250 rows of 800" in view.text
    assert {"number", "'x'", "int32", "word", "250 \N{MULTIPLICATION SIGN} 7"} <= set(view.texts)
    assert {"300", "308", "w300", "w308"} <= set(view.texts) and "310" not in view.texts
    holders = client.who_has(x)
    for (_, chunk), (worker,) in holders.items():
        assert f"chunk {chunk}: 400 B, {worker}" in view.texts
    assert len(set(view.all("rect", "fill")[:8])) == len({one[0] for one in holders.values()})
    assert "this process" in view.text


def test_dimension_names_and_both_sizes_are_shown():
    evil = "<script>"
    field = xr.Dataset({"heat": (("time", evil), np.ones((10, 4))), "height": (evil, np.ones(4))})
    view = View(dtd.DaskDataset(dtd.windows(field, {"time": 3}), xr.DataArray(range(8), dims="n")))
    text = " ".join(view.text.split())
    assert "0: heat" in view.texts and "script" not in {tag for tag, _ in view.elements}
    assert "8 \N{MULTIPLICATION SIGN} time: 3 \N{MULTIPLICATION SIGN} <script>: 4" in text
    assert "float64 768 B 1 (320 B)" in text and "n: 8" in text
    assert "The size of rows is" in text and "The size of chunks is" in text


def test_users_text_stays_text(client):
    evil = "<script>\"'&</td><img src=x>"
    dtd.publish(evil, pd.DataFrame({evil: [evil]}))
    surrogate = np.array(["\ud800"], object)
    with dtd.DaskDataset({evil: evil, "other": surrogate}) as dataset:
        view = View(dataset)
    assert not {"script", "img"} & {tag for tag, _ in view.elements}
    assert view.text.count(evil) == 5 and repr(evil) in view.texts
    assert b"\\ud800" in view.html.encode()


@pytest.mark.parametrize("x", [PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS / 255])
def test_thumbnails_show_the_pixels(x):
    np.testing.assert_array_equal(View(dtd.DaskDataset(x)).images(), PIXELS[:5])


def test_grey_images_use_the_whole_range_whatever_else_they_hold():
    x = np.full((1, 8, 8), 8.0)
    x[0, 0, :5] = 0, 16, np.nan, np.inf, -np.inf
    (image,) = View(dtd.DaskDataset(x)).images()
    assert image[0, :6, 0].tolist() == [0, 255, 0, 255, 0, 128]


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (np.ones((2, 100, 3)), "[1, 1, 1, 1, 1, …]"),
        (scipy.sparse.eye_array(3, format="csr"), "1 nonzero"),
        (pd.Series([[1, 2], [3]]), "[1, 2]"),
        (pd.Series(["x" * 10**5]), "x" * 59 + "…"),
        (pd.DataFrame(np.ones((1, 500))), "and 488 more columns"),
        (np.array(["2020-01-02"], "M8[D]"), "2020-01-02"),
        (dtd.windows(np.arange(9), 3, stride=2), "[6, 7, 8]"),
        (dtd.windows(pd.DataFrame({"a": [4, 5]}), 2), "[4, 5]"),
        (np.ones((0, 3)), "0 rows"),
        (pd.Series([1, None], dtype="Int64"), "has a missing value"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_every_kind_of_source_has_a_short_view(source, shown):
    view = View(dtd.DaskDataset(source))
    assert shown in view.text and len(view.html) < 10_000 and not view.images()


def test_nothing_heavy_is_started(client, tmp_path):
    def touch(value):
        (tmp_path / "touched").touch()
        return value

    lazy = da.ones(100_000, chunks=50).map_blocks(touch, meta=np.empty(0))
    with dtd.DaskDataset(lazy, np.arange(100_000), persist=False, transform=touch) as dataset:
        dataset.batch_transform = touch
        view = View(dataset)
    assert "would load a chunk" in view.text and "before the transforms" in view.text
    assert "2,000" in view.texts and len(view.html) < 40_000
    assert not (tmp_path / "touched").exists()


def test_wide_rows_are_not_fetched(monkeypatch):
    dataset = dtd.DaskDataset(np.zeros((2, 1024, 1024, 3), "uint8"))
    monkeypatch.setattr(dataset._reader.rows.backends[0], "fetch", None)
    assert "since each takes 3.00 MiB" in View(dataset).text


def test_a_closed_dataset_has_a_view():
    with dtd.DaskDataset(np.arange(3)) as dataset:
        pass
    assert "closed" in View(dataset).text


@pytest.mark.slow
def test_a_frozen_or_dead_cluster_does_not_block_it(monkeypatch):
    def looking():
        return [thread for thread in threading.enumerate() if thread.name == "torch-data-view"]

    with local_cluster(1) as cluster:
        dataset = dtd.DaskDataset(da.arange(10, chunks=5), client=cluster)
        ((worker, nanny),) = [(one.worker_address, one) for one in cluster.workers.values()]
        monkeypatch.setattr(_html, "TIMEOUT_SECONDS", 0.3)
        psutil.Process(nanny.pid).send_signal(signal.SIGSTOP)
        try:
            view = View(dataset)
            wait_until(lambda: not looking())
        finally:
            psutil.Process(nanny.pid).send_signal(signal.SIGCONT)
        assert "0: Rows " in view.text and worker in view.text
        assert dataset.stats() == Stats()
        assert dataset[7] == (7,)
    with dataset:
        assert "0: Rows " in View(dataset).text


def text_of(thing):
    return " ".join(View(thing).text.split())


def test_images_are_shown_as_numbers_without_pillow(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert f"[{PIXELS.flat[0]}, {PIXELS.flat[1]}, " in text_of(dtd.DaskDataset(PIXELS))


def test_a_concatenation_shows_its_members_and_their_shares():
    joined = dtd.concat({"<web>": dtd.DaskDataset(np.arange(3000)), "code": list(range(1000))})
    text = text_of(joined)
    assert "4,000 rows" in text and "<web> 3,000 75% DaskDataset: 3,000 rows" in text
    assert "code 1,000 25%" in text
    assert "5 rows of 4,000" in (text := text_of(joined.subset(slice(9)).subset(slice(5))))
    assert "<web> 3,000" in text
    assert "and 80 more members" in text_of(dtd.concat([dtd.DaskDataset(np.arange(3))] * 100))


def test_a_loader_shows_its_order_and_its_place_and_does_not_move():
    loader = dtd.DaskDataLoader(dtd.DaskDataset(np.arange(100)), 10, shuffle=True, seed=7)
    assert "10 batches in an epoch" in (text := text_of(loader)) and "seed 7" in text
    batches = iter(loader)
    next(batches), next(batches)
    before = loader.state_dict()
    assert "batches handed out 2" in text_of(loader) and loader.state_dict() == before
    assert "in an epoch" not in text_of(dtd.DaskDataLoader(loader.dataset, 2, sampler=iter([1, 2])))


def test_windows_show_their_grid_unless_that_takes_the_cluster():
    field = xr.DataArray(np.ones((10, 20)), dims=("time", "x"))
    text = text_of(dtd.windows(field, {"time": 3, "x": 5}, stride={"x": 5}))
    assert "32 rows" in text and "time 8 x 4" in text and "3 \N{MULTIPLICATION SIGN} 5" in text
    assert "not known" in text_of(dtd.windows(dtd.windows("no such name", 3), 2))
    x = da.arange(9, chunks=3)
    assert "not known" in text_of(dtd.windows(x[x > 2], 2))
    text = text_of(dtd.forecast(field, inputs=[-1, 0], targets=[2]))
    assert "7 rows" in text and "inputs -1, 0 targets 2" in text


def test_a_writer_shows_how_far_it_is(tmp_path):
    writer = dtd.Writer(like=dtd.DaskDataset(np.arange(6)), store=tmp_path / "scores.zarr")
    assert "not begun" in text_of(writer) and "scores.zarr" in text_of(writer)
    with writer:
        writer.write([0, 1], np.ones(2, "float32"))
        text = text_of(writer)
        assert "to write 6 rows written by this process 2" in text and "float32" in text
        writer.write([2, 3, 4, 5], np.ones(4, "float32"))
    assert "finished" in text_of(writer)
    with pytest.raises(KeyError), dtd.Writer(like=dtd.DaskDataset(np.arange(6))) as writer:
        raise KeyError
    assert "failed" in text_of(writer)


def test_statistics_show_their_figures_and_their_advice():
    dataset = dtd.DaskDataset(np.arange(2000), transform=lambda row: row)
    assert "No rows were read" in text_of(dataset.stats())
    list(dtd.DaskDataLoader(dataset, 100))
    text = text_of(dataset.stats())
    assert "2,000 rows in" in text and "slow batches 20" in text and "row by row" in text


def test_a_loader_with_a_budget_shows_no_batch_size():
    loader = dtd.DaskDataLoader(dtd.DaskDataset(np.arange(9)), max_tokens=8, lengths=[2] * 9)
    assert "batches as the order gives" in text_of(loader)
