#!/bin/sh
# Run each test file as a task, and leave a JUnit report for the CI server:
#
#     HOSTS=ci1,ci2 examples/ci.sh tests/test_*.py
#
# Without HOSTS it uses this machine. PYTHON must have pytest wherever the tasks run.
set -eu

# With exec, the SIGTERM of a cancelled build reaches clusterctl, which then stops the tasks and the cluster.
exec clusterctl run ${HOSTS:+--hosts "$HOSTS"} --fail-fast --timeout 20m --junit "${REPORT:-report.xml}" \
    -- "${PYTHON:-python3}" -m pytest -q -p no:cacheprovider ::: "$@"
