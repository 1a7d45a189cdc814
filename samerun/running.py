"""Starts runs from the caller's process, through the same code as the command line."""

import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from app.errors import Interrupted, Refusal
from samerun.stored import Run

if TYPE_CHECKING:
    from app.config.command import Command
    from app.runner import Runner

Folder = str | os.PathLike[str]
AnyRunner = TypeVar("AnyRunner", bound="Runner")


def run(*overrides: str, config_dir: Folder | None = None, **keys: Any) -> Run:
    """Do what `python -m app OVERRIDES` does, and return the run.

    Each of `keys` is one more override. A dict with a `_target_` replaces that part of the config,
    and the target may be a class or a function. `config_dir` is a folder of your own configs, as
    for `--config-dir`.

    Ctrl-C saves the run, and then raises `KeyboardInterrupt`. Bad input raises `Refusal`, and a run
    that fails raises `Failure`.

    Example:
        run = samerun.run("train.epochs=2", optimizer={"lr": 0.01}, name="faster")
        print(run.result["metrics"]["val/loss"])
    """
    if {"-m", "--multirun"} & set(overrides):
        raise Refusal("samerun.run makes one run. For several, call samerun.sweep.")
    return _execute(list(overrides), config_dir, keys)[0]


def sweep(*overrides: str, config_dir: Folder | None = None, **keys: Any) -> list[Run]:
    """Do what `python -m app -m OVERRIDES` does, and return a run for each job, failed or not.

    Give the values to sweep as text, such as "seed=0,1". Each of `keys` is the same for all jobs.

    Example:
        runs = samerun.sweep("optimizer.lr=0.001,0.01", train={"epochs": 1}, name="rates")
        best = min(runs, key=lambda run: run.result["metrics"]["val/loss"])
    """
    return _execute(["-m", *overrides], config_dir, keys)


def _execute(words: list[str], config_dir: Folder | None, keys: dict[str, Any]) -> list[Run]:
    """Run a command, and return its runs."""
    # Imported here, so that `import samerun` and `load` need neither Hydra nor torch.
    from app.runner import Runner

    try:
        runner = compose_with(Runner, words, config_dir, keys)
    except Interrupted as stop:
        # The run is saved, and the caller's own handler now gets the signal.
        signal.raise_signal(stop.signal_number)
        raise KeyboardInterrupt from None
    if not runner.folders:
        raise Refusal("no run was made in this process. Leave out flags such as --cfg.")
    return [Run(folder) for folder in dict.fromkeys(runner.folders)]


def compose_with(
    make_runner: "Callable[[Command], AnyRunner]",
    words: list[str],
    config_dir: Folder | None,
    keys: dict[str, Any],
) -> AnyRunner:
    """Give a command's jobs to a new runner, restore the caller's process, and return it."""
    from hydra.core.plugins import Plugins

    from app.hydra_main import compose_and_run
    from app.launch.streams import surviving_closed_output
    from samerun.overrides import command_with
    from samerun.surroundings import leaving_no_trace

    for word in words:
        if not isinstance(word, str):
            raise Refusal(f"an override must be a string, such as 'seed=1', not {word!r}.")
    if config_dir is not None:
        words += ["--config-dir", os.fspath(config_dir)]
    # Without these, Hydra would replace the caller's logging handlers.
    words += ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    # Plugins register their configs once, on import. Within the block, that would be undone.
    Plugins.instance()
    with leaving_no_trace() as undo, surviving_closed_output():
        runner = make_runner(command_with(words, keys, undo))
        compose_and_run(runner)
        runner.report()
    return runner
