_base_ = ["../_base_/models/yolo11n.py", "../_base_/recipes/afbf_paper.py"]
