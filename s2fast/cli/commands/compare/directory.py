"""The output directory of a comparison.

It always holds one consistent comparison. New results are saved in `unfinished/`, and replace it atomically once the
grid is complete.
"""

import hashlib
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from s2fast.cli.commands.compare.document import RESULT_FILE_PATTERN, build_document, iter_document_cells
from s2fast.cli.commands.compare.grid import Cell, Grid
from s2fast.cli.commands.compare.page import render_page
from s2fast.cli.commands.compare.settings_files import BEST_SETTINGS_FILE
from s2fast.cli.commands.compare.summary import Summary
from s2fast.cli.media import Media, is_complete_result
from s2fast.cli.records import (
    RECORD_READ_ERRORS,
    backfill_model_hash,
    describe_differences,
    get_resume_key,
    get_resume_settings,
    read_record,
    save_result,
)
from s2fast.errors import OptionError
from s2fast.options import Seed
from s2fast.settings import SETTINGS_FILE_NAME
from s2fast.utils.atomic_io import (
    COMPARE_LOCK_NAME,
    encode_json,
    hold_file_lock,
    prepare_directory,
    read_json,
    replace_files_atomically,
    write_atomically,
)

PAGE_FILE, DOCUMENT_FILE, PROMPTS_FILE = "index.html", "comparison.json", "prompts.json"
UNFINISHED_DIRECTORY = "unfinished"
UNFINISHED_FILE_PATTERN = re.compile(r"[0-9a-f]{24}\.(png|mp4|json)")


class ComparisonDirectory:
    """Reads and writes the files of `grid` under `root`. Use `open_comparison_directory` to create one."""

    def __init__(self, root: Path, grid: Grid, overwrite: bool) -> None:
        self.root, self.grid, self.overwrite = root, grid, overwrite
        self.unfinished_directory = root / UNFINISHED_DIRECTORY
        self.replaceable_paths: set[Path] = set()  # the files of the previous comparison

    def resume_grid(self) -> None:
        """Mark each cell that has a valid result, published or unfinished, as complete."""
        stored_cells = self._read_stored_cells()
        self.replaceable_paths |= self._list_replaceable_paths(stored_cells)
        if not self.overwrite:
            self._reject_data_loss(stored_cells)
        if self.unfinished_directory.is_dir():
            prepare_directory(self.unfinished_directory)
        reusable_cells = defaultdict[str, list[Cell]](list)  # by resume key
        for stored in (*([] if self.overwrite else stored_cells), *self._read_unfinished_cells()):
            reusable_cells[get_resume_key(stored.record)].append(stored)
        for cell, final_path in self._get_final_paths().items():
            # A repeated prompt has several stored results, each of which stays in its own row.
            candidates = sorted(reusable_cells[get_resume_key(cell.record)], key=lambda other: other.path != final_path)
            if match := next((other for other in candidates if other.path and is_complete_result(other.path)), None):
                cell.reuse_result(match)

    def save_cell(self, cell: Cell, media: Media) -> None:
        """Write a new result to `unfinished/`, and mark `cell` as complete."""
        self.unfinished_directory.mkdir(exist_ok=True)
        path = self._get_unfinished_path(cell)
        save_result(media, cell.record | {"seconds": cell.seconds, "run": cell.run}, path)
        cell.path = path

    def write_unfinished_page(self) -> None:
        """Write a page with the complete cells, if any of them is not published yet."""
        if any(cell.path and cell.path.parent == self.unfinished_directory for cell in self.grid.cells):
            page_path, cell_paths = self.unfinished_directory / PAGE_FILE, {cell: cell.path for cell in self.grid.cells}
            with write_atomically(page_path, overwrite=True) as staged_path:
                staged_path.write_bytes(render_page(self.grid, None, cell_paths, self.unfinished_directory))
            print(f"The results so far are in {page_path}. The next run reuses them.")

    def publish_comparison(self, summary: Summary, settings_files: Mapping[Path, bytes]) -> None:
        """Atomically replace the previous comparison with the complete grid, and delete its unfinished files."""
        final_paths = self._get_final_paths()
        unchanged_paths = {path for cell, path in final_paths.items() if cell.path == path}
        grid_keys = {get_resume_key(cell.record) for cell in final_paths}
        unfinished_cells = [cell for cell in self._read_unfinished_cells() if get_resume_key(cell.record) in grid_keys]
        grid_stems = {Path(cell.file_name).stem for cell in unfinished_cells}
        obsolete_paths = [*(self.replaceable_paths - unchanged_paths), self.unfinished_directory / PAGE_FILE]
        obsolete_paths += [
            path
            for path in self.unfinished_directory.glob("*")
            if UNFINISHED_FILE_PATTERN.fullmatch(path.name) and (self.overwrite or path.stem in grid_stems)
        ]
        with replace_files_atomically(self.root, remove=obsolete_paths) as staging_directory:
            for setting in self.grid.settings:
                (staging_directory / setting.directory_name).mkdir()
                prompts = {cell.file_name: cell.record["prompt"] for cell in setting.cells}
                (staging_directory / setting.directory_name / PROMPTS_FILE).write_bytes(encode_json(prompts))
            for path, content in settings_files.items():
                (staging_directory / path).write_bytes(content)
            for cell, path in final_paths.items():
                # Results are copied, not moved, because uncommitted files are discarded if the process is killed.
                if cell.path and path not in unchanged_paths:
                    shutil.copy2(cell.path, staging_directory / path.relative_to(self.root))
            (staging_directory / DOCUMENT_FILE).write_bytes(encode_json(build_document(self.grid, summary)))
            (staging_directory / PAGE_FILE).write_bytes(render_page(self.grid, summary, final_paths, self.root))

    def _read_stored_cells(self) -> list[Cell]:
        """Return the cells in `comparison.json`, or [] if it is missing or invalid.

        Also set `grid.scorer_name`, and add the comparison's settings files to `replaceable_paths`.
        """
        with suppress(*RECORD_READ_ERRORS):
            document = backfill_model_hash(read_json(self.root / DOCUMENT_FILE), self.grid.base_record)
            cells = list(iter_document_cells(document, self.root))
            for cell in cells:
                get_resume_key(cell.record)  # raises for an invalid record
            self.grid.scorer_name = document.get("scorer")
            if "chosen" in document:  # a comparison from before release 0.9.0 has no settings files
                self.replaceable_paths |= {cell.path.with_name(SETTINGS_FILE_NAME) for cell in cells if cell.path}
            if document.get("chosen"):
                self.replaceable_paths.add(self.root / BEST_SETTINGS_FILE)
            return cells
        return []

    def _read_unfinished_cells(self) -> Iterator[Cell]:
        """Yield a cell for each record in `unfinished/`. The file names of earlier releases hash other settings."""
        for record_path in sorted(self.unfinished_directory.glob("*.json")):
            if UNFINISHED_FILE_PATTERN.fullmatch(record_path.name) and (record := read_record(record_path)):
                path = record_path.with_suffix(".mp4" if record["fps"] else ".png")
                record = backfill_model_hash(record, self.grid.base_record)
                yield Cell(record, path.name, path, record["seconds"], record["run"])

    def _list_replaceable_paths(self, stored_cells: list[Cell]) -> set[Path]:
        paths = {path for cell in stored_cells if cell.path for path in (cell.path, cell.path.with_name(PROMPTS_FILE))}
        if stored_cells:
            paths |= {self.root / PAGE_FILE, self.root / DOCUMENT_FILE}
        if self.overwrite:  # unlisted results are deleted too, because an external tool would score the whole directory
            for name in {"cfg", "s2", *(setting.directory_name for setting in self.grid.settings)}:
                paths |= {path for path in (self.root / name).glob("*") if RESULT_FILE_PATTERN.fullmatch(path.name)}
                paths |= {self.root / name / PROMPTS_FILE, self.root / name / SETTINGS_FILE_NAME}
            paths.add(self.root / BEST_SETTINGS_FILE)
        return paths

    def _reject_data_loss(self, stored_cells: list[Cell]) -> None:
        """Raise `OptionError` if publishing would delete a stored result, or overwrite an unrelated file."""
        grid_keys = {get_resume_key(cell.record) for cell in self.grid.cells}
        for cell in stored_cells:
            if get_resume_key(cell.record) not in grid_keys:
                is_stock = cell.run is None
                candidates = (setting for setting in self.grid.settings if (setting.options is None) == is_stock)
                differences = (describe_differences(cell.record, setting.cells[0].record) for setting in candidates)
                raise OptionError(
                    f"{cell.path} is not part of this comparison (it differs in {min(differences, key=len)}). "
                    "Pass --overwrite, or another --out."
                )
        result_paths = self._get_final_paths().values()
        root_paths = [self.root / name for name in (DOCUMENT_FILE, PAGE_FILE, BEST_SETTINGS_FILE)]
        json_paths = {path.with_name(name) for path in result_paths for name in (PROMPTS_FILE, SETTINGS_FILE_NAME)}
        for path in (*root_paths, *result_paths, *json_paths):
            if path.exists() and path not in self.replaceable_paths:
                raise OptionError(
                    f"{path} exists, and is not part of a comparison that can be resumed. "
                    "Pass --overwrite, or another --out."
                )

    def _get_final_paths(self) -> dict[Cell, Path]:
        return {
            cell: self.root / setting.directory_name / cell.file_name
            for setting in self.grid.settings
            for cell in setting.cells
        }

    def _get_unfinished_path(self, cell: Cell) -> Path:
        """Return a path that is derived from the cell's settings, so that it differs from that of any other grid."""
        stem = hashlib.sha256(get_resume_key(cell.record).encode()).hexdigest()[:24]
        return (self.unfinished_directory / stem).with_suffix(Path(cell.file_name).suffix)


def read_stored_s2_seed(root: Path) -> Seed | None:
    """Return the `s2_seed` of the comparison in `root`, or else of its newest unfinished result, or else None."""
    record_paths = sorted((root / UNFINISHED_DIRECTORY).glob("*.json"), key=lambda path: -path.stat().st_mtime)
    for path in (root / DOCUMENT_FILE, *record_paths):
        with suppress(OSError, *RECORD_READ_ERRORS):
            return get_resume_settings(read_json(path))["s2_seed"]
    return None


@contextmanager
def open_comparison_directory(root: Path, grid: Grid, overwrite: bool) -> Iterator[ComparisonDirectory]:
    """Lock `root` against other processes, and mark the cells of `grid` that it already has as complete."""
    prepare_directory(root)
    try:
        with hold_file_lock(root / COMPARE_LOCK_NAME, blocking=False):
            directory = ComparisonDirectory(root, grid, overwrite)
            directory.resume_grid()
            yield directory
    except Timeout:
        raise OptionError(f"Another s2fast compare is writing to {root}. Wait for it, or pass another --out.") from None
