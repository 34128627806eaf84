"""A run does not affect its caller, and neither evaluation nor the budget affects learning."""

import contextlib
import random
import signal

import gymnasium as gym
import numpy as np
import pg
import pytest
import sac_continuous
import sac_discrete
import torch
from edge_case_envs import Callback, Match, UnitReward
from edge_case_support import make_env_fn, train_short
from support import SACS, SCRIPTS, assert_identical, load_checkpoint, parametrize_scripts
from torch.optim.optimizer import register_optimizer_step_pre_hook


class GlobalSeeding(Match):
    """Seeds and draws from the global generators, as many wrapped simulators do."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
        return super().reset(seed=seed)

    def get_observation(self):
        noise = random.random() + np.random.random() + torch.rand(1).item()
        return super().get_observation() + 0.1 * noise


def get_global_state():
    return {
        "random": random.getstate(),
        "numpy": repr(np.random.get_state()),
        "torch": torch.get_rng_state().tolist(),
        "threads": torch.get_num_threads(),
        "matmul": torch.backends.mkldnn.matmul.fp32_precision,
        "handlers": [signal.getsignal(number) for number in [signal.SIGINT, signal.SIGTERM]],
    }


def raise_error():
    raise OSError("the simulator lost its connection")


@parametrize_scripts(SCRIPTS)
@pytest.mark.parametrize("fails", [False, True])
def test_train_restores_the_callers_state(script, fails):
    env_fn = make_env_fn(script, GlobalSeeding)
    if fails:
        env_fn = make_env_fn(script, Callback, callback=raise_error, step=30)
    torch.set_num_threads(3)
    expected = get_global_state()
    with pytest.raises(OSError, match="connection") if fails else contextlib.nullcontext():
        train_short(script, env_fn)
    assert get_global_state() == expected


@parametrize_scripts([pg, sac_continuous])
def test_using_a_saved_policy_restores_the_callers_state(script):
    env_fn = make_env_fn(script, GlobalSeeding)
    run_dir = train_short(script, env_fn)
    torch.set_num_threads(3)
    expected = get_global_state()
    script.play(script.Args(play=run_dir), env_fn)
    script.load_policy(run_dir)(np.zeros(2))
    script.export_policy(run_dir)
    assert get_global_state() == expected


@parametrize_scripts(SCRIPTS)
def test_evaluation_does_not_change_training(script):
    env_fn = make_env_fn(script, GlobalSeeding)
    variants = [{"eval_interval": 0}, {"eval_interval": 14}, {"eval_episodes": 0}]
    policies = [
        load_checkpoint(train_short(script, env_fn, run_dir=f"run{index}", **settings))["policy"]
        for index, settings in enumerate(variants)
    ]
    assert_identical(policies[1], policies[0])
    assert_identical(policies[2], policies[0])


@parametrize_scripts(SCRIPTS)
def test_callers_generators_do_not_change_training(script):
    policies = []
    for seed in range(2):
        torch.manual_seed(seed)
        np.random.seed(seed)
        policies.append(load_checkpoint(train_short(script, run_dir=f"run{seed}"))["policy"])
    assert_identical(*policies)


@parametrize_scripts(SCRIPTS)
@pytest.mark.parametrize("terminates", [True, False])
def test_long_run_begins_like_a_short_one(script, terminates):
    """The warm-up and the n-step rule keep their defaults. An error stops the long run."""
    step_count, action_lists = 700, []
    for total_timesteps in [step_count, 1_000_000]:
        instances = []
        env_kwargs = {"callback": raise_error, "step": step_count + 1}
        env_fn = make_env_fn(script, Callback, instances, length=5 * terminates, **env_kwargs)
        settings = {"total_timesteps": total_timesteps, "num_envs": 1, "hidden_size": 8}
        with contextlib.suppress(OSError):
            script.train(script.Args(max_episode_steps=10, eval_interval=0, **settings), env_fn)
        action_lists.append(max((env.actions for env in instances), key=len)[:step_count])
    assert len(action_lists[0]) == step_count
    assert action_lists[0] == action_lists[1]


@parametrize_scripts(SACS)
def test_replay_of_truncated_episodes_does_not_depend_on_the_budget(script):
    """One-step episodes give the buffer its largest number of final observations."""
    action_lists = []
    for total_timesteps in [120, 1000]:
        instances = []
        env_fn = make_env_fn(script, UnitReward, instances)

        def stop_after_120_steps(env_fn=env_fn):
            env = gym.wrappers.TimeLimit(env_fn(), 1)
            return gym.wrappers.TransformReward(
                env, lambda reward: raise_error() if env.unwrapped.total_steps > 60 else reward
            )

        with contextlib.suppress(OSError):
            train_short(script, stop_after_120_steps, total_timesteps=total_timesteps, run_dir=None)
        action_lists.append(instances[0].actions[:60])
    assert action_lists[0] == action_lists[1]


def record_during_updates(script, function, **settings):
    results = []
    with register_optimizer_step_pre_hook(lambda *_: results.append(function())):
        train_short(script, total_timesteps=60, **settings)
    assert results
    return results


def get_matmul_precisions():
    return torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision


@parametrize_scripts(SCRIPTS)
def test_matrix_products_are_float32_on_this_cpu(script):
    matrix = torch.randn(128, 128)
    expected = matrix.double() @ matrix.double()
    errors = record_during_updates(script, lambda: (matrix @ matrix - expected).abs().max())
    assert max(errors) < 1e-3  # bfloat16 gives about 0.1


@parametrize_scripts(SCRIPTS)
@pytest.mark.parametrize("textbook", [False, True])
@pytest.mark.parametrize(
    "capabilities",
    [
        {"sse4a": False, "amx_bf16": True},
        {"sse4a": True, "avx512_f": True, "amx_bf16": True},
        {"bf16": True},
    ],
    ids=["intel_amx", "amd_amx", "arm"],
)
def test_reduced_precision_is_off_by_default(script, textbook, capabilities, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    for precisions in record_during_updates(script, get_matmul_precisions, textbook=textbook):
        assert set(precisions) <= {"ieee", "none"}


@parametrize_scripts(SACS)
def test_fast_matmul_applies_to_updates_and_not_to_the_environment(script, monkeypatch):
    capabilities = {"sse4a": False, "amx_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    precisions = record_during_updates(script, get_matmul_precisions, fast_matmul=True)
    assert set(precisions) == {("bf16", "tf32")}

    observed = []
    callback = lambda: observed.append(get_matmul_precisions())  # noqa: E731
    env_fn = make_env_fn(script, Callback, callback=callback, step=50)
    train_short(script, env_fn, fast_matmul=True, run_dir="second")
    assert set(observed) == {get_matmul_precisions()}


@pytest.mark.parametrize(("has_avx512", "expected"), [(True, "bf16"), (False, "ieee")])
def test_amd_uses_onednn_only_with_avx512(has_avx512, expected, monkeypatch):
    capabilities = {"sse4a": True, "avx512_f": has_avx512, "amx_bf16": False}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    precisions = record_during_updates(sac_discrete, get_matmul_precisions)
    assert set(precisions) == {(expected, "ieee")}
