"""Train a peer: Stable-Baselines3 (sb3), sb3-contrib or SBX. It runs on Python 3.12 and later."""

import argparse
import importlib
import json
import math
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

MODULES = {"sb3": "stable_baselines3", "sb3-contrib": "sb3_contrib", "sbx": "sbx"}


class Recipe(NamedTuple):
    algorithm: str
    num_envs: int
    settings: dict[str, Any]
    normalize_observations: bool = False
    scale_rewards: bool = False


RECIPES = {
    # The first three are from hyperparams/ppo.yml and dqn.yml of DLR-RM/rl-baselines3-zoo.
    "cartpole": Recipe(
        "PPO",
        8,
        {
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "ent_coef": 0.0,
            "learning_rate": lambda remaining: 1e-3 * remaining,
            "clip_range": lambda remaining: 0.2 * remaining,
        },
    ),
    "lander-ppo": Recipe(
        "PPO",
        16,
        {"n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01},
    ),
    "lander-dqn": Recipe(
        "DQN",
        1,
        {
            "learning_rate": 6.3e-4,
            "batch_size": 128,
            "buffer_size": 50_000,
            "learning_starts": 0,
            "target_update_interval": 250,
            "gradient_steps": -1,
            "exploration_fraction": 0.12,
            "exploration_final_eps": 0.1,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
    ),
    # SBX's defaults and RL Zoo's warm-up. A call of 3 steps has one policy step, its policy delay.
    "crossq": Recipe("CrossQ", 1, {"learning_starts": 5_000, "train_freq": 3, "gradient_steps": 3}),
    "textbook": Recipe("SAC", 1, {}),  # The libraries' defaults are the paper's settings.
    "a2c": Recipe("A2C", 8, {}),
    # sac_continuous.py's defaults. get_settings adds those that depend on the task or library.
    "matched": Recipe(
        "SAC",
        1,
        {
            "batch_size": 128,
            "learning_rate": 1e-3,
            "gamma": 0.99,
            "tau": 0.02,
            "n_steps": 3,
            "ent_coef": "auto_0.01",
        },
        normalize_observations=True,
        scale_rewards=True,
    ),
    # actor_critic.py's environment count, network size, policy learning rate and scalings.
    "taxi": Recipe(
        "MaskablePPO",
        32,
        {"n_steps": 64, "batch_size": 256, "learning_rate": 1e-3, "ent_coef": 0.01},
        normalize_observations=True,
        scale_rewards=True,
    ),
}
# Where no episode terminates, sac_continuous.py's targets are one-step after 5,000 steps.
RECIPES["matched-one-step"] = RECIPES["matched"]._replace(
    settings=RECIPES["matched"].settings | {"n_steps": 1}
)


def get_settings(recipe_name: str, library: str, action_dim: int) -> dict[str, Any]:
    settings = dict(RECIPES[recipe_name].settings)
    if recipe_name.startswith("matched"):
        settings["learning_starts"] = min(1_000 * action_dim, 5_000)
        settings["policy_kwargs"] = {"net_arch": [128, 128]}
        settings["target_entropy"] = -0.5 * action_dim
        if library == "sbx":  # SB3's SAC has no layer normalization or policy delay.
            settings["policy_kwargs"]["layer_norm"] = True
            # As in ours, one call takes two critic steps and one policy step.
            settings |= {"policy_delay": 2, "train_freq": 2, "gradient_steps": 2}
    return settings


class TaxiWrapper(gym.ObservationWrapper):
    """Provides MaskablePPO's `action_masks`, and one-hot states that VecNormalize accepts."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 1, (gym.spaces.flatdim(env.observation_space),))

    def observation(self, observation: int) -> np.ndarray:
        return gym.spaces.flatten(self.env.observation_space, observation).astype(np.float32)

    def action_masks(self) -> np.ndarray:
        taxi: Any = self.unwrapped
        return taxi.action_mask(taxi.s).astype(bool)


def make_env(args: argparse.Namespace) -> gym.Env:
    env = gym.make(args.env_id, disable_env_checker=True, **args.env_kwargs)
    return TaxiWrapper(env) if args.recipe == "taxi" else env


def make_training_envs(args: argparse.Namespace) -> Any:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

    class ScaledRewards(VecNormalize):
        def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
            """Scale to a root mean square of 0.1, as ours do. The temperature has these units."""
            mean_square = self.ret_rms.var + self.ret_rms.mean**2
            return (0.1 * reward / np.sqrt(mean_square + self.epsilon)).astype(np.float32)

    recipe = RECIPES[args.recipe]
    vector_class = SubprocVecEnv if args.async_envs else DummyVecEnv
    count = args.num_envs or recipe.num_envs
    envs = make_vec_env(partial(make_env, args), count, args.seed, vec_env_cls=vector_class)
    if recipe.scale_rewards:  # With gamma 0, ret_rms holds the statistics of single rewards.
        return ScaledRewards(envs, norm_obs=recipe.normalize_observations, gamma=0.0)
    return envs


def evaluate_model(model: Any, env: Any, episode_count: int, seed: int) -> float:
    """Return the deterministic policy's mean return, from the initial states that ours use."""
    total_reward, normalizer = 0.0, model.get_vec_normalize_env()
    for episode_seed in np.random.default_rng((seed, 0)).integers(2**31, size=episode_count):
        obs, _ = env.reset(seed=int(episode_seed))
        done = False
        while not done:
            options = {"action_masks": env.action_masks()} if isinstance(env, TaxiWrapper) else {}
            obs = normalizer.normalize_obs(obs) if normalizer else obs
            action = model.predict(obs, deterministic=True, **options)[0]
            obs, reward, terminated, truncated, _ = env.step(action[()])  # 0-d array -> scalar
            total_reward, done = total_reward + float(reward), terminated or truncated
    return total_reward / episode_count


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=MODULES)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("--env-id", required=True)
    parser.add_argument("--env-kwargs", type=json.loads, default={})
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu", help="torch's device; JAX selects SBX's")
    parser.add_argument("--num-envs", type=int, help="default: the recipe's")
    parser.add_argument("--async-envs", action="store_true", help="use SubprocVecEnv")
    parser.add_argument("--total-timesteps", type=int, default=100_000)
    parser.add_argument("--eval-interval", type=int, default=0, help="0: no evaluation")
    parser.add_argument("--eval-episodes", type=int, default=10)
    parser.add_argument("--target-return", type=float, default=math.inf)
    return parser.parse_args()


def main() -> None:
    import torch

    args = parse_args()
    torch.set_num_threads(args.threads)
    library = importlib.import_module(MODULES[args.library])
    envs = make_training_envs(args)
    settings = get_settings(args.recipe, args.library, math.prod(envs.action_space.shape))
    algorithm = getattr(library, RECIPES[args.recipe].algorithm)
    model = algorithm("MlpPolicy", envs, seed=args.seed, device=args.device, **settings)
    eval_env = make_env(args) if args.eval_interval else None

    def should_continue(*_: object) -> bool:
        if eval_env is None or model.num_timesteps % args.eval_interval >= envs.num_envs:
            return True
        score = evaluate_model(model, eval_env, args.eval_episodes, args.seed)
        print(f"Evaluation: {score}", flush=True)
        return score < args.target_return

    model.learn(args.total_timesteps, callback=should_continue)
    envs.close()


if __name__ == "__main__":
    main()
