"""Config files as people save them, and files that must be refused."""

import random
import subprocess
import sys

import pytest
from torch import nn

import surestep

SAMPLES = {
    "yaml": """\
# réglages
accumulate: 4
norm_type: .inf
loss_scale: null
optimizer:
  type: adamw
  lr: 1e-3
  betas: [0.8, 0.95]
  amsgrad: yes
groups: no_decay
scheduler: {type: StepLR, step_size: 1e3}
""",
    "toml": """\
# réglages
accumulate = 4
norm_type = inf
loss_scale = "none"
groups = "no_decay"
scheduler = {type = "StepLR", step_size = 1_000}
[optimizer]
type = "AdamW"
lr = 1e-3
betas = [0.8, 0.95]
amsgrad = true
""",
    "json": """\
{"accumulate": 4, "norm_type": "inf", "loss_scale": null, "groups": {"type": "no_decay"},
 "optimizer": {"type": "ADAMW", "lr": "1e-3", "betas": [0.8, 0.95], "amsgrad": true},
 "scheduler": {"type": "steplr", "step_size": 1000}}
""",
}


@pytest.fixture
def build(tmp_path):
    def build(suffix, content):
        path = tmp_path / f"run.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return surestep.build(nn.Linear(2, 2), path)

    return build


@pytest.mark.parametrize("suffix", SAMPLES)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_every_format_and_encoding_gives_the_same_stepper(build, suffix, newline, encoding):
    stepper = build(suffix, SAMPLES[suffix].replace("\n", newline).encode(encoding))
    assert (stepper.accumulate, stepper.loss_scale, stepper.schedulers[0].step_size) == (4, 1, 1000)
    assert [
        (g["lr"], g["betas"], g["amsgrad"], g["weight_decay"]) for g in stepper.optimizers[0].param_groups
    ] == [
        (0.001, (0.8, 0.95), True, 0.01),
        (0.001, (0.8, 0.95), True, 0),
    ]


@pytest.mark.parametrize("suffix", SAMPLES)
def test_no_break_spaces_from_a_web_page_are_spaces(build, suffix):
    assert build(suffix, SAMPLES[suffix].replace(" ", "\xa0")).accumulate == 4


def test_yaml_anchors_and_merges_work(build):
    text = "optimizer: {type: SGD, lr: 1}\ngroups:\n- &a {role: bias, lr_mult: 2}\n- {<<: *a, role: weight}"
    assert [group["lr"] for group in build("YML", text).optimizers[0].param_groups] == [2, 2]


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("yaml", "optimizer: {type: SGD, momentun: 0.9}", "optimizer.momentun: .* 'momentum'"),
        ("yaml", "optimizer:\n  lr: 1\n  lr: 2", "line 3, optimizer.lr: is given twice"),
        ("yaml", "optimizer: {<<: {type: SGD}, lr: 1, lr: 2}", "optimizer.lr: is given twice"),
        ("toml", "[optimizer]\nlr = 1\nlr = 2", "line 3, 'lr = 2': this key is given twice"),
        ("json", '{"optimizer": {"lr": 1, "lr": 2}}', "optimizer.lr: is given twice"),
        ("yaml", "optimizer:\n  type: SGD\n  lr: 0,01", "optimizer.lr: got '0,01'; .* a point"),
        ("yaml", "optimizer: {type: SGD, lr: 0,01}", "optimizer.lr: got '0,01'; .* a point"),
        ("yaml", "optimizer: {type: Adam, betas: [0,9, 0,99]}", "optimizer.betas: .* a point"),
        ("yaml", "optimizer: SGD\nmax_skips: 1,000", "max_skips: got '1,000'; .* no separator"),
        ("toml", "[optimizer]\nlr = 0,01", "line 2, 'lr = 0,01': .* a point"),
        ("json", '{"optimizer": {\n"lr": 0,01}}', 'line 2, \'"lr": 0,01.* a point'),
        ("json", '{\n// fast\n"optimizer": "SGD"}', "line 2, .* no comments"),
        ("json", '{"optimizer": "SGD",\n}', "no comma before a closing bracket"),
        ("yaml", "optimizer:\n\ttype: SGD", "line 2, 'type: SGD'"),
        ("yaml", "optimizer: SGD\n---\noptimizer: Adam", "single document"),
        ("yaml", "# nothing yet", "optimizer: is missing"),
        ("json", "\n", "is empty"),
        ("toml", "```toml\noptimizer = 'SGD'\n```", "line 1, .* fence"),
        ("yaml", "groups:\n- match: *.bias", "line 2, .* put it in quotes"),
        ("yaml", "- optimizer", "the top level"),
        ("ini", "", "must end in .yaml"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_place(build, suffix, text, message):
    with pytest.raises(ValueError, match=rf"run\.{suffix}: .*{message}"):
        build(suffix, text)


def test_a_file_cannot_run_code(build, tmp_path):
    folder = tmp_path / "made"
    with pytest.raises(ValueError, match="python/object"):
        build("yaml", f"optimizer: !!python/object/apply:os.mkdir ['{folder}']")
    with pytest.raises(ValueError, match=r"optimizer\.type"):
        build("yaml", f"optimizer: {{type: os.mkdir, path: '{folder}'}}")
    assert not folder.exists()


def doubling(entry):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {entry.replace('N', str(n))}\n" for n in range(60)
    )


OVERSIZED = {
    "bytes": ("yaml", "optimizer: SGD\n#" + " " * 1_000_000),
    "aliases": ("yaml", doubling("[*aN, *aN]")),
    "merges": ("yaml", doubling("{<<: [*aN, *aN]}")),
    "cycle": ("yaml", "optimizer: &a [*a]"),
    "long yaml": ("yaml", "[" + "1," * 400_000 + "]"),
    "deep yaml": ("yaml", "[" * 400_000),
    "deep json": ("json", "[" * 400_000),
    "deep toml": ("toml", "a = " + "[" * 400_000),
    "dotted toml": ("toml", "a." * 400_000 + "a = 1"),
}


@pytest.mark.parametrize(("suffix", "text"), OVERSIZED.values(), ids=OVERSIZED)
def test_a_file_that_blows_up_is_refused(build, suffix, text):
    with pytest.raises(ValueError, match="which no config needs"):
        build(suffix, text)


@pytest.mark.parametrize("suffix", SAMPLES)
def test_a_mistyped_file_builds_or_raises_a_value_error(build, suffix):
    draw = random.Random(0)
    for _ in range(100):
        text = SAMPLES[suffix]
        at = draw.randrange(len(text))
        typed = draw.choice([*"[]{}:,=-.!&*'\"?%0\n\t\0", ""])
        try:
            build(suffix, text[:at] + typed + text[at + draw.randrange(3) :])
        except ValueError as error:
            assert f"run.{suffix}: " in str(error)


@pytest.mark.slow
def test_importing_surestep_loads_no_parser():
    check = "import sys, surestep; surestep.build; assert not {'pydantic', 'ruamel.yaml'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
