"""The text of --help. Reading it straight from conf/ is several times quicker than composing."""

from pathlib import Path

from app.config.command import BUILT_IN_CONF

_INTRODUCTION = """\
samerun: change how it runs, never what it learns.

Examples (`samerun` does the same as `python -m app`):
  python -m app                                       bundled digits, plain torch
  python -m app strategy=ddp precision=16-mixed       two processes, fp16
  python -m app experiment=fashion name=first         outputs/first; repeat it to continue
  python -m app resume=outputs/first strategy=fsdp    a new run from that one's checkpoint
  python -m app --config-dir my_conf model=mine       your own code
  python -m app script=train.py +args.lr=0.1          your own loop, with a samerun.Session
  python -m app -m seed=0,1,2 optimizer=adamw,sgd     a sweep, with a report
  python -m app -m hydra/launcher=slurm seed=0,1,2    the same on SLURM
  python -m app mode=eval resume=outputs/first        score its weights
  python -m app mode=verify                           is this experiment reproducible?
  python -m app mode=predict resume=outputs/first     write its predictions to a file
  python -m app mode=replay resume=outputs/first replay.step=120    examine one step
  python -m app mode=tune                             find faster settings, by timing them
  python -m app mode=profile                          where does a step's time go?
  python -m app status                                what is running, queued or has failed?
  python -m app cancel outputs/first                  save and stop a run or a sweep
  python -m app export outputs/first m.safetensors    write its weights for other tools
  python -m app report PATH...                        compare runs and sweeps
  python -m app report PATH --over data.fold          average over folds, instead of seeds
  python -m app diff RUN_A RUN_B [--explain]          why do two runs differ?
"""


def usage(config_dirs: list[Path]) -> str:
    """Return the help text: examples, the config groups with the user's options, and the keys."""
    groups: dict[str, set[str]] = {}
    for folder in [BUILT_IN_CONF, *config_dirs]:
        for option in [*folder.glob("*/*.yaml"), *folder.glob("hydra/launcher/*.yaml")]:
            groups.setdefault(option.parent.relative_to(folder).as_posix(), set()).add(option.stem)
    primary = (BUILT_IN_CONF / "samerun.yaml").read_text()
    # The keys stand between the defaults list and Hydra's own settings.
    keys = primary.partition("\n\n")[2].partition("\nhydra:")[0]
    loading = (BUILT_IN_CONF / "dataloader" / "default.yaml").read_text()
    lines = [
        _INTRODUCTION,
        "Groups (choose with group=option):",
        *(f"  {group}: {', '.join(sorted(groups[group]))}" for group in sorted(groups)),
        "\nKeys (change with key=value, such as train.epochs=5):",
        *(f"  {line}" for line in keys.splitlines() if line),
        *(f"    {line}" for line in loading.splitlines()),
        "\n--cfg job prints the whole config, and --hydra-help lists Hydra's own flags.",
    ]
    return "\n".join(lines)
