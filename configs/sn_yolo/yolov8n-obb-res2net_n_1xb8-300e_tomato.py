# Table 6: Res2Net-50, narrowed to about the paper's cost.
_base_ = "yolov8n-obb_n_1xb8-300e_tomato.py"

body = dict(
    type="mmdet.Res2Net",
    depth=50,
    stem_channels=32,
    base_channels=24,
    base_width=10,
    norm_eval=False,
    zero_init_residual=False,
)
model = dict(backbone=dict(_delete_=True, type="mmyolo.SNBackbone", body=body, body_channels=[192, 384, 768]))
