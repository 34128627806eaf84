"""Outliers do not stay in the running statistics, and rare task rewards keep their effect."""

import actor_critic
import numpy as np
import pg
import pytest
import sac_discrete
from edge_case_envs import GoalBonus, LateReward, Match, ObservationOutlier, RewardOutlier
from edge_case_support import (
    assert_solved,
    make_env_fn,
    parametrize_cases,
    read_values,
    resume_training,
    train_short,
    train_to_convergence,
)
from support import SACS, SCRIPTS, parametrize_scripts

# One script for each way of scaling rewards: by batch, by step, and through replay.
SCALING_SCRIPTS = [pg, actor_critic, sac_discrete]


@parametrize_scripts(SCRIPTS)
def test_observation_outlier_does_not_prevent_learning(script):
    run_dir = train_to_convergence(script, make_env_fn(script, ObservationOutlier))
    assert_solved(script, run_dir, make_env_fn(script)())


@parametrize_scripts(SCALING_SCRIPTS)
@parametrize_cases(
    "env_kwargs",
    {
        "first_observation": {"step": 0},
        "float32_max": {"outlier": float(np.finfo(np.float32).max)},
        "recurring_sentinel": {"outlier": -9999.0, "step": None, "probability": 0.02},
    },
)
def test_observation_outlier_variants(script, env_kwargs):
    run_dir = train_to_convergence(script, make_env_fn(script, ObservationOutlier, **env_kwargs))
    assert_solved(script, run_dir, Match())


@parametrize_scripts(SCRIPTS)
def test_reward_outlier_is_reported_and_does_not_prevent_learning(script, capsys):
    run_dir = train_to_convergence(script, make_env_fn(script, RewardOutlier))
    assert_solved(script, run_dir, make_env_fn(script)())
    assert "clipped" in "".join(capsys.readouterr()).lower()


@parametrize_scripts(SCALING_SCRIPTS)
@parametrize_cases(
    "env_kwargs",
    {
        "positive_terminal": {"outlier": 1e30, "steps": [20]},
        "twice_in_one_episode": {"steps": [17, 18]},
        "three_times": {"steps": [12, 33, 54]},
    },
)
def test_reward_outlier_variants(script, env_kwargs):
    run_dir = train_to_convergence(script, make_env_fn(script, RewardOutlier, **env_kwargs))
    assert_solved(script, run_dir, Match())


@parametrize_scripts(SCALING_SCRIPTS)
def test_reward_outlier_at_the_first_step_after_resuming(script):
    total_timesteps = 500 if script in SACS else 5_000
    train_to_convergence(script, Match, total_timesteps=160, run_dir="run")
    env_fn = make_env_fn(script, RewardOutlier, steps=[1])
    run_dir = resume_training(script, total_timesteps, env_fn, Match)
    assert_solved(script, run_dir, Match())


@parametrize_scripts(SCRIPTS)
def test_logged_return_is_not_clipped(script):
    run_dir = train_short(script, make_env_fn(script, RewardOutlier))
    assert min(read_values(run_dir, "charts/episodic_return")) == pytest.approx(-1e6, abs=5)


@parametrize_scripts(SCRIPTS)
def test_goal_bonus_of_1000_step_costs_keeps_its_effect(script, capsys):
    """Action 1 is better only if its bonus counts for more than 19 step costs."""
    env_fn = make_env_fn(script, GoalBonus)
    # SAC's usual 200 random steps see no bonus in a given state 8% of the time.
    settings = {"learning_starts": 1_000, "total_timesteps": 1_300} if script in SACS else {}
    run_dir = train_to_convergence(script, env_fn, **settings)
    policy, env = script.load_policy(run_dir), env_fn()
    assert [env.get_choice(policy(observation)) for observation in np.eye(2)] == [1, 1]
    assert "clipped" not in "".join(capsys.readouterr()).lower()


@parametrize_scripts(SCALING_SCRIPTS)
def test_first_nonzero_reward_is_not_clipped(script, capsys):
    run_dir = train_to_convergence(script, LateReward)
    assert_solved(script, run_dir, Match())
    assert "clipped" not in "".join(capsys.readouterr()).lower()


@parametrize_scripts(SCALING_SCRIPTS)
def test_rewards_are_not_clipped_without_scale_rewards(script, capsys):
    train_short(script, RewardOutlier, scale_rewards=False)
    assert "clipped" not in "".join(capsys.readouterr()).lower()
