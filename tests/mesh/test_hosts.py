"""Nodes with addresses of their own."""

from dataclasses import replace

import pytest

from ps import ClusterError
from tests.support.faults import fragile
from tests.support.hosts import HostLauncher, network
from tests.support.mesh import Rows, assert_same_bits, classes, train

ROWS = Rows(classes())


@pytest.fixture
def hosts():
    with network(3) as made:
        yield made


def train_on(driver, launcher, **settings):
    return driver.call(train, fragile(), ROWS, launcher=launcher, epochs=3, **settings)


def test_nodes_find_each_other_whatever_their_interfaces_are_called(hosts):
    driver, *others = hosts
    fitted = train_on(driver, HostLauncher(ROWS, 2, driver, others))
    assert_same_bits(fitted.model, train(fragile(), ROWS, epochs=3).model)


def test_a_node_on_the_drivers_host_where_its_name_means_loopback(hosts):
    class Launcher(HostLauncher):
        def hosts(self):
            return "0.0.0.0", self.driver.address

        def start(self, member):
            host = "localhost" if member.rank == 0 else self.driver.address
            self._ticket = replace(self._ticket, coordinator=(host, self._ticket.coordinator[1]))
            super().start(member)

    fitted = train_on(hosts[0], Launcher(ROWS, 2, hosts[0], hosts))
    assert [record["recoveries"] for record in fitted.history] == [0, 0, 0]


def test_a_link_that_goes_silent_one_way_is_named_by_both_ends(hosts):
    driver, first, second = hosts

    def silence(record):
        if record["epoch"] == 1:
            first.ip(f"neighbour replace {second.address} lladdr 02:00:00:00:00:99 dev nic0")

    mesh = {"heartbeat_timeout": 2, "max_failures": 1}
    both_ends = r"link between worker [01] on \S+ and worker [01] on \S+ broke: silent for \d+ s"
    with pytest.raises(ClusterError, match=both_ends + r".*max_failures=1"):
        train_on(
            driver, HostLauncher(ROWS, 2, driver, [first, second]), mesh=mesh, on_record=silence
        )
