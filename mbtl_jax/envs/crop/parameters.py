"""The parameters of the crops and the site.

The values listed in `PRIORS` of `benchmarks/fidelity/crop_fit.py` were fitted to yields from Cycles. They
make this model approximate Cycles, and are not measurements of real plants.
"""

from typing import NamedTuple

from jax import Array

Number = float | Array


class CropParameters(NamedTuple):
    """The parameters of one species."""

    price: Number  # $/t of grain
    harvest_index: Number  # the fraction of a mature crop's biomass that is grain
    base_temperature: Number  # degrees C below which development and growth stop
    development_optimum: Number  # degrees C at which development reaches its maximum rate
    development_ceiling: Number  # degrees C above which development stops
    maturity: Number  # degree days from sowing to maturity
    canopy_rise: Number  # the fraction of `maturity` at which light interception rises to one half
    canopy_fall: Number  # the fraction of `maturity` at which it falls to one half
    radiation_use_efficiency: Number  # g of biomass per MJ intercepted
    growth_optimum: Number  # degrees C at which growth reaches its maximum rate
    growth_ceiling: Number  # degrees C above which growth stops
    killing_frost: Number  # degrees C below zero that kill an emerged crop in one night
    nitrogen_content: Number  # kg per t of biomass
    max_uptake_fraction: Number  # the largest fraction of the nitrogen demand that comes from the soil
    fixes_nitrogen: Number  # 1 if fixation supplies the remaining demand, 0 if growth is reduced instead
    residue_fraction: Number  # the fraction of the crop's nitrogen that its residue can release


class SiteParameters(NamedTuple):
    """The parameters of the soil. Excess water is the water above `field_capacity`, as a fraction of it."""

    field_capacity: Number  # mm of water that the root zone holds without drainage
    evaporation_fraction: Number  # evaporation from bare soil, relative to a full canopy's transpiration
    leaching_retention: Number  # mm of daily drainage that leaches half of a layer's mineral nitrogen
    denitrification_rate: Number  # fraction of topsoil nitrogen per day and (excess water)^2, at 20 degrees C
    waterlogging_sensitivity: Number  # the fraction of growth lost per unit of excess water
    residue_decay_rate: Number  # the fraction of residue nitrogen released per day, moist and at 20 degrees C
    humus_mineralisation_rate: Number  # kg/ha of nitrogen per day, moist and at 20 degrees C


class ModelParameters(NamedTuple):
    """All parameters of the crop model."""

    maize: CropParameters
    soybean: CropParameters
    site: SiteParameters


DEFAULT_PARAMETERS = ModelParameters(
    maize=CropParameters(
        price=178.34,
        harvest_index=0.5,
        base_temperature=8.0,
        development_optimum=27.19,
        development_ceiling=46.0,
        maturity=1502.0,
        canopy_rise=0.244,
        canopy_fall=0.976,
        radiation_use_efficiency=2.402,
        growth_optimum=21.71,
        growth_ceiling=50.02,
        killing_frost=4.488,
        nitrogen_content=7.031,
        max_uptake_fraction=1.0,
        fixes_nitrogen=0.0,
        residue_fraction=0.0,
    ),
    soybean=CropParameters(
        price=363.40,
        harvest_index=0.4,
        base_temperature=6.0,
        development_optimum=24.56,
        development_ceiling=43.0,
        maturity=1060.0,
        canopy_rise=0.255,
        canopy_fall=0.915,
        radiation_use_efficiency=1.151,
        growth_optimum=15.76,
        growth_ceiling=58.84,
        killing_frost=3.223,
        nitrogen_content=30.0,
        max_uptake_fraction=0.2774,
        fixes_nitrogen=1.0,
        residue_fraction=0.2574,
    ),
    site=SiteParameters(
        field_capacity=90.76,
        evaporation_fraction=0.4328,
        leaching_retention=580.8,
        denitrification_rate=6.153,
        waterlogging_sensitivity=3.777,
        residue_decay_rate=0.0385,
        humus_mineralisation_rate=0.1862,
    ),
)
