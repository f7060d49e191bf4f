default_scope = "mmyolo"
runner_type = "mmyolo.TomatoRunner"  # for the stock tools; `Runner.from_cfg` works too

# Each TomatoDataset inherits these four keys, unless it sets them itself.
data_root = None  # a labelled directory in any format that tomatodet reads, or a list of them
imgsz = 640
keep_classes = False  # oriented models merge all fruit into `tomato` unless this is set
class_roles = dict()  # "fruit", "cluster" or "other" by class name, where the name does not tell

load_from = None  # a zoo name or a checkpoint to start from
resume = False
keep_clusters = True  # if the data has no clusters, distill them from `load_from`
teacher = None  # a zoo name or a checkpoint to distill from
cuda_graphs = True  # on one GPU, capture the network's passes and replay them
randomness = dict(seed=0)

# `num_workers`, `persistent_workers` and `pin_memory` default to what suits the device.
train_dataloader = dict(
    batch_size=16,
    collate_fn=dict(type="mmengine.default_collate"),  # one uint8 tensor per batch
    sampler=dict(type="mmyolo.SeededSampler", shuffle=True),
    dataset=dict(type="mmyolo.TomatoDataset", cache_mb=2048),
)
meta_keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances")
test_pipeline = [
    dict(type="tomatodet.training.transforms.LoadImageFromFile"),
    dict(type="mmyolo.Letterbox", imgsz=imgsz),
    dict(type="mmdet.PackDetInputs", meta_keys=meta_keys),
]
val_dataloader = dict(
    batch_size=8,
    sampler=dict(type="mmengine.DefaultSampler", shuffle=False, round_up=False),
    batch_sampler=dict(type="mmyolo.ShapeGroupedBatchSampler"),
    dataset=dict(type="mmyolo.TomatoDataset", test_mode=True, cache_mb=512, pipeline=test_pipeline),
)
test_dataloader = dict(
    batch_size=8,
    sampler=dict(type="mmengine.DefaultSampler", shuffle=False, round_up=False),
    batch_sampler=dict(type="mmyolo.ShapeGroupedBatchSampler"),
    dataset=dict(type="mmyolo.TomatoDataset", test_mode=True, cache_mb=0, pipeline=test_pipeline),
)
val_evaluator = dict(type="mmyolo.TomatoMetric")
test_evaluator = dict(type="mmyolo.TomatoMetric")

tta_model = dict(type="mmyolo.FlipTTAModel")
tta_pipeline = [
    dict(type="tomatodet.training.transforms.LoadImageFromFile"),
    dict(
        type="mmengine.TestTimeAug",
        transforms=[
            [dict(type="mmdet.RandomFlip", prob=0.0), dict(type="mmdet.RandomFlip", prob=1.0)],
            [dict(type="mmyolo.Letterbox", imgsz=imgsz)],
            [dict(type="mmdet.PackDetInputs", meta_keys=(*meta_keys, "flip", "flip_direction"))],
        ],
    ),
]

train_cfg = dict(type="mmyolo.TomatoEpochLoop", val_interval=1)
val_cfg = dict(type="mmyolo.TomatoValLoop")
test_cfg = dict(type="mmyolo.TomatoTestLoop")

optim_wrapper = dict(
    type="mmyolo.AutocastOptimWrapper",
    constructor="mmyolo.GroupedOptimWrapperConstructor",
    amp=True,
    clip_grad=dict(max_norm=10),
)
param_scheduler = dict(type="mmyolo.WarmupDecayScheduler", convert_to_iter_based=True)
auto_scale_lr = dict(enable=False, base_batch_size=16)

default_hooks = dict(
    setup=dict(type="mmyolo.RunSetupHook"),
    runtime_info=dict(type="mmyolo.DeferredRuntimeInfoHook"),
    logger=dict(type="mmengine.LoggerHook", interval=50),
    average=dict(type="mmyolo.WeightAverageHook"),
    best_and_last=dict(type="mmyolo.BestAndLastHook"),
    # `interval` and `save_best` add mmengine's usual files to best.pth and last.pth.
    checkpoint=dict(type="mmengine.CheckpointHook", interval=-1, save_last=False),
    visualization=dict(type="mmdet.DetVisualizationHook"),
)
custom_hooks = []
visualizer = dict(
    type="mmyolo.BoxVisualizer", name="visualizer", vis_backends=[dict(type="mmengine.LocalVisBackend")]
)
env_cfg = dict(cudnn_benchmark=True, dist_cfg=dict(backend="nccl"))
