# Written by `clusterctl --completion bash`. Source it, or install it for bash-completion.
_clusterctl() {
    local line=${COMP_LINE:0:COMP_POINT} names= words value
    read -ra words <<<"$line"  # COMP_WORDS is also split at every : = and @.
    [[ $line == *[[:space:]] ]] && words+=("")
    local last=${words[${#words[@]}-1]}
    COMPREPLY=()
    if ((${#words[@]} == 2)); then
        names="up down status doctor --help --version"
    elif [[ $last == -* && $last != *=* && $line != *" -- "* && $line != *" ::: "* ]]; then
        case ${words[1]} in
        up) names="-n --workers --nodes --slurm --min-nodes --store-memory --hostfile --python --setup -r --requirements --ssh-config --start-timeout --dead-after --orphan-timeout --cluster --json --help" ;;
        down) names="--force --yes -y --discard --cluster --json --help" ;;
        status) names="--watch -w --all --cluster --json --help" ;;
        doctor) names="--hostfile --python --setup -r --requirements --ssh-config --slurm --cluster --json --help" ;;
        esac
    else
        while IFS=$'\t' read -r value _; do
            COMPREPLY+=("${value:${#last}-${#2}}")
        done < <(clusterctl --complete "${words[@]:1}" 2>/dev/null)
        return
    fi
    COMPREPLY=($(compgen -W "$names" -- "$last"))
}
complete -o default -F _clusterctl clusterctl
