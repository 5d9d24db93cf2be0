import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import surestep
from surestep import Recorder
from surestep.recording import history
from tests.support.ranks import collectives, mine, on, uneven_batches, weights, wrap
from tests.support.steppers import descend, mlp, mse


def record_and_compare(folder, engine, **options):
    """One window, against the big batch in float64. The last layer has one row, so some shards are empty."""
    plain, shares = nn.Sequential(*mlp(), nn.Linear(2, 1)), uneven_batches(2)
    shares = [[(x * torch.tensor([0, 1e-9, 1, 1]), y[:, :1]) for x, y in own] for own in shares]
    exact = nn.Sequential(*mlp(), nn.Linear(2, 1)).double()
    exact.load_state_dict(plain.state_dict())
    window = [batch for own in shares for batch in own]
    mse(exact, [torch.cat(parts).double() for parts in zip(*window, strict=True)]).backward()

    model = wrap(plain, engine)
    stepper = descend(model, accumulate=2, **options)
    with Recorder(stepper, folder / f"{dist.get_rank()}.jsonl"):
        list(stepper.run(mine(*shares), lambda batch: (mse(model, batch), len(batch[0]))))
    dist.barrier()

    assert [path.name for path in folder.iterdir()] == ["0.jsonl"]
    read, params = history.read(folder / "0.jsonl"), list(exact.parameters())
    found = {name: table[:, 0].tolist() for name, table in read.statistics.items()}
    order = options.get("norm_type", 2)
    assert read.names == list(exact.state_dict())
    assert found["grad_norm"] == pytest.approx([p.grad.norm(order).item() for p in params], rel=1e-3)
    assert found["weight_norm"] == pytest.approx([p.norm().item() for p in params], rel=1e-3)
    assert found["zero"] == found["tiny"] == [0.25] + [0] * 7


@on(2)
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.parametrize("norm_type", [2.0, torch.inf])
def test_the_first_rank_alone_writes_the_figures_of_the_whole_model(tmp_path, engine, norm_type):
    record_and_compare(tmp_path, engine, norm_type=norm_type)


@on(2)
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_the_first_rank_alone_feeds_its_sinks_and_needs_a_path(tmp_path, engine):
    model, seen = wrap(mlp(), engine), []
    stepper = descend(model)
    sinks = mine([lambda values, step: seen.append(values["a"])], [None])
    with Recorder(stepper, mine(tmp_path / "run.jsonl", None), sinks=sinks) as recorder:
        stepper.log(a=mine(1, 3))
        stepper.step(mse(model, (torch.ones(1, 4), torch.ones(1, 2))))
        recorder.log(a=mine(5, 6))
    assert seen == mine([2, 5], [])


@on(4)
def test_replicas_of_a_shard_count_once(tmp_path):
    record_and_compare(tmp_path, "hsdp")


@on(2)
@pytest.mark.parametrize(("engine", "more"), [("ddp", 0), ("fsdp2", 1)])
def test_only_a_sample_of_shards_takes_a_collective(tmp_path, engine, more):
    def sent():
        before = collectives()
        stepper.step(mse(model, (torch.ones(1, 4), torch.ones(1, 2))))
        return collectives() - before

    model = wrap(mlp(), engine)
    stepper = descend(model)
    usual = [sent() for _ in range(3)][-1]
    with Recorder(stepper, tmp_path / "run.jsonl", every=5):
        assert [sent(), sent()] == [usual, usual + more]


@on(2)
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_a_run_with_replays_resumes_exactly_and_reads_as_one_history(tmp_path, engine):
    data = mine(*uneven_batches(10))
    data[4] = data[4][0], data[4][1] * mine(1, 500)  # an outlier, on one rank

    def train(name, start, stop):
        torch.manual_seed(0)
        model = mlp().append(nn.Dropout(0.2))
        if engine == "ddp":
            optimizer = surestep.cast(model, surestep.AdamW(model.parameters()), "fp16-weights")
            model, precision = wrap(model), "fp16-weights"
        else:
            model, precision = wrap(model, engine, mp_policy=MixedPrecisionPolicy(torch.float16)), None
            optimizer = surestep.AdamW(model.parameters())
        scale = surestep.DynamicLossScale(2.0**20)
        stepper = surestep.Stepper(model, optimizer, precision=precision, accumulate=2, loss_scale=scale)
        if start:
            surestep.load(tmp_path / "saved", stepper)
        with Recorder(stepper, tmp_path / name, every=2):
            for report in stepper.run(iter(data[2 * start :]), lambda b: (mse(model, b), len(b[0]))):
                if report.updates == 2:
                    surestep.save(tmp_path / "saved", stepper)
                if report.updates == stop:
                    break
        dist.barrier()
        read = history.read(tmp_path / name)
        return weights(stepper), read.windows._asdict(), read.statistics

    expected = train("whole", 0, 5)
    assert expected[1]["replays"][[0, 2]].all() and expected[1]["applied"].all()
    train("resumed", 0, 4)
    torch.testing.assert_close(train("resumed", 2, 5), expected, rtol=0, atol=0, equal_nan=True)
