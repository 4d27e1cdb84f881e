import zipfile

import numpy as np
import pytest
from scipy.io import savemat

from torch_lowrank.io import read_samples

rng = np.random.default_rng(0)
X, y, z = rng.normal(size=(6, 3, 4)), rng.normal(size=6), rng.normal(size=(6, 2))
labels = ["pus", "mold"] * 3


def test_npz(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, Y=y, z=z, groups=labels)
    samples = read_samples(tmp_path / "a.npz")
    np.testing.assert_equal([samples.X, samples.y, samples.z], [X, y, z])
    assert samples.groups.tolist() == labels
    assert read_samples(tmp_path / "a.npz", z=()).z is None


@pytest.mark.parametrize("oned_as", ["row", "column"])
@pytest.mark.parametrize("names", [labels, np.array(labels, dtype=object)], ids=["char", "cell"])
def test_matlab_keeps_samples_last(tmp_path, oned_as, names):
    arrays = {"eeg": np.moveaxis(X, 0, 2), "y": names, "age": y, "z": z}
    savemat(tmp_path / "a.MAT", arrays, oned_as=oned_as, appendmat=False)
    samples = read_samples(tmp_path / "a.MAT", x="eeg", z=["z", "age"])
    np.testing.assert_equal([samples.X, samples.z], [X, np.column_stack([z, y])])
    assert samples.y.tolist() == labels


def test_npy_is_mapped_and_takes_a_table(tmp_path):
    np.save(tmp_path / "a.npy", X.astype(np.float16))
    (tmp_path / "y.csv").write_text(
        "Ash;Group;Age\n" + "".join(f"{i},5;s{i};7\n" for i in range(6))
    )
    samples = read_samples(tmp_path / "a.npy", table=tmp_path / "y.csv", y="ash", z=["age"])
    assert isinstance(samples.X, np.memmap)
    np.testing.assert_equal([samples.y, samples.z], [np.arange(6) + 0.5, np.full((6, 1), 7)])
    assert samples.groups[-1] == "s5"
    with pytest.raises(ValueError, match="give a table with 'y'"):
        read_samples(tmp_path / "a.npy")


def test_an_ambiguous_sample_axis_is_never_guessed(tmp_path):
    cube = rng.normal(size=(6, 3, 6))
    np.savez(tmp_path / "a.npz", X=cube, y=y)
    with pytest.raises(ValueError, match="may be 0 or 2"):
        read_samples(tmp_path / "a.npz")
    np.testing.assert_equal(read_samples(tmp_path / "a.npz", sample_axis=-1).X[1], cube[..., 1])
    settled = read_samples(tmp_path / "a.npz", y=None, matrix_shape=(6, 3))
    np.testing.assert_equal(settled.X[1], cube[..., 1])


def test_one_matrix_is_one_sample(tmp_path):
    savemat(tmp_path / "a.mat", {"X": X[0], "z": z[0]})
    samples = read_samples(tmp_path / "a.mat", y=None, matrix_shape=(3, 4))
    np.testing.assert_equal([samples.X, samples.z], [X[:1], z[:1]])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": X, "y": y}, "no array 'X'; it has data, y"),
        ({"X": X[0], "y": y}, "three axes"),
        ({"X": X, "y": y[:5]}, "does not match"),
        ({"X": X, "y": y, "z": z[:5]}, "'z' has shape"),
        ({"X": X * 1j, "y": y}, "complex128"),
        ({"X": X, "y": np.array([{}] * 6)}, "[Oo]bject arrays"),
    ],
)
def test_bad_contents(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=f"a.npz.*{message}"):
        read_samples(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.mat", "a.npy"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.5, 0.9])
def test_truncated_files(tmp_path, name, kept):
    np.savez_compressed(tmp_path / "a.npz", X=X)
    savemat(tmp_path / "a.mat", {"X": X}, do_compression=True)
    np.save(tmp_path / "a.npy", X)
    file = tmp_path / name
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        read_samples(file, y=None, sample_axis=0)


def test_matlab_73_is_named(tmp_path):
    (tmp_path / "a.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    with pytest.raises(ValueError, match="-v7"):
        read_samples(tmp_path / "a.mat")


def test_a_huge_array_is_refused_from_its_header(tmp_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 1000, 1000)}
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("X.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="over the limit"):
        read_samples(tmp_path / "a.npz", y=None)
