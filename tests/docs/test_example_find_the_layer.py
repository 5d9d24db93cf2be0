import runpy
from pathlib import Path


def test_the_example_finds_each_fault_that_it_plants(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/find_the_layer.py"), run_name="__main__")
    assert [line for line in capsys.readouterr().out.splitlines() if " pass of " in line] == [
        "NaN starts in the forward pass of blocks.0 (Block)",
        "inf starts in the backward pass of the loss function",
        "inf starts in the forward pass of blocks.2 (Block)",
    ]
