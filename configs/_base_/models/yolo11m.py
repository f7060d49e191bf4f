# The m scale caps the channels at 512 and has C3k inner blocks in every C3k2.
_base_ = "./yolo11n.py"

model = dict(
    backbone=dict(widen_factor=1.0, stage_channels=[256, 512, 512, 512], all_nested=True),
    neck=dict(widen_factor=1.0, in_channels=[512, 512, 512], out_channels=[256, 512, 512], all_nested=True),
    bbox_head=dict(head_module=dict(widen_factor=1.0, in_channels=[256, 512, 512])),
)
