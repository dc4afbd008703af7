"""A real Slurm, whose nodes are hosts made of network namespaces."""

import os
import shutil
import socket

from tests.support import servers

CONFIG = """\
ClusterName=test
SlurmctldHost={name}({address})
AuthInfo=socket={folder}/munge,cred_expire=10
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir=/mnt/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
MailProg=/bin/true
GresTypes=gpu
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def installed():
    return all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged")))


def start(network, folder, nodes=2):
    """Each node has four CPUs, and two device files that pose as GPUs. Gives the first host."""
    hosts = [network.add() for _ in range(nodes)]
    (folder / "state").mkdir(parents=True)
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which does nothing until a plugin asks
    text = CONFIG.format(name=socket.gethostname().partition(".")[0], address=hosts[0].address, folder=folder)
    text += "".join(f"NodeName=n{at} NodeAddr={x.address} CPUs=4 Gres=gpu:2\n" for at, x in enumerate(hosts))
    (folder / "slurm.conf").write_text(text)
    for host in hosts:
        (host.disk / "spool").mkdir()
        host.env["SLURM_CONF"] = str(folder / "slurm.conf")
    files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
    hosts[0].start("munged", "--foreground", "--force", *(f"--{x}={folder / name}" for x, name in files.items()))
    servers.wait_for((folder / "munge").exists, "munge")
    hosts[0].start("slurmctld", "-D")
    for at, host in enumerate(hosts):
        host.start("slurmd", "-D", "-N", f"n{at}")
    idle = ["sinfo", "--noheader", "--Node", "--format=%t"]
    servers.wait_for(lambda: hosts[0].run(*idle, check=False).stdout.split() == ["idle"] * nodes, "Slurm's nodes", 60)
    return hosts[0]
