"""`python -m app` in a process that is forked with the libraries already imported.

Importing torch and Lightning is nine tenths of a short run. Tests of how a command starts, and
those that go through pip, torchrun or SLURM, use a new interpreter instead.
"""

import atexit
import functools
import gc
import itertools
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext
from multiprocessing import forkserver, util
from unittest import mock

_LIBRARIES = ["hydra.utils", "rich.progress", "torch._dynamo", "torch.utils.tensorboard"]
_LIBRARIES += ["torch.distributed.fsdp", "lightning.fabric"]
_SIGNALS = (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR2)


class WarmCommand:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, module, words, cwd, env, env_on_import):
        """torch reads `env_on_import` as it is imported, so each such dict has its own server."""
        server = _server(frozenset(env_on_import.items()))
        context = multiprocessing.get_context("forkserver")
        reader, writer = context.Pipe(duplex=False)
        self._process = context.Process(target=_command, args=(module, words, cwd, env, writer))
        with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill
        with reader, writer:
            self.stdout = os.fdopen(os.dup(reader.fileno()))
        self._output = []

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self):
        self.communicate()
        return self.returncode

    def communicate(self, timeout=None):
        reading = threading.Thread(target=self._output.extend, args=[self.stdout], daemon=True)
        reading.start()
        reading.join(timeout)
        if reading.is_alive():
            raise subprocess.TimeoutExpired("python -m app", timeout, "".join(self._output))
        self._process.join()
        return "".join(self._output), None


@functools.cache
def _server(variables):
    server = forkserver.ForkServer()
    server.set_forkserver_preload(_LIBRARIES)
    with mock.patch.dict(os.environ, variables, TORCH_CPP_LOG_LEVEL="ERROR"):
        server.ensure_running()
    return server


def composing_once(words):
    """Hydra composes the config once more to read `hydra.mode`, which is a third of a short run."""
    if any(word.startswith(("hydra.mode", "--config-name", "-cn")) for word in words):
        return nullcontext()
    return mock.patch("hydra._internal.hydra.Hydra.get_mode", return_value=None)


def _command(module, words, cwd, env, output):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env, PWD=str(cwd))
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    output.close()
    _reset_signals()
    sys.argv[1:] = words
    sys.path[:0] = [str(cwd), *env["PYTHONPATH"].split(os.pathsep)]
    sys.dont_write_bytecode = False
    util.spawnv_passfds = _fork_in_place_of_spawning
    gc.freeze()  # a collection would copy every page of the libraries
    try:
        with composing_once(words):
            runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()


def _fork_in_place_of_spawning(path, arguments, kept, spawn=util.spawnv_passfds):
    """A run's fork server, or a rank that it spawns on a GPU, would import the libraries anew."""
    program, *program_arguments = arguments[arguments.index("-c") + 1 :]
    if "resource_tracker" in program:
        return spawn(path, arguments, kept)
    if pid := os.fork():
        return pid
    try:
        bounds = [2, *sorted(kept), os.sysconf("SC_OPEN_MAX")]
        for low, high in itertools.pairwise(bounds):
            os.closerange(low + 1, high)
        _reset_signals()
        # The parent holds this lock during the fork, and a parallel job starts a server of its own.
        forkserver._forkserver._lock = threading.Lock()
        # A real one starts without samerun's modules and the user's.
        for name, module in list(sys.modules.items()):
            folder = os.path.dirname(vars(module).get("__file__") or "")  # noqa: PTH120
            if name.partition(".")[0] == "app" or folder.endswith((os.environ["PWD"], "tests/lab")):
                del sys.modules[name]
        sys.argv[:] = ["-c", *program_arguments]
        exec(program, {})
    finally:
        os._exit(0)


def _reset_signals():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
