"""The benchmark's timing, on a simulated clock."""

import json
from functools import partial
from types import SimpleNamespace

import pytest

from paddle_moe import cli
from paddle_moe._bench import driver, timing


class Card:
    """Its work takes half as long again once it has run for 0.2 s without a rest."""

    def __init__(self):
        self.seconds = self.busy = 0.0

    def work(self, seconds=1e-3):
        taken = seconds * (1.5 if self.busy > 0.2 else 1)
        self.seconds, self.busy = self.seconds + taken, self.busy + taken

    def rest(self, _):
        self.busy = 0.0


@pytest.fixture
def card(monkeypatch):
    card = Card()

    class Event:
        def record(self, stream):
            self.seconds = card.seconds

        def microseconds_since(self, start):
            return 1e6 * (self.seconds - start.seconds)

    clock = SimpleNamespace(perf_counter=lambda: card.seconds, sleep=card.rest)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(driver, "Event", Event)
    return card


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("sustained", "expected"), [(None, 1000), (1e-9, 1000), (2, 1500)])
def test_only_sustained_load_meets_the_power_limit(card, on_gpu, sustained, expected):
    if on_gpu:
        time = timing._replay_time(card.work, 0, sustained)
    else:
        time = timing.time_cpu([card.work, card.work], sustained)
    assert time == pytest.approx(expected)
    assert card.busy >= (sustained or 0)


@pytest.mark.parametrize("order", [1, -1])
def test_the_power_limit_favours_no_configuration(card, order):
    """The first would have its three runs before the limit, if they did not take turns."""
    seconds = dict([("slow", 0.07), ("quick", 0.06)][::order])
    starters = {k: partial(timing._queue, partial(card.work, s), 0) for k, s in seconds.items()}
    assert timing._take_turns(starters) == "quick"


def test_sustained_load_applies_to_ours_and_the_peers(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(timing, "time_cpu", lambda calls, sustained: sustained)
    output = tmp_path / "results.json"
    options = ["--device", "cpu", "--tokens", "3", "--sustained", "2.5", "--json", str(output)]
    assert cli.main(["bench", "64,32,8,2", *options]) == 0
    record = json.loads(output.read_text())
    (result,) = record["results"]
    assert (result["microseconds"], result["peer_microseconds"]) == (2.5, {"loop": 2.5})
    assert record["sustained_seconds"] == 2.5 and "sustained for 2.5 s" in capsys.readouterr().out
