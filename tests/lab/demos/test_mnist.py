import gzip
import hashlib
import shutil
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch

from coinstep.lab import LabError
from coinstep.lab.demos import mnist

PIXELS = bytes(range(196)) * 8
FILES = {
    f"{part}-{kind}-ubyte": content
    for part in ("train", "t10k")
    for kind, content in (
        ("images-idx3", struct.pack(">4I", 2051, 2, 28, 28) + PIXELS),
        ("labels-idx1", struct.pack(">2I", 2049, 2) + bytes([7, 2])),
    )
}
IMAGES = "train-images-idx3-ubyte"


def lay_out(folder, path=lambda name: name, pack=bytes, files=FILES):
    for name, content in files.items():
        (folder / path(name)).parent.mkdir(parents=True, exist_ok=True)
        (folder / path(name)).write_bytes(pack(content))


def test_the_embedded_digits_are_the_first_of_mnist():
    (images, labels), (test_images, test_labels) = mnist.load_mnist()
    assert (len(images), len(test_images)) == (5000, 1000)
    assert labels[:10].tolist() == [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]
    assert test_labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]
    assert images.mean().item() == pytest.approx(0.1307, abs=0.003)


@pytest.mark.parametrize(
    ("path", "pack"),
    [
        (lambda name: name, bytes),
        (lambda name: f"{name}.gz", gzip.compress),
        (lambda name: f"{name}.gz", bytes),
        (lambda name: name, gzip.compress),
        (lambda name: name.replace("-idx", ".idx"), bytes),
        (lambda name: f"{name}/{name}", bytes),
        (lambda name: f"MNIST/raw/{name}", bytes),
        (lambda name: f"raw/{name}.gz", gzip.compress),
    ],
)
def test_folders_load_as_people_have_them(path, pack, tmp_path):
    lay_out(tmp_path, path, pack)
    for images, labels in mnist.load_mnist(tmp_path):
        assert torch.equal(images, torch.tensor(list(PIXELS)).reshape(2, 1, 28, 28) / 255)
        assert labels.tolist() == [7, 2]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (IMAGES, FILES[IMAGES][:-1], "truncated: it has 1,583 bytes, not 1,584"),
        (IMAGES, b"", "truncated"),
        (IMAGES, gzip.compress(FILES[IMAGES])[:-20], "truncated or damaged"),
        (IMAGES, b"<html>404 Not Found</html>", "not an IDX file"),
        (IMAGES, struct.pack(">4I", 2051, 2**32 - 1, 28, 28), "truncated"),
        ("t10k-labels-idx1-ubyte", struct.pack(">2I", 2049, 1) + b"\1", "1 labels for images"),
        ("t10k-labels-idx1-ubyte", struct.pack(">2I", 2049, 2) + b"\1\x1a", "a label of 26"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(name, content, words, tmp_path):
    lay_out(tmp_path, files=FILES | {name: content})
    with pytest.raises(LabError, match=words):
        mnist.load_mnist(tmp_path)


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server on loopback with a good mirror and one whose files were altered."""
    lay_out(tmp_path / "site/good", "{}.gz".format, gzip.compress)
    lay_out(tmp_path / "site/bad", "{}.gz".format, lambda content: gzip.compress(content + b"!"))
    sums = {name: sha256(tmp_path / f"site/good/{name}.gz") for name in FILES}
    monkeypatch.setattr(mnist, "CHECKSUMS", sums)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{{}}/".format
        server.shutdown()


def test_a_download_passes_over_bad_mirrors_and_happens_once(mirror, tmp_path):
    mirrors = [mirror("missing"), mirror("bad"), mirror("good")]
    mnist.download_mnist(tmp_path / "cache", mirrors)
    shutil.rmtree(tmp_path / "site")
    folder = mnist.download_mnist(tmp_path / "cache", mirrors)
    assert mnist.load_mnist(folder)[1][1].tolist() == [7, 2]


def test_a_failed_download_says_why_and_leaves_nothing(mirror, tmp_path):
    with pytest.raises(LabError, match=r"404.*does not match the known hash"):
        mnist.download_mnist(tmp_path / "cache", [mirror("missing"), mirror("bad")])
    assert not list(tmp_path.glob("cache/*"))
