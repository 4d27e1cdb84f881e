import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from torch_lowrank.vision import ImageSet, pixels, read_image, read_images

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(GREY).save(root / name, "PNG")


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *((f"a.{suffix}", Image.fromarray(GREY)) for suffix in ("png", "TIF", "bmp", "JPG")),
        *(("é细.png", Image.fromarray(GREY).convert(mode)) for mode in ("RGB", "RGBA", "P", "LA")),
        ("a.png", Image.fromarray(GREY * np.uint16(257))),
        ("a.tiff", Image.fromarray(GREY * np.uint16(257))),
        (
            "a.tiff",
            Image.frombytes("I;16B", (16, 16), (GREY * np.uint16(257)).astype(">u2").tobytes()),
        ),
        ("a.tiff", Image.fromarray(GREY / np.float32(255))),
    ],
)
def test_every_format_gives_the_same_pixels(tmp_path, name, image):
    image.save(tmp_path / name)
    expected = torch.tensor(GREY / 255, dtype=torch.float32).expand(3, -1, -1)
    tolerance = 0.02 if name.endswith("JPG") else 1e-6
    torch.testing.assert_close(read_image(tmp_path / name, 16), expected, rtol=0, atol=tolerance)


def test_twelve_bits_keep_every_level(tmp_path):
    Image.fromarray(GREY + np.uint16(3000)).save(tmp_path / "a.tif")
    assert len(read_image(tmp_path / "a.tif", 16).unique()) == 256


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
def test_exif_rotation(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / name, exif=exif)
    np.testing.assert_allclose(read_image(tmp_path / name, 16)[0], GREY / 255, atol=0.02)


def test_mixed_sizes_as_grey_matrices(tmp_path, monkeypatch):
    (tmp_path / "red").mkdir()
    for i, size in enumerate([(9, 40), (64, 64)]):
        Image.new("RGB", size, (255, 0, 0)).save(tmp_path / "red" / f"{i}.png")
    monkeypatch.setattr(pixels, "MEMORY_BYTES", 0)
    X = read_images(tmp_path).samples(8).X
    assert isinstance(X, np.memmap)
    np.testing.assert_allclose(X, np.full((2, 8, 8), 0.299), rtol=1e-6)


def test_stacks_and_huge_images_are_refused(tmp_path, monkeypatch):
    plane = Image.fromarray(GREY)
    plane.save(tmp_path / "a.tif", save_all=True, append_images=[plane])
    with pytest.raises(ValueError, match=r"a\.tif.*stack"):
        read_image(tmp_path / "a.tif", 8)
    (tmp_path / "b.pgm").write_bytes(b"P5 9000 9000 255 ")
    with pytest.raises(ValueError, match=r"b\.pgm is over the limit"):
        read_image(tmp_path / "b.pgm", 8)


def test_litter_is_neither_image_nor_class(tmp_path):
    litter = [".DS_Store", "a/._1.png", "a/Thumbs.db", ".ipynb_checkpoints/1.png", "__MACOSX/1.png"]
    touch(tmp_path, "a/1.PNG", "细胞/slide/2.tiff", "a/.ipynb_checkpoints/1.png", *litter)
    found = read_images(tmp_path)
    assert found.files.tolist() == ["a/1.PNG", "细胞/slide/2.tiff"]
    assert found.classes == ["a", "细胞"]


def test_a_missing_class_does_not_shift_labels(tmp_path):
    touch(tmp_path, "b/1.png", "c/1.png")
    assert read_images(tmp_path).targets(["a", "b", "c"]).tolist() == [1, 2]
    with pytest.raises(ValueError, match="classes that the model lacks: c"):
        read_images(tmp_path).targets(["a", "b"])


@pytest.mark.parametrize(
    "form", ["b/2.png", r"b\2.png", r"C:\Users\lab\cells\B\2.PNG", "./b/2.png", "2.png"]
)
def test_manifest_paths_and_row_order(tmp_path, form):
    touch(tmp_path, "a/1.png", "b/2.png")
    (tmp_path / "Manifest.CSV").write_text(f"Cells\nPath;Slide;Size\n{form};s2;2,5\na/1.png;s1;1\n")
    found = read_images(tmp_path, group="slide", covariates=["size"])
    assert found.labels.tolist() == ["a", "b"]
    assert found.groups.tolist() == ["s1", "s2"]
    assert found.z.tolist() == [[1], [2.5]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1.png", "line 2: '1.png' may be a/1.png or b/1.png"),
        ("c/1.png", "line 2: there is no image"),
        ("a/1.png\nA\\1.png", "line 3: a/1.png is listed twice"),
    ],
)
def test_manifest_rows_must_match_one_image(tmp_path, rows, message):
    touch(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "manifest.csv").write_text(f"path\n{rows}")
    with pytest.raises(ValueError, match=message):
        read_images(tmp_path)


def test_a_flat_folder_needs_labels_and_unlisted_images_are_reported(tmp_path):
    touch(tmp_path, "1.png", "2.png")
    with pytest.raises(ValueError, match=r"1\.png has no class"):
        read_images(tmp_path)
    (tmp_path / "manifest.csv").write_text("path,label,size\n2.png,pus,1")
    with pytest.warns(UserWarning, match=r"no row for 1 images, such as 1\.png"):
        assert read_images(tmp_path).labels.tolist() == ["pus"]
    with pytest.raises(ValueError, match="no row for 1 images"):
        read_images(tmp_path, covariates=["size"], labelled=False)


def test_corrupt_images_are_all_named(cells, tmp_path):
    root = shutil.copytree(cells, tmp_path / "cells")
    (root / "large/03.png").write_bytes((root / "large/03.png").read_bytes()[:300])
    (root / "small/19.png").write_bytes(b"")
    with pytest.raises(ValueError, match=r"03\.png is not a readable.*19\.png is not a readable"):
        read_images(root).check()


@pytest.mark.parametrize("seed", range(5))
def test_splits_keep_groups_whole_and_classes_in_proportion(tmp_path, seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(["a", "b", "c"], 600, p=[0.7, 0.2, 0.1])
    whole = ImageSet(tmp_path, np.arange(600).astype(str), labels, rng.integers(80, size=600))
    rest, held = whole.split(0.2, seed=seed)
    assert not set(rest.groups) & set(held.groups)
    assert sorted([*rest.files, *held.files]) == sorted(whole.files)
    for name in "abc":
        assert (held.labels == name).sum() / (labels == name).sum() == pytest.approx(0.2, abs=0.05)


def test_a_group_for_each_class_cannot_be_split(tmp_path):
    labels = np.repeat(["a", "b"], 10)
    with pytest.raises(ValueError, match="too few groups"):
        ImageSet(tmp_path, np.arange(20).astype(str), labels, labels).split()


def test_part_of_a_folder_gets_its_own_rows(tmp_path):
    touch(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "all.csv").write_text("path,size\na/1.png,1\nb/1.png,2")
    for part in "b", "b/1.png":
        found = read_images(
            tmp_path / part, manifest=tmp_path / "all.csv", covariates=["size"], labelled=False
        )
        assert found.z.tolist() == [[2]]


@pytest.mark.parametrize("fraction", [0.05, 0.15, 0.3, 0.35, 0.4, 0.45, 0.5])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_split_holds_out_the_fraction_asked_for(tmp_path, fraction, grouped):
    labels, groups = np.repeat(["a", "b"], [300, 100]), np.arange(400) // 2 if grouped else None
    held = ImageSet(tmp_path, np.arange(400).astype(str), labels, groups).split(fraction)[1]
    counts = [(held.labels == name).sum() for name in "ab"]
    np.testing.assert_allclose(counts, [300 * fraction, 100 * fraction], atol=3 * grouped + 1e-9)


def test_a_folder_may_state_its_own_split(tmp_path):
    touch(tmp_path, *(f"{part}/{name}/1.png" for part in ("Train", "val", "test") for name in "ab"))
    images = read_images(tmp_path)
    assert images.classes == ["a", "b"]
    rest, test = images.split()
    assert test.files.tolist() == ["test/a/1.png", "test/b/1.png"]
    assert rest.split()[1].files.tolist() == ["val/a/1.png", "val/b/1.png"]
    assert (rest.split()[0] + test).stated() is None
    (tmp_path / "Train/manifest.csv").write_text("path,slide")
    with pytest.warns(UserWarning, match="manifest.csv is not used"):
        read_images(tmp_path)
    (tmp_path / "Train/manifest.csv").unlink()
    rows = "".join(f"\n{file},{file[-7]}" for file in images.files)
    (tmp_path / "manifest.csv").write_text(f"path,slide{rows}")
    with pytest.warns(UserWarning, match="2 groups, such as a, lie on both sides"):
        read_images(tmp_path)
    (tmp_path / "manifest.csv").unlink()
    touch(tmp_path, "other/a/1.png")
    with pytest.raises(ValueError, match=r"other/a/1\.png is in none"):
        read_images(tmp_path)


def test_slide_and_patient_columns_are_groups_unless_refused(tmp_path):
    touch(tmp_path, "a/1.png", "b/1.png")
    for header, expected in ("Slide,note", "12"), ("slide,Patient_ID", "pp"):
        (tmp_path / "manifest.csv").write_text(f"path,{header}\na/1.png,1,p\nb/1.png,2,p")
        assert read_images(tmp_path).groups.tolist() == list(expected)
    assert read_images(tmp_path, group=False).groups is None
    assert read_images(tmp_path, label="patient id").groups.tolist() == ["1", "2"]


def test_paths_keep_their_order_and_find_their_manifest(tmp_path):
    touch(tmp_path, "a/1.png", "a/2.png", "b/1.png", "b/slide/2.png")
    (tmp_path / "manifest.csv").write_text("path,slide\na/1.png,x\na/2.png,y\nb/1.png,z")
    found = read_images([tmp_path / "b/1.png", str(tmp_path / "a/1.png")])
    assert (found.labels.tolist(), found.groups.tolist()) == (["b", "a"], ["z", "x"])
    (tmp_path / "manifest.csv").unlink()
    assert read_images((tmp_path / "a").glob("*.png")).classes == ["a"]
    with pytest.raises(ValueError, match="nested folders"):
        read_images([tmp_path / "a/1.png", tmp_path / "b/slide/2.png"])


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([GREY], {}, "give labels="),
        ([GREY], {"labels": [1, 2]}, "labels has 2 entries for 1 images"),
        ([GREY], {"labels": [1], "z": [np.nan]}, "finite"),
        ([GREY], {"labelled": False, "covariates": ["size"]}, "give z="),
        ([], {}, "no images"),
        ([(GREY, 0)], {}, "got a tuple"),
        (["missing.png"], {}, "is not a file"),
    ],
)
def test_bad_lists_are_explained(given, options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        read_images(given, **options)


def test_sets_join_across_folders_and_memory(tmp_path):
    touch(tmp_path, "old/a/1.png", "old/b/1.png", "new/c/1.png")
    old = read_images(tmp_path / "old", groups=["s1", "s2"])
    joined = old + read_images(tmp_path / "new") + read_images([GREY[::-1]], labels=["a"])
    assert joined.labels.tolist() == ["a", "b", "c", "a"]
    assert len(set(joined.groups)) == 4
    X = joined.samples(16).X
    np.testing.assert_allclose(255 * X, [GREY, GREY, GREY, GREY[::-1]], atol=1e-3)
    corrected = old + replace(old.subset([1]), labels=np.array(["c"]))
    assert corrected.labels.tolist() == ["a", "c"]
    with pytest.raises(ValueError, match="covariates"):
        old + read_images([GREY], labels=["a"], z=[1.0])


def test_mixed_channel_counts_are_named(tmp_path):
    images = read_images([GREY, GREY, np.dstack([GREY] * 5)], labels=list("aab"))
    with pytest.raises(ValueError, match="image 2 has 5 channels"):
        images.check()


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("room", [0, 2**40])
def test_a_cache_in_a_file_or_none_gives_the_same_batches(cells, monkeypatch, workers, room):
    monkeypatch.setattr(pixels, "MEMORY_BYTES", 5000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=room))
    images, rows = read_images(cells), list(torch.randint(60, (3, 30)))
    cached = pixels.Pixels(images, 8, 3, workers=workers).cached()
    assert (cached.cache is None) == (room == 0)
    for batch, got in zip(rows, cached.batches(rows), strict=True):
        expected = [read_image(cells / images.files[row], 8) for row in batch]
        assert torch.equal(got, torch.stack(expected))
