"""Tries each of DALI's graphs against the host kernels before it is used, and falls back on those kernels."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from dali_mm.core.pixels import Pixels
from dali_mm.core.render import IMAGENET
from dali_mm.errors import Error
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.render.dali.program import Program
from dali_mm.render.dali.renderer import OperatorRenderer
from dali_mm.render.dali.trial import TOLERANCES, Trial, decoded_in_full, differences, trials_for
from dali_mm.render.jobs import Job, Refusals, Renderer, render_and_wait


class CheckedRenderer:
    """A ``Renderer`` that uses ``operators`` as long as they work and agree with ``host``.

    Once they do not, it goes on with ``host`` and warns if ``may_fall_back``, and otherwise raises ``Error``.
    """

    def __init__(
        self, recipe: ResolvedRecipe, operators: OperatorRenderer, host: Renderer, *, may_fall_back: bool
    ) -> None:
        self._operators, self._host, self._may_fall_back = operators, host, may_fall_back
        self._current: Renderer = operators
        self._augmentations = recipe.augmentations
        self._levels_per_unit = 1 if recipe.outputs.pixels == "uint8" else 255 * min(IMAGENET.std)
        self._passed: set[Trial] = set()

    @property
    def name(self) -> str:
        """The name of the renderer that is in use."""
        return self._current.name

    @property
    def pipeline(self) -> Any:
        """Returns the pipeline of a CPU decoder."""
        return self._host.pipeline

    def render(self, jobs: Sequence[Job]) -> tuple[Pixels, Sequence[Future[Refusals]]]:
        """Renders the jobs, after a trial of each graph that they are the first to use."""
        if self._current is self._operators:
            try:
                if not (cause := self._failed_trial(trials_for(jobs))):
                    return self._operators.render(jobs)
            except Exception as error:  # DALI, CUDA and torch raise many types, also when memory runs out.
                cause = f"they raised {type(error).__name__}: {' '.join(str(error).split()):.1000}"
                if not self._may_fall_back:
                    raise _refusal(cause) from error
            if not self._may_fall_back:
                raise _refusal(cause)
            logging.getLogger("dali_mm").warning(
                "the run goes on with the host kernels instead of DALI's operators, because %s", cause
            )
            self._current = self._host
            self._operators.close()
        return self._host.render(jobs)

    def carry_out(self, program: Program, trials: Sequence[Trial], pixels: Pixels) -> None:
        """Writes a program's pixels after its trials. Without the jobs, it cannot fall back."""
        if cause := self._failed_trial(trials):
            raise _refusal(cause)
        self._operators.carry_out(program, pixels)

    def close(self) -> None:
        """Closes both renderers."""
        self._operators.close()
        self._host.close()

    def _failed_trial(self, trials: Sequence[Trial]) -> str | None:
        """Says how the renderers differ in one of the trials, or returns None if they do not."""
        for trial in trials:
            if trial not in self._passed:
                trial_jobs = trial.jobs(self._augmentations)
                expected = render_and_wait(self._host, [*map(decoded_in_full, trial_jobs)])
                found = render_and_wait(self._operators, trial_jobs)
                for name, difference in differences(expected, found, self._levels_per_unit).items():
                    if difference > TOLERANCES[name]:
                        return (
                            f"in a trial they differ from the host kernels by {difference:.3g} in {name}, "
                            f"where {TOLERANCES[name]:g} is allowed"
                        )
                self._passed.add(trial)
        return None


def _refusal(cause: str) -> Error:
    return Error(f"render: DALI's operators cannot be used, because {cause}. Use render='auto' or 'host'")
