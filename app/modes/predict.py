"""mode=predict writes a stored run's prediction for each sample to predictions.parquet."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from app import terminal
from app.assembly import open_data, open_stored_model
from app.config.job import Job
from app.core.distributed.base import Runtime
from app.core.distributed.ranks import Ranks
from app.core.loading.batches import MicroBatch
from app.core.optional_methods import optional_method, takes_progress
from app.core.system.memory import catch_out_of_memory
from app.errors import Refusal
from app.launch.hangs.watchdog import watched
from app.launch.starting import launch
from app.launch.stopping import Stop, raise_if_stopped
from app.runs.folder import RunFolder
from app.runs.monitoring.gauges import MemoryGauge
from app.runs.predictions import Columns, write_predictions
from app.runs.results import begin_run, update_result
from app.runs.resume_paths import run_holding
from app.training.data.data_loaders import DataLoaders
from app.training.data.scored_batches import predicted_batches
from app.training.evaluation import scoring
from app.training.model.wrapped import WrappedModel
from app.training.split_outputs import copy_rows_to_cpu


def run(job: Job, ranks: Ranks, stop: Stop) -> dict[str, Any]:
    return launch(partial(_predict, job), job, stop)


def _predict(job: Job, runtime: Runtime, stop: Stop) -> dict[str, Any]:
    with open_data(job, runtime, stop) as loaders:
        key = _choose_split(loaders)
        _check_classes(job, loaders)
        model, step = open_stored_model(job, loaders, runtime)
        if optional_method(model.module.task, "predict") is None:
            raise Refusal(
                "the task has no predict(model, batch). Make the task a class with that method, "
                "which returns a dict of columns with a row for each sample."
            )
        runtime.notices.add(f"predicting the {loaders.splits.sizes[key]:,} samples of data.{key}")
        memory, path = MemoryGauge(runtime), job.folder / "predictions.parquet"
        begin_run(job, runtime, loaders.config, loaders.splits.origin)
        with watched(job, runtime.ranks), scoring(model, loaders, "predict", step):
            parts = _gathered_predictions(model, loaders, key, stop)
            if runtime.ranks.is_main:
                path.unlink(missing_ok=True)  # or an old file could pass for this attempt's
                write_predictions(path, parts)
                terminal.say(f"Predictions: {terminal.short_path(path)}")
            else:
                # The generator does the predicting, so every rank must run through it.
                for _ in parts:
                    pass
        return update_result(
            job,
            runtime,
            status="finished",
            step=step,
            weights_sha256=model.save_weights(None),
            predictions=loaders.splits.sizes[key],
            memory=memory.read(),
        )


def _choose_split(loaders: DataLoaders) -> str:
    """Return the key of the dataset to predict: `predict` if the data has it, or else `test`."""
    for split in ("predict", "test"):
        keys = [key for key in loaders.by_split if key.partition("/")[0] == split]
        if len(keys) > 1:
            raise Refusal(f"data.{split} has several sets. Give the data one `predict` dataset.")
        if keys:
            return keys[0]
    fix = "Give it one of them"
    if hasattr(loaders.splits.built, "loader_settings"):
        fix = "Give the data module a predict_dataloader"
    elif "predict" in loaders.config.data:
        fix = "Set data.predict"
    raise Refusal(f"the data has neither `predict` nor `test` to predict. {fix}.")


def _check_classes(job: Job, loaders: DataLoaders) -> None:
    """Refuse data whose classes are numbered differently than they were in training.

    A dataset turns predicted class numbers into names, which would then be wrong.
    """
    if not job.config.resume:
        return
    trained = RunFolder(run_holding(Path(job.config.resume).expanduser())).result().get("classes")
    now = loaders.splits.class_names()
    for number, (old, new) in enumerate(zip(trained or [], now or [], strict=False)):
        if old != new:
            raise Refusal(
                f"class {number} was '{old}' in training, and is '{new}' in the data now. Use "
                "training data with the classes of that run."
            )


def _gathered_predictions(
    model: WrappedModel, loaders: DataLoaders, key: str, stop: Stop
) -> Iterator[Columns]:
    """Predict each micro-batch, and yield the columns of all ranks in the order of the samples."""
    ranks, dataset = model.runtime.ranks, loaders.splits.readers[key].dataset
    describe = optional_method(dataset, "describe")
    for batch in predicted_batches(loaders, key):
        raise_if_stopped(stop, ranks)
        own = []
        for micro_batch, inputs in batch:
            model.buffers.roll_back()
            with catch_out_of_memory("eval_batch_size", batch.largest_micro_batch):
                returned = model.call(micro_batch.seed, _call_task, model, micro_batch, inputs)
            model.runtime.synchronize()
            if not micro_batch.is_padding:
                indices = torch.from_numpy(micro_batch.samples.indices)
                columns = _checked_columns(returned, len(indices), "the task's predict")
                if describe:
                    described = describe(indices, columns)
                    columns |= _checked_columns(described, len(indices), "describe")
                columns = {"index": indices} | columns
                own.append({name: _without_tensors(column) for name, column in columns.items()})
        # The ranks hold consecutive micro-batches, so rank order is sample order.
        for of_rank in ranks.all_gather(own):
            yield from of_rank


def _call_task(model: WrappedModel, micro_batch: MicroBatch, inputs: Any) -> Any:
    module = model.module
    predict: Any = optional_method(module.task, "predict")
    progress = [module.progress_of(micro_batch)] if takes_progress(predict, after=2) else []
    return predict(module.model, inputs, *progress)


def _checked_columns(returned: Any, count: int, source: str) -> dict[str, Any]:
    """Check that `source` returned columns of `count` rows, and move their tensors to the CPU."""
    # Only `describe` may return "index": a subset gives the indices within its whole dataset.
    if not isinstance(returned, Mapping) or ("index" in returned and source != "describe"):
        raise Refusal(f"{source} must return a dict of columns, none of which is called 'index'.")
    for name, column in returned.items():
        has_rows = hasattr(column, "__len__") and getattr(column, "ndim", 1) > 0
        if not has_rows or isinstance(column, str | Mapping) or len(column) != count:
            found = f"{len(column)} rows" if has_rows else "no rows"
            raise Refusal(
                f"{source} gave {found} of `{name}` for {count} samples. Give a tensor or a list "
                "with a row for each sample."
            )
    tensors = copy_rows_to_cpu({name: t for name, t in returned.items() if isinstance(t, Tensor)})
    return {str(name): column for name, column in (dict(returned) | tensors).items()}


def _without_tensors(column: Any) -> Any:
    """Turn a tensor column into a NumPy array, and rows that are tensors into lists."""
    if isinstance(column, Tensor):
        return column.detach().numpy()
    if isinstance(column, list | tuple):
        return [row.tolist() if isinstance(row, Tensor) else row for row in column]
    return column
