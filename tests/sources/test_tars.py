import io
import tarfile

import pytest

import dask_torch_data as dtd
from tests.support.web import serving

ROWS = {
    "key": ["a.b/1", "a.b/2", "3", "4"],
    "jpg": [b"\xff\0one", b"", b"three", None],
    "seg.png": [b"1", None, b"3", b"4"],
}


def write(path, files, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, content in files:
            member = tarfile.TarInfo(name)
            if content is None:
                member.type, member.linkname = tarfile.SYMTYPE, "elsewhere"
            member.size = len(content or b"")
            tar.addfile(member, io.BytesIO(content))


def read(table, **options):
    with dtd.DaskDataset.from_table(table, **options) as dataset:
        return {name: column.tolist() for name, column in dataset[:].items()}


@pytest.fixture
def shards(tmp_path):
    first = {"a.b/1.jpg": b"\xff\0one", "a.b/._1.jpg": b"hidden", "a.b/1.seg.png": b"1"}
    write(tmp_path / "0.tar", [])
    write(tmp_path / "1.tar", [*first.items(), ("README", b"text"), ("a.b/2.JPG", b"")])
    apart = [("3.jpg", b"three"), ("4.seg.png", b"4"), ("3.seg.png", b"3")]
    write(tmp_path / "2.tar.gz", apart, "w:gz")
    return tmp_path / "*.tar*"


@pytest.mark.parametrize("persist", [True, False])
def test_files_with_one_key_are_a_row(anywhere, shards, persist):
    assert read(dtd.read_tars(shards), persist=persist) == ROWS


def test_columns_of_a_published_table_pair(client, shards):
    dtd.publish("shards", dtd.read_tars(shards), persist=False)
    table = dtd.named_dataframe("shards")
    with dtd.DaskDataset(dtd.map_rows(table["key"], len), table["jpg"], persist=False) as dataset:
        assert [column.tolist() for column in dataset[:]] == [[5, 5, 1, 1], ROWS["jpg"]]


def test_shards_on_a_web_server(shards):
    with serving(shards.parent) as server:
        assert read(dtd.read_tars(f"http://{server.host}/*.tar*")) == ROWS


def test_a_late_extension_is_not_lost(tmp_path):
    write(tmp_path / "0.tar", [*((f"{n}.txt", b"") for n in range(1000)), ("7.json", b"{}")])
    with pytest.raises(ValueError, match=r"'7.json'. Pass extensions=\['txt', 'json'\]"):
        read(dtd.read_tars(tmp_path / "*.tar"))
    rows = read(dtd.read_tars(tmp_path / "*.tar", extensions=["json"]))
    assert rows == {"key": list(map(str, range(1000))), "json": [None] * 7 + [b"{}"] + [None] * 992}


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda whole: whole[:1024], id="cut between files"),
        pytest.param(lambda whole: whole[:1100], id="cut in a header"),
        pytest.param(lambda whole: whole[:1538], id="cut in a file"),
        pytest.param(lambda whole: whole[:1024] + b"?" + whole[1025:], id="bad header"),
        pytest.param(lambda whole: whole + whole, id="two in one"),
        pytest.param(lambda whole: b"no tar", id="no tar"),
    ],
)
def test_a_damaged_tar_is_refused_by_name(tmp_path, damage):
    write(path := tmp_path / "0.tar", [("1.txt", b"one"), ("2.txt", b"two")])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"cannot read '.*0\.tar'"):
        read(dtd.read_tars(path, extensions=["txt"]))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ([("1.txt", b"a"), ("1.txt", b"b")], "'1.txt' twice"),
        ([("1.txt", None)], "is a link"),
        ([("1.key", b"a")], "other than 'key'"),
        ([], r"but has \[\]"),
    ],
)
def test_files_that_make_no_table_are_refused(tmp_path, files, words):
    write(tmp_path / "0.tar", files)
    with pytest.raises(ValueError, match=words):
        read(dtd.read_tars(tmp_path / "0.tar"))
