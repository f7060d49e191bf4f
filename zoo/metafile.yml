Models:
- Name: afbf-yolo
  Config: configs/afbf_yolo/afbf-yolo_n_recommended_tomato.py
  Metadata:
    Parameters: 2738613
    Boxes: upright
    Classes:
    - cluster
    - green
    - turning
    - ripe
    - fully_ripe
    Input Size: 640
    Confidence: 0.43
    At Confidence:
      P: 0.8314
      R: 0.7979
      F1: 0.8143
      Negative images with a detection: 0.0686
    ONNX Precision: INT8
    Training Data: Laboro Tomato (Laboro.AI Inc.); tomatOD (Tsironis, Bourou and Stentoumis,
      2020); Tomato Detection (Make ML); negatives from COCO (Lin et al., 2014), ImageNet
      (Deng et al., 2009), PlantDoc (Singh et al., 2020) and a Roboflow weed set (weed-zo3ve-2dfpq)
    Licence: CC BY-NC-SA 4.0
    Notes: 'The classes turning, ripe and cluster rest on derived labels: the two
      stages from the fraction of red or yellow skin, clusters from groups of touching
      fruit. Derived clusters leave out the stalk.'
  Results:
  - Task: Object Detection
    Dataset: laboro-full
    Images: 61
    Metrics:
      P: 0.7635
      R: 0.7998
      F1: 0.7803
      mAP50: 0.835
      mAP50-95: 0.6893
      AP50 fully_ripe: 0.807
      AP50 half_ripened: 0.7987
      AP50 green: 0.8992
      mAP50 in float32 torch: 0.8372
  - Task: Object Detection
    Dataset: tomatod
    Images: 43
    Metrics:
      P: 0.6947
      R: 0.7164
      F1: 0.6911
      mAP50: 0.7863
      mAP50-95: 0.4937
      AP50 unripe: 0.9059
      AP50 semi-ripe: 0.6884
      AP50 fully-ripe: 0.7648
      mAP50 in float32 torch: 0.7823
  - Task: Object Detection
    Dataset: makeml
    Images: 90
    Metrics:
      P: 0.7589
      R: 0.741
      F1: 0.7499
      mAP50: 0.8075
      mAP50-95: 0.447
      AP50 tomato: 0.8075
      mAP50 in float32 torch: 0.8078
  Weights: afbf-yolo-a2649d40.pth
  ONNX: afbf-yolo-cd98bb5c.onnx
  SHA256:
    afbf-yolo-a2649d40.pth: a2649d40b2a17a6f76161b05fd546a150e5cdd804c1107a43f91e6a4943fa755
    afbf-yolo-cd98bb5c.onnx: cd98bb5c9e0ddd4f5b64f7886c0b61e34a4456f80306de246c4159321e92b030
- Name: afbf-yolo-edge
  Config: configs/afbf_yolo/afbf-yolo-edge_n_recommended_tomato.py
  Metadata:
    Parameters: 1360407
    Boxes: upright
    Classes:
    - cluster
    - green
    - turning
    - ripe
    - fully_ripe
    Input Size: 512
    Confidence: 0.45
    At Confidence:
      P: 0.8486
      R: 0.7622
      F1: 0.803
      Negative images with a detection: 0.049
    ONNX Precision: INT8
    Training Data: Laboro Tomato (Laboro.AI Inc.); tomatOD (Tsironis, Bourou and Stentoumis,
      2020); Tomato Detection (Make ML); negatives from COCO (Lin et al., 2014), ImageNet
      (Deng et al., 2009), PlantDoc (Singh et al., 2020) and a Roboflow weed set (weed-zo3ve-2dfpq)
    Licence: CC BY-NC-SA 4.0
    Notes: 'The classes turning, ripe and cluster rest on derived labels: the two
      stages from the fraction of red or yellow skin, clusters from groups of touching
      fruit. Derived clusters leave out the stalk.'
  Results:
  - Task: Object Detection
    Dataset: laboro-full
    Images: 61
    Metrics:
      P: 0.7448
      R: 0.785
      F1: 0.7621
      mAP50: 0.8243
      mAP50-95: 0.679
      AP50 fully_ripe: 0.8193
      AP50 half_ripened: 0.7864
      AP50 green: 0.8672
      mAP50 in float32 torch: 0.8285
  - Task: Object Detection
    Dataset: tomatod
    Images: 43
    Metrics:
      P: 0.7097
      R: 0.7084
      F1: 0.699
      mAP50: 0.7626
      mAP50-95: 0.4674
      AP50 unripe: 0.8862
      AP50 semi-ripe: 0.6529
      AP50 fully-ripe: 0.7487
      mAP50 in float32 torch: 0.76
  - Task: Object Detection
    Dataset: makeml
    Images: 90
    Metrics:
      P: 0.761
      R: 0.739
      F1: 0.7499
      mAP50: 0.8119
      mAP50-95: 0.4458
      AP50 tomato: 0.8119
      mAP50 in float32 torch: 0.8117
  Weights: afbf-yolo-edge-92082ea9.pth
  ONNX: afbf-yolo-edge-a1362fae.onnx
  SHA256:
    afbf-yolo-edge-92082ea9.pth: 92082ea947401781f4cb86ac320f683db0a495c5b4244d300b57b43999fbeeb6
    afbf-yolo-edge-a1362fae.onnx: a1362faeb6fec112091336f25fd174d84dae649441418c43a46a7132a40167f9
- Name: sn-yolo
  Config: configs/sn_yolo/sn-yolo_n_recommended_tomato.py
  Metadata:
    Parameters: 3608564
    Boxes: oriented
    Classes:
    - tomato
    Input Size: 640
    Confidence: 0.59
    At Confidence:
      P: 0.8788
      R: 0.8494
      F1: 0.8638
      Negative images with a detection: 0.0686
    ONNX Precision: INT8
    Training Data: Laboro Tomato (Laboro.AI Inc.); tomatOD (Tsironis, Bourou and Stentoumis,
      2020); Tomato Detection (Make ML); negatives from COCO (Lin et al., 2014), ImageNet
      (Deng et al., 2009), PlantDoc (Singh et al., 2020) and a Roboflow weed set (weed-zo3ve-2dfpq)
    Licence: CC BY-NC-SA 4.0
    Notes: 'Oriented labels are derived: the smallest rectangles around the fruit''s
      polygons.'
  Results:
  - Task: Object Detection
    Dataset: laboro-full
    Images: 61
    Metrics:
      P: 0.8885
      R: 0.8598
      F1: 0.8739
      mAP50: 0.9026
      mAP50-95: 0.4751
      AP50 tomato: 0.9026
      mAP50 in float32 torch: 0.9027
  Weights: sn-yolo-f4fa62e5.pth
  ONNX: sn-yolo-234df728.onnx
  SHA256:
    sn-yolo-f4fa62e5.pth: f4fa62e5a989cf9a1845bbc2e0c2185aada1b342b301b954218bfed425d4916b
    sn-yolo-234df728.onnx: 234df728e5e6ca6c7ce54c23bb31bb46c32b78203c0f41f4198842d8f0c58cf2
- Name: sn-yolo-edge
  Config: configs/sn_yolo/sn-yolo-edge_n_recommended_tomato.py
  Metadata:
    Parameters: 1469082
    Boxes: oriented
    Classes:
    - tomato
    Input Size: 512
    Confidence: 0.57
    At Confidence:
      P: 0.8691
      R: 0.8054
      F1: 0.836
      Negative images with a detection: 0.0686
    ONNX Precision: INT8
    Training Data: Laboro Tomato (Laboro.AI Inc.); tomatOD (Tsironis, Bourou and Stentoumis,
      2020); Tomato Detection (Make ML); negatives from COCO (Lin et al., 2014), ImageNet
      (Deng et al., 2009), PlantDoc (Singh et al., 2020) and a Roboflow weed set (weed-zo3ve-2dfpq)
    Licence: CC BY-NC-SA 4.0
    Notes: 'Oriented labels are derived: the smallest rectangles around the fruit''s
      polygons.'
  Results:
  - Task: Object Detection
    Dataset: laboro-full
    Images: 61
    Metrics:
      P: 0.8812
      R: 0.8054
      F1: 0.8416
      mAP50: 0.8817
      mAP50-95: 0.4328
      AP50 tomato: 0.8817
      mAP50 in float32 torch: 0.881
  Weights: sn-yolo-edge-8542b32f.pth
  ONNX: sn-yolo-edge-cd8bdd5f.onnx
  SHA256:
    sn-yolo-edge-8542b32f.pth: 8542b32f03f5b8c80cd7358cd87c4d31c99ec59aa724fe7d0f573a14315e0939
    sn-yolo-edge-cd8bdd5f.onnx: cd8bdd5f78de84f7138d5387f2913e4c04733ef3a6a03aef22dff64da47fc43e
