_base_ = ["../_base_/models/afbf-yolo.py", "../_base_/recipes/zoo.py"]

# Hard swish approximates the paper's SiLU, and INT8 runtimes fuse it into the convolution.
_hard_swish = dict(type="HSwish", inplace=True)

model = dict(
    backbone=dict(act_cfg=_hard_swish),
    neck=dict(act_cfg=_hard_swish),
    bbox_head=dict(head_module=dict(act_cfg=_hard_swish)),
)
