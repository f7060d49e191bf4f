# SN-YOLO under mmrotate's scope, with its own dataset, transforms, hooks and metric.
# `tomatodet data convert DIRECTORY --to dota --out data/tomato_dota` writes this layout.
_base_ = ["../_base_/models/sn-yolo.py", "../_base_/stock_schedule.py", "mmrotate::_base_/default_runtime.py"]

data_root = "data/tomato_dota/"
# DOTADataset needs every class name that the label files contain.
metainfo = dict(classes=("cluster", "green", "turning", "ripe", "fully_ripe"))
img_scale = (640, 640)

model = dict(bbox_head=dict(head_module=dict(num_classes=len(metainfo["classes"]))))

load_annotations = [
    dict(type="mmdet.LoadAnnotations", with_bbox=True, box_type="qbox"),
    dict(type="mmrotate.ConvertBoxType", box_type_mapping=dict(gt_bboxes="rbox")),
]
train_pipeline = [
    dict(type="mmdet.LoadImageFromFile"),
    *load_annotations,
    dict(type="mmdet.Resize", scale=img_scale, keep_ratio=True),
    dict(type="mmdet.RandomFlip", prob=0.5),
    dict(type="mmrotate.RandomRotate", prob=0.5, angle_range=15),
    dict(type="mmdet.Pad", size=img_scale, pad_val=dict(img=(114, 114, 114))),
    dict(type="mmdet.PackDetInputs"),
]
test_pipeline = [
    dict(type="mmdet.LoadImageFromFile"),
    dict(type="mmdet.Resize", scale=img_scale, keep_ratio=True),
    *load_annotations,  # after Resize: DOTAMetric needs them in the original image's pixels
    dict(type="mmdet.PackDetInputs"),
]

train_dataloader = dict(
    batch_size=16,
    num_workers=2,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
        type="mmrotate.DOTADataset",
        data_root=data_root,
        metainfo=metainfo,
        ann_file="train/labelTxt/",
        data_prefix=dict(img_path="train/images/"),
        img_suffix="jpg",
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=2,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="mmrotate.DOTADataset",
        data_root=data_root,
        metainfo=metainfo,
        ann_file="val/labelTxt/",
        data_prefix=dict(img_path="val/images/"),
        img_suffix="jpg",
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader

val_evaluator = dict(type="mmrotate.DOTAMetric", metric="mAP", eval_mode="area")
test_evaluator = val_evaluator
default_hooks = dict(checkpoint=dict(interval=5, max_keep_ckpts=2, save_best="dota/mAP"))
