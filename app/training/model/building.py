"""Building the model and its task from the config, before a strategy wraps them."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from app.config.building import build, build_callable
from app.core.distributed.base import Runtime
from app.core.distributed.meta_init import build_once_per_node
from app.core.nested import map_tensors
from app.core.optional_methods import optional_method
from app.core.seeding import derive, seed_all
from app.errors import Refusal
from app.runs.monitoring.trackers import Trackers
from app.training.data.data_loaders import DataLoaders
from app.training.data.scored_batches import batches_in
from app.training.model.layers import refuse_narrow_strided_convs
from app.training.model.modes import (
    enter_train_mode,
    in_eval_mode_on_purpose,
    note_dropout_left_off,
    note_frozen_norms,
)
from app.training.model.task_module import TaskModule
from app.training.progress import Requests, RunSetup


def build_module(
    loaders: DataLoaders, runtime: Runtime, folder: Path | None, trackers: Trackers | None
) -> tuple[TaskModule, dict[str, Any]]:
    """Return the model and its task as one module, and the values of its `from_data` arguments."""
    config, splits, device = loaders.config, loaders.splits, runtime.device
    seed_all(derive(config.seed, "task"), device)
    task = build_callable("task", config.task, "(model, batch) -> dict")
    arguments = splits.with_learned_sizes(config.model, task)

    def build_model() -> Any:
        # The seed is used as it is, so that torch.manual_seed(seed) in a script gives the same
        # weights.
        seed_all(config.seed, device)
        return build("model", arguments)

    model = build_once_per_node(build_model, runtime)
    if not isinstance(model, nn.Module):
        raise Refusal(f"the model config built a {type(model).__name__}. Build an nn.Module.")
    run = _run_setup(loaders, runtime, folder, trackers)
    if setup := optional_method(task, "setup"):
        setup(model, run)

    module = TaskModule(model, task)
    module.requests = run.requests
    module.kept_in_eval_mode = in_eval_mode_on_purpose(module)
    built_in_eval_mode = {n: each for n, each in module.named_modules() if not each.training}
    if getattr(task, "keeps_modes", False):
        module.kept_in_eval_mode = list(built_in_eval_mode.values())
    elif config.trains():
        note_frozen_norms(built_in_eval_mode, module.kept_in_eval_mode, runtime.notices)
        note_dropout_left_off(built_in_eval_mode, module.kept_in_eval_mode, runtime.notices)
    if any(map(nn.parameter.is_lazy, itertools.chain(module.parameters(), module.buffers()))):
        example = map_tensors(Tensor.cpu, splits.example())  # the model is still on the CPU
        seed_all(derive(config.seed, "lazy modules"), device)
        with torch.no_grad():
            module.eval().call_task(example)
    if config.trains() and not any(p.requires_grad for p in module.parameters()):
        raise Refusal("the model has no trainable parameters. Leave some unfrozen.")
    if config.channels_last and device.type == "cpu":
        refuse_narrow_strided_convs(model)
    enter_train_mode(module, module.kept_in_eval_mode)
    return module, {key: arguments[key] for key, v in config.model.items() if v == "from_data"}


def _run_setup(
    loaders: DataLoaders, runtime: Runtime, folder: Path | None, trackers: Trackers | None
) -> RunSetup:
    config, length = loaders.config, loaders.length(loaders.config.train)
    return RunSetup(
        config=config,
        total_steps=length.steps,
        epochs=length.epochs,
        steps_per_epoch=loaders.steps_per_epoch,
        data=loaders.splits.built,
        sets={split: loaders.dataset_names(split) for split in ("val", "test", "predict")},
        leave_out=loaders.splits.unscored.add,
        keep_batches_on_host=loaders.keep_batches_on_host,
        folder=folder,
        device=runtime.device,
        ranks=runtime.ranks,
        notices=runtime.notices,
        # This is the data's seed, so a module that splits its own data gets the run's split.
        reseed=partial(seed_all, derive(config.seed, "data"), runtime.device),
        runtime=runtime,
        requests=Requests(),
        batches_in=partial(batches_in, loaders),
        trackers=trackers,
    )
