"""MNIST (LeCun, Cortes and Burges; CC BY-SA 3.0): the embedded subset, a folder or a download."""

from __future__ import annotations

import gzip
import math
import os
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import platformdirs
import torch
from torch import Tensor

from ..errors import LabError, one_line

Digits = tuple[Tensor, Tensor]

SUBSET = Path(__file__).parent / "digits"
MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
# SHA-256 of the published archives, which both mirrors serve.
CHECKSUMS = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
# torchvision keeps the files in MNIST/raw under the root that it is given.
_SUBFOLDERS = (".", "raw", "MNIST/raw", "MNIST", "mnist")
_GZIP_MAGIC = b"\x1f\x8b"


def load_mnist(folder: str | os.PathLike[str] = SUBSET) -> tuple[Digits, Digits]:
    """Read the training and the test digits, each as (images in [0, 1], labels).

    The four IDX files may be gzipped or not, and lie in `folder` or in torchvision's layout
    under it. The default is the subset that comes with coinstep.

    >>> (images, labels), _ = load_mnist()
    >>> images.shape, labels[:5].tolist()
    (torch.Size([5000, 1, 28, 28]), [5, 0, 4, 1, 9])
    """
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise LabError(f"{root} is not a folder")
    first = next(iter(CHECKSUMS))
    home = next((root / sub for sub in _SUBFOLDERS if _find(root / sub, first)), root)
    return _read_digits(home, "train"), _read_digits(home, "t10k")


def download_mnist(folder: Path | None = None, mirrors: Sequence[str] = MIRRORS) -> Path:
    """Fetch whichever files are not yet in `folder` (by default the user's cache); return it."""
    folder = folder or platformdirs.user_cache_path("coinstep") / "mnist"
    for name, checksum in CHECKSUMS.items():
        if not (folder / f"{name}.gz").exists():
            _fetch(f"{name}.gz", checksum, folder, mirrors)
    return folder


def _fetch(name: str, checksum: str, folder: Path, mirrors: Sequence[str]) -> None:
    import pooch

    problems = []
    for mirror in mirrors:
        try:
            pooch.retrieve(mirror + name, checksum, name, folder)
        except (OSError, ValueError) as error:
            problems.append(f"{mirror}: {one_line(error).partition(': expected')[0]}")
        else:
            return
    raise LabError(f"can't download {name} ({'; '.join(problems)}); try --data with a folder")


def _find(folder: Path, name: str) -> Path | None:
    # Unpacking tools give "images.idx3", the name stored in the archives, or a folder per file.
    names = (name, name.replace("-idx", ".idx"))
    forms = [form for n in names for form in (n, f"{n}.gz", *(f"{outer}/{n}" for outer in names))]
    return next((folder / form for form in forms if (folder / form).is_file()), None)


def _read_digits(folder: Path, part: str) -> Digits:
    images = _read_idx(folder, f"{part}-images-idx3-ubyte", dimensions=3)
    labels = _read_idx(folder, f"{part}-labels-idx1-ubyte", dimensions=1)
    where = f"the {part} files in {folder}"
    if images.shape != (len(labels), 28, 28) or not len(labels):
        raise LabError(f"{where} hold {len(labels)} labels for images of shape {images.shape}")
    if labels.max() > 9:
        raise LabError(f"{where} have a label of {labels.max()}; MNIST's are 0 to 9")
    return torch.tensor(images).unsqueeze(1) / 255, torch.tensor(labels).long()


def _read_idx(folder: Path, name: str, dimensions: int) -> np.ndarray:
    path = _find(folder, name)
    if path is None:
        raise LabError(f"{folder} has no {name} or {name}.gz")
    content = _unpack(path.read_bytes(), path)
    header = struct.Struct(f">4s{dimensions}I")
    if len(content) < header.size:
        raise LabError(f"{path} is truncated: it has only {len(content)} bytes")
    magic, *shape = header.unpack_from(content)
    if magic != bytes([0, 0, 8, dimensions]):
        raise LabError(f"{path} is not an IDX file of MNIST {name.split('-')[1]}")
    expected = header.size + math.prod(shape)
    if len(content) != expected:
        fault = "truncated" if len(content) < expected else "too long"
        raise LabError(f"{path} is {fault}: it has {len(content):,} bytes, not {expected:,}")
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)


def _unpack(content: bytes, name: object) -> bytes:
    # Browsers unpack downloads and keep the ".gz", so the name can't be trusted.
    try:
        return gzip.decompress(content) if content.startswith(_GZIP_MAGIC) else content
    except (EOFError, OSError, zlib.error) as error:
        raise LabError(f"{name} is truncated or damaged: {error}") from error
