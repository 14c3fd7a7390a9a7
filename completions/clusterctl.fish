# Written by `clusterctl --completion fish`. Put it in ~/.config/fish/completions/.
function __clusterctl_in
    set -l words (commandline -opc)
    test "$words[2]" = "$argv[1]"; and not contains -- -- $words; and not contains -- ::: $words
end

function __clusterctl_has_values
    set -l words (commandline -opc) (commandline -ct)
    set -g __clusterctl_values
    set -q words[3]; and set __clusterctl_values (clusterctl --complete $words[2..-1] 2>/dev/null)
    set -q __clusterctl_values[1]
end

complete -c clusterctl -n __clusterctl_has_values -fa '$__clusterctl_values'
complete -c clusterctl -n '__clusterctl_in ""' -fa up -d 'Start a cluster, add hosts to it, or resume it after a crash'
complete -c clusterctl -n '__clusterctl_in ""' -fa down -d 'Stop the cluster, or drain and remove some of its nodes'
complete -c clusterctl -n '__clusterctl_in ""' -fa status -d 'Show the cluster'"'"'s health, ring, nodes and jobs'
complete -c clusterctl -n '__clusterctl_in ""' -fa doctor -d 'Check that hosts could run nodes, without starting any'
complete -c clusterctl -n '__clusterctl_in up' -s n -d 'Workers per node'
complete -c clusterctl -n '__clusterctl_in up' -l workers -d 'Workers per node'
complete -c clusterctl -n '__clusterctl_in up' -l nodes -d 'How many local or Slurm nodes'
complete -c clusterctl -n '__clusterctl_in up' -l slurm -d 'Get the nodes from sbatch, with these options'
complete -c clusterctl -n '__clusterctl_in up' -l min-nodes -d 'Go on if at least this many start'
complete -c clusterctl -n '__clusterctl_in up' -l store-memory -d 'Memory for each node'"'"'s values'
complete -c clusterctl -n '__clusterctl_in up' -l hostfile -d 'A host a line, each with any of workers=, python= and setup='
complete -c clusterctl -n '__clusterctl_in up' -l python -d 'The Python to use there, 3.11 or newer'
complete -c clusterctl -n '__clusterctl_in up' -l setup -d 'Shell commands to run there first, such as '"'"'module load x'"'"''
complete -c clusterctl -n '__clusterctl_in up' -s r -d 'Packages to fetch here and send to each host'
complete -c clusterctl -n '__clusterctl_in up' -l requirements -d 'Packages to fetch here and send to each host'
complete -c clusterctl -n '__clusterctl_in up' -l ssh-config -d 'Use this instead of ~/.ssh/config'
complete -c clusterctl -n '__clusterctl_in up' -l start-timeout -d 'How long nodes may take to start'
complete -c clusterctl -n '__clusterctl_in up' -l dead-after -d 'A node this long silent is dead'
complete -c clusterctl -n '__clusterctl_in up' -l orphan-timeout -d 'A node exits after this long with no head'
complete -c clusterctl -n '__clusterctl_in up' -l cluster -d 'Which cluster'
complete -c clusterctl -n '__clusterctl_in up' -l json -d 'Print JSON, one object on a line'
complete -c clusterctl -n '__clusterctl_in up' -l help -d 'Show the help'
complete -c clusterctl -n '__clusterctl_in down' -l force -d 'Remove nodes at once'
complete -c clusterctl -n '__clusterctl_in down' -l yes -d 'Do not ask before cancelling unfinished jobs'
complete -c clusterctl -n '__clusterctl_in down' -s y -d 'Do not ask before cancelling unfinished jobs'
complete -c clusterctl -n '__clusterctl_in down' -l discard -d 'Do not save kept values to the head'"'"'s disk'
complete -c clusterctl -n '__clusterctl_in down' -l cluster -d 'Which cluster'
complete -c clusterctl -n '__clusterctl_in down' -l json -d 'Print JSON, one object on a line'
complete -c clusterctl -n '__clusterctl_in down' -l help -d 'Show the help'
complete -c clusterctl -n '__clusterctl_in status' -l watch -d 'Show the live dashboard, or off a terminal print a line for each refresh'
complete -c clusterctl -n '__clusterctl_in status' -s w -d 'Show the live dashboard, or off a terminal print a line for each refresh'
complete -c clusterctl -n '__clusterctl_in status' -l all -d 'List every cluster instead'
complete -c clusterctl -n '__clusterctl_in status' -l cluster -d 'Which cluster'
complete -c clusterctl -n '__clusterctl_in status' -l json -d 'Print JSON, one object on a line'
complete -c clusterctl -n '__clusterctl_in status' -l help -d 'Show the help'
complete -c clusterctl -n '__clusterctl_in doctor' -l hostfile -d 'A host a line, each with any of workers=, python= and setup='
complete -c clusterctl -n '__clusterctl_in doctor' -l python -d 'The Python to use there, 3.11 or newer'
complete -c clusterctl -n '__clusterctl_in doctor' -l setup -d 'Shell commands to run there first, such as '"'"'module load x'"'"''
complete -c clusterctl -n '__clusterctl_in doctor' -s r -d 'Packages to fetch here and send to each host'
complete -c clusterctl -n '__clusterctl_in doctor' -l requirements -d 'Packages to fetch here and send to each host'
complete -c clusterctl -n '__clusterctl_in doctor' -l ssh-config -d 'Use this instead of ~/.ssh/config'
complete -c clusterctl -n '__clusterctl_in doctor' -l slurm -d 'Get the nodes from sbatch, with these options'
complete -c clusterctl -n '__clusterctl_in doctor' -l cluster -d 'Which cluster'
complete -c clusterctl -n '__clusterctl_in doctor' -l json -d 'Print JSON, one object on a line'
complete -c clusterctl -n '__clusterctl_in doctor' -l help -d 'Show the help'
