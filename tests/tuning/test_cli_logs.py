"""`convfind tune` reads a log, however it was saved, as the layers that it names, or else names the line at fault."""

import json
import textwrap

import pytest
import torch

import torch_convfind as cf
from torch_convfind.cli import logs

TAG = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver "
FUSION_TAG = "MIOpen(HIP): Command [LogCmdFusion] ./bin/MIOpenDriver "
SHAPE = "-n 12 -c 16 -H 14 -W 15 -k 32 -y 3 -x 5 -p 1 -q 2 -u 2 -v 1 -l 1 -j 1"
LAYOUTS = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
VOLUME = (
    "convbfp16 -n 2 -c 4 --in_d 10 -H 6 -W 7 -k 8 --fil_d 2 -y 3 -x 3 --pad_d 1 -p 0 -q 0 --conv_stride_d 2 -u 1 -v 1 "
    "--dilation_d 1 -l 1 -j 1 --spatial_dim 3 -m trans -g 1 -F 4 -t 1 -M 1 -S 107"
)
FIRST, REST = "MIOpenDriver conv -n 12 -c 16 -H 14 -W 15 -k 32 -y 3 -x 5", "-p 1 -q 2 -u 2 -F 1"
WHOLE = f"{FIRST} {REST}"


def layer(weight=(32, 16, 3, 5), **more):
    options = {"stride": (2, 1), "padding": (1, 2), "device": "cuda", "tf32": False} | more
    return cf.Problem.create((12, 16, 14, 15), weight, benchmark=True, **options)


def volume():
    options = {"stride": (2, 1, 1), "padding": (1, 0, 0), "transposed": True, "direction": "bwd_weights"}
    return cf.Problem.create(
        (2, 4, 10, 6, 7), (4, 8, 2, 3, 3), dtype=torch.bfloat16, device="cuda", benchmark=True, **options
    )


def parsed(text, **options):
    problems, faults = logs.read_problems(text, "cuda", **options)
    assert faults == {}, text
    return problems


LOGGED = {
    f"{TAG}conv {SHAPE} -m conv -g 1 -F 1 -t 1 -M 1": layer(),
    f"{TAG}conv {SHAPE} -m conv -g 1 -F 2 -t 1 -M 0 -S 85": layer(direction="bwd_data", tf32=True),
    f"{TAG}convfp16 {SHAPE} {LAYOUTS} -m conv -g 2 -F 1 -t 1 -M 0": layer(
        (32, 8, 3, 5), groups=2, dtype=torch.float16, channels_last=True
    ),
    f"{TAG}{VOLUME}": volume(),
    f"{FUSION_TAG}CBAInferbfp16 -J 4 {SHAPE} -g 1": layer(dtype=torch.bfloat16, epilogue=["bias", "relu"]),
    f"{FUSION_TAG}CAInfer -J 5 {SHAPE} -g 1": layer(epilogue=["relu"]),
}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        *LOGGED.items(),
        (f"{FUSION_TAG}fp16 -J 6 {SHAPE} -g 1", layer(dtype=torch.float16, epilogue=["bias"])),
        (f"{FUSION_TAG} -J 6 {SHAPE} -g 1", layer(epilogue=["bias"])),
        (f"{TAG}conv {SHAPE} -m trans -g 4 -F 1 -t 1 -M 1", layer((16, 32, 3, 5), groups=4, transposed=True)),
        (
            f"conv {SHAPE.replace('-k 32', '-k 1')} -m trans -g 16 -F 1 -t 1",
            layer((16, 1, 3, 5), groups=16, transposed=True),
        ),
        (f"{WHOLE} -m trans -g 4", layer((16, 8, 3, 5), groups=4, transposed=True)),
    ],
)
def test_what_the_logger_prints(line, expected):
    assert parsed(line) == [expected]


def test_tf32_on_the_command_line_outranks_the_math_type():
    assert parsed(f"{WHOLE} -M 1", tf32=True) == [layer(tf32=True)]


@pytest.mark.parametrize(
    "more",
    [
        "--math_type -1 --init_output_nan 1 --gpubuffer_check 1 --tuning_policy 5 --use_hip_graph 1",
        r"-N 1 -\~ 2 '-&' 3 -& 4 -J 1 -G 1 -V 0 -w 2 -P 0 -i 100 -s 1 -S ConvDirectNaiveConvFwd",
        "-o 1 -d x.bin -e w.bin -a b.bin -D dy.bin -C /tmp/verified",
        "--in_d 0 --fil_d 0 --conv_stride_d 0 --dilation_d 0 --pad_d -1 --trans_output_pad_d 0",
    ],
)
def test_flags_that_leave_the_layer_as_it_is(more):
    assert parsed(f"{WHOLE} {more}") == parsed(f"{WHOLE} {more} -t 1") == [layer()]


NOISE = [
    "MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnorm -n 1 -c 3 -H 4 -W 4 -m 1 --forw 1 -b 0",
    f"{FUSION_TAG}CBAInfer -J 2 -n 1 -c 3 -H 4 -W 4 -m 1 -I 0",
    "./bin/MIOpenDriver pool -M 0 --input 1x3x8x8,192x64x8x1 -y 2 -x 2\n-p 0 -q 0 -v 2 -u 2 -g 1",
    'MIOpen(HIP): Info2 [SaveBinary] Saving binary for: "naive_conv.cpp.obj"; args:  -DMIOPEN_USE_FP16=1 -O3',
    "-O3 -Wall",
    "- id: 85 algo: 1, time: 0.2 ms, ws: 0, name: ConvDirectNaiveConvFwd",
    "-rw-r--r-- 1 me me 120 conv",
    "$ pytest -k conv -n 4",
    "$ python conv_bench.py -n 4 -H 14 && ./conv_test -n 4 -H 14",
    "$ convert -w 3 a.png",
    "$ srun -N 2 -G 8 \\\n  -i all python train.py",
    "12 -3.5 0.25",
    "-- Configuring done",
    "the first conv",
]


@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.parametrize("line", [WHOLE, next(iter(LOGGED))])
def test_other_lines_are_passed_over(line, noise):
    assert parsed(f"{noise}\n{line}\n{noise}\n") == [layer()]


@pytest.mark.parametrize(
    "text",
    [
        f"> {FIRST}\n> {REST}",
        f"> > {FIRST}\n> >\n> > {REST}",
        f"{FIRST}\n\n\n{REST}",
        f"{FIRST}\r\r\n{REST}\r\r\n",
        f"{FIRST} `\n  {REST}",
        f"{FIRST} ^\n  {REST}",
        f"{FIRST} \\ \n\n  {REST} \\\n  2>&1 | tee -a out.log",
        f"`{FIRST}`\n`{REST}`",
        f"```\n{FIRST}\n```\n```\n{REST}\n```",
        f"{FIRST}\n--in_layout=NCHW {REST}",
        f"{FIRST} {REST.replace('-u 2', '')}\n--conv_stride_h=2",
        f"{FIRST}\n-p1 -q2 -u2 -F1",
        f"# {FIRST}\n# {REST}",
        f"+ {FIRST}\n+ {REST}",
        f"    53 {FIRST} -k\n32 {REST}",
        f"9  {FIRST}\n10  {REST}",
        f"2026-03-01T10:00:09.5Z [stderr] {FIRST}\n2026-03-01T10:00:10.25Z [stderr] {REST}",
        WHOLE.replace(" ", "\n"),
        WHOLE.replace(" -", " \\\n    -"),
        WHOLE.replace("-", "\u2013").replace("\u2013n", "\u2014batchsize"),
        WHOLE.replace(" -p", " \u200b-p").replace("-u", r"--conv\_stride\_h"),
        json.dumps(WHOLE.split(), indent=2),
        json.dumps({"log": f"{WHOLE} -t 1\n", "stream": "stderr"}),
        json.dumps({"command": WHOLE}, separators=(",", ":")),
        f"**{WHOLE}**",
        f"<code>{WHOLE}</code>",
        f"| 3 | {WHOLE} | 0.25 |",
        f"It is slow with {WHOLE}.",
        f"{WHOLE} # -g 2",
        f"{WHOLE} # the first conv",
        f"{WHOLE} && {WHOLE}",
        f"{WHOLE}        -3.10 (-7.0%) 44.30 => 41.20",
        f"{WHOLE} 44.30",
        f"{WHOLE} 44 us",
        f"{WHOLE}\t44\t41",
        f"{WHOLE}: took 0.25 ms -> -nan",
        f"{WHOLE},0.25,0.5",
        f"{WHOLE} -t 1,44,PASSED",
    ],
)
def test_a_command_as_it_was_saved(text):
    assert parsed(text) == [layer()]


def chopped(line, width):
    return [line[start : start + width] for start in range(0, len(line), width)]


def wrapped(line, width):
    return textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)


@pytest.mark.parametrize("wrap", [chopped, wrapped])
@pytest.mark.parametrize("margin", ["", "> ", "[rank 3] "])
@pytest.mark.parametrize("tagged", [True, False])
def test_a_log_wrapped_at_any_width(wrap, margin, tagged):
    lines = [line if tagged else line.partition("./bin/")[2] for line in LOGGED]
    for width in range(30, 200):
        text = "\n".join(margin + part for line in lines for part in wrap(line, width))
        assert parsed(text) == list(LOGGED.values()), text


@pytest.mark.parametrize(("line", "expected"), LOGGED.items())
def test_a_logged_line_cut_anywhere_is_no_other_layer(line, expected):
    """Once `-F` is there, a line is one that releases without `-M` print."""
    end = line.index(" -F") + 4 if " -F" in line else len(line)
    for length in range(line.index(" -"), end):
        problems, faults = logs.read_problems(f"{line[:length]}\n{line}", "cuda")
        assert (problems, list(faults)) == ([expected], [1]), line[:length]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{FIRST}\nWarning: the disk is full\n{REST}", "line 4 has flags"),
        (f"{FIRST}\n# {REST}", "line 3 has flags"),
        (f"{FIRST}\nINFO {REST}", "line 3 has flags"),
        (f"{FIRST}\n-F 1 selects the forward pass", "line 3 has flags"),
        (f"`{FIRST}`\n`-F 1` selects the forward pass", "line 3 has flags"),
        (f"MIOpenDriver conv\nWarning: the disk is full\n{REST}", "line 4 has flags"),
        (f"    53 {FIRST} -k 3\n2 {REST}", "unrecognized arguments: 2"),
        (f"{FIRST}  # the shape\n{REST}", "line 3 has flags after"),
        (f"{FIRST}\n-n 4 -c 8", "gives -c again"),
        (f"{FIRST}\n--padding 1", "--padding"),
        (f"{FIRST}; {REST}", "flags follow the ';'"),
        (f"{FIRST}<br>{REST}", "flags follow the '<'"),
        (f"{FIRST} \\", "backslash"),
        (f"{FIRST} -", "'-'"),
        (f"{FIRST} ...", "'...'"),
        (f"{FIRST} -t 1 $MORE", "'$MORE'"),
        ("MIOpenDriver conv $SHAPE", "'$SHAPE'"),
        (f"{FIRST} NHWC", "'NHWC'"),
        (f"{FIRST} -u 2 2", "'2'"),
        (f"{FIRST}\n1", "'1'"),
        (f"{FIRST} -k 1,024", "',024'"),
        (f"{FIRST} 0.25 ms {REST}", "0.25 ms"),
        (f"{FIRST} - p 1", "- p 1"),
        ("conv -g 1 -F 1 -t 1 -M 1", "only the end"),
        (f"conv {SHAPE} -m trans -g 4 -F 1 -t 1", "--out_channels 128 or --out_channels 32"),
        (f"{FUSION_TAG} -J 0 {SHAPE} -g 1", "add -M 1"),
        (f"{TAG}convint8 {SHAPE} -m conv -g 1 -F 1 -t 1", "convint8 is not supported"),
        *(
            (f"{prefix}{name} {SHAPE}", f"{name} is not supported as a command")
            for prefix in ("", "./bin/MIOpenDriver ")
            for name in ("convbf16", "convFP16", "Conv", "conv2d", "conv:", "cbainfer", "conv${TYPE}")
        ),
        (f"MIOpenDriver $COMMAND {SHAPE}", "$COMMAND is not supported as a command"),
        (f"./bin/MIOpenDriver {SHAPE}", "MIOpenDriver is not supported as a command"),
    ],
)
def test_what_is_in_doubt_is_named_and_not_tuned(text, cause):
    problems, faults = logs.read_problems(f"{TAG}{VOLUME}\n{text}", "cuda")
    assert (problems, list(faults)) == ([volume()], [2])
    assert cause in faults[2]
