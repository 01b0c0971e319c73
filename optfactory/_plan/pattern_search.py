"""Search names for patterns with Python's `re`, within a budget of time.

Nothing can interrupt `re` off the main thread. So a pattern whose cost is bounded runs in this process, with a
time check every few names, and any other runs in a child process that can be killed. Both measure CPU
time, so that a config passes or fails the same way on a busy machine.
"""

from __future__ import annotations

import json
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import compress

from optfactory._problems import ConfigError, quoted
from optfactory._source import limits
from optfactory._spec.patterns import Pattern

# At a few nanoseconds a step, this many take about a tenth of a second.
_STEPS_AT_A_TIME = 3e7
_MOST_SECONDS_A_STEP = 5e-8

# The child answers one JSON request per line. SIGPROF kills it when time is up; Windows has no such timer.
_CHILD = """
import json, re, signal, sys, time
for request in sys.stdin:
    source, names, first, each, most = json.loads(request)
    began, found = time.process_time(), []
    for index, name in enumerate(names):
        if hasattr(signal, "setitimer"):
            left = min(first + each * index, most) - (time.process_time() - began)
            signal.setitimer(signal.ITIMER_PROF, max(left, 1e-6))
        if re.search(source, name):
            found.append(index)
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, 0)
    print([found, time.process_time() - began], flush=True)
"""


class Matcher:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._longest = max(map(len, names), default=0) + 2
        self._found: dict[tuple[str, bool], list[int]] = {}
        self._seconds_left = limits.MATCH_SECONDS + limits.ALL_PATTERNS_SECONDS_A_NAME * len(names)

    def find(self, pattern: Pattern) -> list[int]:
        """The indices of the names that `pattern` matches."""
        key = pattern.text, pattern.is_glob
        if key not in self._found:
            self._found[key] = self.search(pattern, self._dotted if pattern.is_glob else self.names)
        return self._found[key]

    def search(self, pattern: Pattern, texts: Sequence[str]) -> list[int]:
        """Like `find`, but in `texts`, none of which may be longer than the longest name."""
        is_bounded = pattern.steps(self._longest) <= _STEPS_AT_A_TIME
        found, seconds = (self._search_here if is_bounded else self._search_in_child)(pattern, texts)
        self._seconds_left -= seconds
        if self._seconds_left < 0:
            raise _too_slow(pattern)
        return found

    def _search_here(self, pattern: Pattern, texts: Sequence[str]) -> tuple[list[int], float]:
        found: list[int] = []
        search, steps = re.compile(pattern.source).search, pattern.steps(self._longest)
        size = int(_STEPS_AT_A_TIME / steps)
        began, seconds = time.thread_time(), 0.0
        for start in range(0, len(texts), size):
            if seconds > min(
                limits.MATCH_SECONDS + limits.PATTERN_SECONDS_A_NAME * start, self._seconds_left
            ):
                raise _too_slow(pattern)
            chunk = texts[start : start + size]
            found += compress(range(start, start + size), map(search, chunk))
            # thread_time() includes garbage collection, so cap it at the most that the pattern can cost.
            seconds = min(time.thread_time() - began, (start + len(chunk)) * steps * _MOST_SECONDS_A_STEP)
        return found, seconds

    def _search_in_child(self, pattern: Pattern, texts: Sequence[str]) -> tuple[list[int], float]:
        budget = limits.MATCH_SECONDS, limits.PATTERN_SECONDS_A_NAME, self._seconds_left
        try:
            child = self._child
            assert child.stdin
            assert child.stdout
            watchdog = threading.Timer(
                self._seconds_left + (30 if hasattr(signal, "setitimer") else 0.5), child.kill
            )
            watchdog.start()
            try:
                print(json.dumps([pattern.source, texts, *budget]), file=child.stdin, flush=True)
                found, seconds = json.loads(child.stdout.readline())
            finally:
                watchdog.cancel()
        except (OSError, ValueError):
            raise _too_slow(pattern) from None
        return found, seconds

    @cached_property
    def _dotted(self) -> list[str]:
        return [f".{name}." for name in self.names]

    @cached_property
    def _child(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-I", "-S", "-c", _CHILD]
        pipe = subprocess.PIPE
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        weakref.finalize(self, _stop, child)
        return child


def _stop(child: subprocess.Popen[str]) -> None:
    with suppress(OSError), child:
        child.kill()


def _too_slow(pattern: Pattern) -> ConfigError:
    return pattern.place.error(
        f"matching takes too long, and was stopped at {quoted(pattern.text)}.",
        r"A repeat inside a repeat, as in (\w+\.?)+, can backtrack without end.",
        "A pattern need not cover the whole name: 'bias$' finds every bias.",
    )
