"""Flashbax's mixers are not offered. Asking for a name here says what to use instead."""

from jaxbuf.flashbax import _refusals

__all__: list[str] = []
__getattr__ = _refusals.for_missing_module(__name__, "make_mixer", "Mixer")
