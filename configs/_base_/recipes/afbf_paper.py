# AFBF-YOLO's published settings. Its five offline copies per image come from `tomatodet data augment`.
_base_ = "../default_runtime.py"

train_cfg = dict(max_epochs=200)
train_dataloader = dict(
    batch_size=16,
    dataset=dict(
        pipeline=[
            dict(type="mmyolo.CornerMosaic"),
            dict(type="mmyolo.YOLOv5HSVRandomAug", hue_delta=0.015, saturation_delta=0.7, value_delta=0.4),
            dict(type="mmyolo.PackHulls"),
        ]
    ),
)
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.01, momentum=0.937, nesterov=True, weight_decay=0.0005))
auto_scale_lr = dict(base_batch_size=16)
default_hooks = dict(
    nominal_batch=dict(type="mmyolo.NominalBatchHook", batch_size=64),
    best_and_last=dict(early_stop_epochs=100),
)
