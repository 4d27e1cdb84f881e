"""A low-rank head behind a CNN, and the way from a folder of images to a saved classifier."""

from importlib.util import find_spec

if missing := [
    name for name in ("torchvision", "timm", "tifffile", "imagecodecs") if find_spec(name) is None
]:
    raise ModuleNotFoundError(
        f"images need the 'vision' extra ({' and '.join(missing)} not found): "
        'in a clone of torch_lowrank, run pip install ".[vision]"'
    )

from torch_lowrank.vision.backbone import Backbone
from torch_lowrank.vision.classifier import ImageClassifier
from torch_lowrank.vision.evaluation import Evaluation, evaluate
from torch_lowrank.vision.figures import plot_confusion, plot_contributions, plot_mistakes
from torch_lowrank.vision.finetuning import finetune
from torch_lowrank.vision.folders import read_images
from torch_lowrank.vision.head import LowRankHead
from torch_lowrank.vision.images import ImageSet, read_image
from torch_lowrank.vision.net import LowRankNet
from torch_lowrank.vision.recipe import Recipe
from torch_lowrank.vision.training import train
from torch_lowrank.vision.zoo import load_cnn

__all__ = [
    "Backbone",
    "Evaluation",
    "ImageClassifier",
    "ImageSet",
    "LowRankHead",
    "LowRankNet",
    "Recipe",
    "evaluate",
    "finetune",
    "load_cnn",
    "plot_confusion",
    "plot_contributions",
    "plot_mistakes",
    "read_image",
    "read_images",
    "train",
]
