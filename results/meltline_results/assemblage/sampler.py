"""Sample a mixture's posterior with NumPyro's NUTS, and compute ArviZ's diagnostics. Requires the extra `stats`.

NUTS is the No-U-Turn Sampler. The model is that of `statistics.mixture_model`: a weight is the fraction of a sample
that came from one source plant, and a profile is that source's taxon proportions.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from arviz_stats.base import array_stats
from jax import numpy as jnp
from jax.scipy.special import gammaln
from numpyro.infer import NUTS

from meltline_core.types import Array
from meltline_results.assemblage.statistics.log_ratios import build_ilr_basis
from meltline_results.assemblage.statistics.mixture_model import SourceProfiles, compute_design_effect, mix_profiles

CHAIN_COUNT = 4
WARM_UP_STEPS = 500
DRAWS_PER_CHAIN = 1000
_TARGET_ACCEPTANCE_PROBABILITY = 0.9
_UNDEFINED_R_HAT = 99
"""Replaces an R-hat of NaN, so that the fit fails the convergence test."""


class MixturePosterior(NamedTuple):
    """The posterior draws for one sample, with their convergence diagnostics."""

    weights: Array
    """Shape (draws, sources), with the chains concatenated."""
    totals: Array
    """Shape (draws,): the expected total count."""
    r_hat: float
    effective_draws: float
    """The smallest bulk or tail effective sample size of any weight."""
    divergence_count: int


def sample_posterior(counts: Array, profiles: SourceProfiles, seed: int) -> MixturePosterior:
    """Draw the source weights of one sample, whose `counts` have shape (taxa,)."""
    rng = np.random.default_rng(seed)
    random_keys = rng.integers(2**32, size=(CHAIN_COUNT, 2), dtype=np.uint32)
    initial_positions = rng.uniform(-2, 2, (CHAIN_COUNT, len(profiles.means)))
    with jax.enable_x64(True):
        likelihood_power = 1 / compute_design_effect(profiles, counts.sum())
        draws = _sample_chains_jit(random_keys, initial_positions, counts, profiles, likelihood_power)
        weights, log_scales, has_diverged = map(np.asarray, draws)
    chains_by_source = np.moveaxis(weights, 2, 0)
    bulk_sample_sizes = array_stats.ess(chains_by_source)
    tail_sample_sizes = array_stats.ess(chains_by_source, method="tail", prob=(0.05, 0.95))
    return MixturePosterior(
        weights=weights.reshape(-1, len(chains_by_source)),
        totals=counts.sum() * np.exp(log_scales.ravel()),
        r_hat=float(np.nan_to_num(array_stats.rhat(chains_by_source), nan=_UNDEFINED_R_HAT).max()),
        effective_draws=float(np.nan_to_num(np.minimum(bulk_sample_sizes, tail_sample_sizes)).min()),
        divergence_count=int(has_diverged.sum()),
    )


def _compute_weights(position: Any) -> Any:
    """Return the weights at `position`, which holds their ILR coordinates and then the log of the total's scale."""
    return jax.nn.softmax(position[:-1] @ build_ilr_basis(len(position)))


def _compute_log_density(position: Any, counts: Any, profiles: SourceProfiles, likelihood_power: float) -> Any:
    weights = _compute_weights(position)
    log_scale = position[-1]
    means, shapes = mix_profiles(weights, profiles)
    odds = means * counts.sum() * jnp.exp(log_scale) / shapes
    # The negative binomial, up to a constant.
    log_likelihoods = gammaln(counts + shapes) - gammaln(shapes) + counts * jnp.log(odds)
    log_likelihoods -= (counts + shapes) * jnp.log1p(odds)
    # The weights have a flat Dirichlet prior, which leaves only the Jacobian. `log_scale` is standard normal.
    return likelihood_power * log_likelihoods.sum() + jnp.log(weights).sum() - log_scale**2 / 2


def _sample_chains(
    random_keys: Any, initial_positions: Any, counts: Any, profiles: SourceProfiles, likelihood_power: float
) -> Any:
    """Return the weights, log scales and divergence flags, each with the leading shape (chains, draws)."""

    def sample_chain(key_and_position: Any) -> Any:
        random_key, initial_position = key_and_position
        kernel = NUTS(
            potential_fn=lambda position: -_compute_log_density(position, counts, profiles, likelihood_power),
            dense_mass=True,
            target_accept_prob=_TARGET_ACCEPTANCE_PROBABILITY,
        )

        def run_step(state: Any, _: None) -> Any:
            state = kernel.sample(state, (), {})
            return state, (_compute_weights(state.z), state.z[-1], state.diverging)

        initial_state = kernel.init(random_key, WARM_UP_STEPS, initial_position)
        _, traces = jax.lax.scan(run_step, initial_state, length=WARM_UP_STEPS + DRAWS_PER_CHAIN)
        return [trace[WARM_UP_STEPS:] for trace in traces]

    return jax.lax.map(sample_chain, (random_keys, initial_positions))


_sample_chains_jit = jax.jit(_sample_chains)
"""Compiled once for all samples. NumPyro's `MCMC` class would compile again for each."""
