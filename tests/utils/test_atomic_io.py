import errno
from itertools import count

import pytest

from s2fast.utils.atomic_io import prepare_directory, replace_files_atomically, write_atomically
from tests.support.commands import read_directory
from tests.support.write_faults import call_before_each_write


@pytest.mark.parametrize("first_failing_write", range(12))
def test_persistent_io_errors_leave_all_old_or_all_new_files(tmp_path, monkeypatch, first_failing_write):
    prepare_directory(directory := tmp_path / "outputs")
    for name in "ab":
        (directory / name).write_text("old")
    write_indices = count()

    def fail_write():
        if next(write_indices) >= first_failing_write:
            raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(OSError), replace_files_atomically(directory) as staging:
        for name in "ab":
            (staging / name).write_text("new")
        call_before_each_write(patch, fail_write)
        if first_failing_write > 7:  # past the last write of a commit, so the rollback is tested instead
            raise OSError
    prepare_directory(directory)
    assert read_directory(directory) in ({"a": b"old", "b": b"old"}, {"a": b"new", "b": b"new"})


def test_a_conflicting_or_interrupted_write_preserves_the_existing_file(tmp_path):
    path = tmp_path / "a.png"
    with pytest.raises(FileExistsError), write_atomically(path, overwrite=False) as staged_path:
        staged_path.write_text("staged")
        path.write_text("concurrent")
    with pytest.raises(KeyboardInterrupt), write_atomically(path, overwrite=True) as staged_path:
        staged_path.write_text("partial")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a.png", "concurrent")]


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def test_prepare_directory_removes_only_unlocked_staging_directories(tmp_path):
    create_files(tmp_path, ".s2fast-0123456789ab/new/a.png")
    with write_atomically(tmp_path / "a.txt", overwrite=False) as staged_path:
        staged_path.write_text("complete")
        prepare_directory(tmp_path)
    assert read_directory(tmp_path) == {"a.txt": b"complete"}


def test_prepare_directory_recovers_the_files_of_dead_processes(tmp_path):
    create_files(tmp_path, ".s2fast-compare.lock", ".s2fast-aaaaaaaaaaaa.lock")
    create_files(tmp_path / ".s2fast-0123456789ab", "old/a.png", "new/a.png", ".DS_Store")
    create_files(tmp_path / ".s2fast-ba9876543210", "old/b.png", "due/b.png")
    (tmp_path / ".s2fast-bbbbbbbbbbbb").mkdir()
    prepare_directory(tmp_path)
    assert read_directory(tmp_path) == {"a.png": b"old/a.png", "b.png": b"due/b.png"} and not list(tmp_path.glob(".*"))


def test_prepare_directory_preserves_other_files_with_the_hidden_prefix(tmp_path):
    names = ["notes/notes.txt", "notes.lock", "backup/old/a.png", "compare/old/a.png", "202601011200/notes.txt"]
    names += ["settings/manifest.json", "thoughts/draft.md", "202601021200/.env", "mymodels/transformer/a.safetensors"]
    create_files(tmp_path, "linked/old/a.png", *(f".s2fast-{name}" for name in names))
    (tmp_path / ".s2fast-settings").chmod(0o700)
    (tmp_path / ".s2fast-0123456789ab").symlink_to("linked")
    expected = read_directory(tmp_path)
    prepare_directory(tmp_path)
    assert read_directory(tmp_path) == expected
