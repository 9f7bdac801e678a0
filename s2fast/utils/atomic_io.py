"""Atomic file writes, which survive errors, a full disk and a killed process.

Files are written in a hidden staging directory beside their destination, on which the writing process holds a file
lock. `prepare_directory` recovers and removes the staging directories whose process has died.
"""

import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

HIDDEN_PREFIX = ".s2fast-"
# The subdirectories of a staging directory. Renaming _PENDING to _COMMITTED is the commit point: it happens once every
# replaced file is in _BACKUP, and tells a recovering process to roll forward. The values are an on-disk format.
_PENDING, _COMMITTED, _BACKUP = "new", "due", "old"
COMPARE_LOCK_NAME = f"{HIDDEN_PREFIX}compare"
_STAGING_NAME_PATTERN = re.compile(r"\.s2fast-[0-9a-f]{12}")
_FILE_MANAGER_NAMES = (".DS_Store", ".directory", "Thumbs.db", "desktop.ini")  # created when a directory is viewed


def prepare_directory(directory: Path) -> None:
    """Create `directory`, raise `OSError` if it is not writable, and recover the writes of dead processes in it."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=directory, prefix=HIDDEN_PREFIX).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(directory)) from None
    for name in {path.name.removesuffix(".lock") for path in directory.glob(f"{HIDDEN_PREFIX}*")}:
        if name == COMPARE_LOCK_NAME or _STAGING_NAME_PATTERN.fullmatch(name):
            # Releasing the lock also removes a dead process's lock file.
            with suppress(Timeout, PermissionError), hold_file_lock(directory / name, blocking=False):
                if _is_staging_directory(directory / name):
                    _recover_staging_directory(directory / name)


@contextmanager
def hold_file_lock(path: Path, blocking: bool = True) -> Iterator[None]:
    """Hold an inter-process lock on `<path>.lock`. If it is held and `blocking` is false, raise `filelock.Timeout`.

    The operating system releases the lock if this process dies.
    """
    lock_path = path.with_name(f"{path.name}.lock")
    lock = FileLock(lock_path, blocking=blocking).acquire()
    try:
        with lock:
            yield
    finally:
        with suppress(OSError):
            lock_path.unlink()


@contextmanager
def write_atomically(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path, and rename its file to `path` if the block succeeds.

    Raises:
        FileExistsError: If `overwrite` is false and `path` exists when the block ends.
    """
    with _open_staging_directory(path.parent) as staging_directory:
        yield (staged_path := staging_directory / _PENDING / path.name)
        _sync_file(staged_path)
        if not overwrite:
            path.touch(exist_ok=False)  # another process may have created it in the meantime
        try:
            staged_path.replace(path)
        finally:
            if not overwrite and staged_path.exists():
                path.unlink()


@contextmanager
def replace_files_atomically(directory: Path, remove: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield an empty directory. If the block succeeds, move its files into `directory` and delete those in `remove`.

    Either all of that happens or none, and `directory` never holds a mix of old and new files. If the process dies
    during the renames, the next `prepare_directory` completes or reverts them.
    """
    with _open_staging_directory(directory) as staging_directory:
        pending, committed = staging_directory / _PENDING, staging_directory / _COMMITTED
        yield pending
        new_names = _list_files(pending)
        for name in new_names:
            _sync_file(pending / name)
            if (directory / name).is_dir():
                raise IsADirectoryError(f"Cannot write the file {directory / name}: it is a directory. Remove it.")
        replaced_names = {*new_names, *(path.relative_to(directory) for path in remove)}
        existing_names = [name for name in replaced_names if os.path.lexists(directory / name)]
        _move_files(reversed(_sort_for_commit(existing_names)), directory, staging_directory / _BACKUP)
        pending.replace(committed)
        try:
            _move_files(new_names, committed, directory)
        except OSError:
            _move_files([name for name in new_names if not (committed / name).exists()], directory, committed)
            committed.replace(pending)
            raise
    for subdirectory in {directory / name.parent for name in replaced_names} - {directory}:
        with suppress(OSError):  # it is not empty
            subdirectory.rmdir()


def write_json(path: Path, value: object, overwrite: bool = True) -> None:
    with write_atomically(path, overwrite) as staged_path:
        staged_path.write_bytes(encode_json(value))


def encode_json(value: object) -> bytes:
    # A file name that is not UTF-8 has lone surrogates, whose backslash escapes are valid JSON.
    return (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig"))


@contextmanager
def _open_staging_directory(parent: Path) -> Iterator[Path]:
    with hold_file_lock(staging_directory := parent / f"{HIDDEN_PREFIX}{secrets.token_hex(6)}"):
        try:
            (staging_directory / _PENDING).mkdir(parents=True)
            yield staging_directory
        finally:
            _recover_staging_directory(staging_directory)


def _is_staging_directory(path: Path) -> bool:
    """Return whether `path` has both the name and the content of a staging directory."""
    if not _STAGING_NAME_PATTERN.fullmatch(path.name) or path.is_symlink() or not path.is_dir():
        return False
    return {child.name for child in path.iterdir()} <= {_PENDING, _COMMITTED, _BACKUP, *_FILE_MANAGER_NAMES}


def _recover_staging_directory(staging_directory: Path) -> None:
    """Roll a committed replacement forward, or any other back, and remove `staging_directory`."""
    source = staging_directory / (_COMMITTED if (staging_directory / _COMMITTED).exists() else _BACKUP)
    destination = staging_directory.parent
    _move_files([name for name in _list_files(source) if not os.path.lexists(destination / name)], source, destination)
    # _BACKUP goes first: without _COMMITTED beside it, a later recovery would restore it.
    for directory in (staging_directory / _BACKUP, staging_directory):
        shutil.rmtree(directory, ignore_errors=True)


def _list_files(directory: Path) -> list[Path]:
    """Return the relative paths of all files under `directory`, in commit order."""
    return _sort_for_commit(path.relative_to(directory) for path in directory.rglob("*") if not path.is_dir())


def _sort_for_commit(names: Iterable[Path]) -> list[Path]:
    """Sort the deepest paths first, and JSON last at each depth, so that a file appears after those it describes."""
    return sorted(names, key=lambda name: (-len(name.parts), name.suffix == ".json", name))


def _move_files(names: Iterable[Path], source: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(exist_ok=True, parents=True)
        (source / name).replace(destination / name)


def _sync_file(path: Path) -> None:
    """Call `fsync`, because some file systems report a full disk only then."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
