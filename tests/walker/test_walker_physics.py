"""The walker's physical invariants, numerical helpers and batching, without reference to Box2D."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mbtl_jax as mbtl
from mbtl_jax.envs.walker import WALKER, dynamics, episode, robot, sensors, terrain
from mbtl_jax.envs.walker.arrays import compute_sin_cos, make_unbatched_function
from mbtl_jax.envs.walker.solver import ConstraintBlock, solve_constraints

ENV_COUNT, STEP_COUNT = 64, 200
FLAT_TERRAIN = np.full(terrain.POINT_COUNT, terrain.BASE_HEIGHT, np.float32)
AIRBORNE_POSE = [40, 80, 0, 0.3, -0.5, -0.3, -1]
# Each random action is repeated for five steps.
RANDOM_ACTIONS = np.float32(
    np.random.default_rng(0).uniform(-1, 1, (ENV_COUNT, STEP_COUNT // 5, 4)).repeat(5, 1)
)
ZERO_ACTIONS = np.zeros_like(RANDOM_ACTIONS)

reset_envs = jax.jit(jax.vmap(WALKER.reset))
init_states = jax.jit(jax.vmap(episode.init_state))


@jax.jit
@jax.vmap
def scan_steps(state, actions, context):
    def step(state, action):
        state, outcome = WALKER.step(None, state, action, context)
        return state, (state.motion, outcome)

    return jax.lax.scan(step, state, actions)[1]


def run_rollouts(state, actions, context):
    """Return the motions and the outcomes, as NumPy arrays [envs, steps, ...]."""
    return jax.device_get(scan_steps(state, actions, context))


def make_contexts(**values):
    context = WALKER.context(**values)
    return {name: np.broadcast_to(np.float32(value), ENV_COUNT) for name, value in context.items()}


def sample_states(context):
    return reset_envs(jax.random.split(jax.random.key(0), ENV_COUNT), context)[0]


def make_flat_terrain_states(pose, velocity, context):
    arrays = (
        np.broadcast_to(np.float32(x), (ENV_COUNT, np.shape(x)[-1])) for x in (pose, velocity, FLAT_TERRAIN)
    )
    return init_states(*arrays, context)[0]


@jax.jit
def compute_mass_matrices(pose):
    scale = jnp.full(pose.shape[1], 30.0)
    return robot.compute_mass_matrix(robot.compute_links(robot.compute_frames(pose, scale)), scale)


def compute_momentum_and_energy(pose, velocity):
    """Return the linear momentum [envs, steps, 2] and the kinetic energy [envs, steps], at scale 30."""
    pose, velocity = (np.reshape(x, (-1, 7)).T for x in (pose, velocity))
    momentum = np.einsum("ijl,jl->il", compute_mass_matrices(pose), velocity)
    return momentum[:2].T.reshape(ENV_COUNT, -1, 2), (momentum * velocity).sum(0).reshape(ENV_COUNT, -1) / 2


@pytest.fixture(scope="module")
def initial_states():
    return sample_states(make_contexts())


@pytest.fixture(scope="module")
def default_rollouts(initial_states):
    return run_rollouts(initial_states, RANDOM_ACTIONS, make_contexts())


@pytest.mark.parametrize("axis", WALKER.defaults)
def test_each_axis_changes_motion(initial_states, default_rollouts, axis):
    # The terrain and the initial state are the same, so only the dynamics differ.
    default_motion, _ = default_rollouts
    motion, _ = run_rollouts(
        initial_states, RANDOM_ACTIONS, make_contexts(**{axis: 0.8 * WALKER.defaults[axis]})
    )
    assert np.median(np.abs(default_motion.pose - motion.pose)[:, 50].max(axis=1)) > 0.01


def test_motors_conserve_linear_momentum_in_flight():
    context = make_contexts(gravity=2)
    motion, _ = run_rollouts(
        make_flat_terrain_states(AIRBORNE_POSE, np.zeros(7), context), RANDOM_ACTIONS, context
    )
    momentum, _ = compute_momentum_and_energy(motion.pose[:, :-1], motion.velocity[:, 1:])
    total_mass = robot.compute_hull_mass(30) + robot.LEG_MASSES.sum()
    expected_velocity = np.outer(-2 * dynamics.DT * np.arange(2, STEP_COUNT + 1), [0, 1])
    assert np.abs(momentum / total_mass - expected_velocity[None]).mean() < 0.04  # of up to 8 m/s


def test_energy_decreases_without_motors_or_gravity():
    context = make_contexts(gravity=0)
    velocity = np.random.default_rng(0).normal(size=(ENV_COUNT, 7)) * [0, 0, 3, 6, 6, 6, 6]
    motion, _ = run_rollouts(
        make_flat_terrain_states(AIRBORNE_POSE, velocity, context), ZERO_ACTIONS, context
    )
    _, energy = compute_momentum_and_energy(motion.pose, motion.velocity)
    assert (energy[:, -1] < energy[:, 0]).all()


def test_joints_stay_in_range_and_finite_across_grid():
    tasks = mbtl.suite("walker", axes=["gravity=2:16:4", "scale=6:48:4", "friction=0.5:4:4"]).tasks
    context = make_contexts(**tasks.columns())
    motion, outcome = run_rollouts(sample_states(context), RANDOM_ACTIONS, context)
    assert np.isfinite(outcome.observation).all()
    is_running = np.cumsum(outcome.terminated, axis=1) == 0
    angles = np.asarray(jax.jit(robot.compute_joint_angles)(motion.pose[is_running].T)).T
    violations = np.maximum(robot.JOINT_LOWER - angles, angles - robot.JOINT_UPPER)
    # A hull of 136 kg briefly pushes the joints past their limits. In Box2D the violation exceeds a radian.
    assert np.percentile(violations, 95) < 0.05 and violations.max() < 0.6


def test_fall_reward_applies_to_falling_and_leaving_but_not_finishing():
    pose = np.tile(
        [terrain.FINISH_X - 0.2, terrain.BASE_HEIGHT + 2.4, 0, 0.4, -0.5, 0.4, -0.5], (ENV_COUNT, 1)
    )
    pose[1, 0], pose[2, 0] = 20, 0.2
    velocity = np.outer(np.resize([3, 0, -3], ENV_COUNT), np.eye(7)[0])
    context = make_contexts()
    _, outcome = run_rollouts(make_flat_terrain_states(pose, velocity, context), ZERO_ACTIONS, context)
    last_steps = outcome.terminated[:3].argmax(axis=1)
    finish_reward, fall_reward, out_of_bounds_reward = outcome.reward[np.arange(3), last_steps]
    assert finish_reward == pytest.approx(130 * 3 * dynamics.DT / 30, abs=0.05)
    assert fall_reward == out_of_bounds_reward == -100
    assert last_steps[0] < 6 and last_steps[2] < 6 and last_steps[1] > 20


def test_nan_action_affects_only_its_environment(initial_states, default_rollouts):
    _, expected = default_rollouts
    actions = RANDOM_ACTIONS.copy()
    actions[3, 10] = np.nan
    _, outcome = run_rollouts(initial_states, actions, make_contexts())
    assert np.isnan(outcome.observation[3, -1]).any() and np.isnan(outcome.reward[3, -1])
    np.testing.assert_array_equal(np.delete(outcome.observation, 3, 0), np.delete(expected.observation, 3, 0))


def test_contact_flag_clears_when_shin_leaves_any_edge():
    state, flags = sensors.ContactSensors(np.full((4, 1), -1), np.zeros((2, 1), bool)), []
    update_flags = jax.jit(sensors.update_contact_flags)
    # Leg 0's heel and toe: the heel lands, the toe lands on the next edge, the heel lifts, the toe
    # lifts, both land on one edge, the heel lifts, and the toe slides to the next edge.
    for heel, toe in [(7, -1), (7, 8), (-1, 8), (-1, -1), (9, 9), (-1, 9), (-1, 10)]:
        state = update_flags(state, np.array([[heel], [-1], [toe], [-1]]))
        flags.append(np.asarray(state.flags)[:, 0])
    np.testing.assert_array_equal(np.transpose(flags), [[1, 1, 0, 0, 1, 1, 0], [0] * 7])


def test_actions_are_clipped(initial_states):
    _, expected = run_rollouts(initial_states, np.sign(RANDOM_ACTIONS), make_contexts())
    _, outcome = run_rollouts(initial_states, 5 * np.sign(RANDOM_ACTIONS), make_contexts())
    np.testing.assert_array_equal(outcome.reward, expected.reward)


def test_solver_matches_exact_solution_of_equality_constraints():
    rng = np.random.default_rng(0)
    factor, jacobian = rng.normal(size=(7, 7)), rng.normal(size=(3, 7))
    mass, momentum = factor @ factor.T + np.eye(7), rng.normal(size=7)
    inputs = [np.float32(x[..., None]) for x in (mass, momentum, jacobian, np.ones(3), np.zeros(3))]
    blocks = [ConstraintBlock(*(x[rows] for x in inputs[2:])) for rows in (slice(2), slice(2, 3))]

    def project_to_zero(*speeds):
        return list(map(jnp.zeros_like, speeds))

    solve = jax.jit(partial(solve_constraints, project_speeds=project_to_zero, iterations=100))
    velocity, impulses = jax.device_get(solve(*inputs[:2], blocks))
    kkt_matrix = np.block([[mass, -jacobian.T], [jacobian, np.zeros((3, 3))]])
    expected = np.linalg.solve(kkt_matrix, [*momentum, 0, 0, 0])
    np.testing.assert_allclose(np.concatenate([velocity, *impulses])[:, 0], expected, atol=1e-3)


def test_sin_cos_match_numpy_over_several_periods():
    angles = np.linspace(-20, 20, 4001, dtype=np.float32)
    np.testing.assert_allclose(jax.jit(compute_sin_cos)(angles), [np.sin(angles), np.cos(angles)], atol=2e-6)


def test_nested_vmaps_merge_into_one_batch_axis():
    batch_sizes = []

    @make_unbatched_function
    def add_offset(values, offset):
        batch_sizes.append(len(values))
        return values + offset[:, None]

    values, offsets = np.arange(24.0).reshape(3, 4, 2), np.array([100.0, 200, 300])
    result = jax.jit(jax.vmap(jax.vmap(add_offset, (0, None))))(values, offsets)
    np.testing.assert_array_equal(result, values + offsets[:, None, None])
    assert batch_sizes[-1] == 12


def test_state_stays_float32_with_x64():
    with jax.enable_x64(True):
        state, observation = jax.eval_shape(WALKER.reset, jax.random.key(0), WALKER.context())
        jaxpr = jax.make_jaxpr(WALKER.step)(None, state, jnp.zeros(4), WALKER.context())
    assert {leaf.dtype for leaf in jax.tree.leaves((state, observation))} == set(map(np.dtype, "fi?"))
    assert {leaf.dtype.name for leaf in jaxpr.out_avals} == {"float32", "int32", "bool"}
    text = str(jaxpr)
    assert "f64[7" not in text and "f64[12" not in text


def test_suite_matches_published_grid():
    assert [len(mbtl.suite("walker", profile).tasks) for profile in ("full", "quick")] == [512, 27]
    for name, levels in mbtl.suite("walker").tasks.columns().items():
        np.testing.assert_allclose(np.unique(levels), WALKER.defaults[name] * np.arange(1, 9) / 5)
