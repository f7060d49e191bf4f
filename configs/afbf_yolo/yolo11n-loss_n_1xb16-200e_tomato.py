_base_ = "./yolo11n_n_1xb16-200e_tomato.py"

model = dict(
    bbox_head=dict(
        loss_bbox=dict(_delete_=True, type="mmyolo.InnerFocalerIoULoss", reduction="sum", loss_weight=7.5)
    )
)
