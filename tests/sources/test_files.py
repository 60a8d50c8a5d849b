import os

import fsspec
import pytest

import dask_torch_data as dtd

NAMES = ["a/1.jpg", "a/b/[2].jpg", "a/é 3.jpg", "b/10.jpg", "b/9.jpg", "empty.jpg"]


def content_of(name):
    return b"" if name == "empty.jpg" else (b"\xff\0" + name.encode()) * 50_000


@pytest.fixture
def folder(tmp_path):
    for name in [*reversed(NAMES), "folder.jpg/notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content_of(name))
    return tmp_path


@pytest.mark.parametrize("persist", [True, False])
def test_files_come_in_sorted_order(anywhere, folder, monkeypatch, persist):
    monkeypatch.chdir(folder)  # which the workers do not
    files = dtd.read_files("**/*.jpg")
    assert 1 < files.npartitions < len(NAMES)
    batch = dtd.DaskDataset.from_table(files, persist=persist)[:]
    assert batch["path"].tolist() == [str(folder / name) for name in NAMES]
    assert batch["content"].tolist() == list(map(content_of, NAMES))
    assert files.index.compute().tolist() == list(range(len(NAMES)))


def test_paths_and_lengths_need_no_file(folder):
    files = dtd.read_files(folder / "**/*.jpg")
    (folder / NAMES[0]).unlink()
    assert files["path"].str.split("/").str[-2].compute().tolist()[:3] == ["a", "b", "a"]
    assert len(dtd.DaskDataset(files["content"], persist=False)) == len(NAMES)
    with pytest.raises(FileNotFoundError, match="Every worker needs access"):
        files.compute()


def test_a_rewritten_file_is_read_again(client, folder):
    before = dtd.DaskDataset(dtd.read_files(folder / "b/9.jpg")["content"])
    (folder / "b/9.jpg").write_bytes(new := content_of("b/8.jpg"))
    os.utime(folder / "b/9.jpg", (1, 1))
    assert dtd.DaskDataset(dtd.read_files(folder / "b/9.jpg")["content"])[0] == (new,) != before[0]


def test_links_and_names_in_other_encodings_are_read(folder):
    os.symlink(folder / "b/9.jpg", os.fsencode(folder / "a") + b"/\xff.link")
    table = dtd.read_files(folder / "a/*.link").compute()
    assert table.values.tolist() == [[f"{folder}/a/?.link", content_of("b/9.jpg")]]


def test_any_file_system_takes_its_options(anywhere, tmp_path):
    archive = fsspec.filesystem("zip", fo=str(tmp_path / "all.zip"), mode="w")
    archive.pipe_file("x/one.bin", b"1")
    archive.close()
    files = dtd.read_files("zip://x/*", storage_options={"fo": str(tmp_path / "all.zip")})
    assert files.compute().values.tolist() == [["zip://x/one.bin", b"1"]]


def test_a_pattern_that_gives_no_files_is_refused(folder):
    for pattern in (folder, folder / "*.png"):
        with pytest.raises(FileNotFoundError, match=r"none matches.*'/\*\*'"):
            dtd.read_files(pattern)
    assert len(dtd.read_files(folder / "**")) == len(NAMES) + 1
    with pytest.raises(TypeError, match="one pattern"):
        dtd.read_files([folder])
