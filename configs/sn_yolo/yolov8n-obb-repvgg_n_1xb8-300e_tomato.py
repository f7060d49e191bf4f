# Table 6: RepVGG blocks, as YOLOv6's backbone stacks them, at about the paper's cost.
_base_ = "yolov8n-obb_n_1xb8-300e_tomato.py"

model = dict(backbone=dict(type="mmyolo.YOLOv6EfficientRep", deepen_factor=0.42))
