"""The files that go beside a saved model."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from torch_lowrank.io import atomic_write

_FIGURES = ("coefficients", "components", "selection", "confusion", "contributions", "mistakes")
_PREDICTIONS = "test_predictions.csv"


def write_results(
    out: Path, report: list[str], figures: dict[str, Figure], evaluation: Any = None
) -> None:
    """Write the report, the figures and the test's predictions, and remove an earlier model's."""
    with atomic_write(out / "report.txt", overwrite=True) as draft:
        draft.write_text("\n".join(report) + "\n", encoding="utf-8")
    if evaluation is None:
        (out / _PREDICTIONS).unlink(missing_ok=True)
    else:
        evaluation.to_csv(out / _PREDICTIONS, overwrite=True)
    for name in _FIGURES:
        if name in figures:
            with atomic_write(out / f"{name}.png", overwrite=True) as draft:
                figures[name].savefig(draft, dpi=130)
        else:
            (out / f"{name}.png").unlink(missing_ok=True)
    print(*report, f"Saved the model, its report and its figures in {out}", sep="\n")
