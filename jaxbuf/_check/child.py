"""One child of the check. It runs on JAX's default device, and writes a journal."""

import argparse
import contextlib
import importlib.util
import logging
import pathlib
import traceback
from collections.abc import Iterator
from typing import Any

import jax

import jaxbuf
from jaxbuf._check import jobs, loops, scenarios, timing
from jaxbuf._check.journal import CheckJournal
from jaxbuf._files import system


class _JournalHandler(logging.Handler):
    def __init__(self, journal: CheckJournal) -> None:
        super().__init__(logging.WARNING)
        self._journal = journal

    def emit(self, record: logging.LogRecord) -> None:
        self._journal.write("logged", text=record.getMessage())


@contextlib.contextmanager
def _task(journal: CheckJournal, name: str) -> Iterator[None]:
    """Records an exception in place of raising it, so that the later tasks still run."""
    journal.write("began", task=name)
    try:
        yield
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{pathlib.Path(place.filename).name}:{place.lineno}"
        journal.write("error", task=name, text=f"{type(error).__name__} at {where}: {error}")


def _platform(device: Any) -> str:
    """Returns the device's platform, telling CUDA from the other kinds of GPU."""
    with contextlib.suppress(RuntimeError):
        if device in jax.local_devices(backend="cuda"):
            return "cuda"
    return device.platform


def _describe_device(journal: CheckJournal) -> None:
    (device,) = jax.device_put(0).devices()
    journal.write(
        "device",
        platform=_platform(device),
        model=device.device_kind,
        count=jax.local_device_count(),
        runtime=" ".join(device.client.platform_version.split()),
    )


def _run_scenarios(journal: CheckJournal, storages: tuple[str, ...], quick: bool) -> None:
    for name, scenario in scenarios.chosen(quick).items():
        for kind in (x for x in scenario.storages if x in storages):
            with _task(journal, f"{name} on {kind}"):
                storage = scenarios.storage(kind, journal.folder / "chunks")
                sampled = scenario.run(storage, journal.folder / f"checkpoint-{name}-{kind}")
                journal.save(name, kind, sampled.arrays)
                route = None if kind == "Device" else jobs.route_in(sampled.program)
                journal.write("result", scenario=name, storage=kind, route=route)


def _record_times(journal: CheckJournal, name: str, warm: dict[str, timing.WarmLoop]) -> None:
    for subject, seconds in timing.medians(warm).items():
        journal.write("time", loop=name, subject=subject, seconds=seconds)


def _time_vectors(journal: CheckJournal, name: str) -> None:
    prioritized = name == "prioritized"
    warm = {"Device": timing.WarmLoop(loops.vectors(prioritized))}
    if importlib.util.find_spec("flashbax"):
        try:
            warm["Flashbax"] = timing.WarmLoop(loops.flashbax_vectors(prioritized))
        except Exception as error:
            journal.write("note", text=f"Flashbax could not be timed: {error!r:.200}")
    _record_times(journal, name, warm)


def _time_frames(journal: CheckJournal, offload: bool) -> None:
    storages: dict[str, Any] = {"Device": jaxbuf.Device()}
    if offload:
        storages = {"Host": jaxbuf.Host(**loops.FRAME_OPTIONS)}
    if offload and system.IS_POSIX:
        disk = jaxbuf.Disk(journal.folder / "chunks", compress=["obs"], **loops.FRAME_OPTIONS)
        storages["compressed Disk"] = disk
    warm = {name: timing.WarmLoop(loops.frames(x)) for name, x in storages.items()}
    _record_times(journal, "frames", warm)


def _time_loops(journal: CheckJournal, offload: bool) -> None:
    for name in () if offload else ("uniform", "prioritized"):
        with _task(journal, f"timing {name}"):
            _time_vectors(journal, name)
    with _task(journal, "timing frames"):
        _time_frames(journal, offload)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--offload", action="store_true", help="run Host and Disk, not Device")
    parser.add_argument("--quick", action="store_true", help="run only the first scenario")
    parser.add_argument("--time", action="store_true", help="also time the loops")
    arguments = parser.parse_args()
    journal = CheckJournal(arguments.folder)
    logging.getLogger("jaxbuf").addHandler(_JournalHandler(journal))
    _describe_device(journal)
    offloading = ("Host", "Disk") if system.IS_POSIX else ("Host",)
    _run_scenarios(journal, offloading if arguments.offload else ("Device",), arguments.quick)
    if arguments.time:
        _time_loops(journal, arguments.offload)
    journal.write("finished")


if __name__ == "__main__":
    main()
