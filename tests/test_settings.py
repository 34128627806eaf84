"""--textbook selects the published settings, and the optimizer's flags take effect."""

import math

import pytest
import torch
from events import read_curves
from support import (
    MONTE_CARLO,
    POLICY_GRADIENTS,
    SACS,
    SCRIPTS,
    actor_critic,
    baseline,
    format_flags,
    get_policy_steps,
    load_checkpoint,
    parametrize_scripts,
    run_smoke_training,
    sac_continuous,
    sac_discrete,
)


def get_textbook_settings(script):
    settings = {"normalize_observations": False, "scale_rewards": False}
    if script in SACS:
        settings |= {"hidden_size": 256, "batch_size": 256, "tau": 0.005, "alpha": 1.0}
        settings |= {"policy_lr": 3e-4, "q_lr": 3e-4, "alpha_lr": 3e-4, "policy_frequency": 1}
        settings |= {"recency": 1.0, "n_step": 1, "layer_norm": False}
        if script is sac_continuous:
            settings |= {"target_entropy_scale": 1.0, "learning_starts": 500}
            settings |= {"warmup_repeat": 1, "weight_errors": False, "policy_layer_norm": False}
            return settings | {"balance_inputs": False, "center_entropy": False}
        settings |= {"target_entropy_scale": 0.98, "noise_persistence": 0.0}
        return settings | {
            "average_critics": False,
            "drop_entropy_bonus": False,
            "update_frequency": 1,
        }
    settings |= {"num_envs": 1, "gamma": 0.98, "hidden_size": 128, "hidden_layers": 1}
    settings |= {"policy_lr": 2e-4, "lr_decay_steps": 0, "momentum": True}
    settings |= {"output_gain": 1.0, "initial_std": 1.0}
    if script is actor_critic:
        return settings | {"value_lr": 5e-4, "layer_norm": False, "ent_coef": 0.0}
    settings |= {"activation": "relu", "mean_scale": 1.0, "scale_lr": False}
    return settings | ({"value_lr": 5e-4, "value_steps": 1} if script is baseline else {})


@parametrize_scripts(SCRIPTS)
def test_textbook_is_the_published_settings(script):
    expected = get_textbook_settings(script)
    assert expected == script.TEXTBOOK  # also the entries that equal a default
    expected |= {"gamma": 0.99, "num_envs": 1} if script in SACS else {}
    assert vars(script.Args(textbook=True)).items() >= expected.items()


@parametrize_scripts(SCRIPTS)
def test_explicit_settings_override_textbook(command_line, script):
    policy_lr = script.Args().policy_lr  # It counts as explicit although it equals the default.
    assert script.Args(textbook=True, policy_lr=policy_lr).policy_lr == policy_lr
    settings = {"policy_lr": policy_lr, "total_timesteps": 50, "eval_episodes": 1}
    assert command_line(script, *format_flags(settings), "--run-dir", "run", "--textbook")[0] == 0
    expected = get_textbook_settings(script) | settings
    assert load_checkpoint("run")["args"].items() >= expected.items()


@parametrize_scripts(POLICY_GRADIENTS)
@pytest.mark.parametrize("momentum", [False, True])
@pytest.mark.parametrize("lr_decay_steps", [0, 30])
def test_updates_follow_adam_with_the_given_momentum_and_decay(
    script, momentum, lr_decay_steps, optimizer_steps
):
    """A reference optimizer, given the run's gradients, must arrive at the run's weights."""
    settings = {"momentum": momentum, "lr_decay_steps": lr_decay_steps, "policy_lr": 0.01}
    run_dir = run_smoke_training(script, **settings)
    steps = get_policy_steps(optimizer_steps)
    steps_per_update = 10 if script in MONTE_CARLO else 2
    assert len(steps) == 120 // steps_per_update

    weight = steps[0].parameters[0]
    optimizer = torch.optim.Adam([weight], betas=(0.9 if momentum else 0.0, 0.999))
    for update_count, step in enumerate(steps, 1):
        decay = update_count * steps_per_update / lr_decay_steps if lr_decay_steps else 0
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + decay)
        weight.grad = step.gradients[0]
        optimizer.step()
    torch.testing.assert_close(load_checkpoint(run_dir)["policy"]["network.0.weight"], weight)


@parametrize_scripts(MONTE_CARLO)
@pytest.mark.parametrize(("scale_lr", "expected"), [(True, 0.005), (False, 0.01)])
def test_scale_lr_divides_the_learning_rate_by_the_head_count(script, scale_lr, expected):
    settings = {"scale_lr": scale_lr, "policy_lr": 0.01, "lr_decay_steps": 0}
    run_dir = run_smoke_training(script, env_kwargs={"acts": "multi_binary"}, **settings)
    assert load_checkpoint(run_dir)["optimizer"]["param_groups"][0]["lr"] == expected


@parametrize_scripts(SACS)
def test_each_sac_learning_rate_applies_to_its_own_parameters(script, optimizer_steps):
    """Adam's first step moves a parameter with a non-zero gradient by the learning rate."""
    settings = {"q_lr": 0.01, "policy_lr": 0.02, "alpha_lr": 0.04, "policy_frequency": 1}
    settings["normalize_observations"] = False  # Before 64 steps, every input would be 0.
    run_dir = run_smoke_training(script, num_envs=1, total_timesteps=41, **settings)
    agent, (q_step, policy_step) = load_checkpoint(run_dir)["agent"], optimizer_steps
    changes = [
        agent["critics.layer1.weight"] - q_step.parameters[0],
        agent["policy.network.0.weight"] - policy_step.parameters[0],
        agent["log_alpha"] - policy_step.parameters[-1],
    ]
    largest_changes = [change.abs().max().item() for change in changes]
    assert largest_changes == pytest.approx([0.01, 0.02, 0.04], rel=1e-3)


@pytest.mark.parametrize("num_envs", [1, 3, 20])
@pytest.mark.parametrize("update_frequency", [1, 4])
def test_update_frequency_counts_steps_over_all_environments(num_envs, update_frequency):
    settings = {"num_envs": num_envs, "update_frequency": update_frequency}
    checkpoint = load_checkpoint(run_smoke_training(sac_discrete, **settings))
    assert checkpoint["q_optimizer"]["state"][0]["step"] == (120 - 40) // update_frequency


@pytest.mark.parametrize("action_type", ["discrete", "box"])
def test_the_entropy_bonus_applies_to_discrete_actions_only(action_type):
    def measure_final_entropy(ent_coef):
        settings = {"env_kwargs": {"acts": action_type}, "total_timesteps": 400, "policy_lr": 0.01}
        run_dir = run_smoke_training(actor_critic, ent_coef=ent_coef, **settings)
        return read_curves(run_dir)["losses/entropy"][-1][1]

    without_bonus, with_bonus = measure_final_entropy(0), measure_final_entropy(10)
    if action_type == "box":
        assert with_bonus == without_bonus
    else:
        assert without_bonus + 0.1 < with_bonus == pytest.approx(math.log(3), abs=0.02)
