import pytest

from steadytune_trainer.runtime import memory

VERSION_2 = {
    "memory.max": "1000\n",
    "memory.stat": "anon 300\nfile 500\nshmem 50\n",
    "memory.events": "oom_kill 2\n",
}
VERSION_1 = {
    "memory.limit_in_bytes": "1000\n",
    "memory.stat": "total_rss 300\ntotal_cache 500\ntotal_shmem 50\n",
    "memory.oom_control": "under_oom 0\noom_kill 2\n",
}


@pytest.mark.parametrize(
    ("membership", "limited", "contents"),
    [
        pytest.param("0::/", "", VERSION_2, id="a container's own namespace"),
        pytest.param("0::/kubepods/pod/one", "kubepods/pod/one", VERSION_2, id="a privileged container"),
        pytest.param("5:cpu,cpuacct:/a\n4:memory:/pod/one", "memory/pod/one", VERSION_1, id="version 1"),
        pytest.param("4:memory:/pod/one", "memory", VERSION_1, id="version 1, mounted at the container's"),
    ],
)
def test_the_limit_is_the_containers_and_page_cache_is_free(
    tmp_path, monkeypatch, membership, limited, contents
):
    (group := tmp_path / "cgroup" / limited).mkdir(parents=True)
    for name, text in contents.items():
        (group / name).write_text(text)
    (tmp_path / "membership").write_text(membership)
    groups = memory.own_groups("memory", tmp_path / "cgroup", tmp_path / "membership")
    monkeypatch.setattr(memory, "own_groups", lambda _: groups)

    assert (memory.limit_bytes(), memory.available_bytes(), memory.oom_kills()) == (1000, 650, 2)


def test_a_pods_limit_holds_where_its_container_has_none(tmp_path):
    (container := tmp_path / "container").mkdir()
    (container / "memory.max").write_text("max\n")
    (tmp_path / "memory.max").write_text("700\n")

    assert memory.limit_bytes([container, tmp_path]) == 700
