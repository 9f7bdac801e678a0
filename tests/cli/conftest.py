import pytest

from tests.support import saved_models


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def sd3(tmp_path_factory):
    return saved_models.save_pipeline(saved_models.build_sd3, tmp_path_factory.mktemp("sd3"))


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    return saved_models.save_pipeline(saved_models.build_wan, tmp_path_factory.mktemp("wan"))
