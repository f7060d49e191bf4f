"""From images and videos to detections."""
