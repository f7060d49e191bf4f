custom_imports = dict(imports=["sn_yolo", "tomatodet.training"])

model = dict(
    type="mmyolo.TaskAlignedDetector",
    data_preprocessor=dict(
        type="mmyolo.AsyncDetDataPreprocessor",
        mean=[0, 0, 0],
        std=[255, 255, 255],
        bgr_to_rgb=True,
        pad_size_divisor=32,
        pad_value=114 / 255,  # padding follows normalization
        boxtype2tensor=False,
    ),
    backbone=dict(type="mmyolo.YOLOv8CSPDarknet", deepen_factor=0.33, widen_factor=0.25),
    neck=dict(
        type="mmyolo.YOLOv8PAFPN", in_channels=[64, 128, 256], out_channels=[64, 128, 256], num_csp_blocks=1
    ),
    bbox_head=dict(
        type="mmyolo.OrientedHead",
        head_module=dict(type="mmyolo.OrientedHeadModule", num_classes=1, in_channels=[64, 128, 256]),
        loss_bbox=dict(type="mmyolo.ProbIoULoss", loss_weight=7.5),
    ),
)
