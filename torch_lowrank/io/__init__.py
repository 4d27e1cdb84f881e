"""Files: saved models, array files and tables. Nothing here unpickles."""

from torch_lowrank.io.arrays import Samples, read_samples
from torch_lowrank.io.atomic import atomic_write
from torch_lowrank.io.models import SavedModel, read_model, write_model
from torch_lowrank.io.tables import Table, class_columns, read_table, write_table

__all__ = [
    "Samples",
    "SavedModel",
    "Table",
    "atomic_write",
    "class_columns",
    "read_model",
    "read_samples",
    "read_table",
    "write_model",
    "write_table",
]
