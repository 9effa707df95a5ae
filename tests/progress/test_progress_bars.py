import subprocess
import sys
import time
from types import SimpleNamespace

from medswarm.progress import (
    bars,
    displays,
    hide_progress,
    log_info,
    open_progress_bar,
    showing_progress,
)


def test_remaining_time_counts_child_bars_and_excludes_skipped_steps(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(bars, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with (
        showing_progress(),
        open_progress_bar("run", 4, completed_steps=2) as run_bar,
        open_progress_bar("epochs", 10, parent_steps=1) as epoch_bar,
    ):
        clock.now = 600.0
        epoch_bar(5)
        assert run_bar.remaining_time_text == "about 30 min left"


def test_remaining_time_excludes_the_warm_up(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(bars, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with (
        showing_progress(),
        open_progress_bar("run", 2) as run_bar,
        open_progress_bar("epochs", 301, parent_steps=1) as epoch_bar,
    ):
        texts = []
        for seconds in 40, 6, 6:
            clock.now += seconds
            epoch_bar(1)
            texts.append(run_bar.remaining_time_text)
    assert texts == ["", "about 1 h 0 min left", "about 1 h 0 min left"]


def test_terminal_shows_live_bars_and_restores_the_cursor(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    output, deadline = "", time.monotonic() + 30
    with showing_progress(), open_progress_bar("[run]", 4) as bar:
        bar(2)
        log_info("a message")
        while "2/4" not in output and time.monotonic() < deadline:  # rich's thread draws it
            time.sleep(0.1)
            output += capsys.readouterr().err
    output += capsys.readouterr().err
    assert "[run] 2/4" in output and "a message" in output
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l")  # show and hide the cursor


def test_output_is_empty_unless_progress_is_enabled(monkeypatch, capsys):
    monkeypatch.setattr(displays, "_LOG_INTERVAL_SECONDS", 0)
    with open_progress_bar("run", 2) as bar:
        bar(1)
        log_info("hidden")
    with showing_progress(), hide_progress(), open_progress_bar("run", 2) as bar:
        bar(1)
        log_info("hidden")
    assert capsys.readouterr() == ("", "")


def test_rich_progress_is_not_imported_before_the_first_bar():
    script = (
        "import sys; from medswarm.progress import log_info, showing_progress\n"
        "with showing_progress(): log_info('a message')\n"
        "sys.exit('rich.progress' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
