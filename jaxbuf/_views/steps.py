"""The view of single steps."""

import dataclasses
from typing import Any

from jaxbuf import _arguments
from jaxbuf._views.base import View
from jaxbuf._views.stack import freeze_stacks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Steps(View):
    """One item is one step, as it was added. Flags are optional, and `final` is refused.

    Args:
        stack: Leaves to return as frame stacks; see `Stack`.
    """

    stack: Any = None

    def __post_init__(self) -> None:
        _arguments.settle(self, stack=freeze_stacks(self.stack))

    @property
    def _takes_final(self) -> bool:
        return False

    def _arguments(self) -> dict[str, Any]:
        return {}
