"""Starting and stopping daemons: here, over SSH and under Slurm."""
