# Trained weights and their scores are in zoo/metafile.yml.
Collections:
- Name: SN-YOLO
  Metadata:
    Architecture:
    - YOLOv8-OBB
    - StarNet
    - CPSCA
    - ProbIoU
  Paper:
    Title: 'SN-YOLO: A Rotation Detection Method for Tomato Harvest in Greenhouses'
    URL: https://doi.org/10.3390/electronics14163243
  README: configs/sn_yolo/README.md
Models:
- Name: sn-yolo-edge_n_recommended_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo-edge_n_recommended_tomato.py
- Name: sn-yolo-edge_n_zoo_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo-edge_n_zoo_tomato.py
- Name: sn-yolo-prior-blue_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo-prior-blue_n_1xb8-300e_tomato.py
- Name: sn-yolo-prior-feature_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo-prior-feature_n_1xb8-300e_tomato.py
- Name: sn-yolo-prior-green_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo-prior-green_n_1xb8-300e_tomato.py
- Name: sn-yolo-prior-mean_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo-prior-mean_n_1xb8-300e_tomato.py
- Name: sn-yolo-prior-none_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo-prior-none_n_1xb8-300e_tomato.py
- Name: sn-yolo-rotated-iou_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo-rotated-iou_n_1xb8-300e_tomato.py
- Name: sn-yolo-star-product_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo-star-product_n_1xb8-300e_tomato.py
- Name: sn-yolo_m_recommended_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo_m_recommended_tomato.py
- Name: sn-yolo_n_1xb16-200e_dota-format
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo_n_1xb16-200e_dota-format.py
- Name: sn-yolo_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo_n_1xb8-300e_tomato.py
- Name: sn-yolo_n_recommended_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo_n_recommended_tomato.py
- Name: sn-yolo_n_zoo_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo_n_zoo_tomato.py
- Name: sn-yolo_s_recommended_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/sn-yolo_s_recommended_tomato.py
- Name: yolo11n-obb_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/yolo11n-obb_n_1xb8-300e_tomato.py
- Name: yolov8m-obb_m_recommended_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/yolov8m-obb_m_recommended_tomato.py
- Name: yolov8n-obb-cpsca-backbone_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/yolov8n-obb-cpsca-backbone_n_1xb8-300e_tomato.py
- Name: yolov8n-obb-cpsca-neck_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/yolov8n-obb-cpsca-neck_n_1xb8-300e_tomato.py
- Name: yolov8n-obb-hrnet_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/yolov8n-obb-hrnet_n_1xb8-300e_tomato.py
- Name: yolov8n-obb-repvgg_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/yolov8n-obb-repvgg_n_1xb8-300e_tomato.py
- Name: yolov8n-obb-res2net_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/yolov8n-obb-res2net_n_1xb8-300e_tomato.py
- Name: yolov8n-obb-resnet50-fpn_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/yolov8n-obb-resnet50-fpn_n_1xb8-300e_tomato.py
- Name: yolov8n-obb-starnet_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/yolov8n-obb-starnet_n_1xb8-300e_tomato.py
- Name: yolov8n-obb_n_1xb8-300e_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/yolov8n-obb_n_1xb8-300e_tomato.py
- Name: yolov8n-obb_n_recommended_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/yolov8n-obb_n_recommended_tomato.py
- Name: yolov8s-obb_s_recommended_tomato
  In Collection: SN-YOLO
  Config: configs/sn_yolo/yolov8s-obb_s_recommended_tomato.py
