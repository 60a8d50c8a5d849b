"""Features and labels from one reordered frame stay paired, or are refused with the remedy."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dask_torch_data as dtd

ROWS = 400
FEATURES = [f"x{number}" for number in range(7)]
REFUSAL = r"separate runs .* persist or publish that"
LOOKUP = pd.DataFrame({"key": range(10), "extra": range(10)})


def write(folder, files):
    """Write files in which every column but the key is the row's number."""
    frame = pd.DataFrame(dict.fromkeys([*FEATURES, "y"], np.arange(ROWS)))
    frame["key"] = np.random.default_rng(0).integers(0, 10, ROWS)
    dd.from_pandas(frame, npartitions=files).to_parquet(folder, write_index=False)
    return str(folder)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("table"), 6)


def lookup(partitions):
    return dd.from_pandas(LOOKUP, npartitions=partitions)


SHUFFLES = {
    "shuffle": lambda frame: frame.shuffle("key"),
    "merge": lambda frame: frame.merge(lookup(2), on="key", broadcast=False),
    "set_index": lambda frame: frame.set_index("key"),
    "sort": lambda frame: frame.sort_values("key"),
    "sort by tasks": lambda frame: frame.sort_values("key", shuffle_method="tasks"),
    "drop_duplicates": lambda frame: frame.drop_duplicates("y"),
}
OTHERS = {
    "broadcast": lambda frame: frame.merge(lookup(2), on="key", broadcast=True),
    "lookup": lambda frame: lookup(1).merge(frame, on="key"),
    "sample": lambda frame: frame.sample(frac=1),
    "own shuffle": lambda frame: frame.map_partitions(lambda part: part.sample(frac=1)),
}
STEPS = SHUFFLES | OTHERS


def assert_paired(*sources, **options):
    with dtd.DaskDataset(*sources, **options) as dataset:
        features, labels = dataset[:]
    assert sorted(labels) == list(range(ROWS))
    assert np.array_equal(features["x0"] if isinstance(features, dict) else features[:, 0], labels)


def assert_paired_or_refused(*sources):
    try:
        assert_paired(*sources)
    except ValueError as error:
        with pytest.raises(ValueError, match=REFUSAL):
            raise error


def test_dask_partitions_these_files_by_the_columns_selected(path):
    frame = dd.read_parquet(path)
    assert frame[FEATURES].to_dask_array().npartitions > frame.y.to_dask_array().npartitions


@pytest.fixture(params=["local", "cluster"])
def anywhere(request):
    if request.param == "cluster":
        request.getfixturevalue("client")


@pytest.mark.parametrize("step", STEPS)
def test_columns_stay_paired(path, step, anywhere):
    frame = STEPS[step](dd.read_parquet(path))
    assert_paired(frame[FEATURES], frame.y)


@pytest.mark.parametrize("step", STEPS)
def test_arrays_are_paired_or_refused(path, step):
    frame = STEPS[step](dd.read_parquet(path))
    labels = frame.y.to_dask_array()
    assert_paired_or_refused(frame[FEATURES].to_dask_array(), labels)
    assert_paired_or_refused(frame[FEATURES], labels)


@pytest.mark.parametrize("step", ["set_index", "sort", "drop_duplicates", "broadcast"])
def test_an_array_that_dask_makes_of_one_partition_is_paired_or_refused(tmp_path, step):
    frame = STEPS[step](dd.read_parquet(write(tmp_path, 2)))
    assert_paired_or_refused(frame, frame.y.to_dask_array())


def test_arrays_of_one_frame_share_its_steps(path):
    frame = OTHERS["own shuffle"](dd.read_parquet(path))
    assert_paired(frame[FEATURES].to_dask_array(), frame.y.to_dask_array())
    assert_paired(frame[FEATURES].to_dask_array(lengths=True), frame.y)


@pytest.mark.parametrize("step", ["shuffle", "merge", "sort by tasks", "lookup"])
def test_names_published_apart_are_paired_or_refused(path, step, client):
    frame = STEPS[step](dd.read_parquet(path))
    dtd.publish("features", frame[FEATURES])
    dtd.publish("labels", frame.y)
    assert_paired_or_refused("features", "labels")
    assert_paired_or_refused("features", frame.y)
    dtd.publish("array", frame.y.to_dask_array())
    assert_paired_or_refused("features", "array")


@pytest.mark.parametrize("step", ["merge", "lookup"])
def test_the_remedy_works(path, step, client):
    dtd.publish("frame", STEPS[step](dd.read_parquet(path)))
    frame = dtd.named_dataframe("frame")
    dtd.publish("features", frame[FEATURES].to_dask_array())
    dtd.publish("labels", frame.y)
    assert_paired("features", "labels")
    assert_paired(frame[FEATURES], frame.y.to_dask_array())

    frame = STEPS[step](dd.read_parquet(path)).persist()
    assert_paired(frame[FEATURES].to_dask_array(), frame.y.to_dask_array())


@pytest.mark.parametrize("step", SHUFFLES)
def test_a_shuffle_is_refused_on_demand(path, step):
    with pytest.raises(ValueError, match=r"source 0 comes from a shuffle.*Parquet"):
        dtd.DaskDataset(SHUFFLES[step](dd.read_parquet(path)), persist=False)


def test_a_name_is_not_paired_with_another_run_that_is_read_on_demand(path, client):
    frame = SHUFFLES["shuffle"](dd.read_parquet(path))
    dtd.publish("features", frame[FEATURES])
    with pytest.raises(ValueError, match=REFUSAL):
        dtd.DaskDataset("features", frame.persist().y, persist=False)


@pytest.mark.parametrize("step", ["broadcast", "lookup"])
def test_a_join_with_a_small_table_works_on_demand(path, step):
    frame = OTHERS[step](dd.read_parquet(path))
    assert_paired(frame[FEATURES], frame.y, persist=False)


def test_an_array_and_a_frame_on_demand_are_refused(path):
    frame = OTHERS["lookup"](dd.read_parquet(path))
    with pytest.raises(ValueError, match=REFUSAL):
        dtd.DaskDataset(frame[FEATURES], frame.y.to_dask_array(), persist=False)


REORDERED = {
    "set_index": lambda table: table.set_index("key"),
    "sort_values": lambda table: table.sort_values("key"),
    "merge": lambda table: table.merge(lookup(3), on="key", broadcast=False),
}


@pytest.mark.parametrize("how", REORDERED)
def test_values_for_each_row_do_not_run_a_shuffle_again(anywhere, path, how):
    table = REORDERED[how](dd.read_parquet(path))
    with dtd.DaskDataset(table["y"]) as dataset:
        for use in (
            lambda: dataset.subset(table["y"] % 2 == 1),
            lambda: dataset.subset((table["y"] % 2 == 1).to_dask_array()),
            lambda: dtd.DaskDistributedSampler(dataset, weights=table["y"]),
            lambda: len(dtd.DaskDataLoader(dataset, max_tokens=800, lengths=table["y"] + 1)),
            lambda: dtd.training.partition(table["y"] % 2, 2, scheme="shards"),
        ):
            with pytest.raises(ValueError, match=r"would run a shuffle.*table\.persist"):
                use()
    assert sum(map(len, dtd.training.partition(table["y"], 2))) == ROWS  # which needs no order
    table = table.persist()
    with dtd.DaskDataset(table["y"]) as dataset, dataset.subset(table["y"] % 2 == 1) as odd:
        assert sorted(odd[:][0]) == list(range(1, ROWS, 2))
        parts = dtd.training.partition(table["y"] % 2, 2, scheme="shards", shards_per_part=1)
        assert [len(set(dataset[rows][0] % 2)) for rows in parts] == [1, 1]


def test_a_mask_may_look_values_up_in_a_shuffle_or_follow_a_unique_index(path):
    table = dd.read_parquet(path)
    is_early = table["y"] < table["key"].nunique(split_out=2)
    assert dtd.DaskDataset(table["y"]).subset(is_early)[:][0].tolist() == list(range(10))
    table = table.assign(id=-table["y"]).set_index("id")
    assert (dtd.DaskDataset(table["y"]).subset(table["y"] % 2 == 1)[:][0] % 2).all()


def test_repeated_labels_do_not_pair_a_run_of_set_index_with_one_that_was_kept_here(path):
    table = dd.read_parquet(path).set_index("key")
    with pytest.raises(ValueError, match="comes from a shuffle"):
        dtd.DaskDataset(table[FEATURES].persist(scheduler="sync"), table["y"])
