"""portable=true: one hash on every processor, which CI checks on whichever it is given."""

import os
import shutil
import socket
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from app.launch.portable import VARIABLES
from tests.harness import LAB, finish, torchrun, write_files_of

pytestmark = pytest.mark.slow

# The first digits of each model's hash after 24 steps, with these versions. They have been seen on:
# - an AMD EPYC without AVX-512
# - qemu's Haswell, an Intel
VERSIONS = {"torch": "2.13.0+cpu", "numpy": "2.4.6", "pillow": "13.0.0"}
HASHES = {
    "mlp": "8acc3c5d457419b5",
    "cnn": "0392e3e5284c5e50",
    "lstm": "cb8516b1bcdbb631",
    "gpt": "3673693a18db2247",
}
SWEEP = f"-m experiment=portable model.kind={','.join(HASHES)}"
# A sweep would start each job in a new process, which qemu would not emulate.
IN_ONE_PROCESS = f"""
import samerun
for kind in {list(HASHES)}:
    overrides = "experiment=portable", f"model.kind={{kind}}", "train.stop_at=20"
    samerun.run(*overrides, name=f"moved/model.kind-{{kind}}", config_dir="{LAB}/conf")
"""


def hashes_of(project, sweep):
    return {kind: project.sha(f"{sweep}/model.kind-{kind}")[:16] for kind in HASHES}


@pytest.fixture(scope="module")
def native(shared):
    shared.warm = False
    shared.run(f"{SWEEP} name=native", env=VARIABLES)  # which lets its jobs share a fork server
    return hashes_of(shared, "native")


def test_the_hashes_of_other_processors(native):
    if {name: version(name) for name in VERSIONS} != VERSIONS:
        pytest.skip(f"the hashes are of {VERSIONS}")
    assert native == HASHES


def test_a_run_begins_on_another_vendors_processor_and_ends_on_three_ranks_here(shared, native):
    if not shutil.which("qemu-x86_64"):
        (pytest.fail if os.environ.get("SAMERUN_REQUIRE_QEMU") else pytest.skip)("needs qemu-user")
    is_intel = "GenuineIntel" in Path("/proc/cpuinfo").read_text()
    model, vendor = ("EPYC-Rome", "AMD") if is_intel else ("Haswell", "Intel")
    shared.write("emulated.py", IN_ONE_PROCESS)
    emulated = shared.start(
        "emulated.py", ["qemu-x86_64", "-cpu", model, sys.executable], VARIABLES
    )
    finish(emulated, timeout=1500)
    for note in shared.notes("processes")[-4:]:
        assert note["pid"] == emulated.pid and vendor in note["processor"]
    output = shared.run(f"{SWEEP} name=moved strategy=ddp devices=3", env=VARIABLES)
    assert output.count("continuing from checkpoint step-00000020") == 4
    assert hashes_of(shared, "moved") == native


def test_from_python_with_torch_loaded_it_starts_a_new_process(shared, native):
    shared.write(
        "loaded.py",
        f"""import torch, samerun
torch.ones(9, 9).mm(torch.ones(9, 9)).exp()
samerun.run("experiment=portable", name="loaded", config_dir="{LAB}/conf")
samerun.Session(portable=True)
""",
    )
    shared.refused("loaded.py", "before torch", "MKL_CBWR=COMPATIBLE", program=[sys.executable])
    assert shared.sha("loaded")[:16] == native["mlp"]


def test_ranks_that_torchrun_has_started(shared, native):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = torchrun("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    shared.run("-m experiment=portable name=started strategy=ddp", program=launcher)
    assert shared.sha("started/job")[:16] == native["mlp"]


@pytest.mark.parametrize("setting", ["compile=true", "precision=bf16-mixed"])
def test_kernels_that_follow_the_processor_are_refused(project, setting):
    project.refused(f"portable=true {setting}", setting)


def test_the_regression_test_that_the_guide_shows(project):
    if {name: version(name) for name in VERSIONS} != VERSIONS:
        pytest.skip(f"its hash is of {VERSIONS}")
    write_files_of("guide/differences.md", project)
    assert "1 passed" in project.run("test_training.py", program=[sys.executable, "-m", "pytest"])
