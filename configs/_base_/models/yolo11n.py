custom_imports = dict(imports=["afbf_yolo", "tomatodet.training"])

model = dict(
    type="mmyolo.TaskAlignedDetector",
    data_preprocessor=dict(
        type="mmyolo.AsyncDetDataPreprocessor",
        mean=[0, 0, 0],
        std=[255, 255, 255],
        bgr_to_rgb=True,
        pad_size_divisor=32,
        pad_value=114 / 255,  # padding follows normalization
    ),
    backbone=dict(type="mmyolo.YOLO11Backbone", deepen_factor=0.5, widen_factor=0.25),
    neck=dict(type="mmyolo.YOLO11PAFPN", deepen_factor=0.5, widen_factor=0.25, acmix=False),
    bbox_head=dict(
        type="mmyolo.TaskAlignedHead",
        head_module=dict(
            type="mmyolo.YOLO11HeadModule", in_channels=[256, 512, 1024], widen_factor=0.25, num_classes=5
        ),
        loss_bbox=dict(
            type="mmyolo.IoULoss",
            iou_mode="ciou",
            bbox_format="xyxy",
            return_iou=False,
            reduction="sum",
            loss_weight=7.5,
        ),
    ),
)
