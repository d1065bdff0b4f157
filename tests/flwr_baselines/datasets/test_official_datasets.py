import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from flwr_baselines import InputError
from flwr_baselines.datasets.images import cifar, mnist
from flwr_baselines.datasets.images.digits import digits

RNG = np.random.default_rng(0)
PLANES = RNG.integers(256, size=(12, 3, 32, 32), dtype=np.uint8)
GREY = RNG.integers(256, size=(12, 28, 28), dtype=np.uint8)
LABELS = RNG.integers(10, size=12, dtype=np.uint8)


def cifar_files(name, binary):
    """Ten training and two test images, laid out as the CIFAR page describes."""
    hundred = name == "cifar100"
    names = [f"class{label}" for label in range(100 if hundred else 10)]
    if hundred:
        folder = "cifar-100-binary" if binary else "cifar-100-python"
        parts = {"train": slice(0, 10), "test": slice(10, 12)}
    else:
        folder = "cifar-10-batches-bin" if binary else "cifar-10-batches-py"
        parts = {f"data_batch_{i + 1}": slice(2 * i, 2 * i + 2) for i in range(5)}
        parts["test_batch"] = slice(10, 12)
    prefix, files = "fine_" * hundred, {}
    for part, rows in parts.items():
        data, labels = PLANES[rows].reshape(-1, 3072), LABELS[rows]
        if binary:
            files[f"{part}.bin"] = np.column_stack(
                [labels // 5] * hundred + [labels, data]
            ).tobytes()
        else:
            batch = {"data": data, f"{prefix}labels": labels.tolist(), "coarse_labels": []}
            # The official files were written when NumPy's core had no underscore.
            files[part] = pickle.dumps(batch, 2).replace(b"numpy._core", b"numpy.core")
    if binary:
        files["fine_label_names.txt" if hundred else "batches.meta.txt"] = "\n".join(names).encode()
    else:
        meta = pickle.dumps({f"{prefix}label_names": names}, 2)
        files["meta" if hundred else "batches.meta"] = meta
    return {f"{folder}/{part}": content for part, content in files.items()}


def packed(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def idx_files():
    arrays = {
        "train-images-idx3-ubyte": GREY[:10],
        "train-labels-idx1-ubyte": LABELS[:10],
        "t10k-images-idx3-ubyte": GREY[10:],
        "t10k-labels-idx1-ubyte": LABELS[10:],
    }
    return {
        name: struct.pack(f">{a.ndim + 1}I", 0x800 + a.ndim, *a.shape) + a.tobytes()
        for name, a in arrays.items()
    }


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def assert_holds(dataset, images):
    for split, rows in (("train", slice(0, 10)), ("test", slice(10, 12))):
        assert np.array_equal(dataset.arrays[f"x_{split}"], images[rows])
        assert np.array_equal(dataset.arrays[f"y_{split}"], LABELS[rows])


@pytest.fixture
def host(monkeypatch):
    """A local server in place of the data hosts. It breaks off the first `cut` answers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            content = server.files[self.path[1:]]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(
                content[: len(content) // 2] if server.requests <= server.cut else content
            )

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.cut, server.requests = 0, 0
    server.files = {f"{name}.gz": gzip.compress(content) for name, content in idx_files().items()}
    server.files["cifar-10-python.tar.gz"] = packed(cifar_files("cifar10", binary=False))
    *idx_sums, cifar_sum = (hashlib.md5(content).hexdigest() for content in server.files.values())
    url = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(cifar, "HOST", url)
    monkeypatch.setitem(
        cifar.EDITIONS, "cifar10", replace(cifar.EDITIONS["cifar10"], md5=cifar_sum)
    )
    for name, edition in mnist.EDITIONS.items():
        monkeypatch.setitem(mnist.EDITIONS, name, replace(edition, host=url, md5=idx_sums))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


pytestmark = pytest.mark.usefixtures("host")


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("archive", [False, True])
def test_cifar_is_read_in_every_official_form(tmp_path, name, binary, archive):
    files = cifar_files(name, binary)
    if archive:
        files = {f"cifar-{name[5:]}-{'binary' if binary else 'python'}.tar.gz": packed(files)}
    write(tmp_path, files)
    dataset = getattr(cifar, name)(str(tmp_path))
    assert_holds(dataset, PLANES.transpose(0, 2, 3, 1))
    assert len(dataset.classes) == int(name[5:]) and dataset.mean == [0.4914, 0.4822, 0.4465]


@pytest.mark.parametrize("reader", [mnist.mnist, mnist.fmnist])
def test_unpacked_idx_files_are_read(tmp_path, reader):
    write(tmp_path, idx_files())
    dataset = reader(str(tmp_path))
    assert_holds(dataset, GREY[..., None])
    assert dataset.mean == pytest.approx([GREY[:10].mean() / 255])
    assert dataset.std == pytest.approx([GREY[:10].std() / 255])


@pytest.mark.parametrize(
    ("reader", "images", "files"),
    [(cifar.cifar10, PLANES.transpose(0, 2, 3, 1), 1), (mnist.fmnist, GREY[..., None], 4)],
)
def test_absent_data_is_downloaded_once(tmp_path, host, reader, images, files):
    for _ in range(2):
        assert_holds(reader(str(tmp_path / "new")), images)
    assert host.requests == files


def test_a_download_that_breaks_off_is_tried_again(tmp_path, host):
    host.cut = 1
    assert_holds(cifar.cifar10(str(tmp_path)), PLANES.transpose(0, 2, 3, 1))
    assert host.requests == 2


@pytest.mark.parametrize("fault", ["cut", "offline"])
def test_a_failed_download_leaves_nothing_and_names_the_folder(tmp_path, host, fault):
    host.cut = 1000
    if fault == "offline":
        host.shutdown()
        host.server_close()
    with pytest.raises(InputError, match=f"cifar-10-python.tar.gz .* put it in {tmp_path}"):
        cifar.cifar10(str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_damaged_files_are_named(tmp_path):
    write(tmp_path, {name: content[:-1] for name, content in idx_files().items()})
    with pytest.raises(InputError, match="train-images-idx3-ubyte is not a whole IDX file"):
        mnist.mnist(str(tmp_path))
    write(tmp_path, {"cifar-10-python.tar.gz": packed(cifar_files("cifar10", False))[:9000]})
    with pytest.raises(InputError, match="not a whole copy of CIFAR-10"):
        cifar.cifar10(str(tmp_path))


def test_a_cifar_pickle_cannot_run_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    files = cifar_files("cifar10", binary=False)
    write(tmp_path, files | {"cifar-10-batches-py/test_batch": pickle.dumps(Touches())})
    with pytest.raises(InputError, match="it asks to run"):
        cifar.cifar10(str(tmp_path))
    assert not (tmp_path / "touched").exists()


def test_digits_have_a_stratified_test_fifth():
    arrays = digits().arrays
    assert arrays["x_train"].shape == (1437, 32, 32, 1) and len(arrays["x_test"]) == 360
    test, train = np.bincount(arrays["y_test"]), np.bincount(arrays["y_train"])
    assert np.abs(test - (test + train) / 5).max() < 1
