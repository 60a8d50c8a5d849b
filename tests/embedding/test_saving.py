import json
import shutil
import sys
import types
from pathlib import Path

import dask
import fsspec
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dask_torch_data as dtd
from dask_torch_data.embedding import ShardedTable, _layout
from tests.support.companions import weights

FROZEN = Path(__file__).parent / "table-v1"


def train(table, seed=0):
    generator = np.random.default_rng(seed)
    ids = generator.integers(table.shape[0], size=30)
    table.push(ids, generator.standard_normal((30, table.shape[1])))
    return table


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("optimizer", "shards"), [("sgd", 1), ("adagrad", 2), ("adagrad", 5)])
def test_training_goes_on_exactly_on_any_shards(client, tmp_path, monkeypatch, optimizer, shards):
    monkeypatch.setattr(_layout, "PIECE_BYTES", 100)
    table = train(ShardedTable.create("t", 23, 3, shards=3, optimizer=optimizer, lr=0.3))
    table.save(tmp_path)
    loaded = ShardedTable.load(tmp_path, "loaded", shards=shards)
    assert loaded.shards == shards
    assert_array_equal(weights(loaded), weights(table))
    assert_array_equal(weights(train(loaded, 1)), weights(train(table, 1)))


def test_the_frozen_save_still_loads(client):
    """A table of zeros, with Adagrad at lr=0.5, after gradients of (3, -3) on rows 1 and 4."""
    table = ShardedTable.load(FROZEN, "t", shards=3)
    assert weights(table).tolist() == [[0, 0], [-0.5, 0.5], [0, 0], [0, 0], [-0.5, 0.5]]
    table.push([4], [[4, 4]])
    assert table.pull(4).tolist() == pytest.approx([-0.5 - 0.5 * 4 / 5, 0.5 - 0.5 * 4 / 5])


def test_a_save_is_json_and_plain_arrays_and_replaces_only_the_last_one(client, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    table = ShardedTable.create("t", 6, 2)
    table.save(tmp_path)
    train(table).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    pieces = [tmp_path / piece["file"] for piece in manifest["pieces"]]
    assert manifest["version"] == 1
    assert set(files(tmp_path)) == {tmp_path / "manifest.json", tmp_path / "notes.txt", *pieces}
    saved = np.concatenate([np.load(piece, allow_pickle=False)[0] for piece in pieces])
    assert_array_equal(saved, weights(table))


def test_urls_and_relative_paths(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = ShardedTable.create("t", 6, 2, shards=1)
    for path in ("a [b]*", f"file://{tmp_path}/c", f"faulty://{tmp_path}/d"):
        table.save(path)
        table.save(path)
        assert_array_equal(weights(ShardedTable.load(path, "u", overwrite=True)), weights(table))
    assert {path.name: len(files(path)) for path in tmp_path.iterdir()} == dict.fromkeys(
        ["a [b]*", "c", "d"], 2
    )


@pytest.mark.parametrize("name", ["plain", "run[1]", "run?", "run*"])
def test_a_remote_path_is_no_pattern(client, tmp_path, name):
    table, url = ShardedTable.create("t", 6, 2), f"remote://{tmp_path}/{name}"
    table.save(url)
    shutil.copytree(tmp_path / name, tmp_path / "run1")  # which the patterns match
    neighbour = files(tmp_path / "run1")
    train(table).save(url)
    assert_array_equal(weights(ShardedTable.load(url, "loaded")), weights(table))
    assert len(list((tmp_path / name).iterdir())) == 2  # the manifest, and only the new rows
    assert files(tmp_path / "run1") == neighbour


def test_storage_options_may_hold_functions(client, tmp_path):
    table, options = ShardedTable.create("t", 6, 2), {"credentials": lambda: "token"}
    table.save(f"faulty://{tmp_path}", storage_options=options)
    loaded = ShardedTable.load(f"faulty://{tmp_path}", "loaded", storage_options=options)
    assert_array_equal(weights(loaded), weights(table))


def test_storage_options_that_the_workers_cannot_load_are_named(client, tmp_path):
    with (
        dask.config.set({"torch-data.timeout": 5}),
        pytest.raises(ModuleNotFoundError, match="dask_torch_data"),
    ):
        ShardedTable.load(tmp_path, "t", storage_options={"credentials": dtd.list_published})


@pytest.mark.parametrize("flaw", ["is unknown here", "cannot be pickled"])
def test_a_storage_error_that_cannot_travel_keeps_its_message(client, tmp_path, flaw):
    def add_storage():
        class Refusal(Exception):
            __module__, __qualname__ = "storage", "Refusal"

        def refuse(*args, **options):
            raise Refusal("access is denied")

        sys.modules["storage"] = types.ModuleType("storage")
        if flaw == "is unknown here":
            sys.modules["storage"].Refusal = Refusal
        storage = type("Refusing", (fsspec.AbstractFileSystem,), {"makedirs": refuse})
        fsspec.register_implementation("refusing", storage, clobber=True)

    client.run(add_storage)
    with pytest.raises(OSError, match="Refusal: access is denied"):
        ShardedTable.create("t", 6, 2).save(f"refusing://{tmp_path}")


def test_storage_that_the_workers_do_not_share_is_refused(client):
    with pytest.raises(OSError, match="all workers see the same files"):
        ShardedTable.create("t", 6, 2).save("memory://table")


@pytest.mark.parametrize(
    ("fault", "at"), [("raise", "3.npy"), ("raise", "manifest"), ("hang", "3.npy")]
)
def test_an_interrupted_save_leaves_the_last_one_whole(client, tmp_path, fault, at):
    table = ShardedTable.create("t", 6, 2)
    table.save(tmp_path)
    saved = weights(table)
    train(table)
    hangs = fault == "hang"
    with (
        dask.config.set({"torch-data.timeout": 1 if hangs else 60}),
        pytest.raises(dtd.DataUnavailableError if hangs else OSError, match=r"within 1 s|is full"),
    ):
        table.save(f"faulty://{tmp_path}", storage_options={"fault": fault, "at": at})
    assert_array_equal(weights(ShardedTable.load(tmp_path, "loaded")), saved)


def test_a_worker_that_dies_in_a_save_leaves_the_last_one_whole(client, spare_worker, tmp_path):
    table = ShardedTable.create("t", 9, 2)
    table.save(tmp_path)
    saved = weights(table)
    piece = f"{3 * table._entry.workers.index(spare_worker)}.npy"
    with pytest.raises(dtd.DataUnavailableError, match=r"ShardedTable\.load"):
        train(table).save(f"faulty://{tmp_path}", storage_options={"fault": "die", "at": piece})
    assert_array_equal(weights(ShardedTable.load(tmp_path, "t", overwrite=True)), saved)


def replacing(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-4])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("000000000002.npy", Path.unlink, ""),
        ("000000000002.npy", truncate, " does not match its checksum"),
        ("000000000002.npy", replacing(np.float32(9).tobytes(), bytes(4)), " does not match"),
        ("manifest.json", Path.unlink, ""),
        ("manifest.json", truncate, " is damaged"),
        ("manifest.json", lambda path: path.write_text('"text"'), " is damaged"),
        ("manifest.json", replacing(b'"lr": 0.5', b'"lr": 0.6'), " does not match its checksum"),
        ("manifest.json", replacing(b'"version": 1', b'"version": 2'), " .*version 2"),
    ],
)
def test_a_damaged_save_is_refused_by_name(client, tmp_path, name, damage, message):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    damage(next(tmp_path.rglob(name)))
    table = ShardedTable.create("t", 4, 1)
    before = weights(table)
    with pytest.raises(dtd.DataUnavailableError, match=name + message):
        ShardedTable.load(tmp_path, "t", overwrite=True)
    assert_array_equal(weights(table), before)
