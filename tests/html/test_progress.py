import io

import pytest

from dask_torch_data._progress import progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_one_line_that_is_redrawn_on_change(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with progress_bar("Publishing", 10) as report:
        for done in (0, 4, 4):
            report(done)
    _, *lines = terminal.getvalue().split("\r")
    assert [line.split("]")[1] for line in lines] == [
        "  0/10 chunks",
        "  4/10 chunks",
        " 10/10 chunks\n",
    ]


def test_a_failure_leaves_the_bar_unfinished_and_ends_its_line(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with pytest.raises(KeyError), progress_bar("Publishing", 10):
        raise KeyError
    assert terminal.getvalue().endswith(" 0/10 chunks\n")


def test_a_log_gets_nothing(capsys):
    with progress_bar("Publishing", 10) as report:
        report(4)
    assert capsys.readouterr() == ("", "")
