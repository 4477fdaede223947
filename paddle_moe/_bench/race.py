"""Checks and times the peers of one case."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from .cases import Calls, Check
from .peers import Configurations, Skipped
from .report import reason
from .timing import Stopwatch


@dataclass
class Standings:
    """Each is by the peer's name."""

    microseconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # of the peers that were checked
    configurations: dict[str, str] = field(default_factory=dict)  # the labels of those timed
    not_timed: dict[str, str] = field(default_factory=dict)  # why


class Race:
    """A peer that fails or is wrong is reported, and all other figures are kept."""

    def __init__(self, stopwatch: Stopwatch, tolerance: float, say: Callable[[str], None]) -> None:
        self._stopwatch, self._tolerance, self._say = stopwatch, tolerance, say
        self.standings = Standings()

    def enter(self, name: str, adapter: Callable[[], Configurations], check: Check | None) -> None:
        """Times the quickest of the configurations whose result is right."""
        with self._excusing(name):
            made = adapter()
            offered = made if isinstance(made, dict) else {"": made}
            errors = {}
            for label, calls in offered.items():
                with self._excusing(name, label):
                    errors[label] = self._error(calls, check)
            if not errors:
                return
            best = self._stopwatch.quickest({label: offered[label] for label in errors})
            self._record(name, self._stopwatch.peer(offered[best]))
            if check:
                self.standings.errors[name] = errors[best]
            if best:
                self.standings.configurations[name] = best

    def enter_outside(self, name: str, configurations: Callable[[], Iterable[Calls]]) -> None:
        """Each is timed before the next is asked for, since making one may change global state."""
        with self._excusing(name):
            for number, calls in enumerate(configurations(), 1):
                with self._excusing(name, str(number)):
                    self._record(name, self._stopwatch.peer(calls))

    def _error(self, calls: Calls, check: Check | None) -> float:
        if check is None:
            return math.nan
        if not (error := check(calls[0]())) <= self._tolerance:
            raise RuntimeError(f"the result is off the reference by {error:.1e}")
        return error

    def _record(self, name: str, microseconds: float) -> None:
        times = self.standings.microseconds
        times[name] = min(microseconds, times.get(name, math.inf))
        self.standings.not_timed.pop(name, None)

    @contextlib.contextmanager
    def _excusing(self, name: str, configuration: str = "") -> Iterator[None]:
        try:
            yield
        except Skipped as skipped:
            why = str(skipped)
            self._say(f"{name} is skipped: {why}")
        except Exception as error:
            why = reason(error)
            part = f"configuration {configuration} of " if configuration else ""
            self._say(f"{part}{name} did not run: {why}")
        else:
            return
        if name not in self.standings.microseconds:
            self.standings.not_timed[name] = why
