"""The additions of sac_continuous.py: weighted errors, sparse features and the warm-up."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import sac_continuous
import torch
import toy_envs
from support import TransitionRecorder, make_agent, run_smoke_training


def test_weighted_errors_converge_to_the_mean_of_a_rare_reward():
    """The median reward is 0 in both states, and a Huber loss would stay near it."""
    agent = make_agent(sac_continuous, obs_dim=1)
    optimizer = torch.optim.Adam(agent.critics.parameters(), 3e-3)
    obs, action, zeros = torch.arange(40.0)[:, None] // 20, torch.zeros(40, 2), torch.zeros(40)
    reward = zeros.clone()
    reward[0], reward[20:22] = 10, -1
    batch = sac_continuous.Batch(obs, action, reward, zeros, zeros, obs)
    for _ in range(600):
        optimizer.zero_grad()
        agent.compute_q_loss(batch)[0].backward()
        optimizer.step()
    q, log_scale = agent.compute_q(agent.critics, obs[[0, 20]], action[:2])
    torch.testing.assert_close(q, torch.tensor([[0.5, -0.1]] * 2), atol=0.02, rtol=0)
    mean_absolute_errors = torch.tensor([[0.95, 0.18]] * 2)
    torch.testing.assert_close(log_scale.exp() + 0.01, mean_absolute_errors, atol=0.03, rtol=0)


@pytest.mark.parametrize("sparse_scale", [0.1, 1.0])
def test_a_features_deviation_is_the_fraction_of_steps_in_which_it_is_nonzero(sparse_scale):
    encoder = make_agent(
        sac_continuous, normalize_observations=True, sparse_scale=sparse_scale
    ).policy.encoder
    periods = torch.tensor([1, 4, 16])
    obs = (torch.arange(640)[:, None] % periods == 0) * (1 + 0.1 * torch.rand(640, 3))
    for block in obs.split(64):
        encoder.update(block)
    expected = (1 / periods).clamp(min=sparse_scale)
    torch.testing.assert_close(encoder(obs).std(dim=0), expected, rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("action_dim", "textbook", "expected"),
    [(1, False, 20), (2, False, 5), (6, False, 1), (1, True, 1)],
)
def test_random_actions_repeat_only_in_few_dimensions(action_dim, textbook, expected):
    def make_env():
        space = gym.spaces.Box(-1, 1, (action_dim,))
        env = gym.wrappers.TransformAction(toy_envs.Cue(acts="box"), lambda x: x[:1], space)
        return TransitionRecorder(env, transitions)

    transitions, settings = [], {"num_envs": 1, "eval_episodes": 0, "total_timesteps": 40}
    run_smoke_training(sac_continuous, make_env, textbook=textbook, **settings)
    groups = itertools.groupby(np.array([each.action for each in transitions]).tolist())
    assert [len([*group]) for _, group in groups] == [expected] * (40 // expected)


def test_the_warm_up_finds_a_goal_that_needs_sustained_actions():
    """Independent random actions almost never reach MountainCar's goal."""
    transitions = []
    make_env = lambda: TransitionRecorder(gym.make("MountainCarContinuous-v0"), transitions)  # noqa: E731
    args = sac_continuous.Args(total_timesteps=4_000, learning_starts=4_000, eval_episodes=0)
    sac_continuous.train(args, make_env)
    assert sum(each.terminated for each in transitions) >= 2
