_base_ = "./afbf-yolo_n_1xb16-200e_tomato.py"

model = dict(bbox_head=dict(loss_bbox=dict(ciou_penalty=True)))
