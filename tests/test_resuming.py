"""Resuming restores all training state, and a changed flag takes effect or is rejected."""

import shutil
from functools import partial

import pytest
import torch
import toy_envs
from events import read_curves
from support import (
    MONTE_CARLO,
    POLICY_GRADIENTS,
    SACS,
    SCRIPTS,
    assert_identical,
    get_action_type,
    get_checkpoint_tensors,
    load_checkpoint,
    parametrize_scripts,
    resume_training,
    run_smoke_training,
    sac_continuous,
    sample_saved_replay,
)


def get_observation_count(checkpoint):
    (count,) = (x for name, x in checkpoint["policy"].items() if name.endswith("normalizer.count"))
    return count


@parametrize_scripts(SCRIPTS)
def test_all_state_is_restored(script):
    run_dir = run_smoke_training(script)
    before = get_checkpoint_tensors(run_dir)
    assert_identical(get_checkpoint_tensors(resume_training(script, run_dir)), before)


@parametrize_scripts(SCRIPTS)
def test_a_finished_run_is_extended_as_one_curve(command_line, script):
    run_dir = run_smoke_training(script, seed=5)
    observation_count = get_observation_count(load_checkpoint(run_dir))
    assert command_line(script, "--resume", run_dir, "--total-timesteps", "200")[0] == 0
    checkpoint = load_checkpoint(run_dir)
    assert (checkpoint["step"], checkpoint["args"]["seed"]) == (200, 5)
    assert 0 < observation_count < get_observation_count(checkpoint) <= 200
    steps = [step for step, _ in read_curves(run_dir)["charts/episodic_return"]]
    assert steps == sorted(set(steps)) and len(steps) == 40
    if script in SACS:  # no second warm-up, and a buffer that grew with the run
        assert checkpoint["q_optimizer"]["state"][0]["step"] == 200 - 40
        assert len(checkpoint["replay"]["rows"]) == 200


@parametrize_scripts(SCRIPTS)
def test_resuming_after_sigkill_purges_stale_events_and_keeps_the_best_policy(script):
    def make_eval_env_fn(*scores):
        """A resumed run evaluates the saved best policy first, and its last policy at the end."""
        return partial(toy_envs.ScriptedReturns, iter(scores), acts=get_action_type(script))

    run_dir = run_smoke_training(script, None, make_eval_env_fn(1), eval_episodes=1)
    shutil.copy(run_dir / "checkpoint.pt", "earlier.pt")
    resume_training(script, run_dir, None, make_eval_env_fn(1, 9), total_timesteps=300)
    shutil.copy("earlier.pt", run_dir / "checkpoint.pt")  # as if killed before the last save
    resume_training(script, run_dir, None, make_eval_env_fn(9, 2), total_timesteps=200)
    assert read_curves(run_dir)["eval/episodic_return"] == [(120, 1), (200, 2)]
    best = load_checkpoint(run_dir, "policy.pt")
    assert (best["score"], best["step"]) == (9, 300)


@parametrize_scripts(SCRIPTS)
def test_a_score_from_longer_episodes_does_not_block_later_policies(script):
    run_dir = run_smoke_training(script, env="Counter", max_episode_steps=9)
    policy = load_checkpoint(
        resume_training(script, run_dir, max_episode_steps=4, total_timesteps=140), "policy.pt"
    )
    assert (policy["score"], policy["step"]) == (4, 140)


@parametrize_scripts(SCRIPTS)
def test_the_first_episodes_are_not_repeated(script):
    envs = []

    def make_env():
        envs.append(toy_envs.Counter(get_action_type(script), length=5))
        return envs[-1]

    run_dir = run_smoke_training(script, make_env, eval_episodes=0)
    resume_training(script, run_dir, make_env, total_timesteps=130)
    last_seeds = {[seed for seed in env.seeds if seed is not None][-1] for env in envs}
    assert len(envs) == len(last_seeds) == 4


@parametrize_scripts(SCRIPTS)
def test_a_new_learning_rate_takes_effect(script):
    run_dir = run_smoke_training(script)
    before = load_checkpoint(run_dir)["policy"]["network.0.weight"]
    resume_training(script, run_dir, total_timesteps=200, policy_lr=1e-30, num_envs=4)
    assert_identical(load_checkpoint(run_dir)["policy"]["network.0.weight"], before)
    resume_training(script, run_dir, total_timesteps=280, policy_lr=1e-3)
    assert not torch.equal(load_checkpoint(run_dir)["policy"]["network.0.weight"], before)


@parametrize_scripts(SACS)
@pytest.mark.parametrize("size", [20, 500])
def test_a_resized_buffer_keeps_the_latest_transitions(script, size):
    settings = {"env": "Counter", "num_envs": 1, "n_step": 1, "max_episode_steps": 200}
    run_dir = run_smoke_training(script, buffer_size=50, **settings)
    batch = sample_saved_replay(script, resume_training(script, run_dir, buffer_size=size))
    assert batch.obs.unique().tolist() == list(range(120 - min(size, 50), 120))
    assert torch.equal(batch.next_obs, batch.obs + 1)


def get_immutable_settings(script):
    """The settings that the saved state depends on, or that only apply at initialization."""
    names = ["env_id", "env_kwargs", "hidden_size", "normalize_observations", "scale_rewards"]
    if script in SACS:
        names += ["gamma", "alpha", "autotune", "layer_norm", "image_encoder"]
        continuous_names = ["balance_inputs", "weight_errors", "policy_layer_norm", "sparse_scale"]
        return names + continuous_names * (script is sac_continuous)
    names += ["hidden_layers", "output_gain", "initial_std"]
    return names + (["activation", "mean_scale"] if script in MONTE_CARLO else ["layer_norm"])


@parametrize_scripts(SCRIPTS)
def test_immutable_settings_cannot_change(script):
    run_dir = run_smoke_training(script)
    settings = load_checkpoint(run_dir)["args"]
    changes = {"env_kwargs": settings["env_kwargs"] | {"length": 2}, "activation": "relu"}
    changes["env_id"] = "toy_envs:some_lab/Cue-v0"
    for name in get_immutable_settings(script):
        old = settings[name]
        new = changes.get(name) or {bool: not old, int: old + 1, float: old / 2}[type(old)]
        with pytest.raises(ValueError, match=f"--{name.replace('_', '-')} cannot change"):
            resume_training(script, run_dir, **{name: new})


@parametrize_scripts(POLICY_GRADIENTS)
def test_joint_actions_cannot_change(script):
    """MultiBinary(2) has four logits in both layouts, so the weights' shapes do not differ."""
    run_dir = run_smoke_training(script, env_kwargs={"acts": "multi_binary"})
    with pytest.raises(ValueError, match="--joint-actions cannot change"):
        resume_training(script, run_dir, joint_actions=True)
