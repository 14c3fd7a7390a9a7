"""Hydra's basic launcher is the oracle for ours."""

import shutil
import signal
import subprocess
import sys

import pytest

from tests.servers import wait_until

OURS = "hydra/launcher=clusterctl"
CONFIG = """
    lr: 0.1
    act: train
    data: ???
    model: {_target_: __main__.Model, lr: "${double:${lr}}"}
    hydra:
      sweep: {dir: multirun/today}
      job_logging: {formatters: {simple: {format: "%(message)s"}}}
"""
TRAIN = """
    import dataclasses, logging, sys, time
    from pathlib import Path
    import hydra, omegaconf
    from hydra.core.hydra_config import HydraConfig

    omegaconf.OmegaConf.register_new_resolver("double", lambda number: 2 * number)

    @dataclasses.dataclass
    class Model:
        lr: float

    @hydra.main("conf", "config", version_base="1.3")
    def main(config):
        folder = Path(HydraConfig.get().runtime.output_dir)
        if config.act == "fail" or (config.act == "flake" and not (folder / "tried").exists()):
            (folder / "tried").touch()
            raise ValueError("it diverged")
        if config.act == "exit":
            sys.exit(0)
        if config.act == "hang":
            (folder / "started").touch()
            time.sleep(600)
        if config.act == "place":
            import clusterctl
            (folder / "node").write_text(clusterctl.context().node)
        words = [Path(path).read_text() for path in (config.data, hydra.utils.to_absolute_path("data.txt"))]
        assert (Path(__file__).parent / "data.txt").exists()
        logging.info("%s %s %s", hydra.utils.instantiate(config.model), words, hydra.compose("config").act)
        (folder / "in_folder").write_text(str(Path.cwd() == folder))

    main()
"""


def start(site, *words):
    site.write("conf/config.yaml", CONFIG)
    site.write("train.py", TRAIN)
    data = site.write("data.txt", "rows")
    command = [sys.executable, "train.py", "-m", f"data={data}", *words]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, cwd=site.folder, env=site.environment, text=True, **output)


def sweep(site, *words, expect=0):
    with start(site, *words) as program:
        output = program.communicate()[0]
    assert program.returncode == expect, output
    return output


def take_files(folder):
    """Remove a sweep's folder, and give its files, less the lines that name the launcher."""
    files = {}
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        text = path.read_text()
        if path.name in ("hydra.yaml", "multirun.yaml"):
            text = text[: text.index("  launcher:")] + text[text.index("  sweeper:") :]
        files[str(path.relative_to(folder))] = [line for line in text.splitlines() if "hydra/launcher" not in line]
    shutil.rmtree(folder)
    return files


def assert_as_basic(site, folder, *words):
    words = ("lr=0.1,0.5", *words)
    sweep(site, "hydra/launcher=basic", *words)
    expected = take_files(folder)
    assert expected["1/train.log"] == ["Model(lr=1.0) ['rows', 'rows'] train"]
    output = sweep(site, OURS, *words)
    assert take_files(folder) == expected
    assert "Model(lr=1.0)" in output
    return output


def test_with_no_cluster_up_a_private_one_leaves_what_the_basic_launcher_does(shell):
    assert "private cluster" in assert_as_basic(shell, shell.folder / "multirun/today")
    assert not shell.processes()


@pytest.mark.parametrize("folder", ["{parent}/project/runs", "{parent}/outside", "../beside"])
def test_bare_hosts_leave_what_the_basic_launcher_does(project_on, folder):
    site = project_on("bare")
    folder = folder.format(parent=site.folder.parent)
    output = assert_as_basic(site, site.folder / folder, f"hydra.sweep.dir={folder}", "hydra.job.chdir=true")
    assert "on cluster default" in output


def test_options_follow_what_is_swept_and_two_hosts_fill_one_new_folder(project_on):
    site = project_on("bare")
    sweep(site, OURS, "act=place", "+node=host1,host2", "hydra.launcher.on=${oc.select:node,null}")
    assert [path.read_text() for path in sorted(site.folder.glob("multirun/*/*/node"))] == ["host1", "host2"]
    assert [path.name for path in site.folder.glob("multirun/*")] == ["today"]


def test_a_failure_is_retried_and_then_fails_the_sweep_but_not_the_other_jobs(project_on):
    site = project_on("bare")
    output = sweep(site, OURS, "act=fail,flake", "hydra.launcher.retries=1", expect=1)
    assert "in main" in output
    assert "ValueError: it diverged" in output
    assert (site.folder / "multirun/today/0/tried").exists()
    assert (site.folder / "multirun/today/1/in_folder").read_text() == "False"


def test_a_sweeper_gets_each_value_with_its_paths_leading_home(project_on):
    site = project_on("bare")
    script = """
        import os
        from hydra.test_utils.test_utils import SweepTaskFunction

        sweep = SweepTaskFunction()
        sweep.calling_file, sweep.temp_dir = __file__, "runs"
        sweep.task_function = lambda config: [2 * config.lr, os.path.abspath("model.pt")]
        sweep.overrides = ["hydra/launcher=clusterctl", "+lr=1,2", "hydra.job.chdir=false"]
        with sweep:
            values = [[*job.return_value, job.working_dir] for job in sweep.returns[0]]
        assert values == [[lr, os.path.abspath("model.pt"), os.getcwd()] for lr in (2, 4)], values
    """
    subprocess.run([sys.executable, site.write("search.py", script)], cwd=site.folder, env=site.environment, check=True)


def test_a_job_that_exits_cannot_make_a_failed_sweep_a_success(shell):
    assert "called sys.exit(0)" in sweep(shell, OURS, "act=exit,fail", expect=1)


def test_a_cluster_that_is_named_is_not_replaced_by_a_private_one(shell):
    assert "there is no cluster named lab" in sweep(shell, OURS, "hydra.launcher.cluster=lab", expect=1)


def test_ctrl_c_stops_the_jobs(project_on):
    site = project_on("bare")
    with start(site, OURS, "act=hang") as program:
        wait_until((site.folder / "multirun/today/0/started").exists)
        program.send_signal(signal.SIGINT)
        program.communicate()
    assert program.returncode == -signal.SIGINT
    wait_until(lambda: site.json("jobs")[-1]["state"] == "cancelled")


def test_finding_the_plugin_does_not_import_clusterctl():
    code = "import sys, hydra.core.plugins as p; p.Plugins.instance(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "hydra_plugins.clusterctl_launcher" in modules
    assert "clusterctl" not in modules
