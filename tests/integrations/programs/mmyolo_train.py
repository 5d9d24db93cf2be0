"""Trains and validates a small YOLOv5 from mmyolo's own config, with half weights, on the CPU.

    python mmyolo_train.py FOLDER PRECISION

FOLDER/result.pt gets what the test compares.
"""

# ruff: noqa: E402
import json
import os
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

# mmengine and mmdet can do without these, which take many seconds to import.
sys.modules.update(dict.fromkeys(["bitsandbytes", "sklearn", "transformers"]))

import cv2
import numpy as np
import torch
import torchvision
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

SIDE, IMAGES = 64, 4


class Operations(types.ModuleType):
    """The compiled part that mmcv-lite lacks. mmdet asks for every operation, and YOLOv5 calls one."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

    @staticmethod
    def nms(boxes, scores, iou_threshold, offset):
        return torchvision.ops.nms(boxes, scores, iou_threshold)


def write_dataset(folder):
    """One bright square in each image."""
    images, boxes = [], []
    for number in range(IMAGES):
        pixels, corner = np.zeros((SIDE, SIDE, 3), np.uint8), 8 + 6 * number
        pixels[corner : corner + 24, corner : corner + 24] = 255
        cv2.imwrite(str(folder / f"{number}.png"), pixels)
        images.append({"id": number, "file_name": f"{number}.png", "height": SIDE, "width": SIDE})
        box = {"bbox": [corner, corner, 24, 24], "area": 24 * 24, "category_id": 1, "iscrowd": 0}
        boxes.append({"id": number + 1, "image_id": number, **box})
    coco = {"info": {}, "images": images, "annotations": boxes, "categories": [{"id": 1, "name": "square"}]}
    (folder / "coco.json").write_text(json.dumps(coco))


def config_for(folder, precision):
    import mmyolo

    configs = Path(mmyolo.__file__).parent / ".mim" / "configs"
    config = Config.fromfile(configs / "yolov5" / "yolov5_n-v61_syncbn_fast_8xb16-300e_coco.py")
    small = {"deepen_factor": 0.1, "widen_factor": 0.125}
    config.merge_from_dict(
        {
            "optim_wrapper": {"type": "SurestepOptimWrapper", "precision": precision},
            "model": {"backbone": small, "neck": small, "test_cfg": {"score_thr": 0.0}},
            "model.bbox_head.head_module": {"num_classes": 1, "widen_factor": 0.125},
            "train_cfg": {"max_epochs": 3, "val_interval": 1},
            "default_hooks.checkpoint": {"interval": 1, "save_best": None},
            "default_hooks.param_scheduler": {"max_epochs": 3, "warmup_epochs": 1, "warmup_mim_iter": 2},
            "val_evaluator.ann_file": str(folder / "coco.json"),
            "randomness": {"seed": 0},
            "log_level": "ERROR",
            "work_dir": str(folder / "run"),
        }
    )
    config.custom_hooks[0].update(momentum=0.25, gamma=2)
    pack = {"type": "mmdet.PackDetInputs", "meta_keys": ("img_id", "ori_shape", "img_shape", "scale_factor")}
    load = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations", "with_bbox": True}]
    for loader in config.train_dataloader, config.val_dataloader:
        loader.update(batch_size=2, num_workers=0, persistent_workers=False, pin_memory=False)
        loader.dataset.update(data_root=str(folder), ann_file="coco.json", data_prefix={"img": ""})
        loader.dataset.update(metainfo={"classes": ("square",)}, batch_shapes_cfg=None)
        loader.dataset.pipeline = [*load, {"type": "mmdet.Resize", "scale": (SIDE, SIDE)}, pack]
    return config


class Watch(Hook):
    priority = "LOWEST"

    def __init__(self):
        self.seen = {"masters": [], "metrics": []}

    def after_train_iter(self, runner, **_):
        self.seen["masters"].append(runner.optim_wrapper.stepper.fp32_weights())

    def after_val_iter(self, runner, outputs, **_):
        self.seen["boxes"] = outputs[0].pred_instances.bboxes

    def after_val_epoch(self, runner, metrics):
        self.seen["metrics"].append({key: float(value) for key, value in metrics.items()})

    def after_train(self, runner):
        (hook,) = (each for each in runner.hooks if hasattr(each, "ema_model"))
        self.seen["average"] = dict(hook.ema_model.module.state_dict())
        self.seen["dtypes"] = {str(param.dtype) for param in runner.model.parameters()}
        self.seen["kinds"] = [
            type(hook.ema_model).__module__,
            type(runner.optim_wrapper.optimizer).__module__,
        ]


def train(config):
    # Describing the machine and formatting the config take longer than the training.
    with mock.patch.object(Runner, "_log_env"), mock.patch.object(Config, "pretty_text", ""):
        runner = Runner.from_cfg(config)
        runner.register_hook(watch := Watch())
        runner.train()
    return watch.seen


def main(folder, precision):
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    sys.modules["mmcv._ext"] = operations = Operations("mmcv._ext")
    operations.__spec__ = ModuleSpec("mmcv._ext", None)
    import surestep.integrations.mmengine  # noqa: F401  (what custom_imports does)

    write_dataset(folder)
    config = config_for(folder, precision)
    whole = train(config)
    config.update(resume=True, load_from=str(folder / "run" / "epoch_2.pth"))
    torch.save({"whole": whole, "resumed": train(config)}, folder / "result.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
