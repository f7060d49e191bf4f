_base_ = ["../_base_/models/afbf-yolo-s.py", "../_base_/recipes/recommended.py"]
