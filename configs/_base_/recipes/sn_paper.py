# SN-YOLO's published settings. The paper names no augmentation of its own, so it shares AFBF-YOLO's.
_base_ = "afbf_paper.py"

train_cfg = dict(max_epochs=300)
train_dataloader = dict(batch_size=8)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=0.002, betas=(0.9, 0.999), weight_decay=0.0005)
)
param_scheduler = dict(warmup_bias_lr=0)
auto_scale_lr = dict(base_batch_size=8)
