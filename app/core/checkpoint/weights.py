"""Reading, writing and loading a model's weights as a plain `state_dict`, under any strategy."""

import hashlib
import io
import pickle
import re
import sys
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from app.core.checkpoint.integrity import refuse_if_damaged
from app.core.distributed.base import Runtime
from app.core.fingerprints import tensor_bytes
from app.core.nested import back_to_gpu, map_tensors, which_are_on_gpu
from app.core.system.files import replacing
from app.errors import Refusal


def gather(model: nn.Module, runtime: Runtime) -> dict[str, Any]:
    """Return the full `state_dict` on rank 0's CPU, and {} on other ranks. It is a collective."""
    weights = {}
    for name, value in model.state_dict().items():
        whole = runtime.full_tensor(value) if isinstance(value, Tensor) else value
        if runtime.ranks.is_main:
            whole = map_tensors(Tensor.cpu, whole)  # an extra state may hold several tensors
            weights[name] = whole.contiguous() if isinstance(whole, Tensor) else whole
    return weights


def sha256(weights: dict[str, Any]) -> str:
    """Hash each tensor's name and bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        if isinstance(weights[name], Tensor):
            digest.update(name.encode())
            digest.update(tensor_bytes(weights[name]))
    return digest.hexdigest()


def write(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save(content, file)


def read(path: Path, verify: bool = True) -> dict[str, Any]:
    """Load a file without running code from it, and refuse it if it is damaged.

    Without `verify`, damage may go unseen, and a tensor's bytes are read only when it is used.
    """
    try:
        is_mappable = zipfile.is_zipfile(path)  # files from before torch 1.6 are not
        if is_mappable and verify:
            refuse_if_damaged(path)
        content: dict[str, Any] = torch.load(path, "cpu", weights_only=True, mmap=is_mappable)
    except pickle.UnpicklingError:
        if not is_mappable:  # torch 2.14 loads the old format safely, and 2.16 does not
            raise Refusal(
                f"{path} is not in the format that torch has written since 1.6, and torch "
                f"{torch.__version__} cannot load it without running code. If you trust the file, "
                "convert it with torch.save(torch.load(PATH, weights_only=False), NEW_PATH)."
            ) from None
        raise Refusal(
            f"{path} holds more than tensors and plain values, so loading it could run code. If "
            "you trust the file, load it with weights_only=False and save only the model's "
            "state_dict()."
        ) from None
    except (RuntimeError, OSError, EOFError, LookupError) as error:
        reason = (
            str(error).split(". ")[0]
            if isinstance(error, RuntimeError | OSError)
            else "it is not in torch's format"
        )
        raise Refusal(f"cannot read {path}: {reason}. Restore it from a copy.") from None
    if not isinstance(content, dict):
        raise Refusal(
            f"{path} holds a {type(content).__name__}, not a dict. Save the model's state_dict()."
        )
    return content


def check_storable(state: Any, owner: str) -> None:
    """Refuse a state that could not be loaded safely, without waiting for the first checkpoint."""
    file = io.BytesIO()
    torch.save(map_tensors(lambda _: torch.empty(0), state), file)
    file.seek(0)
    refuse_code_in(file, owner)


def refuse_code_in(file: Path | io.BytesIO, owner: str) -> None:
    """Refuse a saved file that could not be loaded without running code."""
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise Refusal(
            f"the state of {owner} holds {unsafe[0]}, which could not be loaded without running "
            "code. Keep only tensors and plain Python values in that state."
        )


def uncompiled_name(name: str) -> str:
    """Remove the `_orig_mod.` that `torch.compile` puts into the names of a module's tensors."""
    return re.sub(r"(?<![^.])_orig_mod\.", "", name)


def match_names(stored: Iterable[str], own: Iterable[str]) -> dict[str, str]:
    """Map the module's `own` name of each stored entry to its stored name.

    The two differ if a part was compiled only when it was saved, or is only now. An entry that the
    module lacks keeps its name.
    """
    stored, own = dict.fromkeys(stored), dict.fromkeys(own)
    missing = {uncompiled_name(name): name for name in own if name not in stored}
    return {n if n in own else missing.pop(uncompiled_name(n), n): n for n in stored}


def is_extra_state(key: str) -> bool:
    """Tell whether this key of a `state_dict` holds what a module's `get_extra_state` returned."""
    return key.rpartition(".")[2] == "_extra_state"


def self_sizing_buffers(module: nn.Module) -> set[str]:
    """Return the names of the buffers of torch's quantization modules.

    These buffers take their shape in the first forward pass, or when they are loaded.
    """
    # The package is deprecated, so a later torch may lack it.
    package = sys.modules.get("torch.ao.quantization")
    kinds = tuple(getattr(package, name, ()) for name in ("FakeQuantizeBase", "ObserverBase"))
    names: set[str] = set()
    for prefix, layer in module.named_modules():
        if isinstance(layer, kinds):
            names.update(name for name, _ in layer.named_buffers(prefix))
    return names


class ModuleState:
    """Saves and loads a module's `state_dict`. It can load full tensors into a sharded module."""

    def __init__(self, module: nn.Module, runtime: Runtime) -> None:
        self._module, self._runtime = module, runtime

    def state_dict(self) -> dict[str, Any]:
        return self._module.state_dict()

    def frozen_names(self) -> list[str]:
        named = self._module.named_parameters(remove_duplicate=False)
        return [name for name, parameter in named if not parameter.requires_grad]

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        left_as_built: Collection[str] = (),
        fix: str = "Use the model and data that the weights were trained with.",
    ) -> None:
        """Check the names and shapes in `state`, and load it into the module.

        Tensors are sharded one at a time, so that a rank never holds more than its shards. The
        names in `left_as_built` keep their values. `fix` is the advice that ends an error message.
        """
        own = self.state_dict()  # updated in place, to keep the modules' versions in `_metadata`
        wanted = {name: value for name, value in own.items() if name not in left_as_built}
        stored_names = match_names(state, wanted)
        if unmatched := wanted.keys() ^ stored_names.keys():
            name = min(unmatched)
            side = "file" if name in stored_names else "model"
            raise Refusal(
                f"the stored weights are of another model: only the {side} has {name}. {fix}"
            )
        self_sizing = self_sizing_buffers(self._module)
        for name, target in wanted.items():
            own[name] = stored = state[stored_names[name]]
            if is_extra_state(name):  # a weights file has all its tensors on the CPU
                own[name] = back_to_gpu(stored, which_are_on_gpu(target), self._runtime.device)
            if isinstance(target, Tensor):
                shape = getattr(stored, "shape", None)
                if shape != target.shape and name not in self_sizing:
                    found = "is not a tensor" if shape is None else f"has shape {list(shape)}"
                    raise Refusal(
                        f"the stored weights are of another model: {name} {found} in the file, but "
                        f"has shape {list(target.shape)} in this model. {fix}"
                    )
                if self._runtime.is_sharded_by_rows(target):
                    own[name] = self._runtime.placed_like(stored, target)
        self._module.load_state_dict(own)
