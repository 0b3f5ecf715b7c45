"""The private parts of the public functions: argument checks, safe arithmetic, products, meshes and `attend`."""
