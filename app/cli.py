"""The entry point of both `python -m app` and the `samerun` command."""

import atexit
import gc
import importlib
import signal
import sys

from app import completion
from app.config.command import Command
from app.config.usage import usage
from app.hydra_main import compose_and_run
from app.launch.streams import surviving_closed_output
from app.runner import Runner, exit_with

# Each is a module of app/commands/, whose `main` takes the arguments and returns the exit status.
COMMANDS = ("status", "cancel", "export", "diff", "report")


@surviving_closed_output()
def main() -> None:
    """Run the command that the arguments name: one of `COMMANDS`, --help, or a run or sweep."""
    atexit.register(_skip_gc_at_exit)
    words = sys.argv[1:]
    try:
        if words and words[0] in COMMANDS:
            sys.exit(importlib.import_module(f"app.commands.{words[0]}").main(words[1:]))
        elif completion.is_query(words):
            completion.print_completions(words, COMMANDS)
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
