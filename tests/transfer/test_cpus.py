import pytest

from tsckpt._transfer import workers
from tsckpt._transfer.workers import Threads

V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "max 100000\n"}, 3),
        ("0::/as/the/host/sees/it", {"cpu.max": "1000 100000\n"}, 1),
        ("3:memory:/x\n2:cpu,cpuacct:/x", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n"}, 4),
        ("2:cpu,cpuacct:/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, None),
        ("nonsense", {}, None),
    ],
)
def test_a_cgroups_quota_is_found(tmp_path, membership, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert workers.cgroup_cpu_quota(tmp_path) == quota


def test_the_default_thread_count_respects_the_quota(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(workers, "cgroup_cpu_quota", lambda _: 3)
    assert Threads.chosen(None).for_cpu == 3
