"""Draws our speed-up over the best peer from `paddle-moe bench --json` files, and prints tables.

    python benchmarks/chart.py benchmarks/results/*.json --output docs/speed.svg

Each peer is compared with the op of ours that it was timed beside. The best peer of a case is the
one that leaves us the least speed-up. Only unquantised cases count.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_FORWARD = dict.fromkeys(["experts", "route-experts", "layer"], "Forward, {tokens} tokens")
_WORK = {**_FORWARD, "train": "Training step"}


class Panel(NamedTuple):
    device: str
    work: str


class Race(NamedTuple):
    ours: float
    theirs: float
    peer: str
    share_of_limit: float | None

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        share = f" ({self.share_of_limit:.0%})" if self.share_of_limit else ""
        return f"{self.ours:.0f}{share} / {self.theirs:.0f} {self.peer}: {self.speedup:.2f}×"


Races = dict[float, dict[str, Race]]  # by skew, then by model


def read(files: list[Path], least_tokens: int) -> dict[Panel, Races]:
    panels: dict[Panel, Races] = defaultdict(lambda: defaultdict(dict))
    for file in files:
        try:
            record = json.loads(file.read_text(encoding="utf-8-sig"))
            device, skew, results = record["device"], record["skew"], record["results"]
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"{file} was not written by `paddle-moe bench --json`") from None
        for result in results:
            if result["op"] not in _WORK or result["format"] or result["tokens"] < least_tokens:
                continue
            work = _WORK[result["op"]].format(**result)
            for peer, time in result["peer_microseconds"].items():
                name = peer.rpartition(":")[2]
                race = Race(result["microseconds"], time, name, result["share_of_limit"])
                races = panels[Panel(device, work)][skew]
                rivals = race, races.get(result["model"], race)
                races[result["model"]] = min(rivals, key=lambda each: each.speedup)
    if not panels:
        raise ValueError(f"no case of {least_tokens} tokens or more was timed beside a peer")
    return dict(sorted(panels.items()))


def models_of(races: Races) -> list[str]:
    return list(dict.fromkeys(model for each in races.values() for model in each))


def routing(skew: float) -> str:
    return f"skew {skew:g}" if skew else "uniform"


def table(panel: Panel, races: Races) -> str:
    skews = sorted(races)
    rows = [[f"{panel.work}, {panel.device}", *map(routing, skews)]]
    rows += [[m, *(str(races[skew].get(m, "")) for skew in skews)] for m in models_of(races)]
    means = [statistics.geometric_mean(r.speedup for r in races[skew].values()) for skew in skews]
    rows.append(["Mean", *(f"{mean:.2f}×" for mean in means)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def draw(axes: Axes, panel: Panel, races: Races) -> None:
    """Bars start at 1×, so that a peer's win points the other way."""
    models, height = models_of(races), 0.8 / len(races)
    for index, skew in enumerate(sorted(races)):
        places = [models.index(model) + index * height for model in races[skew]]
        gains = [race.speedup - 1 for race in races[skew].values()]
        axes.barh(places, gains, height, left=1, label=routing(skew))
        for place, race in zip(places, races[skew].values(), strict=True):
            label = f" {race.speedup:.2f} {race.peer}"
            axes.text(max(race.speedup, 1), place, label, va="center", fontsize=7)
    axes.set_yticks([i + (0.8 - height) / 2 for i in range(len(models))], models)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_title(f"{panel.work}\n{panel.device}", fontsize=10)


def chart(panels: dict[Panel, Races]) -> Figure:
    devices, works = (sorted(set(names)) for names in zip(*panels, strict=True))
    figure = Figure(figsize=(4.2 * len(works), 3.4 * len(devices) + 0.6), layout="constrained")
    grid = figure.subplots(len(devices), len(works), sharex=True, squeeze=False)
    for panel, races in panels.items():
        axes = grid[devices.index(panel.device), works.index(panel.work)]
        draw(axes, panel, races)
    left, right = axes.get_xlim()
    axes.set_xlim(left, right + 0.4 * (right - left))  # room for the labels
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.supxlabel("The best peer's time over ours")
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True, help="a new .svg or .png file")
    parser.add_argument("--least-tokens", type=int, default=1024, help="default: 1024")
    options = parser.parse_args(arguments)
    try:
        if options.output.exists():
            raise FileExistsError(f"{options.output} exists: remove it first")
        panels = read(options.files, options.least_tokens)
        chart(panels).savefig(options.output)
    except (OSError, ValueError) as error:
        sys.exit(f"chart.py: {error}")
    print(*(table(*each) for each in panels.items()), sep="\n\n")


if __name__ == "__main__":
    main()
