"""`convfind`."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_convfind as cf
from torch_convfind.cli import flags, logs, main, options
from torch_convfind.core.epilogue import Op
from torch_convfind.records import store
from torch_convfind.records.description import describe_problem

from ..harness import geometries, seeded
from ..support import Planted, forget, plant_record
from .common import problem

SMALL = "-n 2 -c 3 -H 6 -W 6 -k 4"
HERE = "--no-isolate --device cpu"
REPORTED = [
    "conv -H 14 -W 14 -P 1 -k 512 -c 256 -n 128 -p 0 -q 0 -u 2 -v 2 -x 1 -y 1",
    "conv -n 256 -c 16 -H 28 -W 28 -k 16 -y 4 -x 4 -p 1 -q 1 -u 2 -v 2 -l 1 -j 1 -m conv -g 1 -F 1",
    "CBAInfer -F 4 -n 128 -c 3 -H 32 -W 32 -k 64 -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1",
]


@pytest.fixture
def convfind(capsys):
    def run(line, *more, status=0):
        assert main([*line.split(), *map(str, more)]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in line else printed.out + printed.err

    return run


def parsed(text):
    problems, faults = logs.read_problems(text, "cpu")
    assert not faults
    return problems


def test_reported_lines_mean_what_they_do_to_miopen():
    def create(*shapes, **more):
        return cf.Problem.create(*shapes, device="cpu", **more)

    first = [
        create((128, 256, 14, 14), (512, 256, 1, 1), stride=2, direction=d) for d in ("fwd", "bwd_data", "bwd_weights")
    ]
    second = create((256, 16, 28, 28), (16, 16, 4, 4), stride=2, padding=1)
    third = create((128, 3, 32, 32), (64, 3, 3, 3), padding=1, epilogue=["bias", "relu"])
    assert parsed("\n".join(REPORTED)) == [*first, second, third]


@pytest.mark.parametrize("line", REPORTED)
@pytest.mark.parametrize("timing", ["", "-t 1"])
def test_reported_lines_run(convfind, line, timing):
    printed = convfind(f"{line} {timing} -n 2 {HERE}")
    directions = 1 if "-F" in line else 3
    for part in ("Solution: ", "Elapsed: ", " GFLOP/s, ", "Verifies OK", "stats: name, n, c, ho, wo, y, x, k, flopCnt"):
        assert printed.count(part) == directions


def test_the_figures_agree(convfind, device):
    (row,) = convfind(f"convfp16 {SMALL} -F 1 -S direct -w 1 --all --json --no-isolate --device {device}")
    assert (row["solver"], row["verified"], row["candidates"][0]["status"]) == ("direct", True, "timed")
    assert (row["flops"], row["bytes_read"], row["bytes_written"]) == (6912, 648, 256)
    assert row["gflops"] == pytest.approx(6912 / row["time_us"] / 1e3)
    text = convfind(f"convfp16 {SMALL} -F 1 -S direct --no-isolate --device {device}")
    assert "stats: fwd-conv3x3u1, 2, 3, 4, 4, 3, 3, 4, 6912, 648, 256, " in text


def test_as_a_program_it_isolates_by_default():
    script = "import sys; from torch_convfind import cli, search; search.rank.measure = None; sys.exit(cli.main())"
    command = [sys.executable, "-c", script, "conv", *SMALL.split(), "-F", "4", "--device", "cpu", "--json"]
    (row,) = json.loads(subprocess.check_output([*command, "--using", "direct"]))
    assert (row["direction"], row["verified"]) == ("bwd_weights", True)


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("", {}),
        ("--no-isolate --budget inf", {"isolate": False, "budget": float("inf")}),
        ("--timeout 5", {"timeout": 5}),
        ("--tuning_policy 1", {}),
        ("--tuning_policy 2", {"force": True}),
        ("-& 3 -s 0", {"search": True}),
        ("--tuning_policy 4", {"search": True, "force": True}),
    ],
)
def test_tuning_is_told_only_what_was_asked_for(convfind, monkeypatch, given, passed):
    calls = []
    monkeypatch.setattr(options, "tuning", lambda **named: calls.append(named) or cf.tuning(isolate=False))
    convfind(f"conv {SMALL} -F 1 -i 1 --device cpu {given}")
    assert calls == [{"search": False, "force": False, "isolate": True, "progress": False} | passed]


@pytest.mark.parametrize(
    ("line", "dtype", "epilogue"),
    [
        ("MIOpenDriver.exe convfp32 -F 1 -t 1 -M 1 -N 1 -~ 2 -J 1", "fp32", ""),
        ("CBAInferbfp16 -J 4 -m 10 -A -0.5 -B 2 -z conv", "bf16", " +bias +clamp(-0.5,2)"),
        ("CAInferfp16 -J 5", "fp16", " +relu"),
    ],
)
def test_the_current_drivers_commands_run(convfind, line, dtype, epilogue):
    printed = convfind(f"{line} {SMALL} {HERE}")
    assert f"fwd of 2x3x6x6 * 4x3x3x3 {dtype} nchw cpu{epilogue}, on" in printed
    assert "Verifies OK" in printed


def test_solution_zero_is_immediate_mode(convfind, fresh):
    plant_record(problem(size=7), direct=1, aten=2)
    assert convfind(f"conv {SMALL} -F 1 -S 0 --json {HERE}")[0]["solver"] == "direct"
    assert len(list(store.stored())) == 1


def test_a_wrong_result_fails(convfind):
    cf.register_solver(Planted("wrong", lambda output, _: output.add_(1)))
    assert "Forward Convolution FAILED" in convfind(f"conv {SMALL} -F 1 -S wrong {HERE}", status=1)
    forget()
    plant_record(problem(), wrong=1, aten=2, direct=3)
    assert convfind(f"conv {SMALL} -F 1 --json {HERE}", status=1)[0]["verified"] is False


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("conv -r 1", "-r/--pad_val: it is not supported"),
        ("conv --in_data x.bin", "--in_data: it is not supported"),
        ("conv -U fp8", "--in_cast_type: it is not supported"),
        ("conv -I CHWN", "--in_layout CHWN is not supported"),
        ("conv -S 85", "-S 85 is not supported"),
        ("conv --colour 1", "--colour"),
        ("conv -n", "-n/--batchsize: expected one argument"),
        ("conv -n 0", "-n/--batchsize: '0' is not"),
        ("conv -n 99999999999999999999999", "-n/--batchsize"),
        ("conv -g 0", "-g/--group_count: '0' is not"),
        ("conv -g -1", "-g/--group_count: '-1' is not"),
        ("conv -M 2", "-M/--math_type"),
        ("conv -_ 3 --conv_stride_d 0", "--conv_stride_d must be at least 1 in 3-D"),
        ("conv -_ 3 --pad_d -1", "--pad_d must be at least 0 in 3-D"),
        ("conv --tuning_policy 5", "db clean"),
        ("conv --timeout 1e999", "--timeout: '1e999' is not"),
        ("conv --timeout 1e18", "--timeout: '1e18' is not"),
        ("conv --timeout nan", "--timeout: 'nan' is not"),
        ("conv --budget nan", "--budget: 'nan' is not"),
        pytest.param(f"conv --workspace-limit {'9' * 400}", "--workspace-limit", id="huge limit"),
        ("run --no-tune --min-calls 0 train.py", "--min-calls"),
        ("CBAInfer -F 4 -m 8 -A 1e999", "-A/--alpha"),
        ("CBAInfer -F 4 -m 7 -A -1", "0 is above -1"),
        ("CBAInfer -F 4 -m 10 -A 2 -B 1", "2 is above 1"),
        ("conv -g 2", "-g 2 must divide"),
        ("conv -H 2", "leaves no output"),
        ("conv -n 100000 -c 4096 -H 9999 -W 9999", "too large"),
        ("conv --using dircet", "no solver is named"),
        ("convint8 -n 1", "convint8 is not supported"),
        ("CBAInfer", "-M 0"),
        ("CBAInfer -F 2", "no convolution"),
        ("CBAInfer -F 4 -m 6", "POWER"),
        ("tune missing.log", "missing.log"),
        ("db import missing.json", "missing.json"),
        ("db export out.json", "no records"),
        ("run missing.py", "no script missing.py"),
    ],
)
def test_mistakes_are_named_and_change_nothing(convfind, fresh, line, message):
    assert message in convfind(line, status=2)
    assert message in convfind(f"{line} --json", status=2)["error"]
    assert not fresh.exists()


@pytest.mark.parametrize("command", ["", *flags.COMMANDS, "tune", "run", "db", "db export", "doctor", "inspect conv"])
def test_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: convfind {command}")


def test_the_other_flags():
    (p,) = parsed("convbfp16 -_ 3 -! 5 -@ 2 -$ 1 -# 2 -% 1 -c 4 -k 6 -g 2 -m trans -F 2 -I NDHWC -f NDHWC -O NDHWC")
    assert (p.w.shape, p.y.shape, p.direction) == ((4, 3, 2, 3, 3), (100, 6, 9, 34, 34), "bwd_data")
    assert (p.dtype, {view.layout for view in p.views.values()}) == (torch.bfloat16, {"channels_last"})
    (p,) = parsed("conv --fil_h 5 --fil_w 4 -p 9 -z same -b 1 -F 1 -n 1 -n 7 -r 0 -U -1")
    assert (p.geometry.padding, p.epilogue, p.x.shape[0]) == ((2, 1), (Op("bias"),), 7)
    (p,) = parsed("CBAInferfp16 -J 0 -M 1 -m 8 -A 0.1")
    assert [str(op).split("(")[0] for op in p.epilogue] == ["bias", "batch_norm", "leaky_relu"]
    assert p.epilogue[-1].args == (0.1,)


LINE = "conv -n 2 -c 3 -H 6 -W 6 -k 4 -m conv -F 1"


@pytest.mark.parametrize(
    "text",
    [
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {LINE}",
        f"$ MIOPEN_FIND_MODE=1 /opt/rocm/bin/MIOpenDriver {LINE} 2>&1 | tee out.log",
        f"Run `convfind {LINE} --json` to see it.",
        f"\x1b[32m[rank 3]\x1b[0m\t{LINE.replace(' ', chr(0xA0))}  # slow",
        f"the conv -> relu pair\n- a list item\n./bin/MIOpenDriver bnorm -n 1\n{LINE}\n{LINE}\n",
        LINE.replace(" -k", " \\\n  -k"),
        LINE.replace(" -m", "\n-m"),
        LINE.replace("-m ", "-m\n"),
        repr(["MIOpenDriver", *LINE.split()]),
        json.dumps({"convfind_problem": describe_problem(problem())}),
    ],
)
def test_a_command_is_found_as_people_paste_it(text):
    assert parsed(text) == [problem()]


def test_tune_names_bad_lines_before_it_starts(convfind, tmp_path, fresh):
    log = tmp_path / "job.log"
    lines = [
        LINE,
        "epoch 1 \xe9",
        f"{LINE} -y three",
        LINE,
        "conv \u2013n 2 \u2013c",
        '{"convfind_problem": {"x',
        f"{LINE} -H 7",
    ]
    log.write_bytes("\r\n".join(lines).encode("utf-8-sig") + b"\r\n\xff\xfe binary")
    printed = convfind(f"tune {HERE}", log, status=2)
    assert [number for number in range(1, 9) if f"line {number}:" in printed] == [3, 5, 6]
    assert not fresh.exists()
    rows = convfind(f"tune --skip-bad --json {HERE}", log)
    assert [(row["problem"]["x"], row["time_us"] > 0) for row in rows] == [([2, 3, 6, 6], True), ([2, 3, 7, 6], True)]
    assert len(list(store.stored())) == 2


@seeded(60, 10)
@given(geometries(), st.randoms(use_true_random=False))
def test_any_layer_survives_as_a_driver_line(geometry, random):
    image, taps, steps = geometry
    values = dict(zip("HWyxuvpqlj", (*image, *taps, *(v for pair in steps.values() for v in pair)), strict=True))
    words = [f"-{flag} {value}" for flag, value in (values | {"n": 2, "c": 4, "k": 6, "g": 2, "F": 1}).items()]
    random.shuffle(words)
    expected = cf.Problem.create((2, 4, *image), (6, 2, *taps), groups=2, device="cpu", **steps)
    assert parsed(f"./bin/MIOpenDriver conv {' '.join(words)}") == [expected]


WORDS = [
    *(f"-{letter}" for letter in "nckHyFmSIzg_$%hAsi"),
    "--help",
    "--",
    *flags.COMMANDS,
    "\n",
    "\\\n",
    "trans",
    "nan",
]


@seeded(300, 20)
@given(st.lists(st.sampled_from(WORDS) | st.integers(-2, 9).map(str) | st.text(max_size=3), max_size=8))
def test_any_line_gives_problems_or_a_numbered_fault(words):
    text = " ".join(["conv -n 1", *words])
    problems, faults = logs.read_problems(text, "cpu")
    assert problems or 1 in faults
    assert all(1 <= number <= len(text.splitlines()) and fault for number, fault in faults.items())


SCRIPT = """
import os, sys, torch, neighbour
assert __name__ == "__main__" and sys.argv[1:] == ["--json", "-n", "a b"]
os.chdir("/")
torch.nn.Conv2d(3, 4, 3, bias=False)(torch.randn(2, 3, 6, 6)).sum().backward()
sys.exit(3)
"""


def test_run_then_tune_then_move_the_records(convfind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()

    def run(given):
        rows = convfind(f"run --json {given} train.py --json -n", "a b", status=3)
        os.chdir(tmp_path)
        return [(row["direction"], row["source"]) for row in rows]

    assert run("--no-tune --save-problems met.jsonl") == [("fwd", "stock"), ("bwd_weights", "stock")]
    assert len(convfind("tune met.jsonl --no-isolate --cache elsewhere").splitlines()) == 3
    assert convfind("db export all.json --json") == {"exported": 2}
    assert convfind("db clean --json") == {"removed": 2}
    assert "has no records" in convfind("db list")
    assert convfind("db import all.json --json") == {"imported": 2}
    assert convfind("db list").count("imported") == 2
    assert run("--no-isolate") == [("fwd", "recorded"), ("bwd_weights", "recorded")]
    assert run("--no-isolate --force") == [("fwd", "found"), ("bwd_weights", "found")]


def test_run_reports_after_a_script_raises(convfind, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\ntorch.conv1d(*torch.ones(2, 1, 1, 1))\nraise KeyError(7)"
    )
    printed = convfind("run --no-tune", script, status=1)
    assert "KeyError: 7" in printed
    assert "1x1x1 * 1x1x1" in printed


def test_doctor_says_why(convfind, tmp_path):
    cf.register_solver(Planted("picky")).declines = lambda *_: "it needs a quantum computer"
    facts = convfind("doctor --json")
    assert (facts["torch"], facts["faults"]) == (torch.__version__, [])
    assert [solver["reason"] for solver in facts["solvers"].values()] == [None, None, "it needs a quantum computer"]
    (tmp_path / "file").touch()
    assert "cannot be written" in convfind("doctor --cache", tmp_path / "file" / "cache", status=1)


def test_inspect_shows_a_kernel_with_or_without_a_gpu(convfind, tmp_path):
    ((kernel,),) = [row["kernels"] for row in convfind(f"inspect convfp16 {SMALL} -F 1 -S direct --no-isolate --json")]
    assert (kernel["name"], kernel["threads"], kernel["shared_bytes"]) == ("direct_fwd_fp16", 256, 0)
    assert 8 <= kernel["registers"] <= 255
    assert "struct Direct {" in kernel["source"]
    assert ".entry direct_fwd_fp16" in kernel["ptx"]
    assert "FFMA" in kernel.get("sass", "FFMA")
