"""What setup.py decides to build, with shell scripts standing in for the GPU toolkits."""

import os
import runpy
import shutil
from pathlib import Path

import pytest
from processes import fresh_python

from dense_emb._runtime import prerequisites

ROOT = Path(__file__).parents[2]
build_plan = runpy.run_path(str(ROOT / "build_plan.py"))
BuildError, Torch, make_plan = (build_plan[name] for name in ("BuildError", "Torch", "make_plan"))

CPU_TORCH = Torch(Path(), "2.13.0+cpu", None, None)
CUDA_TORCH = Torch(Path(), "2.11.0+cu130", "13.0", None)
HIP_TORCH = Torch(Path(), "2.14.0a0+git", None, "7.1.25424")


class Machine:
    def __init__(self, folder):
        self.folder = folder

    def add(self, name, script):
        program = self.folder / "bin" / name
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    def add_nvcc(self, release="13.0"):
        codes = "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_110 sm_103 sm_120 sm_121"
        self.add("nvcc", f'[ $1 = --version ] && echo "release {release}, V1" || echo {codes}')

    def add_hipconfig(self, version="7.0.51831-a3e329ad8"):
        answers = f"--version) echo {version};; --rocmpath) echo {self.folder};;"
        self.add("hipconfig", f"case $1 in {answers} --hipclangpath) echo /rocm/llvm/bin; esac")
        (self.folder / "include/rocprim").mkdir(parents=True)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has no toolkit and no GPU, until a test adds them."""
    variables = {"PATH": tmp_path / "bin", "CUDA_HOME": tmp_path, "ROCM_PATH": tmp_path}
    for name in (
        "DENSE_EMB_BUILD",
        "TORCH_CUDA_ARCH_LIST",
        "PYTORCH_ROCM_ARCH",
        "CUDACXX",
        "HIPCXX",
    ):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, os.fspath(value))
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("torch", "asked", "libraries"),
    [
        (CPU_TORCH, "", []),
        (CUDA_TORCH, "", ["cuda"]),
        (HIP_TORCH, "", ["hip"]),
        (CUDA_TORCH, "cpu", []),
        (CUDA_TORCH, "auto,sim", ["cuda", "sim"]),
        (CPU_TORCH, "sim, hip,cuda,cpu", ["cuda", "hip", "sim"]),
    ],
)
def test_torch_chooses_unless_the_variable_does(machine, monkeypatch, torch, asked, libraries):
    machine.add_nvcc()
    machine.add_hipconfig()
    monkeypatch.setenv("DENSE_EMB_BUILD", asked)
    plan = make_plan(torch)
    assert plan.libraries == libraries
    assert set(plan.not_built) == {"cuda", "hip"} - set(libraries)


@pytest.mark.parametrize(
    ("torch", "gpu", "present", "complaint"),
    [
        (CUDA_TORCH, "cuda", False, "no working nvcc.*CUDA_HOME"),
        (CUDA_TORCH, "cuda", True, "CUDA 11.8, but 12.0 or newer.*CUDA_HOME.*13.0"),
        (HIP_TORCH, "hip", False, "no working hipconfig.*ROCM_PATH"),
        (HIP_TORCH, "hip", True, "HIP 6.4, but torch has HIP 7.1.*ROCM_PATH"),
    ],
)
def test_an_unfit_toolkit_is_fatal_only_if_asked_for(
    machine, monkeypatch, torch, gpu, present, complaint
):
    if present:
        machine.add_nvcc("11.8")
        machine.add_hipconfig("6.4.43484-123eb5128")
    plan = make_plan(torch)
    assert plan.libraries == []
    monkeypatch.setenv("DENSE_EMB_BUILD", f"cpu,{gpu}")
    with pytest.raises(BuildError, match=complaint) as error:
        make_plan(torch)
    assert plan.not_built[gpu] == str(error.value)


@pytest.mark.parametrize(
    ("requested", "cards", "expected"),
    [
        ("", "", "75-real 80-real 90-real 100-real 120"),
        ("", "9.0 8.6 9.0", "86-real 90"),
        ("native", "13.0", "121"),
        ("Common", "9.0", "75-real 80-real 90-real 100-real 120"),
        ("9.0", "8.0", "90-real"),
        ("8.0 8.6+PTX", "", "80-real 86"),
        (" 8.0;9.0a; 10.0f;", "", "80-real 90a-real 100f-real"),
        ("9.0+PTX;9.0", "", "90"),
        ("Ampere;Blackwell+Tegra 12.0", "", "80-real 86 110-real 120-real"),
    ],
)
def test_cuda_architectures(machine, monkeypatch, requested, cards, expected):
    machine.add_nvcc()
    machine.add("nvidia-smi", f'printf "%s\\n" {cards}')
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    assert make_plan(CUDA_TORCH).toolkits["cuda"].architectures == expected.split()


@pytest.mark.parametrize(
    ("requested", "agents", "expected"),
    [
        ("", "gfx000", "gfx90a gfx942 gfx1100"),
        ("", "gfx000 gfx950 gfx950", "gfx950"),
        ("gfx90a:xnack-;gfx1201 gfx942", "gfx950", "gfx90a:xnack- gfx1201 gfx942"),
    ],
)
def test_hip_architectures(machine, monkeypatch, requested, agents, expected):
    machine.add_hipconfig()
    machine.add("rocm_agent_enumerator", f"echo {agents}")
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", requested)
    toolkit = make_plan(HIP_TORCH).toolkits["hip"]
    assert toolkit.architectures == toolkit.architecture_names() == expected.split()
    assert toolkit.compiler == "/rocm/llvm/bin/clang++"


@pytest.mark.parametrize(
    ("torchs", "drivers", "complaint"),
    [
        ("12.8", None, "torch has CUDA 12.8"),
        ("12.8", "12.9", "the driver has CUDA 12.9"),
        ("12.8", "13.0", None),
        ("13.0", None, None),
    ],
)
def test_a_toolkit_newer_than_the_driver_must_be_asked_for(
    machine, monkeypatch, torchs, drivers, complaint
):
    machine.add_nvcc("13.2")
    if drivers:
        machine.add("nvidia-smi", f"echo '| Driver Version: 1.2  CUDA Version: {drivers} |'")
    torch = Torch(Path(), "2.11.0", torchs, None)
    plan = make_plan(torch)
    assert complaint in plan.not_built["cuda"] if complaint else plan.libraries == ["cuda"]
    monkeypatch.setenv("DENSE_EMB_BUILD", "cuda")
    assert make_plan(torch).libraries == ["cuda"]


def test_a_rocm_without_rocprim_must_be_asked_for(machine, monkeypatch):
    machine.add_hipconfig()
    (machine.folder / "include/rocprim").rmdir()
    assert "Install rocPRIM" in make_plan(HIP_TORCH).not_built["hip"]
    monkeypatch.setenv("DENSE_EMB_BUILD", "hip")
    assert "-DCMAKE_HIP_PLATFORM=amd" in make_plan(HIP_TORCH).cmake_options(Path())


def test_architectures_are_reported_in_nvidias_spelling(machine, monkeypatch):
    machine.add_nvcc()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0 9.0+PTX")
    assert make_plan(CUDA_TORCH).toolkits["cuda"].architecture_names() == ["sm_80", "sm_90+PTX"]


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("DENSE_EMB_BUILD", "cpu,rocm", "DENSE_EMB_BUILD names 'rocm'"),
        ("TORCH_CUDA_ARCH_LIST", "sm_90", "TORCH_CUDA_ARCH_LIST has 'sm_90'"),
        ("TORCH_CUDA_ARCH_LIST", "Volta", "cannot compile for 7.0.*7.5 8.0"),
    ],
)
def test_a_bad_variable_stops_the_build(machine, monkeypatch, name, value, complaint):
    machine.add_nvcc()
    monkeypatch.setenv(name, value)
    with pytest.raises(BuildError, match=complaint):
        make_plan(CUDA_TORCH)


def test_an_older_torch_stops_the_build(machine):
    with pytest.raises(BuildError, match=r"2\.11 or newer.*2\.9\.1"):
        make_plan(Torch(Path(), "2.9.1", None, None))


def test_every_file_names_the_same_oldest_torch():
    major, minor = prerequisites.OLDEST_TORCH
    assert build_plan["OLDEST_TORCH"] == f"{major}.{minor}"
    assert f'"torch>={major}.{minor}"' in (ROOT / "pyproject.toml").read_text()
    assert f"=0x{major:02x}{minor:02x}000000000000" in (ROOT / "CMakeLists.txt").read_text()


def test_a_build_that_fails_leaves_the_installed_libraries(tmp_path, monkeypatch):
    for name in "setup.py", "build_plan.py", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "CMakeLists.txt").write_text('message(FATAL_ERROR "this build is broken")')
    package = tmp_path / "python" / "dense_emb"
    package.mkdir(parents=True)
    installed = {"__init__.py": '__version__ = "1"', "_C.so": "old", "libdense_emb.so": "old"}
    for name, text in installed.items():
        (package / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    process = fresh_python("setup.py", "build_ext", "--inplace", DENSE_EMB_BUILD="cpu")
    assert process.returncode != 0
    assert "this build is broken" in process.stderr
    assert {file.name: file.read_text() for file in package.iterdir()} == installed
