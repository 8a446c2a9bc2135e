"""slurm.sbatch under a real Slurm, with a study whose one epoch outlasts its time limit."""

import re

from tests.cluster.hosts import ROOT, say
from tests.cluster.studies import scores_in, slowly, write_photos, write_study
from tests.servers import wait_for

SLURM_CONF = """
ClusterName=test
SlurmctldHost=node
SlurmUser=root
AuthInfo=socket=/run/munge/socket,cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName=node CPUs=48 RealMemory=200000 Gres=gpu:4
PartitionName=main Nodes=node Default=YES State=UP
"""
# One epoch of 48 pauses: 158 s, which no one turn of 120 to 150 s can hold.
EXPERIMENTS = {"long": {"training": {"max_epochs": 1, "batch_size": 2, "piece_size": 2, "loss": slowly(3.3)}}}


def check(network):
    conf = network.folder / "slurm.conf"
    node = network.add_host("node", SLURM_CONF=str(conf))
    conf.write_text(SLURM_CONF.format(folder=node.folder))
    # Slurm wants a device file for each GPU that it deals out.
    conf.with_name("gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero,/dev/full,/dev/random\n")
    node.run("mkdir /run/munge && mungekey --keyfile /run/munge/key")
    files = " ".join(f"--{name}-file /run/munge/{name}" for name in ("key", "seed", "log"))
    node.run(f"munged --force --socket /run/munge/socket {files}")
    node.run(f"mkdir {node.folder}/state {node.folder}/spool && slurmctld && slurmd")
    wait_for(lambda: "idle" in node.run("sinfo", status=None), 120, 2)
    study = write_study(node.home / "study", write_photos(node), node.home / "runs", EXPERIMENTS)

    say("a job that needs more than its three minutes")
    node.run(f"sbatch --gpus-per-node=4 --time=3 --signal=B:USR1@30 {ROOT}/slurm.sbatch study.yaml", study)
    wait_for(lambda: not node.run("squeue --noheader").strip(), 1500, 5)
    output = (study / "slurm-1.out").read_text()
    job = node.run("scontrol show job 1")
    assert "JobState=COMPLETED" in job, job + output
    assert "NumCPUs=32" in job
    assert int(re.search(r"Restarts=(\d+)", job)[1]) >= 1
    assert "Returning to the queue" in output
    assert "Report:" in output

    say("the same study, left alone")
    node.run(f"longtail run study.yaml --in-process --workspace {node.home}/alone", study)
    assert scores_in(node.home / "runs") == scores_in(node.home / "alone")
