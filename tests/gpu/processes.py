"""Finds and kills a child process together with its descendants."""

from contextlib import suppress

import psutil


def get_process_tree(pid: int) -> list[psutil.Process]:
    """Return the process and its descendants, or an empty list if it has exited."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill_process_tree(pid: int) -> None:
    for process in get_process_tree(pid):
        with suppress(psutil.NoSuchProcess):
            process.kill()
