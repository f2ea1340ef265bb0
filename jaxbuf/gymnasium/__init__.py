"""Records the steps of Gymnasium environments in a `ReplayBuffer` or a writer."""

import importlib.util

if importlib.util.find_spec("gymnasium") is None:
    raise ModuleNotFoundError(
        "jaxbuf.gymnasium needs the extra jaxbuf[gymnasium]. Run `pip install gymnasium`.",
        name="gymnasium",
    )

from jaxbuf.gymnasium._recorder import Recorder

__all__ = ["Recorder"]
