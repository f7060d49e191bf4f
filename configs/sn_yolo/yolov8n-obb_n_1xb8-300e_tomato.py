_base_ = ["../_base_/models/yolov8n-obb.py", "../_base_/recipes/sn_paper.py"]
