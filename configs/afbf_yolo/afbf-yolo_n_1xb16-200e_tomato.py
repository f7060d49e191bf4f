_base_ = ["../_base_/models/afbf-yolo.py", "../_base_/recipes/afbf_paper.py"]
