"""python -m tests.write_reference writes the parts of docs/reference/ that follow from the code."""

import importlib
import inspect
import io
import json
import os
import re
import textwrap
from contextlib import redirect_stdout, suppress
from unittest import mock

import samerun
from app.config.kinds import kind_of
from app.config.schema import Config, config_to_dict, flatten
from tests.harness import ROOT

REFERENCE = ROOT / "docs/reference"
KEYS_INTRODUCTION = """\
# Keys

Change a key with `key=value`, as in `train.epochs=5`. Choose a group's option with `group=option`,
as in `strategy=ddp`. `python -m app --cfg job` prints the config that a command would run.

A key's **kind** says what it can change, and so whether it may differ when a run is
[continued](runs.md#stopping-and-continuing):

- **experiment**: what is learned. It must stay the same, except that a run may grow longer.
- **rounding**: the last digits. It may change, with a notice.
- **execution**: how it runs. It may change freely. With `exact=true`,
  `dataloader.micro_batch_size` belongs to the experiment instead, and so does
  `train.validate_every` under `ReduceLROnPlateau`.

`python -m tests.write_reference` writes this page from the schema.
"""
API_INTRODUCTION = """\
# Functions and classes

This page lists all that `import samerun` offers. [From Python](python.md) and
[Sessions](own-loop.md) explain how the parts work together. `python -m tests.write_reference`
writes the page from the docstrings.
"""
# What no comment in conf/ describes as a whole.
MEANINGS = {
    "strategy.name": "set by `strategy=`",
    "precision.name": "set by `precision=`",
    "cudnn.name": "set by `cudnn=`",
    "parameter_groups": "a `_target_` that gives the optimizer's groups: (model) -> groups",
}


def comments_in(path):
    """The comment beside each key, by its dotted name."""
    text = path.read_text()
    is_global = text.startswith("# @package _global_") or path.name == "samerun.yaml"
    top, found, sections = [] if is_global else [path.parent.name], {}, []
    for indent, key, comment in re.findall(r"^( *)(\w+):[^#\n]*(?:# (.*))?$", text, re.M):
        sections[len(indent) // 2 :] = [key]
        found[".".join(top + sections)] = comment
    return found


def keys_page():
    conf = ROOT / "conf"
    files = [*conf.glob("debug/*"), conf / "strategy/fsdp.yaml", conf / "dataloader/default.yaml"]
    meanings = {}
    for path in [*files, conf / "samerun.yaml"]:
        meanings |= comments_in(path)
    meanings |= MEANINGS
    lines = [KEYS_INTRODUCTION, "| Key | Default | Kind | Means |", "| --- | --- | --- | --- |"]
    for key, default in flatten(config_to_dict(Config(paths={"data": "data"}))).items():
        shown = default if isinstance(default, str) else json.dumps(default)
        lines.append(f"| `{key}` | `{shown}` | {kind_of(key).value} | {meanings[key]} |")

    lines += ["", "## Groups", ""]
    lines += ["Each option is a file in `conf/<group>/`, whose comments explain its own keys."]
    lines += ["`data.root` and `data.on_device` are of the execution kind.", ""]
    lines += ["| Group | Default | Kind | Options |", "| --- | --- | --- | --- |"]
    chosen = re.findall(r"^  - (\w+): ([\w-]+)$", (conf / "samerun.yaml").read_text(), re.M)
    for group, default in chosen:
        options = ", ".join(f"`{n}`" for n in sorted(p.stem for p in conf.glob(f"{group}/*.yaml")))
        kind = kind_of(group).value
        kind = "by key" if group in ("dataloader", "experiment", "debug") else kind
        lines.append(f"| `{group}` | `{default}` | {kind} | {options} |")
    return "\n".join(lines) + "\n"


def commands_page():
    """The page as it is, with each command's help brought up to date."""

    def help_of(found):
        with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
            importlib.import_module(f"app.commands.{found[1]}").main(["--help"])
        return f"```text\n{printed.getvalue()}```"

    with mock.patch.dict(os.environ, COLUMNS="100"):
        page = (REFERENCE / "commands.md").read_text()
        return re.sub(r"```text\nusage: python -m app (\w+).*?```", help_of, page, flags=re.S)


def entry(heading, name, member):
    text, _, example = inspect.getdoc(member).partition("Example:\n")
    lines = [f"{heading} `{name}`", ""]
    function = member.__init__ if member is samerun.Session else member
    if inspect.isfunction(function):
        parameters = inspect.signature(function).parameters.values()
        bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        signature = str(inspect.Signature(bare)).replace("'", '"')  # as ruff would format it
        lines += [f"```python\n{name}{signature}\n```", ""]
    lines += [text.strip(), ""]
    return [*lines, f"```python\n{textwrap.dedent(example)}\n```", ""] if example else lines


def api_page():
    from app.scripts.step import Step

    lines = [API_INTRODUCTION]
    names = ["run", "sweep", "load", "Run", "Session", "Step", "Refusal", "Failure"]
    assert set(names) >= set(samerun.__all__)
    for name in names:
        member = Step if name == "Step" else getattr(samerun, name)
        lines += entry("##", name if member is Step else f"samerun.{name}", member)
        for attribute, value in vars(member).items() if inspect.isclass(member) else ():
            if not attribute.startswith("_") and attribute != "log_mean":  # `session.log` calls it
                lines += entry("###", f"{name.lower()}.{attribute}", value)
    return "\n".join(lines)


PAGES = {"keys.md": keys_page, "commands.md": commands_page, "api.md": api_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (REFERENCE / name).write_text(page())
