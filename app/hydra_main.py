"""Has Hydra compose the jobs of a command, and hands them to a runner."""

import os
import sys
import tempfile
from contextlib import ExitStack

import hydra
from hydra.core.config_store import ConfigStore

from app.config.command import BUILT_IN_CONF, Command, quoted
from app.config.folders import register_resolvers
from app.config.hydra_errors import CONFIG_ERRORS, as_refusal
from app.config.job import Job
from app.config.schema import Config
from app.config.user_configs import read_headers_leniently
from app.core.distributed.allocation import is_follower
from app.errors import refusing_unwritable
from app.resuming import with_stored_configs
from app.runner import Composer, JobFailed, Runner
from app.runs.provenance.stored_code import import_from
from app.runs.provenance.user_code import begin_command


def compose_and_run(runner: Runner) -> None:
    """Have Hydra compose the config of the runner's command, and give the runner each job."""
    command = runner.command
    ConfigStore.instance().store("schema", Config)
    register_resolvers()
    read_headers_leniently()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises an error instead of printing it
    overrides = with_stored_configs(command.overrides)
    begin_command()
    with ExitStack() as cleanup:
        cleanup.callback(import_from, None)
        if is_follower():
            # Hydra makes a folder in every process, but the ranks use rank 0's.
            unused = quoted(cleanup.enter_context(tempfile.TemporaryDirectory()))
            overrides += [f"hydra.run.dir={unused}", f"hydra.sweep.dir={unused}"]
        try:
            sys.argv[1:] = command.for_hydra(overrides)
            with refusing_unwritable():
                hydra.main(str(BUILT_IN_CONF), "samerun", version_base="1.3")(runner)()
        except CONFIG_ERRORS as error:
            raise as_refusal(error) from None
        except JobFailed as carrier:
            raise carrier.args[0] from carrier.args[0].__cause__


def job_of(words: list[str]) -> Job:
    """Return the job that a command of these words would run, without running it."""
    composer = Composer(Command.read(words))
    compose_and_run(composer)
    assert composer.composed_job is not None
    return composer.composed_job
