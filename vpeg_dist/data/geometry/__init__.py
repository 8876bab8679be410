"""Reading of mesh and point cloud files."""
