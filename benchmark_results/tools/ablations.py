"""Turn off each addition to the textbook algorithms in turn, and report on each study."""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from launch import BENCHMARKS


class Study(NamedTuple):
    grid: str  # for sweep.py
    changes: list[str]  # Each is run alone, and compared with the defaults.


SCALINGS = ["--no-normalize-observations", "--no-scale-rewards"]
CONTINUOUS = "--algos sac_continuous --eval-interval 0"
MUJOCO = f"{CONTINUOUS} --seeds 1-3 --total-timesteps 25000 --eval-episodes 5"
STUDIES = {
    "baseline": Study(
        "--algos baseline --env-ids CartPole-v1 --seeds 1-10 --total-timesteps 6e4",
        [
            *SCALINGS,
            "--num-envs 1",
            "--lr-decay-steps 0",
            "--momentum",
            "--output-gain 1",
            "--activation relu",
            "--value-steps 1",
        ],
    ),
    "pendulum": Study(
        f"{CONTINUOUS} --env-ids Pendulum-v1 --seeds 1-3 --total-timesteps 3e3",
        [*SCALINGS, "--no-layer-norm", "--no-center-entropy"],
    ),
    "walker": Study(
        f"{MUJOCO} --env-ids Walker2d-v5",
        [
            "--no-weight-errors",
            "--no-policy-layer-norm",
            "--no-balance-inputs",
            "--no-center-entropy",
            "--no-layer-norm",
            "--recency 1",
            "--n-step 1",
        ],
    ),
    "ant": Study(f"{MUJOCO} --env-ids Ant-v5", ["--sparse-scale 1", "--no-balance-inputs"]),
    "humanoid": Study(
        "--algos sac_continuous --env-ids Humanoid-v5 --seeds 1-3 --total-timesteps 1e5"
        " --eval-interval 50000",
        ["--no-policy-layer-norm"],
    ),
    "cheetah": Study(f"{MUJOCO} --env-ids HalfCheetah-v5", ["--n-step-patience 0"]),
    "mountain_car": Study(
        f"{CONTINUOUS} --env-ids MountainCarContinuous-v0 --seeds 1-5 --total-timesteps 5e3"
        " --eval-episodes 3",
        ["--warmup-repeat 1"],
    ),
    "noise_persistence": Study(
        "--algos sac_discrete --env-ids MountainCar-v0 LunarLander-v3 --seeds 1-3"
        " --total-timesteps 25000 --eval-interval 0",
        ["--noise-persistence 0"],
    ),
}


def run_tool(name: str, *flags: object) -> None:
    subprocess.run([sys.executable, BENCHMARKS / f"{name}.py", *map(str, flags)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument(
        "--out", type=Path, required=True, help="the parent of the study directories"
    )
    args = parser.parse_args()
    for name in args.studies:
        for change in ["", *STUDIES[name].changes]:
            flags = f"{STUDIES[name].grid} {change}".split()
            run_tool("sweep", *flags, "--out", args.out / name)
        run_tool("report", args.out / name)


if __name__ == "__main__":
    main()
