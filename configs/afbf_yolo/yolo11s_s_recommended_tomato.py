_base_ = ["../_base_/models/yolo11s.py", "../_base_/recipes/recommended.py"]
