"""Images and video. A source is checked when the call is made, and read only when its prompt's turn comes."""

import base64
import binascii
import ctypes
import dataclasses
import http.client
import io
import os
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Mapping
from typing import Any

from . import _abi as abi
from . import _values as values
from .errors import InvalidArgumentError, NotFoundError, TransferError, UnsupportedError, UpdraftError

# How PNG, JPEG and WebP files begin in base64.
_BASE64_STARTS = ("iVBORw", "/9j/", "UklGR")
_FRAMES_URI = "data:video/jpeg;base64,"


@dataclasses.dataclass(frozen=True)
class Reading:
    """How an Engine reads its sources."""

    max_bytes: int
    seconds: float

    # Pillow reads a file when its pixels are first needed, which two calls must not do at once.
    pillow_lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


def _decode_base64(name: str, text: str) -> bytes:
    digits = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise InvalidArgumentError(f"{name} is not valid base64") from None


def _read_stream(name: str, stream: io.BufferedIOBase, max_bytes: int, deadline: float) -> bytes:
    data = bytearray()
    while chunk := stream.read1(1 << 20):
        data += chunk
        if len(data) > max_bytes:
            raise InvalidArgumentError(f"{name} has over {max_bytes} bytes; see media_max_bytes")
        if time.monotonic() > deadline:
            raise TimeoutError("timed out; see media_timeout")
    return bytes(data)


class Source:
    """One image or frame."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self._data: bytes | None = None
        self._path = self._url = ""
        self._pillow_image: Any = None
        if isinstance(value, Mapping) and "format" in value:
            raise UnsupportedError(
                f"{name}: a processor's output or an embedding is not taken; give the image"
            )
        value = value.get("url", value) if isinstance(value, Mapping) else getattr(value, "url", value)
        if isinstance(value, bytes | bytearray | memoryview):
            self._data = bytes(value)
        elif isinstance(value, os.PathLike):
            self._set_path(os.fsdecode(value))
        elif isinstance(value, str):
            self._set_string(value)
        elif hasattr(value, "getbands"):
            self._pillow_image = value
        else:
            raise values.wrong_type(name, "a path, a URL, base64, a file's bytes or a Pillow image", value)

    def _set_path(self, path: str) -> None:
        if not os.path.isfile(path):
            raise NotFoundError(f"{self.name}: there is no file {path[:200]!r}")
        self._path = os.path.abspath(path)

    def _set_string(self, text: str) -> None:
        start = text[:8].lower()
        if start.startswith("data:"):
            head, _, payload = text.partition(",")
            if not head.lower().endswith(";base64"):
                raise InvalidArgumentError(f"{self.name}: a data URI must begin like data:image/png;base64,")
            self._data = _decode_base64(self.name, payload)
        elif start.startswith(("http://", "https://")):
            self._url = text
        elif start.startswith("file://"):
            self._set_path(urllib.parse.unquote(text[len("file://") :].removeprefix("localhost")))
        elif text.startswith(_BASE64_STARTS) and not os.path.isfile(text):
            self._data = _decode_base64(self.name, text)
        else:
            self._set_path(text)

    def _encode_pillow_image(self, lock: threading.Lock) -> bytes:
        image, file = self._pillow_image, io.BytesIO()
        is_transparent = not {"A", "a"}.isdisjoint(image.getbands()) or "transparency" in image.info
        with lock:
            pixels = image.convert("RGBA" if is_transparent else "RGB")
        pixels.save(file, "PNG", compress_level=0, exif=b"")
        return file.getvalue()

    def read(self, reading: Reading) -> bytes:
        if self._data is not None:
            return self._data
        if self._pillow_image is not None:
            return self._encode_pillow_image(reading.pillow_lock)
        try:
            if self._path:
                with open(self._path, "rb") as file:
                    return _read_stream(self.name, file, reading.max_bytes, float("inf"))
            deadline = time.monotonic() + reading.seconds
            request = urllib.request.Request(self._url, headers={"User-Agent": "updraft"})
            with urllib.request.urlopen(request, timeout=reading.seconds) as response:
                return _read_stream(self.name, response, reading.max_bytes, deadline)
        except UpdraftError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise TransferError(f"{self.name} cannot be read: {error}") from error


@dataclasses.dataclass
class Picture:
    """An image, or a video's frames."""

    name: str
    sources: list[Source]
    options: abi.ImageOptions
    is_video: bool


def _fps(name: str, value: Any) -> float:
    if (fps := values.real(name, value)) <= 0:
        raise InvalidArgumentError(f"{name} must be above 0")
    return fps


def read_options(config: Any) -> abi.ImageOptions:
    options = abi.ImageOptions(ctypes.sizeof(abi.ImageOptions))
    if config is not None and not isinstance(config, Mapping):
        raise values.wrong_type("images_config", "a dict", config)
    for key, value in (config or {}).items():
        name = f"images_config.{key}"
        if key not in ("image_mode", "max_tiles", "min_pixels", "max_pixels", "fps"):
            raise InvalidArgumentError(
                f"{name} is none of image_mode, max_tiles, min_pixels, max_pixels and fps"
            )
        if value is None:
            continue
        if key == "image_mode":
            options.image_mode = values.c_string(name, values.utf8(name, value))
        else:
            setattr(options, key, _fps(name, value) if key == "fps" else values.count(name, value, 1))
    return options


def _is_video(value: Any) -> bool:
    """Rather than one frame."""
    if isinstance(value, Mapping) and "frames" not in value:
        value = value.get("url")
    return (
        isinstance(value, Mapping)
        or values.is_list(value)
        or (isinstance(value, str) and value.startswith(_FRAMES_URI))
    )


def is_one_video(value: Any) -> bool:
    """Rather than a list of videos, or of what each prompt has."""
    return not values.is_list(value) or not (len(value) == 0 or value[0] is None or _is_video(value[0]))


def _video(name: str, value: Any, options: abi.ImageOptions) -> Picture:
    if isinstance(value, Mapping):
        if value.get("fps") is not None:
            options = abi.ImageOptions(**{field: getattr(options, field) for field, *_ in options._fields_})
            options.fps = _fps(f"{name}.fps", value["fps"])
        value = value.get("frames", value.get("url"))
    if isinstance(value, str) and value.startswith(_FRAMES_URI):
        value = [_decode_base64(name, frame) for frame in value.removeprefix(_FRAMES_URI).split(",")]
    if not values.is_list(value):
        raise UnsupportedError(f"{name}: Updraft does not decode video files; give a list of its frames")
    return Picture(name, [Source(f"{name}[{i}]", frame) for i, frame in enumerate(value)], options, True)


def _named(name: str, value: Any, is_one: bool) -> list[tuple[str, Any]]:
    if values.is_unset(value):
        return []
    return [(name, value)] if is_one else [(f"{name}[{i}]", item) for i, item in enumerate(value)]


def list_pictures(images: Any, videos: Any, options: abi.ImageOptions) -> list[Picture]:
    """Those of one prompt."""
    return [
        *(
            Picture(name, [Source(name, image)], options, False)
            for name, image in _named("image_data", images, not values.is_list(images))
        ),
        *(_video(name, video, options) for name, video in _named("video_data", videos, is_one_video(videos))),
    ]


def _add(media: int, picture: Picture, contents: list[bytes]) -> None:
    files = (abi.File * len(contents))(*(abi.File(data, len(data)) for data in contents))
    try:
        if picture.is_video:
            abi.media_add_video(media, files, len(files), picture.options)
        else:
            abi.media_add_image(media, files[0], picture.options)
    except UpdraftError as error:
        raise type(error)(f"{picture.name}: {error}") from None


def decode(engine: int, pictures: list[Picture], contents: list[list[bytes]]) -> int | None:
    """A ud_media for the caller to free, or None for no pictures."""
    if not pictures:
        return None
    media: int = abi.media_new(engine)
    try:
        for picture, files in zip(pictures, contents, strict=True):
            _add(media, picture, files)
    except BaseException:
        abi.media_free(media)
        raise
    return media
