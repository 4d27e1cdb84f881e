"""The manual's code, the demo and the EEG example run as written."""

import re
import runpy
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from torch_lowrank import demo, vision
from torch_lowrank.datasets import make_low_rank

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE = {
    name: blocks
    for name, page in PAGES.items()
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepare_microscopy(monkeypatch):
    """Two small folders of images, and a tiny random backbone in place of the download."""
    rng, distance = np.random.default_rng(0), np.hypot(*np.mgrid[:16, :16] - 7.5)
    for folder, radii in {
        "leucorrhea": {"mold": 2, "pyocyte": 6},
        "new_labels": {"clue": 4},
    }.items():
        rows = ["path,slide,diameter"]
        for (name, radius), i in product(radii.items(), range(10)):
            Path(folder, name).mkdir(parents=True, exist_ok=True)
            pixels = rng.normal(160 - 80 * (distance < radius), 15).astype(np.uint8)
            Image.fromarray(pixels).save(f"{folder}/{name}/{i}.png")
            rows.append(f"{name}/{i}.png,{folder}{i},{rng.uniform(5, 9):.1f}")
        Path(folder, "manifest.csv").write_text("\n".join(rows))
    tiny = vision.load_cnn("test_resnet", pretrained=False)
    monkeypatch.setattr(vision.finetuning, "load_cnn", lambda *_, **__: tiny)


@pytest.mark.parametrize("name", CODE)
def test_code_runs(name, monkeypatch):
    if name == "microscopy.md":
        prepare_microscopy(monkeypatch)
    exec(compile("\n".join(CODE[name]), name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_demo(capsys):
    demo.run("demo.png")
    errors = [float(error) for error in re.findall(r"error (\S+)", capsys.readouterr().out)]
    assert len(errors) == 7
    assert max(errors[:6]) < 0.05 and errors[6] < 0.1
    assert Image.open("demo.png").width > 1000


def test_eeg_example(monkeypatch, capsys):
    X, y, *_ = make_low_rank(100, (6, 5), rank=1, response="binary", random_state=0)
    np.savez("eeg.npz", X=X, y=y, channels=list("abcde"))
    monkeypatch.setattr(sys, "argv", ["eeg.py", "eeg.npz"])
    runpy.run_path(str(ROOT / "examples" / "eeg.py"))
    assert float(re.search(r"error: (\S+)", capsys.readouterr().out)[1]) < 0.25
    assert Path("eeg.png").exists()
