import io
import sys

from kfp_rlhf.trainer.runtime import console


class Terminal(io.StringIO):
    def isatty(self):
        return True


def train():
    with console.progress("sft", total=3) as advance:
        for loss in (3.0, 2.0, 1.0):
            advance(1, {"loss": loss})
        console.say("[bold]as typed[/bold]")


def test_a_log_gets_plain_lines(capfd):
    train()
    out, err = capfd.readouterr()
    assert out == ""
    assert [line[9:] for line in err.splitlines()] == ["sft 1/3  loss 3", "sft 3/3  loss 1", "[bold]as typed[/bold]"]


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(console, "_bars", console.functools.cache(console._Bars))
    train()
    assert "━" in terminal.getvalue()
    assert "[bold]as typed[/bold]" in terminal.getvalue()


def test_only_the_first_of_several_processes_speaks(capfd, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("RANK", "2")
    train()
    assert capfd.readouterr().err == ""
