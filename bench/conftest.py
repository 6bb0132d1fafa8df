from .cases import matrix


def pytest_addoption(parser):
    add_option = parser.getgroup("fastsample benchmarks").addoption
    add_option("--groups", default=",".join(matrix.DEFAULT_GROUPS), help=f"any of {','.join(matrix.GROUPS)}")
    add_option("--logits", action="append", default=[], metavar="FILE", help="also time recorded logits")
    add_option("--only", default="", metavar="REGEX", help="only the configurations whose names match")
    add_option("--seconds", type=float, default=0.2, help="the duration of each measurement")
    # `--timeout` belongs to pytest-timeout.
    add_option("--measurement-timeout", type=float, default=0, help="exit if one measurement takes more seconds")
    add_option("--checkpoint", metavar="FILE", help="the file to which `python -m bench` has each result appended")
