# Table 5: YOLO11n with the angle branch.
_base_ = "yolov8n-obb_n_1xb8-300e_tomato.py"

custom_imports = dict(imports=["afbf_yolo", "sn_yolo"])

model = dict(
    backbone=dict(type="mmyolo.YOLO11Backbone", deepen_factor=0.5),
    neck=dict(_delete_=True, type="mmyolo.YOLO11PAFPN", deepen_factor=0.5, widen_factor=0.25),
    bbox_head=dict(head_module=dict(class_branches_from=dict(type="mmyolo.YOLO11HeadModule"))),
)
