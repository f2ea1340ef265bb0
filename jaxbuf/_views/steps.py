"""The view of single steps."""

import dataclasses
from typing import Any

from jaxbuf._step import checks
from jaxbuf._timeline.starts import ItemShape
from jaxbuf._views.base import View
from jaxbuf._views.stack import freeze_stacks, lookback


@dataclasses.dataclass(frozen=True, kw_only=True)
class Steps(View):
    """One item is one step, as it was added. Flags are optional, and `final` is refused.

    Args:
        stack: Leaves to return as frame stacks; see `Stack`.
    """

    stack: Any = None

    def __post_init__(self) -> None:
        checks.settle(self, stack=freeze_stacks(self.stack))

    def _shape(self) -> ItemShape:
        return ItemShape(lookback(self.stack))
