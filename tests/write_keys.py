"""python -m tests.write_keys writes docs/reference/keys.md, from the schema and the comments in conf/."""

import json
import re

from app.config.kinds import kind_of
from app.config.schema import Config, config_to_dict, flatten
from tests.harness import ROOT

PAGE = ROOT / "docs/reference/keys.md"
INTRODUCTION = """\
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

`python -m tests.write_keys` writes this page from the schema.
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


def page():
    conf = ROOT / "conf"
    files = [*conf.glob("debug/*"), conf / "strategy/fsdp.yaml", conf / "dataloader/default.yaml"]
    meanings = {}
    for path in [*files, conf / "samerun.yaml"]:
        meanings |= comments_in(path)
    meanings |= MEANINGS
    lines = [INTRODUCTION, "| Key | Default | Kind | Means |", "| --- | --- | --- | --- |"]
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


if __name__ == "__main__":
    PAGE.write_text(page())
