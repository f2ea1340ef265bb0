"""Decodes the videos of a LeRobot dataset from front to back.

A step's frame is found by its time and never by counting, so that a frame that is missing from a
video is an error and cannot shift the frames after it.
"""

import contextlib
import errno
import math
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxbuf.datasets._damage import damaged, raise_if_machine_failed
from jaxbuf.datasets._lerobot_images import too_deep
from jaxbuf.datasets._lerobot_meta import Episode

_TOLERANCE = 0.25
"""How far a frame's time may be from its step's, as a share of the time between two frames."""
_DECODERS = 16
"""The most videos that one camera keeps open."""
_THREADS = 8
"""The most threads that one camera's decoders have together, unless each has just one."""
_MACHINE_ERRORS = (errno.EIO, errno.EMFILE, errno.ENFILE)
"""FFmpeg's decoders use the other numbers, such as EPERM, for bad data too."""


class Camera:
    """Decodes one video feature.

    A buffer with several streams reads several episodes in turn, so each unfinished episode keeps a
    decoder. A finished episode passes its decoder on, which then stands at the next one's start.
    """

    def __init__(self, key: str, fps: float, streams: int) -> None:
        self._key = key
        self._fps = fps
        self._threads = max(1, min(os.cpu_count() or 1, _THREADS) // streams)
        self._busy: dict[int, _Decoder] = {}
        self._idle: list[_Decoder] = []

    def close(self) -> None:
        for decoder in (*self._busy.values(), *self._idle):
            decoder.close()

    def frames(self, episode: Episode, begin: int, times: Sequence[float]) -> Iterator[np.ndarray]:
        """Yields the frames of an episode's steps from `begin` on, whose timestamps are `times`."""
        clip = episode.clips[self._key]
        decoder = self._decoder_of(episode.number)
        with _decoding(clip.file):
            decoder.open(clip.file)
            for step, time in enumerate(times, begin):
                # Beyond the clip lie the frames of other episodes.
                inside = -decoder.tolerance <= time < clip.stop - clip.start - decoder.tolerance
                frame = decoder.frame_at(clip.start + time) if inside else None
                if frame is None:
                    raise damaged(
                        clip.file,
                        f"it has no frame at {clip.start + time:.3f} seconds for step {step} of "
                        f"the {episode.steps} in episode {episode.number}, so it has too few "
                        "frames or they do not match the timestamps",
                    )
                if _holds_depth(frame):
                    raise too_deep(clip.file, self._key)
                yield decoder.as_rgb(frame)
        if begin + len(times) == episode.steps:
            self._idle.append(self._busy.pop(episode.number))

    def _decoder_of(self, episode: int) -> "_Decoder":
        """Returns the episode's decoder, after finding one for it if it has none."""
        if episode not in self._busy:
            if self._idle:
                decoder = self._idle.pop()
            elif len(self._busy) < _DECODERS:
                decoder = _Decoder(self._fps, self._threads)
            else:  # The episodes take turns, so the one that came last is needed latest.
                _, decoder = self._busy.popitem()
            self._busy[episode] = decoder
        return self._busy[episode]


class _Decoder:
    """A position in one video. It seeks only for a frame that is not the next step's."""

    def __init__(self, fps: float, threads: int) -> None:
        from av.video.reformatter import VideoReformatter

        self._fps = fps
        self._threads = threads
        self._reformatter = VideoReformatter()
        self._file: pathlib.Path | None = None
        self._container: Any = None
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None
        """The frame that was decoded last, or None at the end of the video."""

    def close(self) -> None:
        self._frames = iter(())
        self._frame = None
        self._file = None
        if self._container is not None:
            self._container.close()
            self._container = None

    def open(self, file: pathlib.Path) -> None:
        """Opens `file`, unless it is open already, and sets `tolerance` in seconds."""
        import av

        if file == self._file:
            return
        self.close()
        self._container = av.open(str(file), metadata_errors="ignore")
        if not self._container.streams.video:
            raise damaged(file, "it holds no video")
        self._stream = self._container.streams.video[0]
        context = self._stream.codec_context
        if context is None:
            raise damaged(file, "its codec is unknown to the installed av")
        context.thread_count = self._threads
        context.options = {"err_detect": "explode"}  # Or else FFmpeg paints over damaged parts.
        self.tolerance = _TOLERANCE / max(self._fps, float(self._stream.average_rate or 0))
        self._file = file

    def frame_at(self, time: float) -> Any:
        """Returns the frame that is shown at `time` seconds, or None if the video has none."""
        ahead = math.inf if self._frame is None else time - self._frame.time
        if not -self.tolerance <= ahead <= 1.5 / self._fps:
            self._seek(time)
        while self._frame is not None and self._frame.time < time - self.tolerance:
            self._advance()
        if self._frame is None or self._frame.time > time + self.tolerance:
            return None
        return self._frame

    def as_rgb(self, frame: Any) -> np.ndarray:
        return self._reformatter.reformat(frame, format="rgb24").to_ndarray()

    def _seek(self, time: float) -> None:
        """Goes to a key frame that is not after `time`, or else to the video's first frame."""
        latest = time + self.tolerance
        margin = 0.0
        while True:
            target = max(latest - margin, 0.0)
            self._container.seek(int(target / self._stream.time_base), stream=self._stream)
            self._frames = self._container.decode(self._stream)
            self._advance()
            if target == 0 or (self._frame is not None and self._frame.time <= latest):
                return
            # A video that stores frames out of order can land after the target.
            margin = 2 * margin + 1 / self._fps

    def _advance(self) -> None:
        self._frame = next(self._frames, None)
        if self._frame is None:
            return
        if self._frame.time is None:
            raise damaged(self._file, "its frames have no timestamps")
        if self._frame.is_corrupt:
            raise damaged(self._file, f"its frame at {self._frame.time:.3f} seconds is corrupt")


def _holds_depth(frame: Any) -> bool:
    """Returns whether a frame has more bits than a grey picture's 8, or a colour picture's 10."""
    channels = frame.format.components
    return channels[0].bits > (8 if len(channels) == 1 else 10)


@contextlib.contextmanager
def _decoding(file: pathlib.Path) -> Iterator[None]:
    """Blames `file` for FFmpeg's errors, unless the machine is at fault."""
    import av

    try:
        yield
    except MemoryError as error:
        error.add_note(f"{file} could not be decoded. If there is free memory, it is damaged.")
        raise
    except av.FFmpegError as error:
        if error.errno in _MACHINE_ERRORS:
            raise_if_machine_failed(file, error)
        raise damaged(file, f"it cannot be decoded ({error.strerror})") from error
