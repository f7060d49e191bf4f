_base_ = ["../_base_/models/yolov8n-obb.py", "../_base_/recipes/recommended.py"]

# ProbIoU does not depend on a square's angle, so half of the box loss is polygon IoU.
model = dict(bbox_head=dict(rotated_targets=True, loss_bbox=dict(polygon_share=0.5)))
