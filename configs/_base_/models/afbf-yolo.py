_base_ = "./yolo11n.py"

model = dict(
    backbone=dict(out_indices=[0, 2, 3, 4]),
    neck=dict(type="mmyolo.FreqFusionBiFPN", acmix=True),
    bbox_head=dict(
        loss_bbox=dict(_delete_=True, type="mmyolo.InnerFocalerIoULoss", reduction="sum", loss_weight=7.5)
    ),
)
