_base_ = ["../_base_/models/sn-yolo.py", "../_base_/recipes/sn_paper.py"]
