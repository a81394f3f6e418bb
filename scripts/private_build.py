"""A build of dense_emb in a folder of its own, by CMake alone. It installs nothing."""

import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT))

from build_plan import BuildError, find_torch, make_plan  # noqa: E402

__all__ = ["CHECKOUT", "CORES", "JOBS", "PYTEST", "BuildError", "PrivateBuild", "find_torch"]

CORES = len(os.sched_getaffinity(0))
JOBS = int(os.environ.get("MAX_JOBS") or CORES)
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--color=no"]


@dataclass(frozen=True)
class PrivateBuild:
    folder: Path
    source: Path = CHECKOUT

    @property
    def package(self) -> Path:
        return self.folder / "python" / "dense_emb"

    def environment(self, **more: str) -> dict[str, str]:
        """In it, Python imports this build and no other."""
        # This Python's own CMake comes first, since the system's may be too old.
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        return {**os.environ, "PATH": path, "PYTHONPATH": str(self.package.parent), **more}

    def copy_python(self) -> None:
        built = shutil.ignore_patterns("*.so", "build_facts.json", "__pycache__")
        shutil.copytree(
            self.source / "python" / "dense_emb", self.package, ignore=built, dirs_exist_ok=True
        )

    def prepare(self, backend: str, *cmake_options: str) -> list[list[str]]:
        """Returns the commands that configure and build the CPU kernels and `backend`."""
        shutil.rmtree(self.package, ignore_errors=True)
        (self.folder / "CMakeCache.txt").unlink(missing_ok=True)
        self.copy_python()
        os.environ["DENSE_EMB_BUILD"] = backend
        plan = make_plan(find_torch())
        plan.record_facts(self.package)
        configure = ["cmake", "-S", str(self.source), "-B", str(self.folder), "-G", "Ninja"]
        configure += [*plan.cmake_options(library_folder=self.package), *cmake_options]
        return [configure, self.build_command()]

    def build_command(self) -> list[str]:
        return ["cmake", "--build", str(self.folder), "--parallel", str(JOBS)]
