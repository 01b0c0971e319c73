from contextlib import redirect_stdout
from io import StringIO

from examples import train_distributed
from tests.ranks import run_on_ranks


def both_kinds(folder):
    with redirect_stdout(StringIO()) as printed:
        for kind in ("ddp", "fsdp"):
            train_distributed.main(kind, folder / kind)
    return printed.getvalue()


def test_the_example_goes_through_its_stages_and_resumes(tmp_path):
    printed = "".join(run_on_ranks(both_kinds, tmp_path))
    assert printed.count("step 11  all") == 4
    assert printed.count("equals the unbroken one") == 4
