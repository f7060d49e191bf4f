# Table 6: HRNet, narrowed to about the paper's cost.
_base_ = "yolov8n-obb_n_1xb8-300e_tomato.py"

widths = [16, 32, 64, 128]
stages = dict(
    stage1=dict(num_modules=1, num_branches=1, block="BOTTLENECK", num_blocks=[1], num_channels=[32]),
    stage2=dict(num_modules=1, num_branches=2, block="BASIC", num_blocks=[2] * 2, num_channels=widths[:2]),
    stage3=dict(num_modules=2, num_branches=3, block="BASIC", num_blocks=[2] * 3, num_channels=widths[:3]),
    stage4=dict(num_modules=1, num_branches=4, block="BASIC", num_blocks=[2] * 4, num_channels=widths),
)
body = [
    dict(type="mmdet.HRNet", extra=stages, norm_eval=False),
    dict(type="mmdet.HRFPN", in_channels=widths, out_channels=64, num_outs=3, stride=2),
]
model = dict(backbone=dict(_delete_=True, type="mmyolo.SNBackbone", body=body, body_channels=[64, 64, 64]))
