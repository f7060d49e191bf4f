_base_ = ["../_base_/models/afbf-yolo-m.py", "../_base_/recipes/recommended.py"]
