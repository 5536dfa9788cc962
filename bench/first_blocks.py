"""Take `quick`'s backbones to a machine with no network, as only the blocks that it runs, in 16 bits.

    python bench/first_blocks.py save FOLDER             where the Hub can be reached
    python bench/first_blocks.py restore FOLDER CACHE    then set HF_HUB_CACHE=CACHE and HF_HUB_OFFLINE=1

The restored models' later blocks are random, so they serve as a critic and for nothing else.
"""

import argparse
from pathlib import Path

import timm
from safetensors.torch import load_file, save_file

from fastmcl.config.resolve import load_config
from fastmcl.models.backbone import Backbone

REVISION = "0" * 40


def save(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in (name.removeprefix("timm/") for name in load_config("quick").critic.backbones):
        used, whole = Backbone(name, (64, 64)).network.state_dict(), timm.create_model(name, pretrained=True)
        save_file({key: x.half() for key, x in whole.state_dict().items() if key in used}, folder / f"{name}.blocks")


def restore(folder: Path, cache: Path) -> None:
    for path in folder.glob("*.blocks"):
        network, entry = timm.create_model(path.stem), cache / f"models--timm--{path.stem}"
        network.load_state_dict(network.state_dict() | load_file(path))
        for part in ("refs", f"snapshots/{REVISION}"):
            (entry / part).mkdir(parents=True, exist_ok=True)
        (entry / "refs/main").write_text(REVISION)
        save_file(network.state_dict(), entry / "snapshots" / REVISION / "model.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("save", "restore"))
    parser.add_argument("folders", nargs="+", type=Path)
    options = parser.parse_args()
    save(*options.folders) if options.action == "save" else restore(*options.folders)
