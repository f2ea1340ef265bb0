"""`Vault`, which still comes from Flashbax."""
# ruff: noqa: F401

from jaxbuf.flashbax.vault.vault import __getattr__
