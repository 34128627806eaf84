"""The arithmetic behind the published figures, and the docs' copies of them."""

import ast
import itertools
import math
import sys
from pathlib import Path

import bootstrap
import measurement
import numpy as np
import peers
import pytest
import sac_continuous
import tables
import throughput
import time_to_score
from launch import TIMED_OUT, TOOLS, run_timed
from time_to_score import Time


def test_the_training_return_takes_equally_many_from_each_environment():
    quick, slow = [0.0] * 90 + [10.0] * 10, [500.0] * 10
    assert measurement.compute_training_return([quick, slow]) == 255
    assert measurement.compute_training_return([quick, slow[:9]]) == -math.inf
    assert measurement.compute_training_return([[0.0, 6.0]] * 32) == 6


def test_a_run_that_never_reaches_the_target_is_infinitely_slow():
    assert time_to_score.find_first_time([(1.0, 5), (2.0, 9), (3.0, 12)], target_return=9) == 2
    assert time_to_score.find_first_time([(1.0, 5)], target_return=9) == math.inf
    seconds = {"pg": [1, 2, math.inf], "sb3:a": [8, 8, 9], "sbx:a": [1, math.inf, math.inf]}
    times = {name: [*map(Time, each)] for name, each in seconds.items()}
    task = time_to_score.TASKS["CartPole-v1"]._replace(peers=["sb3:a", "sbx:a"])
    rows = time_to_score.summarize_times(task, times)
    assert [row["speed-up on the faster peer"] for row in rows] == ["4.00", "1.00", "0.00"]


def test_a_stopped_peer_counts_as_a_lower_bound(monkeypatch):
    def run_timed(command, cores, timeout):
        if "sbx" not in command:
            return [(1, "Reached --target-return 2000"), (10 * int(command[-1]), "")]
        seconds = 45 if "matched" in command else 1000
        return [(seconds, "Evaluation: 2000")] if seconds < timeout else [(timeout, TIMED_OUT)]

    monkeypatch.setattr(time_to_score, "run_timed", run_timed)
    task, args = time_to_score.parse_args(["Hopper-v5", "--seeds", "1", "2", "3"])
    assert time_to_score.measure_times(task, args)["sbx:crossq"] == [Time(30, True)]
    times = time_to_score.measure_times(task._replace(first_seed_only=()), args)
    rows = time_to_score.summarize_times(task, times)
    expected = ["10.0 20.0 30.0", ">30.0 45.0 45.0", ">30.0 >60.0 >90.0"]
    assert [row["seconds on each seed"] for row in rows] == expected
    assert [row["median seconds"] for row in rows] == ["20.0", "45.0", ">60.0"]
    assert [row["speed-up on the faster peer"] for row in rows] == ["2.25", "1.00", "-"]
    rows = time_to_score.summarize_times(task._replace(peers=["sbx:crossq"]), times)
    assert rows[0]["speed-up on the faster peer"] == ">3.00"


@pytest.mark.skipif(sys.platform != "linux", reason="needs taskset")
def test_a_timeout_stops_the_command():
    assert [line for _, line in run_timed(["sleep", "600"], [0], timeout=0.1)] == [TIMED_OUT]
    assert [line for _, line in run_timed(["echo", "done"], [0])] == ["done", ""]


def test_the_bootstrap_interval_matches_the_normal_one():
    values = np.random.default_rng(1).normal(3, 2, 400)
    margin = 1.96 * values.std() / 20
    expected = values.mean() + np.array([0, -margin, margin])
    assert bootstrap.bootstrap_mean(values) == pytest.approx(expected, abs=0.02)


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    values = np.array([100, 3, -50, 4, 0, 5, 8, 9.0])
    assert bootstrap.compute_iqm(values, np.ones(8)) == 5
    assert bootstrap.compute_iqm(np.array([0, 3, 12.0]), np.ones(3)) == pytest.approx(4)


def test_the_stratified_bootstrap_never_mixes_tasks_and_weights_them_equally():
    assert bootstrap.bootstrap_iqm([np.zeros(2), np.ones(10)]) == pytest.approx([0.5] * 3)
    assert bootstrap.bootstrap_iqm([np.array([0, 1.0]), np.full(2, 2.0)]).tolist() == [1.5, 1, 1.5]


def test_only_training_instances_count_whatever_the_order_of_construction(monkeypatch):
    monkeypatch.setattr(measurement, "RECORD", record := measurement.TrainingRecord())
    first, eval_env, second = (measurement.MeasurementWrapper("Pendulum-v1") for _ in range(3))
    returns = {}
    for envs in [[first, second], [eval_env]]:
        for seed, env in enumerate(envs):
            env.reset(seed=seed)
        for env in envs * 200:
            returns[env] = returns.get(env, 0.0) + float(env.step(np.zeros(1))[1])
    assert record.histories == [[returns[first]], [returns[second]]]
    assert record.step_count == 400


def test_a_baseline_checkout_is_interleaved_with_each_script(monkeypatch, tmp_path):
    (tmp_path / "algos").mkdir()
    calls = []

    def run_timed(command, cores, timeout):
        script = Path(command[1])
        calls.append((command[-1], script.stem, script.is_relative_to(tmp_path)))
        return [(6 if calls[-1][2] else 4, "Reached at step: 9"), (99, "")]

    monkeypatch.setattr(time_to_score, "run_timed", run_timed)
    flags = ["--seeds", "1", "2", "--peers", "--baseline-checkout", str(tmp_path)]
    task, args = time_to_score.parse_args(["CartPole-v1", *flags])
    rows = time_to_score.summarize_times(task, time_to_score.measure_times(task, args))
    scripts = ["pg", "reinforce", "baseline", "actor_critic", "sac_discrete"]
    assert calls == list(itertools.product("12", scripts, [False, True]))
    assert [row["speed-up on the baseline checkout"] for row in rows] == ["1.50", "-"] * 5


def test_all_taxi_learners_have_the_same_episodes_and_target():
    task, args = time_to_score.parse_args(["Taxi-v4", "--peer-python", "other-python"])
    commands = time_to_score.make_commands(task, args)
    assert list(commands) == ["actor_critic", "sac_discrete", "sb3-contrib:taxi"]
    assert commands["sb3-contrib:taxi"][0] == "other-python"
    for flag in ["--eval-episodes", "--target-return"]:
        assert len({command[command.index(flag) + 1] for command in commands.values()}) == 1


def test_the_matched_peer_has_the_defaults_of_sac_continuous():
    args, settings = sac_continuous.Args(), peers.get_settings("matched", "sbx", action_dim=2)
    assert settings["learning_rate"] == args.policy_lr == args.q_lr == args.alpha_lr
    expected = {"batch_size": args.batch_size, "gamma": args.gamma, "tau": args.tau}
    expected |= {"n_steps": args.n_step, "policy_delay": args.policy_frequency}
    expected |= {"ent_coef": f"auto_{args.alpha}", "target_entropy": -2 * args.target_entropy_scale}
    expected["policy_kwargs"] = {"net_arch": [args.hidden_size] * 2, "layer_norm": args.layer_norm}
    assert {name: settings[name] for name in expected} == expected


def test_the_peers_need_no_syntax_after_python_3_12():
    for name in ["peers.py", "measurement.py"]:
        assert ast.parse((TOOLS / name).read_text(), feature_version=(3, 12)).body


def test_the_step_rate_excludes_start_up_and_shutdown():
    assert throughput.compute_step_rate([99, 0, *np.arange(8) / 4 + 50]) == 4


def test_an_interval_is_one_cell_in_markdown():
    rows = [tables.make_interval_cells("x", x) for x in [[1234.56, -2, 3e4], [0], []]]
    expected = "| x |\n| --- |\n| 1235 [-2, 30000] |\n| 0 |\n| - |\n"
    assert tables.format_markdown(rows) == expected


def test_a_stale_table_is_detected(tmp_path):
    tables.write_csv(tmp_path / "a.csv", [{"x": 1}])
    (doc := tmp_path / "doc.md").write_text("<!-- table: a.csv -->\n| x |\n| --- |\n| 2 |\n\nEnd\n")
    assert tables.refresh_tables(doc) == "<!-- table: a.csv -->\n| x |\n| --- |\n| 1 |\n\nEnd\n"


def test_a_table_concatenates_the_files_that_its_patterns_match(tmp_path):
    for value, name in enumerate(["c.csv", "a/1.csv", "a/2.csv"]):
        tables.write_csv(tmp_path / name, [{"x": value}])
    (doc := tmp_path / "doc.md").write_text("<!-- table: c.csv a/*.csv -->\n")
    assert tables.refresh_tables(doc).endswith("| --- |\n| 0 |\n| 1 |\n| 2 |\n")


@pytest.mark.parametrize("doc", tables.DOCS, ids=lambda doc: doc.parent.name)
def test_the_docs_tables_match_the_csv_files(doc):
    text = doc.read_text(encoding="utf-8")
    assert "<!-- table:" in text
    assert text == tables.refresh_tables(doc), "run benchmark_results/tools/tables.py"
