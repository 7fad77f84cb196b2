"""Round trips, and files whose description was edited."""

import hashlib
import json
import zipfile

import pandas as pd
import torch

import torchpipes as tp
from tests.data.cases import mixed_frame
from tests.data.lazy.support import task_of, values_of
from torchpipes.runtime.randomness import seeded

FRAME = mixed_frame()
NEW = FRAME.assign(city=FRAME["city"].replace("Oslo", "Pune"), age=FRAME["age"] * 3)
TASKS = {"classif": tp.as_task_classif(FRAME, "y"), "regr": tp.as_task_regr(FRAME, "y")}
QUICK = {"epochs": 1, "seed": 1}


def reloaded(model, folder):
    tp.save(model, folder / "model.zip")
    return tp.load(folder / "model.zip")


def assert_same_predictions(first, second, data=NEW):
    expected, found = (learner.predict_newdata(data) for learner in (first, second))
    assert type(found) is type(expected)
    assert (found.values == expected.values).all()
    pd.testing.assert_frame_equal(pd.DataFrame(found.response), pd.DataFrame(expected.response), check_exact=True)


def assert_survives(learner, folder, task=TASKS["classif"], data=NEW):
    """Loaded, it predicts the same; and trained again, it becomes the same model."""
    loaded = reloaded(learner.train(task), folder)
    assert repr(loaded) == repr(learner)
    assert_same_predictions(learner, loaded, data)
    assert_same_predictions(learner, loaded.untrained().train(task), data)
    return loaded


def assert_same_images(step, folder):
    step, task, images = step.clone(stages="both"), task_of(abs(values_of(3, 3, 8, 12))), []
    step.train(task)
    for one in (step, reloaded(step, folder)):
        with seeded(0):
            images.append(tp.materialize(one.predict(task)[0].data().x))
    torch.testing.assert_close(*images, rtol=0, atol=0, equal_nan=True)


def manifest_of(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read("manifest.json").decode()


def rewrite(path, manifest, to=None, reseal=True):
    """Put another manifest into a file, by default with a checksum that fits."""
    text = (manifest if isinstance(manifest, str) else json.dumps(manifest)).encode()
    with zipfile.ZipFile(path) as archive:
        tensors, checksum = archive.read("tensors.safetensors"), archive.read("sha256")
    with zipfile.ZipFile(to or path, "w") as archive:
        archive.writestr("manifest.json", text)
        archive.writestr("tensors.safetensors", tensors)
        archive.writestr("sha256", hashlib.sha256(text + tensors).hexdigest() if reseal else checksum)


def replace_in(path, old, new, **options):
    manifest = manifest_of(path)
    assert old in manifest
    rewrite(path, manifest.replace(old, new), **options)
