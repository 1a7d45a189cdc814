"""Saving what a block's arguments hold, so that its second run can start as its first did.

A Hugging Face decoder, for example, gives each block one cache, to which the block adds its keys.
"""

import logging
from collections import deque
from types import ModuleType
from typing import Any

from torch import Tensor

from app.safeguards.attribute_copies import container_restorer

_CONTAINERS = (dict, list, set, deque)
# These belong to the process and not to one call, or have no parts that could be put back.
_NOT_ENTERED = ModuleType | logging.Logger | Tensor | int | float | str | None


class ObjectStates:
    """The items and attributes of a value and of all objects within it, at one time.

    Nothing is copied, so a write into a tensor is not undone. Nor is a change to a callable, such
    as an `nn.Module`.
    """

    def __init__(self, value: Any) -> None:
        self._restorers = []
        pending, seen = [value], set()
        while pending:
            each = pending.pop()
            if isinstance(each, _NOT_ENTERED) or callable(each) or id(each) in seen:
                continue
            seen.add(id(each))
            if isinstance(each, _CONTAINERS):
                self._restorers.append(container_restorer(each))
            if isinstance(each, (*_CONTAINERS, tuple)):
                pending += each.values() if isinstance(each, dict) else each
            if hasattr(each, "__dict__"):
                pending.append(vars(each))

    def put_back(self) -> None:
        """Give each container and object the items that it had, if it has others by now."""
        for restorer in self._restorers:
            restorer()
