"""Time the library beside its peers, and print the tables of docs/performance.md.

python scripts/benchmarks/run.py --data FOLDER [section ...]
"""

import argparse
import json
import statistics
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import breadth
import fits
import images
import layer
import scaling
import torch
import workloads
from fits import Row


def sections(arguments: argparse.Namespace) -> dict[str, Callable[[], Iterable[Row]]]:
    seed, scale, device = arguments.seed, arguments.scale, arguments.device
    return {
        "fits": lambda: fits.against_peers(workloads.smooth(seed, scale, arguments.data), device),
        "fresh": lambda: fits.against_peers(workloads.fresh(seed, scale), device),
        "nonsmooth": lambda: fits.against_peers(workloads.nonsmooth(seed, scale), device),
        "search": lambda: fits.cross_validation(seed, scale, device),
        "layer": lambda: layer.rows(device, seed, scale),
        "breadth": lambda: breadth.rows(seed, scale, device),
        "images": lambda: images.rows(seed, scale, device),
        "growth": lambda: scaling.growth(seed, scale, device),
        "huge": lambda: scaling.huge(seed, scale, device),
        "card": lambda: fits.against_peers(workloads.card_filling(seed, scale), device),
    }


def ratio(row: Row) -> float:
    """The fastest peer's time over ours. One that ended 1e-3 short counts only if all did."""
    finishers = [time for name, time in row["peers"].items() if name not in row.get("short", [])]
    return min(finishers or row["peers"].values()) / row["ours"]


def describe(row: Row) -> dict[str, str]:
    def ms(seconds: float) -> str:
        return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"

    cells = {"": row["name"], "ours, ms": ms(row["ours"])}
    if "peers" in row:
        cells["peers, ms"] = ", ".join(
            f"{name} {'>' * (name in row.get('short', []))}{ms(seconds)}"
            for name, seconds in row["peers"].items()
        )
        cells["ratio"] = f"{ratio(row):.2f}"
    cells["passes"] = str(row.get("passes", ""))
    formats = {"floor": "{:.0f}", "gap": "{:.0e}", "note": "{}"}
    return cells | {key: form.format(row[key]) for key, form in formats.items() if key in row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help="by default all but huge and card (10 GB each)")
    parser.add_argument("--data", type=Path, help="a folder that holds the EEG and sugar .npz")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    arguments = parser.parse_args()
    known = sections(arguments)
    if set(arguments.sections) - set(known):
        parser.error(f"the sections are {', '.join(known)}")
    warnings.filterwarnings("ignore", module="geoopt|pymanopt|tensorly|tltorch")

    results: dict[str, list[Row]] = {}
    for name in arguments.sections or list(known)[:-2]:
        print(f"\n## {name}\n")
        rows = results[name] = []
        for row in known[name]():
            cells = describe(row)
            if not rows:
                print("| " + " | ".join(cells) + " |\n" + "|---" * len(cells) + "|")
            print("| " + " | ".join(cells.values()) + " |", flush=True)
            rows.append(row)
        if "gap" in rows[0]:
            print(
                f"\nGeometric mean of the ratios: {statistics.geometric_mean(map(ratio, rows)):.2f}"
            )
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
