"""Decides how the leaves of a checkpoint are nested into a step.

A *nesting* is a step whose leaves are their own positions in the manifest's list of leaves.
"""

from typing import Any

from jaxbuf._checkpoint import format, structure
from jaxbuf._checkpoint.reading import Checkpoint
from jaxbuf._step.spec import Spec


def resolve(checkpoint: Checkpoint, known: Any = None, *, or_dicts: bool = False) -> Any:
    """Returns the nesting `known` if the caller gives one, and otherwise the saved nesting.

    A checkpoint does not save the nesting of a step that holds a user's own classes. That is a
    `ValueError`, unless `or_dicts` allows dicts in their place.
    """
    if known is not None:
        return known
    described = checkpoint.manifest.get("structure")
    if described is None and checkpoint.documents:  # Format 1 has it in `replay.json`.
        described = checkpoint.document(checkpoint.documents[0]).get("structure")
    if described is not None:
        return structure.nesting(described)
    if or_dicts:
        with format.blaming(checkpoint.folder, format.MANIFEST):
            return structure.nested_by_path([list(path) for path in checkpoint.paths])
    why = "it has format 1" if checkpoint.manifest["format"] == 1 else "it holds your own classes"
    raise ValueError(
        f"{checkpoint.folder.describe('')} does not say how a step is nested, since {why}. "
        "Pass an example: one step, as for init."
    )


def saved_positions(checkpoint: Checkpoint, spec: Spec) -> list[int] | None:
    """Returns the saved position of each leaf of `spec`, or None if their paths differ."""
    paths = [leaf.path for leaf in spec.leaves]
    if paths == checkpoint.paths:
        return list(range(len(paths)))
    if sorted(paths) != sorted(checkpoint.paths):
        return None
    return [checkpoint.paths.index(path) for path in paths]
