"""The daily simulation of a field's crop, water and nitrogen.

Growth follows SIMPLE (Zhao et al. 2019) and the water balance follows ARID (Woli et al. 2012). This model
adds a ceiling temperature for development, frost, waterlogging and a nitrogen cycle.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax.envs.crop.parameters import DEFAULT_PARAMETERS, CropParameters, ModelParameters, SiteParameters
from mbtl_jax.envs.crop.weather import DAYS_PER_YEAR, Weather

MAIZE, SOYBEAN = 0, 1
WEEK_COUNT, FIRST_SOWING_DAY = 14, 90
HEAT_STRESS_TEMPERATURE = 28.0  # degrees C above which development and growth slow down
EMERGENCE_DEGREE_DAYS = 70.0  # Frost does no damage before emergence.
FROST_RANGE = 3.0  # degrees C between the first frost damage and total loss
_ACCELERATOR_UNROLL = 12  # days per loop iteration, since each iteration launches its kernels separately


class Soil(NamedTuple):
    """The state that carries over from one year to the next."""

    water: Array  # mm in the root zone
    topsoil: Array  # kg/ha of mineral nitrogen
    subsoil: (
        Array  # kg/ha of mineral nitrogen that has leached from the topsoil but is still in the root zone
    )
    residue: Array  # kg/ha of nitrogen in crop residue


class YearResult(NamedTuple):
    """A year's harvest, and every flow into or out of `Soil` except the rain."""

    grain: Array  # t/ha
    revenue: Array  # $/ha
    runoff: Array  # mm
    drainage: Array  # mm
    evapotranspiration: Array  # mm
    humus_nitrogen: Array  # kg/ha mineralised from humus
    fixed_nitrogen: Array  # kg/ha fixed from the air
    nitrogen_loss: Array  # kg/ha leached or denitrified
    removed_nitrogen: Array  # kg/ha in the grain, or immobilised in stover


class _PlantState(NamedTuple):
    degree_days: Array  # accumulated since sowing
    surviving_fraction: Array  # of the plants, after frost
    biomass: Array  # t/ha


class _DailyInputs(NamedTuple):
    """The quantities of a day that do not depend on the state of the soil or the plants."""

    infiltration: Array  # mm
    potential_transpiration: Array  # mm under a full canopy
    soil_temperature_factor: Array  # relative rate of microbial processes, 1 at 20 degrees C
    degree_days: Array  # 0 before sowing
    potential_growth: Array  # t/ha under a full canopy, with unlimited water and nitrogen
    frost_survival: Array  # the fraction of emerged plants that survives the night


def init_soil(site: SiteParameters = DEFAULT_PARAMETERS.site) -> Soil:
    """Return the soil at the start of an episode, with water at the field capacity of `site`."""
    return Soil(*(jnp.asarray(value, jnp.float32) for value in (site.field_capacity, 21, 25, 20)))


def simulate_year(
    soil: Soil,
    weather: Weather,
    species: Array,
    week: Array,
    parameters: ModelParameters = DEFAULT_PARAMETERS,
) -> tuple[Soil, YearResult]:
    """Simulate one calendar year.

    Args:
        soil: The soil on 1 January.
        weather: [DAYS_PER_YEAR] per series.
        species: `MAIZE` or `SOYBEAN`.
        week: The crop is sown on day `FIRST_SOWING_DAY + 7 * week`.
        parameters: The parameters of the crops and the site.

    Returns:
        The soil at the end of the year, and the year's harvest and flows.
    """
    value_pairs = zip(parameters.maize, parameters.soybean, strict=True)
    crop = CropParameters(*(jnp.where(species == MAIZE, *pair).astype(jnp.float32) for pair in value_pairs))
    daily_inputs = _compute_daily_inputs(weather, crop, FIRST_SOWING_DAY + 7 * week)
    initial_plants = _PlantState(*jnp.array([0, 1, 0], jnp.float32))
    (soil, plants), flows = jax.lax.scan(
        lambda carry, inputs: _simulate_day(*carry, inputs, crop, parameters.site),
        (soil, initial_plants),
        daily_inputs,
        unroll=1 if jax.default_backend() == "cpu" else _ACCELERATOR_UNROLL,
    )
    grain = crop.harvest_index * plants.biomass * _compute_ramp(plants.degree_days / crop.maturity, 0.5, 0.9)
    nitrogen = crop.nitrogen_content * plants.biomass
    result = YearResult(
        grain=grain,
        revenue=grain * crop.price,
        runoff=(weather.rain - daily_inputs.infiltration).sum(),
        removed_nitrogen=(1 - crop.residue_fraction) * nitrogen,
        **{name: daily_values.sum() for name, daily_values in flows.items()},
    )
    return soil._replace(residue=soil.residue + crop.residue_fraction * nitrogen), result


def simulate_years(
    soil: Soil,
    weather: Weather,
    species: Array,
    weeks: Array,
    parameters: ModelParameters = DEFAULT_PARAMETERS,
) -> tuple[Soil, YearResult]:
    """Scan `simulate_year` over `weather` [years, DAYS_PER_YEAR], `species` [years] and `weeks` [years]."""
    return jax.lax.scan(
        lambda soil, inputs: simulate_year(soil, *inputs, parameters), soil, (weather, species, weeks)
    )


def _compute_daily_inputs(weather: Weather, crop: CropParameters, sowing_day: Array) -> _DailyInputs:
    """Return the inputs of every day of the year, [DAYS_PER_YEAR] per field."""
    sunlight, mean, low, rain = (jnp.asarray(series, jnp.float32) for series in weather)
    runoff = jnp.maximum(rain - 16.93, 0) ** 2 / (rain + 67.73)  # curve number 75
    development_factor = jnp.minimum(
        _compute_ramp(mean, crop.base_temperature, crop.development_optimum),
        _compute_ramp(mean, crop.development_ceiling, HEAT_STRESS_TEMPERATURE),
    )
    growth_factor = jnp.minimum(
        _compute_ramp(mean, crop.base_temperature, crop.growth_optimum),
        _compute_ramp(mean, crop.growth_ceiling, HEAT_STRESS_TEMPERATURE),
    )
    is_sown = np.arange(1, DAYS_PER_YEAR + 1, dtype=np.int32) >= sowing_day
    return _DailyInputs(
        infiltration=rain - runoff,
        # Hargreaves' radiation formula.
        potential_transpiration=0.0135 / 2.45 * sunlight * jnp.maximum(mean + 17.8, 0),
        soil_temperature_factor=jnp.clip(mean / 20, 0, 1.5),
        degree_days=jnp.where(
            is_sown, (crop.development_optimum - crop.base_temperature) * development_factor, 0
        ),
        potential_growth=0.01 * crop.radiation_use_efficiency * sunlight * growth_factor,
        frost_survival=_compute_ramp(-low, crop.killing_frost, crop.killing_frost - FROST_RANGE),
    )


def _simulate_day(
    soil: Soil, plants: _PlantState, inputs: _DailyInputs, crop: CropParameters, site: SiteParameters
) -> tuple[tuple[Soil, _PlantState], dict[str, Array]]:
    """Return the next soil and plants, and the day's flows by field of `YearResult`.

    The compiler eliminates the flows if the caller does not use them.
    """
    # Development and canopy cover.
    has_emerged = plants.degree_days > EMERGENCE_DEGREE_DAYS
    surviving_fraction = plants.surviving_fraction * jnp.where(has_emerged, inputs.frost_survival, 1)
    degree_days = plants.degree_days + jnp.where(surviving_fraction > 0.05, inputs.degree_days, 0)
    canopy_deficit = jnp.maximum(  # degree days outside the period in which the cover exceeds one half
        crop.canopy_rise * crop.maturity - degree_days, degree_days - crop.canopy_fall * crop.maturity
    )
    is_growing = (degree_days > 0) & (degree_days < crop.maturity)
    cover = jnp.where(is_growing, surviving_fraction / (1 + jnp.exp(0.01 * canopy_deficit)), 0)

    # Water.
    water = soil.water + inputs.infiltration
    drainage = 0.55 * jnp.maximum(water - site.field_capacity, 0)
    relative_water = (water - drainage) / site.field_capacity
    water_demand = inputs.potential_transpiration * (cover + site.evaporation_fraction * (1 - cover))
    evapotranspiration = jnp.minimum(water_demand, 0.096 * (water - drainage))
    drought_stress = 1 - evapotranspiration / jnp.maximum(water_demand, 1e-6)
    excess_water = jnp.maximum(relative_water - 1, 0)
    water_stress = jnp.minimum(drought_stress + site.waterlogging_sensitivity * excess_water, 1)
    growth = 0.95 * cover * inputs.potential_growth * (1 - water_stress)

    # Nitrogen.
    microbial_activity = inputs.soil_temperature_factor * jnp.minimum(relative_water, 1)
    residue_nitrogen = site.residue_decay_rate * microbial_activity * soil.residue
    humus_nitrogen = site.humus_mineralisation_rate * microbial_activity
    leached_fraction = drainage / (drainage + site.leaching_retention)
    topsoil = soil.topsoil * (1 - leached_fraction) + residue_nitrogen + humus_nitrogen
    subsoil = soil.subsoil * (1 - leached_fraction) + soil.topsoil * leached_fraction
    denitrified = topsoil * jnp.minimum(
        site.denitrification_rate * inputs.soil_temperature_factor * excess_water**2, 1
    )
    topsoil, nitrogen_loss = topsoil - denitrified, denitrified + soil.subsoil * leached_fraction
    nitrogen_demand, mineral_nitrogen = crop.nitrogen_content * growth, topsoil + subsoil
    uptake = jnp.minimum(crop.max_uptake_fraction * nitrogen_demand, 0.1 * mineral_nitrogen)
    remaining_fraction = 1 - uptake / jnp.maximum(mineral_nitrogen, 1e-6)
    fixed_nitrogen = crop.fixes_nitrogen * (nitrogen_demand - uptake)

    soil = Soil(
        water=water - drainage - evapotranspiration,
        topsoil=remaining_fraction * topsoil,
        subsoil=remaining_fraction * subsoil,
        residue=soil.residue - residue_nitrogen,
    )
    biomass = plants.biomass + (uptake + fixed_nitrogen) / crop.nitrogen_content
    flows = {
        "drainage": drainage,
        "evapotranspiration": evapotranspiration,
        "humus_nitrogen": humus_nitrogen,
        "fixed_nitrogen": fixed_nitrogen,
        "nitrogen_loss": nitrogen_loss,
    }
    return (soil, _PlantState(degree_days, surviving_fraction, biomass)), flows


def _compute_ramp(value: Array, zero_at: Array | float, one_at: Array | float) -> Array:
    """Interpolate linearly from 0 at `zero_at` to 1 at `one_at`, in either order, and clip to [0, 1]."""
    return jnp.clip((value - zero_at) * (1 / (one_at - zero_at)), 0, 1)
