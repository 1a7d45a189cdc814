"""Loading what `resume=` or `init=` names, for mode=eval and mode=predict."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from app.config.optimizers import optimizer_entries
from app.core.checkpoint import folders as checkpoint_folders
from app.core.checkpoint import weights
from app.core.checkpoint.initial import load_initial
from app.core.checkpoint.stored import Checkpoint
from app.core.distributed.base import Runtime
from app.errors import Refusal
from app.runs.folder import RunFolder
from app.runs.resume_paths import checkpoint_at
from app.training.data.data_loaders import DataLoaders
from app.training.model.wrapped import WrappedModel
from app.training.optim.updates import Optimizers


def load_stored(path: Path, model: WrappedModel, loaders: DataLoaders) -> int:
    """Load the weights at `path` into the model, and return the step that they are from.

    `path` is a weights file, a checkpoint or a run's folder. A folder stands for the last weights
    if the run has finished, and otherwise for its newest checkpoint.
    """
    config, parts, notices = loaders.config, model.stateful_parts(), model.runtime.notices
    verb = "scoring" if config.mode == "eval" else "predicting with"
    if RunFolder(path).result().get("status") == "finished" and RunFolder(path).weights.exists():
        path = RunFolder(path).weights
    if not path.is_file():
        found, damaged = checkpoint_at(path)
        notices.add(*damaged, f"{verb} {found}")
        checkpoint = Checkpoint(found, model.runtime)
        checkpoint.load(parts)
        # An optimizer from outside torch may be schedule-free. Its state is then needed to compute
        # the weights that are scored.
        if any(checkpoint.state_of(e.key("optimizer_own")) for e in optimizer_entries(config)):
            length = loaders.length(config.train)
            optimizers = Optimizers(config, length, model.module, model.runtime)
            if any(optimizer.is_schedule_free for optimizer in optimizers.all):
                checkpoint.load(optimizers.stateful_parts())
                model.optimizer_eval_mode = optimizers.eval_mode
        return int(checkpoint.state_of("standing")["step"])

    notices.add(f"{verb} {path}")
    if not config.resume:
        renamed = config.renamed_prefixes()
        load_initial(path, config.init_skip, model.module.model, model.runtime, renamed)
    else:
        parts["model"].load_state_dict(_read_weights(path, model.runtime))
    has_own_state = model.module.has_hooks or ("task" in parts and parts["task"].state_dict())
    if config.resume and (has_own_state or _has_carried_state(path.parent)):
        # A weights file holds the model alone.
        found, damaged = checkpoint_at(path.parent)
        notices.add(*damaged, f"the task's own state and the attributes come from {found}")
        checkpoint = Checkpoint(found, model.runtime)
        beside_weights = ("task", "carried", "attributes", "task_state")
        checkpoint.load({name: parts[name] for name in beside_weights if name in parts})
        if path.name == "best.pt":
            model.task_at_best.apply(checkpoint.state_of("task_at_best") or {})
    result = RunFolder(path.parent).result()
    of_file = (result.get("best") or {}) if path.name == "best.pt" else result
    return int(of_file.get("step", 0))


def _has_carried_state(run: Path) -> bool:
    """Tell whether the run's checkpoints hold attributes that change the loss."""
    for folder in checkpoint_folders.newest_first(RunFolder(run).checkpoints):
        with suppress(Refusal):  # if it is damaged, an older one can tell
            return "carried" in (Checkpoint(folder).state_of("carried") or {})
    return False


def _read_weights(path: Path, runtime: Runtime) -> dict[str, Any]:
    """Read a run's weights file. Only its checkpoints tell which extra state was on a GPU."""
    stored = weights.read(path)
    RunFolder(path.parent).check_weights(path)
    if runtime.device.type == "cuda" and any(map(weights.is_extra_state, stored)):
        with suppress(Refusal):  # the checkpoints may have been deleted
            checkpoint = Checkpoint(checkpoint_at(path.parent)[0], runtime)
            return checkpoint.on_saved_devices("model", stored)
    return stored
