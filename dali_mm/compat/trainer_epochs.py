"""Shows the epochs of a finite recipe to the callbacks of ``transformers.Trainer``.

Samples are packed across the ends of epochs, so ``Trainer`` runs them as one. Its strategies for saving,
evaluating and logging are callbacks too, so they act at the end of each of the recipe's epochs.
"""

from collections.abc import Callable
from typing import Any


class RecipeEpochs:
    """Divides a run of ``steps`` optimizer steps into ``epochs`` equal parts."""

    def __init__(self, callbacks: Any, epochs: int, steps: int) -> None:
        self._callbacks, self._epochs, self._steps = callbacks, epochs, steps
        self._is_between_epochs = False

    def begin_step(self, args: Any, state: Any, control: Any) -> None:
        """Tells the callbacks if the step begins an epoch."""
        state.num_train_epochs = self._epochs
        if self._is_between_epochs:
            self._is_between_epochs = False
            self._callbacks.on_epoch_begin(args, state, control)

    def end_step(self, on_step_end: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        """Ends a step with the recipe's epoch in ``state``, and tells the callbacks if it ends an epoch."""
        before, after = (
            step * self._epochs // self._steps for step in (state.global_step - 1, state.global_step)
        )
        state.epoch = float(after) if after > before else state.global_step * self._epochs / self._steps
        control = on_step_end(args, state, control)
        if after == before or control.should_training_stop:  # Trainer ends the last epoch itself.
            return control
        self._is_between_epochs = True
        return self._callbacks.on_epoch_end(args, state, control)
