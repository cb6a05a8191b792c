"""torch's profiler reads the frames of `Module.__call__`, and keeps its code object for the rest of the process."""


def test_the_profiler_can_record_stacks(scripts, shell):
    script = scripts.write(
        """
        model = nn.Linear(2, 2)
        with torch.profiler.profile(with_stack=True) as profiler:
            model(torch.ones(2))
        print(any("Linear_0" in each.name for each in profiler.events()))
        """
    )
    result = shell("probe", "run", script)
    # Some builds of torch record no module even without probe.
    expected = "True\n" if result.stdout == "True\n" else shell("python", script).stdout
    assert (result.returncode, result.stdout) == (0, expected), result.stderr
