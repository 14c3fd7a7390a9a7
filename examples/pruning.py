"""Optuna chooses learning rates, and prunes the runs that fall behind: `python examples/pruning.py`."""

import time

import optuna

import clusterctl

TRIALS, AT_ONCE, EPOCHS = 12, 2, 30


def train(rate):
    weight = 0.0
    for epoch in range(1, EPOCHS + 1):
        time.sleep(0.05)
        weight -= rate * 2 * (weight - 1)
        clusterctl.report(progress=epoch / EPOCHS, stage=epoch // 10, loss=(weight - 1) ** 2)
    return {"loss": (weight - 1) ** 2}


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=optuna.pruners.MedianPruner(2))
    running, reported = {}, set()
    with clusterctl.local(AT_ONCE) as cluster:
        while running or len(study.trials) < TRIALS:
            while len(running) < AT_ONCE and len(study.trials) < TRIALS:
                trial = study.ask()
                running[trial] = cluster.submit(train, trial.suggest_float("rate", 1e-3, 0.5, log=True))
            time.sleep(0.05)
            for trial, run in list(running.items()):
                if run.done():
                    study.tell(trial, running.pop(trial).result()["loss"])
                elif (metrics := run.info().metrics) and (trial, metrics["stage"]) not in reported:
                    reported.add((trial, metrics["stage"]))
                    trial.report(metrics["loss"], metrics["stage"])
                    if trial.should_prune():
                        cluster.stop(running.pop(trial))
                        study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"best rate {study.best_params['rate']:.3f}; {len(pruned)} of {TRIALS} runs pruned")
