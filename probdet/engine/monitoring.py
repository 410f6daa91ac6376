"""Following a run's progress: the best weights so far, and the time that is left."""

import logging
import statistics
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor, nn

from probdet.modeling.detr.encodings import Encodings

logger = logging.getLogger(__name__)

_TIMED_STEPS = 8


class BestStep:
    """The weights with the best AP on held-out images, of SOLVER.KEEP_BEST_OF evenly spaced steps.

    The starting weights compete too, so that fine-tuning cannot end with a lower AP than it began.

    Args:
        cfg: gives the SOLVER keys.
        state: the result of `state_dict`, for a resumed run.
    """

    def __init__(self, cfg: CfgNode, state: dict[str, Any] | None = None) -> None:
        count, last = cfg.SOLVER.KEEP_BEST_OF, cfg.SOLVER.MAX_ITER
        self.steps = {part * last // count for part in range(count + 1)} if count else set()
        state = state or {"ap": -1.0, "iteration": 0, "weights": {}}
        self.ap, self.iteration = state["ap"], state["iteration"]
        self.weights: dict[str, Tensor] = state["weights"]

    def offer(self, model: nn.Module, iteration: int, ap: float) -> None:
        """Keep a copy of the weights, unless earlier ones were better."""
        logger.info("After %d steps, AP on the calibration images is %.3f.", iteration, ap)
        if ap >= self.ap:
            self.ap, self.iteration = ap, iteration
            frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
            state = model.state_dict()
            self.weights = {name: state[name].cpu().clone() for name in state.keys() - frozen}

    def restore(self, model: nn.Module) -> None:
        """Put the best weights back into the model."""
        logger.info("Keeping the weights after %d steps.", self.iteration)
        model.load_state_dict(self.weights, strict=False)

    def state_dict(self) -> dict[str, Any]:
        return {"ap": self.ap, "iteration": self.iteration, "weights": self.weights}


class TimeEstimate:
    """Logs how long training will take, once a few steps have been timed. It changes nothing.

    Args:
        steps: how many steps are still to do.
        encodings: the outputs of a frozen encoder, if the model keeps them.
        distinct_images: how many training images that encoder will see.
    """

    def __init__(self, steps: int, encodings: Encodings | None, distinct_images: int) -> None:
        self.steps, self.encodings = steps, encodings or Encodings()
        self.to_encode = self.encodings.computed + distinct_images
        self._encoding_seconds, self._step_seconds = self.encodings.seconds, list[float]()

    def add_step(self, seconds: float) -> None:
        """Count a step that took `seconds`, of which encoding new images is reckoned apart."""
        encodings = self.encodings
        self._step_seconds.append(seconds - (encodings.seconds - self._encoding_seconds))
        self._encoding_seconds = encodings.seconds
        if len(self._step_seconds) != _TIMED_STEPS:
            return
        left = statistics.median(self._step_seconds) * (self.steps - _TIMED_STEPS)
        if encodings.computed:
            not_encoded = max(self.to_encode - encodings.computed, 0)
            left += not_encoded * encodings.seconds / encodings.computed
        logger.info("Training will take about %s.", _in_words(left))


def _in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
