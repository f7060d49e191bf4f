_base_ = ["../_base_/models/sn-yolo-edge.py", "../_base_/recipes/recommended.py"]

load_from = "sn-yolo-edge"
imgsz = 512
model = dict(bbox_head=dict(rotated_targets=True, loss_bbox=dict(polygon_share=0.5)))
