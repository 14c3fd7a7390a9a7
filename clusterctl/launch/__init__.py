"""These modules start and stop daemons: on this machine, over SSH and under Slurm."""
