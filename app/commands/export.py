"""The `export` command, which writes a run's weights in a form that needs no samerun."""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app import terminal
from app.commands.arguments import Parser, run_at
from app.errors import Refusal, join_names, refusing_unwritable
from app.runs.attempt import is_locked
from app.runs.folder import RunFolder

if TYPE_CHECKING:
    from torch import nn

_DESCRIPTION = (
    "Write a run's weights for other tools. The name decides the form: .safetensors, .pt, "
    "Lightning's .ckpt, or else a folder for from_pretrained."
)
# A folder's name may have a dot, as in llama-3.1, but these endings ask for a file.
_OTHER_FILES = (".bin", ".h5", ".json", ".npz", ".onnx", ".pkl", ".safetensor", ".zip")
_WEIGHTS_IN_A_FOLDER = ("*.safetensors", "*model*.bin", "*.index.json", "adapter_config.json")


def main(arguments: list[str]) -> int:
    parser = Parser("export", _DESCRIPTION)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("file", type=Path, metavar="FILE", help="what to write")
    parser.add_argument("--best", action="store_true", help="the best weights, not the last")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    options = parser.parse_args(arguments)
    run, target = run_at(options.run), options.file
    source = run.best if options.best else run.weights
    _check(run, source, target, options.force)
    write = _WRITERS.get(target.suffix.lower(), _write_pretrained)
    with refusing_unwritable():
        target.parent.mkdir(parents=True, exist_ok=True)
        # Nothing half-written is left, and what was there stays until the new one is whole.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
            staged = Path(scratch) / "staged"
            write(run, source, staged)
            if staged.is_dir():
                _refuse_leftover_weights(staged, target)
                shutil.copytree(staged, target, copy_function=os.replace, dirs_exist_ok=True)
            else:
                staged.replace(target)
    which = "best" if options.best else "last"
    terminal.say(f"Wrote the {which} weights, of step {_step_of(run, source)}, to {target}.")
    return 0


def _check(run: RunFolder, source: Path, target: Path, may_replace: bool) -> None:
    if target.suffix.lower() in _OTHER_FILES:
        raise Refusal(
            f"export cannot write {target.suffix} files. {_DESCRIPTION.partition('. ')[2]}"
        )
    if not source.exists():
        when = "validates" if source == run.best else "ends or is stopped"
        raise Refusal(f"{run.path} holds no {source.name}. A run writes that file when it {when}.")
    result = run.result()
    # An attempt empties `weights_files` as it begins, and fills it when it has saved at its end.
    is_unsaved = result["status"] == "running" or result.get("weights_files") == {}
    if source == run.weights and (is_unsaved or not result["weights_sha256"]):
        state = "is still training" if is_locked(run.path) else "ended without saving"
        raise Refusal(f"{run.path} {state}, so its weights.pt is old. Let it end, or add --best.")
    if target.resolve() in (run.weights.resolve(), run.best.resolve(), run.path.resolve()):
        raise Refusal(f"{target} is the run's own. Choose another name.")
    if target.exists() and target.is_dir() == (target.suffix.lower() in _WRITERS):
        raise Refusal(
            f"{target} is a {'folder' if target.is_dir() else 'file'}. Choose another name."
        )
    is_empty = target.is_dir() and not any(target.iterdir())
    if target.exists() and not (may_replace or is_empty):
        raise Refusal(f"{target} exists already. Add --force to replace it.")


def _refuse_leftover_weights(staged: Path, target: Path) -> None:
    """Refuse a folder with weights that would remain, since from_pretrained might prefer them."""
    old = [file.name for pattern in _WEIGHTS_IN_A_FOLDER for file in target.glob(pattern)]
    if left := [name for name in old if not (staged / name).exists()]:
        raise Refusal(
            f"{target} holds weights that this export would not replace: {join_names(left)}. "
            "Delete them, or choose another folder."
        )


def _step_of(run: RunFolder, source: Path) -> int:
    result = run.result()
    return int((result.get("best") or result)["step"] if source == run.best else result["step"])


def _stored_weights(run: RunFolder, source: Path) -> dict[str, Any]:
    from app.core.checkpoint import weights

    stored = weights.read(source)
    run.check_weights(source)
    return stored


def _write_state_dict(run: RunFolder, source: Path, target: Path) -> None:
    _stored_weights(run, source)  # which refuses a damaged file
    shutil.copyfile(source, target)


def _write_safetensors(run: RunFolder, source: Path, target: Path) -> None:
    import safetensors.torch
    import torch

    stored = _stored_weights(run, source)
    if others := [name for name, value in stored.items() if not isinstance(value, torch.Tensor)]:
        raise Refusal(
            f"safetensors holds only tensors, and these are not tensors: {join_names(others)}. "
            "Export a .pt file."
        )
    # Tied weights are stored under each of their names, which `load_state_dict` asks for.
    separate = {name: tensor.to_dense().contiguous().clone() for name, tensor in stored.items()}
    target.write_bytes(safetensors.torch.save(separate, metadata={"format": "pt"}))


def _write_ckpt(run: RunFolder, source: Path, target: Path) -> None:
    from app.adapters.checkpoints import stored_module_checkpoint
    from app.core.checkpoint import weights
    from app.core.checkpoint.stored import Checkpoint
    from app.core.optional_methods import is_lightning_module

    module = _model(run, source)
    if not is_lightning_module(module):
        raise Refusal(
            f"a .ckpt file is for a LightningModule, and this run's model is a "
            f"{type(module).__name__}. Export a .safetensors or a .pt file."
        )
    step = _step_of(run, source)
    epoch = max(0, step - 1) // (run.result().get("steps_per_epoch") or step or 1)
    added, newest = None, run.checkpoints / str(run.result().get("checkpoint"))
    if newest.exists() and run.config().is_lightning():
        of_ranks = Checkpoint(newest).state_of("task_state")
        added = of_ranks[0].get("of_hooks") if of_ranks else None
    if added and step != run.result()["step"]:
        terminal.notice(
            "the entries that on_save_checkpoint adds come from the last step, and not from the "
            "step of the best weights"
        )
    if run.config().data.keys() > {"_target_"} and run.config().is_lightning():
        terminal.notice("the file holds the module's hyperparameters, but not the data module's")
    weights.write(target, stored_module_checkpoint(module, step, epoch, added))


def _write_pretrained(run: RunFolder, source: Path, target: Path) -> None:
    model = _model(run, source)
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        is_within = any(not outer or name.startswith(f"{outer}.") for outer in found)
        if hasattr(module, "save_pretrained") and not is_within:
            found[name] = module
    if len(found) != 1:
        has = f"several parts with one, {join_names(found)}" if found else "none"
        raise Refusal(
            f"a folder is written by the model's save_pretrained, and {type(model).__name__} has "
            f"{has}. Export a file whose name ends in .safetensors, .pt or .ckpt."
        )
    ((name, part),) = found.items()
    own = set(part.parameters())
    if outside := [path for path, each in model.named_parameters() if each not in own]:
        terminal.notice(f"the folder holds the part {name}, and not {join_names(outside)}")
    part.save_pretrained(str(target))


def _model(run: RunFolder, source: Path) -> "nn.Module":
    from app.training.model.stored_model import config_for_current_code, stored_model

    sys.path.insert(0, str(Path.cwd()))
    return stored_model(config_for_current_code(run.path), run, source)


_WRITERS = {
    ".pt": _write_state_dict,
    ".pth": _write_state_dict,
    ".safetensors": _write_safetensors,
    ".ckpt": _write_ckpt,
}
