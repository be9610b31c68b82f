"""The crop model and its weather generator."""

import importlib
from pathlib import Path

import jax
import numpy as np
import pytest

from mbtl_jax.envs.crop.field import (
    MAIZE,
    SOYBEAN,
    WEEK_COUNT,
    Soil,
    init_soil,
    simulate_year,
    simulate_years,
)
from mbtl_jax.envs.crop.parameters import DEFAULT_PARAMETERS
from mbtl_jax.envs.crop.weather import DAYS_PER_YEAR, HIGH_MEAN, YEAR_COUNT, Weather, generate_site_weather


def simulate_grain(rotation, weather):
    """Return the yields [years] of repeating the species in `rotation`, sown in week 5."""
    species, weeks = np.resize(rotation, YEAR_COUNT), np.full(YEAR_COUNT, 5)
    return np.asarray(jax.jit(simulate_years)(init_soil(), weather, species, weeks)[1].grain)


def test_water_and_nitrogen_are_conserved():
    rng, count = np.random.default_rng(0), 500
    factors = rng.uniform(0, (4, 2.5, 6), (count, 3)).T[..., None].astype(np.float32)
    weather = (
        generate_site_weather().select_years(rng.integers(YEAR_COUNT, size=count)).scale_series(*factors)
    )
    initial_soil = Soil(*rng.uniform(0, 200, (len(Soil._fields), count)).astype(np.float32))
    species, weeks = rng.integers(2, size=count), rng.integers(WEEK_COUNT, size=count)
    soil, result = jax.device_get(jax.jit(jax.vmap(simulate_year))(initial_soil, weather, species, weeks))

    net_water = weather.rain.sum(1) - result.runoff - result.drainage - result.evapotranspiration
    np.testing.assert_allclose(soil.water - initial_soil.water, net_water, atol=0.02)
    net_nitrogen = (
        result.humus_nitrogen + result.fixed_nitrogen - result.nitrogen_loss - result.removed_nitrogen
    )
    np.testing.assert_allclose(sum(soil[1:]) - sum(initial_soil[1:]), net_nitrogen, atol=0.02)
    assert np.min(soil) >= 0 and np.min(result) >= 0
    assert not result.fixed_nitrogen[species == MAIZE].any() and np.median(result.grain) > 0.5


def test_yields_match_cycles_within_one_tonne(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks/fidelity")
    crop_fit = importlib.import_module("crop_fit")
    yields, fertilised_yield = crop_fit.simulate_yields(DEFAULT_PARAMETERS)
    errors = np.asarray(yields) - crop_fit.CYCLES_TABLE[crop_fit.YIELD_COLUMNS].to_numpy()
    assert np.sqrt(np.mean(errors**2)) < 1
    assert float(fertilised_yield) == pytest.approx(crop_fit.FERTILISED_MAIZE_YIELD, abs=1)


def test_soybean_increases_next_maize_yield():
    after_soybean = simulate_grain([SOYBEAN, MAIZE], generate_site_weather())[1::2].mean()
    after_maize = simulate_grain([MAIZE], generate_site_weather())[1::2].mean()
    assert after_soybean > 2 * after_maize


@pytest.mark.parametrize(("day", "is_lethal"), [(60, False), (160, True), (330, False)])
def test_frost_kills_crop_only_between_emergence_and_maturity(day, is_lethal):
    mild = Weather(*(np.full((YEAR_COUNT, DAYS_PER_YEAR), value, np.float32) for value in (18, 18, 12, 3)))
    with_frost = mild._replace(low=np.where(np.arange(DAYS_PER_YEAR) == day, np.float32(-8), mild.low))
    mild_yield = simulate_grain([SOYBEAN], mild)[0]
    assert mild_yield > 2
    assert simulate_grain([SOYBEAN], with_frost)[0] == (0 if is_lethal else mild_yield)


@pytest.mark.parametrize("factors", [(0, 1, 1), (1, 0, 1), (1, 1, 0)])
def test_yield_is_zero_without_sunlight_heat_or_rain(factors):
    assert simulate_grain([SOYBEAN], generate_site_weather().scale_series(*factors))[1:].max() < 0.01


def test_weather_matches_site_statistics():
    sunlight, mean, low, rain = generate_site_weather()
    high = 2 * mean - low
    np.testing.assert_allclose([high.mean(), low.mean(), sunlight.mean()], [13.4, 5.4, 13.9], atol=0.3)
    assert rain.sum(1).mean() == pytest.approx(930, rel=0.05)
    july = slice(181, 212)
    assert high[:, july].mean() == pytest.approx(HIGH_MEAN[6], abs=0.8)
    anomalies = [(series - series.mean(0)).ravel() for series in (high, low)]
    assert np.corrcoef(*anomalies)[0, 1] == pytest.approx(0.8, abs=0.03)
    assert np.corrcoef(anomalies[0][1:], anomalies[0][:-1])[0, 1] == pytest.approx(0.71, abs=0.03)


def test_weather_is_identical_with_x64():
    with jax.enable_x64():
        x64_weather = generate_site_weather.__wrapped__()
    np.testing.assert_array_equal(x64_weather, generate_site_weather())
    # Stored matrices depend on this exact series. If it changes, increment the environment's version.
    assert np.count_nonzero(x64_weather.rain) == 4962
