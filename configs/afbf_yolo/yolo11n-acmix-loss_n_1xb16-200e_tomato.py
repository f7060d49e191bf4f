_base_ = "./yolo11n-loss_n_1xb16-200e_tomato.py"

model = dict(neck=dict(acmix=True))
