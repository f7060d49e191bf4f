_base_ = ["../_base_/models/sn-yolo.py", "../_base_/recipes/recommended.py"]

load_from = "sn-yolo"

# ProbIoU cannot see a square's angle, so half of the box loss is true overlap.
model = dict(bbox_head=dict(rotated_targets=True, loss_bbox=dict(polygon_share=0.5)))
