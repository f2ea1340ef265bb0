"""Hands out Flashbax's own `Vault`, and imports Flashbax only when a program asks for it."""

import importlib
from typing import Any

from jaxbuf.flashbax._refusals import refuse


class MissingVault:
    """Stands in for `Vault` if Flashbax is not installed, and raises when it is constructed.

    So a program that imports `Vault`, but never opens one, still runs.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise ModuleNotFoundError(
            "Vault comes from Flashbax, which is not installed. Run `pip install flashbax`, or "
            "read an existing Vault with jaxbuf.datasets.load_vault.",
            name="flashbax",
        )


def __getattr__(name: str) -> Any:
    if name != "Vault":
        refuse("jaxbuf.flashbax.vault", name)
    try:
        return importlib.import_module("flashbax.vault").Vault
    except ModuleNotFoundError as error:
        if error.name not in ("flashbax", "flashbax.vault"):
            raise
        return MissingVault
