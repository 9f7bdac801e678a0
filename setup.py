"""Builds the CPU kernels with scikit-build-core. If that fails, s2fast installs without them."""

from scikit_build_core.errors import FailedLiveProcessError, ScikitBuildError
from scikit_build_core.setuptools.build_cmake import BuildCMake
from setuptools import setup


class OptionalCMakeBuild(BuildCMake):
    """scikit-build-core's setuptools plugin has no setting for an optional extension."""

    def run(self) -> None:
        try:
            super().run()
        except (FailedLiveProcessError, ScikitBuildError) as error:
            self.warn(f"{error}. s2fast._C was not built, so CPU ops will run their PyTorch reference implementations.")


setup(cmake_source_dir=".", cmdclass={"build_cmake": OptionalCMakeBuild})
