"""The parts of scripts/ that running them in CI does not reach."""

import os
import runpy
import signal
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]


def load(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(CHECKOUT / "scripts")
        return SimpleNamespace(**runpy.run_path(str(CHECKOUT / "scripts" / name)))


gpu_check, machine_code, plant_faults = map(load, ["gpu-check", "machine-code", "plant-faults"])


@pytest.mark.parametrize("name", plant_faults.FAULTS)
def test_each_fault_can_still_be_planted(name):
    fault = plant_faults.FAULTS[name]
    assert fault.planted_in(CHECKOUT) != (CHECKOUT / fault.file).read_text()
    file, _, test = fault.likeliest_test.partition("::")
    assert f"def {test}" in (CHECKOUT / "tests" / file).read_text()


SYMBOL = "_ZN9dense_emb3gpu10run_kernelINS0_4GridINS0_12_GLOBAL__N_17SumRunsILb0EEELi4EEEEEvT_"
NVIDIA_LOADS = [f"@!P0 LDG.E.128 R{4 * i}, desc[UR6][R58.64]" for i in range(4)]
AMD_LOADS = [f"global_load_dwordx4 v[{4 * i}:{4 * i + 3}], v[30:31], off" for i in range(4)]


def nvidia(code=NVIDIA_LOADS, registers=64, stack=0):
    listing = f" Function {SYMBOL}:\n  REG:{registers} STACK:{stack} SHARED:0 LOCAL:0\n"
    listing += f"\t\tFunction : {SYMBOL}\n" + "".join(f"  /*0010*/  {line} ;\n" for line in code)
    return "sm_90", machine_code.read_nvidia(listing)


def amd(code=AMD_LOADS, registers=128, scratch=0, spills=0):
    listing = f"; -- Begin function {SYMBOL}\n" + "".join(f"\t{line}\n" for line in code)
    listing += f"""; -- End function\namdhsa.kernels:
  - .group_segment_fixed_size: 0
    .private_segment_fixed_size: {scratch}
    .sgpr_spill_count: 0
    .symbol: {SYMBOL}.kd
    .vgpr_count: {registers}
    .vgpr_spill_count: {spills}"""
    return "gfx942", machine_code.read_amd(listing)


def broken_gates(architecture, kernels, complete=False):
    return "\n".join(machine_code.broken_gates(architecture, list(kernels), complete))


@pytest.mark.parametrize(
    ("vendor", "change", "complaint"),
    [
        (nvidia, {"registers": 65}, "half occupancy"),
        (nvidia, {"stack": 8}, "8 B of local memory"),
        (nvidia, {"code": [*NVIDIA_LOADS, "STL.64 [R1], R2"]}, "1 spills"),
        (nvidia, {"code": [*NVIDIA_LOADS, "REDG.E.ADD.F32.FTZ.RN [R2.64], R5"]}, "float atomic"),
        (nvidia, {"code": [line.replace(".128", ".64") for line in NVIDIA_LOADS]}, "only 0"),
        (nvidia, {"code": [*NVIDIA_LOADS[:3], "FADD R40, R3, R41", NVIDIA_LOADS[3]]}, "only 3"),
        (amd, {"registers": 129}, "half occupancy"),
        (amd, {"scratch": 8}, "8 B of local memory"),
        (amd, {"spills": 1}, "1 spills"),
        (amd, {"code": [*AMD_LOADS, "global_atomic_add_f32 v[0:1], v2, off"]}, "float atomic"),
        (amd, {"code": [line + " offset:16" for line in AMD_LOADS]}, "only 0"),
        (amd, {"code": [*AMD_LOADS[:3], "s_waitcnt vmcnt(2)", AMD_LOADS[3]]}, "only 3"),
    ],
)
def test_each_machine_code_gate_bites(vendor, change, complaint):
    assert not broken_gates(*vendor())
    assert complaint in broken_gates(*vendor(**change))


def loop_over_rows(extra_instructions):
    """Of 21 instructions and the extra ones, beside a branch that ends a run."""
    code = [*NVIDIA_LOADS, *["FFMA R20, R21, R22, R20"] * 16, *["NOP"] * extra_instructions]
    code += ["@P1 BRA 0x0", "STG.E [R2.64], R20", "BRA 0x0"]
    listing = "".join(f"  /*{16 * n:04x}*/  {line} ;\n" for n, line in enumerate(code))
    _, (kernel,) = nvidia()
    kernel.name, kernel.code = (
        "SumRuns<(DType)0, false, StoreRows>",
        machine_code.parse_nvidia(listing, 128),
    )
    return kernel


def test_a_loop_may_not_grow_past_its_gate():
    assert loop_over_rows(3).instructions() == 6
    assert not broken_gates("sm_90", [loop_over_rows(25)])
    assert "11.75 instructions a vector" in broken_gates("sm_90", [loop_over_rows(26)])


def test_a_loop_that_cannot_be_found_fails_its_gate():
    kernel = loop_over_rows(0)
    kernel.code = kernel.code[:3]
    assert "inf instructions" in broken_gates("sm_90", [kernel])


def test_an_update_may_not_grow_past_its_gate():
    def complaints(extra_instructions):
        loop = machine_code.OTHER_LOOPS["a row of SGD"]
        row = [NVIDIA_LOADS[0], *["NOP"] * extra_instructions, "STG.E.EF.128 [R2.64], R20"]
        # The window's loads, a loop over its rows, and a way past them that updates nothing.
        code = [*NVIDIA_LOADS, "@P0 BRA 0x0", *row, "@P1 BRA 0x50", "BRA 0x0"]
        listing = "".join(f"  /*{16 * n:04x}*/  {line} ;\n" for n, line in enumerate(code))
        _, (kernel,) = nvidia()
        kernel.name, kernel.code = loop.kernel, machine_code.parse_nvidia(listing, 128)
        return broken_gates("sm_90", [kernel])

    assert not complaints(100)
    assert "a row of SGD takes 124.5 instructions" in complaints(120)


def test_the_gates_miss_kernels_that_are_gone():
    assert "found no kernels" in broken_gates("sm_90", machine_code.read_nvidia(""))
    assert "found no DotRows" in broken_gates(*nvidia(), complete=True)
    assert "found no SortFewIds" in broken_gates(*nvidia(), complete=True)


@pytest.fixture
def check(tmp_path, monkeypatch):
    """As on an NVIDIA card, with a toolkit that holds only what the test puts in `tmp_path`."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    return gpu_check.Check(gpu_check.PrivateBuild(tmp_path), "cuda", deadline=time.monotonic() + 60)


def mock_sanitizer(folder, output, code=0):
    program = folder / "compute-sanitizer"
    program.write_text(
        f'#!/bin/sh\necho "uncached=$PYTORCH_NO_CUDA_MEMORY_CACHING $*" > "$0.$2"\n'
        f"echo '{output}'\nexit {code}\n"
    )
    program.chmod(0o755)


TESTED = "tests/a.py::test_a PASSED [100%]\n=== 3 passed in 1.00s ===\n"
NO_ERRORS = "========= ERROR SUMMARY: 0 errors"


@pytest.mark.parametrize(
    ("output", "code", "status"),
    [
        (TESTED + NO_ERRORS, 0, "passed"),
        (TESTED + "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors)", 0, "passed"),
        (TESTED + "========= RACECHECK SUMMARY: 1 hazard displayed (0 errors)", 0, "FAILED"),
        (TESTED + "========= ERROR SUMMARY: 10 errors", 99, "FAILED"),
        ("=== 1 failed, 2 passed in 1.00s ===\n" + NO_ERRORS, 1, "FAILED"),
        ("=== 3 skipped in 1.00s ===\n" + NO_ERRORS, 0, "FAILED"),
        (TESTED, 0, "FAILED"),
    ],
)
def test_a_sanitizer_passes_only_if_it_saw_tests_pass_and_found_nothing(
    check, tmp_path, output, code, status
):
    mock_sanitizer(tmp_path, output, code)
    assert [result.status for result in gpu_check.stage_sanitizers(check)] == [status] * 4


def test_the_sanitizers_see_each_allocation_and_initcheck_sees_no_poison(check, tmp_path):
    mock_sanitizer(tmp_path, TESTED + NO_ERRORS)
    gpu_check.stage_sanitizers(check)
    for tool in ("memcheck", "racecheck", "initcheck", "synccheck"):
        call = (tmp_path / f"compute-sanitizer.{tool}").read_text()
        assert call.startswith(f"uncached=1 --tool {tool} ")
        assert f" {sys.executable} -m pytest " in call
        assert " --backends gpu " in call
        assert ("--no-poison" in call) == (tool == "initcheck")


def test_a_missing_sanitizer_does_not_pass(check):
    results = gpu_check.stage_sanitizers(check)
    assert [result.status for result in results] == ["NOT RUN"] * 4
    assert not gpu_check.all_well(results)


def test_a_command_out_of_time_is_ended_and_its_output_kept(check):
    check.deadline = time.monotonic() + 1
    finished = check.run(["/bin/sh", "-c", "echo $$; exec /bin/sleep 100"])
    assert finished.judge("sleep", finished.code == 0).summary.startswith("out of time")
    with pytest.raises(ProcessLookupError):
        os.kill(int(finished.output), 0)


TESTS_THAT_END_BADLY = """
import os, pathlib, time, pytest

def test_fine():
    pass

@pytest.mark.parametrize("words", ["two words"])
def test_bad(words):
    {}
"""


@pytest.mark.parametrize(
    ("body", "summary"),
    [
        ("pathlib.Path(__file__).with_name('hangs').touch(); time.sleep(100)", "out of time in "),
        ("os._exit(3)", "exit status 3 in "),
        ("print('noise'); assert False", "exit status 1; 1 failed, 1 passed"),
    ],
    ids=["hang", "crash", "failure"],
)
def test_the_report_names_a_test_that_never_ends(check, tmp_path, monkeypatch, body, summary):
    (tmp_path / "test_bad.py").write_text(TESTS_THAT_END_BADLY.format(body))
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser):\n"
        "    parser.addoption('--backends')\n"
        "    parser.addoption('--only-backend-tests', action='store_true')\n"
    )
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(check, "must_stop", (tmp_path / "hangs").exists)
    monkeypatch.setitem(gpu_check.main.__globals__, "CHECKOUT", tmp_path)
    (result,) = gpu_check.run_tests(check, ["test_bad.py"])
    assert result.status == "FAILED"
    named = "test_bad.py::test_bad[two words];" * summary.endswith(" in ")
    assert result.summary.startswith(summary + named)
    assert "test_fine" not in result.details


@pytest.fixture
def commands_of_a_run(tmp_path, monkeypatch):
    """Runs the script on a machine whose torch never answers, and returns what it started."""

    def run_script(hip, *arguments):
        commands, building = [], gpu_check.Event()

        def run(check, command, **environment):
            if gpu_check.ASK_TORCH in command:
                assert building.wait(30), "the build has waited for torch"
                return gpu_check.Finished(None, "")
            building.set()
            commands.append(" ".join([*environment, *command]))
            return gpu_check.Finished(0, TESTED)

        names = gpu_check.main.__globals__
        monkeypatch.setitem(names, "find_torch", lambda: SimpleNamespace(hip=hip))
        monkeypatch.setitem(names, "find_sanitizer", lambda: "compute-sanitizer")
        monkeypatch.setitem(names, "CORES", 1)
        monkeypatch.setattr(gpu_check.Check, "run", run)
        monkeypatch.setattr(gpu_check.PrivateBuild, "copy_python", lambda _: None)
        monkeypatch.setattr(gpu_check.PrivateBuild, "prepare", lambda _, name: [["build", name]])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(os, "environ", os.environ.copy())
        monkeypatch.setattr(sys, "argv", ["", "--report", str(tmp_path / "report"), *arguments])
        assert gpu_check.main() == 1
        assert "FAILED         machine: out of time" in (tmp_path / "report").read_text()
        return commands

    return run_script


@pytest.mark.parametrize(
    ("hip", "arguments", "built"),
    [(None, [], "cuda"), ("7.1", [], "hip"), (None, ["--simulate"], "sim")],
)
def test_the_simulator_runs_only_if_asked_for(commands_of_a_run, hip, arguments, built):
    commands = commands_of_a_run(hip, *arguments)
    assert commands[0] == f"build {built}"
    for sign in ("DENSE_EMB_SIMULATE", "--backends sim32"):
        assert any(sign in command for command in commands) == (built == "sim")
    assert not any("--scale 0.00" in command for command in commands)


def test_what_matters_most_runs_first(commands_of_a_run):
    commands = commands_of_a_run(None)[2:]
    smoke = len(gpu_check.SMALL_SET)
    assert [command.split()[-1] for command in commands[:smoke]] == gpu_check.SMALL_SET
    assert "-m benchmarks step " in commands[smoke]
    assert commands[smoke + 1].endswith("test_training_loops.py")
    assert any(command.endswith("test_nccl.py") for command in commands[smoke:][:12])
    assert sum(seconds for _, seconds in gpu_check.STAGES.values()) <= 570


def test_the_tests_that_the_script_names_exist():
    for name in [*gpu_check.SMALL_SET, *(f"tests/{name}.py" for name in gpu_check.FIRST_TESTS)]:
        file, _, test = name.partition("::")
        assert f"def {test}" in (CHECKOUT / file).read_text()


def test_the_green_context_test_skips_where_torch_does_not_say(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.cuda.green_contexts", ModuleType("green_contexts"))
    gpu_tests = runpy.run_path(str(CHECKOUT / "tests" / "kernels" / "test_gpu.py"))
    with pytest.raises(pytest.skip.Exception, match="has green contexts"):
        gpu_tests["test_a_green_context_stays_current"]()
