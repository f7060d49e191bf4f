# The assigner measures overlap with mmrotate's compiled rotated IoU instead of ProbIoU.
_base_ = "sn-yolo_n_1xb8-300e_tomato.py"

model = dict(bbox_head=dict(assigner_overlap="rotated_iou"))
