"""Starting and stopping daemons: on this machine, over SSH and under Slurm.

What is asked for   hosts, project_file, folders (the state folder and its configuration)
The head            daemons, watchdog, remote_head
Nodes               launcher (what the head asks of each way), local, ssh, slurm, srun
On a host           agent and agent_client, remote_node, doctor
What a host is sent bundles, wheels, bootstrap (a Python)
"""
