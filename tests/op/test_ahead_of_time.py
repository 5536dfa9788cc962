"""Real cubins, built with no GPU. They catch what the interpreter accepts and a card would not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "bench" / "kernel_resources.py"
SHARED_BYTES = 99 * 1024  # What a block gets on sm_86 and sm_89; sm_80 has 163 KiB and sm_90 has 227.


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("arch", ["80", "90"])
def test_every_kernel_builds_and_fits(arch, dtype):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output([sys.executable, SCRIPT, "--arch", arch, "--dtype", dtype], env=environment)
    builds = json.loads(output)["builds"]

    def launches(case):
        return {build["kernel"]: build for build in builds if build["case"] == case}

    assert (
        list(launches("smallest")) == list(launches("dcgan")) == ["project_kernel", "terms_kernel", "gradients_kernel"]
    )
    assert list(launches("largest")) == ["project_kernel", "terms_kernel", "finish_kernel", "gradients_kernel"]
    assert list(launches("maps")) == [*launches("largest"), "add_groups_kernel"]
    for name in ("project_kernel", "terms_kernel", "gradients_kernel"):
        assert launches("patches")[name]["programs"] >= 256
    for case in ("norm", "norm-narrow", "norm-smallest", "norm-largest"):
        assert list(launches(case)) == [f"norm_{part}_kernel" for part in ("moments", "forward", "sums", "backward")]
    for build in (*launches("norm").values(), *launches("norm-narrow").values(), launches("adam")["adam_kernel"]):
        assert build["programs"] >= 256 and build["spilled_bytes"] == 0, build
    filters = [build for build in builds if build["case"].startswith("filters")]
    assert len(filters) == 6 and all(build["programs"] >= 256 and not build["spilled_bytes"] for build in filters)
    for build in builds:
        assert build["shared_bytes"] <= SHARED_BYTES, build
        assert not build["tf32"] and not build["atomics"], build
        multiplies = build["kernel"] in ("project_kernel", "gradients_kernel") and build["case"] != "logits"
        multiplies |= build["kernel"] in ("double_kernel", "halve_kernel", "image_gradient_kernel")
        assert build["tensor_cores"] == (multiplies and dtype != "fp32"), build
