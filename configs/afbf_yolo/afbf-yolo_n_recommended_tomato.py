_base_ = ["../_base_/models/afbf-yolo.py", "../_base_/recipes/recommended.py"]

load_from = "afbf-yolo"
