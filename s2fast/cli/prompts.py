"""Reads prompt files, and derives file names from prompts."""

import csv
import io
import json
import re
import reprlib
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from s2fast.errors import OptionError

MAX_SLUG_LENGTH = 40
# The accepted names of a column or key, in any case. The others apply only if "prompt" is absent.
PROMPT_FIELD_NAMES = ("prompt", "prompts", "prompt_en", "caption", "text")


def read_prompts(path: Path) -> list[str]:
    """Return the stripped prompts of a UTF-8 file. Its suffix selects the format; the default is one on each line."""
    text, source = _read_text(path), f"--prompts {path}"
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    match path.suffix.lower():
        case ".tsv" if lines:
            prompts = list(_read_table(text, "\t", source))
        case ".csv" if lines:
            # Spreadsheets write semicolons in many locales. One column is read as TSV, so its commas need no quotes.
            prompts = list(_read_table(text, max("\t,;", key=lines[min(lines)].count), source))
        case ".json" if lines:
            prompts = _read_json_document(_parse_json(text, source), source)
        case ".jsonl" | ".ndjson":
            prompts = [
                _get_json_prompt(_parse_json(line, source, number), f"{source}, line {number},")
                for number, line in lines.items()
            ]
        case _:
            prompts = [line.strip() for line in lines.values()]
    if not prompts:
        raise OptionError(f"{source} has no prompts. Write one on each line.")
    return prompts


def make_slug(text: str) -> str:
    """Return a non-empty, lowercase, hyphenated form of `text` that is safe in a file name. Any script is preserved."""
    encoding = sys.getfilesystemencoding()
    encodable_text = unicodedata.normalize("NFC", text.lower()).encode(encoding, "ignore").decode(encoding)
    words = " "
    for character in encodable_text:
        # A combining mark, such as a Hindi vowel sign, is part of the preceding word.
        is_mark = unicodedata.category(character).startswith("M") and words[-1] != " "
        words += character if character.isalnum() or character == "_" or is_mark else " "
    return "-".join(words.split())[:MAX_SLUG_LENGTH].strip("-") or "prompt"


def _read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise OptionError(f"--prompts {path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise OptionError(
            f"--prompts {path} has NUL characters from line {line_number} on. That indicates UTF-16, which Windows "
            "PowerShell's > and >> write. Save it as UTF-8."
        )
    # A concatenation of files has a byte order mark at the start of each.
    return re.sub("(?m)^\ufeff+", "", text)


def _find_prompt_field(names: Sequence[str], source: str) -> int:
    """Return the index of the prompt among `names`, the columns of a table or the keys of an object."""
    normalized_names = [name.strip().lower() for name in names]
    accepted_names = ("prompt",) if "prompt" in normalized_names else PROMPT_FIELD_NAMES
    indices = [index for index, name in enumerate(normalized_names) if name in accepted_names]
    if len(indices) != 1:
        raise OptionError(
            f"{source} must have exactly one column or key named {' or '.join(PROMPT_FIELD_NAMES)}, but has the names "
            f"{reprlib.repr(list(names))}. Name one of them prompt, or list the prompts in a .txt file."
        )
    return indices[0]


def _read_table(text: str, delimiter: str, source: str) -> Iterator[str]:
    """Yield the prompt column of a table whose first non-blank row is its header."""
    (header_number, header), *rows = _parse_table(text, delimiter, source) or [(1, [])]
    column = _find_prompt_field(header, f"{source}, line {header_number},")
    for line_number, row in rows:
        if any(row[len(header) :]):
            raise OptionError(
                f"{source}, line {line_number}, has {len(row)} fields, but the header has {len(header)}. "
                "Enclose a prompt that contains the delimiter in double quotes."
            )
        if not (prompt := "".join(row[column : column + 1])):
            raise OptionError(f"{source}, line {line_number}, has an empty {header[column]}. Fill or delete that row.")
        if row != header:  # a concatenation of tables repeats it
            yield prompt


def _parse_table(text: str, delimiter: str, source: str) -> list[tuple[int, list[str]]]:
    """Return the line number and the stripped fields of each non-blank row."""
    # Spreadsheets quote TSV as they quote CSV, but in plain TSV, such as PartiPrompts, a quote is part of the text.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if delimiter == "\t" else (csv.QUOTE_MINIMAL,):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
        try:
            rows = [(reader.line_num, [field.strip() for field in row]) for row in reader if "".join(row).strip()]
        except csv.Error as error:
            cause = f"line {reader.line_num}: {error}"
            continue
        # In TSV, a field with both a tab and a newline means that two unpaired quotes have merged rows.
        if delimiter != "\t" or not any("\t" in field and "\n" in field for _, row in rows for field in row):
            return rows
    raise OptionError(
        f'{source} is not a valid table ({cause}). Enclose a prompt that contains " in double quotes, and write "".'
    )


def _parse_json(text: str, source: str, first_line_number: int = 1) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise OptionError(
            f"{source} is not valid JSON at line {first_line_number + error.lineno - 1}, column {error.colno} "
            f"({error.msg}). A .json file must have one value, and a .jsonl file one on each line."
        ) from None


def _read_json_document(document: object, source: str) -> list[str]:
    """Return the prompts of a list of items, or of an object that has that list or maps identifiers to items."""
    if isinstance(document, dict) and all(isinstance(item, dict) for item in document.values()):
        document = list(document.values())
    elif isinstance(document, dict):
        document = list(document.values())[_find_prompt_field(list(document), source)]
    items = document if isinstance(document, list) else [document]
    return [_get_json_prompt(item, f"{source}, item {number},") for number, item in enumerate(items, 1)]


def _get_json_prompt(item: object, source: str) -> str:
    """Return the prompt of `item`, which is a string or an object."""
    if isinstance(item, dict):
        item = list(item.values())[_find_prompt_field(list(item), source)]
    if not isinstance(item, str) or not item.strip():
        raise OptionError(f"{source} has the prompt {reprlib.repr(item)}, but a prompt must be a non-blank string.")
    return item.strip()
