# SN-YOLO at YOLOv8m's widths and neck depth. The paper describes only the n scale.
_base_ = "./sn-yolo.py"

model = dict(
    backbone=dict(
        body=dict(stem_channels=48, widths=[96, 192, 384, 576], depths=[3, 4, 4, 2]),
        out_channels=[192, 384, 576],
    ),
    neck=dict(in_channels=[192, 384, 576], out_channels=[192, 384, 576], num_csp_blocks=2),
    bbox_head=dict(head_module=dict(in_channels=[192, 384, 576])),
)
