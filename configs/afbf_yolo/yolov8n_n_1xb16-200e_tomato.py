_base_ = "./yolo11n_n_1xb16-200e_tomato.py"

model = dict(
    backbone=dict(type="mmyolo.YOLOv8CSPDarknet", deepen_factor=0.33),
    neck=dict(
        _delete_=True,
        type="mmyolo.YOLOv8PAFPN",
        in_channels=[256, 512, 1024],
        out_channels=[256, 512, 1024],
        deepen_factor=0.33,
        widen_factor=0.25,
    ),
    bbox_head=dict(
        head_module=dict(
            type="mmyolo.YOLOv8HeadModule",
            # torch's default initialization, as in the other models.
            init_cfg=dict(
                type="Kaiming",
                layer="Conv2d",
                a=5**0.5,
                distribution="uniform",
                mode="fan_in",
                nonlinearity="leaky_relu",
            ),
        )
    ),
)
