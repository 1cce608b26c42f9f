"""A Spark Connect server on one test host, and its clients on another."""

import sys
from contextlib import contextmanager

from tests.support.hosts import network
from tests.support.spark import LOCAL_CLUSTER, QUICK_JVM, ROOT, confs, running

_PORT = 15002
_SERVER = "org.apache.spark.sql.connect.service.SparkConnectServer"


class Connect:
    def __init__(self, server, host, client_host):
        self.server = server
        self.host = host
        self.client_host = client_host
        self.url = f"sc://{host.address}:{_PORT}"

    def client(self, *arguments, cwd, **environment):
        """A command that can start no JVM."""
        inside = ["ip", "netns", "exec", self.client_host.namespace]
        environment |= {"JAVA_HOME": "/no/java", "no_proxy": self.host.address}
        return running(*arguments, cwd=cwd, path=[ROOT], inside=inside, environment=environment)


@contextmanager
def connect(folder, master=LOCAL_CLUSTER):
    """The server's host can answer on the server's port, and send nothing else to a client."""
    with network(2) as (host, client_host):
        host.ip(f"rule add to {client_host.address} prohibit")
        host.ip(f"rule add ipproto tcp sport {_PORT} lookup main")
        settings = confs(
            f"spark.connect.grpc.binding.address={host.address}",
            f"spark.connect.grpc.binding.port={_PORT}",
            f"spark.executor.extraJavaOptions={QUICK_JVM}",
            "spark.sql.shuffle.partitions=4",
        )
        with running(
            *("spark-submit", "--class", _SERVER, "--master", master, *settings),
            cwd=folder,
            path=[ROOT],
            inside=["ip", "netns", "exec", host.namespace],
            environment={"PYSPARK_PYTHON": sys.executable},
        ) as server:
            server.wait_for(lambda: "Spark Connect server started" in server.output)
            yield Connect(server, host, client_host)
