# Table 4: the green prior.
_base_ = "sn-yolo_n_1xb8-300e_tomato.py"

model = dict(
    backbone=dict(attention=dict(prior="green")),
    neck=dict(attention=dict(prior="green")),
)
