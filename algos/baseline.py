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
"""REINFORCE with a baseline: weigh each action by how much better than expected things went.

A second network, V, learns the return to expect from each state. Subtracting it from the weight
keeps the gradient's direction, since V does not depend on the action, and removes more noise.

    L = -sum_t (G_t - V(s_t)) * log pi(a_t | s_t),  L_V = sum_t (V(s_t) - G_t)^2

Williams 1992, "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement
Learning".

    python baseline.py
    python baseline.py --env-id InvertedPendulum-v5 --total-timesteps 1e6
    python baseline.py --textbook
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
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.nn import functional as F
from torch.optim import Adam
from torch.utils.tensorboard import SummaryWriter

ALGORITHM = "baseline"

# The types of the flags below: an int or a float, with the range that `check` enforces.
Count = Annotated[int, "a whole number, 1 or more", lambda value: value >= 1]
Whole = Annotated[int, "a whole number, 0 or more", lambda value: value >= 0]
Positive = Annotated[float, "more than 0", lambda value: value > 0]
NonNegative = Annotated[float, "0 or more", lambda value: value >= 0]
Fraction = Annotated[float, "between 0 and 1", lambda value: 0 <= value <= 1]


@dataclass(kw_only=True)
class Args:
    """Train a policy gradient on an environment with discrete or continuous actions."""

    env_id: str = "CartPole-v1"
    """A Gymnasium id. my_module:MyEnv-v0 imports my_module first."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """A JSON object of arguments for gym.make."""
    max_episode_steps: Whole = 0
    """Cut episodes at this length. 0: the environment's time limit, or 1,000 if it has none."""
    seed: Whole = 1
    """The same seed, flags and machine give the same run on the CPU."""
    total_timesteps: Count = 300_000
    """Training steps, summed over all environments."""
    num_envs: Count = 8
    """Environments stepped side by side."""
    cuda: bool = False
    """Train on the GPU, if there is one."""
    threads: Count = 1
    """Torch's CPU threads."""
    run_dir: str | Path | None = None
    """Where to write the run. By default, a new folder under runs/."""
    log_interval: Count = 2_000
    """Steps between logged losses."""
    eval_interval: Whole = 20_000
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
    gamma: Fraction = 0.997
    """The discount factor."""
    hidden_size: Count = 64
    """Units in each hidden layer."""
    hidden_layers: Count = 2
    """Hidden layers in each network."""
    activation: Literal["tanh", "relu"] = "tanh"
    """The hidden units. With tanh, a noisy step is less likely to shift every state's action."""
    policy_lr: Positive = 5e-3
    """The policy's learning rate."""
    value_lr: Positive = 5e-3
    """The learning rate of V."""
    value_steps: Count = 4
    """Minibatches that V's update is split into, so that V keeps up with the policy."""
    lr_decay_steps: Whole = 100_000
    """After this many steps the policy's rate is halved; after twice as many, a third. 0: off."""
    momentum: bool = False
    """Use Adam's momentum. It overshoots here, since old gradients belong to old policies."""
    output_gain: NonNegative = 0.01
    """Multiplies the policy's last layer at the start. Near 0, no action is a favourite."""
    initial_std: Positive = 0.3
    """The noise that continuous actions start with, where the bounds are -1 and 1."""
    normalize_observations: bool = True
    """Standardise observations, so that their units do not matter."""
    scale_rewards: bool = True
    """Standardise returns, and divide a batch's weights by their L2 norm, to drop their units."""

    # Plumbing: settings that are given by name win over --textbook, --resume and --play.
    def __new__(cls, **given: Any) -> Args:
        args = super().__new__(cls)
        vars(args)["given"] = set(given)
        return args

    def __post_init__(self) -> None:
        inherit_settings(self)


TEXTBOOK: dict[str, Any] = {
    "num_envs": 1,
    "gamma": 0.98,
    "hidden_size": 128,
    "hidden_layers": 1,
    "activation": "relu",
    "policy_lr": 2e-4,
    "value_lr": 5e-4,
    "value_steps": 1,
    "lr_decay_steps": 0,
    "momentum": True,
    "output_gain": 1.0,
    "initial_std": 1.0,
    "normalize_observations": False,
    "scale_rewards": False,
}

# Plumbing: --resume cannot change these, nor the settings that Run.restore adds to them.
BUILT_IN = ["hidden_layers", "activation", "output_gain", "initial_std", "scale_rewards"]


def make_network(inputs: int, outputs: int, args: Args, gain: float = 1.0) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.hidden_layers):
        layers.append(nn.Linear(inputs, args.hidden_size))
        layers.append(nn.Tanh() if args.activation == "tanh" else nn.ReLU())
        inputs = args.hidden_size
    last = nn.Linear(inputs, outputs)
    for weight in last.parameters():
        weight.data *= gain
    return nn.Sequential(*layers, last)


class Policy(nn.Module):
    """Categorical over discrete actions, or a diagonal Gaussian over continuous ones."""

    def __init__(self, observation_size: int, actions: Actions, args: Args) -> None:
        super().__init__()
        self.normalizer = Normalizer(observation_size, args.normalize_observations)
        self.network = make_network(observation_size, actions.size, args, args.output_gain)
        log_std = torch.full([actions.size], math.log(args.initial_std))
        self.log_std = nn.Parameter(log_std) if isinstance(actions, BoxActions) else None

    def forward(self, observations: Tensor) -> Distribution:
        outputs = self.network(self.normalizer(observations))
        if self.log_std is None:
            return Categorical(logits=outputs, validate_args=False)
        normal = Normal(outputs, self.log_std.exp(), validate_args=False)
        # Independent sums the log-probability over the action's dimensions.
        return Independent(normal, reinterpreted_batch_ndims=1, validate_args=False)

    def choose(self, observations: Tensor, greedy: bool) -> Tensor:
        """The mode of `forward`, or a sample, without the cost of building a Distribution."""
        outputs = self.network(self.normalizer(observations))
        if self.log_std is None:
            return (outputs if greedy else outputs + gumbel_noise(outputs)).argmax(dim=-1)
        return outputs if greedy else outputs + self.log_std.exp() * torch.randn_like(outputs)


def gumbel_noise(logits: Tensor) -> Tensor:
    """With this added to the logits, the largest is a sample from their softmax."""
    return -torch.empty_like(logits).exponential_().log()


def discounted_returns(rewards: list[float], gamma: float) -> list[float]:
    """The return G_t that follows each step of one episode."""
    returns, following = [], 0.0
    for reward in reversed(rewards):
        following = reward + gamma * following
        returns.append(following)
    return returns[::-1]


def episode_weights(rewards: list[float], gamma: float) -> list[float]:
    """Each step answers only for the rewards that came after it."""
    return discounted_returns(rewards, gamma)


def policy_rate(args: Args, step: int) -> float:
    """Large steps find a good policy quickly, and smaller ones keep the noise from undoing it."""
    return args.policy_lr / (1 + step / (args.lr_decay_steps or math.inf))


def policy_loss(log_probs: Tensor, weights: Tensor) -> Tensor:
    """Descending this makes each action more likely, in proportion to its weight. Shapes: [T]."""
    return -(weights.detach() * log_probs).sum()


class Value(nn.Module):
    """V, the return to expect from a state. It learns returns as `normalizer` standardises them."""

    def __init__(self, observation_size: int, args: Args) -> None:
        super().__init__()
        self.normalizer = Normalizer(1, args.scale_rewards)
        self.network = make_network(observation_size, 1, args)

    def forward(self, states: Tensor) -> Tensor:
        return self.network(states).squeeze(-1)


def value_loss(values: Tensor, targets: Tensor) -> Tensor:
    """The squared error of V. Shapes: [T]."""
    return (values - targets.detach()).square().sum()


def subtract_baseline(value: Value, states: Tensor, returns: Tensor) -> Tensor:
    """G_t - V(s_t), both in V's standardised units. Above 0, things went better than expected."""
    with torch.no_grad():
        return value.normalizer(returns) - value(states)


def fit_value(value: Value, optimizer: Adam, states: Tensor, returns: Tensor, parts: int) -> Tensor:
    """One pass over the batch, in `parts` minibatches. Returns the last mean squared error."""
    for part in torch.randperm(len(states), device=states.device).chunk(parts):
        loss = value_loss(value(states[part]), value.normalizer(returns[part]))
        descend(optimizer, loss)
    return loss / len(part)


def play_episodes(policy: Policy, run: Run) -> list[list[Transition]]:
    """One whole episode from each environment, played side by side. Empty when the run ends."""
    episodes: dict[Env, list[Transition]] = {env: [] for env in run.envs}
    playing = run.envs
    while playing:
        if not run.continues():  # it also evaluates, saves, and logs run.losses
            return []
        actions = act(policy, [env.observation for env in playing])
        # run.advance steps each environment once, and resets any whose episode ends.
        for env, transition in zip(playing, run.advance(playing, actions)):
            episodes[env].append(transition)
        playing = [env for env in playing if not episodes[env][-1].ended]
    return list(episodes.values())


def train(args: Args, env_fn: Callable[[], gym.Env] | None = None) -> Path:
    """Train on `args.env_id`, or on the environments that `env_fn` makes. Returns the folder."""
    with Run(args, env_fn) as run:  # plumbing: it makes run.envs, and counts run.step
        policy = Policy(run.observation_size, run.actions, args).to(run.device)
        betas = (0.9 if args.momentum else 0.0, 0.999)
        optimizer = Adam(policy.parameters(), args.policy_lr, betas, fused=True)
        value = Value(run.observation_size, args).to(run.device)
        value_optimizer = Adam(value.parameters(), args.value_lr, fused=True)

        # What is named here goes into the checkpoints, and comes back on --resume.
        with run.recording(policy, optimizer=optimizer, value=value, v_optimizer=value_optimizer):
            while episodes := play_episodes(policy, run):
                steps = [step for episode in episodes for step in episode]
                observations = to_tensor([step.observation for step in steps], run.device)
                actions = to_tensor([step.action for step in steps], run.device)
                rewards = [[step.reward for step in episode] for episode in episodes]
                returns = [episode_weights(each, args.gamma) for each in rewards]
                targets = to_tensor(np.concatenate(returns), run.device)
                states = policy.normalizer(observations)  # what both networks see
                value.normalizer.update(targets[:, None])
                # V is fitted afterwards. Fitted first, it would depend on these very actions.
                weights = subtract_baseline(value, states, targets)
                error = fit_value(value, value_optimizer, states, targets, args.value_steps)
                if args.scale_rewards:  # only a scale: the baseline has done the centring
                    weights = F.normalize(weights, dim=0, eps=1e-30)

                distribution = policy(observations)
                loss = policy_loss(distribution.log_prob(actions), weights) / len(episodes)
                optimizer.param_groups[0]["lr"] = policy_rate(args, run.step)
                descend(optimizer, loss)
                run.losses = {"policy_loss": loss, "entropy": distribution.entropy().mean()}
                run.losses["value_loss"] = error
                # Only now, so that the gradient was that of the very policy that played.
                policy.normalizer.update(observations)
    return run.dir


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

# Environments


def read_actions(space: gym.Space) -> Actions:
    if isinstance(space, spaces.Box):
        return BoxActions(space)
    return DiscreteActions(space)


class DiscreteActions:
    """Turns the policy's index into the environment's action, from a list of all there are."""

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        if isinstance(space, spaces.MultiBinary):
            space = spaces.MultiDiscrete(np.full(space.shape, 2), dtype=np.int8)
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            raise Refused(f"--env-id: actions in {space} are not supported; use TransformAction")
        counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.size = math.prod(counts.ravel().tolist())
        if self.size > 4096:
            raise Refused(f"--env-id: {self.size:,} joint actions; merge them into 4,096 or fewer")
        offsets = [np.reshape(index, counts.shape) for index in np.ndindex(*counts.flat)]
        self.table = (space.start + np.array(offsets)).astype(space.dtype)

    def decode(self, action: np.ndarray) -> Any:
        chosen = self.table[action]
        return chosen.copy() if chosen.ndim else int(chosen)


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


Actions = DiscreteActions | BoxActions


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
