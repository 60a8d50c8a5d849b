import contextlib
import io

from hypothesis import given
from hypothesis import strategies as st

from dask_torch_data._launch import group
from dask_torch_data._launch.group import Console


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        rows = []
        for line in self.getvalue().split("\n"):
            row = ""
            for part in line.split("\r"):
                row = part + row[len(part) :]
            rows.append(row.rstrip())
        return rows


@given(st.integers(1, 12))
def test_lines_stay_whole_however_they_are_cut(size):
    data = "héllo ✓\r\n\n 10%\r 99%\nno end".encode()
    console = Console()
    with contextlib.redirect_stdout(io.StringIO()) as log:
        for start in range(0, len(data), size):
            for name in "ab":
                console.write(name, "stdout", data[start : start + size])
        console.close()
    for name in "ab":
        lines = [line for line in log.getvalue().splitlines() if line.startswith(f"[{name}]")]
        assert lines == [f"[{name}] {text}" for text in ("héllo ✓", "", " 99%", "no end")]


def test_a_terminal_shows_a_progress_bar_in_place():
    console = Console()
    with contextlib.redirect_stdout(Terminal()) as terminal:
        for data in (b"\rloading, please wait", b"\r50%"):
            console.write("a", "stdout", data)
            console.refresh()
        assert terminal.screen() == ["[a] 50%"]
        console.write("b", "stdout", b"x\n")
        console.write("a", "stdout", b"\r100%\n")
        console.close()
    assert terminal.screen() == ["[b] x", "[a] 100%", ""]


def test_a_log_gets_a_progress_bar_only_now_and_then(capsys, monkeypatch):
    monkeypatch.setattr(group, "LOG_SECONDS", 1000)
    console = Console()
    for percent in range(50):
        console.write("a", "stderr", f"\r{percent}%".encode())
        console.refresh()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(group, "LOG_SECONDS", 0)
    console.refresh()
    console.refresh()
    assert capsys.readouterr().err == "[a] 49%\n"


def test_text_that_cannot_be_shown_is_replaced():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as log:
        Console().write("a", "stdout", "█".encode() + b"\xff\n")
    assert log.buffer.getvalue() == b"[a] ??\n"
