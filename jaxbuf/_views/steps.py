"""The view of single steps."""

import dataclasses
from typing import Any

from jaxbuf._step import checks
from jaxbuf._timeline.starts import ItemShape
from jaxbuf._views.base import View
from jaxbuf._views.stack import freeze_stacks, lookback


@dataclasses.dataclass(frozen=True, kw_only=True)
class Steps(View):
    """A view in which each item is one step, as it was added.

    This is the default view. The leaves of `batch.data` have the shape `[B, ...]`. Passing
    `terminated` and `truncated` to `add` is optional, unless frames are stacked or the sampler
    draws by episode. `add` refuses `final`, because no item reads a next observation.

    Args:
        stack: The leaves to return as frame stacks, such as `{"obs": 4}`. See `Stack`.
    """

    stack: Any = None

    def __post_init__(self) -> None:
        checks.settle(self, stack=freeze_stacks(self.stack))

    def _shape(self) -> ItemShape:
        return ItemShape(lookback(self.stack))
