"""`tf.train.Checkpoint` restores from the graphs that tsckpt writes and rewrites."""

import os

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same
from tsckpt import errors, tools

INPUTS = np.random.default_rng(0).random((8, 64), np.float32)


@pytest.fixture
def out(path):
    return f"{path}-out"


def zeros(tf, *shape):
    return tf.Variable(tf.zeros(shape))


@pytest.mark.parametrize("verb", ["restore", "read"])
def test_graph_is_written_from_the_nesting(tf, path, verb):
    w = np.arange(6, dtype=np.float32).reshape(2, 3)
    tree = {"enc": {"layers": [w[0], w[1]], "a.b/c": w}, "word": "é"}
    tsckpt.save(path, tree, object_graph=True, max_shard_bytes=16)
    enc = {"layers": [zeros(tf, 3), zeros(tf, 3)], "a.b/c": zeros(tf, 2, 3)}
    root = tf.train.Checkpoint(enc=enc, word=tf.Variable(""))
    getattr(root, verb)(path).assert_consumed()
    assert_same(np.stack(root.enc["layers"]), w)
    assert_same(root.enc["a.b/c"], w)
    assert root.word.numpy() == "é".encode()
    assert_same(tsckpt.load(path, like=tree)["enc"]["a.b/c"], w)


def test_writer_takes_slashes_for_nesting(tf, path):
    with tsckpt.Writer(path, object_graph=True) as writer:
        writer.add("enc/w", np.float32(3))
    root = tf.train.Checkpoint(enc=tf.train.Checkpoint(w=zeros(tf)))
    root.restore(path).assert_consumed()
    assert root.enc.w.numpy() == 3


def new_model(tf):
    layers = tf.keras.layers
    hidden = [layers.Dense(256, "relu"), layers.BatchNormalization()]
    return tf.keras.Sequential([tf.keras.Input((64,)), *hidden, layers.Dense(4)])


@pytest.mark.parametrize("optimizer_name", ["adam", "opt", None])
def test_keras_predicts_the_same_without_its_optimizer(tf, path, out, optimizer_name):
    model = new_model(tf)
    model.compile(optimizer := tf.keras.optimizers.Adam(), "mse", run_eagerly=True)
    model.train_on_batch(INPUTS, INPUTS[:, :4])
    beside = {optimizer_name: optimizer} if optimizer_name else {}
    tf.train.Checkpoint(model=model, **beside).write(path)
    tools.convert(path, out, strip_optimizer=True)
    before, after = (os.path.getsize(f"{p}.data-00000-of-00001") for p in (path, out))
    assert 0.3 < after / before < 0.4
    tf.train.Checkpoint(model=(fresh := new_model(tf))).read(out).assert_existing_objects_matched()
    assert_same(fresh(INPUTS), model(INPUTS))


def test_keras_weights_under_the_optimizers_keys_are_named_and_guarded(tf, path, out):
    model = tf.keras.Sequential(
        [tf.keras.Input((2,)), tf.keras.layers.Dense(1, name="d")], name="m"
    )
    (optimizer := tf.keras.optimizers.Adam()).build(model.trainable_variables)
    tf.train.Checkpoint(model=model, opt=optimizer, step=tf.Variable(1)).write(path)
    assert (
        "weights are left out" in tools.convert(path, out, exclude="opt/*", dry_run=True).notes[0]
    )
    tools.convert(path, out, strip_optimizer=True, plain_names=True, rename=[("^m/", "")])
    assert list(tsckpt.open(out)) == ["d/bias", "d/kernel", "step"]


def test_model_with_a_counter_and_a_rate_is_no_optimizer(tf, path, out):
    names = "iter", "iterations", "decay", "learning_rate", "kernel"
    tf.train.Checkpoint(model={name: zeros(tf) for name in names}).write(path)
    assert tools.convert(path, out, strip_optimizer=True).dropped == []


def test_slot_variables_are_stripped(tf, path, out):
    w, optimizer = tf.Variable([1.0]), tf.compat.v1.train.AdamOptimizer()
    optimizer.apply_gradients([(tf.ones(1), w)])
    tf.train.Checkpoint(w=w, trainer=optimizer).write(path)
    assert len(tools.convert(path, out, strip_optimizer=True).dropped) == 4
    tf.train.Checkpoint(w=(fresh := zeros(tf, 1))).read(out).assert_consumed()
    assert_same(fresh, w)


def save_two_scopes(tf, path):
    enc = tf.train.Checkpoint(w=tf.Variable(1.0, name="dense/kernel"), b=tf.Variable(2.0))
    tf.train.Checkpoint(enc=enc, head=[tf.Variable(3.0)]).write(path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude": "head/*"}, {"enc": {"w": 1, "b": 2}}),
        ({"include": "dense/kernel"}, {"enc": {"w": 1}}),
        ({"rename": [("^enc", "net/body")]}, {"net": {"body": {"w": 1, "b": 2}}, "head": [3]}),
        ({"rename": [("enc/b$", "bias")]}, {"enc": {"w": 1}, "bias": 2, "head": [3]}),
        (
            {"rename": [("enc/w", "x"), ("enc/b", "enc/w"), ("x", "enc/b")]},
            {"enc": {"w": 2, "b": 1}, "head": [3]},
        ),
    ],
)
def test_graph_follows_dropping_and_renaming(tf, path, out, options, expected):
    save_two_scopes(tf, path)
    tools.convert(path, out, **options)
    variables = tf.nest.map_structure(lambda _: zeros(tf), expected)
    tf.train.Checkpoint(**variables).read(out).assert_consumed()
    assert tf.nest.map_structure(float, variables) == expected


def test_dropped_variable_is_reported_as_not_restored(tf, path, out):
    save_two_scopes(tf, path)
    tools.convert(path, out, exclude="enc/b")
    status = tf.train.Checkpoint(enc={"b": zeros(tf)}).read(out).expect_partial()
    with pytest.raises(AssertionError):
        status.assert_existing_objects_matched()


def test_name_that_tensorflow_could_not_restore_is_refused(tf, path, out):
    save_two_scopes(tf, path)
    with pytest.raises(errors.InvalidArgumentError, match="plain_names=True"):
        tools.convert(path, out, rename=[("/.ATTRIBUTES.*", "")])


def test_table_and_iterator_survive_a_rename(tf, path, out):
    def objects():
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        return {"table": table, "rows": iter(tf.data.Dataset.range(9))}

    saved, fresh = objects(), objects()
    saved["table"].insert("a", next(saved["rows"]) + 5)
    tf.train.Checkpoint(old=saved).write(path)
    tools.convert(path, out, rename=[("^old", "new")])
    tf.train.Checkpoint(new=fresh).read(out).assert_consumed()
    assert (int(fresh["table"].lookup(tf.constant("a"))), int(next(fresh["rows"]))) == (5, 1)


def test_cast_and_average_leave_an_optimizers_slots_alone(tf, tmp_path):
    model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
    optimizer, saved = tf.keras.optimizers.Adam(0.1), []
    for step in range(2):
        weights = model.trainable_variables
        optimizer.apply_gradients((tf.ones_like(w), w) for w in weights)
        checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
        saved.append(checkpoint.write(str(tmp_path / f"ckpt-{step}")))
    tools.convert(saved[1], tmp_path / "cast", cast="float16")
    tools.average(saved, tmp_path / "mean")
    kept = tools.convert(saved[1], tmp_path / "bare", strip_optimizer=True).written
    for out in "cast", "mean":
        changed = tools.diff(saved[1], tmp_path / out).changed
        assert len(changed) == 2 and all(change.name in kept for change in changed)
