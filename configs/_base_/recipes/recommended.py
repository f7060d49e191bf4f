# Made for a few hundred images: many small steps, and augmentation that keeps hue.
_base_ = "../default_runtime.py"

train_cfg = dict(max_epochs=100)
train_dataloader = dict(
    batch_size=8,
    dataset=dict(
        pipeline=[
            dict(type="mmyolo.WindowMosaic", scale=(0.7, 1.6), degrees=15, min_visible=0.2),
            dict(type="mmyolo.PasteFruit", count=8),
            dict(type="mmyolo.RandomLighting"),
            dict(type="mmyolo.PackHulls"),
        ]
    ),
)
optim_wrapper = dict(optimizer=dict(type="mmyolo.MuonAdamW", lr=0.01, betas=(0.9, 0.99), weight_decay=0.08))
finetune_lr_share = 0.3  # of the learning rate, when training starts from weights
head_train_cfg = dict(assigner=dict(min_side=9, eps=1e-20, max_fine_distance=7), initial_distance=2)
param_scheduler = dict(
    warmup_epochs=0,
    min_warmup_iters=30,
    warmup_bias_lr=0,
    hold_fraction=0.3,
    final_lr_factor=0.02,
    decay_by_epoch=False,
)
auto_scale_lr = dict(base_batch_size=8)
default_hooks = dict(average=dict(horizon=0.04))
