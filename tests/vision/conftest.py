import numpy as np
import pytest
import torch
from PIL import Image

from torch_lowrank import vision


@pytest.fixture(scope="session")
def cells(tmp_path_factory):
    """Three classes of 20 noisy discs that differ in radius, on ten slides."""
    root = tmp_path_factory.mktemp("cells")
    rng = np.random.default_rng(0)
    distance = np.hypot(*np.mgrid[:32, :32] - 15.5)
    rows = ["path,group,size"]
    for name, radius in ("large", 13), ("medium", 8), ("small", 3):
        (root / name).mkdir()
        for i in range(20):
            pixels = rng.normal(80 + 90 * (distance < radius), 12).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{i:02}.png")
            rows.append(f"{name}/{i:02}.png,slide{i % 10},{1000 + radius + rng.normal():.2f}")
    (root / "manifest.csv").write_text("\n".join(rows))
    return root


@pytest.fixture(scope="session")
def tiny_cnn():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return vision.load_cnn("test_resnet", pretrained=False)


@pytest.fixture(scope="session")
def parts(cells):
    """Training and test images, with a covariate."""
    return vision.read_images(cells, covariates=["size"]).split(0.3)


@pytest.fixture(scope="session")
def model(parts, tiny_cnn):
    return vision.finetune(parts[0], tiny_cnn, image_size=32, epochs=2, device="cpu")
