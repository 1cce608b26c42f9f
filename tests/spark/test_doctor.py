"""The doctor, on a healthy cluster and on sick ones."""

import re

import pytest

from ps import Mesh
from spark_jobs.doctor.command import examine

pytestmark = pytest.mark.spark

DOCTOR = """
import sys
from ps import Mesh, MeshError
from spark_jobs.doctor import doctor

try:
    doctor(sys.argv[2:], eval(sys.argv[1]))
except MeshError as error:
    sys.exit(f"{type(error).__name__}: {error}")
"""


def test_local_mode(spark, capsys):
    assert examine(spark, Mesh()) == []
    driver, executor = capsys.readouterr().out.splitlines()
    assert driver.startswith(f"driver of local[4]: Spark {spark.version}, psmesh ")
    assert re.match(r"executor 0 on \S+: 4 slots on .*torch \d", executor)


def consult(cluster, mesh, *settings):
    command = cluster.start("python", "-c", DOCTOR, mesh, settings=settings)
    return command.wait(), command


@pytest.mark.slow
def test_it_times_the_links_of_a_healthy_cluster(cluster):
    for host in cluster.hosts[:2]:
        cluster.add_worker(host)
    cluster.hosts[0].limit(cluster.hosts[0].interface, megabits=20)
    status, doctor = consult(cluster, "Mesh()", "spark.cores.max=2")
    assert (status, doctor.last_line) == (0, "no problem found"), doctor.output
    speeds = dict(re.findall(r"on (\w+) to .*: ([\d,]+) Mbit/s", doctor.output))
    assert 10 < int(speeds["host2"]) < 30 < int(speeds["host3"].replace(",", ""))


@pytest.mark.slow
def test_it_names_other_versions_and_unreachable_peers(cluster, tmp_path):
    first, second, _ = cluster.hosts
    older = tmp_path / "older/psmesh-0.0.1.dist-info"
    older.mkdir(parents=True)
    (older / "METADATA").write_text("Name: psmesh\nVersion: 0.0.1\n")
    cluster.add_worker(first)
    cluster.add_worker(second, PYTHONPATH=older.parent)
    first.ip(f"neighbour replace {second.address} lladdr 02:00:00:00:00:99 dev {first.interface}")
    mesh = "Mesh(heartbeat_timeout=6, ports='4100-4101')"
    status, doctor = consult(cluster, mesh, "spark.cores.max=2")
    assert status == 1
    assert doctor.last_line.startswith("ClusterError: executor 1 on host3 runs psmesh 0.0.1, but")
    unreachable = (
        f"executor 0 on host2 cannot reach executor 1 on host3 at {second.address} port 4100"
    )
    assert unreachable in doctor.output


@pytest.mark.slow
def test_it_says_when_no_executor_comes(cluster):
    status, doctor = consult(cluster, "Mesh(start_timeout=3)")
    assert status == 1
    assert "after 3 s, tasks had started in only 0 of 1 slots" in doctor.last_line
