"""Fashion-MNIST from a folder of IDX files, and data that is generated, standardized and split."""

import functools
import gzip
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
SUBFOLDERS = (".", "raw", "FashionMNIST/raw")  # the last two are torchvision's
VALIDATION_SHARE = 1 / 12  # 5,000 of the 60,000 training images


class Split(NamedTuple):
    images: torch.Tensor
    labels: torch.Tensor


class Data(NamedTuple):
    train: Split
    validation: Split
    test: Split


@functools.cache
def load(folder: Path) -> Data:
    """The three splits, standardized with the training images' mean and standard deviation."""
    (images, labels), (test_images, test_labels) = read(folder)
    cut = len(labels) - math.ceil(len(labels) * VALIDATION_SHARE)
    mean, std = images[:cut].mean(), images[:cut].std()
    images, test_images = (images - mean) / std, (test_images - mean) / std
    return Data(
        Split(images[:cut], labels[:cut]),
        Split(images[cut:], labels[cut:]),
        Split(test_images, test_labels),
    )


def named(name: str, folder: Path) -> Data:
    """A data set by the name that a run gives it."""
    if name == "Fashion-MNIST, fewer to test":  # for a network that is slow to evaluate
        train, validation, test = load(folder)
        return Data(train, _part(validation, 0, 1000), _part(test, 0, 2000))
    return load(folder) if name == "Fashion-MNIST" else GENERATED[name]()


@functools.cache
def signals() -> Data:
    """MNIST-1D (Greydanus and Kobak 2024), as images that are one row high."""
    from mnist1d.data import get_dataset_args, make_dataset

    settings = get_dataset_args()
    settings.num_samples, settings.train_split = 20_000, 1.0
    made = make_dataset(settings)
    rows = torch.tensor(made["x"]).float()
    return _cut(Split(rows[:, None, None], torch.tensor(made["y"]).long()), 13_000, 16_000)


@functools.cache
def table() -> Data:
    """12 log-normal and 4 binary columns, and 3 one-hot ones with rare values, all standardized.

    The four classes are those that a random network of the hidden causes prefers.
    """
    random, count = np.random.default_rng(0), 20_000
    causes, flags = random.normal(size=(count, 12)), random.random((count, 4)) < 0.1
    shares = [1 / np.arange(1, size + 1) ** 1.5 for size in (4, 8, 16)]
    kinds = [np.eye(len(p))[random.choice(len(p), count, p=p / p.sum())] for p in shares]
    hidden = np.hstack([causes, flags, *kinds])
    scores = np.tanh(hidden @ random.normal(0, 0.4, (hidden.shape[1], 16)))
    scores = (scores - scores.mean(0)) @ random.normal(size=(16, 4))
    columns = np.hstack([np.exp(causes), flags, *kinds])
    rows = torch.tensor((columns - columns.mean(0)) / columns.std(0)).float()
    return _cut(Split(rows, torch.tensor(scores.argmax(1))), 10_000, 14_000)


GENERATED = {"MNIST-1D": signals, "table": table}


def _cut(whole: Split, first: int, second: int) -> Data:
    return Data(_part(whole, 0, first), _part(whole, first, second), _part(whole, second, None))


def _part(split: Split, start: int, stop: int | None) -> Split:
    return Split(split.images[start:stop], split.labels[start:stop])


def read(folder: Path) -> tuple[Split, Split]:
    """The training and test sets as they are stored."""
    return _read_split(folder, "train"), _read_split(folder, "t10k")


def _read_split(folder: Path, prefix: str) -> Split:
    images = _read_idx(_find(folder, f"{prefix}-images", rank=3), rank=3)
    labels = _read_idx(_find(folder, f"{prefix}-labels", rank=1), rank=1)
    if images.shape != (len(labels), 28, 28):
        raise ValueError(
            f"{folder} has {len(labels)} {prefix} labels but images of shape {images.shape}. "
            "Fashion-MNIST has one 28 × 28 image for each label."
        )
    return Split(torch.tensor(images).float().unsqueeze(1), torch.tensor(labels).long())


def _find(folder: Path, stem: str, rank: int) -> Path:
    for subfolder in SUBFOLDERS:
        for path in sorted((folder / subfolder).glob(f"{stem}[-.]idx{rank}-ubyte*")):
            if path.is_file() and path.name.endswith(("ubyte", "ubyte.gz")):
                return path
    raise FileNotFoundError(
        f"{folder} has no {stem}-idx{rank}-ubyte, gzipped or not. Install Debian's "
        "dataset-fashion-mnist, or name the folder with the four Fashion-MNIST files in --data."
    )


def _read_idx(path: Path, rank: int) -> np.ndarray:
    try:
        raw = path.read_bytes()
        if raw.startswith(b"\x1f\x8b"):  # browsers unpack downloads and keep the .gz
            raw = gzip.decompress(raw)
        _, *shape = struct.unpack_from(f">{1 + rank}I", raw)
        return np.frombuffer(raw, np.uint8, offset=4 * (1 + rank)).reshape(shape)
    except (EOFError, ValueError, gzip.BadGzipFile, struct.error) as error:
        raise ValueError(f"{path} is not a whole IDX file ({error}). Download it again.") from error
