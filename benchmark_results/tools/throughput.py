"""Steps per second: against the peers, concurrently, by interface and on a slow simulator."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from launch import (
    RESULTS,
    SCRIPTS,
    add_peer_python_option,
    make_peer_command,
    make_script_command,
    measure_steps_per_second,
    parse_values,
    run_timed,
)
from tables import Row, publish_table


def measure_textbook(args: argparse.Namespace) -> list[Row]:
    """Textbook SAC on HalfCheetah, on two cores: medians over the repetitions."""
    ours = make_script_command(
        "sac_continuous", "--textbook", "--learning-starts", 100, "--eval-episodes", 0
    )
    commands = {"sac_continuous": ours, "sac_continuous --compile": [*ours, "--compile"]} | {
        p: make_peer_command(args.peer_python, p, "textbook") for p in ["sb3", "sbx"]
    }
    speeds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(args.repetitions):
        for name, command in commands.items():
            flags = [*command, "--threads", "2"]
            speeds[name].append(measure_steps_per_second(flags, "HalfCheetah-v5", 200, 800, [0, 1]))
    peer_speed = max(median(speeds[peer]) for peer in ["sb3", "sbx"])
    return [
        {
            "learner": name,
            "steps/s": f"{median(s):.0f}",
            "speed-up on the faster peer": f"{median(s) / peer_speed:.2f}",
        }
        for name, s in speeds.items()
    ]


def get_small_task(name: str) -> str:
    return "Pendulum-v1" if name == "sac_continuous" else "CartPole-v1"


def measure_default_speed(name: str) -> float:
    first, last = (600, 1_200) if name.startswith("sac") else (2_000, 40_000)
    command = make_script_command(name, "--eval-episodes", 0)
    return measure_steps_per_second(command, get_small_task(name), first, last, [0, 1])


def measure_concurrent_speed(name: str) -> float:
    with ThreadPoolExecutor() as pool:
        return min(pool.map(measure_default_speed, [name, name]))


def measure_concurrency(args: argparse.Namespace) -> list[Row]:
    """A default run alone on two cores, and the slower of two: medians over the repetitions."""
    rows = []
    for name in SCRIPTS:
        samples = [
            (measure_default_speed(name), measure_concurrent_speed(name))
            for _ in range(args.repetitions)
        ]
        alone, shared = map(median, zip(*samples, strict=True))
        speeds = {"alone": f"{alone:.0f}", "side by side": f"{shared:.0f}"}
        rows.append({"script": name, **speeds, "kept": f"{shared / alone:.0%}"})
    return rows


FROM_PYTHON = """
import time, gymnasium, {name} as script
start = time.perf_counter()
run_dir = script.train(script.Args(env_id="{env_id}", total_timesteps={steps}, eval_interval=0))
print("train:", time.perf_counter() - start)
start = time.perf_counter()
policy = script.load_policy(run_dir)
print("load:", time.perf_counter() - start)
observation, info = gymnasium.make("{env_id}").reset(seed=0)
start = time.perf_counter()
for _ in range(1000):
    policy(observation, info.get("action_mask"))
print("act:", (time.perf_counter() - start) / 1000)
"""


def measure_interfaces(_: argparse.Namespace) -> list[Row]:
    """The same short run from the command line and from Python, then the saved policy."""
    rows = []
    for name in SCRIPTS:
        steps = 6_000 if name.startswith("sac") else 10_000  # SAC's warm-up is up to 5,000.
        large = "Taxi-v4" if name == "sac_discrete" else "Humanoid-v5"
        for env_id in [get_small_task(name), large]:
            flags = ["--env-id", env_id, "--total-timesteps", steps, "--eval-interval", 0]
            command_seconds = run_timed(make_script_command(name, *flags), [0])[-1][0]
            program = FROM_PYTHON.format(name=name, env_id=env_id, steps=steps)
            lines = run_timed([sys.executable, "-c", program], [0])
            train, load, act = (parse_values(lines, key)[0][1] for key in ["train", "load", "act"])
            row = {"script": name, "task": env_id, "steps": steps}
            row |= {"command line, s": f"{command_seconds:.1f}", "train, s": f"{train:.1f}"}
            row |= {"load_policy, ms": f"{load * 1e3:.0f}", "one action, us": f"{act * 1e6:.0f}"}
            rows.append(row)
    return rows


def compute_step_rate(step_times: list[float]) -> float:
    """Return steps per second between 20% and 80% of the steps, which excludes start-up."""
    times, margin = sorted(step_times), len(step_times) // 5
    return (len(times) - 1 - 2 * margin) / (times[-1 - margin] - times[margin])


def measure_slow_simulator(args: argparse.Namespace) -> list[Row]:
    """CartPole at 10 ms a step, in --num-envs instances on all cores: medians over repetitions."""
    peer = partial(make_peer_command, args.peer_python, "sb3")
    commands = {
        "actor_critic": make_script_command("actor_critic"),
        "actor_critic --async-envs": make_script_command("actor_critic", "--async-envs"),
        "baseline --async-envs": make_script_command("baseline", "--async-envs"),
        "sb3 A2C, SubprocVecEnv": peer("a2c", "--async-envs"),
        "sb3 PPO, SubprocVecEnv": peer("cartpole", "--async-envs"),
    }
    flags = ["--env-id", "measurement:SlowSimulator-v0", "--env-kwargs", '{"step_seconds": 0.01}']
    flags += ["--num-envs", str(args.num_envs), "--total-timesteps", str(args.total_timesteps)]
    speeds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(args.repetitions):
        for name, command in commands.items():
            cores = range(os.process_cpu_count() or 1)
            lines = run_timed([*command, *flags, "--eval-episodes", "0"], cores)
            speeds[name].append(compute_step_rate([x for _, x in parse_values(lines, "Step time")]))
    medians = {name: median(samples) for name, samples in speeds.items()}
    peer_speed = max(speed for name, speed in medians.items() if name.startswith("sb3"))
    return [
        {"learner": name, "environments": args.num_envs, "steps/s": f"{speed:.0f}"}
        | {"speed-up on the faster peer": f"{speed / peer_speed:.2f}"}
        for name, speed in medians.items()
    ]


MEASURES = {
    "textbook": measure_textbook,
    "concurrency": measure_concurrency,
    "interfaces": measure_interfaces,
    "slow_simulator": measure_slow_simulator,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--num-envs", type=int, default=8, help="for slow_simulator")
    parser.add_argument("--total-timesteps", type=int, default=4_096, help="for slow_simulator")
    parser.add_argument("--out", type=Path, default=RESULTS / "speed", help="the CSV's directory")
    add_peer_python_option(parser)
    args = parser.parse_args()
    publish_table(args.out / f"{args.measure}.csv", MEASURES[args.measure](args))


if __name__ == "__main__":
    main()
