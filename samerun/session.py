"""`Session`, by which a script keeps its own training loop. See docs/guide/own-loop.md."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from samerun.stored import Run

if TYPE_CHECKING:
    import torch

    from app.scripts.cursor import CallSite
    from app.scripts.step import Step

Item = TypeVar("Item")
Module = TypeVar("Module", bound="torch.nn.Module")


class Session:
    """Joins the other ranks, seeds everything, and opens the run's folder.

    It takes the overrides of `samerun.run`. Under `python -m app script=FILE`, the command line
    wins over them. Create it before the model and the data, so that they follow from the seed.

    Example:
        session = samerun.Session("name=rings", exact=True)
        model = session.setup(Net())
        optimizer = torch.optim.AdamW(model.parameters())
        session.track(optimizer=optimizer)
        for epoch in session.epochs(5):
            for step in session.steps(train_loader):
                optimizer.zero_grad()
                for inputs, labels in step:
                    step.backward(cross_entropy(model(inputs), labels))
                optimizer.step()
    """

    def __init__(
        self, *overrides: str, config_dir: str | os.PathLike[str] | None = None, **keys: Any
    ) -> None:
        # Imported here, so that `import samerun` needs neither Hydra nor torch.
        from app.scripts import running
        from samerun.own_process import OwnProcess, compose_job

        self._process: OwnProcess | None = None
        if running.session_opener:
            self._loop = running.session_opener(lambda: compose_job(overrides, config_dir, keys))
        else:
            self._process = OwnProcess(overrides, config_dir, keys)
            self._loop = self._process.loop

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that should print and write files."""
        return self._loop.runtime.ranks.is_main

    @property
    def device(self) -> "torch.device":
        """This rank's device. Modules and batches are put there already."""
        return self._loop.runtime.device

    def setup(self, module: Module, name: str = "model") -> Module:
        """Put a module on the device under the strategy, track it, and return the same module.

        Call it before the module's optimizer is built. Each of several modules needs a name.

        Example:
            generator = session.setup(Generator(), name="generator")
        """
        self._loop.setup(name, module)
        return module

    def track(self, **parts: Any) -> None:
        """Save these parts in each checkpoint, and restore them when the run continues.

        A part has a `state_dict`, or is a dict, list, tensor or array, which is restored in place.

        Example:
            best = {"loss": math.inf}
            session.track(optimizer=optimizer, scheduler=scheduler, best=best)
        """
        for name, part in parts.items():
            self._loop.tracked.add(name, part)

    def epochs(self, count: int, start: int = 0) -> "Loop[int]":
        """Loop over those of `count` epochs that are left to do. The first is number `start`.

        Example:
            for epoch in session.epochs(10):
                ...
        """
        numbers, site = range(start, start + count), _site_of_caller()
        return Loop(lambda: self._loop.epochs(numbers, site), numbers)

    def steps(self, loader: Any) -> "Loop[Step]":
        """Loop over the steps that are left of one pass over a loader, whose batch is global.

        Between two steps, the run is saved when that is due, and a stop ends the process. `loader`
        is a `DataLoader`, or any iterable of batches with a row for each sample.

        Example:
            for step in session.steps(train_loader):
                ...
        """
        site = _site_of_caller()
        return Loop(lambda: self._loop.steps(loader, site), loader)

    def evaluate(
        self, loader: Any, function: Callable[[Any], Any], name: str = "val"
    ) -> dict[str, float]:
        """Return and log the means of a function's values, over each sample once.

        The function gets a batch, in eval mode and without gradients, and returns a dict of means.
        Its entry `weight` says what they are means over, if that is not the samples.

        Example:
            scores = session.evaluate(val_loader, lambda b: {"loss": mse_loss(model(b[0]), b[1])})
            scheduler.step(scores["loss"])
        """
        return self._loop.evaluate(loader, function, name)

    def predict(self, loader: Any, function: Callable[[Any], Any]) -> Any:
        """Return a function's rows for the loader's whole dataset, in its order and on the CPU.

        The function gets a batch, in eval mode and without gradients, and returns a tensor, or a
        tuple or dict of tensors.

        Example:
            labels = session.predict(unlabelled_loader, lambda batch: model(batch[0]).argmax(1))
        """
        return self._loop.predict(loader, function)

    def log(self, **values: Any) -> None:
        """Log rank 0's numbers, text or figures at the current step.

        Within `for batch in step`, numbers are averaged over the global batch, as the loss is.

        Example:
            session.log(threshold=threshold)
        """
        self._loop.log(values)

    def finish(self) -> Run:
        """Write the weights and the result, and return the run. A script's normal end does so too.

        Example:
            losses = session.finish().history("train/loss")
        """
        if self._process:
            self._process.finish()
        else:
            self._loop.finish()
        return Run(self._loop.job.folder)


class Loop(Generic[Item]):
    """What `epochs` and `steps` return, with a length for progress bars.

    Only the `for` statement holds its iterator, so a `break` ends that at once.
    """

    def __init__(self, begin: Callable[[], Iterator[Item]], items: Any) -> None:
        self._begin, self._items = begin, items

    def __iter__(self) -> Iterator[Item]:
        return self._begin()

    def __len__(self) -> int:
        return len(self._items)


def _site_of_caller() -> "CallSite":
    from app.scripts.cursor import CallSite

    return CallSite.of(sys._getframe(2))
