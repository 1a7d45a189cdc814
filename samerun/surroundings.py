"""Restores the global state that a run changes in the caller's process."""

import copy
import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from functools import partial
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
    """Give the block a clean Hydra and torch's defaults, and restore the caller's state after it.

    That covers `sys.argv`, `sys.path`, environment variables, the working directory, warning
    filters and random generators. The run itself restores signal handlers, threads and torch's
    flags. More clean-up can be added to the `ExitStack` that is yielded.

    Example:
        with leaving_no_trace():
            os.chdir("..")  # undone when the block ends
    """
    with ExitStack() as undo:
        set_for_now = partial(set_until_undone, undo=undo)
        set_for_now(sys, "argv", ["samerun"])
        set_for_now(sys, "path", list(sys.path))
        undo.callback(_set_environment, dict(os.environ))
        undo.enter_context(chdir("."))
        undo.enter_context(warnings.catch_warnings())

        # The caller may be a Hydra application itself, and Hydra keeps its state in singletons.
        # Their attributes are set directly, since Hydra has no method that unsets its config or
        # removes a stored one. `Singleton.set_state` would leave the caller with deep copies, and
        # discover all plugins again.
        set_for_now(GlobalHydra.instance(), "hydra", None)
        set_for_now(HydraConfig.instance(), "cfg", None)
        set_for_now(JobRuntime.instance(), "conf", copy.deepcopy(JobRuntime.instance().conf))
        set_for_now(ConfigStore.instance(), "repo", _copy_groups(ConfigStore.instance().repo))
        # `app.config.user_configs` replaces this private method, and says why it has to.
        set_for_now(ConfigSource, "_get_header_dict", vars(ConfigSource)["_get_header_dict"])

        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(list(gpus)))
        if gpus:
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())

        # Start with the grad mode and dtype of a new process, whatever the caller has set.
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield undo


def set_until_undone(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    """Set an attribute until `undo` is closed, which restores its old value or removes it."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _copy_groups(groups: dict[str, Any]) -> dict[str, Any]:
    """Copy the nested groups of Hydra's `ConfigStore`, without copying the configs in them."""
    return {
        name: _copy_groups(part) if type(part) is dict else part for name, part in groups.items()
    }
