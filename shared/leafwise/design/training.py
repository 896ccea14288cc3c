"""Train the network with JAX, by gradient ascent on the best final mean of simulated campaigns.

Before it is observed, a batch changes each posterior mean by d Z. The noise Z does not depend on
the shares, so the update is differentiable (the reparameterization trick).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.core.errors import BadInput, format_parameter
from leafwise.design.network import Array, compute_logits
from leafwise.experiment import Experiment
from leafwise.experiment.network_weights import LAYER_SHAPES, Network

_ARMS_PER_STEP = 3_200  # summed over the campaigns of one gradient step
# Random problems draw uniformly from these, so a repeated value is twice as probable.
_ARM_COUNTS = (3, 5, 10, 10, 30, 100)
_BATCH_COUNTS = (2, 3, 5, 10, 10)
MAX_BATCH_COUNT = max(_BATCH_COUNTS)


@dataclass(frozen=True)
class TrainingBatch:
    """Initial beliefs of shape (campaigns, arms), and sizes of shape (batches, campaigns, 1)."""

    mu: FloatArray
    sigma: FloatArray
    s2: FloatArray
    batch_sizes: FloatArray


TrainingBatchSampler = Callable[[np.random.Generator], TrainingBatch]


@dataclass(frozen=True)
class TrainingProblem:
    """The simulated campaigns that a network is trained on, and its initial weights."""

    sampler: TrainingBatchSampler
    batch_count: int  # after the first batch
    default_step_count: int
    initial_layers: Sequence[FloatArray] | None = None

    def train(self, step_count: int, seed: int, on_step: Callable[[], object]) -> Network:
        """Run `step_count` gradient steps, and call `on_step` after each."""
        layers = train_network(
            self.sampler, step_count, initial_layers=self.initial_layers, seed=seed, on_step=on_step
        )
        return Network.from_layers(layers, self.batch_count)


def build_training_problem(
    experiment: Experiment | None, batch_count: int | None = None
) -> TrainingProblem:
    """Return the problem of fine-tuning a network on the prior and batches of `experiment`.

    Args:
        experiment: None trains from scratch on random problems.
        batch_count: Train on at most this many batches after the first.
    """
    if experiment is None:
        if batch_count:
            raise BadInput(
                f"{format_parameter('batch_count')}: needs a spec, whose first batches it trains on"
            )
        return TrainingProblem(sample_random_problems, MAX_BATCH_COUNT, 40_000)

    prior, sizes = experiment.prior, np.array(experiment.batches.list_batch_sizes(), float)
    if batch_count:
        sizes = sizes[: batch_count + 1]
    if prior is None:
        raise BadInput("prior: training simulates from it; add one, as `leafwise prior` prints it")
    if experiment.uses_amounts and not experiment.s2:
        raise BadInput("s2: training on amounts needs the variance of one unit; add it")
    if len(sizes) < 3 or not sizes.all():
        raise BadInput(
            "batches: training needs a `size`, and at least 2 batches after the first; "
            "the last batch never uses the network"
        )
    costs = np.array(experiment.impression_costs)
    values = np.array(
        experiment.margins if experiment.uses_amounts else experiment.conversion_values
    )
    variance = experiment.s2 or prior.mean * (1 - prior.mean)
    sampler = build_problem_sampler(
        values * prior.mean - costs, values * prior.sd, values**2 * variance, sizes
    )
    initial_network = experiment.network or Network.load_builtin()
    return TrainingProblem(sampler, len(sizes) - 1, 1_000, initial_network.layers)


def build_problem_sampler(
    mu: FloatArray, sigma: FloatArray, s2: FloatArray, sizes: FloatArray
) -> TrainingBatchSampler:
    """Return a sampler of campaigns that start from one prior.

    Args:
        mu: Each arm's prior mean.
        sigma: Each arm's prior standard deviation.
        s2: The variance of one unit on each arm.
        sizes: Each batch's units. The first batch is split uniformly, as in a live campaign, so
            the network is not trained on it.
    """
    campaign_count, scale = max(_ARMS_PER_STEP // len(mu), 8), sigma.mean()
    prior = TrainingBatch(
        mu=np.tile((mu - mu.max()) / scale, (campaign_count, 1)),
        sigma=np.tile(sigma / scale, (campaign_count, 1)),
        s2=np.tile(s2 / scale**2, (campaign_count, 1)),
        batch_sizes=np.tile(sizes[1:, None, None], (1, campaign_count, 1)),
    )
    return lambda rng: _simulate_uniform_batch(prior, np.full((campaign_count, 1), sizes[0]), rng)


def sample_random_problems(rng: np.random.Generator) -> TrainingBatch:
    """Sample campaigns of 3 to 100 arms and 2 to 10 batches, with varied priors and batch sizes."""
    arm_count, batch_count = int(rng.choice(_ARM_COUNTS)), int(rng.choice(_BATCH_COUNTS))
    campaign_count = _ARMS_PER_STEP // arm_count
    shape = (campaign_count, arm_count)

    def sample_sparse_scales(probability: float) -> FloatArray:
        """Return a scale per campaign: uniform on [0, 1) with `probability`, and otherwise 0."""
        scales = rng.random((campaign_count, 1))
        return np.where(rng.random((campaign_count, 1)) < probability, scales, 0.0)

    size = np.sqrt(arm_count / 10) * np.exp(rng.normal(0.3, 1.6, (campaign_count, 1)))
    sigma = np.exp(0.7 * sample_sparse_scales(0.25) * rng.normal(size=shape))
    mu = 1.5 * sample_sparse_scales(0.25) * rng.normal(size=shape)
    s2 = sigma**2 * np.exp(sample_sparse_scales(0.25) * rng.normal(size=shape))
    log_factors = sample_sparse_scales(0.25) * rng.normal(size=(batch_count, campaign_count, 1))
    prior = TrainingBatch(mu=mu, sigma=sigma, s2=s2, batch_sizes=size * np.exp(log_factors))
    return _simulate_uniform_batch(prior, 2 * size * sample_sparse_scales(0.4), rng)


def _simulate_uniform_batch(
    prior: TrainingBatch, size: FloatArray, rng: np.random.Generator
) -> TrainingBatch:
    """Return the beliefs after a batch of `size` units that is split uniformly across the arms."""
    variance = 1 / (1 / prior.sigma**2 + size / prior.mu.shape[1] / prior.s2)
    updates = np.sqrt(np.maximum(prior.sigma**2 - variance, 0)) * rng.normal(size=variance.shape)
    return TrainingBatch(prior.mu + updates, np.sqrt(variance), prior.s2, prior.batch_sizes)


def train_network(
    sampler: TrainingBatchSampler,
    step_count: int,
    *,
    initial_layers: Sequence[FloatArray] | None = None,
    seed: int = 0,
    on_step: Callable[[], object] = lambda: None,
) -> list[FloatArray]:
    """Train a network, and return its layers.

    Args:
        sampler: Draws the campaigns of each step.
        step_count: The number of gradient steps.
        initial_layers: The weights to fine-tune. None trains from random weights.
        seed: The seed of the random weights and of the simulation.
        on_step: Called after each step.

    Raises:
        BadInput: If JAX is not installed.
    """
    try:
        import jax
        import optax
    except ImportError:
        raise BadInput(
            "training needs JAX; in leafwise's directory, run: pip install '.[pg]'"
        ) from None

    rng = np.random.default_rng(seed)
    random_layers = [
        rng.normal(0, 0.5 / row_count**0.5 if column_count > 1 else 0.01, (row_count, column_count))
        for row_count, column_count in LAYER_SHAPES
    ]
    layers = [jax.numpy.asarray(layer, "float32") for layer in initial_layers or random_layers]
    peak_learning_rate = 4e-4 if initial_layers else 4e-3
    schedule = optax.warmup_cosine_decay_schedule(
        0, peak_learning_rate, step_count // 20, step_count + 1
    )
    optimizer = optax.chain(optax.zero_nans(), optax.clip_by_global_norm(0.3), optax.adam(schedule))

    @jax.jit
    def run_step(layers: Any, state: Any, *loss_arguments: Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(_compute_loss)(layers, *loss_arguments), state)
        return optax.apply_updates(layers, updates), state

    state = optimizer.init(layers)
    for _ in range(step_count):
        batch = sampler(rng)
        noise = rng.standard_normal((len(batch.batch_sizes), *batch.mu.shape), np.float32)
        layers, state = run_step(
            layers, state, batch.mu, batch.sigma, batch.s2, batch.batch_sizes, noise
        )
        layers[0].block_until_ready()
        on_step()
    return [np.asarray(layer, np.float64) for layer in layers]


def _compute_loss(
    layers: list[Array], mu: Array, sigma: Array, s2: Array, sizes: Array, noise: Array
) -> Array:
    """Return the negated best final mean, normalized per campaign and averaged."""
    import jax
    import jax.numpy as jnp

    def simulate_batch(state: Any, inputs: Any) -> tuple[Any, None]:
        mu, sigma, control_variate = state
        size, budget, z = inputs
        log_shares = jax.nn.log_softmax(compute_logits(jnp, layers, mu, sigma, s2, size, budget))
        signal_to_noise = jnp.exp(log_shares / 2) * jnp.sqrt(size / s2) * sigma
        updates = sigma * signal_to_noise / jnp.sqrt(1 + signal_to_noise**2) * z
        # The likely winner's update has mean 0, but causes 80% of the gradient's variance.
        update_sd = sigma / jnp.sqrt(1 + 4 * s2 / (budget * sigma**2))
        win_probabilities = jax.nn.softmax(
            1.5 * mu / (update_sd * jnp.exp(log_shares)).sum(axis=-1, keepdims=True)
        )
        control_variate += (jax.lax.stop_gradient(win_probabilities) * updates).sum(axis=-1)
        return (mu + updates, sigma / jnp.sqrt(1 + signal_to_noise**2), control_variate), None

    budgets = jnp.cumsum(sizes[::-1], axis=0)[::-1]
    initial_state = (mu, sigma, jnp.zeros_like(mu[:, 0]))
    final_state, _ = jax.lax.scan(simulate_batch, initial_state, (sizes, budgets, noise))
    final_mu, _, control_variate = final_state
    # A campaign with many units has low regret, so normalizing gives it equal weight in the loss.
    resolved_fraction = 1 / jnp.sqrt(1 + s2 * mu.shape[1] / (budgets[0] * sigma**2))
    regret_scale = (sigma * (1.1 - resolved_fraction)).mean(axis=-1)
    return -((final_mu.max(axis=-1) - control_variate) / regret_scale).mean()
