_base_ = "./afbf-yolo_n_1xb16-200e_tomato.py"

model = dict(neck=dict(offset_generator=True))
