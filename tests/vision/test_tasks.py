import pickle
import struct

import numpy as np
import pytest
import torchvision

import torchpipes as tp

RNG = np.random.default_rng(0)


def test_mnist(tmp_path):
    images, labels = RNG.integers(256, size=(5, 1, 28, 28), dtype=np.uint8), np.uint8([3, 1, 4, 1, 5])
    (folder := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for name, rows in (("train", slice(3)), ("t10k", slice(3, 5))):
        count = len(labels[rows])
        header = struct.pack(">4i", 2051, count, 28, 28)
        (folder / f"{name}-images-idx3-ubyte").write_bytes(header + images[rows].tobytes())
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels[rows].tobytes())
    task = tp.tsk("mnist", root=tmp_path, download=False)
    np.testing.assert_array_equal(tp.materialize(task.data().image, rbind=True), images)
    assert (task.truth().tolist(), task.output_dim) == (labels.tolist(), 10)
    assert tp.tsk("mnist", root=tmp_path, split="test", download=False).truth().tolist() == [1, 5]


@pytest.mark.parametrize(("name", "labels_key"), [("CIFAR10", "labels"), ("CIFAR100", "fine_labels")])
def test_cifar(name, labels_key, tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda path, md5: True)
    kind = getattr(torchvision.datasets, name)
    files = [file for file, _ in (*kind.train_list, *kind.test_list)]
    images = RNG.integers(256, size=(len(files), 2, 3072), dtype=np.uint8)
    (folder := tmp_path / kind.base_folder).mkdir()
    for file, rows in zip(files, images, strict=True):
        (folder / file).write_bytes(pickle.dumps({"data": rows, labels_key: [2, 0]}))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: ["ship", "cat", "frog"]}))
    task = tp.tsk(name.lower(), root=tmp_path, download=False)
    np.testing.assert_array_equal(tp.materialize(task.data().image, rbind=True), images.reshape(-1, 3, 32, 32))
    assert task.truth().tolist() == ["frog", "ship"] * len(files)
