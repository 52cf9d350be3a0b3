"""A background save that fails, unknown to the program, fails the process. No other does."""

import multiprocessing
import subprocess
import sys

import pytest

from tsckpt import CheckpointManager

PRELUDE = """
import atexit, contextlib, gc, multiprocessing, os, sys, threading
early = []
atexit.register(lambda: [call() for call in early])  # runs after any that an import registers
import tsckpt

def save(size=2, step=1):
    '''With the size 2, a gap makes it fail in the background.'''
    manager = tsckpt.CheckpointManager("run", durable=False)
    manager.save(step, {"w": tsckpt.Piece([1], shape=[size], start=[0])}, background=True)
    return manager

def finish():
    [thread.join() for thread in threading.enumerate() if thread.name == "tsckpt save"]

def catch(manager):
    with contextlib.suppress(tsckpt.errors.InvalidArgumentError):
        manager.wait()

def save_and_catch():
    catch(save())
"""


@pytest.fixture
def run(tmp_path):
    def run(program):
        (tmp_path / "main.py").write_text(f"{PRELUDE}\nif __name__ == '__main__':\n    {program}")
        command = [sys.executable, "main.py"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    return run


@pytest.mark.parametrize(
    "program",
    [
        "manager = save()",
        "save(); finish(); gc.collect()",
        "save(); sys.exit(0)",
        "save(); finish(); save(1, 2).close()",
        "threading.Thread(target=lambda: save().close()).start()",
        "atexit.register(save)",
        "atexit.register(save().close)",
        "early.append(save().close)",
        "type('Trainer', (), {'__del__': lambda _: save().close()})()",
        "save(); early.append(lambda: setattr(sys, 'stderr', sys.__stderr__))",
    ],
)
def test_a_failure_that_nothing_caught_is_printed_and_fails_the_process(run, program):
    done = run(program)
    assert done.returncode == 120
    assert "has a gap" in done.stderr.partition("ckpt-1 failed")[2]


@pytest.mark.parametrize("change", ["sys.stderr = None", "sys.stderr.close()"])
def test_the_process_fails_even_with_nowhere_to_print(run, change):
    assert run(f"save(); {change}").returncode == 120


def test_other_exit_handlers_run_and_buffered_output_is_flushed(run, tmp_path):
    done = run(
        "log = open('log', 'w'); log.write('buffered'); print('main'); "
        "early.append(lambda: print('early', file=sys.stderr, flush=True)); "
        "atexit.register(print, 'before'); save(); atexit.register(print, 'after')"
    )
    assert (done.returncode, done.stdout.split()) == (120, ["main", "after", "before"])
    assert (tmp_path / "log").read_text() == "buffered"
    assert done.stderr.startswith("early\n")


def test_a_save_that_the_exit_cuts_short_fails_the_process(run):
    """Python does not wait for a daemon thread, and this one saves as the exit begins."""
    done = run(
        "began = threading.Event(); stall = lambda *_: (began.set(), threading.Event().wait()); "
        "manager = tsckpt.CheckpointManager('run', progress=stall); "
        "late = lambda: (threading.main_thread().join(), manager.save(1, {'w': 1}, background=1)); "
        "threading.Thread(target=late, daemon=True).start(); atexit.register(began.wait)"
    )
    assert done.returncode == 120 and "ckpt-1 did not finish" in done.stderr


@pytest.mark.parametrize(
    ("program", "status", "steps"),
    [
        ("save(1)", 0, [1]),
        ("save(1); sys.exit(3)", 3, [1]),
        ("save_and_catch()", 0, []),
        ("save_and_catch(); sys.exit(3)", 3, []),
        ("atexit.register(catch, save())", 0, []),
        ("manager = save(); early.append(lambda: catch(manager))", 0, []),
    ],
)
def test_a_success_or_a_failure_that_was_caught_leaves_the_status(
    run, tmp_path, program, status, steps
):
    done = run(program)
    assert (done.returncode, done.stderr) == (status, "")
    assert CheckpointManager(tmp_path / "run").steps() == steps


def test_a_failure_that_ends_the_program_is_not_printed_again(run):
    done = run("save().close()")
    assert (done.returncode, done.stderr.count("InvalidArgumentError:")) == (1, 1)


def in_process(method, target):
    return (
        f"child = multiprocessing.get_context({method!r}).Process(target={target}); "
        "child.start(); child.join(); print(child.exitcode)"
    )


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.parametrize(("target", "status"), [("save", 120), ("save_and_catch", 0)])
def test_a_multiprocessing_child_has_its_own_status(run, method, target, status):
    done = run(in_process(method, target))
    assert (done.returncode, int(done.stdout)) == (0, status)
    assert done.stderr.count("ckpt-1 failed") == bool(status)


@pytest.mark.posix
def test_a_forked_child_does_not_inherit_its_parents_failure(run):
    done = run("manager = save(); finish(); os.fork() or sys.exit(); print(os.wait()[1])")
    assert (done.returncode, done.stdout, done.stderr.count("ckpt-1 failed")) == (120, "0\n", 1)
