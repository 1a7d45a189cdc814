"""The rules of the source tree."""

import ast
import re
from dataclasses import asdict

import yaml
from hydra.utils import get_class

from app.config.schema import Config, flatten
from app.launch.imports import ImportFirst
from tests.harness import ROOT

# A part may import only parts that come after it, and itself.
LAYERS = [
    "cli",
    "commands",
    "completion",
    "hydra_main",
    "resuming",
    "sweeps",
    "runner",
    "modes",
    "scripts",
    "assembly",
    "tuning",
    "diagnostics",
]
LAYERS += ["training", "adapters", "safeguards", "launch", "reports", "runs", "config", "terminal"]
LAYERS += ["core", "errors"]
BUILT_INS = {"tasks", "models", "data", "callbacks", "schedules", "parameter_groups"}
FORMER_NAMES = {"runtime", "records"}


def imports():
    for path in (ROOT / "app").rglob("*.py"):
        module = path.relative_to(ROOT / "app").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((module, [*node.module.split("."), a.name]) for a in node.names)


def test_imports_run_one_way():
    parts = {module[0] for module, _ in imports()}
    assert parts == {*LAYERS, *BUILT_INS, *FORMER_NAMES, "__main__"}
    for module, name in imports():
        if name[0] == "app" and module[0] in LAYERS:
            assert name[1] in LAYERS[LAYERS.index(module[0]) :], (module, name)


def test_the_engine_stands_alone():
    for module, name in imports():
        assert module[0] != "core" or name[0] not in ("hydra", "omegaconf", "rich"), (module, name)
    for path in (ROOT / "app/core").rglob("*.py"):
        assert set(re.findall(r"\bapp\.(\w+)", path.read_text())) <= {"core", "errors"}, path


def test_built_ins_know_no_more_of_a_run_than_a_users_code():
    for module, name in imports():
        if name[0] == "app" and module[0] in BUILT_INS:
            is_general = name[1] in ("errors", "terminal") or name[1:3] == ["core", "system"]
            assert is_general or name[1] in BUILT_INS, (module, name)


def test_only_the_fabric_runtime_imports_lightning():
    """The adapter uses whichever of its two packages the user's module is from."""
    importers = {module for module, name in imports() if name[0] == "lightning"}
    assert importers == {("core", "distributed", "fabric")}


def test_the_product_does_not_use_mock():
    for path in [*(ROOT / "app").rglob("*.py"), *(ROOT / "samerun").rglob("*.py")]:
        assert "unittest" not in path.read_text(), path


def test_the_loop_never_asks_for_its_strategy(project):
    """Watched in real runs, where the results, which record the strategy, do ask."""
    project.run(
        "-m experiment=noisy strategy=auto,ddp,fsdp data.train._target_=lab.asking_points "
        "train.epochs=1 train.ema=0.9"
    )
    askers = {note["module"] for note in project.notes("askers")}
    assert "app.runs.results" in askers
    in_the_loop = ("app.training", "app.safeguards", "app.core")
    assert not [
        name
        for name in askers
        if name.startswith(in_the_loop) and not name.startswith("app.core.distributed")
    ]
    for folder in ("training", "safeguards", "tuning", "adapters"):
        for path in (ROOT / "app" / folder).rglob("*.py"):
            assert not re.search(r"strategy\.name|placement\.strategy", path.read_text()), path
    for module, name in imports():
        if module[0] in ("training", "safeguards") or module[1:2] in [
            ("loading",),
            ("checkpoint",),
        ]:
            is_torchs_own = name[:2] == ["torch", "distributed"] or "parallel" in name
            assert not (is_torchs_own or {"fabric", "sharding", "exact"} & set(name)), (
                module,
                name,
            )


def test_the_former_names_that_configs_and_stored_code_use_still_import():
    from app.records.files import replacing
    from app.runtime.machine import file_in_memory, free_bytes

    assert {each.__module__ for each in (replacing, file_in_memory, free_bytes)} == {
        "app.core.system.files",
        "app.core.system.machine",
    }
    assert get_class("app.runtime.imports.ImportFirst") is ImportFirst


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
