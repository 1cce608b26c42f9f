"""The doctor, on a healthy cluster and on sick ones."""

import re

import pytest

from ps import Mesh
from spark_jobs.cli import main
from spark_jobs.doctor.command import examine

pytestmark = pytest.mark.spark


def test_local_mode(spark, capsys):
    assert examine(spark, Mesh()) == []
    driver, executor = capsys.readouterr().out.splitlines()
    assert driver.startswith(f"driver of local[4]: Spark {spark.version}, psmesh ")
    assert re.match(r"executor 0 on \S+: 4 slots on .*torch \d", executor)


@pytest.mark.parametrize("setting", ["mesh.workers=2", "train.ports=1-2"])
def test_a_setting_that_it_would_ignore(setting, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--set", setting])
    assert f"no use for {setting.partition('=')[0]}; it takes" in capsys.readouterr().err


def consult(cluster, *mesh, settings=()):
    overrides = [f"--set=mesh.{setting}" for setting in mesh]
    command = cluster.start("psmesh", "doctor", *overrides, "--", settings=settings)
    return command.wait(), command


@pytest.mark.slow
@pytest.mark.soak
def test_it_times_the_links_of_a_healthy_cluster(cluster):
    for host in cluster.hosts[:2]:
        cluster.add_worker(host)
    cluster.hosts[0].limit(cluster.hosts[0].interface, megabits=20)
    status, doctor = consult(cluster, settings=["spark.cores.max=2"])
    assert (status, doctor.last_line) == (0, "no problem found"), doctor.output
    speeds = dict(re.findall(r"on (\w+) to .*: ([\d,]+) Mbit/s", doctor.output))
    assert 10 < int(speeds["host2"]) < 30 < int(speeds["host3"].replace(",", ""))


@pytest.mark.slow
@pytest.mark.soak
def test_it_names_other_versions_and_unreachable_peers(cluster, tmp_path):
    first, second, _ = cluster.hosts
    older = tmp_path / "older/psmesh-0.0.1.dist-info"
    older.mkdir(parents=True)
    (older / "METADATA").write_text("Name: psmesh\nVersion: 0.0.1\n")
    cluster.add_worker(first)
    cluster.add_worker(second, PYTHONPATH=older.parent)
    first.ip(f"neighbour replace {second.address} lladdr 02:00:00:00:00:99 dev {first.interface}")
    mesh = ["heartbeat_timeout=6", "ports=4100-4101"]
    status, doctor = consult(cluster, *mesh, settings=["spark.cores.max=2"])
    assert status == 1
    assert doctor.last_line.startswith("psmesh: executor 1 on host3 runs psmesh 0.0.1, but")
    unreachable = (
        f"executor 0 on host2 cannot reach executor 1 on host3 at {second.address} port 4100"
    )
    assert unreachable in doctor.output


@pytest.mark.slow
def test_it_says_when_no_executor_comes(cluster):
    status, doctor = consult(cluster, "start_timeout=3")
    assert status == 1
    assert "after 3 s, tasks had started in only 0 of 1 slots" in doctor.last_line
