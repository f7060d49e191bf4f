_base_ = ["../_base_/models/afbf-yolo-edge.py", "../_base_/recipes/zoo_edge.py"]

# Narrower at strides 4 and 8, where most of the time goes.
model = dict(
    backbone=dict(stage_channels=[192, 256, 512, 640]),
    neck=dict(in_channels=[96, 256, 512, 640], out_channels=[192, 384, 512], fusion_channels=192),
    bbox_head=dict(head_module=dict(in_channels=[192, 384, 512])),
)
