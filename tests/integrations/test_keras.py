"""coinstep.keras. A process has one back end, so this file runs itself again for the others."""

from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from keras import ops
from processes import assert_tests_pass

import coinstep
from coinstep import CosineDecay
from coinstep.keras import COCOB, Schedule

BACK_END = keras.backend.backend()
XLA = BACK_END != "torch"
TOKENS = np.random.default_rng(0).integers(0, 12, (64, 3))
TARGETS = np.sin(TOKENS).sum(1, keepdims=True).astype("float32")
STEPS = np.arange(400)
QUICK_COMPILES = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}

# Keras raises this itself, between torch and NumPy.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

if BACK_END == "tensorflow":
    import tensorflow as tf

    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)


@pytest.mark.skipif(BACK_END != "torch", reason="this is one of those runs")
@pytest.mark.parametrize("back_end", ["tensorflow", "jax"])
def test_this_file_on_another_back_end(back_end):
    assert_tests_pass(__file__, KERAS_BACKEND=back_end, **QUICK_COMPILES)


def compiled(optimizer, dtype=None, **options):
    """An embedding, whose gradient TensorFlow makes sparse, under a dense layer."""
    layers = [
        keras.layers.Embedding(16, 4, dtype=dtype),
        keras.layers.Flatten(dtype=dtype),
        keras.layers.Dense(1, dtype=dtype),
    ]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    random = np.random.default_rng(0)
    model.set_weights([0.3 * random.standard_normal(weight.shape) for weight in model.weights])
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, epochs=1, batch_size=8):
    history = model.fit(TOKENS, TARGETS, batch_size, epochs, verbose=0, shuffle=False)
    return history.history["loss"]


def assert_same_weights(model, other, atol=0):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol)


def apply_all(optimizer, weights, gradients):
    for gradient in gradients:
        optimizer.apply([ops.convert_to_tensor(part) for part in gradient], weights)


@pytest.mark.parametrize(
    ("alpha", "steps", "expected"),
    [(100, 10, 0.84528893), (20, 7, 0.09346926), (55.7, 5, 0.89307845)],
)
def test_the_reference_values_of_tensorflow_addons(alpha, steps, expected):
    weight = keras.Variable(1.0)
    apply_all(COCOB(alpha=alpha), [weight], [[0.1]] * steps)
    assert weight.numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("scale", "decay", "wild"), [(1, 0.1, 7), (1e-9, 0, 1)])
def test_it_follows_the_torch_optimizer_through_bad_batches(scale, decay, wild):
    random = np.random.default_rng(0)
    start = 3 * random.standard_normal((2, 5), dtype="float32")
    gradients = scale * (random.standard_normal((30, 2, 5), dtype="float32") + 0.5)
    gradients[wild] *= 1e4
    gradients[12, 0, 0], gradients[15, 1, 1], gradients[20] = np.nan, np.inf, 0
    # Step 0 has a rate of 0, so a wild step 1 is the first that is taken.
    curve = CosineDecay(30, warmup_steps=3, warmup_start=0)

    weights = [keras.Variable(row) for row in start]
    optimizer = COCOB(Schedule(curve), alpha=10, weight_decay=decay)
    apply_all(optimizer, weights, gradients)

    params = [torch.tensor(row, requires_grad=True) for row in start]
    oracle = coinstep.COCOB(params, alpha=10, weight_decay=decay, executor="torch")
    scheduler = coinstep.Scheduler(oracle, curve)

    def train():
        for gradient in gradients:
            params[0].grad, params[1].grad = map(torch.tensor, gradient)
            oracle.step()
            scheduler.step()

    with pytest.warns(UserWarning, match="skipped a step|limited"):
        train()
    assert optimizer.skipped_steps == oracle.skipped_steps == 2
    for weight, param in zip(weights, params, strict=True):
        np.testing.assert_allclose(weight.numpy(), param.detach(), rtol=1e-4, atol=1e-4)


def test_any_rate_is_as_a_peak_of_one():
    small, plain = compiled(COCOB(1e-3)), compiled(COCOB())
    fit(small), fit(plain)
    assert_same_weights(small, plain, atol=1e-6)


def test_trained_weights_start_with_the_wealth_that_they_have_in_torch():
    random = np.random.default_rng(0)
    start = random.standard_t(3, (96, 64)).astype("float32")
    weight, param = keras.Variable(start), torch.tensor(start.T.copy(), requires_grad=True)
    apply_all(COCOB(), [weight], [[start]])
    param.grad = param.detach().clone()
    coinstep.COCOB([param], executor="torch").step()
    np.testing.assert_allclose(weight.numpy(), param.detach().T, atol=1e-6)
    assert np.abs(weight.numpy() - start).max() < 0.002


def test_a_nan_on_every_step_shows_in_the_weights():
    weight, optimizer = keras.Variable(1.0), COCOB()
    apply_all(optimizer, [weight], [[np.nan]] * 49)
    assert weight.numpy() == 1
    apply_all(optimizer, [weight], [[np.nan]])
    assert np.isnan(weight.numpy())


def test_weights_can_be_excluded_from_the_decay():
    weights = [keras.Variable(1.0, name=name) for name in ("kernel", "bias")]
    optimizer = COCOB(weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    apply_all(optimizer, weights, [[-0.1, -0.1]])
    assert [weight.numpy() for weight in weights] == pytest.approx([0.99, 1.01])


def test_fit_learns_and_a_loaded_model_goes_on_exactly(tmp_path):
    curve = CosineDecay(16, floor=0.1, warmup_steps=2, restarts=None, growth=1.5)
    model = compiled(COCOB(Schedule(curve), alpha=30, weight_decay=1e-4), jit_compile=XLA)
    first = fit(model, epochs=2)[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.get_config() == model.optimizer.get_config()
    assert fit(loaded, epochs=4) == (losses := fit(model, epochs=4))
    assert_same_weights(loaded, model)
    assert losses[-1] < 0.1 * first


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_saved_in_each_version_goes_on(version):
    """It is `compiled(COCOB(Schedule(CosineDecay(40))))` after one epoch, on the torch back end."""
    loaded = keras.saving.load_model(Path(__file__).with_name(f"cocob-v{version}.keras"))
    unbroken = compiled(COCOB(Schedule(CosineDecay(40))))
    fit(loaded, epochs=1)
    fit(unbroken, epochs=2)
    assert_same_weights(loaded, unbroken, atol=1e-4)


def test_accumulating_equals_a_larger_batch():
    accumulating, plain = compiled(COCOB(gradient_accumulation_steps=2)), compiled(COCOB())
    fit(accumulating, batch_size=8)
    fit(plain, batch_size=16)
    assert_same_weights(accumulating, plain, atol=1e-5)


@pytest.mark.parametrize("dtype", ["mixed_float16", "bfloat16"])
def test_it_learns_in_half_precision(dtype):
    optimizer = COCOB(alpha=30)
    if dtype == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    losses = fit(compiled(optimizer, dtype), epochs=4)
    assert losses[-1] < 0.3 * losses[0]


@pytest.mark.skipif(BACK_END != "tensorflow", reason="tf.distribute")
def test_two_mirrored_replicas_equal_one():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = compiled(COCOB(Schedule(CosineDecay(20))))
    plain = compiled(COCOB(Schedule(CosineDecay(20))))
    fit(mirrored)
    fit(plain)
    assert_same_weights(mirrored, plain, atol=1e-5)


@pytest.mark.parametrize(
    "curve",
    [
        CosineDecay(1, restarts=None, growth=3),
        CosineDecay(41, restarts=None, peak_decay=0.9),
        CosineDecay(100, restarts=2, growth=1.1, after="oscillate"),
        CosineDecay(100, restarts=None, growth=0.7, floor=0.2),
        CosineDecay(0, floor=0.1, warmup_steps=10),
    ],
)
def test_a_schedule_is_its_curve(curve):
    rates = ops.convert_to_numpy(Schedule(curve, peak=2.0)(STEPS))
    np.testing.assert_allclose(rates, 2 * curve(STEPS), atol=5e-4)


@pytest.mark.skipif(BACK_END != "torch", reason="one back end is enough for an oracle")
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (keras.optimizers.schedules.CosineDecay(1.0, 70, alpha=0.1), CosineDecay(70, floor=0.1)),
        (
            keras.optimizers.schedules.CosineDecay(
                0.2, 70, alpha=0.1, warmup_target=1.0, warmup_steps=10
            ),
            CosineDecay(70, floor=0.1, warmup_steps=10, warmup_start=0.2),
        ),
        (
            keras.optimizers.schedules.CosineDecayRestarts(1.0, 21, 1.5, m_mul=0.8, alpha=0.1),
            CosineDecay(21, floor=0.1, restarts=None, growth=1.5, peak_decay=0.8),
        ),
    ],
)
def test_keras_own_cosine_curves(theirs, ours):
    np.testing.assert_allclose([float(theirs(step)) for step in STEPS], ours(STEPS), atol=1e-5)


def test_bad_options_are_named():
    for name in ("learning_rate", "alpha", "eps", "weight_decay"):
        with pytest.raises(ValueError, match=f"{name} must be .* got -1"):
            COCOB(**{name: -1})
    with pytest.raises(TypeError, match="curve must be"):
        Schedule(lambda step: 1.0)


@pytest.mark.parametrize("thing", [COCOB, lambda: Schedule(CosineDecay(10))])
def test_a_newer_config_is_refused(thing):
    with pytest.raises(ValueError, match="upgrade coinstep"):
        thing().from_config(thing().get_config() | {"version": 99})
