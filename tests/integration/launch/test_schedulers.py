"""Jobs started by the engines that users have: Ray, torchrun, mpirun, Slurm, and plain hosts."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

import groupcomm
from tests import namespaces, slow
from tests.cluster import PATIENCE, caught
from tests.integration.test_docs import ROOT, blocks

PAGE = ROOT / "docs" / "clusters.md"
BIN = Path(sys.executable).parent
ON_PATH = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
needs_namespaces = pytest.mark.skipif(not namespaces.available(), reason="needs root, ip, tc, nft")
TRAIN = """
import os, sys, groupcomm
with groupcomm.join() as group:
    first = group.allreduce(1)
    if group.task in sys.argv:
        os.kill(os.getpid(), 9)
    os.write(1, f"{group.task}: {first} then {group.allreduce(1)}\\n".encode())
"""
DDP = """
import os, torch, torch.distributed as dist

def train():
    dist.init_process_group("groupcomm")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.full([1], float(dist.get_rank()))).backward()
    return f"rank {dist.get_rank()} of {dist.get_world_size()}: {model.module.weight.grad.item()}"
"""
DDP_LINES = ["rank 0 of 2: 0.5", "rank 1 of 2: 0.5"]


@pytest.fixture
def run(tmp_path):
    (tmp_path / "ddp.py").write_text(DDP + "os.write(1, train().encode() + b'\\n')")
    (tmp_path / "train.py").write_text(TRAIN)

    def run(*command, **environment):
        return subprocess.run(
            list(map(str, command)),
            env=os.environ | ON_PATH | environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    return run


def test_torchrun_names_and_counts_the_tasks(cluster, run):
    cluster.embed_driver()
    torchrun = (
        "torchrun",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    )
    done = run(*torchrun, "--local-addr=127.0.0.1", "train.py", GROUPCOMM_DRIVER=cluster.address)
    assert sorted(done.stdout.splitlines()) == ["w0: 2 then 2", "w1: 2 then 2"], done.stderr


def test_an_exported_world_size_leaves_the_numbering_to_the_scheduler(cluster):
    variables = {"WORLD_SIZE": "1", "SLURM_PROCID": "7", "SLURM_NTASKS": "8"}
    assert cluster.spawn(None, lambda group: group.members, variables).result() == ("w7",)


def test_under_mpirun_the_survivors_go_on(cluster, run):
    cluster.embed_driver()
    flags = "--allow-run-as-root", "--oversubscribe", "--runtime-options", "recoverable"
    done = run(
        "mpirun", *flags, "-n", 3, "python", "train.py", "w1", GROUPCOMM_DRIVER=cluster.address
    )
    assert {"w0: 3 then 2", "w2: 3 then 2"} <= set(done.stdout.splitlines()), done.stderr


@pytest.mark.parametrize("driver", [slow("named"), "started by rank 0"])
def test_stock_ddp_trains_on_every_task_of_mpirun(cluster, run, driver):
    cluster.embed_driver()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(spare.getsockname()[1])}
    variables = {"GROUPCOMM_DRIVER": cluster.address} if driver == "named" else master
    flags = "--allow-run-as-root", "--oversubscribe"
    done = run("mpirun", *flags, "-n", 2, "python", "ddp.py", **variables)
    assert sorted(done.stdout.splitlines()) == DDP_LINES, done.stderr


SLURM = """
ClusterName=test
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
MpiDefault=none
KillOnBadExit=1
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={0}
SlurmdSpoolDir={0}
SlurmctldPidFile={0}/controller.pid
SlurmdPidFile={0}/node.pid
SlurmctldLogFile={0}/controller.log
SlurmdLogFile={0}/node.log
NodeName=localhost CPUs=4 RealMemory=4000 TmpDisk=100
PartitionName=all Nodes=localhost Default=YES
"""


@pytest.fixture
def under_slurm(tmp_path, run):
    """Runs shell lines, in which $0 is the example's script, and gives the job's output."""
    if not (shutil.which("slurmctld") and namespaces.available()):
        pytest.skip("needs Slurm, root, ip, tc, nft")
    (tmp_path / "slurm.conf").write_text(SLURM.format(tmp_path))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # so that it looks for none
    start = """
        set -e; hostname localhost; slurmctld; slurmd
        until sinfo -h -o %t | grep -q idle; do sleep 0.1; done
    """
    apart = "unshare", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"

    def under_slurm(lines):
        with namespaces.Hosts(1) as hosts:
            script = ROOT / "examples" / "slurm.sbatch"
            command = *hosts.prefix(0), *apart, "bash", "-c", start + lines, script
            done = run(*command, SLURM_CONF=str(tmp_path / "slurm.conf"))
        assert (tmp_path / "out").exists(), done.stderr
        return (tmp_path / "out").read_text()

    return under_slurm


def test_the_slurm_script_outlives_a_task_with_the_planned_options(tmp_path, under_slurm):
    (tmp_path / "job.toml").write_text(blocks(PAGE, "toml")[0])
    output = under_slurm("""
        export JOB=job.toml
        sbatch --wait --output out $(groupcomm plan job.toml --format slurm) "$0" train.py w1
    """)
    assert {"w0: 3 then 2", "w2: 3 then 2"} <= set(output.splitlines())


@pytest.mark.slow
def test_stock_ddp_trains_on_every_task_of_srun(under_slurm):
    output = under_slurm('sbatch --wait --output out --ntasks 2 "$0" ddp.py')
    assert set(DDP_LINES) <= set(output.splitlines()) and "Killed" not in output


@pytest.mark.parametrize("ending", ["scancel $job", slow("scontrol requeuehold $job")])
def test_a_job_that_slurm_stops_ends_in_a_checkpoint(tmp_path, under_slurm, ending):
    output = under_slurm(f"""
        job=$(sbatch --parsable --output out --ntasks 2 "$0" {ROOT}/tests/programs/preemptible.py)
        until [ "$(grep -c training out)" = 2 ]; do sleep 0.1; done
        {ending}
        while squeue -h -o %t | grep -qE 'R$|CG'; do sleep 0.1; done
    """)
    assert list((tmp_path / "checkpoints").glob("step-*.pt")) and "Traceback" not in output, output
    assert not list(tmp_path.glob("groupcomm-*"))


def test_the_manifests_are_valid_and_their_variables_make_a_group(cluster):
    manifests = list(yaml.safe_load_all((ROOT / "examples" / "kubernetes.yaml").read_text()))
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    job = manifests[-1]["spec"]
    assert job["podReplacementPolicy"] == "TerminatingOrFailed" and "podFailurePolicy" not in job
    pods = [each["spec"]["template"]["spec"] for each in manifests if "template" in each["spec"]]
    assert [pod["enableServiceLinks"] for pod in pods] == [False, False]
    (container,) = job["template"]["spec"]["containers"]
    pod = {entry["name"]: entry.get("value", "from the secret") for entry in container["env"]}
    service, drivers = manifests[0]["metadata"]["name"], manifests[1]
    names = (f"{drivers['metadata']['name']}-{i}" for i in range(drivers["spec"]["replicas"]))
    assert pod["GROUPCOMM_DRIVER"] == ",".join(f"{name}.{service}:7570" for name in names)
    cluster.start_drivers(env=os.environ | {"GROUPCOMM_SECRET": pod["GROUPCOMM_SECRET"]})
    pods = [
        cluster.spawn(None, lambda group: group.members, pod | {"JOB_COMPLETION_INDEX": str(index)})
        for index in range(4)
    ]
    assert {pod.result() for pod in pods} == {("w0", "w1", "w2", "w3")}


@pytest.mark.parametrize("variable", ["SLURM_NTASKS", "PMI_SIZE", "JOB_COMPLETION_INDEX"])
def test_a_task_among_several_does_not_train_alone(monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    assert f"{variable}=2 shows several tasks" in str(caught(groupcomm.join))


@needs_namespaces
def test_the_docs_commands_run_a_job_on_three_hosts(tmp_path, run):
    assert run("groupcomm", "secret", "job.secret").returncode == 0
    lines = blocks(PAGE, "sh")[0].replace("head:", f"{namespaces.DRIVER_HOST}:").splitlines()
    driver, tasks = (shlex.split(line, comments=True) for line in lines)
    with namespaces.Hosts(2) as hosts:

        def start(host, command):
            pipes = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | ON_PATH}
            return subprocess.Popen([*hosts.prefix(host), *command], cwd=tmp_path, **pipes)

        with start("hub", driver) as daemon:
            try:
                outputs = [run.communicate()[0] for run in [start(0, tasks), start(1, tasks)]]
            finally:
                daemon.terminate()
    assert [output.count("4 then 4") for output in outputs] == [2, 2]


RAY = """
import os, sys, ray, groupcomm, groupcomm.ray
ray.init(num_cpus=3, include_dashboard=False, object_store_memory=100 << 20, log_to_driver=False)

def train():
    doomed = not os.environ["GROUPCOMM_REPLACEMENT"]
    with groupcomm.join() as group:
        sizes = []
        while len(sizes := group.sync(sizes, wait_for=3)) < 4:
            if doomed and group.task == "w1" and len(sizes) == 2:
                ray.kill(ray.get_runtime_context().current_actor)
                __import__("signal").pause()
            sizes.append(group.allreduce(1))
        return sizes, doomed

results = groupcomm.ray.run(train, 3)
assert results == {f"w{i}": ([3, 3, 2, 3], i != 1) for i in range(3)}, results
for doomed in (lambda: 1 / 0, lambda: sys.exit('no data')):
    try:
        groupcomm.ray.run(doomed, 1)
    except groupcomm.CollectiveFailed as error:
        print(error)
"""


def on_ray(program, tmp_path, run):
    (tmp_path / "job.py").write_text(program)
    # Without this file, Ray asks the clouds' metadata services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    if "Cluster(" not in program:  # or it would look for the cluster of a run that was killed
        settings["RAY_ADDRESS"] = "local"
    settings["RAY_worker_niceness"] = "0"  # at the default of 15, actors starve beside other tests
    with namespaces.Hosts(1) as hosts:
        hosts.run(0, f"ip route add default via {namespaces.DRIVER_HOST}")
        apart = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
        done = run(*hosts.prefix(0), *apart, "python", "job.py", **settings)
    assert done.returncode == 0, done.stderr
    return done


@needs_namespaces
def test_on_ray_a_killed_actor_is_replaced_an_error_is_raised_and_torch_trains(tmp_path, run):
    stock = f"{DDP}\nassert list(groupcomm.ray.run(train, 2).values()) == {DDP_LINES}\n"
    done = on_ray(RAY + stock + blocks(PAGE, "python ray")[0], tmp_path, run)
    assert "w0 raised ZeroDivisionError" in done.stdout and "lost w1" in done.stderr
    assert "SystemExit: no data" in done.stdout


RAY_STANDBYS = """
import os, subprocess, sys, time, ray, groupcomm, groupcomm.ray
from ray.cluster_utils import Cluster

def train(caller, folder):
    with groupcomm.join() as group:
        if group.rank == 0:
            os.kill(caller, 9)
        while os.path.exists(f"/proc/{caller}"):
            time.sleep(0.05)
        group.barrier()
        if group.task == "w0":
            os._exit(1)
        with open(f"{folder}/{group.task}", "w") as file:
            file.write(str(group.allreduce(1)))

if sys.argv[1:]:
    ray.init(sys.argv[1])
    groupcomm.ray.run(train, 3, args=[os.getpid(), os.getcwd()], standbys=True)
cluster, node = Cluster(), {"num_cpus": 1, "object_store_memory": 100 << 20}
cluster.add_node(include_dashboard=False, **node)
ray.init(cluster.address)
try:
    groupcomm.ray.run(train, 1, standbys=True)
except groupcomm.ConfigError as error:
    print(error)
cluster.add_node(**node), cluster.add_node(**node)
assert subprocess.run([sys.executable, __file__, cluster.address]).returncode == -9
while any(actor["State"] != "DEAD" for actor in ray._private.state.actors().values()):
    time.sleep(0.2)
"""


@pytest.mark.slow
@needs_namespaces
def test_on_ray_with_standbys_the_actors_outlive_the_caller_and_then_end(tmp_path, run):
    done = on_ray(RAY_STANDBYS, tmp_path, run)
    assert "standbys need 3 nodes, and this cluster has 1" in done.stdout
    assert [(tmp_path / task).read_text() for task in ("w1", "w2")] == ["2", "2"]
