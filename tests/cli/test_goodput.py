import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstraw.cli.main import main
from longstraw.config.units import parse_duration
from longstraw.plan.goodput.model import Checkpointing

LLAMA = "--devices 16384 --failures 419 --days 54 --checkpoint_time 3m --restart_time 15m"


@pytest.fixture
def goodput(capsys):
    def run(flags):
        assert main(["goodput", *flags.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_published_clusters(goodput):
    llama, bloom = goodput(LLAMA), goodput("--mtbf 112h --devices 400 --checkpoint-time 10min --restart_time 1h")
    rounded = {"mtbf_hours": 2, "device_mtbf_years": 1, "interval_hours": 2, "goodput": 2}
    assert [round(llama[name], digits) for name, digits in rounded.items()] == [3.09, 5.8, 0.56, 0.77]
    assert [round(bloom[name], digits) for name, digits in rounded.items()] == [112, 5.1, 6.11, 0.94]
    assert round(goodput("--mtbf 12h --devices 1024")["device_mtbf_years"], 1) == 1.4
    assert goodput("--device_mtbf 1.4y --devices 1024")["mtbf_hours"] == pytest.approx(12, abs=0.05)
    assert round(goodput("--mfu 46.2% --goodput 0.85")["effective_mfu"], 3) == 0.393
    rare = goodput(f"{LLAMA} --interval 6h --mfu 0.4")
    assert 0.29 < rare["goodput"] == pytest.approx(rare["simulated_goodput"], abs=0.005)
    assert rare["effective_mfu"] == 0.4 * rare["goodput"] and rare == goodput(f"{LLAMA} --interval 6h --mfu 0.4")
    assert rare["simulated_failures"] == pytest.approx(54 * 24 / (3.093 + 0.25), rel=0.01)


@given(save=st.floats(0.001, 0.5), restart=st.floats(0, 2), interval=st.floats(0.01, 2))
def test_the_simulation_agrees_with_the_formula(save, restart, interval):
    case = Checkpointing(1.0, save, restart, interval)
    assert case.goodput == pytest.approx(interval / ((1 + restart) * (math.exp(interval + save) - 1)))
    assert case.simulate(20_000, 0).goodput == pytest.approx(case.goodput, abs=0.005)
    assert sum(case.shares().values()) == pytest.approx(1)


def test_snapshots_keep_a_long_step_from_being_lost(goodput):
    long = goodput("--mtbf 4h --step_time 2h --snapshot_time 8s --checkpoint_time 0.001s --restart_time 0")["snapshots"]
    assert long["interval_hours"] * 3600 == pytest.approx(480) and long["per_step"] == 14
    assert long["goodput_without"] == pytest.approx(2 / (4 * (math.exp(0.5) - 1)), rel=1e-5)
    assert long["goodput"] == pytest.approx(480 / (14400 * (math.exp(488 / 14400) - 1)), rel=1e-5)
    short = goodput("--mtbf 4h --step_time 1m")["snapshots"]
    assert short["per_step"] == 0 and short["goodput"] == short["goodput_without"]


def test_a_hopeless_interval_gives_no_overflow(goodput):
    assert goodput("--mtbf 1m --interval 1y")["goodput"] == 0


@pytest.mark.parametrize(
    "text",
    [
        "cause,count\nGPU,3\nnetwork,1\n",
        "\ufeffComponent;Interruption Count\r\n\r\nGPU; 3\r\nnetwork;1\r\nTotal;4\r\n",
        "cause,count\nGPU,3.00E+00\nnetwork,1.0\n",
        "time,cause\n1,GPU\n2,GPU\n3,network\n4,GPU\n",
    ],
)
def test_a_failure_report(goodput, capsys, text):
    Path("failures.csv").write_bytes(text.encode())
    found = goodput("--failure_report failures.csv --days 2")
    assert (found["mtbf_hours"], found["causes"]) == (12, {"GPU": 3, "network": 1})
    assert main(["goodput", "--failure_report", "failures.csv", "--days", "2"]) == 0
    assert "network" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "in one way"),
        ("--mtbf 3h --failures 4 --days 2", "in one way"),
        ("--mtbf 3", "with its unit"),
        ("--mtbf 0h", "from 0.001s"),
        ("--failures 4", "--days"),
        ("--device_mtbf 5y", "needs --devices"),
        ("--mtbf 3h --mfu 46", "0.46 or 46%"),
        ("--mtbf 3h --days nan", "will not do"),
        ("--mtbf 0.01s --restart_time 0", "the most to simulate"),
        ("--failure_report empty.csv --days 2", "no header with a column 'cause'"),
        ("--failure_report bad.csv --days 2", "line 2: its count should be a whole number"),
    ],
)
def test_mistakes(capsys, flags, message):
    Path("bad.csv").write_text("cause,count\nGPU,many\n")
    Path("empty.csv").touch()
    assert main(["goodput", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_times_as_people_write_them():
    assert {parse_duration(text) for text in ("90m", "1.5H", " 1h 30min", "1 hour 1800 s")} == {5400}
