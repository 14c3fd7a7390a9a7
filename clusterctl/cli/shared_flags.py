"""The options that several commands share."""

from typing import Annotated, NamedTuple

from clusterctl.cli.declaring import argument, deadlines_option, hosts_option, nodes_option, option, resources_option
from clusterctl.cli.suggestions import complete_clusters, complete_hosts, complete_ids, complete_jobs

ClusterName = Annotated[
    str | None,
    option(
        "--cluster NAME",
        "Which cluster, or HOST:NAME. By default $CLUSTERCTL_CLUSTER, the project's, or `default`.",
        autocompletion=complete_clusters,
    ),
]
Json = Annotated[bool, option("--json", "Print JSON, one object on a line.")]
AnyId = Annotated[str, argument("ID", "A job, a task, a node or `head`. By default, the last job.", complete_ids)]
HostArguments = Annotated[
    list[str] | None,
    argument(
        "HOST",
        "Anything that ssh accepts, user@host:port, a range such as lab[01-12], or `local` for this machine.",
        complete_hosts,
    ),
]
Hosts = Annotated[
    list[str] | None,
    nodes_option("--hosts HOST,...", "Run on these hosts instead of this machine.", autocompletion=complete_hosts),
]


Slurm = Annotated[str | None, nodes_option("--slurm OPTIONS", "Get the nodes from sbatch, with these options.")]
Hostfile = Annotated[
    str | None,
    hosts_option("--hostfile FILE", "A host a line, each with any of workers=, nice=, labels=, python=, setup=."),
]
Python = Annotated[str | None, hosts_option("--python PATH", "The Python to use there, 3.11 or newer.")]
Setup = Annotated[
    str | None, hosts_option("--setup COMMAND", "Shell commands to run there first, such as 'module load x'.")
]
Requirements = Annotated[
    str | None, hosts_option("-r --requirements FILE", "Packages to fetch here and send to each host.")
]
SshConfig = Annotated[str | None, hosts_option("--ssh-config FILE", "Use this instead of ~/.ssh/config.")]


class UpOptions(NamedTuple):
    """The options that describe a cluster, as they were typed."""

    workers: Annotated[
        int | None, nodes_option("-n --workers N", "Workers per node. By default, one for each CPU.", min=1)
    ] = None
    nodes: Annotated[
        int | None, nodes_option("--nodes N", "How many local or Slurm nodes. By default 1.", min=1, max=4096)
    ] = None
    slurm: Slurm = None
    head_address: Annotated[
        str | None, nodes_option("--head-address HOST", "The name or address at which Slurm nodes find the head.")
    ] = None
    idle_timeout: Annotated[
        str | None, nodes_option("--idle-timeout TIME", "A Slurm node this long idle gives its allocation back.")
    ] = None
    min_nodes: Annotated[
        int | None, nodes_option("--min-nodes N", "Go on if at least this many start. By default, all.", min=1)
    ] = None
    store_memory: Annotated[
        str | None, nodes_option("--store-memory SIZE", "Memory for each node's values. The rest go to disk.")
    ] = None
    nice: Annotated[
        int | None, nodes_option("--nice N", "Run tasks at this priority, up to 19, the lowest.", min=0, max=19)
    ] = None
    fair: Annotated[
        bool | None, nodes_option("--fair/--no-fair", "Share the workers among jobs of equal priority.")
    ] = None
    label: Annotated[
        list[str] | None, nodes_option("--label NAME", "Name these nodes as a group for --on. '' takes labels off.")
    ] = None
    limit: Annotated[
        list[str] | None, nodes_option("--limit NAME=N", "A limit for all jobs, which --uses takes of. 0 removes it.")
    ] = None
    hostfile: Hostfile = None
    python: Python = None
    setup: Setup = None
    requirements: Requirements = None
    ssh_config: SshConfig = None
    start_timeout: Annotated[
        str | None, deadlines_option("--start-timeout TIME", "How long nodes may take to start. By default 2m.")
    ] = None
    dead_after: Annotated[
        str | None, deadlines_option("--dead-after TIME", "A node this long silent is dead. By default 10s.")
    ] = None
    orphan_timeout: Annotated[
        str | None,
        deadlines_option(
            "--orphan-timeout TIME",
            "A node exits after this long with no head, and a silent Python client loses its job. By default 24h.",
        ),
    ] = None


# Beyond these, a number is a mistake, and would not fit in a message.
MOST = 1_000_000
_MOST_PRIORITY = 10_000
Job = Annotated[str, argument("JOB", "A job's number or name, or `last`.", complete_jobs)]
Priority = Annotated[
    int | None, resources_option("--priority N", "Higher runs first.", min=-_MOST_PRIORITY, max=_MOST_PRIORITY)
]
MaxParallel = Annotated[
    int | None, resources_option("-j --jobs --max-parallel N", "Run at most N tasks at once.", min=1, max=MOST)
]
