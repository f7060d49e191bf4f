_base_ = ["../_base_/models/sn-yolo.py", "../_base_/recipes/zoo.py"]

# Hard swish approximates the paper's SiLU, and INT8 runtimes fuse it into the convolution. They gain nothing
# on 7x7 depthwise kernels, so these are 3x3.
_hard_swish = dict(type="HSwish", inplace=True)

model = dict(
    backbone=dict(body=dict(kernel_size=3, act_cfg=_hard_swish), act_cfg=_hard_swish),
    neck=dict(act_cfg=_hard_swish),
    bbox_head=dict(
        head_module=dict(act_cfg=_hard_swish), rotated_targets=True, loss_bbox=dict(polygon_share=0.5)
    ),
)
