"""Learns what a script gives to its `Session`, by running it up to that call in another process.

Those settings may decide the run's folder and its ranks, so they are needed before the job starts.
"""

import io
import multiprocessing
import os
import re
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from app.config.scripts import ScriptSettings
from app.core.system import signals
from app.errors import Failure, Refusal, describe, with_users_line
from app.launch.processes import exit_error, start_fork_server, start_process
from app.runs.provenance.code_copies import Source
from app.runs.provenance.stored_code import import_from
from app.scripts.running import ComposeJob, no_session, required_source, run_file

_LINES_SHOWN = 20


def ask_for_settings(
    script: str, flags: list[str], workdir: Path, code: Path | None, with_fabric: bool
) -> ScriptSettings:
    """Return the settings of a script with these flags. `code` is the stored copy in use, if any.

    `with_fabric` says that ranks will follow, which share the process's fork server.
    """
    source = required_source(script, workdir)
    calls = re.findall(rb"\bSession\(\s*(.)", source.content)
    if set(calls) == {b")"}:  # there are no arguments, so nothing need be run
        return ScriptSettings()
    start_fork_server(with_fabric)
    answers, writer = multiprocessing.Pipe(duplex=False)
    arguments = (source, flags, code, dict(os.environ), writer)
    process = start_process(_answer, arguments, source.original.name, spawns=False)
    writer.close()
    try:
        answer: ScriptSettings | Exception = answers.recv()
    except EOFError:
        raise exit_error(process) from None
    finally:
        process.kill()
        process.join()
        answers.close()
    if isinstance(answer, Exception):
        raise answer
    return answer


def _answer(
    source: Source,
    flags: list[str],
    code: Path | None,
    environment: dict[str, str],
    answers: Connection,
) -> None:
    """Run the script until it creates its `Session`, and send its settings or its error."""
    signals.exit_with_parent()
    os.environ.clear()
    os.environ.update(environment)
    import_from(code)

    def send_settings(compose: ComposeJob) -> NoReturn:
        job = compose()
        answers.send(ScriptSettings.of(job.config, str(job.folder) if job.is_named else None))
        os._exit(0)

    output = io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace")
    try:
        with redirect_stdout(output), redirect_stderr(output):  # the job will print it again
            run_file(source, flags, send_settings)
        raise no_session(source)
    except Refusal as error:
        answers.send(with_users_line(error))
    except Exception as error:
        output.seek(0)
        printed = output.readlines()[-_LINES_SHOWN:]
        answers.send(Failure("".join(printed) + describe(error)))
