# The other reading of the red channel: the features' first channel.
_base_ = "sn-yolo_n_1xb8-300e_tomato.py"

model = dict(
    backbone=dict(attention=dict(prior="feature"), pass_colours=False),
    neck=dict(attention=dict(prior="feature")),
)
