"""Each script learns when it is copied, alone, into another project."""

import shutil
import subprocess
import sys

import toy_envs
from support import (
    SCRIPTS,
    format_flags,
    get_action_type,
    measure_mean_return,
    parametrize_scripts,
)


def get_learning_settings(script):
    steps = {"sac_continuous": 1_700, "sac_discrete": 2_500}.get(script.ALGORITHM, 8_000)
    kwargs = {"acts": get_action_type(script)}
    return {"env_kwargs": kwargs, "total_timesteps": steps, "eval_interval": 0}


@parametrize_scripts(SCRIPTS)
def test_a_lone_copy_learns(script, tmp_path):
    (tmp_path / "tools").mkdir()  # so that only the working directory holds the environment
    script_copy = shutil.copy(script.__file__, tmp_path / "tools")
    shutil.copy(toy_envs.__file__, tmp_path / "my_module.py")
    settings = get_learning_settings(script)
    flags = ["--env-id", "my_module:Cue-v0", "--run-dir", "new/run", *format_flags(settings)]
    result = subprocess.run([sys.executable, script_copy, *flags], capture_output=True, text=True)

    assert (result.returncode, result.stderr) == (0, "")
    assert "100% | step" in result.stdout
    assert result.stdout.endswith("--play new/run\n")
    # Only the last policy is evaluated, so there is no selection bias. One wrong cue scores 0.67.
    env = toy_envs.Cue(**settings["env_kwargs"])
    assert measure_mean_return(script.load_policy("new/run"), env) > 0.95
