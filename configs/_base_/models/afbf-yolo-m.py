# AFBF-YOLO at YOLO11m's scale. The paper describes only the n scale.
_base_ = "./afbf-yolo.py"

model = dict(
    backbone=dict(widen_factor=1.0, stage_channels=[256, 512, 512, 512], all_nested=True),
    neck=dict(
        widen_factor=1.0, in_channels=[128, 512, 512, 512], out_channels=[256, 512, 512], all_nested=True
    ),
    bbox_head=dict(head_module=dict(widen_factor=1.0, in_channels=[256, 512, 512])),
)
