"""Find which of Lightning's hooks a user has overridden, and refuse the unsupported ones."""

import dis
import functools
import inspect
from types import CodeType

from app.errors import Refusal

_LIGHTNING_PACKAGES = ("lightning.pytorch.", "lightning.fabric.", "pytorch_lightning.")
_USE_AN_OPTIMIZER = (
    "Gradients are complete only at the update, so move that code to an optimizer's step()"
)
_USE_A_BUFFER = "Keep that state in a buffer or a plain attribute, which checkpoints hold"
_SET_MODES_AT_START = "Set the modes in on_validation_start or on_test_start"
# The hooks that samerun never calls, each with what the user can do instead.
_REFUSED = {
    "backward": _USE_AN_OPTIMIZER,
    "on_before_backward": "Do that at the end of training_step",
    "on_after_backward": f"The gradient's norm is logged already. {_USE_AN_OPTIMIZER}",
    "on_before_optimizer_step": f"The gradient's norm is logged already. {_USE_AN_OPTIMIZER}",
    "on_before_zero_grad": "Do that in on_train_batch_end",
    "optimizer_step": "Use a scheduler for a warm-up, and on_train_batch_end to change weights",
    "optimizer_zero_grad": "Gradients are set to None after each step, so remove the hook",
    "configure_gradient_clipping": "Set train.clip_norm",
    "lr_scheduler_step": "Return a scheduler whose step() takes no argument, such as LambdaLR",
    "configure_callbacks": "Use the keys `callbacks`, `objective` and train.patience",
    "configure_sharded_model": "Rename it configure_model, and use strategy=fsdp",
    "on_save_checkpoint": _USE_A_BUFFER,
    "on_load_checkpoint": _USE_A_BUFFER,
    "transfer_batch_to_device": "Give the batch's class a method to(device)",
    "on_validation_model_eval": _SET_MODES_AT_START,
    "on_validation_model_train": _SET_MODES_AT_START,
    "on_validation_model_zero_grad": "There are no gradients at that point, so remove the hook",
    "on_test_model_eval": _SET_MODES_AT_START,
    "on_test_model_train": _SET_MODES_AT_START,
    "on_predict_model_eval": "Set the modes in on_predict_start",
    "on_exception": "Catch the error around samerun.run()",
    # The hooks of Lightning 1, which Lightning 2 does not call either.
    "training_epoch_end": "Use on_train_epoch_end",
    "validation_epoch_end": "Use on_validation_epoch_end",
    "test_epoch_end": "Use on_test_epoch_end",
    "training_step_end": "Do that in training_step",
    "validation_step_end": "Do that in validation_step",
    "test_step_end": "Do that in test_step",
    "on_epoch_start": "Use on_train_epoch_start",
    "on_epoch_end": "Use on_train_epoch_end",
}
_REFUSED_IN_DATA_MODULES = {
    "state_dict": "samerun restores the position in the data itself, so remove the method"
}
_NO_OP_OPCODES = {"RESUME", "NOP", "LOAD_CONST", "RETURN_CONST", "RETURN_VALUE", "BUILD_MAP"}


def is_overridden(owner: object, name: str) -> bool:
    """Tell whether `owner` has a method of this name that is not Lightning's own.

    Project templates leave hooks whose body is only `pass` or `return {}`. Those do not count.
    """
    method = getattr(owner, name, None)
    if not callable(method) or str(getattr(method, "__module__", "")).startswith(
        _LIGHTNING_PACKAGES
    ):
        return False
    function = inspect.unwrap(getattr(method, "__func__", method))
    return not inspect.isfunction(function) or _does_something(function.__code__)


@functools.cache
def _does_something(code: CodeType) -> bool:
    return any(each.opname not in _NO_OP_OPCODES for each in dis.get_instructions(code))


def refuse_hooks(owner: object, is_module: bool) -> None:
    """Refuse a module or data module that has an unsupported hook, or uses manual optimization."""
    refused = _REFUSED if is_module else _REFUSED | _REFUSED_IN_DATA_MODULES
    for name, advice in refused.items():
        if is_overridden(owner, name):
            raise Refusal(f"{type(owner).__name__}.{name} would never be called. {advice}.")
    if not getattr(owner, "automatic_optimization", True):
        raise Refusal(
            f"{type(owner).__name__} uses manual optimization, whose steps cannot be cut into "
            "micro-batches. Name its optimizers in `optimizers` and train.updates, with a task "
            "that returns the loss for `progress.update`."
        )
