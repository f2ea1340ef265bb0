"""Makes the calls whose operands and results are the same on every route."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxbuf._offload.plan import ChunkPlan
from jaxbuf._offload.program import callback
from jaxbuf._offload.program.card import CardCall
from jaxbuf._offload.requests import HostFunction, Shapes


class Router(NamedTuple):
    """Calls the host for one storage."""

    plan: ChunkPlan
    uses_card: Callable[[], bool]
    """Returns whether a program for CUDA is to use its handler. The first call can take seconds."""

    def call(
        self, function: HostFunction, name: str, results: Shapes, *operands: Array, **fields: Any
    ) -> list[Array]:
        """Runs `function` on the host, by whichever route there is. See `call_natively`."""
        routes = callback.host_routes(function, name, results, **fields)
        if self.uses_card():
            on_card = functools.partial(CardCall(self.plan, function, name, fields), results)
            routes = routes._replace(on_card=on_card)
        return callback.either(routes, results, *operands)
