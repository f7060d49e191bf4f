# AFBF-YOLO with mmyolo's own dataset, transforms, hooks and metric.
# `tomatodet data convert DIRECTORY --to coco --out data/tomato_coco` writes this layout.
_base_ = ["../_base_/models/afbf-yolo.py", "../_base_/stock_schedule.py", "mmyolo::_base_/default_runtime.py"]

data_root = "data/tomato_coco/"
metainfo = dict(classes=("cluster", "green", "turning", "ripe", "fully_ripe"))
img_scale = (640, 640)

model = dict(bbox_head=dict(head_module=dict(num_classes=len(metainfo["classes"]))))

load_pipeline = [dict(type="mmdet.LoadImageFromFile"), dict(type="mmyolo.LoadAnnotations", with_bbox=True)]
# No HSV jitter: the hue is the label.
train_pipeline = [
    *load_pipeline,
    dict(type="mmyolo.Mosaic", img_scale=img_scale, pad_val=114.0, pre_transform=load_pipeline),
    dict(
        type="mmyolo.YOLOv5RandomAffine",
        max_rotate_degree=0.0,
        max_shear_degree=0.0,
        scaling_ratio_range=(0.5, 1.5),
        border=(-img_scale[0] // 2, -img_scale[1] // 2),
    ),
    dict(type="mmdet.RandomFlip", prob=0.5),
    dict(type="mmdet.PackDetInputs", meta_keys=("img_id", "img_path", "ori_shape", "img_shape")),
]
test_pipeline = [
    dict(type="mmdet.LoadImageFromFile"),
    dict(type="mmdet.Resize", scale=img_scale, keep_ratio=True),
    dict(type="mmdet.LoadAnnotations", with_bbox=True),
    dict(type="mmdet.PackDetInputs"),
]

train_dataloader = dict(
    batch_size=16,
    num_workers=2,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
        type="mmyolo.YOLOv5CocoDataset",
        data_root=data_root,
        metainfo=metainfo,
        ann_file="annotations/train.json",
        data_prefix=dict(img="images/train/"),
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=2,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="mmyolo.YOLOv5CocoDataset",
        data_root=data_root,
        metainfo=metainfo,
        ann_file="annotations/val.json",
        data_prefix=dict(img="images/val/"),
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader

val_evaluator = dict(type="mmdet.CocoMetric", ann_file=data_root + "annotations/val.json", metric="bbox")
test_evaluator = val_evaluator
default_hooks = dict(checkpoint=dict(interval=5, max_keep_ckpts=2, save_best="coco/bbox_mAP"))
