import glob
import io
import os
import tarfile
import threading

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import dask_torch_data as dtd
from tests.support import run_python
from tests.support.web import serving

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


@pytest.mark.parametrize("read", [dtd.read_files, dtd.read_tars])
def test_options_that_cannot_be_sent_are_refused_by_name(folder, read):
    with pytest.raises(TypeError, match=r"storage_options .*\['lock'\] cannot be pickled.*Pass"):
        read(folder / "*.jpg", storage_options={"lock": threading.Lock()})


TREE = ["top.jpg", "cat/a.jpg", "cat/._a.jpg", "cat/x/b.png", "dog/x/b.jpg", ".old/c.jpg"]
PATTERNS = ["*", "**", "*/*.jpg", "**/*.jpg", "**/x/*", "**/**/b.*", ".*/*", "*/.*", ".old/**"]
PATTERNS += ["[cd]*/x/b.jpg", "cat/**", "top.jpg", "top.jpg/*", "absent/*", "absent"]


class Bucket(MemoryFileSystem):
    protocol = ("bucket", "s3")
    root_marker = ""

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("bucket://").strip("/")


class Server(fsspec.AbstractFileSystem):
    """Local files, with links as SFTP lists them."""

    protocol, root_marker = "server", "/"

    def info(self, path):
        return LocalFileSystem().info(path)

    def ls(self, path, detail):
        listed = LocalFileSystem().ls(path, detail=True)
        return [{**one, "type": "link"} if one.pop("islink") else one for one in listed]


for kind in (Bucket, Server):
    fsspec.register_implementation(kind.__name__.lower(), kind)


@pytest.fixture
def tree(tmp_path):
    for name in TREE:
        (path := tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    return tmp_path / "tree"


def paths_of(pattern, **options):
    return dtd.read_files(pattern, **options)["path"].compute(scheduler="sync").tolist()


def write_tar(path, bodies):
    with tarfile.open(path, "w") as archive:
        for name, body in bodies.items():
            member = tarfile.TarInfo(name)
            member.size = len(body)
            archive.addfile(member, io.BytesIO(body))


@pytest.fixture(params=["local", "tar", "zip", "bucket", "http"])
def url_of(request, tree, monkeypatch):
    """Turns a pattern into a URL for the files of `tree` on one kind of storage."""
    bodies, archive = {name: name.encode() for name in TREE}, tree.with_suffix(".archive")
    if request.param == "local":
        yield f"{tree}/{{}}".format
    elif request.param == "tar":
        write_tar(archive, bodies)
        yield f"tar://{{}}::{archive}".format
    elif request.param == "zip":
        (packed := fsspec.filesystem("zip", fo=str(archive), mode="w")).pipe(bodies)
        packed.close()
        yield f"zip://{{}}::{archive}".format
    elif request.param == "bucket":
        monkeypatch.setattr(Bucket, "store", {})
        Bucket().pipe({f"photos/{name}": body for name, body in bodies.items()})
        yield "bucket://photos/{}".format
    else:
        pytest.importorskip("aiohttp")
        with serving(tree) as server:
            yield f"http://{server.host}/{{}}".format


def test_a_pattern_means_what_it_means_to_glob(tree, url_of):
    for pattern in PATTERNS:
        matches = set(glob.glob(pattern, root_dir=tree, recursive=True))
        if expected := sorted(name.encode() for name in matches if name in TREE):
            files = dtd.read_files(url_of(pattern)).compute(scheduler="sync")
            assert files["content"].tolist() == expected, pattern
        else:
            with pytest.raises(FileNotFoundError, match="none matches"):
                dtd.read_files(url_of(pattern))


def test_the_dot_that_begins_an_archives_names_hides_nothing(tmp_path):
    write_tar(tmp_path / "a.tar", {"./cat/a.jpg": b"a", "./cat/._a.jpg": b"b"})
    for pattern in ("**/*.jpg", "*/*", "cat/*", "./cat/*"):
        files = dtd.read_files(f"tar://{pattern}::{tmp_path}/a.tar")
        assert files["content"].compute().tolist() == [b"a"]


@pytest.mark.parametrize("protocol", ["", "server://"])
def test_linked_folders_are_entered_and_broken_links_refused(tree, protocol):
    (tree / "dog").rename(tree.parent / "mount")
    (tree / "dog").symlink_to(tree.parent / "mount")
    for pattern in ("*/x/*.jpg", "**/b.jpg"):
        assert paths_of(f"{protocol}{tree}/{pattern}") == [f"{protocol}{tree}/dog/x/b.jpg"]
    (tree.parent / "mount").rename(tree.parent / "unmounted")
    with pytest.raises(FileNotFoundError, match=r"/dog' does not\. Mount"):
        dtd.read_files(f"{protocol}{tree}/*/*.jpg")
    assert len(paths_of(f"{protocol}{tree}/*.jpg")) == 1


def test_a_cycle_of_links_repeats_no_file(tree):
    expected = paths_of(tree / "**")
    (tree / "cat/up").symlink_to(tree)
    (tree / "dog/x/here").symlink_to(".")
    assert paths_of(tree / "**") == expected
    with pytest.raises(OSError, match="no cycle"):
        dtd.read_files(f"server://{tree}/**")


def test_the_working_and_home_directories_are_no_patterns(tree, monkeypatch):
    monkeypatch.chdir(folder := tree.rename(tree.parent / "run [1]*"))
    monkeypatch.setenv("HOME", str(folder))
    for pattern in ("*.jpg", "./*.jpg", "top.jpg", "~/*.jpg", "file://*.jpg"):
        assert paths_of(pattern) == [f"{folder}/top.jpg"]
    assert paths_of("c*/../*.jpg") == [f"{folder}/cat/../top.jpg"]


def test_a_folder_that_cannot_be_listed_is_an_error(tree, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("/dog"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)  # modes do not stop root
    with pytest.raises(PermissionError, match=r"could not list '.*/dog'"):
        dtd.read_files(tree / "**/*.jpg")
    assert paths_of(tree / "c*/*.jpg") == [f"{tree}/cat/a.jpg"]


def test_a_server_that_refuses_is_not_taken_for_an_empty_one(tree):
    pytest.importorskip("aiohttp")
    with serving(tree) as server:
        server.forbidden.append("dog")
        for pattern in ("**/*.jpg", "dog/x/b.jpg"):
            with pytest.raises(OSError, match="403"):
                dtd.read_files(f"http://{server.host}/{pattern}")


def test_threads_that_read_one_archive_get_their_own_members(tmp_path):
    bodies = {f"{number:04}": b"%04d" % number * 500 for number in range(2000)}
    write_tar(tmp_path / "a.tar", bodies)
    files = dtd.read_files(f"tar://*::{tmp_path}/a.tar")["content"]
    assert files.npartitions > 4
    for _ in range(3):
        assert files.compute(scheduler="threads", num_workers=8).tolist() == list(bodies.values())


def test_an_archive_is_found_from_any_directory_and_read_as_it_is_now(
    anywhere, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    datasets = []
    for age, bodies in enumerate([{"a": b"1", "b": b"2"}, {"b": b"3", "a": b"4"}]):
        write_tar("a.tar", bodies)  # whose members have the same sizes and times
        os.utime("a.tar", (age + 1, age + 1))
        files = dtd.read_files("tar://*", storage_options={"fo": "a.tar"})
        datasets.append(dtd.DaskDataset(files["content"]))
    assert [one[:][0].tolist() for one in datasets] == [[b"1", b"2"], [b"4", b"3"]]


def keys_of(url):
    return dtd.read_files(url)["content"].optimize().__dask_keys__()


def test_every_process_gives_the_same_files_the_same_keys(tree):
    write_tar(tree / "a.tar", {"a": b"1"})
    urls = [f"{tree}/**/*.jpg", f"tar://*::{tree}/a.tar"]
    keys = "dtd.read_files(url)['content'].optimize().__dask_keys__()"
    other = run_python("-c", f"import dask_torch_data as dtd; print([{keys} for url in {urls}])")
    assert other.stdout.strip() == str(list(map(keys_of, urls)))


def test_a_changed_file_behind_a_link_or_a_server_gets_new_keys(tree):
    pytest.importorskip("aiohttp")
    (tree / "cat/link.png").symlink_to(tree / "top.jpg")
    with serving(tree) as server:
        urls = [f"{tree}/cat/*.png", f"http://{server.host}/*.jpg"]
        before = list(map(keys_of, urls))
        assert before == list(map(keys_of, urls))
        os.utime(tree / "top.jpg", (1, 1))
        assert not any(keys_of(url) in before for url in urls)
