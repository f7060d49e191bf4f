_base_ = "yolov8n-obb.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="mmyolo.SNBackbone",
        body=dict(type="mmyolo.StarNet"),
        attention=dict(type="mmyolo.CPSCA", prior="red"),
        pass_colours=True,
    ),
    neck=dict(type="mmyolo.SNNeck", attention=dict(type="mmyolo.CPSCA", prior="red")),
)
