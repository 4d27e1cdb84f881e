"""The files that go beside a saved model."""

from pathlib import Path

from matplotlib.figure import Figure

from torch_lowrank.io import atomic_write

_FIGURES = ("coefficients", "components", "selection", "confusion", "contributions")


def write_results(out: Path, report: list[str], figures: dict[str, Figure]) -> None:
    """Write the report and the figures, and remove those that described an earlier model."""
    with atomic_write(out / "report.txt", overwrite=True) as draft:
        draft.write_text("\n".join(report) + "\n", encoding="utf-8")
    for name in _FIGURES:
        if name in figures:
            with atomic_write(out / f"{name}.png", overwrite=True) as draft:
                figures[name].savefig(draft, dpi=130)
        else:
            (out / f"{name}.png").unlink(missing_ok=True)
    print(*report, f"Saved the model, its report and its figures in {out}", sep="\n")
