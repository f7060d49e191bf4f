"""3D fruit positions from a depth map and camera intrinsics."""
