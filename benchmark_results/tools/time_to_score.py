"""Time our scripts and the peers to a score: whole processes, interleaved, on one core.

CartPole-v1 is timed to a training return, and every other task to an evaluation return. A peer is
named LIBRARY:RECIPE, and is stopped once it has taken 3 times as long as our slowest script.
"""

import argparse
import math
from pathlib import Path
from statistics import median
from typing import NamedTuple

from launch import (
    RESULTS,
    TIMED_OUT,
    TimedLines,
    add_peer_python_option,
    make_measurement_flags,
    make_peer_command,
    make_script_command,
    parse_values,
    run_timed,
)
from peers import MODULES, RECIPES
from tables import Row, publish_table

BASELINE_SUFFIX = " (baseline checkout)"
TIMEOUT_FACTOR = 3
type Times = dict[str, list[Time]]  # For each learner, its time on each seed.


class Time(NamedTuple):
    seconds: float  # Infinite if the run used its whole step budget without reaching the score.
    is_lower_bound: bool = False  # The run was stopped by its timeout.


class Task(NamedTuple):
    scripts: list[str]
    peers: list[str]
    target_return: float
    eval_interval: int  # 0: the target is a training return.
    eval_episodes: int
    budgets: dict[str, int]  # --total-timesteps, for each learner whose default is not used
    eval_intervals: dict[str, int] = {}  # for learners whose steps take much longer than the rest's
    first_seed_only: tuple[str, ...] = ()  # peers that are too slow to run on every seed


def make_mujoco_task(target_return: float, matched_peer: str = "sbx:matched") -> Task:
    peers = [matched_peer, "sbx:crossq"]
    budgets = dict.fromkeys(["sac_continuous", *peers], 150_000)
    return Task(["sac_continuous"], peers, target_return, 2_500, 3, budgets, {}, ("sbx:crossq",))


TASKS = {
    "CartPole-v1": Task(
        scripts=["pg", "reinforce", "baseline", "actor_critic", "sac_discrete"],
        peers=["sb3:cartpole", "sbx:cartpole"],
        target_return=475,
        eval_interval=0,
        eval_episodes=0,
        budgets={"sac_discrete": 50_000},  # Its 20 episodes alone take 10,000 steps.
    ),
    "Pendulum-v1": Task(
        scripts=["sac_continuous"],
        peers=["sb3:matched", "sbx:matched"],
        target_return=-200,
        eval_interval=500,
        eval_episodes=10,
        budgets={},
    ),
    "Taxi-v4": Task(
        scripts=["actor_critic", "sac_discrete"],
        peers=["sb3-contrib:taxi"],
        target_return=7.001,  # Strictly above 7, as rewards are integers.
        eval_interval=10_000,
        eval_episodes=30,
        budgets={"actor_critic": 10**6, "sac_discrete": 100_000, "sb3-contrib:taxi": 10**6},
        eval_intervals={"sac_discrete": 2_000},  # That takes as long as the peer's 10,000 steps.
    ),
    "LunarLander-v3": Task(
        scripts=["sac_discrete"],
        peers=["sb3:lander-dqn", "sb3:lander-ppo"],
        target_return=200,
        eval_interval=5_000,
        eval_episodes=10,
        budgets={"sac_discrete": 100_000, "sb3:lander-dqn": 100_000, "sb3:lander-ppo": 10**6},
        eval_intervals={"sb3:lander-ppo": 32_768},  # two of its rollouts
    ),
    "HalfCheetah-v5": make_mujoco_task(5_000, "sbx:matched-one-step"),
    "Hopper-v5": make_mujoco_task(2_000),
    "Walker2d-v5": make_mujoco_task(2_500),
}


def find_first_time(points: list[tuple[float, float]], target_return: float) -> float:
    """Return the seconds of the first score that reaches `target_return`, or infinity."""
    return min((seconds for seconds, score in points if score >= target_return), default=math.inf)


def extract_time(lines: TimedLines, target_return: float) -> Time:
    """Return a run's time to `target_return`. For our scripts, that includes saving."""
    if reached := parse_values(lines, "Reached at step"):
        return Time(reached[0][0])
    if any(line.startswith("Reached --target-return") for _, line in lines):
        return Time(lines[-1][0])
    seconds = find_first_time(parse_values(lines, "Evaluation"), target_return)
    is_lower_bound = seconds == math.inf and lines[-1][1] == TIMED_OUT
    return Time(lines[-1][0] if is_lower_bound else seconds, is_lower_bound)


def make_flags(task: Task, args: argparse.Namespace, learner: str) -> list[object]:
    flags: list[object] = ["--eval-interval", task.eval_intervals.get(learner, task.eval_interval)]
    if budget := args.total_timesteps or task.budgets.get(learner):
        flags += ["--total-timesteps", budget]
    if not task.eval_interval:
        return [*flags, *make_measurement_flags(args.env_id, target_return=task.target_return)]
    return [*flags, "--target-return", task.target_return, "--env-id", args.env_id]


def make_commands(task: Task, args: argparse.Namespace) -> dict[str, list[str]]:
    commands = {}
    for name in task.scripts:
        flags = [*make_flags(task, args, name), "--eval-episodes"]
        commands[name] = make_script_command(name, *flags, task.eval_episodes)
        if args.baseline_checkout:  # Earlier releases reject --eval-episodes 0.
            commands[name + BASELINE_SUFFIX] = make_script_command(
                name, *flags, task.eval_episodes or 1, checkout=args.baseline_checkout.absolute()
            )
    for peer in task.peers:
        flags = [*make_flags(task, args, peer), "--eval-episodes", task.eval_episodes]
        commands[peer] = make_peer_command(args.peer_python, *peer.split(":"), *map(str, flags))
    return commands


def measure_times(task: Task, args: argparse.Namespace) -> Times:
    """Run every learner on one seed before the next seed, so that drift affects all alike."""
    commands = make_commands(task, args)
    times: Times = {name: [] for name in commands}
    for seed in args.seeds:
        for name, command in commands.items():
            if name in task.first_seed_only and times[name]:
                continue
            timeout = math.inf
            if name in task.peers:
                timeout = TIMEOUT_FACTOR * max(times[each][-1].seconds for each in task.scripts)
            lines = run_timed([*command, "--seed", str(seed)], [args.core], timeout)
            times[name].append(extract_time(lines, task.target_return))
            print(f"{name}, seed {seed}: {format_time(times[name][-1])} s", flush=True)
    return times


def compute_median(times: list[Time]) -> Time:
    """The median is a lower bound if letting the stopped runs continue could have raised it."""
    lowest = median(time.seconds for time in times)
    highest = median(math.inf if time.is_lower_bound else time.seconds for time in times)
    return Time(lowest, highest > lowest)


def format_time(time: Time) -> str:
    return f"{'>' * time.is_lower_bound}{time.seconds:.1f}"


def format_ratio(reference: Time, time: Time) -> str:
    if math.isnan(ratio := reference.seconds / time.seconds) or time.is_lower_bound:
        return "-"
    return f"{'>' * reference.is_lower_bound}{ratio:.2f}"


def summarize_times(task: Task, times: Times) -> list[Row]:
    medians = {name: compute_median(each) for name, each in times.items()}
    rows = []
    for name, time in medians.items():
        row = {"learner": name, "score": f"{task.target_return:.0f}"}
        row["median seconds"] = format_time(time)
        if task.peers:
            fastest = min(medians[peer] for peer in task.peers)
            row["speed-up on the faster peer"] = format_ratio(fastest, time)
        if any(learner.endswith(BASELINE_SUFFIX) for learner in times):
            baseline = medians.get(name + BASELINE_SUFFIX, Time(math.nan))
            row["speed-up on the baseline checkout"] = format_ratio(baseline, time)
        rows.append(row | {"seconds on each seed": " ".join(map(format_time, times[name]))})
    return rows


def parse_args(argv: list[str] | None = None) -> tuple[Task, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env_id", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--baseline-checkout", type=Path, help="also time this checkout's scripts")
    parser.add_argument("--out", type=Path, default=RESULTS / "speed", help="the CSV's directory")
    parser.add_argument("--core", type=int, default=0, help="an index into the allowed cores")
    add_peer_python_option(parser)
    overrides = parser.add_argument_group("overrides of the task's defaults")
    overrides.add_argument("--scripts", nargs="+")
    overrides.add_argument("--peers", nargs="*", metavar="LIBRARY:RECIPE", help="may be empty")
    overrides.add_argument("--target-return", type=float)
    overrides.add_argument("--eval-interval", type=int)
    overrides.add_argument("--eval-episodes", type=int)
    overrides.add_argument("--total-timesteps", type=int)
    args = parser.parse_args(argv)
    given = {name: x for name, x in vars(args).items() if name in Task._fields and x is not None}
    task = TASKS[args.env_id]._replace(**given)
    for peer in task.peers:
        library, _, recipe = peer.partition(":")
        if library not in MODULES or recipe not in RECIPES:
            parser.error(f"--peers {peer}: expected one of {[*MODULES]}, ':', one of {[*RECIPES]}")
    if task.eval_interval and not task.eval_episodes:
        parser.error(f"--eval-interval {task.eval_interval} needs --eval-episodes above 0")
    if args.baseline_checkout and not (args.baseline_checkout / "algos").is_dir():
        parser.error(f"--baseline-checkout {args.baseline_checkout} has no algos directory")
    return task, args


def main() -> None:
    task, args = parse_args()
    name = f"time_to_score_{args.env_id}{'_baseline' if args.baseline_checkout else ''}.csv"
    publish_table(args.out / name, summarize_times(task, measure_times(task, args)))


if __name__ == "__main__":
    main()
