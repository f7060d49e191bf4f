_base_ = "./yolo11n_n_1xb16-200e_tomato.py"

model = dict(backbone=dict(out_indices=[0, 2, 3, 4]), neck=dict(type="mmyolo.FreqFusionBiFPN"))
