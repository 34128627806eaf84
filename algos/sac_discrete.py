# /// script
# requires-python = ">=3.15"
# dependencies = [
#     "filelock>=4.7.0",
#     "gymnasium>=1.4.0",
#     "numpy>=2.6.0",
#     "tensorboard>=2.22.0",
#     "torch>=2.16.0",
#     "tyro>=1.0.17",
# ]
# ///
"""Soft actor-critic for discrete actions.

Two critics learn, from a replay buffer, the value of each action plus the future entropy. The
policy maximizes Q, their mean (in the paper, their minimum), and the temperature alpha holds its
entropy at a target. The critics output a value for every action, so expectations are exact sums.

    V(s) = sum_a pi(a | s) * (Q(s, a) - alpha * log pi(a | s))
    L_Q  = sum_i (Q_i(s, a) - r - gamma * Vtarget(s'))^2
    L_pi = -V(s)

By default, the target sums up to n rewards before it bootstraps (--n-step). It also omits the
entropy bonus, which would pay for staying where actions do not matter (--drop-entropy-bonus).

Christodoulou 2019, "Soft Actor-Critic for Discrete Action Settings", arXiv 1910.07207.

    python sac_discrete.py
    python sac_discrete.py --env-id LunarLander-v3 --total-timesteps 1e5
"""

import copy
import gc
import json
import math
import multiprocessing
import os
import random
import re
import shlex
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timedelta
from functools import partial, reduce
from numbers import Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import tyro
from filelock import FileLock
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter

ALGORITHM = "sac_discrete"
EVAL_INTERVAL = 1_000  # The steps between evaluations, without --eval-interval.


@dataclass(kw_only=True)
class Args:
    """Train soft actor-critic on an environment with discrete actions."""

    env_id: str = "CartPole-v1"  # A Gymnasium id. my_module:MyEnv-v0 imports my_module first.
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # A JSON object for gym.make.
    max_episode_steps: int = 0  # Truncate episodes at this length. 0: the environment's own limit.
    seed: int = 1  # The same seed, flags and machine give the same run on the CPU.
    total_timesteps: int = 30_000  # Training steps, summed over all environments.
    num_envs: int = 1  # Parallel environments.
    async_envs: bool = False  # Step each environment in a subprocess.
    cuda: bool = False  # Train on the GPU, if there is one.
    threads: int = 1  # Torch's CPU threads.
    run_dir: str | Path | None = None  # The output directory. None: a new one under runs/.
    log_interval: int = 100  # Steps between logged losses.
    eval_interval: int | None = None  # Steps between evaluations. 0: at the end. None: automatic.
    eval_episodes: int | None = None  # Episodes per evaluation. 0: no evaluation. None: up to 10.
    target_return: float | None = None  # Stop once an evaluation reaches this return.
    resume: str | Path | None = None  # Continue the run in this directory, with its settings.
    init_from: str | Path | None = None  # Start a new run from this run's networks and settings.
    play: str | Path | None = None  # Do not train; evaluate the policy saved in this directory.
    capture_video: bool = False  # Record an episode of the best policy.
    textbook: bool = False  # Take the defaults from TEXTBOOK: the algorithm with no additions.
    resolved_for: tyro.conf.Suppress[tuple] = ()  # Internal; see resolve_defaults.

    gamma: float = 0.99  # The discount factor.
    hidden_size: int = 128  # Units in each of the two hidden layers.
    policy_lr: float = 2e-3  # The policy's learning rate.
    q_lr: float = 2e-3  # The critics' learning rate.
    alpha_lr: float = 4e-3  # The temperature's learning rate.
    batch_size: int = 128  # Transitions in each gradient step.
    buffer_size: int = 1_000_000  # How many of the latest transitions are kept for replay.
    recency: float = 3.0  # Above 1, replay favors recent steps: an age is uniform ** recency.
    tau: float = 0.15  # The target critics' Polyak averaging coefficient.
    learning_starts: int = 500  # Steps of random actions before the first update.
    alpha: float = 0.2  # The temperature, which weights entropy; its initial value if tuned.
    autotune: bool = True  # Tune the temperature to hold the entropy at its target.
    target_entropy_scale: float = 0.5  # The entropy target is this times log(legal actions).
    drop_entropy_bonus: bool = True  # With --autotune, the critics learn the rewards' value alone.
    update_frequency: int = 4  # Environment steps for each critic step. 1 needs the fewest steps.
    policy_frequency: int = 2  # Critic steps for each policy step.
    n_step: int = 3  # Rewards summed before a target bootstraps. More is faster, but biased.
    n_step_patience: int = 0  # One-step targets after this many steps with no termination.
    average_critics: bool = True  # Use the critics' mean. Their minimum undervalues rare actions.
    noise_persistence: float = 0.8  # The probability of reusing the last step's Gumbel noise.
    action_masks: bool = True  # Exclude illegal actions, if the environment provides masks.
    layer_norm: bool = True  # Normalize the critics' hidden layers.
    image_encoder: bool = True  # Encode images with convolutions. Otherwise they are flattened.
    obs_dtype: Literal["float64", "float32"] = "float64"  # The precision before normalization.
    normalize_observations: bool = True  # Standardize observations by their running statistics.
    scale_rewards: bool = True  # Divide rewards by their root mean square, and clip outliers.
    cuda_graphs: bool = False  # With --cuda, launch each update as one CUDA graph. Untested.
    compile: bool = False  # Use torch.compile. It starts slowly, so it is for long runs.
    fast_matmul: bool = False  # Allow TF32 on a GPU, and bfloat16 on a CPU with AMX.


TEXTBOOK: dict[str, Any] = {
    "hidden_size": 256,
    "policy_lr": 3e-4,
    "q_lr": 3e-4,
    "alpha_lr": 3e-4,
    "batch_size": 256,
    "recency": 1.0,
    "tau": 0.005,
    "alpha": 1.0,
    "target_entropy_scale": 0.98,
    "drop_entropy_bonus": False,
    "update_frequency": 1,
    "policy_frequency": 1,
    "n_step": 1,
    "average_critics": False,
    "noise_persistence": 0.0,
    "layer_norm": False,
    "normalize_observations": False,
    "scale_rewards": False,
}
IMMUTABLE_ON_RESUME = ["alpha", "autotune", "layer_norm", "image_encoder"]


class Policy(nn.Module):
    """A categorical distribution over the legal actions."""

    def __init__(self, spec: EnvSpec, args: Args) -> None:
        super().__init__()
        require(not spec.is_continuous, "--env-id has continuous actions; use sac_continuous.py")
        advice = "use actor_critic.py, baseline.py, reinforce.py or pg.py"
        require(spec.action_dim <= 4096, f"--env-id has over 4,096 joint actions; {advice}")
        self.spec, self.encoder = spec, Encoder(spec, args)
        self.network = nn.Sequential(
            nn.Linear(self.encoder.output_dim, args.hidden_size),
            nn.ReLU(inplace=True),
            nn.Linear(args.hidden_size, args.hidden_size),
            nn.ReLU(inplace=True),
            nn.Linear(args.hidden_size, spec.action_dim),
        )

    def forward(self, features: Tensor, obs: Tensor) -> Tensor:
        """Log-probabilities, [batch, action]. `obs` supplies the action mask."""
        return self.spec.mask_logits(self.network(features), obs)[:, 0].log_softmax(dim=-1)

    @torch.inference_mode()
    def select_action(self, obs: Tensor, deterministic: bool = False, noise: Any = None) -> Tensor:
        log_probs = self(self.encoder(obs), obs)
        if not deterministic:
            log_probs = log_probs + (sample_gumbel(log_probs.shape) if noise is None else noise)
        return log_probs.argmax(dim=-1, keepdim=True)


def sample_gumbel(shape: tuple[int, ...]) -> Tensor:
    """With this noise added to the logits, their argmax is a sample from their softmax."""
    return -torch.empty(shape).exponential_().clamp(min=1e-30).log()


class EnsembleLinear(nn.Module):
    """Two independent linear layers, which run as one batched matrix product."""

    def __init__(self, input_dim: int, output_dim: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(input_dim)  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(2, input_dim, output_dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(2, 1, output_dim).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)  # [2, batch, output_dim]


class TwinQNetwork(nn.Module):
    """Two independent critics: [batch, input_dim] -> [2, batch, output_dim]."""

    def __init__(self, input_dim: int, output_dim: int, args: Args) -> None:
        super().__init__()
        self.layer1 = EnsembleLinear(input_dim, args.hidden_size)
        self.layer2 = EnsembleLinear(args.hidden_size, args.hidden_size)
        self.layer3 = EnsembleLinear(args.hidden_size, output_dim)
        layer_norm = nn.LayerNorm(args.hidden_size, elementwise_affine=False)
        self.norm = layer_norm if args.layer_norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.layer1(x.expand(2, -1, -1))).relu_()
        return self.layer3(self.norm(self.layer2(x)).relu_())


class Agent(nn.Module):
    """The policy, the critics, their target copies and the temperature, with their losses."""

    def __init__(self, spec: EnvSpec, args: Args) -> None:
        super().__init__()
        require(args.alpha or not args.autotune, "--alpha 0 cannot be tuned; add --no-autotune")
        require(args.target_entropy_scale <= 1, "--target-entropy-scale must be at most 1")
        self.policy = Policy(spec, args)
        self.critics = TwinQNetwork(self.policy.encoder.output_dim, spec.action_dim, args)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(args.alpha).log().clamp(min=-200))
        self.combine = torch.mean if args.average_critics else torch.amin
        self.autotune, self.target_entropy_scale = args.autotune, args.target_entropy_scale
        self.use_entropy_bonus = not (args.drop_entropy_bonus and args.autotune)

    def compute_q_loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad():
            next_features = self.policy.encoder(batch.next_obs)
            log_probs = self.policy(next_features, batch.next_obs)
            next_q = (log_probs.exp() * self.combine(self.target_critics(next_features), 0)).sum(1)
            target = batch.reward + batch.discount * next_q  # [batch]
            if self.use_entropy_bonus:
                entropy = -(log_probs.exp() * log_probs).sum(dim=1)
                target += batch.entropy_weight * self.log_alpha.exp() * entropy
        all_q = self.critics(self.policy.encoder(batch.obs))  # [2, batch, action]
        q = all_q.gather(2, batch.action.long().expand(2, -1, -1)).squeeze(2)  # [2, batch]
        losses = (q - target).square().mean(dim=1)
        return losses.sum(), get_q_metrics(q.detach(), losses.detach())

    def compute_policy_loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The sum of the actor's and the temperature's losses, which share no parameter."""
        with torch.no_grad():  # Only the critics' loss trains the encoder.
            features, alpha = self.policy.encoder(batch.obs), self.log_alpha.exp()
            q = self.combine(self.critics(features), 0)
        log_probs = self.policy(features, batch.obs)
        actor_loss = (log_probs.exp() * (alpha * log_probs - q)).sum(dim=1).mean()
        # Minimizing this raises alpha while the entropy is under its target, and lowers it above.
        entropy = -(log_probs.exp() * log_probs).detach().sum(dim=1).mean()
        legal_count = (log_probs > MASKED_LOGIT / 2).sum(dim=1)
        target_entropy = self.target_entropy_scale * legal_count.log().mean()
        alpha_loss = self.autotune * self.log_alpha * (entropy - target_entropy)
        metrics = dict(actor_loss=actor_loss, alpha_loss=alpha_loss, alpha=alpha, entropy=entropy)
        return actor_loss + alpha_loss, metrics

    @torch.no_grad()
    def update_targets(self, tau: float) -> None:
        """Polyak averaging: target += tau * (critic - target), for all parameters at once."""
        torch.foreach.lerp_([*self.target_critics.parameters()], [*self.critics.parameters()], tau)


class Batch(NamedTuple):
    obs: Tensor  # [batch, feature]
    action: Tensor  # [batch, 1], an index
    reward: Tensor  # [batch], the discounted sum of up to n_step scaled rewards
    entropy_weight: Tensor  # [batch], the sum of the discounts of the states that they lead to
    discount: Tensor  # [batch], the weight of next_obs's value; 0 after termination
    next_obs: Tensor  # [batch, feature]


class ReplayBuffer:
    """The latest transitions, on the training device. Each observation is stored once.

    A slot holds an observation, and the row (reward, discount, next slot, action) of the step from
    it, or -1s. The upper half of the slots is a ring. The lower half fills downwards, with the last
    observations of truncated episodes; the operating system commits its memory only on use.
    """

    def __init__(self, spec: EnvSpec, action_dim: int, args: Args, device: torch.device) -> None:
        self.args, self.device = args, device
        self.max_size = min(args.buffer_size, args.total_timesteps + args.num_envs)
        self.capacity = self.max_size + args.num_envs  # The extra slots hold the latest next_obs.
        columns = [(spaces.flatdim(space), dtype) for _, space, dtype in spec.leaves]
        columns += [(spec.mask_dim, np.dtype(np.uint8))] * spec.is_masked
        columns += [(3 + action_dim, np.dtype(np.float64))]
        *self.obs, self.rows = allocate_tables(self.capacity, columns, device)
        self.count = self.final_count = self.steps_since_termination = 0
        # Tensors, since a CUDA graph would freeze Python values.
        self.device_count = torch.tensor(0, device=device)
        self.use_n_step = torch.tensor(True, device=device)

    def add(self, *transition: np.ndarray) -> None:
        obs, action, next_obs, reward, terminated, truncated = transition  # each [env, ...]
        size, capacity = len(obs), self.capacity
        slots = capacity + (self.count + np.arange(2 * size)) % capacity  # of obs, then next_obs
        next_slots = slots[size:].copy()
        for index in truncated.nonzero()[0]:  # The next episode will overwrite the ring's copy.
            next_slots[index] = capacity - 1 - self.final_count % capacity
            self.final_count += 1
        rows = np.full((3 * size, self.rows.shape[1]), -1.0)
        rows[:size, 0], rows[:size, 3:] = reward, action
        # Only termination stops the bootstrap: a state at a time limit still has a value.
        rows[:size, 1] = np.where(terminated, 0, self.args.gamma)
        rows[:size, 2] = np.where(terminated, slots[:size], next_slots)
        self.write(np.append(slots, next_slots), np.concatenate([obs, next_obs, next_obs]), rows)
        self.steps_since_termination += size
        self.steps_since_termination *= not terminated.any()
        self.set_count(self.count + size)

    def sample(self, reward_scale: Tensor) -> Batch:
        uniform = torch.rand(self.args.batch_size, dtype=torch.float64, device=self.device)
        ages = (uniform**self.args.recency * self.device_count.clamp(max=self.max_size)).long()
        slots = self.capacity + (self.device_count - 1 - ages) % self.capacity
        rows = self.rows.index_select(0, slots)
        reward, discount, next_slots = rows[:, :3].T
        entropy_weight = discount
        for _ in range(self.args.n_step - 1):  # Follow the episode for as long as it is stored.
            next_reward, next_discount, links = self.rows.index_select(0, next_slots.long()).T[:3]
            extend = (links >= 0) & self.use_n_step
            reward = reward + extend * discount * next_reward
            discount = torch.where(extend, discount * next_discount, discount)
            entropy_weight = entropy_weight + extend * discount
            next_slots = torch.where(extend, links, next_slots)
        slots = torch.cat([slots, next_slots.long()])
        obs, next_obs = torch.cat([table.index_select(0, slots) for table in self.obs], 1).chunk(2)
        totals = torch.stack([reward * reward_scale, entropy_weight, discount]).float()
        return Batch(obs, rows[:, 3:].float(), totals[0], totals[1], totals[2], next_obs)

    def write(self, *arrays: Any) -> None:
        slots, obs, rows = (torch.as_tensor(x).to(self.device, non_blocking=True) for x in arrays)
        self.rows.index_copy_(0, slots, rows)
        for table, part in zip(self.obs, obs.split([x.shape[1] for x in self.obs], dim=1)):
            table.index_copy_(0, slots, part.to(table.dtype))

    def set_count(self, count: int) -> None:
        self.count, patience = count, self.args.n_step_patience or math.inf
        self.device_count.fill_(count)
        # Without terminations to propagate, longer sums only add bias.
        self.use_n_step.fill_(self.steps_since_termination <= patience)

    def state_dict(self) -> dict[str, Any]:
        return serialize_replay(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_replay(self, state)


def train(args: Args, env_fn: EnvFn | None = None, eval_env_fn: EnvFn | None = None) -> Path:
    """Train on `args.env_id`, or on what `env_fn` returns. Return the run directory."""
    with open_run(args, env_fn, eval_env_fn) as (envs, logger, checkpointer):
        spec, device = envs.spec, envs.device
        agent = Agent(spec, args).to(device)
        policy = agent.policy.eval()  # It is in training mode only inside `update`.
        replay = ReplayBuffer(spec, 1, args, device)
        reward_stats = RunningStats(1, args.scale_rewards)
        use_cuda_graphs = args.cuda_graphs and device.type == "cuda"
        make_adam = partial(torch.optim.Adam, fused=True, capturable=use_cuda_graphs)
        q_parameters = [*agent.critics.parameters(), *policy.encoder.parameters()]
        actor_parameters = [x for name, x in policy.named_parameters() if "encoder." not in name]
        q_optimizer = make_adam(q_parameters, args.q_lr)
        policy_optimizer = make_adam(actor_parameters, args.policy_lr)
        policy_optimizer.add_param_group({"params": agent.log_alpha, "lr": args.alpha_lr})
        optimizers = {"q_optimizer": q_optimizer, "policy_optimizer": policy_optimizer}
        global_step = checkpointer.restore(
            agent=agent, policy=policy, replay=replay, reward_stats=reward_stats, **optimizers
        )
        sample = torch.compile(replay.sample, disable=not args.compile)
        compute_q_loss = torch.compile(agent.compute_q_loss, disable=not args.compile)
        compute_policy_loss = torch.compile(agent.compute_policy_loss, disable=not args.compile)

        @set_matmul_precision(args.fast_matmul)
        def update(reward_scale: Tensor) -> dict[str, Tensor]:
            """Several critic steps, then one policy step. Nothing is read from the device."""
            policy.train()
            for _ in range(args.policy_frequency):
                batch = sample(reward_scale)
                q_loss, q_metrics = compute_q_loss(batch)
                q_optimizer.zero_grad()
                q_loss.backward()
                q_optimizer.step()
                agent.update_targets(args.tau)

            policy_loss, policy_metrics = compute_policy_loss(batch)
            policy_optimizer.zero_grad()
            policy_loss.backward(inputs=[*actor_parameters, agent.log_alpha])
            policy_optimizer.step()
            policy.eval()
            return {name: value.detach() for name, value in (q_metrics | policy_metrics).items()}

        run_update = DeviceFunction(update, device, use_cuda_graphs)
        select_action = DeviceFunction(
            lambda obs, noise: policy.select_action(obs, noise=noise), device, use_cuda_graphs
        )
        learning_starts = args.learning_starts
        noise = sample_gumbel((args.num_envs, spec.action_dim))

        while global_step < args.total_timesteps and not checkpointer.target_reached:
            obs = envs.obs
            if global_step < learning_starts and not args.init_from:
                logits = spec.mask_logits(sample_gumbel(noise.shape), torch.from_numpy(obs))
                action = logits.argmax(dim=-1).numpy()
            else:
                # Reused noise repeats actions, which explores further.
                is_reused = torch.rand(args.num_envs, 1) < args.noise_persistence
                noise = torch.where(is_reused, noise, sample_gumbel(noise.shape))
                action = select_action(torch.from_numpy(obs), noise).cpu().numpy()

            # On a GPU, the update runs during envs.step.
            for step in range(max(global_step, learning_starts), global_step + args.num_envs):
                if step % (args.update_frequency * args.policy_frequency) == 0 and replay.count:
                    logger.record(**run_update(reward_stats.get_reward_scale()))

            next_obs, reward, terminated, truncated, infos = envs.step(action)
            replay.add(obs, action, next_obs, reward, terminated, truncated)
            policy.encoder.update(torch.from_numpy(obs))
            reward_stats.update(torch.from_numpy(reward[:, None]))
            global_step += args.num_envs

            logger.write(global_step, envs.episodes)
            checkpointer.evaluate_and_save(global_step)
    return checkpointer.run_dir


class Encoder(nn.Module):
    """Flat observations -> features: the standardized vector, then each image's CNN features."""

    def __init__(self, spec: EnvSpec, args: Args, sparse_scale: float = 1.0) -> None:
        super().__init__()
        leaves = [space for _, space, _ in spec.leaves]
        self.bounds = np.cumsum([*map(spaces.flatdim, leaves)]).tolist()
        self.images = [i for i, leaf in enumerate(leaves) if args.image_encoder and is_image(leaf)]
        self.cnns: Any = nn.ModuleList(ImageEncoder(leaves[index], args) for index in self.images)
        vector_dim = spec.obs_dim - sum(spaces.flatdim(leaves[index]) for index in self.images)
        self.normalizer = ObsNormalizer(vector_dim, args.normalize_observations, sparse_scale)
        self.output_dim = vector_dim + ImageEncoder.output_dim * len(self.images)

    def forward(self, obs: Tensor) -> Tensor:
        vector, images = self.split(obs)
        features = [self.normalizer(vector), *(cnn(x) for cnn, x in zip(self.cnns, images))]
        return torch.cat(features, dim=1) if images else features[0]

    def update(self, obs: Tensor) -> None:
        vector, images = self.split(obs)
        self.normalizer.update(vector)
        for cnn, pixels in zip(self.cnns, images):
            cnn.channel_stats.update(cnn.unflatten(pixels).flatten(0, 2))

    def split(self, obs: Tensor) -> tuple[Tensor, list[Tensor]]:
        if not self.images:
            return obs, []
        parts = obs.tensor_split(self.bounds, dim=1)
        vectors = [part for index, part in enumerate(parts) if index not in self.images]
        return torch.cat(vectors, dim=1), [parts[index] for index in self.images]


def is_image(space: gym.Space) -> bool:
    is_bytes = isinstance(space, spaces.Box) and space.dtype in (np.uint8, np.bool)
    return is_bytes and len(shape := space.shape or ()) == 3 and sorted(shape)[1] >= 8


class ImageEncoder(nn.Module):
    """Convolutions halve the image down to at most 12 pixels a side, and a linear layer follows."""

    output_dim = 128

    def __init__(self, space: spaces.Box, args: Args) -> None:
        super().__init__()
        self.shape, self.scale = space.shape, 1 / max(1, int(space.high.max()))
        self.channel_axis = 1 if space.shape[0] < space.shape[2] else 3
        sides = list(space.shape)
        channels = sides.pop(self.channel_axis - 1)
        self.channel_stats = RunningStats(channels, args.normalize_observations).float()
        self.convolutions = nn.Sequential()
        while max(sides) > 12:
            self.convolutions.extend([nn.Conv2d(channels, 16, 3, stride=2, padding=1), nn.ReLU()])
            channels, sides = 16, [(side + 1) // 2 for side in sides]
        kernel = min(3, *sides)
        self.convolutions.extend([nn.Conv2d(channels, 16, kernel), nn.ReLU(inplace=True)])
        self.position_count = math.prod(side - kernel + 1 for side in sides)
        self.linear = nn.Linear(16 * (self.position_count + 1), self.output_dim)

    def unflatten(self, pixels: Tensor) -> Tensor:
        """[batch, pixel] -> [batch, height, width, channel], from 0 to 1."""
        return pixels.reshape(-1, *self.shape).movedim(self.channel_axis, 3).float() * self.scale

    def forward(self, pixels: Tensor) -> Tensor:
        image = self.channel_stats(self.unflatten(pixels)).movedim(3, 1)
        maps = self.convolutions(image).movedim(1, 3).flatten(1, 2)  # [batch, position, channel]
        # The maximum detects a pattern at any position, and weighs as much as all the positions.
        # Both it and the dropout keep the critics from memorizing each image's noise.
        features = torch.cat([maps.flatten(1) / self.position_count, maps.max(dim=1).values], 1)
        features = self.linear(F.dropout(features, 0.2, self.training))
        return F.layer_norm(features, [self.output_dim]).tanh()


def get_q_metrics(q: Tensor, losses: Tensor) -> dict[str, Tensor]:
    means = q.mean(dim=1)
    metrics = dict(qf1_values=means[0], qf2_values=means[1], qf1_loss=losses[0], qf2_loss=losses[1])
    return metrics | {"qf_loss": losses.mean()}


def allocate_tables(capacity: int, columns: list[tuple], device: torch.device) -> list[Tensor]:
    """Reserve twice `capacity` rows for each (width, NumPy dtype), if `capacity` rows fit."""
    byte_count = capacity * sum(width * dtype.itemsize for width, dtype in columns)
    message = f"replay needs {byte_count / 1e9:,.1f} GB, which does not fit; lower --buffer-size"
    if device.type == "cpu" and sys.platform != "win32":  # Windows refuses the allocation itself.
        require(byte_count < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), message)
    with convert_errors(message, RuntimeError):
        return [
            torch.empty(2 * capacity, width, dtype=getattr(torch, dtype.name), device=device)
            for width, dtype in columns
        ]


def serialize_replay(replay: ReplayBuffer) -> dict[str, Any]:
    """The transitions from oldest to newest, with the range of slots that they refer to."""
    ages = torch.arange(min(replay.count, replay.max_size)).flip(0)
    slots = replay.capacity + (replay.count - 1 - ages) % replay.capacity
    rows = replay.rows[slots].cpu()
    used = torch.cat([slots, rows[:, 2].long(), torch.tensor([replay.capacity])])
    start, stop = int(used.min()), int(used.max()) + 1
    rows[:, 2] -= start
    # torch.save writes the whole storage behind a slice, but not behind a NumPy view.
    obs = [torch.from_numpy(table[start:stop].cpu().numpy()) for table in replay.obs]
    state = {"obs": obs, "slots": slots - start, "rows": rows}
    return state | {"steps_since_termination": replay.steps_since_termination}


def restore_replay(replay: ReplayBuffer, state: dict[str, Any]) -> None:
    """Keep the latest transitions that fit. The capacity and --num-envs may have changed."""
    slots, rows = state["slots"][-replay.max_size :], state["rows"][-replay.max_size :]
    links = rows[:, 2].long()
    final_slots = links[~torch.isin(links, slots)].flip(0)
    sources, replay.final_count = torch.cat([final_slots, slots]), len(final_slots)
    new_slots = torch.zeros(len(state["obs"][0]), dtype=torch.long)
    new_slots[sources] = replay.capacity - replay.final_count + torch.arange(len(sources))
    rows = F.pad(rows, (0, 0, replay.final_count, 0), value=-1)
    rows[replay.final_count :, 2] = new_slots[links]
    for chunk, chunk_rows in zip(sources.split(128), rows.split(128)):  # to save memory
        obs = torch.cat([table[chunk] for table in state["obs"]], dim=1)
        replay.write(new_slots[chunk], obs, chunk_rows)
    replay.steps_since_termination = state["steps_since_termination"]
    replay.set_count(len(slots))


@contextmanager
def set_matmul_precision(allow_rounding: bool) -> Iterator[None]:
    """Mode bf16 selects oneDNN, which uses AVX-512 on AMD, unlike MKL. Only AMX rounds in it."""
    has = torch.cpu.get_capabilities().get
    use_onednn = has("sse4a") and has("avx512_f") and not has("amx_bf16")  # Only AMD has SSE4a.
    cpu: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    gpu = torch.backends.cuda.matmul
    previous = cpu.fp32_precision, gpu.fp32_precision
    cpu.fp32_precision = "bf16" if use_onednn or allow_rounding else "ieee"
    gpu.fp32_precision = "tf32" if allow_rounding else "ieee"
    try:
        yield
    finally:
        cpu.fp32_precision, gpu.fp32_precision = previous


class DeviceFunction:
    """Calls `function` with its inputs on the device, either directly or as one CUDA graph.

    A graph replays the recorded kernels only: Python code in `function` does not run again.
    """

    def __init__(self, function: Callable, device: torch.device, use_graph: bool) -> None:
        self.function, self.device, self.call_count = function, device, 0
        self.graph = torch.cuda.CUDAGraph() if use_graph else None
        self.inputs: list[Tensor] = []
        self.outputs: Any = None

    def __call__(self, *inputs: Tensor) -> Any:
        self.call_count += 1
        if self.graph is None or self.call_count <= 3:  # Capture needs initialized optimizers.
            return self.function(*(each.to(self.device) for each in inputs))
        if self.call_count == 4:
            self.inputs = [each.to(self.device) for each in inputs]
            message = "cannot capture a CUDA graph; avoid .item(), or use --no-cuda-graphs"
            with convert_errors(message, RuntimeError), torch.cuda.graph(self.graph):
                self.outputs = self.function(*self.inputs)
        for static_input, each in zip(self.inputs, inputs):
            static_input.copy_(each, non_blocking=True)
        self.graph.replay()
        return self.outputs


def migrate_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Express the architecture of a format 1 file as settings, and convert its state."""
    settings = saved["args"]
    settings |= {"obs_dtype": "float32", "action_masks": False, "image_encoder": False}
    settings |= {"fast_matmul": False, "update_frequency": 1, "warmup_repeat": 1}
    settings |= {"weight_errors": False, "policy_layer_norm": False, "sparse_scale": 1.0}
    settings["drop_entropy_bonus"] = settings["center_entropy"]  # Both give a mean bonus of 0.
    if settings["learning_starts"] is None:
        settings["learning_starts"] = min(max(500, settings["total_timesteps"] // 20), 5_000)
    saved |= {"spaces": (*saved["spaces"], False), "longest_episode": 0, "reward_bound": 0.0}
    for state in [saved["policy"], saved.get("agent", {})]:
        for old in list(state):
            new = re.sub(r"(weight|bias)(\d)", r"layer\2.\1", old.replace("norm", "encoder.norm"))
            state[new] = state.pop(old).mT if old.endswith("weight3") else state.pop(old)
    if agent := saved.get("agent"):
        agent["log_alpha"] = agent["log_alpha"].clamp(min=-200)
        names = "count", "mean", "variance", "scale"
        saved["reward_stats"] = {name: agent.pop(f"reward_sizes.{name}") for name in names}
        if moments := saved["q_optimizer"]["state"].get(4):  # of layer3.weight
            moments |= {name: moments[name].mT.contiguous() for name in ["exp_avg", "exp_avg_sq"]}
        replay, size = saved["replay"], len(agent["policy.encoder.normalizer.mean"])
        rows, slots = replay["rows"].roll(-replay["oldest"], 0), torch.arange(len(replay["rows"]))
        obs, action, totals, next_obs = rows.tensor_split([size, -size - 2, -size], dim=1)
        replay["rows"] = torch.cat([totals.double(), len(rows) + slots[:, None], action], dim=1)
        replay |= {"obs": [torch.cat([obs, next_obs])], "slots": slots}
        replay["steps_since_termination"] = replay["since_termination"]
    return saved


# Support code. From this line on, all six scripts are identical, and you can skip it.

# Spaces

MASKED_LOGIT = -1e9  # Its probability is exactly 0, and unlike -inf it keeps p * log(p) finite.


class EnvSpec:
    """Converts between an environment's spaces and tensors.

    A flat observation holds the features of each leaf space, then the action mask, if any.
    A policy's action is a vector with the bounds at -1 and 1, or one index for each logit head.
    """

    def __init__(self, description: tuple, args: Args) -> None:
        self.description, self.is_masked = description, description[2]
        self.obs_space, self.action_space = map(deserialize_space, description[:2])
        self.obs_dim = spaces.flatdim(self.obs_space)
        self.leaves = get_leaves(self.obs_space, np.dtype(args.obs_dtype))
        self.is_continuous = isinstance(self.action_space, spaces.Box)
        low, high = np.array(get_bounds(self.action_space), float).reshape(2, -1)
        self.low, self.high = low, high
        self.is_bounded = np.maximum(-low, high) < 1e30  # float32's maximum also means no bound.
        low, high = np.where(self.is_bounded, low, -1), np.where(self.is_bounded, high, 1)
        self.action_bias, self.action_scale = (high + low) / 2, (high - low) / 2
        self.choice_counts = [] if self.is_continuous else (high - low + 1).astype(int).tolist()
        is_joint = getattr(args, "joint_actions", True)
        self.head_sizes = [math.prod(self.choice_counts)] if is_joint else self.choice_counts
        self.action_dim = len(low) if self.is_continuous else sum(self.head_sizes)
        self.mask_dim = sum(self.choice_counts)
        self.strides = np.cumprod([1.0, *self.choice_counts[:0:-1]] * is_joint)[::-1].copy()

    def flatten(self, obs: Any, mask: Any = None, done: bool = False) -> np.ndarray:
        """Return a copy of `obs` as a vector. Once an episode is `done`, it needs no valid mask."""
        parts = [flatten_leaf(obs, *leaf) for leaf in self.leaves]
        if self.is_masked or mask is not None:
            legal = (np.concatenate(mask, None) if type(mask) is tuple else np.ravel(mask)) != 0
            starts = np.cumsum([0, *self.choice_counts[:-1]])
            is_valid = len(legal) == self.mask_dim and np.logical_or.reduceat(legal, starts).all()
            if not is_valid and not done:
                expected = f"{self.mask_dim} entries, with a legal action in each dimension"
                advice = "or train with --no-action-masks"
                raise ConfigError(f"give an action_mask of {expected}, {advice}; got {mask}")
            parts.append(legal if is_valid else np.ones(self.mask_dim, bool))
        if np.count_nonzero(np.isfinite(flat := np.concatenate(parts))) < len(flat):
            raise FloatingPointError("the environment's observation contains NaN or infinity")
        return flat

    def mask_logits(self, logits: Tensor, obs: Tensor) -> Tensor:
        """[batch, action_dim] -> [batch, head, choice], without the actions that `obs` forbids."""
        if obs.shape[1] > self.obs_dim:
            legal = obs[:, self.obs_dim :] != 0
            if len(self.head_sizes) == 1:  # A joint head takes the outer product of the masks.
                masks = legal.split(self.choice_counts, dim=1)
                legal = reduce(lambda a, b: (a[:, :, None] & b[:, None]).flatten(1), masks)
            logits = torch.where(legal, logits, MASKED_LOGIT)
        if min(self.head_sizes) < (width := max(self.head_sizes)):
            heads = logits.split(self.head_sizes, dim=1)
            padded = [F.pad(head, (0, width - head.shape[1]), value=MASKED_LOGIT) for head in heads]
            logits = torch.cat(padded, dim=1)
        return logits.reshape(-1, len(self.head_sizes), width)

    def decode(self, action: Any) -> Any:
        """Map a batch of the policy's actions to the environment's units, in NumPy or torch."""
        if self.is_continuous:
            action = (self.action_bias + self.action_scale * action).clip(self.low, self.high)
            action = action if self.action_space.dtype.kind == "f" else action.round()
        elif len(self.head_sizes) < len(self.choice_counts):  # Split a joint index into digits.
            action = self.low + action // self.strides % (self.high - self.low + 1)
        else:
            action = self.low + action
        return action.reshape(-1, *self.action_space.shape)

    def split_actions(self, actions: np.ndarray) -> list[Any]:
        """Turn a batch of the policy's actions into arguments for `env.step`."""
        if self.is_continuous and np.isnan(actions).any():
            raise FloatingPointError("the policy's action is NaN; lower the learning rates")
        decoded = self.decode(actions).astype(self.action_space.dtype)
        is_scalar = isinstance(self.action_space, spaces.Discrete)
        return decoded.tolist() if is_scalar else [np.array(action) for action in decoded]


def get_bounds(space: Any) -> tuple[Any, Any]:
    match space:
        case spaces.Box():
            return space.low, space.high
        case spaces.MultiBinary():
            return np.zeros(space.shape), np.ones(space.shape)
        case spaces.Discrete() | spaces.MultiDiscrete():
            return space.start, space.start + (space.nvec if space.shape else space.n) - 1
    raise ConfigError(f"--env-id: action space {space} is unsupported; use TransformAction")


def get_leaves(space: Any, float_dtype: np.dtype, path: tuple = ()) -> list[tuple]:
    """List the path, space and feature dtype of each space inside nested Dicts and Tuples."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return [leaf for key in keys for leaf in get_leaves(space[key], float_dtype, (*path, key))]
    is_float = isinstance(space, spaces.Box) and space.dtype not in (np.uint8, np.bool)
    return [(path, space, float_dtype if is_float else np.dtype(np.uint8))]


def flatten_leaf(value: Any, path: tuple, space: Any, dtype: np.dtype) -> np.ndarray:
    for key in path:
        value = value[key]
    if (array := np.asarray(value)).shape != space.shape and array.size != math.prod(space.shape):
        expected = f"observation_space.shape {space.shape}"
        raise ConfigError(f"observation shape {array.shape} does not match {expected}")
    if dtype.kind == "f":
        return array.astype(dtype).ravel()
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        low, high = get_bounds(space)
        if np.count_nonzero((value < low) | (value > high) | (array % 1 != 0)):
            raise ConfigError(f"observation {value} is outside observation_space {space}")
        return spaces.flatten(space, array.astype(int)).astype(dtype)
    if array.dtype != dtype and (array.astype(dtype) != array).any():
        raise ConfigError(f"{array.dtype} values do not fit observation_space.dtype {space.dtype}")
    return array.astype(dtype).ravel()


def serialize_space(space: gym.Space) -> tuple[str, Any]:
    """Describe a space as plain data, which `torch.load(weights_only=True)` accepts."""
    match space:
        case spaces.Dict():
            keys = [
                x.item() if isinstance(x, np.generic) else getattr(x, "value", x) for x in space
            ]
            require(keys == list(space), f"Dict keys must be strings or numbers, not {[*space]}")
            return "Dict", list(zip(keys, map(serialize_space, space.values())))
        case spaces.Tuple():
            return "Tuple", [serialize_space(subspace) for subspace in space]
        case spaces.Box():
            return "Box", (space.low.tolist(), space.high.tolist(), str(space.dtype))
        case spaces.Discrete():
            return "Discrete", (int(space.n), int(space.start))
        case spaces.MultiDiscrete():
            return "MultiDiscrete", (space.nvec.tolist(), space.start.tolist(), str(space.dtype))
        case spaces.MultiBinary():
            return "MultiBinary", space.n
    wrappers = "FilterObservation, TransformObservation or TransformAction"
    raise ConfigError(f"--env-id: {type(space).__name__} spaces are unsupported; use {wrappers}")


def deserialize_space(serialized: tuple[str, Any]) -> Any:
    match serialized:
        case "Dict", items:
            return spaces.Dict([(key, deserialize_space(item)) for key, item in items])
        case "Tuple", items:
            return spaces.Tuple(map(deserialize_space, items))
        case "Box", (low, high, dtype):
            return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        case "Discrete", (size, start):
            return spaces.Discrete(size, start=start)
        case "MultiDiscrete", (sizes, start, dtype):
            return spaces.MultiDiscrete(sizes, start=start, dtype=dtype)
    return spaces.MultiBinary(serialized[1])


def require_same_spaces(message: str, *descriptions: tuple) -> None:
    if any(description != descriptions[0] for description in descriptions):
        names = (
            f"{deserialize_space(obs)} -> {deserialize_space(action)}{' with masks' * is_masked}"
            for obs, action, is_masked in descriptions
        )
        raise ConfigError(f"{message}: {' and '.join(dict.fromkeys(names))}")


# Normalization


class RunningStats(nn.Module):
    """Standardizes each feature by the mean and variance of all batches so far."""

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__()
        self.size, self.enabled, self.count = size, enabled, nn.Buffer(torch.tensor(0))
        # scale is 1 / std. Before the first update it is 0, and so is every output.
        zeros = torch.zeros(size, dtype=torch.float64)
        self.mean, self.variance, self.scale = (nn.Buffer(zeros.clone()) for _ in range(3))

    def forward(self, batch: Tensor) -> Tensor:
        if not self.enabled:
            return batch.float()
        dtype = torch.promote_types(batch.dtype, torch.float32)  # float64 only where it matters
        return (batch - self.mean.to(dtype)).mul_(self.scale.to(dtype)).clamp_(-10, 10).float()

    def update(self, batch: Tensor) -> None:
        weight = len(batch) / self.count.add_(len(batch)).double()
        variance, mean = torch.var_mean(batch.to(self.mean), dim=0, correction=0)
        self.variance.lerp_(variance + (1 - weight) * (mean - self.mean).square(), weight)
        self.mean.lerp_(mean, weight)
        tolerance = 1e-10 * self.mean.square() + 1e-30  # hides a constant's rounding errors
        torch.rsqrt(torch.where(self.variance > 0, self.variance, tolerance), out=self.scale)

    def get_reward_scale(self) -> Tensor:
        """The factor that gives a root mean square of 0.1. A shift would change the task."""
        scale = 0.1 * (self.variance + self.mean.square() + 1e-30).rsqrt()
        return scale.float() if self.enabled else torch.ones_like(scale).float()


class ObsNormalizer(RunningStats):
    """Standardizes the first `size` features. Outliers do not enter its statistics."""

    def __init__(self, size: int, enabled: bool, sparse_scale: float = 1.0) -> None:
        super().__init__(size, enabled)
        self.sparse_scale = sparse_scale
        self.nonzero_count = nn.Buffer(torch.zeros(size).long(), persistent=sparse_scale < 1)
        self.pending: list[Tensor] = []
        self.block_size = 64  # Outliers are only recognizable within a block of observations.

    def forward(self, batch: Tensor) -> Tensor:
        return super().forward(batch[:, : self.size] if batch.shape[1] > self.size else batch)

    def update(self, batch: Tensor) -> None:
        self.pending += [batch[:, : self.size]] if self.size else []  # size is 0 for an image.
        if len(self.pending) * len(batch) >= self.block_size:
            block = torch.cat(self.pending).to(self.mean)
            median = block.median(dim=0).values
            deviation = (block - median).abs()
            spread = deviation.median(dim=0).values.maximum(self.variance.sqrt())
            sparse_spread = deviation.where(deviation > 0, math.nan).nanmedian(dim=0).values
            limit = 20 * spread.where(spread > 0, sparse_spread.nan_to_num())
            # Beyond the limit, drop the extreme value, which may be a sentinel, and clip the
            # others. If those recur, the variance grows until it covers them.
            is_extreme = deviation > limit.maximum(0.9 * deviation.amax(dim=0))
            super().update(median.where(is_extreme, block.clamp(median - limit, median + limit)))
            # At unit variance, features that are mostly 0, such as contact forces, would dominate.
            self.nonzero_count.add_(block.count_nonzero(dim=0))
            self.scale.mul_((self.nonzero_count / self.count).clamp(min=self.sparse_scale))
            self.pending, self.block_size = [], min(max(64, int(self.count) // 16), 1024)


# Environments

type EnvFn = Callable[[], gym.Env]


def make_env(args: Args, env_fn: EnvFn | None, **kwargs: Any) -> gym.Env:
    if env_fn:
        require(callable(env_fn), "env_fn must be a function, such as lambda: MyEnv()")
        env = env_fn()
    else:
        require(args.env_id != "env_fn", "--env-id: this run needs its env_fn; pass it from Python")
        sys.path += [] if "" in sys.path else [""]  # my_module may be in the working directory
        options = {"max_episode_steps": args.max_episode_steps or None, "disable_env_checker": True}
        errors = gym.error.Error, ImportError, TypeError, ValueError
        flags = f"--env-id {args.env_id} and --env-kwargs" + " for --capture-video" * bool(kwargs)
        with convert_errors(f"check {flags}", *errors):
            env = gym.make(args.env_id, **options | args.env_kwargs | kwargs)
    expected = "a single gymnasium.Env, not a vector or an old gym environment"
    require(isinstance(env, gym.Env), f"env_fn must return {expected}; got {type(env).__name__}")
    limit = get_time_limit(env)
    message = f"--max-episode-steps cannot exceed the environment's own TimeLimit of {limit}"
    require(args.max_episode_steps <= limit, message)
    return gym.wrappers.TimeLimit(env, args.max_episode_steps) if args.max_episode_steps else env


def get_time_limit(env: gym.Env) -> float:
    limit = env._max_episode_steps if isinstance(env, gym.wrappers.TimeLimit) else math.inf
    return min(limit, get_time_limit(env.env)) if isinstance(env, gym.Wrapper) else limit


class FlatEnv(gym.Wrapper):
    """Validates and flattens what one environment returns. The action None skips a step."""

    def __init__(self, args: Args, env_fn: EnvFn | None, seed: int, **kwargs: Any) -> None:
        seed_generators(seed)  # Some environments draw from the global generators.
        super().__init__(make_env(args, env_fn, **kwargs))
        self.time_limit, self.instance_id = get_time_limit(self), (os.getpid(), id(self.unwrapped))
        errors = TypeError, LookupError, AttributeError, ValueError
        with convert_errors("--env-id breaks gymnasium's API, or has the old gym API", *errors):
            obs, info = self.env.reset(seed=seed)  # A reset may change the spaces.
            raw_spaces = self.env.observation_space, self.env.action_space
            is_discrete = not isinstance(self.env.action_space, spaces.Box)
            use_masks = is_discrete and getattr(args, "action_masks", False)
            self.get_mask = lambda info: info.get("action_mask") if use_masks else None
            if use_masks and self.has_wrapper_attr("action_masks"):
                get_attribute = partial(self.get_wrapper_attr, "action_masks")
                self.get_mask = lambda _: x() if callable(x := get_attribute()) else x
            self.description = *map(serialize_space, raw_spaces), self.get_mask(info) is not None
            self.env_spec = EnvSpec(self.description, args)
            self.obs = self.env_spec.flatten(obs, self.get_mask(info))
        # A vector environment allocates by these spaces, and never reads their bounds.
        self.observation_space = spaces.Box(0, 1, self.obs.shape, self.obs.dtype.type)
        self.action_space = spaces.Box(0, 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        obs, info = self.env.reset(seed=seed)
        if serialize_space(space := self.env.action_space) != self.description[1]:
            raise ConfigError(f"reset changed action_space {self.env_spec.action_space} to {space}")
        self.obs = self.env_spec.flatten(obs, self.get_mask(info))
        return self.obs, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if action is None:
            return self.obs, 0.0, False, False, {}
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            require("expected 5, got 4" not in str(error), "--env-id has the old gym API in step")
            raise
        try:
            part = "terminated or truncated"
            terminated, truncated = bool(terminated), bool(truncated)
            part, mask = "observation", None if terminated else self.get_mask(info)
            self.obs = self.env_spec.flatten(obs, mask, terminated or truncated)
            part = "reward"
            if type(reward) is not float and np.size(reward) != 1:
                raise ValueError(f"expected a scalar, got shape {np.shape(reward)}")
            reward = float(np.asarray(reward).item())
        except (TypeError, LookupError, ValueError) as error:
            raise ConfigError(f"step returned an invalid {part}: {error!r}") from error
        if mask is not None and not self.env_spec.is_masked:
            raise ConfigError("step returned an action_mask, so reset must return one too")
        if not math.isfinite(reward):
            raise FloatingPointError(f"the environment's reward is {reward}")
        if info:  # A vector environment would merge a dict's values, and may have to pickle them.
            info = {"numbers": [(key, float(x)) for key, x in info.items() if is_number(x)]}
        return self.obs, reward, terminated, truncated, info


def is_number(value: Any) -> bool:
    return isinstance(value.item() if getattr(value, "ndim", None) == 0 else value, Real)


def run_worker(index: int, *arguments: Any) -> None:
    """Gymnasium's worker, but it ends only with the trainer, and its errors can be pickled."""

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    def send_error(error: tuple, put: Callable = arguments[4].put) -> None:
        known = {"ConfigError": ConfigError, "FloatingPointError": FloatingPointError}
        put((index, known.get(error[1].__name__, RuntimeError), str(error[2]), error[3]))

    arguments[4].put = send_error  # of the error queue
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    gym.vector.async_vector_env._async_worker(index, *arguments)


class Envs:
    """The training environments. Each resets as soon as its episode ends."""

    def __init__(self, args: Args, env_fn: EnvFn | None) -> None:
        env_fns = [partial(FlatEnv, args, env_fn, x) for x in make_seeds(args.num_envs, args.seed)]
        async_class = partial(gym.vector.AsyncVectorEnv, worker=run_worker)
        vector_class: Any = async_class if args.async_envs else gym.vector.SyncVectorEnv
        self.vector = vector_class(env_fns, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
        self.args, self.signals = args, SignalGuard()
        self.spec = EnvSpec(self.vector.get_attr("description")[0], args)
        self.time_limit = self.vector.get_attr("time_limit")[0]
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.obs = np.empty(0)  # [env, feature]: the observations to act on
        self.episodes: list[tuple[float, int, dict]] = []  # Just finished: return, length and info.
        self.returns, self.lengths, self.reward_bounds = np.zeros((3, args.num_envs))
        self.longest_episode = 0

    def step(self, action: np.ndarray, active: np.ndarray | None = None) -> tuple[Any, ...]:
        """Return arrays of next_obs, reward, terminated and truncated, and each info's numbers.

        At an episode's end, next_obs is its last observation and `self.obs` starts the next one.
        Environments that are not `active` take no step, and their reward is 0.
        """
        actions = self.spec.split_actions(action)
        if active is not None:
            actions = [each if is_on else None for each, is_on in zip(actions, active.tolist())]
            if self.time_limit == math.inf and self.lengths.max() > 100_000:
                raise ConfigError("an episode has passed 100,000 steps; set --max-episode-steps")
        with self.signals:
            self.obs, reward, terminated, truncated, info = self.vector.step(actions)
        next_obs, self.episodes = self.obs.copy(), []
        infos = [dict(each or ()) for each in info.get("numbers", [()] * len(reward))]
        clipped_reward = self.clip_rewards(reward) if self.args.scale_rewards else reward
        self.returns += reward
        self.lengths += 1 if active is None else active
        for index in info["_final_obs"].nonzero()[0] if "final_obs" in info else ():
            numbers = info["final_info"].get("numbers", [()] * len(reward))[index]
            next_obs[index], infos[index] = info["final_obs"][index], dict(numbers or ())
            self.episodes.append((self.returns[index], int(self.lengths[index]), infos[index]))
            self.longest_episode = max(self.longest_episode, int(self.lengths[index]))
            self.returns[index] = self.lengths[index] = 0
        return next_obs, clipped_reward, terminated, truncated, infos

    def clip_rewards(self, reward: np.ndarray) -> np.ndarray:
        """Clip a reward that is over 2,000 times the largest so far (more, late in an episode).

        Each clipping triples that environment's bound, so a reward that keeps recurring is kept.
        """
        bounds, magnitude = self.reward_bounds, np.abs(reward)
        if not np.count_nonzero(magnitude > bounds):
            return reward
        is_outlier = (bounds > 0) & (magnitude > bounds * (20 * self.lengths).clip(2_000, 50_000))
        largest = magnitude.max(where=~is_outlier, initial=0)
        bounds[:] = np.where(is_outlier, 3 * bounds, bounds).clip(min=largest)
        for value, bound in zip(reward[is_outlier], bounds[is_outlier]):
            print(f"Clipped the outlier reward {value:g} to magnitude {bound:g}", file=sys.stderr)
        return reward.clip(-bounds, bounds)

    def close(self) -> None:
        with suppress(OSError, EOFError, AttributeError, RuntimeError):  # A worker may have died.
            self.vector.close(timeout=1)
        self.vector.close(terminate=True)


def make_seeds(count: int, *key: int) -> list[int]:
    """Return seeds that are independent of those of any other key."""
    return np.random.default_rng(key).integers(2**31, size=count).tolist()


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for generator in torch.cuda.default_generators:  # Empty until CUDA is initialized.
        generator.manual_seed(seed)


def preserve_global_state(thread_count: int) -> ExitStack:
    """Use `thread_count` threads. On exit, restore the count and the global random generators."""
    stack = ExitStack()
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    stack.enter_context(torch.random.fork_rng(devices=range(len(torch.cuda.default_generators))))
    torch.set_num_threads(thread_count)
    return stack


class SignalGuard:
    """Defers a stop signal until the code is inside `with guard:`, so no update is left partial."""

    number, is_interruptible = 0, False

    def __enter__(self) -> None:
        self.is_interruptible = not self.number
        if number := self.number:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def __exit__(self, *_: object) -> None:
        self.is_interruptible = False

    def handle_signal(self, number: int, _: object) -> None:
        self.number = number
        if self.is_interruptible:
            self.__enter__()

    def install_handlers(self, stack: ExitStack) -> None:
        """Replace only the default handlers, so that SIGHUP stays ignored under nohup."""
        for number in [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                stack.callback(signal.signal, number, signal.signal(number, self.handle_signal))
        reader, writer = socket.socketpair()
        stack.enter_context(writer).setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        threading.Thread(target=self.repeat_signals, args=[reader], daemon=True).start()

    def repeat_signals(self, wakeup_socket: socket.socket) -> None:
        """A signal that arrives just before a blocking call does not end it. A second one does."""
        with wakeup_socket:
            while received := wakeup_socket.recv(1):
                if signal.getsignal(received[0]) == self.handle_signal and not self.number:
                    signal.pthread_kill(threading.main_thread().ident or 0, received[0])


# Logging, evaluation and checkpoints

FORMAT = 2  # of policy.pt and checkpoint.pt
SAVE_SECONDS = 30


class Logger:
    """Writes TensorBoard events, and prints progress."""

    def __init__(self, args: Args, run_dir: Path, step: int) -> None:
        self.args, self.first_step, self.step = args, step, step
        self.start_time = self.print_time = time.monotonic()
        self.metrics: dict[str, Tensor | float] = {}
        self.recent_returns: deque[float] = deque(maxlen=20)
        purge_step = step + 1 if step else 0  # Hides what a killed run logged after its checkpoint.
        self.writer = SummaryWriter(run_dir, purge_step=purge_step, max_queue=1000, flush_secs=2)
        lines = [f"    {name} = {value!r}" for name, value in serialize_args(args).items()]
        self.writer.add_text("hyperparameters", "\n".join(lines), step)

    def record(self, **metrics: Tensor | float) -> None:
        """Set values to log as losses/NAME. They are read only every --log-interval steps."""
        self.metrics |= metrics

    def write(self, step: int, episodes: list[tuple[float, int, dict]]) -> None:
        # TensorBoard keeps one point for each step, so simultaneous episodes take adjacent steps.
        for end, (episode_return, length, info) in enumerate(episodes, step - len(episodes) + 1):
            self.recent_returns.append(episode_return)
            self.writer.add_scalar("charts/episodic_return", episode_return, end)
            self.writer.add_scalar("charts/episodic_length", length, end)
            for name, value in info.items():
                self.writer.add_scalar(f"info/{name}", value, end)
        previous_step, self.step = self.step, step
        is_last = step >= self.args.total_timesteps
        speed = (step - self.first_step) / (time.monotonic() - self.start_time + 1e-9)
        if is_last or step // self.args.log_interval > previous_step // self.args.log_interval:
            check_finite(self.metrics, "losses")
            for name, metric in self.metrics.items():
                self.writer.add_scalar(f"losses/{name}", torch.as_tensor(metric).detach(), step)
            self.writer.add_scalar("charts/SPS", speed, step)
        if is_last or time.monotonic() > self.print_time + 3:
            self.print_time, total = time.monotonic(), max(self.args.total_timesteps, step)
            mean = f"{np.mean(self.recent_returns):.4g}" if self.recent_returns else "-"
            left = timedelta(seconds=round((total - step) / speed))
            progress = f"{step / total:4.0%} | step {step:,} | return {mean}"
            print(f"{progress} | {speed:,.0f} steps/s | {left} left", flush=True)


def run_episode(policy: Policy, env: Any, seed: int, longest_episode: int) -> tuple[float, int]:
    """Run the deterministic policy for one episode. Return its return and its length."""
    limit = env.time_limit if env.time_limit < math.inf else max(1_000, 2 * longest_episode)
    obs, episode_return = env.reset(seed=seed)[0], 0.0
    for length in range(1, limit + 1):
        obs, reward, terminated, truncated, _ = env.step(infer_action(policy, obs, True))
        episode_return += reward
        if terminated or truncated:
            return episode_return, length
    print(f"Stopped an evaluation episode at {limit:,} steps; see --max-episode-steps")
    return episode_return, limit


class Checkpointer:
    """Restores and saves the training state, and keeps the policy that evaluates best."""

    def __init__(self, envs: Envs, eval_env: FlatEnv | None, logger: Logger, source: dict) -> None:
        self.envs, self.eval_env, self.logger, self.source = envs, eval_env, logger, source
        self.args, self.run_dir, self.step = logger.args, Path(logger.writer.log_dir), logger.step
        self.parts: dict[str, Any] = {}
        self.best: dict[str, Any] = {"score": -math.inf}  # the contents of policy.pt
        self.save_time, self.target_reached = time.monotonic() + SAVE_SECONDS, False
        self.seeds = make_seeds(self.args.eval_episodes or 10, self.args.seed, 0)
        self.evaluated_step, self.eval_step_count, self.eval_cost = -1, 0, 0

    def restore(self, **parts: Any) -> int:
        """Register what to save, and load it for --resume or --init-from. Return the step."""
        for name, part in parts.items():
            if name in self.source and (self.args.resume or isinstance(part, nn.Module)):
                state = self.source[name]
                if isinstance(part, torch.optim.Optimizer):  # The current learning rates stay.
                    state = part.state_dict() | {"state": copy.deepcopy(state["state"])}
                with convert_errors(f"the saved {name} does not fit this script", RuntimeError):
                    part.load_state_dict(state)
        self.source.clear()  # Unmaps the file.
        if self.eval_env and (self.run_dir / "policy.pt").exists():
            try:
                policy, saved = restore_policy(self.run_dir)
            except ConfigError as error:
                print(f"The next evaluation replaces policy.pt: {error}", file=sys.stderr)
            else:  # The environment may have changed, so the saved score is not comparable.
                self.evaluate(policy, saved["step"])
        self.parts, self.logger.start_time = parts, time.monotonic()
        return self.step

    def evaluate_and_save(self, step: int, is_final: bool = False) -> None:
        """Evaluate and save, if either is due."""
        args, previous_step, self.step = self.args, self.step, step
        interval = EVAL_INTERVAL if args.eval_interval is None else args.eval_interval
        is_due = interval and step // interval > previous_step // interval
        if is_due and args.eval_interval is None:  # This and the final one must fit into training.
            length = self.envs.longest_episode or min(self.envs.time_limit, 1_000)
            cost = max(self.eval_cost, length * len(self.seeds))
            is_due = self.eval_step_count + cost <= min(step, args.total_timesteps - cost)
        if (is_due or is_final) and self.eval_env and self.evaluated_step != step:
            check_finite(self.parts["policy"].state_dict(), "policy")
            score = self.evaluate(copy.deepcopy(self.parts["policy"]).cpu().eval(), step)
            self.logger.writer.add_scalar("eval/episodic_return", score, step)
            self.evaluated_step = step
            self.target_reached = args.target_return is not None and score >= args.target_return
        if is_final or time.monotonic() > self.save_time:
            self.save()

    def evaluate(self, policy: Policy, step: int) -> float:
        """By default, the first evaluation takes fewer episodes if the run is too short for ten."""
        returns, cost, total = [], 0, self.args.total_timesteps
        is_flexible = not self.args.eval_episodes and not self.eval_cost
        with self.envs.signals, preserve_global_state(self.args.threads):
            for seed in self.seeds:
                outcome = run_episode(policy, self.eval_env, seed, self.envs.longest_episode)
                returns.append(outcome[0])
                cost += outcome[1]
                if is_flexible and cost + outcome[1] > (total if step >= total else total / 2):
                    break
        self.seeds, score = self.seeds[: len(returns)], sum(returns) / len(returns)
        self.eval_cost, self.eval_step_count = cost, self.eval_step_count + cost
        if score >= self.best["score"]:  # Of two equal policies, the later has trained longer.
            self.best = {"policy": policy.state_dict(), "score": score, "step": step}
            self.save_atomic("policy.pt", self.best)
        return score

    def save(self) -> None:
        start_time = time.monotonic()
        states = {name: part.state_dict() for name, part in self.parts.items()}
        check_finite({"losses": self.logger.metrics} | states, "state")
        self.save_atomic("checkpoint.pt", states)
        self.save_atomic("policy.pt", {"policy": states["policy"]} | self.best)  # best or latest
        # A slow save delays the next one, so that saving takes at most 2% of the time.
        self.save_time = time.monotonic() + max(SAVE_SECONDS, 50 * (time.monotonic() - start_time))

    def save_atomic(self, name: str, contents: dict[str, Any]) -> None:
        """A crash or a full disk leaves the previous file intact."""
        envs, partial_path = self.envs, self.run_dir / f"{name}.partial"
        header = {"format": FORMAT, "algorithm": ALGORITHM, "args": serialize_args(self.args)}
        header |= {"spaces": envs.spec.description, "longest_episode": envs.longest_episode}
        header |= {"step": self.step, "reward_bound": float(envs.reward_bounds.min())}
        try:
            with open(partial_path, "wb") as file:
                torch.save(header | contents, file)
                file.flush()
                os.fsync(file.fileno())
            partial_path.replace(self.run_dir / name)
        except (OSError, RuntimeError) as error:
            raise OSError(f"cannot write {partial_path}; is the disk full or read-only?") from error
        finally:
            partial_path.unlink(missing_ok=True)


def check_finite(value: Any, name: str) -> None:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            check_finite(item, f"{name}/{key}")
    elif torch.is_tensor(value) and value.numel() and value.is_floating_point():
        extremes = torch.stack(value.aminmax())  # Unlike isfinite, this copies no replay buffer.
        if not extremes.isfinite().all():
            raise FloatingPointError(f"{name} contains NaN or infinity; lower the learning rates")


@contextmanager
def open_run(
    args: Args, env_fn: EnvFn | None, eval_env_fn: EnvFn | None
) -> Iterator[tuple[Envs, Logger, Checkpointer]]:
    """Set up a run, and save it however the `with` block ends."""
    validate_args(args)
    require(not args.play, "--play does not train; call play(args), not train(args)")
    args = replace(args, env_id="env_fn") if env_fn else args
    if args.cuda and torch.cuda.is_available():
        torch.cuda.init()
    elif args.cuda:
        print("--cuda: no GPU was found, so this run is on the CPU", file=sys.stderr)
    with preserve_global_state(args.threads) as stack:
        record_video(args, eval_env_fn or env_fn, run_dir=None)  # Fail now, not after training.
        envs = stack.enter_context(closing(Envs(args, env_fn)))
        eval_env = None
        if args.eval_episodes != 0:
            eval_env = stack.enter_context(FlatEnv(args, eval_env_fn or env_fn, args.seed))
        validate_envs(envs, eval_env)
        run_dir, source = lock_run_directory(args, envs.spec, stack)
        step = source["step"] if args.resume else 0
        if args.resume:
            envs.longest_episode = source["longest_episode"]
            envs.reward_bounds += source["reward_bound"]
        logger = Logger(args, run_dir, step)
        stack.enter_context(logger.writer)
        checkpointer = Checkpointer(envs, eval_env, logger, source)
        if threading.current_thread() is threading.main_thread():
            envs.signals.install_handlers(stack)
        # The step is in the key, so that a resumed run does not repeat its first episodes.
        seed, *env_seeds = make_seeds(1 + args.num_envs, args.seed, step, 1)
        seed_generators(seed)
        with envs.signals:
            envs.obs, _ = envs.vector.reset(seed=env_seeds)
        print(f"Training in {run_dir}", flush=True)
        try:
            yield envs, logger, checkpointer
            checkpointer.evaluate_and_save(checkpointer.step, is_final=True)
        except BaseException as error:
            if isinstance(error, FloatingPointError):
                error.args = (f"after step {checkpointer.step:,}, {error}",)
            if checkpointer.step > step:
                with suppress(FloatingPointError):  # Diverged weights never replace good ones.
                    checkpointer.save()
                print(f"To continue: {format_command(args, 'resume', run_dir)}", file=sys.stderr)
            elif not args.resume and not args.run_dir:  # The new directory holds no run.
                stack.close()
                shutil.rmtree(run_dir, ignore_errors=True)
            raise
    record_video(args, eval_env_fn or env_fn, run_dir)
    print_summary(logger, checkpointer)


def validate_envs(envs: Envs, eval_env: FlatEnv | None) -> None:
    descriptions, ids = map(envs.vector.get_attr, ["description", "instance_id"])
    if eval_env:
        descriptions, ids = (*descriptions, eval_env.description), (*ids, eval_env.instance_id)
    require(len(set(ids)) == len(ids), "env_fn must return a new instance, as lambda: MyEnv() does")
    require_same_spaces("the environment's instances have different spaces", *descriptions)
    Policy(envs.spec, envs.args)  # It refuses the action spaces that it does not support.


def lock_run_directory(args: Args, spec: EnvSpec, stack: ExitStack) -> tuple[Path, dict]:
    """Return the directory, and the checkpoint that the run starts from, if any."""
    name = f"{args.env_id}__{ALGORITHM}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    default = Path("runs", re.sub(r"[^\w.-]", "_", name))
    run_dir = Path(args.resume or args.run_dir or default).expanduser()
    flag = "--resume" if args.resume else "--init-from" if args.init_from else "--run-dir"
    with convert_errors("--run-dir or --resume must be writable and not in use", OSError):
        stack.enter_context(FileLock(run_dir / "lock", blocking=False))
    has_run = (run_dir / "policy.pt").exists() or (run_dir / "checkpoint.pt").exists()
    require(args.resume or not has_run, f"--run-dir {run_dir} contains a run; see --resume")
    if not (source_dir := args.resume or args.init_from):
        return run_dir, {}
    saved, settings = load_checkpoint(source_dir, "checkpoint.pt"), serialize_args(args)
    require_same_spaces(f"{flag}: the spaces have changed", saved["spaces"], spec.description)
    immutable = {"hidden_size", "joint_actions", "normalize_observations", "scale_rewards"}
    immutable |= set(IMMUTABLE_ON_RESUME)
    if args.resume:  # A replay buffer stores the discounts.
        immutable |= {"env_id", "env_kwargs", "gamma" if "replay" in saved else "env_id"}
    for name in sorted(immutable & settings.keys() & saved["args"].keys()):
        is_same = saved["args"][name] == settings[name]
        require(is_same, f"{format_flag(name)} cannot change with {flag}")
    minimum = min(saved["step"], saved["args"]["total_timesteps"]) if args.resume else 0
    require(args.total_timesteps >= minimum, f"--total-timesteps includes {minimum:,} done steps")
    return run_dir, saved


def print_summary(logger: Logger, checkpointer: Checkpointer) -> None:
    args, best, returns = logger.args, checkpointer.best["score"], list(logger.recent_returns)
    if checkpointer.target_reached:
        print(f"Reached --target-return {args.target_return:g} at step {logger.step:,}")
    elif logger.step > logger.first_step and not logger.metrics:
        print("No update took place; raise --total-timesteps, or set --max-episode-steps")
    if checkpointer.eval_env:
        if returns and (mean := np.mean(returns)) - best > max(abs(mean) / 2, np.std(returns)):
            advice = "try load_policy(run_dir, deterministic=False)"
            print(f"Evaluation is far below the training return of {mean:.4g}; {advice}")
        print(f"Best evaluation: {best:.6g}")
    print(f"Run directory: {checkpointer.run_dir}")
    print(f"To play it: {format_command(args, 'play', checkpointer.run_dir)}", flush=True)


def format_command(args: Args, option: str, run_dir: Path) -> str:
    if args.env_id == "env_fn":
        return f"{'play' if option == 'play' else 'train'}(Args({option}={str(run_dir)!r}), env_fn)"
    script = ["-m", f"{__package__}.{Path(__file__).stem}"] if __package__ else [__file__]
    return shlex.join(["python", *script, format_flag(option), str(run_dir)])


# Saved policies


def load_checkpoint(run_dir: str | Path, name: str) -> dict[str, Any]:
    path = Path(run_dir).expanduser() / name
    flags = "--resume or --init-from" if name == "checkpoint.pt" else "--play or load_policy"
    with convert_errors(f"{flags} needs a run directory with an intact {name}", Exception):
        with zipfile.ZipFile(path) as archive:
            require(not archive.testzip(), f"{flags}: {path} is corrupt; its checksum differs")
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        algorithm, version = saved["algorithm"], saved["format"]
    require(algorithm == ALGORITHM, f"{flags}: {path} is from another script; use {algorithm}.py")
    require(version <= FORMAT, f"{flags}: {path} has format {version}; use a newer {ALGORITHM}.py")
    return migrate_format_1(saved) if version == 1 else saved


def restore_policy(run_dir: str | Path) -> tuple[Policy, dict[str, Any]]:
    saved = load_checkpoint(run_dir, "policy.pt")
    args = Args(**select_fields(saved["args"] | {"init_from": None}))  # Its source may be gone.
    with preserve_global_state(torch.get_num_threads()):
        policy = Policy(EnvSpec(saved["spaces"], args), args)
    with convert_errors("the saved policy does not fit this script's Policy", RuntimeError):
        policy.load_state_dict(saved["policy"])
    return policy.eval(), saved


def infer_action(policy: Policy, obs: np.ndarray, deterministic: bool) -> Any:
    action = policy.select_action(torch.from_numpy(obs[None]), deterministic)
    return policy.spec.split_actions(action.numpy())[0]


def load_policy(run_dir: str | Path, deterministic: bool = True) -> Callable[..., Any]:
    """Load a run's best policy on the CPU. It maps a raw observation to an action for env.step."""
    policy, _ = restore_policy(run_dir)

    def select_action(observation: Any, action_mask: Any = None) -> Any:
        return infer_action(policy, policy.spec.flatten(observation, action_mask), deterministic)

    return select_action


def export_policy(run_dir: str | Path) -> Path:
    """Save the best policy, deterministic and batched, as a file for `torch.export.load`."""
    policy, _ = restore_policy(run_dir)
    spec, path = policy.spec, Path(run_dir).expanduser() / "policy.pt2"

    class ExportedPolicy(nn.Sequential):
        def forward(self, *inputs: Tensor) -> Tensor:
            obs = torch.cat([each.to(inputs[0].dtype) for each in inputs], dim=1)
            return spec.decode(policy.select_action(obs, deterministic=True)).to(action_dtype)

    vars(spec).update({k: torch.tensor(v) for k, v in vars(spec).items() if type(v) is np.ndarray})
    action_dtype = getattr(torch, spec.action_space.dtype.name)
    is_double = any(space.dtype == np.float64 for _, space, _ in spec.leaves)
    obs = torch.zeros(2, spec.obs_dim, dtype=torch.float64 if is_double else torch.float32)
    inputs = (obs, torch.ones(2, spec.mask_dim, dtype=torch.bool))[: 1 + spec.is_masked]
    shapes = (({0: torch.export.Dim("batch")},) * len(inputs),)
    module = ExportedPolicy(policy.requires_grad_(False))
    torch.export.save(torch.export.export(module, inputs, dynamic_shapes=shapes), path)
    return path


def play(args: Args, env_fn: EnvFn | None = None) -> float:
    """Evaluate the policy saved in `args.play` on new episodes, and return its mean return."""
    validate_args(args)
    policy, saved = restore_policy(run_dir := Path(str(args.play)).expanduser())
    args = replace(args, env_kwargs=saved["args"]["env_kwargs"] | args.env_kwargs)
    seeds = make_seeds(args.eval_episodes or 10, args.seed, 0, 2)
    with preserve_global_state(args.threads), FlatEnv(args, env_fn, args.seed) as env:
        require_same_spaces("--play: the spaces have changed", saved["spaces"], env.description)
        returns = [run_episode(policy, env, seed, saved["longest_episode"])[0] for seed in seeds]
    score = sum(returns) / len(returns)
    print(f"Mean return over {len(seeds)} episodes: {score:.6g}")
    record_video(args, env_fn, run_dir)
    return score


def record_video(args: Args, env_fn: EnvFn | None, run_dir: Path | None) -> None:
    """With --capture-video, record the best policy. Without `run_dir`, only check the setup."""
    if not args.capture_video:
        return
    with preserve_global_state(args.threads) as stack:
        with convert_errors("--capture-video needs moviepy and render_mode='rgb_array'", Exception):
            from gymnasium.utils.save_video import save_video

            env = stack.enter_context(FlatEnv(args, env_fn, args.seed, render_mode="rgb_array"))
            require(np.ndim(env.render()) == 3, "--capture-video needs render_mode='rgb_array'")
        if run_dir:
            env.env = recorder = gym.wrappers.RenderCollection(env.env)
            policy, saved = restore_policy(run_dir)
            run_episode(policy, env, args.seed, saved["longest_episode"])
            save_video(recorder.frame_list, str(run_dir), fps=env.metadata.get("render_fps", 30))
            print(f"Video: {run_dir / 'rl-video-episode-0.mp4'}")


# Settings and the command line


class ConfigError(ValueError):
    """A setting or an environment that cannot be used. The exit status is 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ConfigError(message)


@contextmanager
def convert_errors(message: str, *error_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except error_types as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        origin = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        raise ConfigError(f"{message}: {' '.join(str(error).split())} ({origin})") from error


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def select_fields(settings: dict[str, Any]) -> dict[str, Any]:
    return {each.name: settings[each.name] for each in fields(Args) if each.name in settings}


def serialize_args(args: Args) -> dict[str, Any]:
    """Return the settings that a run's files keep, as JSON data."""
    transient = "run_dir", "resume", "play", "capture_video", "resolved_for"
    settings = {name: value for name, value in vars(args).items() if name not in transient}
    convert = lambda x: x.item() if isinstance(x, np.generic) else os.fspath(x)  # noqa: E731
    with convert_errors("--env-kwargs must be JSON data; for other objects, use env_fn", TypeError):
        return json.loads(json.dumps(settings, default=convert))


def resolve_defaults(args: Args, **explicit: Any) -> None:
    """Args.__init__: explicit settings override TEXTBOOK, which overrides a saved run's."""
    inherited = {}
    for option in ["init_from", "play", "resume"]:
        if explicit.get(option) and "resolved_for" not in explicit:
            name = "policy.pt" if option == "play" else "checkpoint.pt"
            inherited = load_checkpoint(explicit[option], name)["args"]
            if option == "init_from":  # These settings were chosen for the source's task.
                inherited["target_return"] = None
                if explicit.get("env_id", inherited["env_id"]) != inherited["env_id"]:
                    inherited |= {"env_kwargs": {}, "max_episode_steps": 0}
    if explicit.get("textbook") and not inherited.get("textbook"):
        inherited |= TEXTBOOK
    dataclass_init(args, **select_fields(inherited) | explicit)
    # dataclasses.replace copies resolved_for, so validate_args detects a late change of textbook.
    args.resolved_for = (*(args.resolved_for[:1] or [args.textbook]), args.resume, args.play)


dataclass_init, Args.__init__ = Args.__init__, resolve_defaults  # type: ignore[method-assign,assignment]

# Regular expressions for the names of the numeric fields of Args, by their allowed range.
FRACTIONS = "gamma|tau|noise_persistence|sparse_scale"
POSITIVES = "total_timesteps|num_envs|threads|log_interval|hidden_(size|layers)|(batch|buffer)_size"
POSITIVES += "|value_steps|(policy|update)_frequency|n_step|(policy|value|q|alpha)_lr|recency"
POSITIVES += "|initial_std|mean_scale|warmup_repeat"
NON_NEGATIVES = "seed|eval_(interval|episodes)|(max_episode|lr_decay)_steps|learning_starts"
NON_NEGATIVES += "|n_step_patience|output_gain|ent_coef|alpha|target_entropy_scale"


def validate_args(args: Args) -> None:
    """Convert settings as people type them (1e6, JSON text), and refuse any out of range."""
    for name, hint in get_type_hints(Args).items():
        value, flag = getattr(args, name), format_flag(name)
        if value is not None and hint in (int, int | None):
            require(value % 1 == 0, f"{flag} must be an integer, not {value}")
            setattr(args, name, int(value))
        if re.fullmatch(FRACTIONS, name):
            require(0 <= value <= 1, f"{flag} must be between 0 and 1, not {value}")
        elif re.fullmatch(POSITIVES, name):
            require(0 < value < math.inf, f"{flag} must be finite and above 0, not {value}")
        elif re.fullmatch(NON_NEGATIVES, name) and value is not None:
            require(0 <= value < math.inf, f"{flag} must be finite and at least 0, not {value}")
    with convert_errors("""--env-kwargs must be a JSON object, like '{"g": 9.8}'""", Exception):
        kwargs = args.env_kwargs
        args.env_kwargs = {**(json.loads(kwargs) if isinstance(kwargs, str) else kwargs)}
    message = "textbook, resume and play determine other settings; pass them to Args(...)"
    require(args.resolved_for == (args.textbook, args.resume, args.play), message)
    require("" not in (args.resume, args.play), "--resume and --play need a run directory")
    run_dirs = {Path(each) for each in (args.run_dir, args.resume, args.play) if each}
    require(len(run_dirs) <= 1, "give only one of --run-dir, --resume and --play")
    can_stop = args.target_return is None or args.eval_episodes != 0
    require(can_stop, "--target-return needs evaluations, which --eval-episodes 0 turns off")


def parse_args() -> Args:
    def parse_number(text: str) -> float:
        return int(number) if (number := float(text)).is_integer() else number

    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def get_parser(info: Any) -> Any:
        """Accept 1e6 as an int, and --env-kwargs as one word."""
        if info.type in (int, dict[str, Any]):
            name, parse = ("INT", parse_number) if info.type is int else ("JSON", str)
            return tyro.constructors.PrimitiveConstructorSpec(
                1, name, lambda words: parse(words[0]), lambda _: True, lambda value: [str(value)]
            )

    # The first pass finds which defaults apply. In the second, typed flags override them.
    parse = partial(tyro.cli, Args, registry=registry)
    typed = vars(parse(default=Args(env_id=""), add_help=False, return_unknown_args=True)[0])
    sources = "textbook", "resume", "play", "init_from", "env_id"
    return parse(default=Args(**{name: typed[name] for name in sources if typed[name]}))


def main() -> None:
    gc.freeze()  # Otherwise the garbage collector scans all of torch's objects repeatedly.
    torch.set_flush_denormal(True)  # Adam's moments decay into denormals, on which CPUs are slow.
    warnings.filterwarnings("ignore", ".*(out of date|render_mode='rgb_array'|pending call)")
    try:
        args = parse_args()
        play(args) if args.play else train(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except (ConfigError, FloatingPointError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)


if __name__ == "__main__":
    main()
