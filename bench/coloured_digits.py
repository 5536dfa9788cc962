"""Colour MNIST's digits and caption them by rule ("a red seven"): a small dataset for text to image.

python bench/coloured_digits.py MNIST_PATH OUT_FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from fastmcl.bench.reproduce.judges import COLOURS
from fastmcl.config.data import DataSettings
from fastmcl.data.load import load_dataset

COUNT = 12_000
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def main(mnist: Path, out: Path) -> None:
    digits = load_dataset(DataSettings(size=32, channels=1), mnist)
    if (labels := digits.labels) is None:
        sys.exit(f"{mnist} has no labels")
    out.mkdir(parents=True)
    colours = np.random.default_rng(0).choice(list(COLOURS), COUNT)
    with (out / "metadata.jsonl").open("w") as metadata:
        for index, (image, label, colour) in enumerate(zip(digits.array, labels, colours, strict=False)):
            name = f"{label}/{colour}-{index}.png"
            (out / str(label)).mkdir(exist_ok=True)
            Image.fromarray(image * np.array(COLOURS[colour], np.uint8)).save(out / name)
            print(json.dumps({"file_name": name, "text": f"a {colour} {DIGITS[label]}"}), file=metadata)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
