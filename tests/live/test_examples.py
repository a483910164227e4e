"""`make demo` and `make eval`, as a user runs them."""

import subprocess
import sys

from benchmarks.evaluation import leaderboard


def run(module, *flags):
    done = subprocess.run([sys.executable, "-m", module, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_makes_a_call_that_nothing_forces():
    shown = run("examples.demo")
    assert '"name": "get_weather"' in shown
    assert "Paris" in shown.partition("What the model wrote")[2]


def test_the_evaluation_asks_each_route():
    shown = run("benchmarks.accuracy", "--parts", "questions", "--sample", "1", "--temperature", "0")
    rows = [line.split(" | ") for line in shown.splitlines()]
    assert [(valid, errors) for _, _, valid, _, errors, _ in rows[-3:]] == [("1", "0")] * 3


def test_the_evaluation_replays_malformed_calls_and_runs_tasks():
    shown = run("benchmarks.accuracy", "--parts", "retries", "tasks", "--malformed-calls", "1", "--tasks", "1")
    bodies = [table.partition("--- |\n")[2] for table in shown.split("\n### ")[1:]]
    assert [len(body.splitlines()) for body in bodies] == [3, 3]


def test_the_judge_tells_right_from_valid_from_neither():
    question = next(one for one in leaderboard.sample(1000, 1) if one.id == "parallel_multiple_0")
    primes = "math_toolkit_product_of_primes", {"count": 5}
    multiples = "math_toolkit_sum_of_multiples", {"lower_limit": 1, "upper_limit": 1000, "multiples": [3, 5]}
    verdicts = {
        (True, True): [[primes, multiples], [multiples, primes]],
        (True, False): [
            [primes],
            [primes, primes],
            [(primes[0], {"count": 6}), multiples],
            [primes, multiples, primes],
        ],
        (False, False): [[], [(primes[0], {"count": "5"}), multiples], [(primes[0], {}), multiples], [("other", {})]],
    }
    for verdict, answers in verdicts.items():
        assert {(question.is_valid(calls), question.is_right(calls)) for calls in answers} == {verdict}
