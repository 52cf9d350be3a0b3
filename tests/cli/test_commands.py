import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tsckpt
from tests.support import FIXTURES, V2_DTYPES, flip_byte, random_tensor
from tsckpt.cli import main

MODEL = {"enc": {"w": np.arange(600, dtype=np.float32).reshape(20, 30), "b": [0.5]}, "step": 7}
COMMANDS = ["ls", "show", "verify", "diff", "convert", "average", "steps", "pin", "rm", "cp"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Save a checkpoint "model", and return a function that runs a command.

    The function returns the lines of standard output, and then those of standard error.
    """
    monkeypatch.chdir(tmp_path)
    tsckpt.save("model", MODEL, durable=False)

    def run(*arguments, status=0):
        try:
            found = main(list(map(str, arguments)))
        except SystemExit as exit:
            found = exit.code
        assert found == status
        return "".join(capsys.readouterr()).splitlines()

    return run


def test_ls(run):
    assert run("ls", "model") == [
        "name   dtype    shape        size",
        "enc/b  float64  [1]           8 B",
        "enc/w  float32  [20, 30]  2.3 KiB",
        "step   int64    []            8 B",
        "",
        "3 tensors, 602 values, 2.4 KiB (v2) in model",
    ]


def test_ls_as_a_tree(run):
    lines = [" ".join(line.split()) for line in run("ls", "model", "--tree")]
    assert lines[1:3] == ["enc/ 2 tensors 2.4 KiB", "b float64 [1] 8 B"]
    assert [line.split()[0] for line in run("ls", "model", "--depth=1")[1:-2]] == ["enc/", "step"]


def test_ls_with_slices_and_shards(run):
    lines = run("ls", FIXTURES / "tensorflow/saver-v1", "--slices", "--shards")
    assert "slice 0,3:14,13 in model-00000-of-00002" in map(str.strip, lines)


def test_long_name_gets_its_own_line_on_a_terminal(run, monkeypatch):
    tsckpt.save("model", {"n" * 70: 1, "short": 1})
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    assert max(map(len, run("ls", "model"))) == 70


@pytest.mark.parametrize("words", [["enc/w", "[1, :3]"], ["enc/w[1,:3]"], ["enc/w", "1,0:3"]])
def test_show_a_part(run, words):
    assert run("show", "model", *words)[2:] == [
        "[30. 31. 32.]",
        "",
        "min 30   max 32   mean 31   NaN 0   Inf 0",
    ]


def test_show_has_a_histogram(run):
    assert run("show", "model", "enc/w")[-1].split() == [">=", "539.1", "60", "#" * 36]


@pytest.mark.parametrize("dtype", V2_DTYPES)
def test_show_any_dtype(run, dtype):
    tsckpt.save("model", {"w": random_tensor(dtype, (4, 9))}, durable=False)
    assert run("show", "model", "w")[0] == f"w: {dtype} [4, 9]"
    found = json.loads("".join(run("show", "model", "w", "--json")), parse_constant=pytest.fail)
    assert len(found["values"]) == 4


def test_exit_status_of_verify(run):
    assert run("verify", "model") == ["model: OK, 3 tensors"]
    flip_byte("model.data-00000-of-00001", 5)
    assert run("verify", "model", status=1)[-1] == "model: 1 problem, in 1 of 3 tensors"
    assert "--salvage" in run("convert", "model", "out", status=1)[-1]
    assert "'enc/w'" in run("convert", "model", "out", "--salvage", status=1)[-1]
    assert list(tsckpt.load("out")) == ["enc/b", "step"]


def test_missing_data_file_is_damage(run):
    os.remove("model.data-00000-of-00001")
    assert "--salvage" in run("convert", "model", "out", status=1)[-1]


def test_closed_output_is_no_error(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    assert run("verify", "model") == []


def test_convert_then_diff(run):
    run("convert", "model", "out.npz", "--cast", "float16", "--rename", "step", "n")
    assert run("diff", "model", "out.npz", status=1)[:3] == [
        "- step",
        "+ n",
        "~ enc/w  float32 -> float16, 0 of 600 differ",
    ]
    run("average", "model", "model", "--out", "mean", "--max-shard-size", "1KiB")
    assert len(tsckpt.open("mean").files) == 4
    assert run("diff", "model", "mean") == ["no differences in 3 tensors"]


def test_notes_speak_of_flags(run):
    tsckpt.save("model", MODEL, object_graph=True)
    assert "--plain-names" in run("convert", "model", "out.safetensors")[-1]


def test_dry_run(run):
    lines = run("convert", "model", "out", "--dry-run", "--exclude=*b", "--rename", "^s", "S")
    assert lines[:3] == ["drop    enc/b", "keep    enc/w", "rename  step -> Step"]
    assert len(os.listdir()) == 2


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        ("ls model", "total_elements", 602),
        ("show model step", "values", 7),
        ("verify model", "ok", True),
        ("diff model model", "same", True),
        ("convert model out.npz", "format", "npz"),
    ],
)
def test_json(run, words, key, value):
    assert json.loads("".join(run(*words.split(), "--json")))[key] == value


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ls nothing", "nothing"),
        ("show model enc/W", "did you mean 'enc/w'"),
        ("show model enc/w [a]", "not a part"),
        ("show model enc/w [::0]", "enc/w"),
        ("convert model model", "--force"),
        ("convert model out --max-shard-size big", "500MB"),
        ("convert model model.index/out", "model.index"),
        ("convert model out.h5", "cannot write .h5"),
        ("convert model out.h5", "--format v2"),
        ("convert model out.npz --cast bfloat16", "use --exclude"),
        ("convert model out --rename w{99999999999999999999} x", "cannot rename"),
        ("", "COMMAND"),
    ],
)
def test_mistakes_give_a_message(run, words, message):
    assert message in run(*words.split(), status=2)[-1]


@pytest.mark.parametrize(
    "words", ["ls odd", "ls odd --tree", "diff model odd", "convert odd out --dry-run"]
)
def test_control_characters_are_escaped(run, words):
    tsckpt.save("odd", {b"a\x1b[2J\n\xff": 1})
    lines = run(*words.split(), status=words.startswith("diff"))
    assert any(r"a\x1b[2J\n\udcff" in line for line in lines)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_and_fits_a_terminal(run, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = run(command, "--help")
    assert lines[-1].startswith(f"  tsckpt {command} ")
    assert max(map(len, lines)) <= 80


def test_version(run):
    assert run("--version") == [f"tsckpt {tsckpt.__version__}"]


def test_closed_pipe_is_quiet(path):
    tsckpt.save(path, {str(i): i for i in range(10_000)}, durable=False)
    command = [sys.executable, "-m", "tsckpt", "ls", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_ls_verify_and_diff_choose_tensors(run):
    tsckpt.save("other", MODEL | {"step": 8, "extra": 1})
    flip_byte("model.data-00000-of-00001", 0)
    assert run("ls", "model", "--include=enc/*", "--exclude=*b")[-1].startswith(
        "1 tensor, 600 values"
    )
    assert run("verify", "model", "--exclude=enc/w") == ["model: OK, 2 tensors"]
    assert run("diff", "model", "other", "--include=*/b") == ["no differences in 1 tensor"]
    assert run("diff", "model", "other", "--include=extra", status=1)[0] == "+ extra"
    for command in ["ls"], ["verify"], ["diff", "other"]:
        assert "no tensor matches 'enc'" in run(*command, "model", "--include=enc", status=2)[0]


def test_a_port_is_checked_and_made(run):
    tsckpt.save("port.safetensors", {"enc.weight": MODEL["enc"]["w"].T})
    changes = ["--include=enc/w", "--rename", "/w$", ".weight"]
    assert run("diff", "model", "port.safetensors", *changes, status=1)[0].split()[:2] == [
        "~",
        "enc.weight",
    ]
    for glob in "*/w", "*.weight":
        run("diff", "model", "port.safetensors", *changes, "--transpose", glob)
    run("convert", "model", "made", *changes, "--transpose=*/w")
    run("diff", "made", "port.safetensors")
    assert "no tensor matches" in run("convert", "model", "x", "--transpose=w", status=2)[0]


def test_ls_in_a_pipe_has_one_line_for_each_tensor(tmp_path):
    tsckpt.save(tmp_path / "m", {"a" * 300: np.ones((2, 3)), "b": 1})
    command = [sys.executable, "-m", "tsckpt", "ls", tmp_path]
    lines = subprocess.check_output(
        command, text=True, env=os.environ | {"COLUMNS": "30"}
    ).splitlines()
    assert [line.split()[:2] for line in lines[1:3]] == [["a" * 300, "float64"], ["b", "int64"]]


def test_the_tree_groups_at_dots_and_slashes_alike(run):
    model = {f"{part}.{i}.weight": np.ones(2) for part in ("encoder", "head") for i in range(3)}
    tsckpt.save("state", {"model": model, "step": 1, "x": {".HIDDEN": {"y": 1}}})
    lines = [line.split()[0] for line in run("ls", "state", "--depth=2")[1:-2]]
    assert lines == ["model/", "encoder.", "head.", "step", "x/", ".HIDDEN/"]
