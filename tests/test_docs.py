"""The examples in the docs run, and their links and paths exist."""

import json
import re
import shlex
import subprocess
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from s2fast.cli import main
from tests.census.entry import load_entries
from tests.support import saved_models
from tests.support.tiny import add_lora, make_case

ROOT = Path(__file__).parent.parent
MANUAL = {path: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def get_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL[ROOT / page], re.DOTALL)


def run_examples(page):
    namespace = {}
    for code in get_code_blocks(page, "python"):
        exec(code, namespace)
    return namespace


def get_anchors(path):
    """Return the anchors that GitHub generates for the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_api_examples_run(capsys):
    namespace = run_examples("docs/api.md")
    assert namespace["pixels"].shape == (2, 1, 28, 28)
    assert capsys.readouterr().out.startswith("fused +")
    assert Path("calibration.png").exists()


def test_integration_examples_run():
    namespace = run_examples("docs/integrations.md")
    assert namespace["x"].isfinite().all() and namespace["guider"].guidance_scale == 5


def test_settings_example_writes_the_documented_file():
    assert run_examples("docs/settings.md")["pixels"].shape == (1, 1, 28, 28)
    assert json.loads(Path("settings.json").read_bytes()) == json.loads(*get_code_blocks("docs/settings.md", "json"))


def test_deployment_example_isolates_loras_and_can_be_canceled():
    generate_image, case = run_examples("docs/deployment.md")["generate_image"], make_case("sd3", steps=2)
    for name in (names := ["a", "bb"]):
        add_lora(case, name)
    arguments = {
        name: value for name, value in case.compile().arguments.items() if name not in ("latents", "generator")
    }

    def call_example(name, is_canceled=False):
        return generate_image(case.pipe, name, 1, SimpleNamespace(is_set=lambda: is_canceled), **arguments)[0]

    expected = [call_example(name) for name in names]
    with pytest.raises(CancelledError):
        call_example("a", is_canceled=True)
    with ThreadPoolExecutor(4) as executor:
        assert all(map(torch.equal, executor.map(call_example, names * 3), expected * 3)) and not torch.equal(*expected)


def test_readme_example_runs_on_a_small_model(monkeypatch, device):
    pipe = saved_models.build_sd3().to(device)
    pipe.default_sample_size = 8
    monkeypatch.setattr(type(pipe), "from_pretrained", lambda name, dtype: pipe.to(dtype))
    original_to = type(pipe).to
    monkeypatch.setattr(type(pipe), "to", lambda self, x: original_to(self, device if x == "cuda" else x))
    assert run_examples("README.md")["image"].size == (8, 8)


@pytest.mark.exhaustive
def test_guide_commands_run():
    """Uses two of the prompts. `make install-check` uses all, checks the quoted output, and runs the server."""
    blocks = [code for code in get_code_blocks("docs/guide.md", "sh") if "s2fast serve" not in code]
    for line in "".join(blocks).splitlines():
        program, *arguments = shlex.split(line)
        if program == "s2fast":
            assert main(arguments) == 0, line
        else:
            subprocess.run(line, shell=True, check=True)
            Path("prompts.txt").write_text("\n".join(Path("prompts.txt").read_text().splitlines()[:2]))
    assert len(list(Path().glob("*/index.html"))) == 2 and len(list(Path().glob("results/*.png"))) == 3


def test_only_tested_pages_have_python_examples():
    pages = {path.name for path, text in MANUAL.items() if "```python" in text}
    assert pages == {"README.md", "api.md", "integrations.md", "settings.md", "deployment.md"}


def test_links_and_anchors_exist():
    broken_links = []
    for path in (*MANUAL, ROOT / "CHANGELOG.md"):
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in get_anchors(target)):
                broken_links.append((path.name, file, anchor))
    assert not broken_links


def test_cited_source_files_exist():
    cited_files = {name for text in MANUAL.values() for name in re.findall(r"`(\w+/[\w/]+\.py)`", text)}
    missing_files = {
        name for name in cited_files if not any((base / name).exists() for base in (ROOT, ROOT / "s2fast"))
    }
    assert not missing_files


def test_census_page_lists_every_pipeline():
    assert all(f"`{name}`" in MANUAL[ROOT / "docs/census.md"] for name in load_entries())


def test_package_has_no_mocks():
    for path in ROOT.glob("s2fast/**/*.py"):
        assert "unittest" not in path.read_text(encoding="utf-8"), path


def test_test_modules_are_not_imported():
    for path in (*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/**/*.py")):
        source = path.read_text(encoding="utf-8")
        assert not re.search(r"^\s*from tests\S*(\.| import )test_", source, re.MULTILINE), path
