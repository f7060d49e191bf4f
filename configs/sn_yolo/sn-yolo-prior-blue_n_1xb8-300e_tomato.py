# Table 4: the blue prior.
_base_ = "sn-yolo_n_1xb8-300e_tomato.py"

model = dict(
    backbone=dict(attention=dict(prior="blue")),
    neck=dict(attention=dict(prior="blue")),
)
