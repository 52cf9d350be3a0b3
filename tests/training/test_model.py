"""Two managers in one folder, or a group, under random faults, against a model of the folder.

They save, restore, pin, remove and go back. `--operations` sets the length.
A failure names its seed and the last operations.
"""

import contextlib
import faulthandler
import itertools
import os
import random
import signal
import sys
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tsckpt
from tests.states import ThreadRank, rows
from tests.storage.servers import Bucket
from tests.training.faults import Faults, Killed, forget_the_killed
from tsckpt import CheckpointManager, Piece
from tsckpt._storage.connect import connect
from tsckpt._storage.remote import stores
from tsckpt._storage.staging import copying
from tsckpt._storage.staging.base import Staging

pytestmark = [pytest.mark.posix, pytest.mark.filterwarnings("ignore:old files could not")]

STORAGES = ["local", "store"]
HALVES = [0, 1]  # so that a long run can be spread over cores
OPERATIONS_PER_SEED = 50
HANG_SECONDS = 60
FAULTS = [None, None, None, "kill", "kill", "full", "blip", "outage", "interrupt", "handler"]
GROUP_FAULTS = [None, None, None, "kill", "kill", "kill", "full", "blip", "outage"]
EDITS = ["pin", "unpin", "remove", "go back"]
STEP_BYTES = 96_000
LAYOUTS = [{}, {"max_shard_bytes": 8}, {"format": "v1"}, {"format": "v1", "max_shard_bytes": 9}]
LAYOUTS += [{"incremental": True}] * 3
FROZEN_BYTES = 48_000


def frozen_in(version):
    """A tensor that stays the same for several versions."""
    return np.full((6, FROZEN_BYTES // 48), version // 9)


def loss_of(version):
    """Every save has a version of its own, in its tensors. Some have no metrics."""
    return {"loss": version * 7919 % 1009} if version % 4 else {}


class Model:
    """The steps of one name, as (step, version) in the order of saving."""

    def __init__(self, rng):
        self.steps, self.pins = [], set()
        self.abandoned, self.ever_abandoned = set(), set()  # of (step, version), and of steps
        self.options = {
            "max_to_keep": rng.choice([1, 1, 2, 3]),
            "keep_every": rng.choice([None, None, 7]),
            "keep_best": rng.choice([None, "loss"]),
        }

    def kept(self, steps):
        count, every, metric = self.options.values()
        scored = [one for one in steps if metric and loss_of(one[1])]
        best = min(scored, key=lambda one: loss_of(one[1])["loss"], default=None)
        last = steps[-count:] + [one for one in steps if one[0] in self.pins]
        return [one for one in steps if one in (*last, best) or (every and one[0] % every == 0)]

    def choose_step(self, rng):
        known = [step for step, _ in self.steps] or [0]
        step = rng.choice([max(known) + 1] * 4 + [known[-1], rng.randrange(20)])
        return max(known) + 1 if step in self.pins & self.ever_abandoned else step

    def later_than(self, base):
        after = self.steps[self.steps.index(base) + 1 :]
        return [one for one in self.steps if one in after or one[0] > base[0]]

    def outcomes(self, attempts):
        """What there may be after saves, given as (step, version, was reported), in their order."""
        choices = [["saved"] if reported else ["saved", "half", "not"] for *_, reported in attempts]
        starts = [self.kept(self.steps)]
        if len(attempts) > 1:  # the later may have ended first, and pruned by the old metrics
            step, version, _ = attempts[-1]
            left = self.kept([*(one for one in self.steps if one[0] != step), (step, version)])
            starts.append([one for one in self.steps if one in left])
        ways = itertools.product(starts, itertools.product(*choices), [True, False])
        for steps, fates, prunes_between in ways:
            for (step, version, _), fate in zip(attempts, fates, strict=True):
                if fate == "saved":
                    steps = [*(one for one in steps if one[0] != step), (step, version)]
                elif fate == "half":  # replaced, but not yet moved to the end of the list
                    steps = [(step, version) if one[0] == step else one for one in steps]
                steps = self.kept(steps) if prunes_between else steps
            yield self.kept(steps)


class Run:
    def __init__(self, folder, faults, rng, tally):
        self.folder, self.faults, self.rng, self.tally = folder, faults, rng, tally
        self.names = ["ckpt", rng.choice(["ckpt", "ema"])]
        self.models = {name: Model(rng) for name in self.names}
        self.versions, self.attempts = itertools.count(1), []
        self.restart()

    def restart(self):
        self.layouts = [self.rng.choice(LAYOUTS) for _ in self.names]
        self.managers = [
            CheckpointManager(
                self.folder,
                checkpoint_name=name,
                durable=False,
                **self.models[name].options,
                **layout,
            )
            for name, layout in zip(self.names, self.layouts, strict=True)
        ]

    def save(self, who, how, step=None):
        name, manager, version = self.names[who], self.managers[who], next(self.versions)
        step = self.models[name].choose_step(self.rng) if step is None else step
        tensors, metrics = {"a": version, "b": version}, loss_of(version)
        if "incremental" in self.layouts[who]:
            tensors["frozen"] = frozen_in(version)
        attempt = [name, step, version, False]

        def overtaken():
            yield "a", version
            self.save(1 - who, "plain")
            self.attempts.remove(attempt)  # it is the later of the two, if they ever end
            self.attempts.append(attempt)
            yield "b", version

        self.attempts.append(attempt)
        if how == "parts" and "format" not in self.layouts[who]:
            shares = [{"a": version}, {"b": Piece(version, shape=(), start=())}]
            parts = [manager.save_part(step, share) for share in shares]
            manager.commit_parts(step, parts, metrics=metrics)
        elif how == "overtaken":
            manager.save(step, overtaken(), metrics=metrics)
        else:
            manager.save(step, tensors, metrics=metrics, background=how == "background")
            manager.wait()
        attempt[3] = True

    def restore(self, who):
        if steps := self.models[self.names[who]].steps:
            manager = self.managers[who]
            restored = manager.restore(names=["a", "b"])  # which is no going back
            assert (manager.restored_step, restored["a"]) == steps[-1]

    def on_all(self, who, work):
        work(self.managers[who])

    def edit(self, who, name, how, fault):
        """Pins, unpins, removes or goes back to a step, and checks the folder afterwards."""
        model, rng = self.models[name], self.rng
        chosen = step, _ = rng.choice(model.steps)
        later = model.later_than(chosen)
        targets = {*range(max(later, default=[0])[0] + 1)} - model.pins - {step}
        if how == "go back" and not (later and targets):
            return
        marks = CheckpointManager(self.folder, checkpoint_name=name)._run.read().file.abandoned
        left = {number for own, number in marks if own == name} | {one[0] for one in later}
        self.attempts, failure = [], None
        self.faults.arm(fault, int(rng.expovariate(1 / 25)), after_effect=rng.random() < 0.5)
        try:
            if how == "go back":
                self.on_all(who, lambda manager: manager.restore(step))
                self.save(who, "plain", rng.choice(sorted(targets)))
            else:
                self.on_all(who, lambda manager: getattr(manager, how)(step))
            assert not (how == "remove" and step in model.pins)
        except tsckpt.errors.InvalidArgumentError as error:
            assert how == "remove" and step in model.pins and "pinned" in str(failure := error)
        except (Killed, OSError) as error:
            assert self.faults.has_struck, error
            failure = error
        self.tally[how] += 1
        self.faults.disarm()
        if fault == "kill":
            forget_the_killed()
        if fault == "kill" or how == "go back":
            self.restart()
        if how == "go back":
            self.check_going_back(name, chosen, left - {step})
        else:
            self.check_edit(name, how, chosen, failure)
        self.attempts = []
        self.check(is_tidy=False, name=name)

    def check_edit(self, name, how, chosen, failure):
        model, found, step = self.models[name], self.steps_in_folder(name), chosen[0]
        before = after = model.steps, model.pins
        if how != "remove":
            after = model.steps, model.pins | {step} if how == "pin" else model.pins - {step}
        elif step not in model.pins:
            after = [one for one in model.steps if one != chosen], model.pins
        now = found, self.flagged(name, "is_pinned")
        assert now == after or (failure and now == before)
        model.steps, model.pins = now

    def check_going_back(self, name, base, left):
        """`left` has the steps that are to be abandoned, with those that were already."""
        model, found = self.models[name], self.steps_in_folder(name)
        for _, step, version, is_reported in self.attempts:
            stay = [one for one in model.steps if one in (base, *model.kept(model.steps))]
            order = sorted(stay, key=lambda one: one[0] not in left)
            expected = [*(one for one in order if one[0] != step), (step, version)]
            abandoned = {one for one in found[:-1] if one[0] in left}
            is_marked = {number for number, _ in abandoned} == self.flagged(name, "is_abandoned")
            if model.kept(found) == model.kept(expected) and is_marked:
                model.abandoned = abandoned
                model.ever_abandoned |= left
            else:  # the save was not listed, so nothing has been abandoned
                assert not is_reported and base in found
                assert model.kept(found) in list(model.outcomes([(step, version, False)]))
            model.steps = found

    def flagged(self, name, question):
        state = CheckpointManager(self.folder, checkpoint_name=name)._run.read()
        return set(filter(getattr(state, question), state.in_order_of_saving()))

    def operate(self):
        """Gives a description of what it did."""
        rng, who, fault = self.rng, self.rng.randrange(2), self.rng.choice(FAULTS)
        if rng.random() < 0.25 and self.models[self.names[who]].steps:
            how, fault = rng.choice(EDITS), rng.choice(GROUP_FAULTS)
            yield f"{how} by {who}, {fault}"
            return self.edit(who, self.names[who], how, fault)
        how = rng.choice(["plain"] * 3 + ["background"] * 2 + ["restore", "parts", "overtaken"])
        if fault == "handler" and how in ("restore", "overtaken", "parts"):
            how = "plain"
        yield f"{how} by {who}, {fault}"

        def handle(*_):
            if fault == "interrupt":
                raise KeyboardInterrupt
            self.save(who, "plain")

        signal.signal(signal.SIGUSR1, handle)
        kind = "signal" if fault in ("interrupt", "handler") else fault
        self.faults.arm(kind, int(rng.expovariate(1 / 30)), after_effect=rng.random() < 0.5)
        self.attempts, failed = [], False
        try:
            self.restore(who) if how == "restore" else self.save(who, how)
            os.getpid()  # a signal that another thread raised is handled by now
        except FileExistsError:  # on a store, the later of two saves of one step stops the other
            failed = True
            assert len({(name, step) for name, step, *_ in self.attempts}) < len(self.attempts)
        except (Killed, KeyboardInterrupt, OSError):
            failed = True
            if not self.faults.has_struck or fault == "handler":
                raise
            if fault == "blip" and how not in ("overtaken", "parts"):  # those cannot start over
                raise
        if fault == "interrupt":
            self.managers[who].wait()
        has_struck = self.faults.has_struck
        self.tally[fault if has_struck else None] += 1
        self.faults.disarm()
        if fault == "kill":
            forget_the_killed()
            self.restart()
        self.check(is_tidy=not (has_struck or failed) and how == "plain", name=self.names[who])

    def check(self, is_tidy, name):
        for own, model in self.models.items():
            found = self.steps_in_folder(own)
            outcomes = list(model.outcomes([one[1:] for one in self.attempts if one[0] == own]))
            assert model.kept(found) in outcomes  # beside those, some may have yet to be pruned
            assert found == model.kept(found) or not (is_tidy and own == name)
            model.steps = found
            assert self.flagged(own, "is_pinned") == model.pins
            model.abandoned &= set(found[:-1])
            abandoned = self.flagged(own, "is_abandoned")
            assert {step for step, _ in model.abandoned} <= abandoned <= model.ever_abandoned
        if is_tidy:
            assert tsckpt.load(self.folder)["a"] == self.models[name].steps[-1][1]
            self.check_for_debris(name)
            self.check_that_the_last_two_steps_share_no_file(name)

    def steps_in_folder(self, name):
        reader = CheckpointManager(self.folder, checkpoint_name=name)
        found = []
        for step in reader._run.read().in_order_of_saving():
            tensors = reader.restore(step)
            version = int(tensors["a"])
            assert (tensors["b"], reader.metrics(step)) == (version, loss_of(version))
            assert (tensors.get("frozen", frozen_in(version)) == frozen_in(version)).all()
            found.append((step, version))
        assert reader.latest_step() == (found[-1][0] if found else None)
        return found

    def check_that_the_last_two_steps_share_no_file(self, name):
        if "://" not in self.folder:
            prefixes = [f"{self.folder}/{name}-{step}" for step, _ in self.models[name].steps[-2:]]
            inodes = [os.stat(path).st_ino for one in prefixes for path in tsckpt.open(one).files]
            assert len(set(inodes)) == len(inodes)

    def check_for_debris(self, name):
        fs, folder = connect(self.folder)
        others = [other for other in self.models if other != name]
        starts = [f"{name}-{step}{then}" for step, _ in self.models[name].steps for then in ".-"]
        starts += ["checkpoint", *others, *(f".{other}" for other in others)]
        left = [one for one in fs.names_in(folder) if not f"{one}.".startswith(tuple(starts))]
        assert [one for one in left if not one.endswith((".parts", ".replacing"))] == []


class GroupRun(Run):
    """One job, whose number of ranks may change at a restart. Its disk has room for one more step.

    Any save without a fault must succeed, whatever earlier kills have left.
    """

    def __init__(self, folder, faults, rng, tally):
        self.folder, self.faults, self.rng, self.tally = folder, faults, rng, tally
        self.models = {"ckpt": Model(rng)}
        self.versions, self.attempts, self.saved_by = itertools.count(1), [], {}
        self.restart()

    def restart(self):
        size, limit = self.rng.choice([2, 2, 3]), self.rng.choice([None, STEP_BYTES // 4])
        messages, barrier = [None] * size, threading.Barrier(size, timeout=HANG_SECONDS)
        options = {"durable": False, "max_shard_bytes": limit, **self.models["ckpt"].options}
        options["incremental"] = self.rng.random() < 0.6
        self.groups = [ThreadRank(rank, messages, barrier) for rank in range(size)]
        self.managers = [CheckpointManager(self.folder, group=g, **options) for g in self.groups]

    def on_each_rank(self, work):
        with ThreadPoolExecutor(len(self.groups)) as pool:
            futures = [
                pool.submit(work, *pair) for pair in zip(self.groups, self.managers, strict=True)
            ]
        return [future.exception() for future in futures]

    def on_all(self, _, work):
        self.raise_any(self.on_each_rank(lambda _, manager: work(manager)))

    def raise_any(self, errors):
        assert all(errors) or not any(errors)
        for error in filter(None, errors):
            raise Killed if "Killed" in repr(error) else error

    def used_bytes(self):
        """Of all files that hold tensors. The others are small."""
        if "://" in self.folder:
            objects = list(connect(self.folder)[0].store.fs.objects.values())
            return sum(len(data) for data, *_ in objects if len(data) > 4000)
        sizes = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    sizes[entry.inode()] = entry.stat().st_size
        return sum(size for size in sizes.values() if size > 4000)

    def save(self, _, how, step=None):
        model, version = self.models["ckpt"], next(self.versions)
        known, is_going_back = [step for step, _ in model.steps], step is not None
        step = model.choose_step(self.rng) if step is None else step
        whole = np.full((6, (STEP_BYTES - FROZEN_BYTES) // 48), version)

        def work(group, manager):
            state = {
                "a": version,
                "b": version,
                "own": (version, group.rank),
                "w": rows(group, whole),
                "frozen": rows(group, frozen_in(version)),
            }
            manager.save(step, state, metrics=loss_of(version), background=how == "background")
            manager.wait()

        copies = 2 if "://" in self.folder and step in known else 0  # by which a store replaces one
        room = max(len(model.kept(model.steps)), 1) + 1 + copies + is_going_back
        self.faults.has_room = lambda: self.used_bytes() <= (room + 0.2) * STEP_BYTES
        self.saved_by[version] = len(self.groups)
        errors = self.on_each_rank(work)
        self.attempts = [["ckpt", step, version, not any(errors)]]
        self.faults.has_room = lambda: True
        self.raise_any(errors)

    def restore(self, _):
        def work(group, manager):
            state = manager.restore(names=["own", "w"], nested=True)
            rank = group.rank if group.size == self.saved_by[version] else 0
            assert (manager.restored_step, state["own"]) == (step, (version, rank))
            assert (state["w"] == version).all()

        self.attempts = []
        if steps := self.models["ckpt"].steps:
            step, version = steps[-1]
            self.raise_any(self.on_each_rank(work))

    def operate(self):
        rng, fault = self.rng, self.rng.choice(GROUP_FAULTS)
        is_edit = rng.random() < 0.25 and self.models["ckpt"].steps
        how = rng.choice(EDITS if is_edit else [*["plain", "background"] * 2, "restore"])
        yield f"{how} by {len(self.groups)}, {fault}"
        if is_edit:
            return self.edit(None, "ckpt", how, fault)
        self.faults.arm(fault, int(rng.expovariate(1 / 50)), after_effect=rng.random() < 0.5)
        try:
            self.restore(None) if how == "restore" else self.save(None, how)
        except (Killed, OSError) as error:
            if not self.faults.has_struck or (isinstance(error, Killed) and fault != "kill"):
                raise
        has_struck = self.faults.has_struck
        self.tally[fault if has_struck else None] += 1
        self.faults.disarm()
        if fault == "kill":
            forget_the_killed()
            self.restart()
        self.check(is_tidy=not has_struck and how != "restore", name="ckpt")


@pytest.fixture(params=STORAGES)
def new_folder(request, tmp_path, monkeypatch, faults):
    if request.param == "local":
        faults.watch_local(monkeypatch, tmp_path)
        return lambda seed: str(tmp_path / str(seed))
    store = request.getfixturevalue("mock_store")
    faults.watch_store(monkeypatch, store)
    monkeypatch.setitem(stores._BY_PROTOCOL, "mock", Bucket)

    def new_folder(seed):
        store.objects.clear()
        monkeypatch.setattr(copying, "MAX_HELD_FILE_BYTES", 1000 if seed % 4 < 2 else 0)
        return "mock://bucket/run"

    return new_folder


@pytest.fixture
def faults(no_pauses):
    previous = signal.getsignal(signal.SIGUSR1)
    yield (faults := Faults())
    faults.disarm()
    faulthandler.cancel_dump_traceback_later()
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("kind", [Run, GroupRun])
@pytest.mark.filterwarnings("ignore:.*the number of ranks has changed")
@pytest.mark.filterwarnings("ignore:.*before the pinned steps")
@pytest.mark.exhaustive
def test_no_reported_step_is_lost_and_no_call_hangs(
    new_folder, faults, kind, half, request, monkeypatch
):
    reuse = Staging._link_or_copy
    monkeypatch.setattr(
        Staging, "_link_or_copy", lambda *call: tally.update(["reuse"]) or reuse(*call)
    )
    seed_count = request.config.getoption("--operations") // OPERATIONS_PER_SEED // len(STORAGES)
    tally = Counter()
    for seed in range(half, seed_count, len(HALVES)):
        run, recent = kind(new_folder(seed), faults, random.Random(seed), tally), deque(maxlen=5)
        for _ in range(OPERATIONS_PER_SEED):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
            try:
                recent.extend(run.operate())
            except BaseException as error:
                error.add_note(f"seed {seed}, after {list(recent)} and {run.attempts}")
                raise
    print(dict(tally))
    assert tally.keys() == {"reuse", *EDITS, *(FAULTS if kind is Run else GROUP_FAULTS)}
