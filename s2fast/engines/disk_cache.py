"""The disk cache for graphs and engines. Each file is a SHA-256 checksum of its key and content, then the content."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from s2fast.errors import BackendError
from s2fast.utils.atomic_io import prepare_directory, write_atomically

CHECKSUM_SIZE = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    """Return `$S2FAST_CACHE`, or s2fast's directory in the platform's user cache."""
    if directory := os.environ.get("S2FAST_CACHE"):
        return Path(directory)
    from platformdirs import user_cache_path

    return user_cache_path("s2fast", appauthor=False)


def load_or_build[T](key: bytes, build: Callable[[], bytes], load: Callable[[bytes], T | None]) -> T:
    """Return `load(content)`, where the content is the cached or the new result of `build()` for `key`.

    `load` never receives a corrupt file or one for another key. If it returns None for cached content, the content is
    rebuilt. Concurrent processes build each key only once.
    """
    path = get_cache_directory() / f"{hashlib.sha256(key).hexdigest()}.bin"
    if (result := _load_entry(path, key, load)) is not None:
        return result
    with ExitStack() as stack:
        with _warn_if_unwritable(path.parent):
            prepare_directory(path.parent)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if (result := _load_entry(path, key, load)) is not None:  # another process built it before the lock was free
            return result
        content = build()
        if (result := load(content)) is None:
            raise BackendError("A newly built engine failed to load; see its runtime's log. Use backend='auto'.")
        with _warn_if_unwritable(path.parent), write_atomically(path, overwrite=True) as staging_path:
            staging_path.write_bytes(_compute_checksum(key, content) + content)
    return result


@contextmanager
def _warn_if_unwritable(directory: Path) -> Iterator[None]:
    """Log an `OSError` instead of raising it, since engines also work without the cache."""
    try:
        yield
    except OSError as error:
        message = "Cannot write to the cache directory %s (%s). Set S2FAST_CACHE to a writable directory."
        logging.getLogger("s2fast").warning(message, directory, error)


def _load_entry[T](path: Path, key: bytes, load: Callable[[bytes], T | None]) -> T | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, content = data[:CHECKSUM_SIZE], data[CHECKSUM_SIZE:]
    return load(content) if checksum == _compute_checksum(key, content) else None


def _compute_checksum(key: bytes, content: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(key).digest() + content).digest()
