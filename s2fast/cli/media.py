"""Reads and writes image and video files. An image is a sequence of one frame."""

import math
import struct
import subprocess
import tempfile
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from s2fast.cli.console import summarize_error
from s2fast.cli.flags import MAX_SIDE
from s2fast.errors import OptionError
from s2fast.utils.patching import patch_attribute

PNG_SIGNATURE, PNG_END_CHUNK = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"
MP4_SIGNATURE = b"\0\0\0 ftypisom"  # as ffmpeg writes it


@dataclass(frozen=True)
class Audio:
    """The audio track of a video.

    Attributes:
        samples: Floats in [-1, 1], of shape (channels, samples).
        fps: The frame rate at which the video is synchronized with the samples.
    """

    samples: np.ndarray
    sample_rate: int
    fps: float


@dataclass(frozen=True)
class Media:
    """The result of a pipeline call. `frames` is uint8 of shape (frames, height, width, 3)."""

    frames: np.ndarray
    audio: Audio | None = None


def save_frames(frames: np.ndarray, path: Path, fps: int | None, audio: Audio | None = None) -> None:
    """Write uint8 `frames` of shape (frames, height, width, 3) as an H.264 video, or as an image if `fps` is None."""
    if not fps:
        Image.fromarray(frames[0]).save(path)
        return
    # ffmpeg is run directly, because imageio's writer ignores its exit status and resizes to multiples of 16.
    input_options = f"-f rawvideo -pix_fmt rgb24 -s {frames.shape[2]}x{frames.shape[1]} -r {fps} -i -"
    output_options = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -vcodec libx264 -pix_fmt yuv420p -crf 10"
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        audio_options = _write_audio_input(audio, Path(directory, "audio"), fps) if audio else []
        arguments = [*input_options.split(), *audio_options, *output_options.split(), _to_ffmpeg_url(path)]
        message = _run_ffmpeg(arguments, frames.tobytes()) or _find_video_error(path)
    if message:
        raise OSError(f"ffmpeg could not write {path.name} ({message}). Check for a full disk or a file-size limit.")


def is_complete_result(path: Path) -> bool:
    """Return True if `path` has an image or a video in any format, and False if it is missing or a truncated result.

    Raises:
        OptionError: For any other content, which may be a user's file in a format that cannot be read here.
    """
    if not path.exists() or (_is_truncated_mp4 if path.suffix == ".mp4" else _is_truncated_png)(path):
        return False
    if not _is_valid_image(path) and (path.suffix != ".mp4" or _find_video_error(path)):
        raise OptionError(
            f"{path} exists, and cannot be read as an image or a video. Delete or rename it to generate it again."
        )
    return True


def read_frames(path: Path, max_frames: int | None = None) -> list[Image.Image]:
    """Return the first `max_frames` frames of an image or video file, as RGB or RGBA, with EXIF rotation applied."""
    try:
        try:
            with _raise_pixel_limit(), Image.open(path) as image:
                # MPO is a camera's JPEG, whose further frames are previews.
                frames = islice(ImageSequence.Iterator(image), 1 if image.format == "MPO" else max_frames)
                return [_convert_to_8_bit(ImageOps.exif_transpose(frame)) for frame in frames]
        except UnidentifiedImageError:
            return _read_video(path, max_frames)
    except (OSError, ValueError, RuntimeError, SyntaxError, Image.DecompressionBombError) as error:
        raise OptionError(f"{path} cannot be read as an image or a video: {summarize_error(error)}") from None


def read_frame_rate(path: Path) -> float:
    """Return the frames per second of a file that `read_frames` accepts, or 0 if it has no frame rate."""
    import imageio_ffmpeg

    with suppress(OSError), closing(imageio_ffmpeg.read_frames(_to_ffmpeg_url(path))) as stream:
        return next(stream)["fps"]
    return 0


def _write_audio_input(audio: Audio, path: Path, fps: int) -> list[str]:
    """Write the samples to `path`, and return the ffmpeg arguments that add them to a video that plays at `fps`."""
    path.write_bytes(audio.samples.T.clip(-1, 1).astype("<f4").tobytes())
    arguments = [*f"-f f32le -ar {audio.sample_rate} -ac {len(audio.samples)} -i".split(), _to_ffmpeg_url(path)]
    if (speed := fps / audio.fps) != 1:
        filter_count = math.ceil(abs(math.log2(speed)))  # each `atempo` takes a factor from 0.5 to 2
        arguments += ["-af", ",".join([f"atempo={speed ** (1 / filter_count)}"] * filter_count)]
    return [*arguments, "-acodec", "aac", "-b:a", "192k"]


def _raise_pixel_limit() -> AbstractContextManager[None]:
    """Return a context in which Pillow opens the largest result. By default it rejects that as a decompression bomb."""
    return patch_attribute([Image], "MAX_IMAGE_PIXELS", lambda *_: MAX_SIDE**2)


def _is_valid_image(path: Path) -> bool:
    try:
        with _raise_pixel_limit(), Image.open(path) as image:
            image.verify()
    except Image.DecompressionBombError:  # a user has upscaled the result
        return True
    except (SyntaxError, ValueError):
        return False
    except OSError as error:
        if error.errno:  # an I/O error says nothing about the file; Pillow's decoding errors have no errno
            raise
        return False
    return True


def _is_truncated_png(path: Path) -> bool:
    content = path.read_bytes()
    return PNG_SIGNATURE.startswith(content[: len(PNG_SIGNATURE)]) and content.rfind(PNG_END_CHUNK) < 0


def _is_truncated_mp4(path: Path) -> bool:
    """Return whether the file starts like a result, and lacks a complete `moov` box, with which a result ends."""
    with path.open("rb") as file:
        if not MP4_SIGNATURE.startswith(file.read(len(MP4_SIGNATURE))):
            return False
        file_size, offset = path.stat().st_size, 0
        while offset + 8 <= file_size:
            file.seek(offset)
            size, box_type, large_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\xff"))
            offset += max(8, large_size if size == 1 else size or file_size - offset)  # 0 means "to the end"
            if box_type == b"moov":
                return offset > file_size
    return True


def _read_video(path: Path, max_frames: int | None) -> list[Image.Image]:
    import imageio_ffmpeg

    if message := _find_video_error(path):
        raise ValueError(message)
    output_options = ["-frames:v", str(max_frames)] if max_frames else []
    with closing(imageio_ffmpeg.read_frames(_to_ffmpeg_url(path), output_params=output_options)) as stream:
        size = next(stream)["size"]
        return [Image.frombytes("RGB", size, frame) for frame in stream]


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grayscale instead of scaling it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _find_video_error(path: Path) -> str | None:
    """Demux the first video stream without decoding it, and return ffmpeg's error message, or None."""
    return _run_ffmpeg(["-i", _to_ffmpeg_url(path), "-map", "0:v:0", "-c", "copy", "-f", "null", "-"])


def _to_ffmpeg_url(path: Path) -> str:
    return f"file:{path.absolute()}"  # without a scheme, ffmpeg reads the text before a colon as a protocol


def _run_ffmpeg(arguments: list[str], stdin: bytes = b"") -> str | None:
    """Return the last line of ffmpeg's error output, or None if it succeeds."""
    import imageio_ffmpeg

    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-xerror", *arguments]
    process = subprocess.run(command, input=stdin, capture_output=True)
    if not process.returncode:
        return None
    return process.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {process.returncode}"
