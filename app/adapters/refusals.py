"""What a Lightning project cannot use under samerun. A run names all of it at once."""

from collections.abc import Iterator
from typing import Any

from app.adapters.overridden import is_overridden, package_of
from app.errors import OWN_LOOP, Refusal

# The hooks that samerun never calls, each with what the user can do instead.
_HOOKS = {
    "backward": "Edit the gradient in on_after_backward, or use manual optimization",
    # Lightning 2 refuses these too.
    "training_epoch_end": "Use on_train_epoch_end",
    "validation_epoch_end": "Use on_validation_epoch_end",
    "test_epoch_end": "Use on_test_epoch_end",
}
# Lightning's callbacks that steer the Trainer's loop or rebuild the model.
_CALLBACKS = {
    "BaseFinetuning": (
        "Build all parts trainable, and freeze them in on_train_epoch_start until they are needed, "
        f"or use {OWN_LOOP}"
    ),
    "BatchSizeFinder": "Set dataloader.micro_batch_size=auto",
    "GradientAccumulationScheduler": "Give one dataloader.batch_size for the whole run",
    "LearningRateFinder": "Sweep over the rate, with hydra/sweeper=halving",
    "ModelPruning": "Prune the weights that the run has stored",
    "SpikeDetection": "Set train.max_bad_steps",
    "StochasticWeightAveraging": "Use Lightning's WeightAveraging, or train.ema",
}


def refuse_unsupported(module: Any, callbacks: list[Any], run: Any) -> None:
    """Raise one refusal that lists all that the module and its callbacks cannot have."""
    problems = [
        f"{type(module).__name__}.{name} would never be called. {advice}."
        for name, advice in _HOOKS.items()
        if is_overridden(module, name)
    ]
    for name, advice in _CALLBACKS.items():
        kind = getattr(package_of(module).callbacks, name, ())
        if any(isinstance(callback, kind) for callback in callbacks):
            problems.append(f"{name} needs Lightning's Trainer. {advice}.")
    if not module.automatic_optimization and run.config.trains():
        problems += _problems_of_manual_optimization(run)
    problems += _problems_of_ready_batches(run)
    if len(problems) > 1:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise Refusal(f"{len(problems)} things cannot work:{listed}")
    if problems:
        raise Refusal(problems[0])


def _problems_of_manual_optimization(run: Any) -> Iterator[str]:
    config, start = run.config, "manual optimization"
    if config.exact:
        yield (
            f"{start} has one micro-batch per rank, so its result depends on the number of ranks. "
            "Run it without exact=true, and without portable=true, which implies that."
        )
    elif config.micro_batches(run.ranks.size) > run.ranks.size:
        yield f"{start} needs one micro-batch a rank. Leave out dataloader.micro_batch_size."
    if run.runtime.shards_weights:
        yield f"{start} updates the weights within a pass, which FSDP cannot. Use strategy=ddp."
    if config.train.clip_norm is not None:
        yield f"{start} does not use train.clip_norm. Call self.clip_gradients in the step."


def _problems_of_ready_batches(run: Any) -> Iterator[str]:
    sets, settings = getattr(run.data, "ready_sets", set[str]()), run.config.dataloader
    if "train" in sets and settings.batch_size != 1:
        yield (
            "train_dataloader gives ready batches, whose size samerun cannot change. Leave out "
            "dataloader.batch_size."
        )
    if sets - {"train"} and settings.eval_batch_size not in (None, 1):
        yield (
            "a loader gives ready batches, whose size samerun cannot change. Leave out "
            "dataloader.eval_batch_size."
        )
