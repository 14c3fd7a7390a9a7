"""Starting and stopping daemons: on this machine, over SSH and under Slurm."""
