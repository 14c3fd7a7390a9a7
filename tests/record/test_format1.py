"""What the first release stored opens whole. Never remake the folder `format1`: add another beside it."""


def test_a_state_folder_of_format_1_can_be_read_and_used(shell, stored):
    stored("format1")
    assert [job["state"] for job in shell.json("jobs")] == ["failed", "failed", "failed", "done", "cancelled"]
    assert shell("results", "sweep", expect=1).stdout.splitlines() == [
        "rate,inverse,_task,_state,_error",
        "0.0,,2.1,failed,ZeroDivisionError: float division by zero",
        "2.0,0.5,1.2,done,",
        "4.0,0.25,1.3,done,",
    ]
    [command] = shell.json("results", "3", expect=None)
    assert (command["exit_code"], command["stdout"], command["stderr"]) == (3, "out\n", "err\n")

    shell("up", "-n", "1")
    [count] = shell.json("submit", "builtins:len", "@4")
    assert (count["id"], count["value"]) == ("6.1", 70_000)
