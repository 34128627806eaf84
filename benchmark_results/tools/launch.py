"""Command lines for our scripts and the peers, and a function that runs them on chosen cores."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).resolve().parent
BENCHMARKS = TOOLS.parent
RESULTS = BENCHMARKS / "results"
ROOT = BENCHMARKS.parent
ALGOS = ROOT / "algos"
SCRIPTS = ["pg", "reinforce", "baseline", "actor_critic", "sac_continuous", "sac_discrete"]
TIMED_OUT = "Timed out"

type TimedLines = list[tuple[float, str]]


def make_script_command(name: str, *flags: object, checkout: Path = ROOT) -> list[str]:
    return [sys.executable, str(checkout / "algos" / f"{name}.py"), *map(str, flags)]


def make_peer_command(python: str, library: str, recipe: str, *flags: object) -> list[str]:
    return [python, str(TOOLS / "peers.py"), library, recipe, *map(str, flags)]


def make_measurement_flags(env_id: str, **options: Any) -> list[str]:
    """Return the flags that wrap `env_id` in a MeasurementWrapper with `options`."""
    env_kwargs = json.dumps({"env_id": env_id} | options)
    return ["--env-id", "measurement:Measurement-v0", "--env-kwargs", env_kwargs]


def add_peer_python_option(parser: argparse.ArgumentParser) -> None:
    def resolve_interpreter(text: str) -> str:
        """Commands run in a temporary directory. Following a symlink would leave the venv."""
        return str(Path(text).expanduser().absolute()) if os.sep in text else text

    parser.add_argument(
        "--peer-python",
        type=resolve_interpreter,
        default=sys.executable,
        metavar="PATH",
        help="an interpreter with requirements-peers.txt installed (default: this one)",
    )


def run_timed(command: list[str], cores: Iterable[int], timeout: float = math.inf) -> TimedLines:
    """Run `command` in a temporary directory. Return each output line with its elapsed seconds.

    `cores` are indices into this process's CPU affinity. The last entry is at the time of the exit:
    TIMED_OUT if the command was stopped after `timeout` seconds, and otherwise an empty line.
    """
    allowed = sorted(os.sched_getaffinity(0))
    pinned = ["taskset", "--cpu-list", ",".join(str(allowed[core]) for core in cores), *command]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(TOOLS), str(ALGOS)])}
    with tempfile.TemporaryDirectory() as working_directory:
        start = time.perf_counter()
        with subprocess.Popen(
            ["timeout", "--foreground", str(timeout), *pinned],
            cwd=working_directory,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            lines = [(time.perf_counter() - start, line.strip()) for line in process.stdout or []]
        is_timed_out = process.returncode == 124
        lines.append((time.perf_counter() - start, TIMED_OUT if is_timed_out else ""))
    if process.returncode and not is_timed_out:
        raise RuntimeError("\n".join([f"{command} failed:", *(line for _, line in lines[-20:])]))
    return lines


def parse_values(lines: TimedLines, label: str) -> list[tuple[float, float]]:
    """Return the (seconds, number) of each line that reads `label: number`."""
    matches = [(seconds, line) for seconds, line in lines if line.startswith(f"{label}: ")]
    return [(seconds, float(line.split()[-1])) for seconds, line in matches]


def measure_steps_per_second(
    command: list[str], env_id: str, first_step: int, last_step: int, cores: Iterable[int]
) -> float:
    """Time a learner between two of its steps, which excludes start-up and warm-up."""
    flags = make_measurement_flags(env_id, timing_window=[first_step, last_step])
    return parse_values(run_timed([*command, *flags], cores), "Steps per second")[0][1]
