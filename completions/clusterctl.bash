# Written by `clusterctl --completion bash`. Source it, or install it for bash-completion.
_clusterctl() {
    local line=${COMP_LINE:0:COMP_POINT} names= words value
    read -ra words <<<"$line"  # COMP_WORDS is also split at every : = and @.
    [[ $line == *[[:space:]] ]] && words+=("")
    local last=${words[${#words[@]}-1]}
    COMPREPLY=()
    if ((${#words[@]} == 2)); then
        names="up down status doctor clean submit run retry wait results jobs tasks logs why inspect cancel stop pause resume set exec shell debug handles put get rm --help --version"
    elif [[ $last == -* && $last != *=* && $line != *" -- "* && $line != *" ::: "* ]]; then
        case ${words[1]} in
        up) names="-n --workers --nodes --slurm --head-address --idle-timeout --min-nodes --store-memory --nice --fair --no-fair --label --limit --hostfile --python --setup -r --requirements --ssh-config --start-timeout --dead-after --orphan-timeout --head --print-unit --cluster --json --help" ;;
        down) names="--force --yes -y --discard --cluster --json --help" ;;
        status) names="--watch -w --all --prometheus --cluster --json --help" ;;
        doctor) names="--hostfile --python --setup -r --requirements --ssh-config --slurm --cluster --json --help" ;;
        clean) names="--older-than --dry-run --cluster --json --help" ;;
        submit) names="--shell --each --each-format --no-header -0 --null --grid --batch --commands --follow --pipe --block --allow-empty -k --keep-order --all-workers --all-nodes --torchrun --out --artifact --junit-from --checkpoint --data --into --eager --send --stdin --returns --ok-status --pure --name --env --secret --on-done --after --cache --checkpoint-every --sync --no-sync --clean-env --retries --timeout --fail-fast --at-most-once --fresh --stream --cpus --gpus --gpu-memory --memory --on --uses --delay --priority -j --jobs --max-parallel --port -o --output --junit --verbatim -r --requirements --tag --detach --dry-run --cluster --json --help" ;;
        run) names="--shell --each --each-format --no-header -0 --null --grid --batch --commands --follow --pipe --block --allow-empty -k --keep-order --all-workers --all-nodes --torchrun --out --artifact --junit-from --checkpoint --data --into --eager --send --stdin --returns --ok-status --pure --name --env --secret --on-done --after --cache --checkpoint-every --sync --no-sync --clean-env --retries --timeout --fail-fast --at-most-once --fresh --stream --cpus --gpus --gpu-memory --memory --on --uses --delay --priority -j --jobs --max-parallel --port -o --output --junit --verbatim -n --workers --nodes --slurm --head-address --idle-timeout --min-nodes --store-memory --nice --fair --no-fair --label --limit --hostfile --python --setup -r --requirements --ssh-config --start-timeout --dead-after --orphan-timeout --hosts --tag --dry-run --cluster --json --help" ;;
        retry) names="--name --env --secret --on-done --after --cache --checkpoint-every --sync --no-sync --clean-env --retries --timeout --fail-fast --at-most-once --fresh --stream --cpus --gpus --gpu-memory --memory --on --uses --delay --priority -j --jobs --max-parallel --port -o --output --junit --verbatim --all --as-submitted -r --requirements --tag --detach --cluster --json --help" ;;
        wait) names="-o --output --junit --verbatim --tag --timeout --port --cluster --json --help" ;;
        results) names="-o --output --junit --verbatim --sort -n --cluster --json --help" ;;
        jobs) names="--failed --since -n --cluster --json --help" ;;
        tasks) names="--failed --running --sort --cluster --json --help" ;;
        logs) names="-f --follow --failed --tail --cluster --json --help" ;;
        why) names="--cluster --json --help" ;;
        inspect) names="--stack --cluster --json --help" ;;
        cancel) names="--cluster --json --help" ;;
        stop) names="--cluster --json --help" ;;
        pause) names="--cluster --json --help" ;;
        resume) names="--cluster --json --help" ;;
        set) names="--priority -j --jobs --max-parallel --cluster --json --help" ;;
        exec) names="--on --cluster --json --help" ;;
        shell) names="--cluster --help" ;;
        debug) names="--secret --cluster --help" ;;
        handles) names="--all --cluster --json --help" ;;
        put) names="--cluster --json --help" ;;
        get) names="-o --output --cluster --json --help" ;;
        rm) names="--discard --cluster --json --help" ;;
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
