# Table 4: no color prior.
_base_ = "sn-yolo_n_1xb8-300e_tomato.py"

model = dict(
    backbone=dict(attention=dict(prior="none"), pass_colours=False),
    neck=dict(attention=dict(prior="none")),
)
