"""Fashion-MNIST from a folder of IDX files, standardized and split."""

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
