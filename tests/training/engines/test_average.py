"""The weight average and `export` under DDP, ZeRO and FSDP2."""

import pytest
import torch
from torch import nn

import surestep
from tests.support import ranks
from tests.support.averages import ByHand, gathered, normed, train
from tests.support.steppers import NAN, assert_identical, batches

safetensors = pytest.importorskip("safetensors.torch")
ENGINES = pytest.mark.parametrize("engine", ["ddp", "zero", "zero in bf16", "foreign zero", "fsdp2"])


def build(engine):
    model, precision = normed(), "bf16-true" if "bf16" in engine else None
    if "zero" in engine:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = ranks.wrap(model.bfloat16() if precision else model)
        library = torch.optim if "foreign" in engine else surestep
        optimizer = ZeroRedundancyOptimizer(model.parameters(), library.AdamW, lr=0.05)
    else:
        model = ranks.wrap(model, engine)
        optimizer = surestep.AdamW(model.parameters(), lr=0.05)
    return model, surestep.Stepper(model, optimizer, ema=0.75), precision


def run_and_save(engine, folder):
    (model, stepper, precision), data = build(engine), ranks.mine(batches(5), batches(5))
    data[1][0][0, 0] = ranks.mine(0, NAN)
    train(stepper, model, data[:3], precision, expected := ByHand(stepper))
    expected.check()
    average, weights = gathered(stepper, ema=True), gathered(stepper)
    kept = sum(ranks.everyones(len(stepper.state_dict()["ema"]["averages"])))
    assert kept == (5 if "zero" in engine else 10) + 4  # five parameters, and two buffers on each rank

    fresh = normed().eval()
    fresh.load_state_dict(ranks.everyones(average)[0] if engine != "fsdp2" else average)
    inputs, fresh = (
        data[0][0].bfloat16() if precision else data[0][0],
        fresh.bfloat16() if precision else fresh,
    )
    with stepper.use_ema(), torch.no_grad():
        assert_identical(model.eval()(inputs), fresh(inputs))
    model.train()
    assert_identical(gathered(stepper), weights)

    surestep.export(folder / "average", stepper, ema=True)
    assert_identical(safetensors.load_file(folder / "average"), ranks.everyones(average)[0])
    with pytest.raises(ValueError, match="not a file"):
        surestep.export(folder, stepper, ema=True)

    train(stepper, model, data[3:4], precision, expected)
    surestep.save(folder / "run", stepper)
    saved, (twin, resumed, _) = gathered(stepper, ema=True), build(engine)
    surestep.load(folder / "run", resumed)
    train(stepper, model, data[4:], precision, expected), train(resumed, twin, data[4:], precision)
    expected.check()
    assert_identical(gathered(resumed, ema=True), gathered(stepper, ema=True))
    return {name: value.tolist() for name, value in saved.items()}


def resume(engine, path):
    _, stepper, _ = build(engine)
    surestep.load(path, stepper)
    return {name: value.tolist() for name, value in gathered(stepper, ema=True).items()}


@pytest.mark.slow
@ENGINES
def test_the_average_is_kept_used_exported_and_resumed_on_another_number_of_ranks(engine, tmp_path):
    saved, _ = ranks.call(2, run_and_save, engine=engine, folder=tmp_path)
    assert resume("none", tmp_path / "run") == saved
    _, alone, _ = build("none")
    surestep.load(tmp_path / "run", alone), surestep.save(tmp_path / "alone.pt", alone)
    assert ranks.call(2, resume, engine=engine, path=tmp_path / "alone.pt") == [saved] * 2


@ranks.on(2)
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_the_average_of_muon_whose_ranks_share_the_work(engine):
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 1), nn.Linear(1, 2))
    model = ranks.wrap(model, engine)
    stepper = surestep.Stepper(model, surestep.Muon(surestep.groups.muon(model, 0.1), lr=0.05), ema=0.75)
    train(stepper, model, ranks.mine(batches(3), batches(3)), expected=(expected := ByHand(stepper)))
    expected.check()


@ranks.on(2)
def test_muons_groups_under_zero_have_the_average_of_ddp_and_resume_inside_a_window(tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def muon(zero):
        torch.manual_seed(0)
        model = ranks.wrap(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 2)))
        groups, options = surestep.groups.muon(model, 0.1), {"lr": 0.05, "ns_dtype": "fp32"}
        if zero:
            optimizer = ZeroRedundancyOptimizer(groups, surestep.Muon, **options)
        else:
            optimizer = surestep.Muon(groups, **options)
        return surestep.Stepper(model, optimizer, accumulate=2, ema=0.75), model

    data, (plain, first, resumed) = ranks.mine(batches(6), batches(6)), map(muon, (False, True, True))
    train(*plain, data), train(*first, data[:3])
    surestep.save(tmp_path / "run", first[0]), surestep.load(tmp_path / "run", resumed[0])
    train(*first, data[3:]), train(*resumed, data[3:])
    assert_identical(gathered(resumed[0], ema=True), gathered(first[0], ema=True))
    torch.testing.assert_close(gathered(first[0], ema=True), gathered(plain[0], ema=True))
