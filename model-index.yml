Import:
- configs/afbf_yolo/metafile.yml
- configs/sn_yolo/metafile.yml
- zoo/metafile.yml
