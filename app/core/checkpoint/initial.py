"""Loading the initial weights that `init` names, without running any code from the file.

The file may be from `torch.save`, safetensors or Lightning.
"""

from collections import OrderedDict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from app.core.checkpoint import weights
from app.core.distributed.base import Runtime
from app.errors import Refusal, join_names, suggest, unmatched_pattern

_USUAL_KEYS = ("state_dict", "model", "model_state_dict")


def load_initial(
    path: Path, skip: list[str], model: nn.Module, runtime: Runtime, renamed: dict[str, str]
) -> None:
    """Load a weights file into the model, except for names that match a pattern in `skip`.

    `renamed` maps beginnings of the file's names to the model's, and applies before `skip`.
    """
    built = model.state_dict(keep_vars=True)
    in_file, source = _read(path, list(built), finds_prefix=not renamed)
    in_file = _with_new_names(in_file, renamed) if renamed else in_file
    stored = {own: in_file[name] for own, name in weights.match_names(in_file, built).items()}
    for pattern in skip:
        if not any(_matches(name, pattern) for name in [*built, *stored]):
            raise unmatched_pattern("init_skip", pattern, built)
    skipped = [n for n in built | stored if any(_matches(n, pattern) for pattern in skip)]
    loaded = {name: value for name, value in stored.items() if name not in skipped}
    # A file may hold a tied tensor under only one of its names.
    by_identity = {id(built[name]): name for name in loaded if isinstance(built.get(name), Tensor)}
    for name in [name for name in built if name not in loaded and id(built[name]) in by_identity]:
        tied_name = by_identity[id(built[name])]
        if name in skipped:
            raise Refusal(
                f"init_skip: {name} and {tied_name} are one tensor. Skip both, or neither."
            )
        loaded[name] = loaded[tied_name]

    left = [name for name in built if name in skipped]
    fix = (
        "Use the model that they were trained with, skip that tensor with init_skip=[PATTERN], or "
        "rename it with init_rename={OLD:NEW}."
    )
    weights.ModuleState(model, runtime).load_state_dict(loaded, left_as_built=left, fix=fix)
    clauses = [f"starting from the weights {source}: loaded {len(loaded)} of {len(built)} tensors"]
    if left:
        clauses.append(f"left {join_names(left)} as built")
    if unused := [name for name in skipped if name not in built]:
        clauses.append(f"did not use the file's {join_names(unused)}")
    runtime.notices.add("; ".join(clauses))


def _with_new_names(stored: dict[str, Any], renamed: dict[str, str]) -> dict[str, Any]:
    """Replace the longest beginning of each name that `renamed` has. Only whole parts count."""
    old_names: dict[str, str] = {}
    unused = set(renamed)
    for old in stored:
        parts = weights.uncompiled_name(old).split(".")
        lengths = [n for n in range(len(parts) + 1) if ".".join(parts[:n]) in renamed]
        new = old
        if lengths:
            prefix = ".".join(parts[: lengths[-1]])
            unused.discard(prefix)
            new = ".".join(filter(None, [renamed[prefix], *parts[lengths[-1] :]]))
        if old_names.setdefault(new, old) != old:
            raise Refusal(
                f"init_rename gives both {old_names[new]} and {old} the name {new}. Give them "
                "different new names."
            )
    if unused:
        hint = suggest(min(unused), {name.partition(".")[0] for name in stored})
        raise Refusal(f"init_rename: no name in the file begins with '{min(unused)}'. {hint}")
    return {new: stored[old] for new, old in old_names.items()}


def _matches(name: str, pattern: str) -> bool:
    plain = weights.uncompiled_name
    return fnmatchcase(name, pattern) or fnmatchcase(plain(name), plain(pattern))


def _read(path: Path, names: list[str], finds_prefix: bool) -> tuple[dict[str, Any], str]:
    """Return the file's tensors by name, and a description of their source for the notice.

    `names` are the keys of the model's own `state_dict`.
    """
    if path.suffix == ".safetensors":
        try:
            return safetensors.torch.load_file(path), str(path)
        except (safetensors.SafetensorError, OSError) as error:
            raise Refusal(f"cannot read {path}: {error}. Restore it from a copy.") from None
    content = _read_with_stand_ins(path) if path.suffix == ".ckpt" else weights.read(path)
    # A training checkpoint has the weights under a key, beside the optimizer's state and more.
    keys = [key for key in _USUAL_KEYS if isinstance(content.get(key), dict) and key not in names]
    if not keys:
        return content, str(path)
    stored = content[keys[0]]
    if not finds_prefix:
        return stored, f"{path} (its {keys[0]})"
    # A LightningModule holds the model in an attribute, whose name comes first in each key.
    # Choose the prefix under which the file has most of the model's names.
    plain = {key: weights.uncompiled_name(key) for key in stored}
    names, in_file = list(map(weights.uncompiled_name, names)), set(plain.values())
    prefixes: set[str] = set()
    for name in names[:3]:
        prefixes.update(key.removesuffix(name) for key in in_file if key.endswith(f".{name}"))
    counts = {
        each: sum(each + name in in_file for name in names) for each in ["", *sorted(prefixes)]
    }
    prefix = max(counts, key=counts.__getitem__)
    rivals = [each for each in counts if each != prefix and counts[each] == counts[prefix]]
    if prefix and rivals:
        raise Refusal(
            f"{path} holds this model twice, as {prefix}* and {rivals[0]}*. Save the one that you "
            "mean with torch.save(part.state_dict(), PATH)."
        )
    # If a key outside that attribute has the same name as one within it, the one within wins.
    outside = {name: stored[key] for key, name in plain.items() if not name.startswith(prefix)}
    within = {
        n.removeprefix(prefix): stored[key] for key, n in plain.items() if n.startswith(prefix)
    }
    under_prefix = f", under {prefix}*" if prefix else ""
    return outside | within, f"{path} (its {keys[0]}{under_prefix})"


def _read_with_stand_ins(path: Path) -> dict[str, Any]:
    """Read a Lightning checkpoint, with inert objects in place of classes that are unsafe to load.

    Lightning pickles hyperparameters, which may be of any class.
    """
    try:
        unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except Exception:
        unsafe_names = []  # `weights.read` reports what is wrong with the file
    stand_ins: list[Any] = [(_stand_in(name), name) for name in unsafe_names]
    with torch.serialization.safe_globals(stand_ins):
        return weights.read(path)


def _stand_in(name: str) -> type:
    class StandIn:
        def __new__(cls, *_: Any) -> Any:
            # torch's safe unpickler sets items only on a few kinds of dict, such as this one.
            return OrderedDict() if name.lower().endswith("dict") else super().__new__(cls)

        def __setstate__(self, _: Any) -> None:
            pass

    return StandIn
