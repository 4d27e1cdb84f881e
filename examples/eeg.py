"""Tell alcoholic from control subjects by their EEG, a matrix of 64 time bins × 64 channels.

python examples/eeg.py eeg_alcoholism.npz [eeg.png]
"""

import argparse

import numpy as np
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

from torch_lowrank import LowRankClassifier, pack, plot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="an .npz file with X (n, time, channel), y and channels")
parser.add_argument("picture", nargs="?", default="eeg.png")
arguments = parser.parse_args()

with np.load(arguments.data) as data:
    X, y, channels = data["X"], data["y"], data["channels"]

model = LowRankClassifier(matrix_shape=X.shape[1:])
folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=5, random_state=0)
error = 1 - cross_val_score(model, pack(X), y, cv=folds).mean()
print(f"cross-validated error: {error:.3f}")

labels = {"row_label": "time bin", "column_label": "channel", "column_ticks": channels}
plot.coefficient_map(model.fit(X, y), X, **labels).savefig(arguments.picture)
print(f"saved {arguments.picture}")
