# The other reading of Star': its branches multiplied, as in the original StarNet.
_base_ = "sn-yolo_n_1xb8-300e_tomato.py"

model = dict(backbone=dict(body=dict(star_product=True)))
