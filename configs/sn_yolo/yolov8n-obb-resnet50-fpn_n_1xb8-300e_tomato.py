# Table 6: ResNet-50 with FPN, narrowed to about the paper's cost.
_base_ = "yolov8n-obb_n_1xb8-300e_tomato.py"

body = [
    dict(
        type="mmdet.ResNet",
        depth=50,
        stem_channels=24,
        base_channels=24,
        norm_eval=False,
        zero_init_residual=False,
    ),
    dict(type="mmdet.FPN", in_channels=[96, 192, 384, 768], out_channels=48, start_level=1, num_outs=3),
]
model = dict(backbone=dict(_delete_=True, type="mmyolo.SNBackbone", body=body, body_channels=[48, 48, 48]))
