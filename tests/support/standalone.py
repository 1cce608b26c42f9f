"""A Spark standalone cluster on test hosts. Each has an address, a name and a disk of its own."""

import re
import shlex
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.hosts import network
from tests.support.spark import QUICK_JVM, ROOT, confs, running

_DEPLOY = "org.apache.spark.deploy"


class Standalone:
    """The master and the driver run on `head`. No other host can see the folder `private`."""

    def __init__(self, stack, folder, hosts, settings):
        self.head, *self.hosts = hosts
        self.private = folder / "private"
        self.url = f"spark://{self.head.address}:7077"
        self._stack = stack
        self._folder = folder
        self._daemon_options = " ".join([QUICK_JVM, *(f"-D{setting}" for setting in settings)])
        self.private.mkdir()
        names = "".join(f"{host.address} {host.name}\n" for host in hosts)
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        master = self._daemon(self.head, "master.Master", "--host", self.head.address)
        master.wait_for(lambda: "I have been elected leader" in master.output)

    def add_worker(self, host, cores=1, **environment):
        options = ["--cores", cores, "--memory", "2g", "--work-dir", self._folder / host.name]
        return self._daemon(host, "worker.Worker", *options, self.url, **environment)

    def start(self, program, *arguments, settings=()):
        """Spark's options come before `arguments` for `spark-submit`, and otherwise after."""
        quick = f"spark.executor.extraJavaOptions={QUICK_JVM}"
        options = ["--master", self.url, *confs(quick, *settings)]
        words = [*options, *arguments] if program == "spark-submit" else [*arguments, *options]
        return self._run(self.head, program, *words)

    def cut_off(self, host):
        """Packets vanish, as when a cable is pulled: nobody's connection is reset."""
        self.head.ip(f"link set port{self.hosts.index(host)} nomaster")

    def python_processes_linked_to_head(self):
        """Nodes, that is: Spark's own Python talks to its executor alone."""
        listings = (
            ["ip", "netns", "exec", host.namespace, "ss", "-Htnp", "dst", self.head.address]
            for host in self.hosts
        )
        sockets = "".join(subprocess.check_output(each, text=True) for each in listings)
        return len(set(re.findall(r'"python[^"]*",pid=(\d+)', sockets)))

    def _daemon(self, host, name, *arguments, **environment):
        environment["SPARK_DAEMON_JAVA_OPTS"] = self._daemon_options
        return self._run(host, "spark-class", f"{_DEPLOY}.{name}", *arguments, **environment)

    def _run(self, host, *arguments, **environment):
        steps = [f"mount --bind {self._folder}/hosts /etc/hosts"]
        if host is not self.head:
            steps.append(f"mount -t tmpfs none {shlex.quote(str(self.private))}")
        inside = host.inside(*steps)
        environment |= {"SPARK_LOCAL_IP": host.address, "SPARK_LOCAL_DIRS": self._folder}
        cwd = self.private if host is self.head else self._folder
        return self._stack.enter_context(
            running(*arguments, cwd=cwd, path=[ROOT], inside=inside, environment=environment)
        )


@contextmanager
def standalone(folder, hosts, settings=()):
    """`settings` are for the master and the workers, of which none has been started."""
    with network(hosts + 1) as made, ExitStack() as stack:
        yield Standalone(stack, folder, made, settings)
