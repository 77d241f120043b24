"""The line that shows how far a batch has come."""

import contextlib
import os
import sys
import time

_REDRAW_SECONDS = 0.1
_BAR_WIDTH = 20


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def is_watched() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except (AttributeError, OSError, ValueError):
        return 80


def _write(text: str) -> None:
    """A terminal that has gone is no reason to lose the replies."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()


class Progress:
    def __init__(self, total: int, shown: bool) -> None:
        self._total, self._shown = total, shown and total > 0
        self._done = self._tokens = self._length = 0
        self._start = self._drawn_at = time.monotonic()
        self._draw()

    def add_reply(self, tokens: int) -> None:
        self._done += 1
        self._tokens += tokens

    def update(self) -> None:
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._draw()

    def close(self) -> None:
        self._draw("\n")

    def _draw(self, end: str = "") -> None:
        if not self._shown:
            return
        self._drawn_at = time.monotonic()
        seconds, left = self._drawn_at - self._start, self._total - self._done
        bar = "#" * (_BAR_WIDTH * self._done // self._total)
        line = f"[{bar:-<{_BAR_WIDTH}}] {self._done}/{self._total} replies, {_clock(seconds)}"
        if self._done:
            line += f", {self._tokens / seconds:.0f} tokens/s"
        if self._done and left:
            line += f", {_clock(seconds * left / self._done)} left"
        # A line that wrapped could not be redrawn.
        _write("\r" + line.ljust(self._length)[: _columns() - 1] + end)
        self._length = len(line)
