import pytest

from tests.support.card import compare, result, vector

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(precision, tmp_path):
    pytest.importorskip("lightning", minversion="2.6")
    from tests.support import lightning

    def scenario(device):
        options = {
            "accelerator": device.type,
            "devices": 1,
            "accumulate_grad_batches": 2,
            "gradient_clip_val": 0.5,
        }
        data, path = lightning.data(8, sizes=(4, 6)), tmp_path / "inside a window.ckpt"
        lightning.fit(
            lightning.Net(weigh=True), data, precision, callbacks=[lightning.SaveAfter(3, path)], **options
        )
        module = lightning.Net(weigh=True)
        start = vector(module.layers[3].parameters())
        weights = lightning.weights(lightning.fit(module, data, precision, resume=path, **options))
        return result(vector([weights["layers.3.weight"], weights["layers.3.bias"]]) - start)

    compare(scenario, rough=precision != "32-true")


def test_the_transformers_trainer(tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers", minversion="5.20")
    from tests.support import transformers

    def scenario(device):
        model, data = transformers.gpt(), transformers.sentences(24, poisoned=[7])
        start = vector(model.state_dict().values())
        with transformers.launched():
            options = {"use_cpu": device.type == "cpu", "adam_epsilon": 1e-3, "save_strategy": "epoch"}
            trainer = transformers.trained(transformers.on_text(model, data, tmp_path, **options))
        assert trainer.stepper.updates == 3
        return result(
            vector(model.state_dict().values()) - start, numbers=transformers.logged(trainer, "grad_norm")
        )

    compare(scenario)
