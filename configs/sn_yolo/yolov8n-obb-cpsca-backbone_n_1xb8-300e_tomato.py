# Table 7: CPSCA in the backbone.
_base_ = "yolov8n-obb_n_1xb8-300e_tomato.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="mmyolo.SNBackbone",
        body=dict(type="mmyolo.C2fDarknet", deepen_factor=0.33, widen_factor=0.25),
        attention=dict(type="mmyolo.CPSCA"),
    )
)
