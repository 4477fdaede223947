"""Draws our speed-up over the best peer from `paddle-moe bench --json` files, and prints tables.

    python benchmarks/chart.py benchmarks/results/*.json --output docs/speed.svg
    python benchmarks/chart.py benchmarks/results/*.json --summary

Each peer is compared with the op of ours that it was timed beside. The best peer of a case is the
one that leaves us the least speed-up. The chart has only unquantised cases. The summary has a mean
for each format and number of tokens, and lists every case that a peer wins.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_WORK = {
    **dict.fromkeys(["experts", "route-experts", "layer"], "Forward"),
    "train": "Training step",
}


class Case(NamedTuple):
    device: str  # and the load, if it was sustained
    work: str
    format: str | None
    dtype: str
    skew: float
    tokens: int
    model: str

    @property
    def weights(self) -> str:
        """bfloat16 is the default, so only another dtype is named beside a format."""
        if self.format and self.dtype != "bfloat16":
            return f"{self.format} in {self.dtype}"
        return self.format or self.dtype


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


def read(files: list[Path], least_tokens: int) -> dict[Case, Race]:
    """Each case's race with its best peer."""
    best: dict[Case, Race] = {}
    for file in files:
        try:
            races = list(races_in(json.loads(file.read_bytes())))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(f"{file} was not written by `paddle-moe bench --json`") from None
        for case, race in races:
            if case.tokens >= least_tokens:
                best[case] = min(race, best.get(case, race), key=lambda each: each.speedup)
    if not best:
        raise ValueError(f"no case of {least_tokens} tokens or more was timed beside a peer")
    return best


def races_in(record: dict[str, Any]) -> Iterable[tuple[Case, Race]]:
    device = record["device"] + (", sustained" if record.get("sustained_seconds") else "")
    run = record.get("dtype", "bfloat16"), record["skew"]
    for r in record["results"]:
        if r["op"] in _WORK:
            case = Case(device, _WORK[r["op"]], r["format"], *run, r["tokens"], r["model"])
            for peer, time in r["peer_microseconds"].items():
                name = peer.rpartition(":")[2]
                yield case, Race(r["microseconds"], time, name, r["share_of_limit"])


def panels_of(best: dict[Case, Race]) -> dict[Panel, Races]:
    panels: dict[Panel, Races] = defaultdict(lambda: defaultdict(dict))
    for case, race in best.items():
        if not case.format:
            work = f"Forward, {case.tokens} tokens" if case.work == "Forward" else case.work
            races = panels[Panel(case.device, work)][case.skew]
            rivals = race, races.get(case.model, race)
            races[case.model] = min(rivals, key=lambda each: each.speedup)
    if not panels:
        raise ValueError("no unquantised case was timed beside a peer: try --summary")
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
    return markdown(rows)


def markdown(rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def summary(device: str, best: dict[Case, Race]) -> str:
    """Of one card's cases. A mean that leaves out some of the models says how many it has."""
    counts = sorted({case.tokens for case in best})
    models = {row_title(case): {c.model for c in best if c.work == case.work} for case in best}
    speedups: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    peers: dict[str, set[str]] = defaultdict(set)
    for case in sorted(best, key=lambda each: (each.work, each.weights, each.skew)):
        speedups[row_title(case)][case.tokens].append(best[case].speedup)
        peers[row_title(case)].add(best[case].peer)

    def cell(title: str, values: list[float]) -> str:
        if not values:
            return ""
        mean = f"{statistics.geometric_mean(values):.2f}×"
        count = len(models[title])
        return mean if len(values) == count else f"{mean} ({len(values)} of {count} models)"

    rows = [[device, *(f"T = {tokens}" for tokens in counts), "Best peers"]]
    for title, row in speedups.items():
        cells = [cell(title, row[tokens]) for tokens in counts]
        rows.append([title, *cells, ", ".join(sorted(peers[title]))])
    return f"{markdown(rows)}\n\n{losses(best)}"


def row_title(case: Case) -> str:
    return f"{case.work}, {case.weights}, {routing(case.skew)}"


def losses(best: dict[Case, Race]) -> str:
    lost = sorted((case for case in best if best[case].speedup < 1), key=lambda c: best[c].speedup)
    if not lost:
        return f"A peer wins none of the {len(best)} cases."
    rows = [["Case", "Model", "T", "Ours, µs", "The peer's, µs", "Speed-up"]]
    for case in lost:
        race = best[case]
        times = f"{race.ours:.1f}", f"{race.theirs:.1f} {race.peer}", f"{race.speedup:.3f}×"
        rows.append([row_title(case), case.model, str(case.tokens), *times])
    return f"A peer wins {len(lost)} of the {len(best)} cases:\n\n{markdown(rows)}"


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
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--output", type=Path, help="a new .svg or .png file")
    task.add_argument("--summary", action="store_true", help="print the summary, and draw nothing")
    parser.add_argument("--least-tokens", type=int, help="default: 1024, or 1 for the summary")
    options = parser.parse_args(arguments)
    least = options.least_tokens
    if least is None:
        least = 1 if options.summary else 1024
    try:
        if options.output and options.output.exists():
            raise FileExistsError(f"{options.output} exists: remove it first")
        best = read(options.files, least)
        if options.summary:
            tables = [
                summary(device, {case: best[case] for case in best if case.device == device})
                for device in sorted({case.device for case in best})
            ]
        else:
            panels = panels_of(best)
            chart(panels).savefig(options.output)
            tables = [table(*each) for each in panels.items()]
    except (OSError, ValueError) as error:
        sys.exit(f"chart.py: {error}")
    print(*tables, sep="\n\n")


if __name__ == "__main__":
    main()
