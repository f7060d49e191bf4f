# Table 4: the mean of R, G and B as the prior.
_base_ = "sn-yolo_n_1xb8-300e_tomato.py"

model = dict(
    backbone=dict(attention=dict(prior="mean")),
    neck=dict(attention=dict(prior="mean")),
)
