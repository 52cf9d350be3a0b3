"""Real kills, real limits, and real concurrency."""

import errno
import os
import random
import resource
import signal
import stat
import time

import numpy as np
import pytest

import tsckpt
from tests.support import listing, run_python, start_python

LAYOUTS = [
    {},
    {"max_shard_bytes": 400_000},
    {"format": "v1"},
    {"format": "v1", "max_shard_bytes": 400_000},
]
SAVE_FOR_EVER = f"""
import itertools, random, sys, numpy as np, tsckpt
path, seed, layouts = sys.argv[1], int(sys.argv[2]), {LAYOUTS}
choose = random.Random(seed).choice
for step in itertools.count(seed * 1_000_000):
    tensors = {{name: np.full(50_000, float(step)) for name in "abc"}}
    tsckpt.save(path, tensors, durable=False, **choose(layouts))
    if step == seed * 1_000_000:
        print("saved", flush=True)
"""


def save(path, generation, **options):
    tsckpt.save(path, {name: np.full(50_000, float(generation)) for name in "abc"}, **options)


def generation_in(tensors):
    assert list(tensors) == list("abc")
    (generation,) = np.unique([np.asarray(tensor) for tensor in tensors.values()])
    return generation


@pytest.mark.exhaustive
def test_kill_at_random_moments(path):
    rng = random.Random(0)
    for seed in range(25):
        with start_python(SAVE_FOR_EVER, path, seed) as writer:
            assert writer.stdout.readline() == "saved\n"
            time.sleep(rng.uniform(0, 0.02))
        assert writer.returncode == -signal.SIGKILL
        assert generation_in(tsckpt.load(path)) // 1_000_000 == seed
    save(path, 0)
    assert listing(path) == ["model.data-00000-of-00001", "model.index"]


def test_readers_get_one_generation_while_writers_race(path):
    with start_python(SAVE_FOR_EVER, path, 1) as one, start_python(SAVE_FOR_EVER, path, 2) as two:
        assert one.stdout.readline() == two.stdout.readline() == "saved\n"
        held = tsckpt.open(path)
        first, seen = generation_in(held), set()
        while len(seen) < 150 and one.poll() is two.poll() is None:
            seen.add(generation_in(tsckpt.load(path, verify=False)))
        assert (one.poll(), two.poll(), generation_in(held)) == (None, None, first)


@pytest.mark.parametrize("options", LAYOUTS)
def test_file_size_limit(path, options):
    save(path, 1, **options)
    before, limits = listing(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(OSError, match=path) as caught:
            save(path, 2, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert (generation_in(tsckpt.load(path)), listing(path)) == (1, before)


def test_ctrl_c_stops_a_long_save(path, format):
    save(path, 1)
    before, done = listing(path), []

    def interrupt(size, total):
        done.append(size)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        tsckpt.save(path, {"w": np.broadcast_to(1.0, 2**27)}, format=format, progress=interrupt)
    assert max(done) < 2**27
    assert (generation_in(tsckpt.load(path)), listing(path)) == (1, before)


def test_failing_generator(path, format):
    save(path, 1)
    before = listing(path)
    with pytest.raises(ZeroDivisionError):
        tsckpt.save(path, ((str(i), 1 / i) for i in (1, 0)), format=format)
    assert (generation_in(tsckpt.load(path)), listing(path)) == (1, before)


def test_live_writers_files_are_not_swept(path):
    with tsckpt.Writer(path) as writer:
        writer.add("w", 1)
        run_python("import sys, tsckpt; tsckpt.save(sys.argv[1], {'other': 2})", path)
        save(path, 1)
    assert tsckpt.load(path) == {"w": 1}


def test_files_respect_the_umask(path, format):
    previous = os.umask(0o027)
    try:
        save(path, 1, format=format)
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(os.stat(file).st_mode) for file in tsckpt.open(path).files} == {0o640}


def test_read_only_folder_is_read_but_not_written(path):
    save(path, 1)
    os.chmod(os.path.dirname(path), 0o555)
    script = """
import os, sys, tsckpt
os.chdir(sys.argv[1])
if os.getuid() == 0:  # root may write anywhere; the working folder stays reachable through /proc
    os.setuid(65534)
print(len(tsckpt.load("/proc/self/cwd")))
try:
    tsckpt.save("/proc/self/cwd/model", {})
except PermissionError as error:
    print(error.filename)
"""
    try:
        assert run_python(script, os.path.dirname(path)).split() == ["3", "/proc/self/cwd/model"]
    finally:
        os.chmod(os.path.dirname(path), 0o755)


def test_2000_shards_with_256_descriptors(path, format):
    script = """
import resource, sys, numpy as np, tsckpt
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
tensors = {"w": np.arange(2000.0)}
tsckpt.save(sys.argv[1], tensors, format=sys.argv[2], max_shard_bytes=8, durable=False)
opened = [tsckpt.open(sys.argv[1]) for _ in range(4)]
print(len(opened[0].files) >= 2000, opened[-1]["w"][...].sum())
"""
    assert run_python(script, path, format).split() == ["True", "1999000.0"]
