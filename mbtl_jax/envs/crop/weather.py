"""Daily weather, generated from monthly statistics of Rock Springs, Pennsylvania, 1980-1985."""

from functools import cache
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

YEAR_COUNT, DAYS_PER_YEAR = 35, 365

# Statistics of the weather file in CyclesGym, for January to December.
HIGH_MEAN = (-1.9, 1.7, 5.9, 13.5, 19.1, 23.3, 25.7, 25.2, 22.0, 15.7, 8.4, 2.1)
HIGH_STD = (4.8, 5.6, 5.7, 5.9, 4.2, 3.3, 2.6, 2.6, 4.5, 4.8, 5.2, 6.2)
LOW_MEAN = (-8.6, -5.7, -2.1, 4.3, 9.7, 14.3, 17.1, 17.0, 13.1, 7.5, 1.4, -4.1)
LOW_STD = (6.1, 6.3, 5.5, 5.2, 4.7, 4.1, 3.2, 3.4, 4.7, 4.8, 4.7, 6.5)
DRY_DAY_SUNLIGHT = (7.5, 10.2, 14.9, 19.3, 22.4, 23.3, 23.0, 21.1, 16.5, 12.4, 7.9, 6.2)
WET_DAY_SUNLIGHT = (5.0, 6.8, 11.0, 13.7, 16.8, 18.8, 18.7, 17.4, 12.9, 8.3, 5.1, 4.7)
SUNLIGHT_STD = (2.1, 2.9, 3.9, 5.1, 4.4, 3.7, 3.8, 3.3, 3.4, 3.1, 2.2, 1.8)
WET_AFTER_DRY_PROBABILITY = (0.20, 0.21, 0.33, 0.30, 0.32, 0.40, 0.27, 0.30, 0.20, 0.24, 0.24, 0.30)
WET_AFTER_WET_PROBABILITY = (0.32, 0.50, 0.55, 0.57, 0.66, 0.61, 0.64, 0.63, 0.48, 0.57, 0.64, 0.53)
WET_DAY_RAIN = (4.8, 8.8, 7.2, 6.7, 6.6, 7.2, 6.1, 6.1, 5.7, 6.2, 7.9, 4.9)
AUTOCORRELATION = np.array([0.71, 0.63, 0.11])  # at a lag of one day, of the high, the low and sunlight
HIGH_LOW_CORRELATION = 0.80
RAIN_GAMMA_SHAPE = 0.7  # of a wet day's rain in excess of 1 mm


class Weather(NamedTuple):
    """Daily weather series. The last axis of each is the day of the year."""

    sunlight: Array | np.ndarray  # solar radiation, MJ/m^2
    mean: Array | np.ndarray  # mean temperature, degrees C
    low: Array | np.ndarray  # minimum temperature, degrees C
    rain: Array | np.ndarray  # mm

    def select_years(self, years: slice | Array) -> "Weather":
        """Return the weather with the first axis of each series indexed by `years`."""
        return Weather(*(series[years] for series in self))

    def scale_series(self, sunlight: ArrayLike, temperature: ArrayLike, rain: ArrayLike) -> "Weather":
        """Return the weather multiplied by these factors. `temperature` multiplies `mean` and `low`."""
        return Weather(
            self.sunlight * sunlight, self.mean * temperature, self.low * temperature, self.rain * rain
        )


@cache
def generate_site_weather() -> Weather:
    """Return the site's weather as read-only float32 series of shape [YEAR_COUNT, DAYS_PER_YEAR].

    Wet days follow a Markov chain, and the anomalies of temperature and sunlight are AR(1) processes. The
    result is the same in every process, since NumPy guarantees the stream of `RandomState`.
    """
    rng = np.random.RandomState(0)
    day_count = YEAR_COUNT * DAYS_PER_YEAR

    def to_daily(monthly_values: tuple[float, ...]) -> np.ndarray:
        month_midpoints = (np.arange(12) + 0.5) * DAYS_PER_YEAR / 12
        return np.interp(np.arange(day_count) + 0.5, month_midpoints, monthly_values, period=DAYS_PER_YEAR)

    noise_std = np.sqrt(1 - AUTOCORRELATION**2)
    noise_correlation = (
        HIGH_LOW_CORRELATION * (1 - AUTOCORRELATION[0] * AUTOCORRELATION[1]) / (noise_std[0] * noise_std[1])
    )
    anomalies = rng.standard_normal((day_count, 3))
    anomalies[:, 1] = (
        noise_correlation * anomalies[:, 0] + np.sqrt(1 - noise_correlation**2) * anomalies[:, 1]
    )
    wet_probability = np.stack([to_daily(WET_AFTER_DRY_PROBABILITY), to_daily(WET_AFTER_WET_PROBABILITY)])
    is_wet_after = rng.random_sample(day_count) < wet_probability  # [previous day dry or wet, days]
    is_wet = np.zeros(day_count, int)
    for day in range(1, day_count):
        anomalies[day] = AUTOCORRELATION * anomalies[day - 1] + noise_std * anomalies[day]
        is_wet[day] = is_wet_after[is_wet[day - 1], day]

    high = to_daily(HIGH_MEAN) + to_daily(HIGH_STD) * anomalies[:, 0]
    low = np.minimum(to_daily(LOW_MEAN) + to_daily(LOW_STD) * anomalies[:, 1], high)
    mean_sunlight = np.where(is_wet, to_daily(WET_DAY_SUNLIGHT), to_daily(DRY_DAY_SUNLIGHT))
    sunlight = np.maximum(mean_sunlight + to_daily(SUNLIGHT_STD) * anomalies[:, 2], 0.5)
    rain = is_wet * (1 + rng.gamma(RAIN_GAMMA_SHAPE, (to_daily(WET_DAY_RAIN) - 1) / RAIN_GAMMA_SHAPE))
    series = np.stack([sunlight, (high + low) / 2, low, rain])
    series = series.reshape(4, YEAR_COUNT, DAYS_PER_YEAR).astype(np.float32)
    series.flags.writeable = False
    return Weather(*series)
