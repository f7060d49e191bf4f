# Table 7: StarNet' in the backbone.
_base_ = "yolov8n-obb_n_1xb8-300e_tomato.py"

model = dict(backbone=dict(_delete_=True, type="mmyolo.SNBackbone", body=dict(type="mmyolo.StarNet")))
