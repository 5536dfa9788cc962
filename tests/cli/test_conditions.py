import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastmcl import load_generator
from fastmcl.config.data import DataSettings
from fastmcl.data import sentences
from fastmcl.data.load import load_dataset
from fastmcl.data.normalise import to_network, to_stored
from fastmcl.errors import UserError
from fastmcl.tasks.penalties import mode_seeking_penalty
from helpers.commands import blobs, settings, small_settings
from helpers.engines import tiny_engine

CAPTIONS = {"a.png": ["one, two", "größe"], "sub/é.png": ['say "hi"']}
CSV = 'file_name,text\na.png,"one, two"\nsub/é.png,"say ""hi"""\na.png,größe\n'
JSONL = "".join(json.dumps({"file_name": name, "text": texts}) + "\n" for name, texts in CAPTIONS.items())


@pytest.fixture
def train(fastmcl, data_for, hashed_words):
    def run(preset):
        changes = settings(small_settings(preset) | {"data.channels": 1, "optimizer.lr": 0.02})
        fastmcl("train", preset, *data_for(preset), *changes, "--steps", 10, "--out", "run", "--device", "cpu")

    return run


def expected_samples(conditions, **attributes):
    generator = load_generator("run")
    vars(generator).update(attributes)
    noise = np.random.default_rng(0).standard_normal((len(conditions), generator.latent), np.float32)
    return to_stored(generator(torch.tensor(noise), to_network(torch.tensor(conditions)))).numpy().astype(int)


def test_classes_by_sub_folder_name(fastmcl, train):
    train("mnist-conditional")
    fastmcl("sample", "run", "--class", "west", "--class", "east", "--count", 2, "--out", "a.npy")
    assert np.abs(np.load("a.npy") - expected_samples(np.array([3, 3, 0, 0]))).max() <= 1
    assert np.abs(np.load("a.npy") - expected_samples(np.array([0, 0, 3, 3]))).max() > 1
    assert (
        "the nearest of its 4 is 'west'" in fastmcl("sample", "run", "--class", "wset", "--out", "b.npy", status=2).err
    )
    for option in (["--text", "a"], ["--input", "."], ["--reverse"], ["--truncation", 0.5]):
        assert "needs a" in fastmcl("sample", "run", *option, "--out", "b.npy", status=2).err


def test_translation_in_both_directions(fastmcl, train):
    train("translation")
    image = blobs(1, 32)[0]
    Image.fromarray(image[0, ..., 0]).save("mine.png")
    for flags in ([], ["--reverse"]):
        fastmcl("sample", "run", "--input", "mine.png", "--count", 3, "--out", "a.npy", *flags)
        for reverse in (False, True):
            error = np.abs(np.load("a.npy") - expected_samples(image.repeat(3, 0), reverse=reverse)).max()
            assert (error <= 1) == (reverse == bool(flags))
    fastmcl("sample", "run", "--input", "mine.png", "--count", 2, "--out", "folder")
    assert sorted(path.name for path in Path("folder").iterdir()) == ["mine-0.png", "mine-1.png"]
    fastmcl("sample", "run", "--input", "mine.png", "--out", "a.png")
    sheet = np.asarray(Image.open("a.png"))
    assert sheet.shape == (32, 9 * 33 - 1) and np.array_equal(sheet[:, :32], image[0, ..., 0])
    for flags, count in (([], 28), (["--reverse"], 24)):
        assert f"real count: {count}" in fastmcl("eval", "run", "--features", "pixels", "--count", 40, *flags).out


def test_text(fastmcl, train):
    train("text-to-image")
    fastmcl("sample", "run", "--text", "never seen", "--count", 2, "--out", "a.npy")
    assert np.abs(np.load("a.npy") - expected_samples(sentences.embed(["never seen"] * 2, ""))).max() <= 1


def captioned(files):
    for (name, _), image in zip([*CAPTIONS.items(), ("[b]bare.png", [])], blobs(3)[0], strict=True):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(Path("set", name))
    for name, content in files.items():
        Path("set", name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(DataSettings(size=16, channels=1), "set", encoder="encoder")


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "one, two\ngröße\n", "sub/é.txt": 'say "hi"'},
        {"a.TXT": "\ufeffone,  two \r\n\r\ngro\u0308ße\r\n", "sub/e\u0301.txt": 'say "hi"\r', "[b]bare.txt": " \n"},
        {"metadata.csv": CSV},
        {"metadata.csv": 'text;file_name\none, two;a.png\ngröße;a.png\nsay "hi";sub/é.png'},
        {"metadata.csv": "\ufeff" + CSV.replace("\n", "\r\n").replace("sub/", ".\\sub\\") + ",\r\n[b]bare.png,\r\n"},
        {"metadata.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n")},
        {"metadata.csv": 'file_name,text\na.png,"[""one, two"", ""größe""]"\nsub/é.png,say "hi"'},
        {"metadata.csv": ",file_name,caption\n0,a.png,\"['one, two', 'größe']\"\n1,sub/é.png,say \"hi\""},
        {"metadata.csv": 'file_name,text,Text,\na.png,"one, two",größe,\nsub/é.png,say "hi"'},
        {"a.png.txt": "one, two\ngröße", "sub/é.png.txt": 'say "hi"', "metadata.csv": "file_name,label\na.png,1"},
        {"a.json": json.dumps({"caption": CAPTIONS["a.png"]}), "sub/é.json": json.dumps({"caption": 'say "hi"'})},
        {"a.txt": "one, two\ngröße", "sub/metadata.jsonl": json.dumps({"file_name": "é.png", "text": 'say "hi"'})},
    ],
    ids=[
        "txt",
        "txt from Windows and macOS",
        "csv",
        "semicolons",
        "csv from Excel",
        "jsonl",
        "a JSON list",
        "a list from pandas",
        "two columns",
        "named after the whole file",
        "json",
        "mixed",
    ],
)
def test_captions_in_every_form(files, hashed_words):
    samples = captioned(files)
    assert samples.names == list(CAPTIONS) and samples.report.warnings == ["skipped [b]bare.png: it has no caption"]
    assert np.array_equal(samples.array, blobs(2)[0]) and samples.columns["captions"].tolist() == [[0, 2], [2, 1]]
    assert np.array_equal(samples.conditions, sentences.embed([t for texts in CAPTIONS.values() for t in texts], ""))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no image in set has a caption"),
        ({"a.txt": "größe".encode("latin-1")}, "a.txt is not UTF-8"),
        ({"metadata.csv": "image,caption\na.png,b\n"}, "line 2 needs a file_name; it has image, caption"),
        ({"metadata.csv": "file_name,text,\na.png,a red, small bird\n"}, "line 2 has more fields than the header"),
        ({"metadata.csv": "file_name,text,caption\na.png,a,b\n"}, "choose one with data.caption_key"),
        ({"a.txt": "the only one"}, "at least 2 of the 3 images have no caption"),
        ({"metadata.jsonl": '{"file_name": "a.png"}'}, "needs the columns file_name and text, and has file_name"),
        ({"metadata.csv": "file_name,text\na.png,one, two\n"}, "line 2 has more fields than the header"),
        ({"metadata.jsonl": JSONL + "{\n"}, "line 3 is not JSON"),
        ({"metadata.jsonl": '{"file_name": "a.png", "text": 7}'}, "line 1 is not a string"),
    ],
)
def test_bad_captions_are_explained(files, message):
    with pytest.raises(UserError, match=message):
        captioned(files)


def test_captions_are_embedded_once(hashed_words, monkeypatch):
    first = captioned({"metadata.csv": CSV})
    monkeypatch.setattr(sentences, "embed", None)
    assert np.array_equal(captioned({}).conditions, first.conditions)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(UserError, match=r"extra \[text\]"):
        captioned({"metadata.csv": CSV})


def test_the_real_encoder_library_reads_a_local_model():
    transformers = pytest.importorskip("transformers")
    vocabulary = {
        word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "blue"])
    }
    transformers.BertTokenizer(vocabulary).save_pretrained("model")
    config = transformers.BertConfig(vocab_size=7, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.BertModel(config).save_pretrained("model")
    red, blue, again = sentences.embed(["red", "blue", "red"], "./model")
    assert np.allclose(red, again) and not np.allclose(red, blue) and np.linalg.norm(red) == pytest.approx(1)


def test_each_image_meets_all_of_its_own_captions_and_no_other():
    with tiny_engine({}, "text-to-image") as engine:
        gan = engine.recipe.phases[0].loss.__self__
        spans = engine.recipe.batches.draw(torch.tensor(0))[1]
        drawn = torch.stack(
            [torch.cdist(gan.draw_data(torch.tensor(0))[1], gan.embeddings).argmin(1) for _ in range(40)]
        )
    assert [set(rows) for rows in drawn.T.tolist()] == [
        set(range(first, first + count)) for first, count in spans.tolist()
    ]


def test_mode_seeking_follows_its_formula_on_pairs_with_one_condition():
    images, noise = torch.tensor([[0.0], [1.0], [2.0], [5.0]]), torch.tensor([[0.0], [0.0], [1.0], [-2.0]])
    assert mode_seeking_penalty(images, noise).item() == pytest.approx(1 / (3 / 1.5 + 1e-5))
    for preset in ("mnist-conditional", "text-to-image"):
        with tiny_engine({}, preset) as engine:
            generator, seen = engine.recipe.networks["generator"], []
            first_layer = generator.class_codes if preset == "mnist-conditional" else generator.moments
            first_layer.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0]))
            engine.step()
        assert torch.equal(*seen[-1].chunk(2)) and not torch.equal(*seen[0].chunk(2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["translation", "--data", "."], "give --target PATH"),
        (["mnist", "--target", "."], "data.target needs a translation model"),
        (["mnist", "--set", "penalty.mode_seeking=1"], "needs a conditional run"),
        (["mnist", "--set", "penalty.path_length=2"], "penalty.path_length needs model.kind"),
        (["ring", "--set", "augment.probability=0.5"], "augmentation needs images"),
        (["mnist-conditional", *settings({"train.latent_batch": 7, "penalty.mode_seeking": 1})], "must be even; got 7"),
        (["text-to-image", "--set", "train.latent_batch=8"], "train.latent_batch must be train.batch"),
        (["mnist-conditional", "--data", "bare.npy"], "model.conditional needs labels"),
        (["text-to-image", "--data", "bare.npy"], "bare.npy has a caption. Captions come from"),
    ],
)
def test_mistakes(fastmcl, arguments, message):
    np.save("bare.npy", blobs(4)[0])
    assert message in fastmcl("train", *arguments, status=2).err
