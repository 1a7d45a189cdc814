"""The rules of the source tree."""

import ast
import re
from dataclasses import asdict

import yaml

from app.config.schema import Config, flatten
from tests import write_keys
from tests.harness import ROOT

# A part may import only parts that come after it, and itself.
LAYERS = ["cli", "resuming", "sweeps", "runner", "modes", "assembly", "autotune", "diagnostics"]
LAYERS += ["training", "loading", "checkpoints", "monitoring", "runtime", "reports", "records"]
LAYERS += ["config", "terminal", "errors"]
BUILT_INS = {"adapters", "tasks", "models", "data", "callbacks", "schedules", "parameter_groups"}


def imports():
    for path in (ROOT / "app").rglob("*.py"):
        module = path.relative_to(ROOT / "app").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((module, [*node.module.split("."), a.name]) for a in node.names)


def test_imports_run_one_way():
    assert {module[0] for module, _ in imports()} == {*LAYERS, *BUILT_INS, "__main__"}
    for module, name in imports():
        if name[0] == "app" and module[0] in LAYERS:
            assert name[1] in LAYERS[LAYERS.index(module[0]) :], (module, name)


def test_built_ins_use_the_users_door():
    for module, name in imports():
        # These know nothing of a run. They walk through tensors and objects, or ask the system.
        is_generic = name[2:3] in (["nested"], ["fingerprints"], ["inner_state"], ["machine"])
        if name[0] == "app" and module[0] in BUILT_INS and not is_generic:
            assert name[1] not in LAYERS[: LAYERS.index("records")], (module, name)


def test_only_the_fabric_runtime_and_the_adapter_import_lightning():
    assert {module for module, name in imports() if name[0] == "lightning"} == {
        ("runtime", "fabric"),
        ("adapters", "trainer"),
    }


def test_the_loop_never_asks_for_its_strategy(project):
    """Watched in real runs, where the results, which record the strategy, do ask."""
    project.run(
        "-m experiment=noisy strategy=auto,ddp,fsdp data.train._target_=lab.asking_points "
        "train.epochs=1 train.ema=0.9"
    )
    askers = {note["module"].removeprefix("app.").split(".")[0] for note in project.notes("askers")}
    assert "monitoring" in askers and not askers & {"training", "loading", "checkpoints"}
    for module, name in imports():
        if module[0] in ("training", "loading", "checkpoints"):
            assert not {"distributed", "parallel", "fabric", "sharding"} & set(name), (module, name)


def test_the_page_of_keys_is_up_to_date():
    assert write_keys.PAGE.read_text() == write_keys.page(), "run python -m tests.write_keys"


def test_every_key_in_conf_has_a_comment():
    for path in (ROOT / "conf").rglob("*.yaml"):
        for line in path.read_text().splitlines():
            assert not re.match(r" *\w+: [^#]+$", line), (path, line)


def test_the_schema_has_the_defaults_of_conf():
    """A stored run that lacks a key gets the schema's."""
    written = yaml.safe_load((ROOT / "conf/samerun.yaml").read_text())
    for group, option in [item for e in written["defaults"][3:7] for item in e.items()]:
        written[group] = written.get(group, {}) | yaml.safe_load(
            (ROOT / f"conf/{group}/{option}.yaml").read_text()
        )
    for own in ("defaults", "hydra", "paths"):
        del written[own]
    assert flatten(written).items() <= flatten(asdict(Config())).items()
