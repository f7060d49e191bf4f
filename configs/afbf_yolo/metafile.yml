# Trained weights and their scores are in zoo/metafile.yml.
Collections:
- Name: AFBF-YOLO
  Metadata:
    Architecture:
    - YOLO11
    - ACmix
    - FreqFusion-BiFPN
    - Inner-Focaler-IoU
  Paper:
    Title: 'AFBF-YOLO: An Improved YOLO11n Algorithm for Detecting Bunch and Maturity of Cherry Tomatoes in Greenhouse Environments'
    URL: https://doi.org/10.3390/plants14162587
  README: configs/afbf_yolo/README.md
Models:
- Name: afbf-yolo-ciou_n_1xb16-200e_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/afbf-yolo-ciou_n_1xb16-200e_tomato.py
- Name: afbf-yolo-edge_n_recommended_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/afbf-yolo-edge_n_recommended_tomato.py
- Name: afbf-yolo-edge_n_zoo_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/afbf-yolo-edge_n_zoo_tomato.py
- Name: afbf-yolo-offset_n_1xb16-200e_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/afbf-yolo-offset_n_1xb16-200e_tomato.py
- Name: afbf-yolo_m_recommended_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/afbf-yolo_m_recommended_tomato.py
- Name: afbf-yolo_n_1xb16-200e_coco-format
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/afbf-yolo_n_1xb16-200e_coco-format.py
- Name: afbf-yolo_n_1xb16-200e_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/afbf-yolo_n_1xb16-200e_tomato.py
- Name: afbf-yolo_n_benchmark_laboro
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/afbf-yolo_n_benchmark_laboro.py
- Name: afbf-yolo_n_recommended_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/afbf-yolo_n_recommended_tomato.py
- Name: afbf-yolo_n_zoo_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/afbf-yolo_n_zoo_tomato.py
- Name: afbf-yolo_s_recommended_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/afbf-yolo_s_recommended_tomato.py
- Name: yolo11m_m_recommended_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/yolo11m_m_recommended_tomato.py
- Name: yolo11n-acmix-loss_n_1xb16-200e_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/yolo11n-acmix-loss_n_1xb16-200e_tomato.py
- Name: yolo11n-acmix-neck_n_1xb16-200e_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/yolo11n-acmix-neck_n_1xb16-200e_tomato.py
- Name: yolo11n-acmix_n_1xb16-200e_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/yolo11n-acmix_n_1xb16-200e_tomato.py
- Name: yolo11n-loss_n_1xb16-200e_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/yolo11n-loss_n_1xb16-200e_tomato.py
- Name: yolo11n-neck-loss_n_1xb16-200e_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/yolo11n-neck-loss_n_1xb16-200e_tomato.py
- Name: yolo11n-neck_n_1xb16-200e_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/yolo11n-neck_n_1xb16-200e_tomato.py
- Name: yolo11n_n_1xb16-200e_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/yolo11n_n_1xb16-200e_tomato.py
- Name: yolo11n_n_recommended_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/yolo11n_n_recommended_tomato.py
- Name: yolo11s_s_recommended_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/yolo11s_s_recommended_tomato.py
- Name: yolov5n_n_1xb16-200e_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/yolov5n_n_1xb16-200e_tomato.py
- Name: yolov8n_n_1xb16-200e_tomato
  In Collection: AFBF-YOLO
  Config: configs/afbf_yolo/yolov8n_n_1xb16-200e_tomato.py
