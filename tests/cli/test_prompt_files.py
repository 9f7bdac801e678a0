"""Prompt lists in tables and JSON, with the layouts of public benchmarks."""

import csv
import json
from pathlib import Path

import pytest

import s2fast
from s2fast.cli import main
from s2fast.cli.prompts import read_prompts
from tests.support.commands import QUICK_FLAGS, list_output_files

PROMPTS = ["a cat, asleep; no dog", '"OPEN" on a 12" sign', "赤い本\u2028كتاب", "NA", "007"]


def read_text_as_prompts(name, text, encoding="utf-8", newline="\n"):
    Path(name).write_text(text, encoding=encoding, newline=newline)
    return read_prompts(Path(name))


def format_lines(template):
    return "".join(template.format(prompt) + "\n" for prompt in PROMPTS)


LAYOUTS = {
    "PartiPrompts.tsv": "Prompt\tCategory\tChallenge\tNote\n" + format_lines("{}\tAnimals\tBasic\t"),
    "punctuated-header.tsv": "Prompt\tTags (style, subject, color)\n" + format_lines("{}\tphoto"),
    "one-column.CSV": "\n Prompts \n\n" + format_lines("{}"),
    "GenEval.jsonl": "\n\n".join(
        json.dumps({"tag": "colors", "include": [{"class": "cat"}], "prompt": prompt}, ensure_ascii=False)
        for prompt in PROMPTS
    ),
    "strings.jsonl": "\n".join(map(json.dumps, PROMPTS)),
    "strings.json": json.dumps(PROMPTS, indent=2),
    "VBench.json": json.dumps([{"prompt_en": prompt, "dimension": ["color"]} for prompt in PROMPTS]),
    "wrapped.json": json.dumps({"name": "list", "prompts": [{"text": "OPEN", "prompt": text} for text in PROMPTS]}),
    "by-identifier.json": json.dumps({-index: {"caption": prompt} for index, prompt in enumerate(PROMPTS)}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_is_read_with_any_line_ending_and_a_byte_order_mark(name):
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")):
        assert read_text_as_prompts(name, LAYOUTS[name], encoding, newline) == PROMPTS


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_a_spreadsheets_export_is_unquoted(name, delimiter, quoting):
    prompts = [*PROMPTS, "two\nlines", "a\ttab"]
    rows = [["id", "negative_prompt", "prompt", ""], [""] * 4, *([1, "blurry", prompt, ""] for prompt in prompts)]
    with Path(name).open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert read_prompts(Path(name)) == prompts


def test_unpaired_quotes_do_not_merge_the_rows_of_an_unquoted_tsv_file():
    assert read_text_as_prompts("a.tsv", 'prompt\tid\n"a\t1\nb 12"\t2\n') == ['"a', 'b 12"']


def test_the_header_of_a_concatenated_table_is_not_a_prompt():
    assert read_text_as_prompts("a.csv", "\ufeffid,prompt\n1,a\n" * 2) == ["a", "a"]


@pytest.mark.parametrize(
    ("name", "text", "pattern"),
    [
        ("a.csv", "a cat\na dog\n", r"line 1, must have exactly one column or key named prompt.*\['a cat'\]"),
        ("a.tsv", "\ncaption\ttext\na\tb\n", "line 2, must have exactly one"),
        ("a.csv", "Prompt,prompt\na,b\n", "exactly one"),
        ("a.csv", "id,prompt\n1,a cat, asleep\n", "line 2, has 3 fields, but the header has 2"),
        ("a.csv", "id,prompt\n1,a\n2\n", "line 3, has an empty prompt"),
        ("a.csv", 'id,prompt\n1,"OPEN" on a sign\n', r"not a valid table \(line 2"),
        ("a.csv", "id,prompt\n", "no prompts"),
        ("a.tsv", "\n", "no prompts"),
        ("a.json", "[]", "no prompts"),
        ("a.json", '{"title": "a list"}', r"exactly one column or key.*\['title'\]"),
        ("a.json", '["a", null]', "item 2, has the prompt None"),
        ("a.json", '{"prompt": "a"}\n{"prompt": "b"}', "not valid JSON at line 2.*jsonl"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": ["b"]}', r"line 3, has the prompt \['b'\]"),
        ("a.jsonl", '"a"\n\n{"prompt": "b', "not valid JSON at line 3"),
    ],
)
def test_an_error_names_the_position_at_which_no_prompt_can_be_identified(name, text, pattern):
    with pytest.raises(s2fast.OptionError, match=f"--prompts {name}.*{pattern}"):
        read_text_as_prompts(name, text)


def test_generate_reads_each_file_by_its_suffix():
    Path("a.tsv").write_text("Prompt\tCategory\nbag\tAccessories\n")
    Path("b.json").write_text('[\n"coat"\n]')
    assert main(["generate", "demo", "--prompts", "a.tsv", "--prompts", "b.json", *QUICK_FLAGS]) == 0
    assert list_output_files()[1::2] == ["0001-bag-seed0.png", "0002-coat-seed0.png"]
