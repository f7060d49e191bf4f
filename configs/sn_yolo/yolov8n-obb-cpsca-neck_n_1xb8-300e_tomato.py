# Table 7: CPSCA in the neck.
_base_ = "yolov8n-obb-cpsca-backbone_n_1xb8-300e_tomato.py"

model = dict(
    backbone=dict(attention=None, pass_colours=True),
    neck=dict(type="mmyolo.SNNeck", attention=dict(type="mmyolo.CPSCA")),
)
