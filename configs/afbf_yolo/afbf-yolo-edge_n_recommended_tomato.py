_base_ = ["../_base_/models/afbf-yolo-edge.py", "../_base_/recipes/recommended.py"]

load_from = "afbf-yolo-edge"
imgsz = 512
