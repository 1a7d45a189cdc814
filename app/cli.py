"""The entry point of both `python -m app` and the `samerun` command."""

import atexit
import gc
import os
import signal
import sys
import tempfile
from contextlib import ExitStack

import hydra
from hydra.core.config_store import ConfigStore

from app.config.command import BUILT_IN_CONF, Command, quoted
from app.config.folders import register_resolvers
from app.config.hydra_errors import CONFIG_ERRORS, as_refusal
from app.config.schema import Config
from app.config.usage import usage
from app.config.user_configs import read_headers_leniently
from app.core.distributed.allocation import is_follower
from app.errors import refusing_unwritable
from app.launch.streams import surviving_closed_output
from app.resuming import with_stored_configs
from app.runner import JobFailed, Runner, exit_with
from app.runs.provenance.stored_code import import_from
from app.runs.provenance.user_code import begin_command


@surviving_closed_output()
def main() -> None:
    """Run the command that the arguments name: `diff`, `report`, --help, or a run or sweep."""
    atexit.register(_skip_gc_at_exit)
    words = sys.argv[1:]
    try:
        if words[:1] == ["diff"]:
            from app.reports.diff import diff

            sys.exit(diff(words[1:]))
        elif words[:1] == ["report"]:
            from app.reports.report import report_command

            report_command(words[1:])
        elif {"--help", "-h"} & set(words):
            print(usage(Command.read(words).config_dirs))
        else:
            runner = Runner(Command.read(words))
            compose_and_run(runner)
            runner.conclude_sweep()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        exit_with(error)


def _skip_gc_at_exit() -> None:
    """Skip the garbage collection at exit, which spends most of a second on torch's modules."""
    # Triton, which torch's CUDA builds import, would then print a page about leaked objects.
    if "triton" not in sys.modules:
        gc.freeze()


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
