"""Returns, distributions, losses and gradients, against independent references."""

import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from gymnasium import spaces
from support import (
    MONTE_CARLO,
    POLICY_GRADIENTS,
    SACS,
    TransitionRecorder,
    actor_critic,
    baseline,
    load_checkpoint,
    make_agent,
    make_spec,
    parametrize_scripts,
    pg,
    reinforce,
    resume_training,
    run_smoke_training,
    sac_continuous,
    sac_discrete,
)
from torch import distributions, tensor
from torch.testing import assert_close


@pytest.mark.parametrize(
    ("script", "expected"), [(pg, [3, 3, 3]), (reinforce, [3, 4, 4]), (baseline, [3, 4, 4])]
)
def test_monte_carlo_weights(script, expected):
    assert script.compute_weights(np.array([[1.0], [2], [4]]), 0.5)[:, 0].tolist() == expected


def test_returns_match_the_double_sum():
    rng = np.random.default_rng(0)
    for _ in range(50):
        rewards, gamma = rng.normal(size=(rng.integers(1, 30), 3)), rng.uniform()
        sums = [sum(gamma**k * r for k, r in enumerate(rewards[t:])) for t in range(len(rewards))]
        np.testing.assert_allclose(reinforce.compute_returns(rewards, gamma), sums)


class RandomEpisodes(gym.Env):
    """Has random observations and rewards, and ends each episode after `length` steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, action_space, length, terminates):
        self.action_space, self.length, self.terminates = action_space, length, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_step = 0
        return self.np_random.normal(size=3), {}

    def step(self, action):
        self.episode_step += 1
        done = self.episode_step == self.length
        obs, reward = self.np_random.normal(size=3), self.np_random.normal()
        return obs, reward, done and self.terminates, done and not self.terminates, {}


def evaluate_network(parameters, inputs):
    hidden = (inputs @ parameters[0].T + parameters[1]).relu()
    return hidden @ parameters[2].T + parameters[3]


@parametrize_scripts(POLICY_GRADIENTS)
@pytest.mark.parametrize("is_continuous", [False, True], ids=["discrete", "continuous"])
def test_policy_gradient_update_matches_the_equations(script, is_continuous, optimizer_steps):
    """The first update, with three environments that terminate or truncate at different steps."""
    # An unbounded Box passes the policy's sample to the environment unchanged.
    action_space = spaces.Box(-np.inf, np.inf, (2,)) if is_continuous else spaces.Discrete(3)
    endings, episodes = iter([(1, True), (1, False), (4, True)]), []

    def make_env():
        episodes.append([])
        return TransitionRecorder(RandomEpisodes(action_space, *next(endings)), episodes[-1])

    settings = {"textbook": True, "num_envs": 3, "gamma": 0.5, "hidden_size": 8, "eval_episodes": 0}
    script.train(
        script.Args(total_timesteps=6 if script in MONTE_CARLO else 3, **settings), make_env
    )
    steps = optimizer_steps[::-1]  # baseline.py steps V's optimizer first.
    parameters = [each.requires_grad_() for step in steps for each in step.parameters]
    log_std, networks = (parameters[0], parameters[1:]) if is_continuous else (None, parameters)

    loss = 0
    for episode in episodes:
        obs, action, reward, next_obs, terminated, _ = (
            tensor(np.array(column)).float() for column in zip(*episode)
        )
        output = evaluate_network(networks[:4], obs)
        if is_continuous:
            log_prob = distributions.Normal(output, log_std.exp()).log_prob(action).sum(dim=1)
        else:
            log_prob = distributions.Categorical(logits=output).log_prob(action)
        discounts = 0.5 ** torch.arange(len(reward))
        returns = (discounts * reward).flip(0).cumsum(0).flip(0) / discounts
        weights = returns[0] if script is pg else returns
        if script is actor_critic:
            next_value = evaluate_network(networks[4:], next_obs)[:, 0].detach()
            returns = reward + 0.5 * (1 - terminated) * next_value
        if script in [baseline, actor_critic]:
            weights = returns - evaluate_network(networks[4:], obs)[:, 0]
            loss += weights.square().sum() / (3 if script is actor_critic else 1)
        loss -= (weights.detach() * log_prob).sum() / 3

    actual = [gradient for step in steps for gradient in step.gradients]
    assert_close(actual, list(torch.autograd.grad(loss, parameters)))


def sample_reference_action(script, agent, obs):
    """Return actions, their log-probabilities and their weights in an expectation."""
    output = agent.policy.network(obs)
    if script is sac_discrete:
        return None, output.log_softmax(dim=1), output.softmax(dim=1)
    normal = distributions.Normal(output[:, :1], output[:, 1:].exp())
    action = (normal.mean + 0.5 * normal.stddev).tanh()
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    return action, squashed.log_prob(action), 1


@parametrize_scripts(SACS)
@pytest.mark.parametrize("textbook", [False, True])
def test_sac_update_matches_the_equations(script, textbook, optimizer_steps, monkeypatch):
    """The last update of a run, by when the target critics differ from the critics."""
    calls = {}

    def record_calls(name):
        method = getattr(script.Agent, name)

        def call_method(agent, batch):
            calls[name] = copy.deepcopy(agent), batch
            return method(agent, batch)

        monkeypatch.setattr(script.Agent, name, call_method)

    record_calls("compute_q_loss")
    record_calls("compute_policy_loss")
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 0.5))
    settings = {"alpha": 0.5, "target_entropy_scale": 0.25, "normalize_observations": False}
    run_smoke_training(script, textbook=textbook, total_timesteps=60, q_lr=0.01, **settings)
    target_entropy = 0.25 * (math.log(3) if script is sac_discrete else -1)
    combine = torch.mean if script is sac_discrete and not textbook else torch.amin
    action_scale = 1 if textbook else 2  # sqrt(obs_dim / action_dim)

    def compute_q(critics, obs, action):
        if action is None:
            return critics(obs)
        return critics(torch.cat([obs, action_scale * action], dim=1))[:, :, :1]

    agent, batch = calls["compute_q_loss"]
    with torch.no_grad():
        obs, next_obs = batch.obs.float(), batch.next_obs.float()
        action, log_prob, weights = sample_reference_action(script, agent, next_obs)
        next_q = (weights * combine(compute_q(agent.target_critics, next_obs, action), 0)).sum(1)
        entropy = -(weights * log_prob).sum(dim=1) - (0 if textbook else target_entropy)
        bonus = batch.entropy_weight * agent.log_alpha.exp() * entropy
        has_bonus = textbook or script is not sac_discrete
        target = batch.reward + has_bonus * bonus + batch.discount * next_q
    if script is sac_discrete:
        q = agent.critics(obs)[:, torch.arange(len(obs)), batch.action[:, 0].long()]
    else:
        q = compute_q(agent.critics, obs, batch.action)[:, :, 0]
    q_loss = sum(torch.nn.functional.mse_loss(values, target) for values in q)
    if script is not sac_discrete and not textbook:
        inputs = torch.cat([obs, action_scale * batch.action], dim=1)
        scale = agent.critics(inputs)[:, :, 1].exp() + 0.01
        # A Gaussian with variance `scale` fits Q, and a Laplace distribution fits `scale`.
        log_likelihood = distributions.Normal(q, scale.detach().sqrt()).log_prob(target)
        log_likelihood += distributions.Laplace(q.detach(), scale).log_prob(target)
        q_loss = -log_likelihood.mean(dim=1).sum()
    expected = torch.autograd.grad(q_loss, agent.critics.parameters())
    assert_close(optimizer_steps[-2].gradients, list(expected), atol=1e-4, rtol=1e-4)

    agent, batch = calls["compute_policy_loss"]
    obs = batch.obs.float()
    action, log_prob, weights = sample_reference_action(script, agent, obs)
    q = combine(compute_q(agent.critics, obs, action), 0)
    actor_loss = (weights * (agent.log_alpha.exp() * log_prob - q)).sum(dim=1).mean()
    expected = torch.autograd.grad(actor_loss, agent.policy.parameters())
    alpha_gradient = -(weights * log_prob).sum(dim=1).mean() - target_entropy
    assert_close(optimizer_steps[-1].gradients, [*expected, alpha_gradient], atol=1e-4, rtol=1e-4)


@parametrize_scripts(SACS)
def test_no_autotune_keeps_alpha_constant(script):
    run_dir = run_smoke_training(script, alpha=0.5, autotune=False)
    assert load_checkpoint(run_dir)["agent"]["log_alpha"].exp().item() == pytest.approx(0.5)


@parametrize_scripts(POLICY_GRADIENTS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (6, 1, 3), (3, 3, 3), (5, 4, 7)], ids=str)
def test_multi_categorical_matches_torch(script, shape):
    logits = 3 * torch.randn(shape)
    logits[:, :, 1:][torch.rand(shape)[:, :, 1:] < 0.2] = script.MASKED_LOGIT
    logits.requires_grad_()
    actual = script.MultiCategorical(logits)
    expected = distributions.Independent(distributions.Categorical(logits=logits), 1)
    action = expected.sample()
    assert_close(actual.mode, expected.mode)
    assert (actual.sample().shape, actual.sample().dtype) == (action.shape, action.dtype)
    for pair in [
        (actual.log_prob(action), expected.log_prob(action)),
        (actual.entropy(), expected.entropy()),
    ]:
        assert_close(*pair)
        assert_close(*(torch.autograd.grad(x.sum(), logits, retain_graph=True) for x in pair))


def test_multi_categorical_samples_its_heads_independently():
    probs = tensor([[0.1, 0.3, 0.6], [0.75, 0.25, 0.0]])
    logits = probs.log().clamp(min=pg.MASKED_LOGIT)
    first, second = pg.MultiCategorical(logits.expand(50_000, 2, 3)).sample().T
    frequencies = (3 * first + second).bincount(minlength=9).view(3, 3) / 50_000
    assert_close(frequencies, torch.outer(*probs), atol=0.01, rtol=0)
    assert second.max() == 1


@parametrize_scripts(POLICY_GRADIENTS)
@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))], ids=str)
def test_select_action_samples_the_distribution_that_is_trained(script, space):
    args = script.Args(output_gain=4.0, normalize_observations=False)
    policy = script.Policy(make_spec(script, args, spaces.Box(-2, 2, (2,)), space), args)
    obs = tensor([[1.0, -2]]).expand(20_000, 2)
    if isinstance(space, spaces.Discrete):
        probs = policy(obs[:3]).log_prob(torch.arange(3)[:, None]).exp()
        frequencies = policy.select_action(obs)[:, 0].bincount() / 20_000
        assert_close(frequencies, probs, atol=0.015, rtol=0)
    else:
        policy.log_std.data = tensor([-1.0, 0.5])
        samples = policy.select_action(obs)
        assert_close(samples.mean(0), policy(obs).mean[0], atol=0.05, rtol=0)
        assert_close(samples.std(0), policy.log_std.exp(), atol=0.05, rtol=0)
    assert_close(policy.select_action(obs[:1], deterministic=True), policy(obs[:1]).mode)


def make_identity_policy(action_dim):
    """A squashed Gaussian whose input is its mean and its log standard deviation."""
    space = spaces.Box(-1, 1, (action_dim,))
    policy = make_agent(sac_continuous, 2 * action_dim, space).policy
    policy.network = torch.nn.Identity()
    return policy


@pytest.mark.parametrize("action_dim", [1, 2, 7])
def test_squashed_gaussian_matches_torch(action_dim):
    mean, log_std = 0.5 * torch.randn(2, 100, action_dim, dtype=torch.float64)
    actions, log_probs = make_identity_policy(action_dim).sample(torch.cat([mean, log_std], dim=1))
    normal = distributions.Independent(distributions.Normal(mean, log_std.exp()), 1)
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    assert_close(log_probs, squashed.log_prob(actions), atol=1e-5, rtol=0)


def test_squashed_gaussian_is_finite_at_saturation(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    mean = tensor([[-1000.0], [30], [1000]], requires_grad=True)
    actions, log_probs = make_identity_policy(1).sample(torch.cat([mean, torch.zeros(3, 1)], dim=1))
    log_probs.sum().backward()
    assert actions.flatten().tolist() == [-1, 1, 1]
    assert_close(log_probs, 2 * tensor([1000.0, 30, 1000]) - math.log(4 * math.sqrt(2 * math.pi)))
    assert mean.grad.flatten().tolist() == [-2, 2, 2]


def test_continuous_sac_acts_with_the_distribution_that_is_trained():
    policy, obs = make_identity_policy(2), torch.randn(10, 4)
    torch.manual_seed(1)
    expected, _ = policy.sample(obs)
    torch.manual_seed(1)
    assert_close(policy.select_action(obs), expected)
    assert_close(policy.select_action(obs, deterministic=True), obs[:, :2].tanh())


@pytest.mark.parametrize("persistence", [0.0, 0.8])
def test_persistent_noise_repeats_actions_and_still_samples_the_policy(persistence):
    """There is one state, and the policy is constant."""
    probs, transitions = tensor([0.1, 0.3, 0.6]), []

    def make_env():
        return TransitionRecorder(toy_envs.Counter(visible=False), transitions)

    settings = {"num_envs": 50, "eval_episodes": 0, "noise_persistence": persistence}
    settings |= {"policy_frequency": 10**6, "learning_starts": 1, "log_interval": 10**6}
    run_dir = run_smoke_training(sac_discrete, make_env, total_timesteps=50, **settings)
    checkpoint = load_checkpoint(run_dir)
    for state, prefix in [(checkpoint["policy"], ""), (checkpoint["agent"], "policy.")]:
        state[f"{prefix}network.4.weight"].zero_()
        state[f"{prefix}network.4.bias"].copy_(probs.log())
    torch.save(checkpoint, run_dir / "checkpoint.pt")
    transitions.clear()
    resume_training(sac_discrete, run_dir, make_env, total_timesteps=20_050)

    actions = tensor([transition.action for transition in transitions]).view(-1, 50)
    assert_close(actions.flatten().bincount() / actions.numel(), probs, atol=0.03, rtol=0)
    expected = persistence + (1 - persistence) * probs.square().sum().item()
    assert (actions[1:] == actions[:-1]).float().mean().item() == pytest.approx(expected, abs=0.02)


@parametrize_scripts(SACS)
@pytest.mark.parametrize("layer_norm", [False, True])
def test_twin_critics_are_two_separate_networks(script, layer_norm):
    critics = script.TwinQNetwork(4, 3, script.Args(hidden_size=5, layer_norm=layer_norm))
    inputs = torch.randn(6, 4)
    for index in range(2):
        features = inputs
        for layer in [critics.layer1, critics.layer2]:
            features = features @ layer.weight[index] + layer.bias[index]
            features = (torch.layer_norm(features, [5]) if layer_norm else features).relu()
        expected = features @ critics.layer3.weight[index] + critics.layer3.bias[index]
        assert_close(critics(inputs)[index], expected)
    assert not torch.allclose(*critics(inputs))


@parametrize_scripts(SACS)
def test_target_critics_follow_by_polyak_averaging(script):
    settings = {"tau": 0.25, "q_lr": 0.1, "num_envs": 1, "policy_frequency": 1}
    run_dir = run_smoke_training(script, total_timesteps=45, **settings)
    before = load_checkpoint(run_dir)["agent"]
    after = load_checkpoint(resume_training(script, run_dir, total_timesteps=46))["agent"]
    names = [name for name in before if name.startswith("critics.")]
    assert len(names) == 6
    for name in names:
        assert_close(after[f"target_{name}"], 0.75 * before[f"target_{name}"] + 0.25 * after[name])


def test_rounding_error_in_a_constant_feature_stays_small():
    stats = reinforce.RunningStats(1, enabled=True)
    stats.update(torch.full([5, 1], 20.0))
    assert stats(tensor([20.000004])).item() == pytest.approx(0, abs=0.05)


def test_running_statistics_do_not_depend_on_the_batch_size():
    rng = np.random.default_rng(0)
    for _ in range(20):
        units = 10.0 ** rng.integers(-6, 6, size=3)
        data = torch.tensor(rng.normal(2, 1, (200, 3)) * units, dtype=torch.float32)
        stats = reinforce.RunningStats(3, enabled=True)
        for batch in data.split(int(rng.integers(1, 60))):
            stats.update(batch)
        expected = (data - data.mean(0)) / data.std(0, correction=0)
        assert_close(stats(data), expected, atol=1e-4, rtol=0)
        scaled = data * stats.get_reward_scale()
        assert_close(scaled.square().mean(0).sqrt(), torch.full([3], 0.1))
