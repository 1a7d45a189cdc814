"""The hooks by which a module chooses its own modes for a validation, a test or a prediction."""

from typing import Any

from app.adapters.calls import STAGES, call
from app.adapters.overridden import is_redefined
from app.errors import Refusal


class ModeHooks:
    """Calls `on_validation_model_eval` and its like, where even a bare `pass` has an effect."""

    def __init__(self, module: Any) -> None:
        self._module = module
        hooks = [f"on_{s}_model_{mode}" for s in STAGES.values() for mode in ("eval", "train")]
        self._has_hooks = any(is_redefined(module, hook) for hook in hooks)
        self._in_training = self._modes()

    def note_training_modes(self) -> None:
        """Remember the present modes, since the run sets eval mode before it calls `before`."""
        if self._has_hooks:
            self._in_training = self._modes()

    def before(self, stage: str) -> None:
        module = self._module
        if stage == "validation" and is_redefined(module, "on_validation_model_zero_grad"):
            call(module.on_validation_model_zero_grad)
        if is_redefined(module, f"on_{stage}_model_eval"):
            for part, is_training in self._in_training.items():
                part.training = is_training
            call(getattr(module, f"on_{stage}_model_eval"))

    def after(self, stage: str) -> None:
        if not is_redefined(self._module, hook := f"on_{stage}_model_train"):
            return
        call(getattr(self._module, hook))
        if stage != "validation":
            return
        for name, part in self._module.named_modules():
            if part.training != self._in_training.get(part, part.training):
                raise Refusal(
                    f"{hook} leaves {name or 'the module'} in another mode than it trained in, so "
                    "the weights would depend on how often the run validates. Set that mode in "
                    "on_train_start too."
                )

    def _modes(self) -> dict[Any, bool]:
        return {part: part.training for part in self._module.modules()}
