# SN-YOLO reduced for INT8 on a small CPU: ReLU, a narrower and shallower StarNet with 3x3 depthwise kernels,
# and YOLO11's depthwise class branches.
_base_ = "./sn-yolo.py"

custom_imports = dict(imports=["afbf_yolo", "sn_yolo", "tomatodet.training"])

_relu = dict(type="ReLU", inplace=True)
_channels = [48, 96, 128]

model = dict(
    backbone=dict(
        body=dict(
            widths=[24, *_channels],
            depths=[1, 2, 2, 2],
            stem_channels=16,
            kernel_size=3,
            drop_path=0,
            act_cfg=_relu,
        ),
        out_channels=_channels,
        act_cfg=_relu,
    ),
    neck=dict(in_channels=_channels, out_channels=_channels, act_cfg=_relu),
    bbox_head=dict(
        head_module=dict(
            in_channels=_channels, class_branches_from=dict(type="mmyolo.YOLO11HeadModule"), act_cfg=_relu
        )
    ),
)
