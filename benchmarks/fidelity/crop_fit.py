"""Fit the crop model to yields from Cycles, and report its error on the fitted and the held-out cases.

    python benchmarks/fidelity/crop_fit.py          # evaluate the parameters in the package
    python benchmarks/fidelity/crop_fit.py --refit  # fit the parameters from their priors, and print them

The yields are from Cycles 1.2.1 on Hagerstown soil without fertiliser: means over 18 years, in t/ha.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from arguments import make_parser
from scipy.optimize import least_squares

from mbtl_jax.envs.crop.field import MAIZE, SOYBEAN, init_soil, simulate_years
from mbtl_jax.envs.crop.parameters import DEFAULT_PARAMETERS, ModelParameters
from mbtl_jax.envs.crop.weather import generate_site_weather

YEAR_COUNT = 18
YIELD_COLUMNS = ["maize", "soybean", "maize after soybean"]
CYCLES_TABLE = pd.DataFrame.from_dict(
    {
        "base": (True, 4, 1, 1, 1, 1.8, 3.7, 6.9),
        "week 0": (True, 0, 1, 1, 1, 1.9, 1.9, 3.8),
        "week 7": (False, 7, 1, 1, 1, 1.8, 3.5, 6.6),
        "week 13": (True, 13, 1, 1, 1, 1.5, 3.1, 3.8),
        "temperature x 0.75": (True, 4, 1, 0.75, 1, 0.8, 5.0, 2.8),
        "temperature x 1.5": (False, 4, 1, 1.5, 1, 2.5, 3.1, 7.1),
        "temperature x 2": (True, 4, 1, 2, 1, 1.6, 2.8, 3.4),
        "sunlight x 0.5": (False, 4, 0.5, 1, 1, 1.8, 1.9, 5.4),
        "sunlight x 3": (True, 4, 3, 1, 1, 1.6, 4.1, 6.2),
        "rain x 0.5": (False, 4, 1, 1, 0.5, 1.1, 2.3, 4.2),
        "rain x 3": (True, 4, 1, 1, 3, 1.1, 3.1, 2.4),
    },
    orient="index",
    columns=["fitted", "week", "sunlight", "temperature", "rain", *YIELD_COLUMNS],
)
# The base case with unlimited nitrogen. It is fitted, since no other case shows maize's potential yield.
FERTILISED_MAIZE_YIELD = 13.4

# Log-normal priors: the median, and the standard deviation of the logarithm.
PRIORS = {
    ("maize", "development_optimum"): (28, 0.1),
    ("maize", "maturity"): (1520, 0.2),
    ("maize", "radiation_use_efficiency"): (2.1, 0.4),
    ("maize", "growth_optimum"): (22, 0.2),
    ("maize", "growth_ceiling"): (50, 0.15),
    ("maize", "killing_frost"): (5, 0.3),
    ("maize", "nitrogen_content"): (8, 0.3),
    ("soybean", "development_optimum"): (25, 0.1),
    ("soybean", "maturity"): (1300, 0.2),
    ("soybean", "radiation_use_efficiency"): (1.2, 0.4),
    ("soybean", "growth_optimum"): (20, 0.2),
    ("soybean", "growth_ceiling"): (50, 0.15),
    ("soybean", "killing_frost"): (4, 0.3),
    ("soybean", "max_uptake_fraction"): (0.3, 0.7),
    ("soybean", "residue_fraction"): (0.25, 0.4),
    ("site", "field_capacity"): (130, 0.4),
    ("site", "evaporation_fraction"): (0.5, 0.4),
    ("site", "leaching_retention"): (400, 0.7),
    ("site", "denitrification_rate"): (0.5, 1.0),
    ("site", "waterlogging_sensitivity"): (1, 1.0),
    ("site", "residue_decay_rate"): (0.019, 0.7),
    ("site", "humus_mineralisation_rate"): (0.15, 0.7),
}
NOISE_STD = 0.3  # t/ha; the expected error of an exact model, since Cycles was run on different weather


@jax.jit
def simulate_yields(parameters: ModelParameters) -> tuple[jax.Array, jax.Array]:
    """Return the model's yields for `CYCLES_TABLE`, [cases, 3], and its yield of fertilised maize."""
    weather = generate_site_weather().select_years(slice(YEAR_COUNT))
    rotations = np.array([[MAIZE, MAIZE], [SOYBEAN, SOYBEAN], [SOYBEAN, MAIZE]])
    plans = np.tile(rotations, YEAR_COUNT // 2)

    def simulate_grain(species: jax.Array, case: jax.Array, fertiliser: jax.Array) -> jax.Array:
        soil = init_soil(parameters.site)
        soil = soil._replace(topsoil=soil.topsoil + fertiliser.astype(jnp.float32))
        weeks = jnp.full(YEAR_COUNT, case[0])
        return simulate_years(soil, weather.scale_series(*case[1:]), species, weeks, parameters)[1].grain

    cases = CYCLES_TABLE[["week", "sunlight", "temperature", "rain"]].to_numpy(np.float32)
    inputs = [(plan, case, 0.0) for case in cases for plan in plans] + [(plans[0], cases[0], 1e12)]
    grain = jax.vmap(simulate_grain)(*map(np.array, zip(*inputs, strict=True)))
    table = grain[:-1].reshape(len(cases), 3, YEAR_COUNT)
    return jnp.column_stack([table[:, :2].mean(2), table[:, 2, 1::2].mean(1)]), grain[-1].mean()


def make_parameters(z_scores: jax.Array) -> ModelParameters:
    """Return the parameters that are `z_scores` standard deviations from the medians of `PRIORS`."""
    parameters = DEFAULT_PARAMETERS
    for ((group, name), (median, log_std)), z_score in zip(PRIORS.items(), z_scores, strict=True):
        value = median * jnp.exp(log_std * jnp.float32(z_score))
        parameters = parameters._replace(**{group: getattr(parameters, group)._replace(**{name: value})})
    return parameters


def fit_parameters() -> ModelParameters:
    """Return the maximum a posteriori parameters for the fitted cases."""

    def compute_residuals(z_scores: jax.Array) -> jax.Array:
        yields, fertilised_yield = simulate_yields(make_parameters(z_scores))
        errors = (yields - CYCLES_TABLE[YIELD_COLUMNS].to_numpy())[CYCLES_TABLE.fitted.to_numpy()]
        errors = jnp.append(errors, fertilised_yield - FERTILISED_MAIZE_YIELD)
        return jnp.concatenate([errors / NOISE_STD, z_scores])

    # Frost and maturity make the cost non-smooth, so a single start can end in a poor local minimum.
    starts = 0.7 * np.random.RandomState(0).standard_normal((4, len(PRIORS)))
    function, jacobian = jax.jit(compute_residuals), jax.jit(jax.jacfwd(compute_residuals))
    fits = [least_squares(function, start, jacobian, max_nfev=40) for start in starts]
    return make_parameters(min(fits, key=lambda fit: fit.cost).x)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--refit", action="store_true", help="fit the parameters from their priors")
    parameters = fit_parameters() if parser.parse_args().refit else DEFAULT_PARAMETERS
    for (group, name), (median, _) in PRIORS.items():
        print(f"{group} {name} = {getattr(getattr(parameters, group), name):.4g} (prior {median})")
    yields, fertilised_yield = simulate_yields(parameters)
    model_table = pd.DataFrame(np.asarray(yields, float), CYCLES_TABLE.index, YIELD_COLUMNS)
    tables = {"Cycles": CYCLES_TABLE[["fitted", *YIELD_COLUMNS]], "model": model_table.round(1)}
    print(pd.concat(tables, axis=1).to_string())
    print(f"fertilised maize: Cycles {FERTILISED_MAIZE_YIELD}, model {fertilised_yield:.1f}")
    squared_errors = (model_table - CYCLES_TABLE[YIELD_COLUMNS]) ** 2
    subsets = {"fitted": CYCLES_TABLE.fitted, "held-out": ~CYCLES_TABLE.fitted, "all": slice(None)}
    for name, rows in subsets.items():
        print(f"RMSE on {name} rows: {np.sqrt(squared_errors.loc[rows].mean(axis=None)):.2f} t/ha")


if __name__ == "__main__":
    main()
