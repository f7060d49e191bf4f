# AFBF-YOLO at YOLO11s's scale. The paper describes only the n scale.
_base_ = "./afbf-yolo.py"

model = dict(
    backbone=dict(widen_factor=0.5),
    neck=dict(widen_factor=0.5),
    bbox_head=dict(head_module=dict(widen_factor=0.5)),
)
