"""Read the result of `configure_optimizers`, in any of the forms that Lightning allows."""

from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from app.errors import Refusal


def read_optimizers(returned: Any, is_manual: bool) -> tuple[list[Any], list[dict[str, Any]]]:
    """Return the optimizers and the schedulers.

    Each scheduler comes as a dict of `scheduler`, `interval`, `frequency`, `monitor`, `strict` and
    `name`.
    """
    items = list(returned) if isinstance(returned, list | tuple) else [returned]
    optimizers, schedulers, monitor = items, [], None
    if len(items) == 2 and isinstance(items[0], list):
        optimizers = items[0]
        schedulers = items[1] if isinstance(items[1], list) else [items[1]]
    elif items and all(isinstance(item, Mapping) for item in items):
        optimizers, monitor = [item.get("optimizer") for item in items], items[0].get("monitor")
        schedulers = [item["lr_scheduler"] for item in items if "lr_scheduler" in item]
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        raise Refusal("configure_optimizers must return an optimizer, perhaps with schedulers.")
    if len(optimizers) > 1 and not is_manual:
        raise Refusal(
            "configure_optimizers returns several optimizers. As under the Trainer, that needs "
            "self.automatic_optimization = False, and a training_step that steps them."
        )
    return optimizers, [_read_scheduler(each, monitor, is_manual) for each in schedulers]


def _read_scheduler(given: Any, monitor: str | None, is_manual: bool) -> dict[str, Any]:
    defaults = {
        "interval": "epoch",
        "frequency": 1,
        "monitor": monitor,
        "strict": True,
        "name": None,
    }
    settings = defaults | dict(given if isinstance(given, Mapping) else {"scheduler": given})
    scheduler: Any = settings.get("scheduler")
    if not hasattr(scheduler, "state_dict"):
        raise Refusal("the lr_scheduler of configure_optimizers needs step() and state_dict().")
    if settings["interval"] not in ("step", "epoch"):
        raise Refusal(
            f"configure_optimizers returned interval={settings['interval']}. Give step or epoch."
        )
    if is_manual or not settings.get("reduce_on_plateau", isinstance(scheduler, ReduceLROnPlateau)):
        settings["monitor"] = None
    elif settings["monitor"] is None:
        raise Refusal(
            'configure_optimizers returned a ReduceLROnPlateau without a "monitor". Name a logged '
            "metric there."
        )
    return {key: settings[key] for key in ("scheduler", *defaults)}
