_base_ = "./yolov8n-obb.py"

model = dict(
    backbone=dict(widen_factor=0.5),
    neck=dict(in_channels=[128, 256, 512], out_channels=[128, 256, 512]),
    bbox_head=dict(head_module=dict(in_channels=[128, 256, 512])),
)
