import json
from pathlib import Path

import numpy as np
import pytest

from longstraw.data.digests import digest
from longstraw.records.ledger import Ledger, Totals
from tests.tiny import write_rows

DONE = {"flops": 100.0, "peak_flops_per_second": 40.0}


def test_time_is_told_apart_across_a_kill():
    marks = [
        (0, "starting", 0, {}),
        (5, "training", 1, {}),
        (15, "training", 1, DONE),
        (15, "training", 2, {}),
        (20, "saving", 0, {}),
        (22, "training", 2, {}),
        (27, "training", 2, DONE),
        (27, "training", 3, {}),
    ]
    write_rows(
        Path("ledger.jsonl"), [{"time": t, "doing": doing, "step": step, **more} for t, doing, step, more in marks]
    )
    Path("status.json").write_text(json.dumps({"time": 30}))
    assert [Totals.of(Path(), alive).seconds["training"] for alive in (True, False)] == [23, 20]

    ledger = Ledger(Path(), started=90, step=1)
    ledger.mark("training", time=94, step=2)
    ledger.mark("training", time=104, step=2, **DONE)
    ledger.mark("evaluating", time=104)
    ledger.mark("finished", time=110)
    Ledger(Path(), started=5000, step=2).mark("finished", time=5000)
    totals = Totals.of(Path(), False)
    wanted = {"training": 20, "evaluating": 6, "saving": 2, "starting": 5, "restarting": 4, "lost": 13, "down": 60}
    assert totals.seconds == wanted and totals.restarts == 2
    assert (totals.goodput, totals.flops, totals.mfu) == (pytest.approx(20 / 110), 200, 0.25)


def test_a_digest_tells_values_apart_but_not_their_order_or_address():
    different = ["1", 1, [1], ["1"], [[1]], ["a", "b"], ["ab"], {"a": "b"}, None, "None", np.arange(2), np.arange(3)]
    assert len(set(map(digest, different))) == len(different)
    assert digest({"a": {1, "x"}, "b": object()}) == digest({"b": object(), "a": {"x", 1}})
