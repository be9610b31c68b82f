"""The crop environment: each step chooses a year's crop and sowing week, and the reward is the revenue."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax.envs.base import Context, Environment, Outcome
from mbtl_jax.envs.crop.field import WEEK_COUNT, Soil, init_soil, simulate_year
from mbtl_jax.envs.crop.weather import DAYS_PER_YEAR, Weather, generate_site_weather
from mbtl_jax.envs.spaces import MultiDiscrete
from mbtl_jax.errors import InputError

TRAINING_YEARS, EVALUATION_YEARS = slice(0, 19), slice(18, 35)
HISTORY_LENGTH = 18  # years, enough for every action before the last step of a training episode


class CropState(NamedTuple):
    """The state of one episode. The field names, nested ones included, are keys in saved train states."""

    year: Array  # index into the weather
    soil: Soil
    history: Array  # [HISTORY_LENGTH] the species sown, most recent first; -1 before the first year


def environment(weather: Weather) -> Environment:
    """Create a crop-planning environment with one step per year of `weather`.

    Args:
        weather: Four series of shape [years, 365]. The context axes `sunlight`, `temperature` and `rain`
            multiply them.

    Returns:
        An environment whose action is (species, sowing week), whose observation is the species of previous
        years, and whose reward is the revenue in $/ha.

    Raises:
        InputError: If the series do not all have the same shape [years, 365].
    """
    shapes = [np.shape(series) for series in weather]
    if len(set(shapes)) > 1 or shapes[0][1:] != (DAYS_PER_YEAR,):
        raise InputError(f"each series of `weather` must have shape [years, {DAYS_PER_YEAR}], got {shapes}")
    year_count = len(weather.rain)

    def reset(key: Array, context: Context) -> tuple[CropState, Array]:
        history = jnp.full(HISTORY_LENGTH, -1, jnp.float32)
        return CropState(jnp.zeros((), jnp.int32), init_soil(), history), history

    def step(key: Array, state: CropState, action: Array, context: Context) -> tuple[CropState, Outcome]:
        year_weather = Weather(*(jnp.asarray(series)[state.year] for series in weather)).scale_series(
            **context
        )
        soil, result = simulate_year(state.soil, year_weather, species=action[0], week=action[1])
        history = jnp.concatenate([action[:1].astype(jnp.float32), state.history[:-1]])
        next_state = CropState(state.year + 1, soil, history)
        return next_state, Outcome(history, result.revenue, state.year + 1 >= year_count)

    defaults = {"sunlight": 1.0, "temperature": 1.0, "rain": 1.0}
    actions, limits = MultiDiscrete((2, WEEK_COUNT)), dict.fromkeys(defaults, (0, 10))
    return Environment(reset, step, actions, year_count, defaults, reset_interval=year_count, limits=limits)


ENVIRONMENT = replace(
    environment(generate_site_weather().select_years(TRAINING_YEARS)),
    evaluation=environment(generate_site_weather().select_years(EVALUATION_YEARS)),
)
