import tomllib
from pathlib import Path

import pytest

from fastmcl.cli.presets import BY_JOB
from fastmcl.config.load import presets, read_settings, to_toml
from fastmcl.config.resolve import build_config, load_config
from fastmcl.config.schema import flatten
from helpers.commands import TINY, settings

MINE = 'base = "ring"\n\n# Größer\n[model]\nheads = 5\n'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rnig"], "no preset is called 'rnig'; the nearest is 'ring'"),
        (["MNIST"], "the nearest is 'mnist'"),
        (["absent.toml"], "cannot read absent.toml: No such file"),
        (["ring", "--set", "model.haeds=3"], "there is no setting 'model.haeds'; the nearest is 'model.heads'"),
        (["ring", "--set", "train.lr=3"], "the nearest is 'optimizer.lr'"),
        (["ring", "--set", "model.heads"], "--set takes section.key=value"),
        (["ring", "--set", "model.heads=257"], "model.heads must be less than or equal to 256; got 257"),
        (["ring", "--set", "model.heads=true"], "model.heads must be a valid integer; got True"),
        (["ring", "--set", "loss.kind=wgan"], "loss.kind must be 'bce', 'lsgan' or 'hinge'; got 'wgan'"),
        (["ring", "--set", "loss.tau=nan"], "loss.tau must be a finite number"),
        (["ring", "--set", "loss.experts=9"], "loss.experts is 9"),
        (["ring", "--steps", "0"], "train.steps must be greater than or equal to 1"),
        (["ring", "--device", "tpu"], "the device must be auto, cpu, cuda, cuda:N or mps; got 'tpu'"),
        (["ring", "--device", "cuda:99"], "cuda:99 does not exist"),
        (["ring", "--device", "cpu", "--set", "engine.cuda_graph=true"], "engine.cuda_graph needs a CUDA device"),
        (["ring", "--nproc", "3"], "256 does not divide among 3 ranks"),
        (["ring", "--init-from", "absent"], "absent does not exist"),
        (["mnist", "--set", "data.size=30"], "data.size must be"),
        (["mnist", "--data", "absent"], "absent does not exist"),
        (["celeba"], "give --data PATH"),
        (["--resume", "absent"], "there is no run in absent"),
        ([], "give a preset or a TOML file"),
    ],
)
def test_a_mistake_is_named_before_any_work(fastmcl, arguments, message):
    result = fastmcl("train", *arguments, status=2)
    assert message in result.err and result.err.startswith("error: ") and result.err.count("\n") == 1
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("content", [MINE.replace("\n", "\r\n").encode(), MINE.encode("utf-8-sig"), MINE[:-1].encode()])
def test_a_file_as_editors_save_it_reads_like_a_clean_one(content):
    Path("mine.toml").write_bytes(content)
    assert load_config("mine.toml") == load_config("ring", {"model.heads": 5})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MINE.encode("utf-16"), "is not UTF-8"),
        (b"[model\n", "is not valid TOML"),
        (b"heads = 3", "the nearest is 'model.heads'"),
        (b"base = 'rnig'", "the nearest is 'ring'"),
        (b"#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(fastmcl, content, message):
    Path("mine.toml").write_bytes(content)
    assert message in fastmcl("train", "mine.toml", status=2).err


@pytest.mark.parametrize("name", presets())
def test_a_resolved_config_reads_back_the_same(name):
    config = load_config(name, {"data.path": 'odd "name"\\ é\t\x7f'})
    assert build_config(flatten(tomllib.loads(to_toml(config)))) == config


@pytest.mark.parametrize(("name", "images", "epochs"), [("mnist", 60000, 40), ("fashion-mnist", 60000, 50),
                                                        ("cifar10", 50000, 150), ("celeba", 202599, 30)])  # fmt: skip
def test_the_presets_have_the_papers_settings(name, images, epochs):
    config = load_config(f"paper-{name}")
    assert (config.loss.beta_g, config.loss.beta_load, config.train.ema) == (0, 0, 0)
    assert (config.train.batch, config.train.latent_batch) == (64, 128)
    assert (config.optimizer.lr, config.optimizer.beta1, config.optimizer.beta2) == (2e-4, 0.5, 0.999)
    assert config.train.steps == config.schedule.steps == pytest.approx(images * epochs / 64, abs=1)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("stylegan2.freeze_d=1", "stylegan2.freeze_d needs model.kind to be stylegan2"),
        ("gman.softness=0", "gman.softness belongs to the task gman"),
        ("text.kl=1", "text.kl belongs to the task text"),
        ("translation.crop=0.5", "translation.crop belongs to the task translation"),
    ],
)
def test_a_setting_of_another_family_or_task_is_refused(fastmcl, setting, message):
    assert message in fastmcl("train", "ring", "--set", setting, "--dry-run", status=2).err


def test_a_dry_run_prints_a_usable_config_and_writes_nothing(fastmcl):
    out = fastmcl("train", "ring", "--dry-run", "--seed", 7, "--set", "loss.kind=hinge").out
    assert list(Path().iterdir()) == []
    assert build_config(flatten(tomllib.loads(out))) == load_config("ring", {"train.seed": 7, "loss.kind": "hinge"})


def test_presets_lists_and_prints(fastmcl):
    listing = fastmcl("presets").out
    listed = [name for names in BY_JOB.values() for name in names]
    assert sorted(listed) == sorted(presets()) and all(name in listing for name in listed) and listed[0] == "quick"
    assert fastmcl("presets", "ring").out == presets()["ring"]


@pytest.mark.parametrize(
    ("changes", "rate"),
    [
        ({"model.width": 16}, 0.005),
        ({}, 0.0025),
        ({"optimizer.orthogonalise": "none"}, 0.0015),
        ({"model.width": 16, "data.size": 128}, 0.0025),
        ({"model.width": 16, "data.size": 16}, 0.005),
        ({"model.width": 16, "optimizer.lr": 2e-4}, 2e-4),
    ],
)
def test_the_quick_rate_falls_as_the_network_grows(changes, rate):
    assert load_config("mnist", changes).optimizer.lr == rate


@pytest.mark.parametrize(("kind", "tau"), [("bce", 1.0), ("hinge", 0.3), ("lsgan", 0.1)])
def test_the_quick_temperature_suits_the_kind_of_loss(kind, tau):
    assert load_config("cifar10", {"loss.kind": kind}).loss.tau == tau


@pytest.mark.parametrize(
    ("changes", "experts"),
    [
        ({}, 3),
        ({"model.heads": 1}, 1),
        ({"model.heads": 6}, 2),
        ({"model.heads": 64}, 3),
        ({"train.recipe": "gman"}, 1),
        ({"train.assign_by_label": True}, 1),
    ],
)
def test_the_derived_experts_suit_the_heads(changes, experts):
    assert load_config("fashion-mnist", changes).loss.experts == experts


@pytest.mark.parametrize(("ranks", "batch"), [(1, 32), (2, 64), (8, 64), (64, 64)])
def test_the_quick_batch_divides_among_the_ranks(ranks, batch):
    train = build_config(read_settings("celeba"), ranks).train
    assert train.batch == train.latent_batch == batch


@pytest.mark.parametrize(
    ("preset", "set_size", "expected"),
    [
        ("mnist", 10_000, ("hidden", 0.0025, 0.5)),
        ("cifar10", 10_000, ("all", 0.0025, 0.0)),
        ("cifar10", 9_999, ("none", 0.0015, 0.5)),
        ("fashion-mnist", 60_000, ("none", 0.0015, 0.3)),
    ],
)
def test_the_quick_optimizer_suits_the_set(preset, set_size, expected):
    optimizer = build_config(read_settings(preset), dataset_size=set_size).optimizer
    assert (optimizer.orthogonalise, optimizer.lr, optimizer.beta1) == expected


@pytest.mark.parametrize(("own", "layers"), [({}, "none"), ({"optimizer.orthogonalise": "all"}, "all")])
def test_a_small_set_is_orthogonalised_only_on_request_and_resumes_so(fastmcl, data_for, own, layers):
    command = ["train", "cifar10", *data_for("cifar10"), *settings(TINY | own), "--resume", "run"]
    assert ("not orthogonalised" in fastmcl(*command, "--steps", 1).out) == (layers == "none")
    saved = load_config("run/config.toml").optimizer
    assert saved == load_config("cifar10", TINY | {"optimizer.orthogonalise": layers}).optimizer
    assert "resuming from step 1" in fastmcl(*command, "--steps", 2).out
    assert load_config("run/config.toml").optimizer == saved


@pytest.mark.parametrize("preset", ["cifar10", "fashion-mnist"])
def test_a_saved_dry_run_derives_what_its_preset_would_for_any_set(fastmcl, preset):
    Path("saved.toml").write_text(fastmcl("train", preset, "--dry-run").out)
    for size in (50, 50_000):
        assert build_config(read_settings("saved.toml"), dataset_size=size) == build_config(
            read_settings(preset), dataset_size=size
        )
