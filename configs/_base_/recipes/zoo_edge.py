# The zoo's recipe for the 512 px edge models. 448x448 px is about the area of a 512x384 image.
_base_ = "zoo.py"

imgsz = 512
_base_.train_dataloader.dataset.pipeline[0].crop = 448
