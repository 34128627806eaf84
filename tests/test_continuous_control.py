"""Default settings solve easy tasks with Box actions."""

import pg
import pytest
import sac_continuous
from edge_case_envs import OffCenter, ThreeTargets
from support import POLICY_GRADIENTS, measure_mean_return, parametrize_scripts


@pytest.mark.parametrize("seed", range(1, 6))
def test_plain_policy_gradient_separates_three_targets(seed):
    run_dir = pg.train(pg.Args(seed=seed, total_timesteps=100_000, target_return=3.8), ThreeTargets)
    assert measure_mean_return(pg.load_policy(run_dir), ThreeTargets()) >= 3.6


@parametrize_scripts([*POLICY_GRADIENTS, sac_continuous])
def test_final_policy_does_not_stick_at_an_asymmetric_bound(script):
    """The mean passes the optimum on its way to the bound, so only the final policy counts."""
    total_timesteps = 2_800 if script is sac_continuous else 30_000
    run_dir = script.train(script.Args(total_timesteps=total_timesteps, eval_interval=0), OffCenter)
    assert measure_mean_return(script.load_policy(run_dir), OffCenter(), 10) > -0.1
