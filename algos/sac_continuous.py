# /// script
# requires-python = ">=3.10"
# dependencies = [
#     "gymnasium>=1.2.0",
#     "numpy>=1.26.4",
#     "tensorboard>=2.18.0",
#     "torch>=2.9.1",
#     "tyro>=1.0.0",
# ]
# ///
"""Soft actor-critic for continuous actions.

Two critics learn, from a replay buffer, the value of each action plus the entropy to come. The
policy climbs the lower of the two, and the temperature alpha holds its entropy at a target.

    y    = r + gamma * (min_i Qtarget_i(s', a') - alpha * log pi(a' | s')),  a' ~ pi(s')
    L_Q  = sum_i (Q_i(s, a) - y)^2
    L_pi = alpha * log pi(a | s) - min_i Q_i(s, a),  a ~ pi(s)

By default, r sums up to n rewards and gamma becomes gamma^n (--n-step), and y's entropy bonus has
the entropy target subtracted (--center-entropy).

Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications", arXiv 1812.05905.

    python sac_continuous.py
    python sac_continuous.py --cuda --env-id HalfCheetah-v5 --total-timesteps 1e5
    python sac_continuous.py --textbook --total-timesteps 2e4
"""

from __future__ import annotations

import copy
import gc
import inspect
import json
import math
import os
import random
import re
import shlex
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Adam
from torch.utils.tensorboard import SummaryWriter

ALGORITHM = "sac_continuous"

# The types of the flags below: an int or a float, with the range that `check` enforces.
Count = Annotated[int, "a whole number, 1 or more", lambda value: value >= 1]
Whole = Annotated[int, "a whole number, 0 or more", lambda value: value >= 0]
Positive = Annotated[float, "more than 0", lambda value: value > 0]
NonNegative = Annotated[float, "0 or more", lambda value: value >= 0]
Fraction = Annotated[float, "between 0 and 1", lambda value: 0 <= value <= 1]


@dataclass(kw_only=True)
class Args:
    """Train soft actor-critic on an environment with continuous actions."""

    env_id: str = "Pendulum-v1"
    """A Gymnasium id. my_module:MyEnv-v0 imports my_module first."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """A JSON object of arguments for gym.make."""
    max_episode_steps: Whole = 0
    """Cut episodes at this length. 0: the environment's time limit, or 1,000 if it has none."""
    seed: Whole = 1
    """The same seed, flags and machine give the same run on the CPU."""
    total_timesteps: Count = 8_000
    """Training steps, summed over all environments."""
    num_envs: Count = 1
    """Environments stepped side by side."""
    cuda: bool = False
    """Train on the GPU, if there is one."""
    cuda_graphs: bool = False
    """With --cuda, replay each update as one CUDA graph. Not yet tried on a GPU."""
    threads: Count = 1
    """Torch's CPU threads."""
    fast_matmul: bool = True
    """Faster CPU matrix products in updates. Intel CPUs with AMX compute them in bfloat16."""
    run_dir: str | Path | None = None
    """Where to write the run. By default, a new folder under runs/."""
    log_interval: Count = 100
    """Steps between logged losses."""
    eval_interval: Whole = 1_000
    """Steps between evaluations of the greedy policy. 0: only at the end."""
    eval_episodes: Count = 10
    """Episodes in an evaluation."""
    target_return: float | None = None
    """Stop once an evaluation reaches this return."""
    resume: str | Path | None = None
    """Continue the run in this folder, with its settings. Flags that you give still win."""
    play: str | Path | None = None
    """Train nothing: evaluate the policy saved in this folder."""
    capture_video: bool = False
    """Record an episode of the best policy into the run's folder."""

    textbook: bool = False
    """Start from the plain algorithm, with every addition off. Flags that you give still win."""
    gamma: Fraction = 0.99
    """The discount factor."""
    hidden_size: Count = 256
    """Units in each of the two hidden layers."""
    policy_lr: Positive = 1e-3
    """The policy's learning rate."""
    q_lr: Positive = 1e-3
    """The critics' learning rate."""
    alpha_lr: Positive = 1e-3
    """The temperature's learning rate."""
    batch_size: Count = 128
    """Transitions in each gradient step."""
    buffer_size: Count = 1_000_000
    """How many of the latest transitions are kept for replay."""
    recency: Positive = 1.0
    """Above 1, replay favours recent steps: at 3, half of a batch is from the newest eighth."""
    tau: Fraction = 0.02
    """How far the target critics move towards the critics at each step."""
    learning_starts: Whole | None = None
    """Steps of random actions before the first update. None: 5% of the run, from 500 to 5,000."""
    alpha: NonNegative = 0.01
    """The temperature, which weighs entropy against reward; its first value if it is tuned."""
    autotune: bool = True
    """Tune the temperature to hold the entropy at its target."""
    target_entropy_scale: NonNegative = 0.5
    """The entropy target is this times minus the number of action dimensions."""
    center_entropy: bool = True
    """With --autotune, subtract the target from the entropy bonus, so that it averages zero."""
    policy_frequency: Count = 2
    """Critic steps for each policy step. The critics are the slower learners."""
    n_step: Count = 3
    """Rewards summed before a target bootstraps. More carries rewards back faster, with bias."""
    n_step_patience: Whole = 5_000
    """Use one-step targets while no episode has terminated for this many steps. A run of over
    10,000 steps also uses them until its first termination. 0: off."""
    balance_inputs: bool = True
    """Enlarge the critics' action inputs, so that a long observation does not drown them."""
    layer_norm: bool = True
    """Normalise the critics' hidden layers, which keeps them steady at high learning rates."""
    normalize_observations: bool = True
    """Standardise observations, so that their units do not matter."""
    scale_rewards: bool = True
    """Divide rewards by their typical size, so that their units do not matter."""

    # Plumbing: settings that are given by name win over --textbook, --resume and --play.
    def __new__(cls, **given: Any) -> Args:
        args = super().__new__(cls)
        vars(args)["given"] = set(given)
        return args

    def __post_init__(self) -> None:
        inherit_settings(self)


TEXTBOOK: dict[str, Any] = {
    "hidden_size": 256,
    "policy_lr": 3e-4,
    "q_lr": 3e-4,
    "alpha_lr": 3e-4,
    "batch_size": 256,
    "recency": 1.0,
    "tau": 0.005,
    "learning_starts": 500,
    "alpha": 1.0,
    "target_entropy_scale": 1.0,
    "center_entropy": False,
    "policy_frequency": 1,
    "n_step": 1,
    "balance_inputs": False,
    "layer_norm": False,
    "normalize_observations": False,
    "scale_rewards": False,
}

# Plumbing: --resume cannot change these, nor the settings that Run.restore adds to them.
BUILT_IN = ["gamma", "n_step", "balance_inputs", "layer_norm", "alpha", "autotune", "scale_rewards"]


class Policy(nn.Module):
    """A Gaussian squashed by tanh. Actions are in [-1, 1] until they reach the environment."""

    def __init__(self, observation_size: int, actions: Actions, args: Args) -> None:
        super().__init__()
        self.normalizer = Normalizer(observation_size, args.normalize_observations)
        self.network = nn.Sequential(
            nn.Linear(observation_size, args.hidden_size),
            nn.ReLU(inplace=True),
            nn.Linear(args.hidden_size, args.hidden_size),
            nn.ReLU(inplace=True),
            nn.Linear(args.hidden_size, 2 * actions.size),
        )

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The Gaussian's mean and log standard deviation. States are normalised observations."""
        mean, log_std = self.network(states).chunk(2, dim=-1)
        return mean, log_std.clamp(-20, 2)

    def sample(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Actions [batch, action] that carry gradients, and their log-probabilities [batch]."""
        mean, log_std = self(states)
        return squashed_gaussian(mean, log_std, torch.randn_like(mean))

    def choose(self, observations: Tensor, greedy: bool) -> Tensor:
        mean, log_std = self(self.normalizer(observations))
        return torch.tanh(mean if greedy else mean + log_std.exp() * torch.randn_like(mean))


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(mean + std * noise), and its log-density."""
    raw = mean + log_std.exp() * noise
    log_density = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    # This is log(1 - tanh(raw)^2), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))
    return raw.tanh(), (log_density - log_slope).sum(dim=-1)


class Critics(nn.Module):
    """Two independent networks, stacked so that one batched product runs a layer of both."""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.layer_norm = args.layer_norm
        hidden = args.hidden_size
        self.weight1, self.bias1 = pair(inputs, inputs, hidden), pair(inputs, 1, hidden)
        self.weight2, self.bias2 = pair(hidden, hidden, hidden), pair(hidden, 1, hidden)
        # Transposed, which is several times faster when there are few outputs.
        self.weight3, self.bias3 = pair(hidden, outputs, hidden), pair(hidden, 1, outputs)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Both critics' values, [2, batch, outputs]."""
        features = torch.cat(inputs, dim=-1).expand(2, -1, -1)
        for weight, bias in [(self.weight1, self.bias1), (self.weight2, self.bias2)]:
            features = torch.baddbmm(bias, features, weight)  # features @ weight + bias, for both
            if self.layer_norm:
                features = F.layer_norm(features, features.shape[-1:])
            features = features.relu_()
        return torch.baddbmm(self.bias3, features, self.weight3.mT)


def pair(fan_in: int, rows: int, columns: int) -> nn.Parameter:
    """A matrix for each critic, drawn as nn.Linear would draw it."""
    return nn.Parameter(torch.empty(2, rows, columns).uniform_(-1, 1) / math.sqrt(fan_in))


def soft_value(values: Tensor, log_probs: Tensor, alpha: Tensor) -> Tensor:
    """[batch]: the lower of a sampled action's values [2, batch, 1], plus its entropy bonus."""
    return values.squeeze(-1).amin(dim=0) - alpha * log_probs


def critic_loss(values: Tensor, targets: Tensor) -> Tensor:
    """Each critic's mean squared error, [2], from values [2, batch, 1] and targets [batch]."""
    return (values.squeeze(-1) - targets).square().mean(dim=1)


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """Descending this raises alpha while the entropy is under its target, and lowers it above."""
    return log_alpha * (entropy.detach() - target_entropy)


class Agent(nn.Module):
    """The policy, two critics, their slow target copies and the temperature, with their updates."""

    def __init__(self, observation_size: int, actions: Actions, args: Args) -> None:
        super().__init__()
        if args.autotune and args.alpha == 0:
            raise Refused("--alpha 0 cannot be tuned; add --no-autotune, or start above 0")
        self.args = args
        self.policy = Policy(observation_size, actions, args)
        self.critics = Critics(observation_size + actions.size, 1, args)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        # The critics see actions times this gain, so that they weigh about as much as the state.
        self.gain = math.sqrt(observation_size / actions.size) if args.balance_inputs else 1.0
        self.log_alpha = nn.Parameter(torch.tensor(args.alpha).log())
        self.target_entropy = -args.target_entropy_scale * actions.size
        # With --center-entropy, the bonus in a target is alpha * (entropy - target entropy).
        self.unpaid_entropy = self.target_entropy if args.center_entropy and args.autotune else 0
        self.reward_sizes = Normalizer(1, args.scale_rewards)  # to divide rewards by

    def update_critics(self, batch: Batch, optimizer: Adam) -> dict[str, Tensor]:
        with torch.no_grad():
            next_states = self.policy.normalizer(batch.next_observations)
            next_actions, log_probs = self.policy.sample(next_states)
            next_values = self.target_critics(next_states, self.gain * next_actions)
            alpha = self.log_alpha.exp()
            future = soft_value(next_values, log_probs, alpha) - alpha * self.unpaid_entropy
            targets = self.reward_sizes.shrink(batch.rewards) + batch.discounts * future

        values = self.critics(self.policy.normalizer(batch.observations), self.gain * batch.actions)
        losses = critic_loss(values, targets)
        descend(optimizer, losses.sum())

        with torch.no_grad():  # Polyak averaging
            for target, source in zip(self.target_critics.parameters(), self.critics.parameters()):
                target.lerp_(source, self.args.tau)
            return critic_metrics(values, losses)

    def update_policy(self, batch: Batch, optimizer: Adam) -> dict[str, Tensor]:
        states = self.policy.normalizer(batch.observations)
        actions, log_probs = self.policy.sample(states)
        alpha, entropy = self.log_alpha.detach().exp(), -log_probs.mean()
        values = self.critics(states, self.gain * actions)
        actor_loss = -soft_value(values, log_probs, alpha).mean()
        alpha_loss = torch.zeros_like(alpha)
        if self.args.autotune:
            alpha_loss = temperature_loss(self.log_alpha, entropy, self.target_entropy)
        descend(optimizer, actor_loss + alpha_loss)  # they share no weights, so one pass does both
        return dict(actor_loss=actor_loss, alpha_loss=alpha_loss, alpha=alpha, entropy=entropy)


def train(args: Args, env_fn: Callable[[], gym.Env] | None = None) -> Path:
    """Train on `args.env_id`, or on the environments that `env_fn` makes. Returns the folder."""
    with Run(args, env_fn) as run:  # plumbing: it makes run.envs, and counts run.step
        agent = Agent(run.observation_size, run.actions, args).to(run.device)
        replay = ReplayBuffer(args, run.observation_size, run.actions.size, run.device)
        graphed = args.cuda_graphs and run.device.type == "cuda"
        policy_groups = [
            {"params": agent.policy.parameters(), "lr": args.policy_lr},
            {"params": agent.log_alpha, "lr": args.alpha_lr},
        ]
        policy_optimizer = Adam(policy_groups, fused=True, capturable=graphed)
        q_optimizer = Adam(agent.critics.parameters(), args.q_lr, fused=True, capturable=graphed)

        def update() -> dict[str, Tensor]:
            """A few critic steps, then a policy step. Nothing is read back from the device."""
            for _ in range(args.policy_frequency):
                batch = replay.sample()
                metrics = agent.update_critics(batch, q_optimizer)
            metrics |= agent.update_policy(batch, policy_optimizer)
            return {name: value.detach() for name, value in metrics.items()}

        learn = speed_up(update, args, graphed)  # the same function, faster
        # A long run can afford a wider look around before it settles on a way to move.
        usual = min(max(500, args.total_timesteps // 20), 5_000)
        warm_up = usual if args.learning_starts is None else args.learning_starts
        optimizers = {"policy_optimizer": policy_optimizer, "q_optimizer": q_optimizer}
        # What is named here goes into the checkpoints, and comes back on --resume.
        with run.recording(agent.policy, agent=agent, replay=replay, **optimizers):
            while run.continues():  # it also evaluates, saves, and logs run.losses
                if run.step < warm_up:
                    actions = np.random.uniform(-1, 1, (args.num_envs, run.actions.size))
                else:
                    actions = act(agent.policy, [env.observation for env in run.envs])

                # learn() takes policy_frequency critic steps, so it runs once in that many steps.
                # It comes before run.advance, so that a GPU works while the CPU simulates.
                for step in range(max(run.step, warm_up), run.step + args.num_envs):
                    if step % args.policy_frequency == 0 and replay.added:
                        run.losses = learn()

                transitions = run.advance(run.envs, actions)
                observations = to_tensor([step.observation for step in transitions], run.device)
                rewards = to_tensor([[step.reward] for step in transitions], run.device)
                agent.policy.normalizer.update(observations)
                agent.reward_sizes.update(rewards)
                replay.add(transitions)
    return run.dir


class Batch(NamedTuple):
    observations: Tensor  # [batch, observation]
    actions: Tensor  # [batch, action]
    rewards: Tensor  # [batch], the discounted sum of up to n_step rewards
    discounts: Tensor  # [batch], the weight of the value that follows them; 0 after termination
    next_observations: Tensor  # [batch, observation]


class ReplayBuffer:
    """The latest transitions, one to a row of a preallocated ring on the training device."""

    def __init__(self, args: Args, observations: int, actions: int, device: torch.device) -> None:
        self.args = args
        self.widths = [observations, actions, 1, 1, observations]
        capacity = min(args.buffer_size, args.total_timesteps)
        with refusing("--buffer-size is too large for the memory; lower it", RuntimeError):
            self.rows = torch.empty(capacity, sum(self.widths), device=device)
        self.added = 0
        # n-step rows are biased, and they stay. So a long run starts with its patience used up.
        self.since_termination = args.n_step_patience if args.total_timesteps > 10_000 else 0
        self.count = torch.tensor(0, device=device)  # self.added as a tensor, for --cuda-graphs
        self.waiting: list[list[Transition]] = [[] for _ in range(args.num_envs)]

    def add(self, transitions: list[Transition]) -> None:
        """Queue each environment's step. It is stored once n_step rewards, or the end, follow."""
        gamma, patience = self.args.gamma, self.args.n_step_patience or math.inf
        for waiting, last in zip(self.waiting, transitions):
            waiting.append(last)
            self.since_termination = 0 if last.terminated else self.since_termination + 1
            n_step = self.args.n_step if self.since_termination <= patience else 1
            while len(waiting) >= (1 if last.ended else n_step):
                reward = sum(gamma**delay * t.reward for delay, t in enumerate(waiting))
                # Only termination stops the bootstrap: a state at a time limit still has a value.
                discount = 0.0 if last.terminated else gamma ** len(waiting)
                first = waiting.pop(0)
                parts = first.observation, first.action, reward, discount, last.next_observation
                row = torch.from_numpy(np.hstack(parts, dtype=np.float32))
                self.rows[self.added % len(self.rows)].copy_(row, non_blocking=True)
                self.added += 1
        self.count.fill_(self.added)

    def sample(self) -> Batch:
        uniform = torch.rand(self.args.batch_size, dtype=torch.float64, device=self.rows.device)
        ages = (uniform**self.args.recency * self.count.clamp(max=len(self.rows))).long()
        rows = self.rows.index_select(0, (self.count - 1 - ages) % len(self.rows))
        observations, actions, rewards, discounts, following = rows.split(self.widths, dim=1)
        return Batch(observations, actions, rewards[:, 0], discounts[:, 0], following)

    def state_dict(self) -> dict[str, Any]:
        # torch.save writes the whole storage behind a slice. NumPy's view has only the used rows.
        rows = torch.from_numpy(self.rows[: self.added].cpu().numpy())
        oldest = self.added % len(self.rows)
        return {"rows": rows, "oldest": oldest, "since_termination": self.since_termination}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Refill the ring, oldest row first. It may be larger or smaller than it was."""
        rows = state["rows"].roll(-state["oldest"], dims=0)[-len(self.rows) :]
        self.added, self.since_termination = len(rows), state["since_termination"]
        self.rows[: self.added] = rows
        self.count.fill_(self.added)


def descend(optimizer: Adam, loss: Tensor) -> None:
    """zero_grad, backward and step, with gradients for this optimiser's parameters only."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        parameter.grad = None
    torch.autograd.backward(loss, inputs=parameters)
    optimizer.step()


def to_tensor(values: ArrayLike, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.float32)).to(device, non_blocking=True)


@torch.inference_mode()
def act(policy: Policy, observations: list, greedy: bool = False, **options: Any) -> np.ndarray:
    """An action for each observation, from one forward pass that builds no autograd graph."""
    inputs = to_tensor(observations, policy.normalizer.mean.device)
    return policy.choose(inputs, greedy, **options).cpu().numpy()


class Normalizer(nn.Module):
    """Standardises each feature by the mean and variance of all that it has been shown."""

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__()
        self.enabled, self.count = enabled, nn.Buffer(torch.tensor(0))
        # Until the first update, the scale is 0, and so is every output.
        self.mean, self.variance, self.scale = (nn.Buffer(torch.zeros(size)) for _ in range(3))

    def update(self, batch: Tensor) -> None:
        """Merge in a batch. a.lerp_(b, share) moves a that share of the way to b."""
        if self.enabled:
            share = len(batch) / self.count.add_(len(batch))
            variance, mean = torch.var_mean(batch, dim=0, correction=0)
            self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
            self.mean.lerp_(mean, share)
            # 1 / std. The small terms keep a constant feature's rounding noise from being blown up.
            torch.rsqrt(self.variance + 1e-10 * self.mean.square() + 1e-30, out=self.scale)

    def forward(self, inputs: Tensor) -> Tensor:
        return ((inputs - self.mean) * self.scale).clamp(-10, 10) if self.enabled else inputs

    def shrink(self, inputs: Tensor) -> Tensor:
        """For rewards, where a shift would change the task: to a root mean square of 0.1."""
        size = (self.variance + self.mean.square() + 1e-30).sqrt()
        return 0.1 * inputs / size if self.enabled else inputs


class Transition(NamedTuple):
    observation: np.ndarray
    action: np.ndarray
    reward: float
    next_observation: np.ndarray  # at an episode's end, its true last observation
    terminated: bool
    ended: bool  # terminated, or cut by a time limit


# The algorithm ends here. The rest is plumbing, which the ladder's scripts share: you can skip it.

# SAC's metrics and speed-ups


def critic_metrics(values: Tensor, losses: Tensor) -> dict[str, Tensor]:
    means = values.mean(dim=(1, 2))
    metrics = dict(qf1_values=means[0], qf2_values=means[1], qf1_loss=losses[0], qf2_loss=losses[1])
    return metrics | {"qf_loss": losses.mean()}


def speed_up(update: Callable[[], dict[str, Tensor]], args: Args, graphed: bool) -> Callable:
    """The same update, launched as one graph on a GPU, or with faster products on a CPU."""
    if graphed:
        return CudaGraph(update)
    # "bf16" hands products to oneDNN. On AMD's CPUs it stays in float32, at twice MKL's speed.
    precision = "bf16" if args.fast_matmul else "ieee"
    onednn = torch.backends.mkldnn.flags(enabled=True, allow_tf32=None, fp32_precision=precision)
    return onednn(update)


class CudaGraph:
    """Records an update's GPU kernels once, then launches them all with a single call."""

    def __init__(self, update: Callable[[], dict[str, Tensor]]) -> None:
        self.update, self.calls = update, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self) -> dict[str, Tensor]:
        self.calls += 1
        if self.calls <= 3:
            # Recording needs a warm-up on a side stream. These are real updates, not extra ones.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.metrics = self.update()
            torch.cuda.current_stream().wait_stream(self.stream)
            return self.metrics
        if self.calls == 4:
            with torch.cuda.graph(self.graph, stream=self.stream):  # records, and runs nothing
                self.metrics = self.update()
        self.graph.replay()
        return self.metrics


# Environments


def read_actions(space: gym.Space) -> Actions:
    if not isinstance(space, spaces.Box):
        raise Refused(f"--env-id: actions must be a Box, not {space}; try sac_discrete.py")
    actions = BoxActions(space)
    if not actions.bounded.all():
        raise Refused("--env-id: SAC needs bounded actions; bound the Box, or try baseline.py")
    return actions


class BoxActions:
    """Turns the policy's vector, with the bounds at -1 and 1, into the environment's action."""

    def __init__(self, space: spaces.Box) -> None:
        self.space, self.size = space, space.low.size
        self.low, self.high = space.low.astype(float), space.high.astype(float)
        self.bounded = np.maximum(-self.low, self.high) < 1e30  # float32's maximum means no bound
        low, high = np.where(self.bounded, self.low, -1), np.where(self.bounded, self.high, 1)
        self.middle, self.radius = (high + low) / 2, (high - low) / 2

    def decode(self, action: np.ndarray) -> Any:
        scaled = self.middle + self.radius * action.reshape(self.low.shape)
        clipped = np.minimum(np.maximum(scaled, self.low), self.high)
        whole = self.space.low.dtype.kind != "f"
        return np.asarray(clipped.round() if whole else clipped, dtype=self.space.dtype)


Actions = BoxActions


class Env:
    """An environment as the networks see it: flat observations out, the policy's actions in."""

    def __init__(self, env: gym.Env) -> None:
        self.env, self.space = env, env.observation_space
        self.actions = read_actions(env.action_space)

    def reset(self, seed: int | None = None) -> None:
        self.observation = flatten(self.space, self.env.reset(seed=seed)[0])
        self.episode_return, self.episode_length = 0.0, 0

    def step(self, action: np.ndarray) -> Transition:
        observation, reward, terminated, truncated, _ = self.env.step(self.actions.decode(action))
        before, self.observation = self.observation, flatten(self.space, observation)
        if not math.isfinite(reward := np.asarray(reward, dtype=float).item()):
            raise FloatingPointError(f"the environment's reward is {reward}")
        self.episode_return += reward
        self.episode_length += 1
        ended = bool(terminated or truncated)
        return Transition(before, action, reward, self.observation, bool(terminated), ended)


def flatten(space: gym.Space, observation: Any) -> np.ndarray:
    """A float32 vector. It is always a copy, since some environments reuse one array."""
    if not isinstance(space, spaces.Box):
        check_indices(space, observation)
    flat = np.asarray(spaces.flatten(space, observation), dtype=np.float32)
    if not np.isfinite(flat).all():
        raise FloatingPointError("the environment's observation holds NaN or infinity")
    return flat


def check_indices(space: gym.Space, value: Any) -> None:
    """Gymnasium's one-hot vectors would turn an index out of range into some other state."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        size = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if np.count_nonzero((value < space.start) | (value - space.start >= size)):
            raise Refused(f"the observation {value} is outside {space}; mend observation_space")
    elif isinstance(space, spaces.Tuple):
        for part, item in zip(space, value):
            check_indices(part, item)
    elif isinstance(space, spaces.Dict):
        for key, part in space.items():
            check_indices(part, value[key])


def make_env(args: Args, env_fn: Callable[[], gym.Env] | None, **extra: Any) -> gym.Env:
    limit = args.max_episode_steps or None
    if env_fn:
        if not callable(env_fn):
            raise Refused("env_fn must be a function that makes environments, like lambda: MyEnv()")
        env = env_fn()
    elif args.env_id == "env_fn":
        raise Refused("--env-id: this run had an env_fn; from Python, pass it to train or play")
    else:
        sys.path += [] if "" in sys.path else [""]  # my_module may be in the working directory
        options: dict[str, Any] = {"max_episode_steps": limit, "disable_env_checker": True}
        errors = gym.error.Error, ImportError, TypeError, ValueError
        with refusing(f"check --env-id {args.env_id} and --env-kwargs", *errors):
            env = gym.make(args.env_id, **options | args.env_kwargs | extra)
    if not isinstance(env, gym.Env):
        raise Refused("env_fn must return a gymnasium.Env; port it if it is for the old gym")
    own = env.has_wrapper_attr("_max_episode_steps") and env.get_wrapper_attr("_max_episode_steps")
    if own and limit and own < limit:
        raise Refused(f"--max-episode-steps cannot lift the environment's own TimeLimit of {own}")
    if not own or (limit and limit < own):
        env = gym.wrappers.TimeLimit(env, limit or 1000)  # or an episode might never end
    return env


def try_out(env: Env) -> None:
    """Catch the usual faults of a home-made environment before training starts."""
    core = env.env.unwrapped
    core.action_space.seed(0)
    first = core.reset(seed=0) if inspect.signature(core.reset).parameters else None
    if not isinstance(first, tuple) or len(core.step(core.action_space.sample())) != 5:
        raise Refused("--env-id has the old gym API; reset(seed) must return 2 values, and step 5")
    env.reset(seed=0)
    if len(env.observation) != spaces.flatdim(env.space):
        raise Refused(f"--env-id: observations do not fit {env.space}; mend observation_space")


def make_seeds(count: int, *key: int) -> list[int]:
    """Seeds that are unrelated to those of any other key."""
    return np.random.default_rng(key).integers(2**31, size=count).tolist()


def evaluate(policy: Policy, env: Env, episodes: int, seed: int) -> float:
    """The greedy policy's mean return. A seed always gives the same starting states."""
    total, states = 0.0, (random.getstate(), np.random.get_state())
    for episode_seed in make_seeds(episodes, seed):
        env.reset(episode_seed)
        while not env.step(act(policy, [env.observation], greedy=True)[0]).ended:
            pass
        total += env.episode_return
    random.setstate(states[0])  # some environments draw from, or even seed, the global generators
    np.random.set_state(states[1])
    return total / episodes


# A run: its logs, evaluations and checkpoints

FORMAT = 1  # of policy.pt and checkpoint.pt
SAVE_SECONDS = 30


class Run(ExitStack):
    """All that surrounds the learning. Leaving its `with` block closes what it opened."""

    def __init__(self, args: Args, env_fn: Callable[[], gym.Env] | None) -> None:
        super().__init__()
        check(args)
        if args.play:
            raise Refused("--play trains nothing; call play(args), not train(args)")
        self.args = replace(args, env_id="env_fn") if env_fn else args
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        if args.cuda and self.device.type == "cpu":
            print("--cuda: no GPU was found, so this run is on the CPU", file=sys.stderr)
        torch.set_num_threads(args.threads)

        self.step: int = read(args.resume, "checkpoint.pt")["step"] if args.resume else 0
        # The step is in the key, so that a resumed run does not replay its first episodes.
        seed, *self.env_seeds = make_seeds(1 + args.num_envs, args.seed, self.step, 1)
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        made = [self.enter_context(make_env(args, env_fn)) for _ in range(1 + args.num_envs)]
        if made[0].unwrapped is made[1].unwrapped:
            raise Refused("env_fn must make a new environment at each call, like lambda: MyEnv()")
        with refusing("--env-id breaks Gymnasium's API", TypeError, LookupError, AttributeError):
            self.eval_env, *self.envs = map(Env, made)
            self.actions, self.spaces = self.eval_env.actions, describe_env(self.eval_env)
            try_out(self.eval_env)
        self.camera = make_camera(args, env_fn)
        self.observation_size = spaces.flatdim(self.eval_env.space)
        self.losses: dict[str, Tensor] = {}
        self.recent_returns: deque[float] = deque(maxlen=20)

    @contextmanager
    def recording(self, policy: Policy, **parts: Any) -> Iterator[None]:
        """Goes around the training loop. Restores `parts`, and saves them however it ends."""
        self.policy, self.parts = policy, parts | {"policy": policy}
        if self.args.resume:
            self.restore(read(self.args.resume, "checkpoint.pt"))
        self.open_folder()
        limit = self.eval_env.env.get_wrapper_attr("_max_episode_steps")
        print(f"Training in {self.dir}, with --max-episode-steps {limit}", flush=True)
        self.started = self.printed_at = time.monotonic()
        self.first_step = self.last_step = self.step
        self.evaluated_at, self.reached_target = -1, False
        try:
            for env, seed in zip(self.envs, self.env_seeds):
                env.reset(seed)
            yield
            self.log()
            self.evaluate()
            self.save()
        except BaseException as error:
            if isinstance(error, FloatingPointError):
                error.args = (f"at step {self.step:,}, {error}",)
            with suppress(FloatingPointError):  # diverged weights never replace good ones
                self.save()
            print(f"To continue: {self.command('resume')}", file=sys.stderr)
            raise
        if self.reached_target:
            print(f"Reached --target-return {self.args.target_return:g}")
        elif self.step > self.first_step and not self.losses:
            print("Too few steps for one update; raise --total-timesteps")
        self.print_progress()
        record(self.camera, self.dir, self.args.seed)
        print(f"Best evaluation: {self.best:.6g}\nRun folder: {self.dir}")
        print(f"To play it: {self.command('play')}", flush=True)

    def command(self, option: str) -> str:
        if self.args.env_id == "env_fn":
            function = "play" if option == "play" else "train"
            return f"{function}(Args({option}={str(self.dir)!r}), env_fn)"
        script = ["-m", f"{__package__}.{ALGORITHM}"] if __package__ else [__file__]
        return shlex.join(["python", *script, flag(option), str(self.dir)])

    def restore(self, saved: dict[str, Any]) -> None:
        for name in ["env_id", "env_kwargs", "hidden_size", "normalize_observations", *BUILT_IN]:
            if storable(self.args)[name] != saved["args"][name]:
                raise Refused(f"{flag(name)} cannot change with --resume; drop it, or start anew")
        if saved["spaces"] != self.spaces:
            raise Refused("--resume: the environment's spaces have changed; start a new run")
        if self.args.total_timesteps < min(self.step, saved["args"]["total_timesteps"]):
            raise Refused(f"--total-timesteps counts the {self.step:,} steps done too; raise it")
        for name, part in self.parts.items():
            if isinstance(part, Adam):  # its moments come back; today's rates and device stay
                saved[name] = part.state_dict() | {"state": copy.deepcopy(saved[name]["state"])}
            part.load_state_dict(saved[name])

    def open_folder(self) -> None:
        args, stamp = self.args, f"{datetime.now():%Y%m%d-%H%M%S-%f}"
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{ALGORITHM}__{args.seed}__{stamp}")
        self.dir = Path(args.resume or args.run_dir or f"runs/{name}").expanduser()
        with refusing(f"{'--resume' if args.resume else '--run-dir'} must be writable", OSError):
            has_policy = (self.dir / "policy.pt").exists()
            if not args.resume and (has_policy or (self.dir / "checkpoint.pt").exists()):
                raise Refused(f"--run-dir {self.dir} holds a run; choose another, or use --resume")
            self.best = self.saved_score() if has_policy else -math.inf
            self.dir.mkdir(parents=True, exist_ok=True)
            self.save()
        purge_step = self.step + 1 if self.step else 0  # hides what a killed run logged past here
        writer = SummaryWriter(str(self.dir), purge_step=purge_step, max_queue=1000, flush_secs=2)
        self.writer = self.enter_context(writer)

    def saved_score(self) -> float:
        """The best score so far. If the way of scoring has changed, it is measured again."""
        saved, args = read(self.dir, "policy.pt"), self.args
        scoring = ["max_episode_steps", "eval_episodes", "seed"]
        if all(saved["args"][name] == getattr(args, name) for name in scoring):
            return saved["score"]
        return evaluate(restore_policy(self.dir)[0], self.eval_env, args.eval_episodes, args.seed)

    def advance(self, envs: list[Env], actions: np.ndarray) -> list[Transition]:
        """Step each environment once. One whose episode ends is logged and reset."""
        if not np.isfinite(actions).all():
            raise FloatingPointError("the policy's action is NaN; try lower learning rates")
        transitions = []
        for env, action in zip(envs, actions):
            self.step += 1
            transitions.append(env.step(action))
            if transitions[-1].ended:
                self.recent_returns.append(env.episode_return)
                self.writer.add_scalar("charts/episodic_return", env.episode_return, self.step)
                self.writer.add_scalar("charts/episodic_length", env.episode_length, self.step)
                env.reset()
        return transitions

    def continues(self) -> bool:
        """Log, evaluate and save when each is due, and say whether training goes on."""
        args, before, self.last_step = self.args, self.last_step, self.step
        if self.step >= args.total_timesteps:
            return False
        if self.step // args.log_interval > before // args.log_interval:
            self.log()
        if args.eval_interval and self.step // args.eval_interval > before // args.eval_interval:
            self.evaluate()
        if time.monotonic() > self.printed_at + 3:
            self.print_progress()
        if time.monotonic() > self.next_save:
            self.save()
        return not self.reached_target

    def speed(self) -> float:
        return (self.step - self.first_step) / (time.monotonic() - self.started + 1e-9)

    def log(self) -> None:
        self.check_finite()
        for name, loss in self.losses.items():
            self.writer.add_scalar(f"losses/{name}", loss.item(), self.step)
        self.writer.add_scalar("charts/SPS", self.speed(), self.step)

    def print_progress(self) -> None:
        self.printed_at, total = time.monotonic(), max(self.args.total_timesteps, self.step)
        recent = f"{np.mean(self.recent_returns):.4g}" if self.recent_returns else "-"
        left = timedelta(seconds=round((total - self.step) / max(self.speed(), 0.01)))
        done = f"{self.step / total:4.0%} | step {self.step:,}"
        print(f"{done} | return {recent} | {self.speed():,.0f} steps/s | {left} left", flush=True)

    def evaluate(self) -> None:
        if self.evaluated_at == self.step:
            return
        self.check_finite()
        args, policy = self.args, copy.deepcopy(self.policy).cpu()
        score = evaluate(policy, self.eval_env, args.eval_episodes, args.seed)
        self.writer.add_scalar("eval/episodic_return", score, self.step)
        if score >= self.best:  # of two equals, the later has trained for longer
            self.write("policy.pt", policy=policy.state_dict(), score=score)
            self.best = score
        self.evaluated_at = self.step
        self.reached_target = args.target_return is not None and score >= args.target_return

    def check_finite(self) -> None:
        for name, loss in self.losses.items():
            if not loss.isfinite():
                raise FloatingPointError(f"losses/{name} is {loss:g}; try lower learning rates")
        for name, part in self.parts.items():
            if isinstance(part, nn.Module) and any(w.isnan().any() for w in part.parameters()):
                raise FloatingPointError(f"the {name} holds NaN; try lower learning rates")

    def save(self) -> None:
        start = time.monotonic()
        self.check_finite()
        self.write("checkpoint.pt", **{key: part.state_dict() for key, part in self.parts.items()})
        if self.step and self.best == -math.inf:  # not yet evaluated, but there to be played
            self.write("policy.pt", policy=self.policy.state_dict(), score=self.best)
        # A slow save waits longer for the next, so that saving takes 2% of the time at most.
        self.next_save = time.monotonic() + max(SAVE_SECONDS, 50 * (time.monotonic() - start))

    def write(self, name: str, **contents: Any) -> None:
        """Replace a file all at once: a crash or a full disk leaves the previous one whole."""
        contents.update(format=FORMAT, algorithm=ALGORITHM, step=self.step)
        partial = self.dir / f"{name}.partial"
        try:
            torch.save(contents | {"args": storable(self.args), "spaces": self.spaces}, partial)
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())
            partial.replace(self.dir / name)
        except RuntimeError as error:
            raise OSError(f"could not write {partial}; is its disk full or read-only?") from error
        finally:
            partial.unlink(missing_ok=True)


# Saved policies


def read(run_dir: str | Path, name: str) -> dict[str, Any]:
    path = Path(run_dir).expanduser() / name
    flags = "--resume" if name == "checkpoint.pt" else "--play or load_policy"
    with refusing(f"{flags} needs a run's folder, with a readable {name}", Exception):
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        algorithm, version = saved["algorithm"], saved["format"]
    if algorithm != ALGORITHM:
        raise Refused(f"{flags}: {path} is from another script; use {algorithm}.py")
    if version != FORMAT:
        raise Refused(f"{flags}: {path} has format {version}; use a newer {ALGORITHM}.py")
    return saved


def describe_env(env: Env) -> list[tuple[str, Any]]:
    return [describe(env.space), describe(env.actions.space)]


def describe(space: gym.Space) -> tuple[str, Any]:
    """A space as plain data, which a file can hold without pickled code."""
    match space:
        case spaces.Dict():
            return "Dict", [(key, describe(part)) for key, part in space.items()]
        case spaces.Tuple():
            return "Tuple", [describe(part) for part in space]
        case spaces.Box():
            return "Box", (space.low.tolist(), space.high.tolist(), str(space.dtype))
        case spaces.Discrete():
            return "Discrete", (int(space.n), int(space.start))
        case spaces.MultiDiscrete():
            return "MultiDiscrete", (space.nvec.tolist(), space.start.tolist(), str(space.dtype))
        case spaces.MultiBinary():
            return "MultiBinary", space.n
    raise Refused(f"--env-id: {space} is not supported; make it a Box with TransformObservation")


def rebuild(kind: str, data: Any) -> gym.Space:
    match kind:
        case "Dict":
            return spaces.Dict([(key, rebuild(*part)) for key, part in data])
        case "Tuple":
            return spaces.Tuple([rebuild(*part) for part in data])
        case "Box":
            return spaces.Box(np.array(data[0], data[2]), np.array(data[1], data[2]), dtype=data[2])
        case "Discrete":
            return spaces.Discrete(data[0], start=data[1])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data[0], start=data[1], dtype=data[2])
    return spaces.MultiBinary(data)


def restore_policy(run_dir: str | Path) -> tuple[Policy, gym.Space, Actions]:
    saved = read(run_dir, "policy.pt")
    space, action_space = (rebuild(*described) for described in saved["spaces"])
    actions = read_actions(action_space)
    with torch.random.fork_rng(devices=[]):  # leave the caller's random numbers as they were
        policy = Policy(spaces.flatdim(space), actions, Args(**saved["args"]))
    policy.load_state_dict(saved["policy"])
    return policy, space, actions


def load_policy(run_dir: str | Path, deterministic: bool = True) -> Callable[[Any], Any]:
    """A run's best policy, on the CPU: the environment's own observation in, its own action out."""
    policy, space, actions = restore_policy(run_dir)
    size = spaces.flatdim(space)

    def choose(observation: Any) -> Any:
        if len(flat := flatten(space, observation)) != size:
            raise ValueError(f"expected one observation from {space}, not {len(flat)} numbers")
        return actions.decode(act(policy, [flat], greedy=deterministic)[0])

    return choose


def play(args: Args, env_fn: Callable[[], gym.Env] | None = None) -> float:
    """Evaluate the policy saved in `args.play` on fresh episodes, and return its mean return."""
    check(args)
    torch.set_num_threads(args.threads)
    run_dir = Path(str(args.play)).expanduser()
    saved = read(run_dir, "policy.pt")
    args = replace(args, env_kwargs=saved["args"]["env_kwargs"] | args.env_kwargs)
    camera = make_camera(args, env_fn)
    with make_env(args, env_fn) as env:
        if describe_env(Env(env)) != saved["spaces"]:
            raise Refused("--play: the policy is for other spaces; check --env-id and --env-kwargs")
        score = evaluate(restore_policy(run_dir)[0], Env(env), args.eval_episodes, args.seed + 1)
    print(f"Mean return over {args.eval_episodes} episodes: {score:.6g}")
    record(camera, run_dir, args.seed)
    return score


def make_camera(args: Args, env_fn: Callable[[], gym.Env] | None) -> gym.Env | None:
    """An environment that keeps its frames. It is tried now, so that it cannot fail hours later."""
    if not args.capture_video:
        return None
    with refusing("--capture-video needs moviepy, and render_mode='rgb_array'", Exception):
        import gymnasium.utils.save_video  # noqa: F401

        camera = gym.wrappers.RenderCollection(make_env(args, env_fn, render_mode="rgb_array"))
        camera.reset(seed=0)
        if np.ndim(camera.frame_list[0]) != 3:
            raise ValueError("the environment rendered no picture")
    return camera


def record(camera: Any, run_dir: Path, seed: int) -> None:
    if camera:
        from gymnasium.utils.save_video import save_video

        with camera:
            evaluate(restore_policy(run_dir)[0], Env(camera), episodes=1, seed=seed)
            save_video(camera.render(), str(run_dir), fps=camera.metadata.get("render_fps", 30))
        print(f"Video: {run_dir / 'rl-video-episode-0.mp4'}")


# Settings and the command line


class Refused(ValueError):
    """A setting or an environment that cannot work. The message names the cause and the mend."""


@contextmanager
def refusing(advice: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        source = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{type(error).__name__} at {Path(source.filename).name}:{source.lineno}"
        raise Refused(f"{advice}: {' '.join(str(error).split())} ({where})") from error


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def storable(args: Args) -> dict[str, Any]:
    """The settings that a run's files keep, as plain JSON data."""
    one_off = ["run_dir", "resume", "play", "capture_video"]
    settings = {name: value for name, value in asdict(args).items() if name not in one_off}
    with refusing("--env-kwargs must be JSON data; for other objects, use env_fn", TypeError):
        return json.loads(json.dumps(settings))


def inherit_settings(args: Args) -> None:
    """Fill in, from a saved run and from TEXTBOOK, the settings that were not given."""
    missing = vars(args).keys() - {"given"} - vars(args)["given"]
    folder, name = (args.resume, "checkpoint.pt") if args.resume else (args.play, "policy.pt")
    inherited = read(folder, name)["args"] if folder and missing else {}
    if args.textbook and not inherited.get("textbook"):
        inherited |= TEXTBOOK
    for name in missing & inherited.keys():
        setattr(args, name, inherited[name])
    vars(args)["sources"] = args.textbook, args.resume, args.play


def check(args: Args) -> None:
    """Convert settings as people type them (1e6, JSON text), and refuse any out of range."""
    for name, hint in get_type_hints(Args, include_extras=True).items():
        if hint == Whole | None and getattr(args, name) is not None:
            hint = Whole
        if hint in (Count, Whole, Positive, NonNegative, Fraction):
            value, (kind, meaning, holds) = getattr(args, name), get_args(hint)
            if not (math.isfinite(value) and holds(value) and kind(value) == value):
                raise Refused(f"{flag(name)} must be {meaning}, not {value:g}")
            setattr(args, name, kind(value))
    with refusing("""--env-kwargs must be a JSON object, like '{"g": 9.8}'""", Exception):
        text = args.env_kwargs
        args.env_kwargs = {**(json.loads(text) if isinstance(text, str) else text)}
    if vars(args)["sources"] != (args.textbook, args.resume, args.play):
        raise Refused("textbook, resume and play decide other settings; give them to Args(...)")
    if "" in (args.resume, args.play):
        raise Refused("--resume and --play need a run's folder, not an empty word")
    if len({Path(folder) for folder in [args.run_dir, args.resume, args.play] if folder}) > 1:
        raise Refused("--run-dir, --resume and --play each name the run's folder; give only one")


def parse_args() -> Args:
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def leave_to_check(info: Any) -> Any:
        """Read a count as a float, so that 1e6 works, and --env-kwargs as one word."""
        if info.type not in (int, dict[str, Any]):
            return None
        name, kind = ("INT", float) if info.type is int else ("JSON", str)
        return tyro.constructors.PrimitiveConstructorSpec(
            1, name, lambda words: kind(words[0]), lambda _: True, lambda value: [str(value)]
        )

    # The first pass finds which defaults apply. In the second, typed flags override them.
    typed = tyro.cli(Args, registry=registry)
    defaults = Args(textbook=typed.textbook, resume=typed.resume, play=typed.play)
    return tyro.cli(Args, default=defaults, registry=registry)


def main() -> None:
    def stop(number: int, frame: Any) -> None:
        if any(call.name == "add_scalar" for call in traceback.extract_stack(frame)):
            # An exit from here could leave TensorBoard's queue locked. Try again in a moment.
            threading.Timer(0.01, signal.raise_signal, [number]).start()
        elif not isinstance(sys.exc_info()[1], SystemExit):  # a second Ctrl-C must not cut the save
            sys.exit(128 + number)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    gc.freeze()  # or the garbage collector scans all of torch's objects, over and over
    torch.set_flush_denormal(True)  # Adam's moments decay into a range where CPUs are very slow
    warnings.filterwarnings("ignore", ".*(out of date|render_mode='rgb_array')")  # we say it better
    try:
        args = parse_args()
        play(args) if args.play else train(args)
    except (Refused, FloatingPointError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refused) else 1)


if __name__ == "__main__":
    main()
