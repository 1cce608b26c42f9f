import io
import sys

from spark_jobs.display import Display

RECORD = {"epoch": 1, "rows": 1200, "skipped": 0, "loss": 0.5, "val_auc": 0.9, "seconds": 2.0}
LINE = "epoch 1/3  loss 0.5000  val_auc 0.9000  (1,200 rows, 2.0 s)"


def shown(monkeypatch, terminal):
    screen, heard = io.StringIO(), []
    monkeypatch.setattr(screen, "isatty", lambda: terminal)
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    with Display(3, [heard.append]) as display:
        display.progress(5, 15)
        display.record(RECORD)
    assert heard == [RECORD]
    return screen.getvalue()


def test_plain_lines_when_not_on_a_terminal(monkeypatch):
    assert shown(monkeypatch, terminal=False) == LINE + "\n"


def test_what_a_callback_prints_is_not_markup(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(screen, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setenv("TERM", "xterm")
    text = "to [/data] [bold] :smile: "
    with Display(3, [lambda record: print(text, end="", flush=True)]) as display:
        display.record(RECORD)
    assert text in screen.getvalue()


def test_a_bar_on_a_terminal(monkeypatch):
    screen = shown(monkeypatch, terminal=True)
    assert LINE in screen
    assert "5/15" in screen
