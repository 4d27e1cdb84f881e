"""Regenerate the tables and pictures of docs/accuracy.md.

python scripts/evidence --data FOLDER --out FOLDER [study ...]

A study whose results are already in the output folder is reported without being run again.
"""

import argparse
import json
import warnings
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from studies import STUDIES
from tqdm import tqdm

from torch_lowrank.plot import draw_matrix

Results = list[dict[str, Any]]


def print_table(records: Results, *, mean: bool) -> None:
    """The median of each case, or its mean and standard error."""
    names = list(records[0]["errors"])
    print("| | " + " | ".join(names) + " |\n" + "|---" * (len(names) + 1) + "|")
    for case, group in groupby(records, itemgetter("case")):
        errors = np.array([list(record["errors"].values()) for record in group]).T
        cells = [
            f"{e.mean():.3f} ± {e.std(ddof=1) / len(e) ** 0.5:.3f}"
            if mean
            else f"{np.median(e):#.3g}"
            for e in errors
        ]
        print(f"| {case} | " + " | ".join(cells) + " |")


def draw_shapes(records: Results) -> Figure:
    """The first seed of the first six cases."""
    firsts = [next(group) for _, group in groupby(records, itemgetter("case"))][:6]
    names = list(firsts[0]["pictures"])
    figure = Figure(figsize=(9, 1.55 * len(names)), layout="constrained")
    grid = figure.subplots(len(names), len(firsts), subplot_kw={"xticks": [], "yticks": []})
    for column, record in zip(grid.T, firsts, strict=True):
        column[0].set_title(record["case"], size=10)
        for axes, picture in zip(column, record["pictures"].values(), strict=True):
            draw_matrix(axes, np.array(picture), 1.2)
    for axes, name in zip(grid[:, 0], names, strict=True):
        axes.set_ylabel(name)
    return figure


def draw_theory(records: Results) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, case, label in zip(
        figure.subplots(1, 2), ("n", "size"), ("n", "r (m + q) + p"), strict=True
    ):
        chosen = [record for record in records if record["case"] == case]
        x = np.array([record["x"] for record in chosen])
        for index, name in enumerate(chosen[0]["errors"]):
            errors = np.array([record["errors"][name] for record in chosen])
            line = np.polyfit(np.log(x), np.log(errors), 1)
            axes.loglog(x, errors, ".", color=f"C{index}", label=name)
            if case == "n" or not index:  # the unconstrained error does not depend on r
                ends = np.array([x.min(), x.max()])
                axes.plot(
                    ends, np.exp(np.polyval(line, np.log(ends))), label=f"slope {line[0]:.2f}"
                )
                print(f"{name} against {label}: slope {line[0]:.3f}")
        axes.set(xlabel=label, ylabel="error of C and γ")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"of {', '.join(STUDIES)}; all by default")
    parser.add_argument("--data", type=Path, default=Path(), help="holds the EEG and sugar .npz")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(STUDIES):
        parser.error(f"no such study: {', '.join(unknown)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", module="sklearn|tensorly")
    for name in arguments.studies or STUDIES:
        path = arguments.out / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(list(tqdm(STUDIES[name](arguments.data), name))))
        records = json.loads(path.read_text())
        print(f"\n## {name}")
        if name == "theory":
            draw_theory(records).savefig(path.with_suffix(".png"), dpi=90)
            continue
        print_table(records, mean=name == "eeg")
        if "pictures" in records[0]:
            draw_shapes(records).savefig(path.with_suffix(".png"), dpi=80)


main()
