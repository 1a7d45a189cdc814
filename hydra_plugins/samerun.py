"""samerun's sweepers and launchers, which only forward to app/sweeps/.

They are here because Hydra accepts plugins only from the `hydra_plugins` namespace. Every Hydra
program in the environment imports this module, so `app` is imported only on use.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra_plugins.hydra_submitit_launcher import submitit_launcher
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf

Jobs = Sequence[Sequence[str]]  # the overrides of each job


class Grid(Sweeper):
    """Runs every combination of the swept values."""

    def __init__(self, params: dict[str, str] | None = None, zip: Any = None) -> None:
        self.params, self.zip = params or {}, zip

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.task_function, self.config = hydra_context, task_function, config
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context, task_function, config
        )

    def sweep(self, arguments: list[str]) -> None:
        from app.sweeps.grid import sweep

        sweep(self, arguments)


class Halving(Grid):
    """Runs a grid by successive halving: at each rung, only the best third goes on."""

    def __init__(
        self,
        params: dict[str, str] | None = None,
        rungs: Any = None,
        over: Any = "seed",
        zip: Any = None,
    ) -> None:
        super().__init__(params, zip)
        self.rungs, self.over = rungs, over

    def sweep(self, arguments: list[str]) -> None:
        from app.sweeps.halving import sweep

        sweep(self, arguments)


class _OwnLauncher(Launcher):
    """samerun's sweepers call a launcher's `open`. Other sweepers call `launch`."""

    wait = True

    def launch(self, job_overrides: Jobs, initial_job_idx: int) -> list[JobReturn]:
        from app.errors import Refusal
        from app.sweeps.planning import job_return, run_all

        if not self.wait:
            raise Refusal(
                "this sweeper needs its jobs' results as it goes, so it cannot run with "
                "hydra.launcher.wait=false. Leave that out, or use hydra/sweeper=grid or halving."
            )
        return [job_return(entry) for entry in run_all(self, job_overrides, initial_job_idx)]


class Local(_OwnLauncher):
    """Runs jobs on this machine, `parallel` of them at a time."""

    def __init__(self, parallel: Any = 1) -> None:
        self.parallel = parallel

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.task_function, self.config = hydra_context, task_function, config

    def open(self, jobs: Jobs, first: int, steering: Any = None) -> AbstractContextManager[Any]:
        from app.sweeps.local import open_sweep

        return open_sweep(self, jobs, first)


class Slurm(_OwnLauncher, submitit_launcher.SlurmLauncher):
    """Submits jobs to SLURM as job arrays, and waits for them unless `wait` is false.

    It takes the settings of Hydra's submitit launcher, but replaces its `launch`.
    """

    def __init__(self, wait: bool = True, follow_up: Any = None, **params: Any) -> None:
        super().__init__(**params)
        self.wait, self.follow_up = wait, follow_up

    def open(self, jobs: Jobs, first: int, steering: Any = None) -> AbstractContextManager[Any]:
        from app.sweeps.planning import compose_all
        from app.sweeps.slurm import open_sweep

        return open_sweep(self, compose_all(self, jobs, first), steering)


@dataclass
class SlurmSettings(SlurmQueueConf):  # type: ignore[misc]
    """The keys of Hydra's submitit launcher, and samerun's own. conf/ says what these mean."""

    wait: bool = True
    follow_up: Any = None


ConfigStore.instance().store("_samerun_slurm", SlurmSettings, group="hydra/launcher")
