import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_yolov5_recipe_prints_its_groups_and_learns_the_digits(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/yolov5_recipe.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert [line.split()[0] for line in output.splitlines()[1:4]] == ["weights", "norms", "biases"]
    assert re.findall(r"accumulate (\d)", output)[:4] == ["2", "3", "4", "4"]
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) > 95
