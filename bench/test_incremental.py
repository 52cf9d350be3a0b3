"""A manager's durable steps with `incremental=True`, against the same steps without it."""

import itertools
import os

import pytest

import tsckpt
from bench.inputs import GPT2, random_arrays
from bench.peers import holds
from bench.race import Peer, race

ADAPTERS = {f"adapter_{number}": (64, 768) for number in range(24)}  # 1% of the model


def train(arrays):
    for array in arrays.values():
        array += 1


def space_of(folder):
    return sum({(stat := path.stat()).st_ino: stat.st_size for path in folder.iterdir()}.values())


@pytest.mark.parametrize("frozen", ["99%", "nothing"])
def test_a_later_step(folder, frozen):
    state = random_arrays(GPT2 | ADAPTERS)
    trained = {name: state[name] for name in (ADAPTERS if frozen == "99%" else state)}

    def saver(name, **options):
        manager, steps = tsckpt.CheckpointManager(folder / name, **options), itertools.count()
        return lambda: manager.save(next(steps), state) or manager

    def prepare():
        train(trained)
        for name in "full", "incremental":  # so that nobody is timed pruning
            for path in sorted((folder / name).glob("*.index"), key=os.path.getmtime)[:-2]:
                for file in path.parent.glob(f"{path.stem}.*"):
                    file.unlink()
        os.sync()

    ours, full = saver("incremental", incremental=True), saver("full")
    ours(), train(trained), ours()
    race(
        f"A step of GPT-2, {frozen} frozen",
        ours,
        [Peer("a full step", full)],
        lambda manager: holds(state)(manager.restore()),
        prepare,
        rounds=15,
        memory=True,
    )


def test_ten_kept_steps_take_the_space_of_about_two(folder):
    state, manager = (
        random_arrays(GPT2 | ADAPTERS),
        tsckpt.CheckpointManager(folder, incremental=True),
    )
    for step in range(10):
        train({name: state[name] for name in ADAPTERS})
        manager.save(step, state)
    ratio = space_of(folder) / sum(array.nbytes for array in state.values())
    print(f"Ten steps take {ratio:.2f}x the space of one.")
    assert ratio <= 2.2
