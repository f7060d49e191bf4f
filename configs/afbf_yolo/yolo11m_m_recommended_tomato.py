_base_ = ["../_base_/models/yolo11m.py", "../_base_/recipes/recommended.py"]
