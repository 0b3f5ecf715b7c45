"""What the public functions are built from: conventions, safe arithmetic, products, meshes and their composition."""
