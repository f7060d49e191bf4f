_base_ = "./yolov8n_n_1xb16-200e_tomato.py"

# The parameter count in the paper is that of YOLOv5 under the anchor-free head of YOLOv8.
model = dict(backbone=dict(type="mmyolo.YOLOv5CSPDarknet"), neck=dict(type="mmyolo.YOLOv5PAFPN"))
