import pytest

from longstraw.state import gauges


@pytest.mark.parametrize(
    ("line", "top", "limit", "usage", "prefix", "unlimited"),
    [
        ("0::/job/step", "", "memory.max", "memory.current", "", "max"),
        ("4:cpu,memory:/job/step", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 2**63),
    ],
)
def test_a_jobs_limit_bounds_what_is_free(tmp_path, monkeypatch, line, top, limit, usage, prefix, unlimited):
    (tmp_path / "cgroup").write_text(f"1:pids:/\n{line}\n")
    for group, most in (("job/step", unlimited), ("job", 1000)):
        folder = tmp_path / top / group
        folder.mkdir(parents=True, exist_ok=True)
        (folder / limit).write_text(f"{most}\n")
        (folder / usage).write_text("900\n")
        (folder / "memory.stat").write_text(f"{prefix}active_file 20\n{prefix}inactive_file 3\n")
    monkeypatch.setattr(gauges, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(gauges, "_CONTROL_GROUPS", tmp_path)
    assert gauges.free_bytes(gauges.HOST) == 123
