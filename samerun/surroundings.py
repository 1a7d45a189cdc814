"""All that a run changes in its process, put back for the caller."""

import copy
import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from typing import Any

import numpy as np
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigSource


@contextmanager
def leaving_no_trace() -> Iterator[ExitStack]:
    """Signal handlers, threads and torch's switches are put back by the run itself."""
    with ExitStack() as undo:

        def lend(owner: Any, name: str, value: Any) -> None:
            set_until_undone(owner, name, value, undo)

        lend(sys, "argv", ["samerun"])
        lend(sys, "path", list(sys.path))
        undo.callback(_set_environment, dict(os.environ))
        undo.enter_context(chdir("."))
        undo.enter_context(warnings.catch_warnings())

        # The caller may be a Hydra application itself.
        lend(GlobalHydra.instance(), "hydra", None)
        lend(HydraConfig.instance(), "cfg", None)
        lend(JobRuntime.instance(), "conf", copy.deepcopy(JobRuntime.instance().conf))
        lend(ConfigStore.instance(), "repo", _copy_of(ConfigStore.instance().repo))
        lend(ConfigSource, "_get_header_dict", vars(ConfigSource)["_get_header_dict"])

        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(list(gpus)))
        if gpus:
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
        # As in a new process.
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield undo


def set_until_undone(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    """Set an attribute, which `undo` then puts back or removes."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _copy_of(groups: dict[str, Any]) -> dict[str, Any]:
    return {name: _copy_of(part) if type(part) is dict else part for name, part in groups.items()}
