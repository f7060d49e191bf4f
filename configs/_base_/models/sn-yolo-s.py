# SN-YOLO at YOLOv8s's widths. The paper describes only the n scale.
_base_ = "./sn-yolo.py"

model = dict(
    backbone=dict(body=dict(widths=[64, 128, 256, 512]), out_channels=[128, 256, 512]),
    neck=dict(in_channels=[128, 256, 512], out_channels=[128, 256, 512]),
    bbox_head=dict(head_module=dict(in_channels=[128, 256, 512])),
)
