"""Data that is given in Python."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from api.running import IMAGES, LABELS, resume, train
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import fastmcl
from fastmcl.config.data import DataSettings
from fastmcl.data.load import decode_in_memory, load_dataset, store_dataset
from fastmcl.tasks.real_data import load_real_data
from helpers.data_files import classes_of

CHW = torch.tensor(IMAGES).permute(0, 3, 1, 2)
PICTURES = [Image.fromarray(image[..., 0]) for image in IMAGES]
ONE_STEP = {"model.kind": "tutorial", "train.steps": 1}
FORMS = {
    "array": (IMAGES, False),
    "NHW array": (IMAGES[..., 0], False),
    "tensor in [0, 1]": (CHW / 255, False),
    "arrays and labels": ((IMAGES, LABELS), True),
    "pictures and labels": ((PICTURES, LABELS.tolist()), True),
    "TensorDataset in [-1, 1]": (TensorDataset(CHW / 127.5 - 1, torch.tensor(LABELS)), True),
    "rows as on Hugging Face": ([{"image": x, "label": int(y)} for x, y in zip(PICTURES, LABELS, strict=True)], True),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels_and_labels(form):
    data, has_labels = FORMS[form]
    samples = load_real_data(train(ONE_STEP, data).config)
    assert np.array_equal(samples.array, IMAGES)
    assert np.array_equal(samples.labels, LABELS) if has_labels else samples.labels is None


def test_images_of_several_sizes_come_with_labels():
    images = [image.resize((8 + index, 8)) for index, image in enumerate(PICTURES)]
    assert np.array_equal(load_real_data(train(ONE_STEP, (images, LABELS)).config).labels, LABELS)


def test_points_may_be_lists(monkeypatch):
    monkeypatch.setattr("fastmcl.training.previews.sample_grid", lambda *_: b"")
    points = [[float(index), -1.0] for index in range(24)]
    for data in (points, list(zip(points, LABELS, strict=True))):
        samples = load_real_data(train({"model.kind": "points", "train.steps": 1}, data).config)
        assert samples.array.tolist() == points
    assert np.array_equal(samples.labels, LABELS)


def test_a_stated_range_is_applied_once():
    run = train(ONE_STEP | {"data.range": [0, 200]}, torch.full((8, 1, 8, 8), 80.0))
    assert (load_real_data(run.config).array == 102).all()


def image_folder(mean):
    datasets, transforms = (pytest.importorskip(f"torchvision.{name}") for name in ("datasets", "transforms"))
    for index, (image, label) in enumerate(zip(PICTURES, LABELS, strict=True)):
        Path(f"folder/{label}").mkdir(parents=True, exist_ok=True)
        image.save(f"folder/{label}/{index}.png")
    steps = [transforms.RandomResizedCrop(8), transforms.ToTensor(), transforms.Normalize(mean, [0.5] * 3)]
    return datasets.ImageFolder("folder", transforms.Compose(steps))


def test_random_transforms_are_frozen_so_a_resume_knows_the_set():
    dataset = image_folder([0.5] * 3)
    run = train(ONE_STEP, dataset)
    torch.manual_seed(1)
    assert resume(run.path, 2, data=dataset).step == 2
    with pytest.raises(fastmcl.UserError, match="the data differs"):
        resume(run.path, 3, data=IMAGES)


def test_imagenets_normalisation_is_refused():
    with pytest.raises(fastmcl.UserError, match="Leave Normalize out"):
        train(ONE_STEP, image_folder([0.485, 0.456, 0.406]))


def test_a_set_that_left_the_cache_is_asked_for_again():
    run = train(ONE_STEP, IMAGES)
    shutil.rmtree(Path(run.config.data.path).parent)
    with pytest.raises(fastmcl.UserError, match="give `data=` again"):
        resume(run.path, 2)
    assert resume(run.path, 2, data=IMAGES).step == 2


@pytest.mark.filterwarnings("ignore:.*too few")
def test_a_run_is_scored_against_a_dataset_as_against_its_file():
    run = train(ONE_STEP)
    np.save("other.npy", 255 - IMAGES)
    own, file, given = (
        run.evaluate(data=data, features="pixels", count=20) for data in (None, "other.npy", TensorDataset(255 - CHW))
    )
    assert given == file and given["distance"] != own["distance"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DataLoader(CHW), "give its .dataset"),
        ({"train": CHW}, "give one of them"),
        ([], "is empty"),
        ((IMAGES, LABELS[:5]), "5 labels for 24 samples"),
        ([(image, 0, 0) for image in CHW], "have 3 parts"),
        (["a.png"], "is a str"),
        (IMAGES, "model.conditional needs labels"),
    ],
)
def test_what_is_not_a_set_is_explained(data, message):
    with pytest.raises(fastmcl.UserError, match=message):
        train({"model.conditional": True}, data)


class Named(TensorDataset):
    def __init__(self, classes):
        super().__init__(CHW[:4], torch.tensor([0, 1, 1, 1]))
        self.classes = classes


def stored(data, **settings):
    reading = {"size": 8, "channels": 1} | settings
    path, _ = store_dataset(data, DataSettings(**reading), False, "", lambda done, total: None)
    return load_dataset(DataSettings(size=8, channels=reading["channels"], cache="cache"), path)


def test_a_datasets_classes_are_its_names():
    joined = Subset(ConcatDataset([Named(["dog", "cat"]), Named(["ant", "dog"])]), [0, 1, 4, 5])
    assert classes_of(stored(joined)).tolist() == ["dog", "cat", "ant", "dog"]
    assert classes_of(stored(joined, legacy=True)).tolist() == [0, 1, 0, 1]
    assert classes_of(stored(Named(["dog", "cat"]))).tolist() == ["dog", "cat", "cat", "cat"]
    assert classes_of(stored(Subset(Named(["dog", "cat"]), [3, 0]))).tolist() == ["cat", "dog"]
    assert stored(Named(["0 - zero", "1 - one"])).class_names() == ("0", "1")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", [2, 6])
def test_a_pil_image_is_turned_as_its_file_is(suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    PICTURES[0].save(path := Path(f"a.{suffix}"), exif=exif)
    settings = DataSettings(size=8, channels=1)
    by_path = load_dataset(settings, path).array
    with Image.open(path) as image:
        assert np.array_equal(stored([image]).array, by_path)
        assert np.array_equal(decode_in_memory([image], settings, lambda done, total: None)[0], by_path)
    assert np.abs(by_path[0].astype(int) - IMAGES[0]).max() > 50


@pytest.mark.parametrize("size", [8, 6])
def test_a_tensor_gives_what_its_items_give_and_only_a_bad_image_is_skipped(size):
    images, settings = CHW / 300, DataSettings(size=size, channels=1)
    for lost in (0, 1):
        whole, items = (decode_in_memory(x, settings, lambda done, total: None) for x in (images, list(images)))
        assert np.array_equal(whole[0], items[0]) and len(whole[0]) == 24 - lost and len(whole[1]) == lost
        images[3, 0, 0, 0] = torch.nan


def test_a_set_from_python_is_found_in_a_cache_that_moved():
    run = train(ONE_STEP | {"data.cache": "here", "data.range": [0, 200]}, torch.full((8, 1, 8, 8), 80.0))
    Path("here").rename("there")
    assert fastmcl.train(resume=run.path, settings={"train.steps": 2, "data.cache": "there"}, display=False).step == 2
