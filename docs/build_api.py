"""Writes docs/api.md from the docstrings. `make api` runs it, and a test keeps the page current."""

import dataclasses
import inspect
import pathlib
import re

import jaxbuf
import jaxbuf.datasets
import jaxbuf.flashbax

PAGE = pathlib.Path(__file__).with_name("api.md")
ADAPTER = ("TrajectoryBuffer", "TrajectoryBufferState", "PrioritisedTrajectoryBufferSample")
SECTIONS = {
    "The buffer": ["Buffer", "State", "Batch", "Draw", "Index", "Memory"],
    "Views": ["Steps", "Slices", "Episodes", "Transitions", "Transition", "Stack"],
    "Samplers": ["Uniform", "Prioritized", "WithoutReplacement", "Online"],
    "Storages": ["Device", "Host", "Disk"],
    "Checkpoints": ["save", "restore", "open", "SaveArgs", "RestoreArgs"],
    "Python loops": ["ReplayBuffer"],
    "Other data": ["mix", *(f"datasets.{name}" for name in jaxbuf.datasets.__all__)],
    "Flashbax's interface": [f"flashbax.{x}" for x in (*jaxbuf.flashbax.__all__, *ADAPTER)],
}
# Users receive these, and do not construct them.
RESULTS = ("State", "Batch", "Draw", "Index", "Memory", "Transition", *ADAPTER)


def signature(thing) -> str:
    """Without annotations and `self`."""
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    made = {x.name: x.default_factory for x in fields if callable(x.default_factory)}

    class Call(str):
        __repr__ = str.__str__

    parameters = [
        x.replace(
            annotation=x.empty,
            default=Call(f"{made[name].__name__}()") if name in made else x.default,
        )
        for name, x in inspect.signature(thing).parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(parameters))


def markdown(thing) -> str:
    text = inspect.getdoc(thing) or ""
    text = re.sub(r"^(>>> .*?)(\n\n|\Z)", r"```pycon\n\1\n```\2", text, flags=re.M | re.S)
    text = re.sub(r"^(Args|Attributes|Returns|Raises):\n", r"\1:\n\n", text, flags=re.M)
    text = re.sub(r"^    ([\w*]+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ {4,}", "  ", text, flags=re.M)


def build() -> str:
    lines = ["# API reference", "Generated from the docstrings by `make api`."]
    for section, names in SECTIONS.items():
        lines.append(f"## {section}")
        for name in names:
            thing = jaxbuf
            for part in name.split("."):
                thing = getattr(thing, part)
            lines.append(f"### `{name}`")
            if name.split(".")[-1] not in RESULTS:
                lines.append(f"`jaxbuf.{name}{signature(thing)}`")
            lines.append(markdown(thing))
            for member, method in vars(thing).items() if inspect.isclass(thing) else ():
                if member.startswith("_") or member == "replace" or name.endswith("Sample"):
                    continue
                if isinstance(method, property):
                    lines += [f"#### `{name}.{member}`", markdown(method)]
                elif inspect.isfunction(method):
                    lines += [f"#### `{name}.{member}`", f"`{member}{signature(method)}`"]
                    lines.append(markdown(method))
    return "\n\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build())
