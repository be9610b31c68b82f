"""Compare the traffic model with SUMO: agreement in two scenarios, and steps per second on one core.

    pip install -e '.[sumo]'
    taskset -c 0 python benchmarks/fidelity/traffic_sumo.py

Scenario A is a straight road with regular departures, and must agree within 1%. Scenario B adds the
junctions, the side feeder and Poisson arrivals, which each simulator samples independently, and must agree
within three combined standard errors. B is then repeated with identical arrivals in both simulators, which
removes the sampling noise.
"""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import jax
import libsumo
import numpy as np
import pandas as pd
import sumo
from arguments import make_parser

from mbtl_jax.envs import traffic
from mbtl_jax.envs.traffic.drivers import DT, compute_fuel_rate
from mbtl_jax.envs.traffic.road import (
    ARRIVAL_COUNTS,
    INFLOW_FRACTIONS,
    RED_SECONDS,
    SIDE_GREEN_SECONDS,
    YELLOW_SECONDS,
    Demand,
)
from mbtl_jax.envs.traffic.trips import (
    NO_JUNCTION_STOP_LINES,
    STEP_COUNT,
    TripStatistics,
    make_regular_demand,
    sample_car_demand,
    simulate_trips,
)

CONTEXTS = [(50, 4), (300, 4), (150, 12), (300, 12), (50, 24), (250, 20), (300, 24)]  # inflow, green
FEEDERS = ("main", "side")
CAR_TYPE = """<vType id="car" carFollowModel="IDM" accel="0.744" decel="1.665" tau="0.296" minGap="2.204"
    length="5" speedFactor="1" speedDev="0"/>"""


def build_network(directory: Path, green: int, has_junctions: bool) -> Path:
    """Write the road's SUMO network into `directory`, and return the path of the network file."""
    nodes = {"start": (-257, 0), "upstream": (0, 0), "signal": (250, 0), "end": (500, 0), "lane": (0, -250)}
    edges = {
        "main": ("start", "upstream", 246 if has_junctions else 257.2),
        "approach": ("upstream", "signal", 235.6),
        "exit": ("signal", "end", 235.6 if has_junctions else 250),
    }
    # (from edge, to edge, signal, link index, length, speed limit)
    links = [("main", "approach", "upstream", 0, 11.2, 14), ("approach", "exit", "signal", 0, 14.4, 14)]
    if has_junctions:
        edges["side"] = ("lane", "upstream", 242.8)
        links.append(("side", "approach", "upstream", 1, 9.03, 6.51))
    phases = [
        (green, "Gr"),
        (YELLOW_SECONDS, "yr"),
        (SIDE_GREEN_SECONDS, "rG"),
        (RED_SECONDS - SIDE_GREEN_SECONDS, "ry"),
    ]
    signals = {"upstream": 2 if has_junctions else 1, "signal": 1}  # the number of links at each signal
    files = {
        "node": [
            f'<node id="{name}" x="{x}" y="{y}" type="{"traffic_light" if name in signals else "priority"}"/>'
            for name, (x, y) in nodes.items()
        ],
        "edge": [
            f'<edge id="{name}" from="{a}" to="{b}" length="{length}" speed="14"/>'
            for name, (a, b, length) in edges.items()
        ],
        "connection": [
            f'<connection from="{a}" to="{b}" fromLane="0" toLane="0" length="{length}" speed="{speed}"/>'
            for a, b, _, _, length, speed in links
        ],
        "tllogic": [
            f'<tlLogic id="{name}" type="static" programID="0" offset="0">'
            + "".join(f'<phase duration="{duration}" state="{state[:width]}"/>' for duration, state in phases)
            + "</tlLogic>"
            for name, width in signals.items()
        ]
        + [
            f'<connection from="{a}" to="{b}" fromLane="0" toLane="0" tl="{name}" linkIndex="{index}"/>'
            for a, b, name, index, _, _ in links
        ],
    }
    network = directory / "road.net.xml"
    command = [Path(sumo.SUMO_HOME, "bin", "netconvert"), "--xml-validation=never", "-o", network]
    for kind, lines in files.items():
        (directory / f"{kind}.xml").write_text(f"<{kind}s>{''.join(lines)}</{kind}s>")
        command += [f"--{kind}-files", directory / f"{kind}.xml"]
    subprocess.run([*command, f"--no-internal-links={not has_junctions}"], check=True, capture_output=True)
    return network


def _format_departure(feeder: str, tag: str, attributes: str) -> str:
    """Return the XML element `tag` for a car, or a flow of cars, that starts on `feeder`."""
    return f'<{tag} {attributes} type="car" departSpeed="5"><route edges="{feeder} approach exit"/></{tag}>'


def format_vehicles(demand: Demand) -> list[str]:
    """Return a `<vehicle>` element for each arrival of `demand` within the simulated time."""
    headways = np.split(np.asarray(demand.headways, float), ARRIVAL_COUNTS[:1])
    arrivals = sorted(
        (seconds, feeder) for feeder, gaps in zip(FEEDERS, headways, strict=True) for seconds in gaps.cumsum()
    )
    return [
        _format_departure(feeder, "vehicle", f'id="{index}" depart="{seconds:.3f}"')
        for index, (seconds, feeder) in enumerate(arrivals)
        if seconds < STEP_COUNT * DT
    ]


def format_poisson_flows(inflow: float) -> list[str]:
    """Return a `<flow>` element for each feeder, for a total of `inflow` vehicles per hour."""
    return [
        _format_departure(feeder, "flow", f'id="{feeder}" period="exp({fraction * inflow / 3600})"')
        for feeder, fraction in zip(FEEDERS, INFLOW_FRACTIONS, strict=True)
    ]


def start_sumo(network: Path, departures: list[str], seed: int = 0) -> None:
    """Start a simulation of `network` with the XML elements `departures`."""
    routes = network.with_name("routes.xml")
    routes.write_text(f"<routes>{CAR_TYPE}{''.join(departures)}</routes>")
    options = f"--step-length {DT} --seed {seed} --time-to-teleport -1 --collision.action none"
    log_options = "--no-warnings --no-step-log --xml-validation never"
    libsumo.start(["sumo", "-n", str(network), "-r", str(routes), *options.split(), *log_options.split()])


def collect_sumo_trips() -> TripStatistics:
    """Run the started simulation to its end, reading every vehicle in the zone at every step."""
    speeds, accelerations, finished = defaultdict(list), defaultdict(list), []
    zone = [edge for edge in libsumo.edge.getIDList() if edge.startswith(("approach", ":signal", "exit"))]
    for _ in range(STEP_COUNT):
        libsumo.simulationStep()
        finished += libsumo.simulation.getArrivedIDList()
        for edge in zone:
            for vehicle in libsumo.edge.getLastStepVehicleIDs(edge):
                speeds[vehicle].append(libsumo.vehicle.getSpeed(vehicle))
                accelerations[vehicle].append(libsumo.vehicle.getAcceleration(vehicle))
    libsumo.close()
    trips = [(np.array(speeds[vehicle]), np.array(accelerations[vehicle])) for vehicle in finished]
    rows = [(v.mean(), DT * len(v), DT * (v < 1).sum(), DT * compute_fuel_rate(v, a).sum()) for v, a in trips]
    return TripStatistics(len(rows), *np.mean(rows, axis=0))


def measure_agreement(directory: Path, seed_count: int) -> dict[str, pd.DataFrame]:
    """Return the differences in each scenario, and SUMO's means and standard deviations in scenario B."""
    keys = jax.random.split(jax.random.key(0), seed_count)
    tables: dict[str, dict] = defaultdict(dict)
    for inflow, green in CONTEXTS:
        start_sumo(
            build_network(directory, green, has_junctions=False), format_vehicles(make_regular_demand(inflow))
        )
        jax_results = np.array(simulate_trips(make_regular_demand(inflow), green, NO_JUNCTION_STOP_LINES))
        tables["A"][inflow, green] = 100 * (jax_results / np.array(collect_sumo_trips()) - 1)

        network = build_network(directory, green, has_junctions=True)
        demands = [sample_car_demand(key, inflow) for key in keys]
        jax_results = np.array([simulate_trips(demand, green) for demand in demands])
        sumo_results, paired_results = np.zeros((2, *jax_results.shape))
        for seed, demand in enumerate(demands):
            start_sumo(network, format_poisson_flows(inflow), seed)
            sumo_results[seed] = collect_sumo_trips()
            start_sumo(network, format_vehicles(demand))
            paired_results[seed] = collect_sumo_trips()
        standard_error = np.sqrt((jax_results.var(0, ddof=1) + sumo_results.var(0, ddof=1)) / seed_count)
        tables["B"][inflow, green] = (jax_results.mean(0) - sumo_results.mean(0)) / standard_error
        tables["paired"][inflow, green] = 100 * (jax_results.mean(0) / paired_results.mean(0) - 1)
        tables["mean"][inflow, green], tables["sd"][inflow, green] = (
            sumo_results.mean(0),
            sumo_results.std(0, ddof=1),
        )
    return {
        name: pd.DataFrame(rows, index=TripStatistics._fields).T.rename_axis(["inflow", "green"])
        for name, rows in tables.items()
    }


def measure_step_rates(directory: Path, episode_count: int = 256) -> dict[str, float]:
    """Return steps per CPU second in the default context, excluding start-up and compilation."""
    env, context = traffic.ENVIRONMENT, traffic.ENVIRONMENT.context()
    network = build_network(directory, int(context["green"]), has_junctions=True)
    rates = {}
    for name, run_simulation in {
        "SUMO, reading the vehicles in the zone": collect_sumo_trips,
        "SUMO, reading nothing": lambda: (libsumo.simulationStep(STEP_COUNT * DT), libsumo.close()),
    }.items():
        elapsed = 0.0
        for seed in range(20):
            start_sumo(network, format_poisson_flows(context["inflow"]), seed)
            start_time = time.process_time()
            run_simulation()
            elapsed += time.process_time() - start_time
        rates[name] = 20 * STEP_COUNT / elapsed

    def run_episode(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(carry, _):
            state, agents, total_reward = carry
            # Actions and the result depend on every observation and reward, so that none is optimised away.
            actions = 2 + 1e-3 * agents.observation.sum(1, keepdims=True)
            state, outcome = env.step(key, state, actions, context)
            return (state, outcome.observation, total_reward + outcome.reward), None

        start = (*env.reset(key, context), np.zeros(traffic.AGENT_COUNT, np.float32))
        (state, _, total_reward), _ = jax.lax.scan(step, start, length=env.horizon)
        return env.score(state, context), total_reward

    for batch_size in (1, episode_count):
        keys = jax.random.split(jax.random.key(0), (episode_count // batch_size, batch_size))
        run = jax.jit(lambda keys: jax.lax.map(jax.vmap(run_episode), keys)).lower(keys).compile()
        start_time = time.process_time()
        jax.block_until_ready(run(keys))
        rate = episode_count * env.horizon / (time.process_time() - start_time)
        rates[f"JAX, with observations and rewards, batch size {batch_size}"] = rate
    return rates


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="number of episodes per context in scenario B")
    seed_count = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as directory:
        tables = measure_agreement(Path(directory), seed_count)
        rates = measure_step_rates(Path(directory))
    for name, title in {
        "A": "A: JAX minus SUMO, %",
        "B": "B: JAX minus SUMO, combined standard errors",
        "paired": "B with the same arrivals: JAX minus SUMO, %",
        "mean": "B: SUMO's means",
        "sd": "B: SUMO's standard deviations",
    }.items():
        print(f"{title}\n{tables[name].round(2)}\n")
    for name, rate in rates.items():
        print(f"{rate:12,.0f} steps/s  {name}")
    if tables["A"].abs().max(axis=None) > 1 or tables["B"].abs().max(axis=None) > 3:
        sys.exit("the difference from SUMO exceeds 1% in scenario A or 3 standard errors in scenario B")


if __name__ == "__main__":
    main()
