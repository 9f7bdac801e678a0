"""These tests need a server's package on the path, so only `make servers` runs them, by file name."""

import json

import pytest

from tests.servers.support import SETTINGS, build_text_pipeline
from tests.support.saved_models import save_pipeline

collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    return save_pipeline(build_text_pipeline, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def settings_path(tmp_path_factory):
    """Write the settings file, and set the variable that enables the plugins."""
    (path := tmp_path_factory.mktemp("settings") / "settings.json").write_text(json.dumps(SETTINGS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("S2FAST_SETTINGS", str(path))
        yield path
