"""The default settings learn environments with any supported spaces and units."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from events import read_curves
from support import (
    POLICY_GRADIENTS,
    SACS,
    SCRIPTS,
    TransitionRecorder,
    assert_identical,
    get_action_type,
    get_checkpoint_tensors,
    load_checkpoint,
    make_spec,
    measure_mean_return,
    parametrize_scripts,
    reinforce,
    run_smoke_training,
    sac_continuous,
    sac_discrete,
    sample_saved_replay,
)

# Each combines several edge cases. Cue itself checks that every action is a member of its space.
DISCRETE = [
    {"acts": "shifted", "observation_type": "nested", "reward_scale": 1e3, "length": 1},
    {"acts": "multi_discrete", "observation_scale": 1e3, "reward_scale": 1e-3},
    {"acts": "multi_binary", "observation_scale": 1e-3},
]
CONTINUOUS = [
    {"acts": "matrix", "observation_type": "discrete", "length": 1},
    {"acts": "tiny", "observation_scale": 1e3, "reward_scale": 1e-3},
    {"acts": "huge", "observation_scale": 1e-3, "reward_scale": 1e3},
]
CASES = [
    pytest.param(script, kwargs, id=f"{script.ALGORITHM}-{kwargs['acts']}")
    for sac, cases in [(sac_discrete, DISCRETE), (sac_continuous, CONTINUOUS)]
    for script in [*POLICY_GRADIENTS, sac]
    for kwargs in cases
]


@pytest.mark.parametrize(("script", "kwargs"), CASES)
def test_learns_on_default_settings(script, kwargs):
    unit, is_sac = kwargs.get("reward_scale", 1), script in SACS
    args = script.Args(
        env_id="toy_envs:Cue-v0",
        env_kwargs=kwargs,
        total_timesteps=6_000 if is_sac else 100_000,
        eval_interval=200 if is_sac else 1_000,
        eval_episodes=30,
        target_return=0.999 * unit,
    )
    run_dir = script.train(args)
    assert measure_mean_return(script.load_policy(run_dir), toy_envs.Cue(**kwargs)) > 0.99 * unit
    curves = read_curves(run_dir)
    assert curves["eval/episodic_return"][-1][1] == pytest.approx(unit)  # in the task's own units
    assert all(alpha < 1 for _, alpha in curves.get("losses/alpha", []))


@parametrize_scripts(SCRIPTS)
def test_units_do_not_change_what_is_learned(script):
    """The scales are powers of two, which cause no rounding error."""

    def train_weights(**units):
        state = load_checkpoint(run_smoke_training(script, env_kwargs=units))["policy"]
        return {name: value for name, value in state.items() if "normalizer" not in name}

    torch.testing.assert_close(
        train_weights(observation_scale=2.0**-10, reward_scale=2.0**10), train_weights()
    )
    torch.testing.assert_close(
        train_weights(observation_scale=2.0**10, reward_scale=2.0**-10), train_weights()
    )


def make_action_spec(script, action_space, **settings):
    return make_spec(script, script.Args(**settings), gym.spaces.Discrete(2), action_space)


@parametrize_scripts([*POLICY_GRADIENTS, sac_continuous])
def test_integer_actions_reach_both_bounds(script):
    spec = make_action_spec(script, toy_envs.ACTION_SPACES["integer"])
    actions = spec.split_actions(np.float32([[-9], [-0.9], [0], [0.9], [9]]))
    assert [action.item() for action in actions] == [0, 0, 4, 8, 8]


@parametrize_scripts(POLICY_GRADIENTS)
def test_unbounded_actions_are_not_rescaled(script):
    spec = make_action_spec(script, toy_envs.ACTION_SPACES["unbounded"])
    assert spec.split_actions(np.float32([[-7]]))[0] == -7


def test_actions_are_members_of_random_spaces():
    rng = np.random.default_rng(0)
    for _ in range(100):
        shape = tuple(rng.integers(1, 3, size=rng.integers(0, 3)))
        low = np.float32(rng.normal(size=shape) * 10.0 ** rng.integers(-3, 4))
        high = np.float32(low + rng.integers(2, size=shape) * rng.uniform(0, 50, shape))
        box = gym.spaces.Box(np.asarray(low), np.asarray(high))
        actions = make_action_spec(reinforce, box).split_actions(rng.normal(0, 2, (5, low.size)))
        assert all(action in box for action in actions)

        grid = gym.spaces.MultiDiscrete(rng.integers(1, 4, 3), start=rng.integers(-9, 9, 3))
        factored_indices = np.array(list(np.ndindex(*grid.nvec)))
        joint_indices = np.arange(grid.nvec.prod())[:, None]
        for is_joint, indices in [(False, factored_indices), (True, joint_indices)]:
            spec = make_action_spec(reinforce, grid, joint_actions=is_joint)
            actions = spec.split_actions(indices)
            assert all(action in grid for action in actions)
            assert np.array_equal(actions, grid.start + factored_indices)


def test_warm_up_and_policy_actions_are_stored_in_the_same_units():
    transitions = []

    def make_env():
        return TransitionRecorder(toy_envs.Counter("huge"), transitions)

    settings = {"num_envs": 1, "eval_episodes": 0, "warmup_repeat": 1}
    run_dir = run_smoke_training(sac_continuous, make_env, **settings)
    batch = sample_saved_replay(sac_continuous, run_dir)
    sent = torch.tensor([transition.action.item() for transition in transitions])
    expected = sent[batch.obs[:, 0].long()] / 250 - 1  # The action space is [0, 500].
    torch.testing.assert_close(batch.action[:, 0], expected)
    assert sent[:40].std() > 50 and sent[40:].std() > 50


@parametrize_scripts(SCRIPTS)
def test_a_reward_that_is_always_zero(script):
    curves = read_curves(run_smoke_training(script, env_kwargs={"reward_scale": 0, "length": 1}))
    assert "losses/entropy" in curves
    assert all(math.isfinite(value) for curve in curves.values() for _, value in curve)


@parametrize_scripts(SCRIPTS)
def test_a_reused_array_does_not_change_earlier_observations(script):
    def make_reusing_env():
        return toy_envs.Cue(acts=get_action_type(script))

    def make_copying_env():
        return gym.wrappers.TransformObservation(make_reusing_env(), np.copy, None)

    expected = get_checkpoint_tensors(run_smoke_training(script, make_copying_env))
    assert_identical(get_checkpoint_tensors(run_smoke_training(script, make_reusing_env)), expected)


@parametrize_scripts(SCRIPTS)
def test_simultaneous_episodes_are_all_logged_and_every_step_is_counted(script):
    transitions = []

    def make_env():
        return TransitionRecorder(toy_envs.Counter(get_action_type(script), 4), transitions)

    curves = read_curves(run_smoke_training(script, make_env, num_envs=3, eval_episodes=0))
    assert [transition.obs.item() for transition in transitions] == [
        step for _ in range(10) for step in range(4) for _ in range(3)
    ]
    for tag in ["charts/episodic_return", "charts/episodic_length"]:
        assert [value for _, value in curves[tag]] == [4] * 30


@parametrize_scripts(SCRIPTS)
def test_the_budget_is_exceeded_by_less_than_num_envs(script):
    transitions, lengths = [], iter([3, 7, 50])

    def make_env():
        env = toy_envs.Counter(get_action_type(script), next(lengths))
        return TransitionRecorder(env, transitions)

    settings = {"num_envs": 3, "eval_episodes": 0, "total_timesteps": 65}
    run_dir = run_smoke_training(script, make_env, **settings)
    assert 65 <= len(transitions) == load_checkpoint(run_dir)["step"] < 68


@parametrize_scripts(SACS)
@pytest.mark.parametrize("truncates", [False, True])
def test_n_step_sums_stop_at_the_end_of_the_episode(script, truncates):
    ending = {"max_episode_steps": 4} if truncates else {"env_kwargs": {"length": 4}}
    run_dir = run_smoke_training(script, env="Counter", n_step=3, gamma=0.5, num_envs=3, **ending)
    batch = sample_saved_replay(script, run_dir)
    next_obs = batch.next_obs[:, 0] * (batch.discount > 0)  # It is unused after termination.
    rows = torch.stack([batch.obs[:, 0], batch.reward, batch.discount, next_obs], dim=1)
    assert rows.unique(dim=0).tolist() == [
        [0, 1.75, 0.125, 3],
        [1, 1.75, 0.125 * truncates, 4 * truncates],
        [2, 1.5, 0.25 * truncates, 4 * truncates],
        [3, 1, 0.5 * truncates, 4 * truncates],
    ]


@parametrize_scripts(SACS)
@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_sac_takes_one_critic_step_per_transition(script, num_envs):
    checkpoint = load_checkpoint(run_smoke_training(script, num_envs=num_envs))
    assert checkpoint["q_optimizer"]["state"][0]["step"] == 120 - 40


@pytest.mark.parametrize(
    ("total_timesteps", "action_dim", "learning_starts", "expected"),
    [
        (8_000, 1, None, 1_000),
        (1e6, 1, None, 1_000),
        (8_000, 2, None, 2_000),
        (1e6, 11, None, 5_000),
        (1e6, 1, 60, 60),
        (1e6, 1, 0, 2),  # An update needs a stored transition.
    ],
)
def test_warm_up_length(total_timesteps, action_dim, learning_starts, expected):
    """Each run reaches its target return, and stops, ten steps after the expected warm-up."""

    def make_env():
        env = toy_envs.Counter(length=5)
        env.action_space = gym.spaces.Box(-1, 1, (action_dim,))
        return env

    settings = {"total_timesteps": total_timesteps, "learning_starts": learning_starts}
    settings |= {"eval_interval": expected + 10, "target_return": 0, "log_interval": 1_000}
    run_dir = run_smoke_training(sac_continuous, make_env, **settings)
    assert load_checkpoint(run_dir)["q_optimizer"]["state"][0]["step"] == 10


@parametrize_scripts(SCRIPTS)
def test_max_episode_steps_truncates_an_endless_episode(script):
    run_dir = run_smoke_training(script, env="Counter", max_episode_steps=7)
    assert load_checkpoint(run_dir, "policy.pt")["score"] == 7


@parametrize_scripts(SCRIPTS)
def test_an_env_fn_keeps_its_own_longer_time_limit(script):
    def make_env():
        return gym.wrappers.TimeLimit(toy_envs.Counter(get_action_type(script)), 1_100)

    assert (
        load_checkpoint(run_smoke_training(script, make_env, eval_episodes=1), "policy.pt")["score"]
        == 1_100
    )


@parametrize_scripts(SCRIPTS)
def test_runs_started_together_get_distinct_sanitized_directories(script, tmp_path):
    settings = {"env_id": "toy_envs:some_lab/Cue-v0", "total_timesteps": 1}
    run_dirs = {run_smoke_training(script, **settings).absolute() for _ in range(2)}
    assert run_dirs == set((tmp_path / "runs").iterdir()) and len(run_dirs) == 2
    prefix = f"toy_envs_some_lab_Cue-v0__{script.ALGORITHM}__1__"
    assert all(run_dir.name.startswith(prefix) for run_dir in run_dirs)
