# The packages whose modules a weights file may name when no config is given.
custom_imports = dict(imports=["afbf_yolo", "sn_yolo"], allow_failed_imports=False)
