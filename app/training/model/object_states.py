"""Saving what a block's arguments hold, so that its second run can start as its first did.

A Hugging Face decoder, for example, gives each block one cache, to which the block adds its keys.
"""

import logging
import operator
from collections import deque
from types import ModuleType
from typing import Any

from torch import Tensor

_CONTAINERS = (dict, list, set, deque)
# These belong to the process and not to one call, or have no parts that could be put back.
_NOT_ENTERED = ModuleType | logging.Logger | Tensor | int | float | str | None


class ObjectStates:
    """The items and attributes of a value and of all objects within it, at one time.

    Nothing is copied, so a write into a tensor is not undone. Nor is a change to a callable, such
    as an `nn.Module`.
    """

    def __init__(self, value: Any) -> None:
        self._held: list[tuple[Any, list[Any]]] = []
        pending, seen = [value], set()
        while pending:
            each = pending.pop()
            if isinstance(each, _NOT_ENTERED) or callable(each) or id(each) in seen:
                continue
            seen.add(id(each))
            if isinstance(each, _CONTAINERS):
                self._held.append((each, _items_of(each)))
            if isinstance(each, (*_CONTAINERS, tuple)):
                pending += _items_of(each)
            if hasattr(each, "__dict__"):
                pending.append(vars(each))

    def put_back(self) -> None:
        """Give each container and object the items that it had, if it has others by now."""
        for container, items in self._held:
            now = _items_of(container)
            if len(now) == len(items) and all(map(operator.is_, now, items)):
                continue
            container.clear()
            if isinstance(container, dict):
                for key, item in zip(items[::2], items[1::2], strict=True):
                    container[key] = item
            elif isinstance(container, set):
                container.update(items)
            else:
                container.extend(items)


def _items_of(container: Any) -> list[Any]:
    """Return a container's items as a flat list. A dict's keys and values alternate."""
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return list(container)
