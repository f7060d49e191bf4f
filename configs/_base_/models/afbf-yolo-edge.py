# AFBF-YOLO reduced for INT8 on a small CPU: ReLU, a narrower stride-32 level, and neither ACmix nor
# FreqFusion. Its other tensors have the names and shapes of the full model's, so it can start from those.
_base_ = "./afbf-yolo.py"

_relu = dict(type="ReLU", inplace=True)

model = dict(
    backbone=dict(stage_channels=[256, 512, 512, 512], act_cfg=_relu),
    neck=dict(
        in_channels=[128, 512, 512, 512],
        out_channels=[256, 512, 512],
        acmix=False,
        freqfusion=False,
        act_cfg=_relu,
    ),
    bbox_head=dict(head_module=dict(in_channels=[256, 512, 512], act_cfg=_relu)),
)
