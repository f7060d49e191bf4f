# The public benchmark: Laboro Tomato's six classes from random weights. The classes differ partly by
# fruit size, so the scale range is moderate.
_base_ = ["../_base_/models/afbf-yolo.py", "../_base_/recipes/recommended.py"]

train_cfg = dict(max_epochs=40, val_interval=20)
head_train_cfg = dict(assigner=dict(max_fine_distance=15))  # small crops rarely hold a box for stride 32
train_dataloader = dict(
    batch_size=8,
    dataset=dict(
        pipeline=[
            dict(
                type="mmyolo.WindowMosaic",
                scale=(0.6, 1.7),
                degrees=15,
                min_visible=0.2,
                stretch=0.15,
                mosaic=0.7,
                close_up=0.02,
                crop=352,
            ),
            dict(type="mmyolo.PasteFruit", count=3, scale=(0.6, 1.3), min_roundness=0.6),
            dict(type="mmyolo.RandomLighting"),
            dict(type="mmyolo.PackHulls"),
        ]
    ),
)
