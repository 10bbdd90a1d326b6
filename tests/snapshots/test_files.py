"""One rank's files of a snapshot."""

from pathlib import Path

import torch

from longstraw.snapshots.files import SnapshotFiles
from longstraw.snapshots.record import Part, Record


def test_each_part_that_is_written_checked_or_loaded_counts_as_progress():
    folder, progress = Path("run/snapshot-000001/rank-0"), []
    tensors = {name: torch.randn(3, 2) for name in "abc"}
    files = SnapshotFiles(folder, True, lambda: progress.append(None))
    files.begin_writing({}, {"owner": {"key": Record(parts={name: Part.of(each) for name, each in tensors.items()})}})
    assert not files.is_writing(60) and len(progress) == 3

    _, records = files.load(1)
    assert len(progress) == 6
    for name, part in records["key"].parts.items():
        assert torch.equal(next(part.load(torch.device("cpu"))), tensors[name])
    assert len(progress) == 9
