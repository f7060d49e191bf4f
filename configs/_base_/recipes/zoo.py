# The zoo's recipe, run by tools/build_zoo.py. It trains for range: fruit from 8 px to the whole frame, grow
# lights, piles, and backgrounds unlike a greenhouse. 576x576 px is about the area of a 640x480 image.
_base_ = "recommended.py"

train_cfg = dict(max_epochs=80, val_interval=10)
head_train_cfg = dict(negative_weight=6)
train_dataloader = dict(
    batch_size=32,
    dataset=dict(
        repeats=[2, 6, 1, 1],  # Laboro Tomato, tomatOD, Make ML, negatives
        cache_mb=4096,
        pipeline=[
            dict(
                type="mmyolo.WindowMosaic",
                scale=(0.4, 1.6),
                degrees=20,
                min_visible=0.2,
                focus=0.6,
                stretch=0.25,
                mosaic=0.65,
                close_up=0.15,
                crop=576,
                separate_negatives=True,
            ),
            dict(
                type="mmyolo.PasteFruit",
                count=4,
                scale=(0.1, 1.5),
                degrees=180,
                stretch=0.4,
                min_size=7,
                min_source_size=32,
                min_roundness=0.7,
                pile=0.2,
                decoy=0.25,
                prob=0.5,
                negative_prob=0.2,
            ),
            dict(type="mmyolo.RandomStalks", prob=0.2),
            dict(
                type="mmyolo.RandomLighting",
                exposure=0.45,
                gamma=0.3,
                saturation=0.25,
                white_balance=0.04,
                tint=0.06,
                grow_light=0.15,
                glare=0.2,
                blur=0.08,
                noise=0.1,
            ),
            dict(type="mmyolo.PackHulls"),
        ],
    ),
)
